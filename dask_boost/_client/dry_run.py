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

from dask_boost import _internals
from dask_boost._blocks.queries import QID
from dask_boost._model.column_map import NO_CONSTRAINTS, first_round_on_one_column
from dask_boost._model.model_json import is_linear

_LABELS = ((0, 1), (1, 2))
"""Each objective and metric takes at least one of these pairs."""


@dataclass(frozen=True)
class DryRun:
    """A fit, reduced to what XGBoost can refuse without seeing the data."""

    params: Mapping[str, Any]
    model: xgboost.Booster | None
    widths: Mapping[str, int]
    """The number of columns in each field of the training matrix, but for the features."""
    binned: bool
    has_python_objective: bool
    is_scored: bool

    def check_settings(self) -> None:
        """Raise if XGBoost does not know a name or a value. Nothing is trained."""
        with xgboost.config_context(), _internals.xgboost_logging_to(lambda message: None):
            try:
                self._booster(_LABELS[0])[0].save_config()
            except XGBoostError as error:
                raise _without_stack(error) from None

    def outputs(self) -> int:
        """Train, and return the number of margins that a row has. Raises what XGBoost raises."""
        errors = []
        # The ranks give any warnings. A `verbosity` in the parameters must not outlast this.
        with xgboost.config_context(), _internals.xgboost_logging_to(lambda message: None):
            for labels in _LABELS:
                try:
                    return self._train(labels)
                except XGBoostError as error:
                    errors.append(_without_stack(error))
        # An error about the labels may be the fault of ours.
        raise min(errors, key=lambda error: "label" in str(error).lower())

    def _train(self, labels: tuple[int, int]) -> int:
        booster, matrix = self._booster(labels)
        objective = _flat_gradient if self.has_python_objective else None
        booster.update(matrix, 0, fobj=objective)
        if self.is_scored:
            # An eval set may have what a metric needs, even if the training matrix lacks it.
            widths = {"label": 1, "label_lower_bound": 1, "label_upper_bound": 1, **self.widths}
            booster.eval_set([(self._matrix(widths, labels, matrix.num_col()), "rows")])
        return booster.predict(matrix, output_margin=True).size // len(labels)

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
