"""A data set on the cluster: its blocks, cuts and shards."""
