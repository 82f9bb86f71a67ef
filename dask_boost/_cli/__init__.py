"""The commands of ``dask boost``, which run on the client. Options are in ``dask_boost_cli``."""
