"""A range of a matrix's rows, which the client names and a worker reads back from its blocks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dask_boost._blocks import sparse
from dask_boost._blocks.block import FEATURES, Span, Values, rebatch, rows_that_fit
from dask_boost._client.dataset import Dataset, FeatureEncoding
from dask_boost._model.classes import Classes
from dask_boost._model.encoder import Encoder
from dask_boost._worker.plugin import BoostWorkerPlugin

SORTED_WORDS = 2**22
"""The most that is sorted at once. Changing this changes the cuts, and so the models."""


def window_rows(dataset: Dataset, encoding: FeatureEncoding) -> int:
    """Return how many rows are summarised together. Like the cuts, it depends on the data alone."""
    row_words: float = encoding.column_map.width
    if encoding.is_sparse and dataset.is_read:
        stored = sum(block.stored for block in dataset.catalog.blocks[FEATURES])
        zeros = dataset.written_zeros(encoding.column_map)
        row_words = 2 * (stored / dataset.catalog.rows + zeros) + 1
    return min(2**17, rows_that_fit(SORTED_WORDS, row_words))


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows of a matrix, and how to encode them for XGBoost.

    The client makes one with ``from_dataset``. The other methods run on a worker.
    """

    attempt_id: str
    matrix: str
    count: int
    spans: dict[str, list[Span]]
    """The blocks that hold the rows, by field."""
    widths: dict[str, int]
    encoder: Encoder
    as_sparse: bool
    classes: Classes | None

    @classmethod
    def from_dataset(
        cls, attempt_id: str, dataset: Dataset, rows: range, encoding: FeatureEncoding
    ) -> Rows:
        return cls(
            attempt_id,
            dataset.state.id,
            len(rows),
            {name: dataset.catalog.spans(name, rows) for name in dataset.fields},
            dataset.side_widths | {FEATURES: encoding.column_map.width},
            dataset.encoder(encoding.column_map),
            encoding.is_sparse,
            encoding.classes,
        )

    def batches(
        self,
        plugin: BoostWorkerPlugin,
        field: str,
        words: int,
        period: int = sys.maxsize,
        kept: np.ndarray | None = None,
        enough: int = sys.maxsize,
    ) -> Iterator[Values]:
        """Yield a field's encoded rows, in batches of the sizes that ``rebatch`` is given.

        ``kept`` is a mask that selects rows. There is always at least one batch, because XGBoost
        takes an empty batch but not the lack of any.
        """
        arrays, count = self._arrays(plugin, field), self.count
        if kept is not None:
            arrays, count = _masked(arrays, kept), int(kept.sum())
        if not count:
            empty = np.empty((0, self.widths[field]), np.float32)
            yield sparse.from_dense(empty) if self.as_sparse and field == FEATURES else empty
        for batch in rebatch(arrays, words, min(period, count), enough):
            plugin.check_attempt(self.attempt_id)
            yield batch
            del batch

    def whole(
        self, plugin: BoostWorkerPlugin, field: str, kept: np.ndarray | None = None
    ) -> Values:
        """Return a field's encoded rows as one array."""
        return next(self.batches(plugin, field, sys.maxsize, kept=kept))

    def _arrays(self, plugin: BoostWorkerPlugin, field: str) -> Iterator[Values]:
        for block in plugin.store[self.matrix].blocks.read(self.spans[field]):
            if field == FEATURES:
                yield from self.encoder.encode(block, as_sparse=self.as_sparse)
            elif field == "label" and self.classes:
                yield self.classes.numbers(block.category_names[0])[block.values.astype(np.intp)]
            else:
                yield block.values
            del block


def _masked(arrays: Iterator[Values], kept: np.ndarray) -> Iterator[Values]:
    stop = 0
    for array in arrays:
        start, stop = stop, stop + array.shape[0]
        yield array[np.flatnonzero(kept[start:stop])]
