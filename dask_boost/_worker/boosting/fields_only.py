"""A ``DMatrix`` of labels, weights and so on, for code that needs one but not its features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
import xgboost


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
    for name, values in fields.items():
        dmatrix.set_info(**{name: as_xgboost_shapes(values)})


def as_xgboost_shapes(values: np.ndarray) -> np.ndarray:
    """Return rows by columns as XGBoost takes and gives them: a single column as a vector."""
    return values[:, 0] if values.shape[1:] == (1,) else values
