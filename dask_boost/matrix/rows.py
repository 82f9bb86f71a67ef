"""Reads a run of a matrix's rows back from a worker's blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dask_boost.cluster.agent import Agent
from dask_boost.data.blocks import FEATURES, rebatch
from dask_boost.data.catalog import Span
from dask_boost.data.schema import Encoder, Schema
from dask_boost.matrix.dataset import Dataset


@dataclass(frozen=True)
class Rows:
    lease: str
    matrix: str
    count: int
    spans: dict[str, list[Span]]
    widths: dict[str, int]
    encoder: Encoder

    @classmethod
    def of(cls, lease: str, dataset: Dataset, rows: range, schema: Schema) -> Rows:
        return cls(
            lease,
            dataset.state.id,
            len(rows),
            {name: dataset.catalog.spans(name, rows) for name in dataset.fields},
            {name: field.width for name, field in dataset.fields.items()}
            | {FEATURES: schema.width},
            dataset.encoder(schema),
        )

    def batches(self, agent: Agent, field: str, rows: int) -> Iterator[np.ndarray]:
        """At least one batch, because XGBoost takes an empty batch but not the lack of any."""
        if not self.count:
            yield np.empty((0, self.widths[field]), np.float32)
        blocks = agent.holding(self.matrix).blocks.read(self.spans[field])
        arrays = (
            map(self.encoder.encode, blocks) if field == FEATURES else (b.values for b in blocks)
        )
        for batch in rebatch(arrays, rows):
            agent.check_lease(self.lease)
            yield batch
            del batch

    def whole(self, agent: Agent, field: str) -> np.ndarray:
        return next(self.batches(agent, field, max(1, self.count)))
