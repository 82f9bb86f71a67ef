"""Computes a metric that the user gives as a function, over the rows of all ranks.

Where the rows are few enough, every rank gets all their predictions and labels, which is exact for
any metric. Otherwise the ranks' own values are averaged, which is exact for a mean over rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xgboost
from xgboost import collective

from dask_boost._worker.boosting.allreduce import (
    allgather,
    allreduce_max,
    allreduce_sum,
    mean_over_ranks,
    outside_communicator,
)
from dask_boost._worker.boosting.fields_only import FieldsOnly

MOST_GATHERED = 2**20
"""The most predictions, over all ranks, that the function is given at once."""
_FIELDS = ("label", "weight", "label_lower_bound", "label_upper_bound", "group")
_Info = dict[str, np.ndarray]


class CustomMetric:
    """The user's ``custom_metric`` on one eval set. Every rank must make the same calls."""

    def __init__(
        self,
        function: Callable[..., Any],
        shard: xgboost.DMatrix,
        by_query: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._function, self._shard, self._by_query, self._warn = function, shard, by_query, warn
        self._is_first_call = True
        self._all_rows: xgboost.DMatrix | None = None
        """The labels and weights of all ranks, if the function is given all rows."""
        self._row_shape: tuple[int, ...] = ()

    def __call__(self, predictions: np.ndarray) -> dict[str, float]:
        """Return the scores by name, given this rank's predictions."""
        if not collective.is_distributed():
            return self._scores(predictions, self._shard)
        is_first_call, self._is_first_call = self._is_first_call, False
        obstacle = self._gather(predictions) if is_first_call else None
        if self._all_rows is not None:
            return self._scores(
                allgather(predictions).reshape(-1, *self._row_shape), self._all_rows
            )
        scores = self._averaged(predictions)
        if obstacle:
            self._warn(averaging_warning(scores, "each worker's rows", obstacle))
        return scores

    def _scores(self, predictions: np.ndarray, matrix: xgboost.DMatrix) -> dict[str, float]:
        return named_scores(self._function(predictions, matrix))

    def _gather(self, predictions: np.ndarray) -> str | None:
        """Give every rank the labels and weights of all rows, or return why not."""
        shard = self._shard
        rows, values = allreduce_sum([shard.num_row(), predictions.size]).astype(int).tolist()
        if values > MOST_GATHERED:
            return f"there are over {MOST_GATHERED:,} predictions"
        own = {name: _field(shard, name) for name in _FIELDS}
        if allreduce_max(self._uses_more_than(own, predictions)):
            return "it uses more of its DMatrix than labels, weights and queries"
        gathered = {name: allgather(values) for name, values in own.items()}
        self._all_rows = _without_features(shard, rows, gathered)
        self._row_shape = (values // rows,) if allreduce_max(predictions.ndim > 1) else ()
        return None

    def _uses_more_than(self, info: _Info, predictions: np.ndarray) -> bool:
        """Whether the function tells this rank's shard from a matrix with only this information."""
        if not (rows := self._shard.num_row()):
            return False
        try:
            expected = self._scores(predictions.copy(), self._shard)
        except Exception:
            return (
                False  # These rows may have no weight, or one class. A real fault comes up again.
            )
        with contextlib.suppress(Exception):
            found = self._scores(predictions.copy(), _without_features(self._shard, rows, info))
            return not np.allclose(list(found.values()), list(expected.values()), equal_nan=True)
        return True

    def _averaged(self, predictions: np.ndarray) -> dict[str, float]:
        """Return the mean over the ranks, weighted by the weights of their rows or queries."""
        shard, weights = self._shard, self._shard.get_weight()
        count = len(shard.get_group()) if self._by_query and shard.num_row() else shard.num_row()
        mass = float(weights.sum(dtype=float)) if weights.size else count
        return mean_over_ranks(self._scores(predictions, shard) if mass else {}, mass)


def named_scores(result: Any) -> dict[str, float]:
    """Return what a custom metric has returned, which is one pair or a list of them, as a dict."""
    return {name: float(value) for name, value in (result if type(result) is list else [result])}


def averaging_warning(names: Iterable[str], parts: str, cause: str) -> str:
    return (
        f"{' and '.join(names)} is computed on {parts} and then averaged by their weight, because "
        f"{cause}. That is exact for a mean over rows, such as an absolute error, and only an "
        "average for others, such as an AUC. XGBoost's own metrics are always exact."
    )


def _field(shard: xgboost.DMatrix, name: str) -> np.ndarray:
    return (
        np.diff(shard.get_uint_info("group_ptr")) if name == "group" else shard.get_float_info(name)
    )


def _without_features(shard: xgboost.DMatrix, rows: int, info: _Info) -> xgboost.DMatrix:
    """Return a matrix with the columns of a shard, all of them empty, and with ``info``."""
    fields = {name: values for name, values in info.items() if values.size}
    if "label" in fields:
        fields["label"] = fields["label"].reshape(rows, -1)
    if "group" in fields:
        fields["group"] = fields["group"].astype(np.uint32)
    matrix = outside_communicator(lambda: FieldsOnly(rows, fields, shard.num_col()))
    matrix.feature_names = shard.feature_names
    return matrix
