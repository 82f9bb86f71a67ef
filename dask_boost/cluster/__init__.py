"""The scheduler plugin, its agent on each worker, and the lease a fit holds on both."""
