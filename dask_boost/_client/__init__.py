"""Code that runs on the client: the public functions, the fit, and its use of the cluster."""
