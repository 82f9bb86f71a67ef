"""Reads a run of a matrix's rows back from a worker's blocks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dask_boost.cluster.agent import Agent
from dask_boost.data import sparse
from dask_boost.data.blocks import FEATURES, Values, rebatch
from dask_boost.data.catalog import Span
from dask_boost.data.encoder import Encoder
from dask_boost.matrix.dataset import Dataset, Form


@dataclass(frozen=True)
class Rows:
    lease: str
    matrix: str
    count: int
    spans: dict[str, list[Span]]
    widths: dict[str, int]
    encoder: Encoder
    as_sparse: bool

    @classmethod
    def of(cls, lease: str, dataset: Dataset, rows: range, form: Form) -> Rows:
        return cls(
            lease,
            dataset.state.id,
            len(rows),
            {name: dataset.catalog.spans(name, rows) for name in dataset.fields},
            {name: field.width for name, field in dataset.fields.items()}
            | {FEATURES: form.narrowing.width},
            dataset.encoder(form.narrowing),
            form.is_sparse,
        )

    def batches(
        self, agent: Agent, field: str, words: int, period: int = sys.maxsize
    ) -> Iterator[Values]:
        """At least one batch, because XGBoost takes an empty batch but not the lack of any."""
        if not self.count:
            empty = np.empty((0, self.widths[field]), np.float32)
            yield sparse.from_dense(empty) if self.as_sparse and field == FEATURES else empty
        for batch in rebatch(self._arrays(agent, field), words, min(period, self.count)):
            agent.check_lease(self.lease)
            yield batch
            del batch

    def whole(self, agent: Agent, field: str) -> Values:
        return next(self.batches(agent, field, sys.maxsize))

    def _arrays(self, agent: Agent, field: str) -> Iterator[Values]:
        for block in agent.holding(self.matrix).blocks.read(self.spans[field]):
            if field == FEATURES:
                yield from self.encoder.encode(block, as_sparse=self.as_sparse)
            else:
                yield block.values
            del block
