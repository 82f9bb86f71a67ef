"""The client's line to the cluster: calls to the scheduler, and a fit's lease on the workers."""
