"""Runs a model's trees over encoded rows, for predictions, scores and resumed fits alike."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._blocks.block import Values, even_slices
from dask_boost._model.kernel import loading
from dask_boost._model.kernel.codes import TILE_ROWS, Codebook
from dask_boost._model.kernel.forest import Forest
from dask_boost._model.kernel.splits import Splits
from dask_boost._model.model_json import (
    count_outputs,
    intercept_margins,
    predicts_in_place,
    without_rounds,
)

_MARGINS = {"output_margin": True, "strict_shape": False}
_LEAST_ROWS = 2**15
"""Converting a tree for the kernel takes about as long as XGBoost takes to add it to these rows."""
_MOST_ROWS = 32 * TILE_ROWS
"""The rows whose codes one thread holds at a time."""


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
    """Some rounds of a model, which are added to the margins of rows. Threads may share this.

    It uses the compiled kernel where that is loaded and faster, and otherwise XGBoost's predictor.
    Both give the same bits. ``codebook`` is that of any codes that the caller keeps of its rows.
    """

    def __init__(
        self,
        booster: xgboost.Booster,
        iteration_range: tuple[int, int] = (0, 0),
        codebook: Codebook | None = None,
    ) -> None:
        self._booster, self._in_place = booster, predicts_in_place(booster)
        self._iteration_range = start, stop = iteration_range
        self._rounds = range(start, stop or booster.num_boosted_rounds())
        self._outputs = count_outputs(booster)
        self._rows_seen = 0
        self._converting = threading.Lock()
        self._of_codes = None
        if codebook and self._splits:
            self._of_codes = Forest.from_splits(self._splits, codebook)

    @property
    def reads_codes(self) -> bool:
        """Whether the caller's codes tell all that the splits ask, as on the same cuts they do."""
        return self._of_codes is not None

    def added_to_codes(
        self, margins: np.ndarray | None, tiles: np.ndarray, rows: int
    ) -> np.ndarray:
        """Do as ``added_to``, given the codes of so many rows."""
        assert self._of_codes is not None
        added = self._start(margins, rows)
        self._of_codes.add_to(added, tiles)
        return added

    def added_to(self, margins: np.ndarray | None, rows: Values, threads: int = 1) -> np.ndarray:
        """Return a row of margins for each row. None stands for the model's intercept."""
        added = self.by_kernel(margins, rows, threads)
        if added is None:
            options = _MARGINS | {"iteration_range": self._iteration_range}
            added = predict_rows(self._booster, rows, margins, options, in_place=self._in_place)
        return added.reshape(rows.shape[0], -1)

    def by_kernel(
        self, margins: np.ndarray | None, rows: Values, threads: int = 1
    ) -> np.ndarray | None:
        """Do as ``added_to``, or return None if XGBoost's predictor is the one to use."""
        self._rows_seen += rows.shape[0]
        if margins is not None and margins.size != rows.shape[0] * self._outputs:
            return None  # XGBoost says what is wrong.
        is_possible = loading.is_loaded() and isinstance(rows, np.ndarray)
        if not (is_possible and len(rows) >= TILE_ROWS // 2 and self._rows_seen >= _LEAST_ROWS):
            return None
        with self._converting:
            forest = self._forest
        if forest is None or not forest.beats_xgboost(rows.shape[1]):
            return None
        added = self._start(margins, len(rows))

        def add(part: tuple[int, int]) -> None:
            forest.add_to(added[slice(*part)], forest.codebook.tiles(rows[slice(*part)]))

        parts = even_slices(len(rows), min(_MOST_ROWS, -(-len(rows) // threads)))
        with ThreadPoolExecutor(threads, "dask-boost") as pool:
            list(pool.map(add, parts) if threads > 1 else map(add, parts))
        return added

    @cached_property
    def treeless(self) -> xgboost.Booster:
        """A model of one column that turns base margins into this model's predictions."""
        return without_rounds(self._booster, width=1)

    @cached_property
    def _splits(self) -> Splits | None:
        return Splits.from_booster(self._booster, self._rounds) if self._in_place else None

    @cached_property
    def _forest(self) -> Forest | None:
        splits = self._splits
        codebook = splits.least_codebook() if splits else None
        return Forest.from_splits(splits, codebook) if splits and codebook else None

    @cached_property
    def _intercept(self) -> np.ndarray:
        return intercept_margins(self._booster)

    def _start(self, margins: np.ndarray | None, rows: int) -> np.ndarray:
        """Return a new array of the margins that some rows have before these trees."""
        if margins is None:
            return np.tile(self._intercept, (rows, 1))
        return margins.astype(np.float32).reshape(rows, self._outputs)
