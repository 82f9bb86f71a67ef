"""Computes a metric that the user gives as a function, over the rows of all ranks.

Every rank gets the predictions and labels of all rows, as only that is exact for any function.
``custom_metric_bytes`` is the memory that it takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost
from xgboost import collective

from dask_boost._worker.boosting.allreduce import (
    allgather,
    allreduce_max,
    allreduce_sum,
    outside_communicator,
)
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost.errors import DataError

_FIELDS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound", "group")
_Fields = dict[str, np.ndarray]


class CustomMetric:
    """The user's ``custom_metric`` on one eval set. Every rank must make the same calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._all_rows: xgboost.DMatrix | None = None
        """The labels, weights and other fields of all ranks, from the first call on."""
        self._row_shape: tuple[int, ...] = ()

    def __call__(self, predictions: np.ndarray, shard: xgboost.DMatrix) -> dict[str, float]:
        """Return the scores by name, given this rank's rows and their predictions."""
        if not collective.is_distributed() or collective.get_world_size() == 1:
            return self._scores(predictions, shard)
        if self._all_rows is None:
            self._all_rows = self._gather(predictions, shard)
        return self._scores(allgather(predictions).reshape(-1, *self._row_shape), self._all_rows)

    def _scores(self, predictions: np.ndarray, matrix: xgboost.DMatrix) -> dict[str, float]:
        result = self._function(predictions, matrix)
        pairs = result if isinstance(result, list) else [result]
        return {name: float(value) for name, value in pairs}

    def _gather(self, predictions: np.ndarray, shard: xgboost.DMatrix) -> xgboost.DMatrix:
        """Return a matrix with the fields of all ranks, or raise if the function needs more."""
        fields = {name: _field(shard, name) for name in _FIELDS}
        if allreduce_max(self._reads_features(predictions, shard, fields)):
            raise DataError(
                "custom_metric reads the features from its DMatrix, and no worker has those of all "
                "rows. Have it use only the labels, weights, base_margin, bounds and queries, or "
                "give the matrix a single one of the cluster's `workers`."
            )
        rows, values = allreduce_sum([shard.num_row(), predictions.size]).astype(int).tolist()
        self._row_shape = (values // rows,) if allreduce_max(predictions.ndim > 1) else ()
        gathered = {name: allgather(values) for name, values in fields.items()}
        return _without_features(shard, rows, gathered)

    def _reads_features(
        self, predictions: np.ndarray, shard: xgboost.DMatrix, fields: _Fields
    ) -> bool:
        """Whether the function tells this rank's shard from a matrix with only its fields."""

        def scores_on(matrix: xgboost.DMatrix) -> str | None:
            try:
                return str(self._scores(predictions.copy(), matrix))  # As text, NaN equals NaN.
            except Exception:  # A shard may lack a class. A real fault comes up again.
                return None

        if isinstance(shard, FieldsOnly) or not shard.num_row():
            return False
        expected = scores_on(shard)
        differs = scores_on(_without_features(shard, shard.num_row(), fields)) != expected
        return differs and scores_on(shard) == expected  # Or else it draws random numbers.


def _field(shard: xgboost.DMatrix, name: str) -> np.ndarray:
    if name == "group":
        return np.diff(shard.get_uint_info("group_ptr"))
    return shard.get_float_info(name)


def _without_features(shard: xgboost.DMatrix, rows: int, fields: _Fields) -> xgboost.DMatrix:
    """Return a matrix with the columns of a shard, all of them empty, and with these fields."""
    fields = {name: values for name, values in fields.items() if values.size}
    for name in fields.keys() & {"label", "base_margin"}:
        fields[name] = fields[name].reshape(rows, -1)
    if "group" in fields:
        fields["group"] = fields["group"].astype(np.uint32)
    matrix = outside_communicator(lambda: FieldsOnly(rows, fields, shard.num_col()))
    matrix.feature_names = shard.feature_names
    return matrix
