"""Imports the libraries that take seconds to load, before any other module of the package.

A worker that joins a cluster imports them in a thread, while its event loop may import the package
to unpickle a task. Two threads that enter a library at different modules can each get it half
made. If both follow this order, one always waits for the other.
"""

import importlib

SLOW_TO_IMPORT = (
    "pandas",
    "pyarrow.parquet",
    "scipy.sparse",
    "dask.array",
    "dask.dataframe",
    "xgboost",
    "xgboost.sklearn",
)

for name in SLOW_TO_IMPORT:
    importlib.import_module(name)
