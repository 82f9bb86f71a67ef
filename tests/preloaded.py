"""What the forkserver imports once, so that each worker it forks starts with it."""

import gc

import dask.dataframe  # noqa: F401
import distributed.nanny  # noqa: F401
import pytest  # noqa: F401

import tests.support  # noqa: F401

gc.freeze()  # A worker collects after each failed task, and need not scan the imports.
