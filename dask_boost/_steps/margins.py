"""Predicts a model's margins from the raw rows in the blocks, and not from their bins.

A bin stands for a range of values, so a tree that splits inside one is misread on binned rows. And
to predict from bins, XGBoost visits every column of every row, however sparse those are.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xgboost

from dask_boost._blocks.block import BLOCK_WORDS, FEATURES
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.kernel.loading import repays_loading
from dask_boost._model.model_json import count_trees
from dask_boost._model.predicting import Trees
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.rows import Rows


@dataclass(frozen=True)
class MarginModel:
    """A saved model with the columns of ``column_map``, and the rounds of it to predict with."""

    saved: bytes
    column_map: ColumnMap
    outputs: int
    iteration_range: tuple[int, int] = (0, 0)

    def booster(self, nthread: int) -> xgboost.Booster:
        return xgboost.Booster({"nthread": nthread}, model_file=bytearray(self.saved))

    def margins(
        self, attempt: WorkerAttempt, rows: Rows, still_needed: int, phase: str | None = None
    ) -> np.ndarray:
        """Return a row of margins for each of a worker's rows, with any ``base_margin`` in them.

        This runs on the worker, and advances the progress bar of ``phase``. The caller's work may
        yet take ``still_needed`` bytes, which the kernel has to leave room for.
        """
        if not rows.count:
            return np.empty((0, self.outputs), np.float32)
        return outside_communicator(lambda: self._margins(attempt, rows, still_needed, phase))

    def _margins(
        self, attempt: WorkerAttempt, rows: Rows, still_needed: int, phase: str | None
    ) -> np.ndarray:
        booster = self.booster(attempt.nthread)
        count = count_trees(booster, self.iteration_range)
        if not rows.as_sparse and repays_loading(rows.count, count):
            attempt.memory.load_kernel(beside=still_needed)
        trees, has_offsets = Trees(booster, self.iteration_range), "base_margin" in rows.pieces
        margins, stop = np.empty((rows.count, self.outputs), np.float32), 0
        if has_offsets:
            margins[:] = rows.whole(attempt, "base_margin")
        for batch in rows.batches(attempt, FEATURES, BLOCK_WORDS, enough=0):
            start, stop = stop, stop + batch.shape[0]
            offsets = margins[start:stop] if has_offsets else None
            margins[start:stop] = trees.added_to(offsets, batch, attempt.nthread)
            if phase:
                attempt.advance(phase, stop - start)
        return margins
