"""Reads a run of a matrix's rows back from a worker's blocks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dask_boost._blocks import sparse
from dask_boost._blocks.block import FEATURES, Span, Values, rebatch
from dask_boost._client.dataset import Dataset, Form
from dask_boost._model.classes import Classes
from dask_boost._model.encoder import Encoder
from dask_boost._worker.plugin import Agent


@dataclass(frozen=True)
class Rows:
    lease: str
    matrix: str
    count: int
    spans: dict[str, list[Span]]
    widths: dict[str, int]
    encoder: Encoder
    as_sparse: bool
    classes: Classes | None

    @classmethod
    def of(cls, lease: str, dataset: Dataset, rows: range, form: Form) -> Rows:
        return cls(
            lease,
            dataset.state.id,
            len(rows),
            {name: dataset.catalog.spans(name, rows) for name in dataset.fields},
            dataset.side_widths | {FEATURES: form.narrowing.width},
            dataset.encoder(form.narrowing),
            form.is_sparse,
            form.classes,
        )

    def batches(
        self,
        agent: Agent,
        field: str,
        words: int,
        period: int = sys.maxsize,
        kept: np.ndarray | None = None,
        enough: int = sys.maxsize,
    ) -> Iterator[Values]:
        """At least one batch, because XGBoost takes an empty batch but not the lack of any."""
        arrays, count = self._arrays(agent, field), self.count
        if kept is not None:
            arrays, count = _masked(arrays, kept), int(kept.sum())
        if not count:
            empty = np.empty((0, self.widths[field]), np.float32)
            yield sparse.from_dense(empty) if self.as_sparse and field == FEATURES else empty
        for batch in rebatch(arrays, words, min(period, count), enough):
            agent.check_lease(self.lease)
            yield batch
            del batch

    def whole(self, agent: Agent, field: str, kept: np.ndarray | None = None) -> Values:
        return next(self.batches(agent, field, sys.maxsize, kept=kept))

    def _arrays(self, agent: Agent, field: str) -> Iterator[Values]:
        for block in agent.holding(self.matrix).blocks.read(self.spans[field]):
            if field == FEATURES:
                yield from self.encoder.encode(block, as_sparse=self.as_sparse)
            elif field == "label" and self.classes:
                yield self.classes.numbers(block.labels[0])[block.values.astype(np.intp)]
            else:
                yield block.values
            del block


def _masked(arrays: Iterator[Values], kept: np.ndarray) -> Iterator[Values]:
    stop = 0
    for array in arrays:
        start, stop = stop, stop + array.shape[0]
        yield array[np.flatnonzero(kept[start:stop])]
