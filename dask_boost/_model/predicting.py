"""Runs a model's trees over encoded rows, for predictions, scores and resumed fits alike."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._blocks.block import Values
from dask_boost._model.model_json import predicts_in_place


def predict_rows(
    booster: xgboost.Booster,
    rows: Values,
    base_margin: np.ndarray | None,
    options: dict[str, Any],
    *,
    in_place: bool,
    feature_types: list[str] | None = None,
) -> np.ndarray:
    """Return what ``Booster.predict`` gives with these options.

    Predicting ``in_place`` is faster, but gives only values and margins.
    """
    if not in_place:
        matrix = xgboost.DMatrix(
            rows, base_margin=base_margin, feature_types=feature_types, enable_categorical=True
        )
        return booster.predict(matrix, validate_features=False, **options)
    if scipy.sparse.issparse(rows):
        rows = scipy.sparse.csr_matrix(rows)  # XGBoost 3.2 takes no `csr_array` here.
    return booster.inplace_predict(
        rows,
        base_margin=base_margin,
        predict_type="margin" if options["output_margin"] else "value",
        iteration_range=options["iteration_range"],
        strict_shape=options["strict_shape"],
        validate_features=False,
    )


class Trees:
    """Some rounds of a model, which are added to the margins of rows."""

    def __init__(self, booster: xgboost.Booster, iteration_range: tuple[int, int] = (0, 0)) -> None:
        self._booster, self._in_place = booster, predicts_in_place(booster)
        self._options = {
            "output_margin": True,
            "iteration_range": iteration_range,
            "strict_shape": False,
        }

    def added_to(self, margins: np.ndarray | None, rows: Values) -> np.ndarray:
        """Return a row of margins for each row. None stands for the model's intercept."""
        added = predict_rows(self._booster, rows, margins, self._options, in_place=self._in_place)
        return added.reshape(rows.shape[0], -1)
