"""Predicts a model's margins from the raw rows in the blocks, and not from their bins.

A bin stands for a range of values, so a tree that splits inside one is misread on binned rows. And
to predict from bins, XGBoost visits every column of every row, however sparse those are.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._blocks.block import BLOCK_WORDS, FEATURES
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.model_json import predicts_in_place
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.rows import Rows


@dataclass(frozen=True)
class MarginModel:
    """A saved model with the columns of ``column_map``, and the rounds of it to predict with."""

    saved: bytes
    column_map: ColumnMap
    outputs: int
    iteration_range: tuple[int, int] = (0, 0)

    def margins(
        self, plugin: BoostWorkerPlugin, rows: Rows, phase: str | None = None
    ) -> np.ndarray:
        """Return a row of margins for each of a worker's rows, with any ``base_margin`` in them.

        This runs on the worker, and advances the progress bar of ``phase``.
        """
        return outside_communicator(lambda: self._margins(plugin, rows, phase))

    def _margins(self, plugin: BoostWorkerPlugin, rows: Rows, phase: str | None) -> np.ndarray:
        params: dict[str, Any] = {"nthread": plugin.check_attempt(rows.attempt_id).spec.nthread}
        booster, stop = xgboost.Booster(params, model_file=bytearray(self.saved)), 0
        has_offsets, is_in_place = "base_margin" in rows.pieces, predicts_in_place(booster)
        margins = np.empty((rows.count, self.outputs), np.float32)
        if has_offsets and rows.count:
            margins[:] = rows.whole(plugin, "base_margin")
        for batch in rows.batches(plugin, FEATURES, BLOCK_WORDS, enough=0) if rows.count else ():
            start, stop = stop, stop + batch.shape[0]
            offsets = margins[start:stop] if has_offsets else None
            if is_in_place:
                found = booster.inplace_predict(
                    # XGBoost 3.2 takes no `csr_array` here.
                    scipy.sparse.csr_matrix(batch) if rows.as_sparse else batch,
                    iteration_range=self.iteration_range,
                    predict_type="margin",
                    validate_features=False,
                    base_margin=offsets,
                )
            else:
                matrix = xgboost.DMatrix(batch, base_margin=offsets, **params)
                found = booster.predict(
                    matrix,
                    output_margin=True,
                    iteration_range=self.iteration_range,
                    validate_features=False,
                )
            margins[start:stop] = found.reshape(-1, self.outputs)
            if phase:
                plugin.advance(phase, stop - start)
        return margins
