"""Code that runs on the scheduler's event loop, where nothing may block."""
