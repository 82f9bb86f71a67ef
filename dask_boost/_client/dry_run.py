"""Trains one round on two made-up rows, so that XGBoost judges the parameters before any read.

This also tells how many outputs the objective has, which only XGBoost knows for every objective.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from xgboost.core import XGBoostError

from dask_boost._blocks.queries import QID
from dask_boost._internals import xgboost_native
from dask_boost._model.column_map import first_round_on_one_column
from dask_boost._model.model_json import NO_CONSTRAINTS, is_linear
from dask_boost._worker.boosting.metrics import scores_of

_MOST_TREES = 5000
"""A round of more trees is not tried, as it would take the client too much time and memory."""
_LABELS = ((0, 1), (1, 2), (0, 0))
"""Each objective and metric takes at least one of these pairs."""


@dataclass(frozen=True)
class Findings:
    """What a dry run tells about the fit."""

    outputs: int
    """The number of margins that a row has."""
    metrics: list[str] | None = None
    """The names under which XGBoost reports its scores, if any were computed."""


@dataclass(frozen=True)
class DryRun:
    """A fit, reduced to what XGBoost can refuse without seeing the data."""

    params: Mapping[str, Any]
    model: xgboost.Booster | None
    widths: Mapping[str, int]
    """The number of columns in each field of the training matrix, but for the features."""
    binned: bool
    has_python_objective: bool
    eval_widths: Mapping[str, int] | None
    """The same as ``widths`` for an eval set, or None if there is none."""

    def check_settings(self) -> None:
        """Raise if XGBoost does not know a name or a value. Nothing is trained."""
        with xgboost.config_context(), xgboost_native.xgboost_logging_to(lambda message: None):
            try:
                booster, _matrix = self._booster(_LABELS[0])  # XGBoost 3.2 needs it kept alive.
                booster.save_config()
            except XGBoostError as error:
                raise _without_stack(error) from None

    def run(self) -> Findings:
        """Train and evaluate one round. Raises what XGBoost raises."""
        counts = {name: int(value) for name, value in self.params.items() if str(value).isdecimal()}
        outputs = max(
            counts.get("num_class", 1), counts.get("num_target", 1), self.widths.get("label", 1)
        )
        if outputs * counts.get("num_parallel_tree", 1) > _MOST_TREES:
            self.check_settings()
            return Findings(outputs)
        errors = []
        # The ranks give any warnings. A `verbosity` in the parameters must not outlast this.
        with xgboost.config_context(), xgboost_native.xgboost_logging_to(lambda message: None):
            for labels in _LABELS:
                try:
                    return self._train(labels)
                except XGBoostError as error:
                    errors.append(_without_stack(error))
        # An error about the labels may be the fault of ours.
        raise min(errors, key=lambda error: "label" in str(error).lower())

    def _train(self, labels: tuple[int, int]) -> Findings:
        booster, matrix = self._booster(labels)
        objective = _flat_gradient if self.has_python_objective else None
        booster.update(matrix, 0, fobj=objective)
        outputs = booster.predict(matrix, output_margin=True).size // len(labels)
        booster.copy()  # As for a snapshot. XGBoost parses the names of metrics again.
        if self.eval_widths is None:
            return Findings(outputs)
        # Other eval sets may have what a metric needs, even if this one lacks it.
        widths = {"label": 1, "label_lower_bound": 1, "label_upper_bound": 1, **self.eval_widths}
        scores = scores_of(booster, self._matrix(widths, labels, matrix.num_col()))
        return Findings(outputs, [name for name, _ in scores])

    def _booster(self, labels: tuple[int, int]) -> tuple[xgboost.Booster, xgboost.DMatrix]:
        model, columns = self.model, 1
        if model is not None and is_linear(model):
            columns = model.num_features()
        elif model is not None:
            model = first_round_on_one_column(model)
        params = {name: value for name, value in self.params.items() if name not in NO_CONSTRAINTS}
        matrix = self._matrix(self.widths, labels, columns)
        booster = xgboost.Booster(params | {"nthread": 1, "device": "cpu"}, [matrix], model)
        booster.feature_names = booster.feature_types = None
        return booster, matrix

    def _matrix(
        self, widths: Mapping[str, int], labels: tuple[int, int], columns: int
    ) -> xgboost.DMatrix:
        def column(values: tuple[int, int], width: int) -> np.ndarray:
            return np.repeat(np.array(values, np.float32)[:, None], width, axis=1)

        fields: dict[str, Any] = {
            name: column(labels if name == "label" else (1, 1), width).squeeze()
            for name, width in widths.items()
            if name not in (QID, "weight")
        }
        if QID in widths:
            fields["group"] = [len(labels)]
        matrix = (xgboost.QuantileDMatrix if self.binned else xgboost.DMatrix)(
            column((0, 1), columns), nthread=1, **self._bins()
        )
        matrix.set_info(**fields)
        return matrix

    def _bins(self) -> dict[str, Any]:
        return {"max_bin": int(self.params["max_bin"])} if self.binned else {}


def _flat_gradient(margins: np.ndarray, matrix: xgboost.DMatrix) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros_like(margins), np.ones_like(margins)


def _without_stack(error: XGBoostError) -> XGBoostError:
    brief = XGBoostError(str(error).partition("Stack trace")[0].strip())
    brief.add_note(
        "XGBoost raised this in a trial on two rows. Check the parameters and xgb_model."
    )
    return brief
