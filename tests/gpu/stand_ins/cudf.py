"""Stands in for cuDF. It is pandas under another name, so it checks far less than CuPy's."""

import sys
from types import SimpleNamespace

import cupy
import pandas as pd


class _OnGpu:
    _constructor_sliced = property(lambda self: Series)
    _constructor_expanddim = property(lambda self: DataFrame)
    _constructor = property(type)

    def __init__(self, data=None, *args, nan_as_null=None, **options):
        super().__init__(data.get() if isinstance(data, cupy.ndarray) else data, *args, **options)

    def to_pandas(self):
        return (pd.Series if self.ndim == 1 else pd.DataFrame)(self)

    def to_cupy(self, na_value):
        return cupy.asarray(self.to_numpy(na_value=na_value))


class DataFrame(_OnGpu, pd.DataFrame):
    pass


class Series(_OnGpu, pd.Series):
    pass


sys.modules["cudf.comm"] = SimpleNamespace(serialize=None)  # Dask then pickles these frames.
Index = pd.Index
from_pandas = DataFrame
