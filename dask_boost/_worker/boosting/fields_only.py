"""A ``DMatrix`` of labels, weights and so on, for code that needs one but not its features."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._blocks.queries import QID, query_sizes, query_weights


class FieldsOnly(xgboost.DMatrix):
    """A matrix whose columns are empty. ``fields`` are the arguments of ``set_info``."""

    def __init__(self, rows: int, fields: Mapping[str, np.ndarray], columns: int = 1) -> None:
        super().__init__(scipy.sparse.csr_matrix((rows, columns), dtype=np.float32), nthread=1)
        set_fields(self, fields)

    def get_data(self) -> Any:
        raise NotImplementedError(
            "With a working set, and in evaluate, an objective or a metric is not given the "
            "features. Have it use only the labels, the weights and base_margin."
        )


def set_fields(dmatrix: xgboost.DMatrix, fields: Mapping[str, np.ndarray]) -> None:
    set_each_field(dmatrix, fields.keys(), fields.__getitem__)


def set_each_field(
    dmatrix: xgboost.DMatrix, names: Set[str], values_of: Callable[[str], np.ndarray]
) -> None:
    """Give a DMatrix some fields as blocks hold them, with only one in memory at a time."""
    sizes = None
    if QID in names:
        sizes = query_sizes(values_of(QID))
        dmatrix.set_group(sizes)
    for name in names - {QID}:
        values = as_xgboost_shapes(values_of(name))
        if name == "weight" and sizes is not None:
            values = query_weights(values, sizes)
        dmatrix.set_info(**{name: values})


def as_xgboost_shapes(values: np.ndarray) -> np.ndarray:
    """Return rows by columns as XGBoost takes and gives them: a single column as a vector."""
    return values[:, 0] if values.shape[1:] == (1,) else values
