"""The steps that judge a model on a matrix's raw rows. They build no shard, and return no row."""
