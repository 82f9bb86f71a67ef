"""What ``dask boost`` does. Its options are in ``dask_boost_cli``."""
