"""Code that runs on a worker, and the state that it keeps there."""
