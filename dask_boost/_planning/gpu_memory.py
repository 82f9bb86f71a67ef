"""Projects the memory of a rank that boosts on a GPU: the GPU's, and what is left to the host.

The constants follow XGBoost's data structures, and have not been measured on a GPU.
``benchmarks/gpu.py`` sets them beside what a fit takes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask_boost._blocks.block import rows_in
from dask_boost._planning.job import Shape
from dask_boost._planning.memory import MIB, Projection, Terms

_RESERVED = 512 * MIB
"""Kernels that are loaded on first use, NCCL's buffers, and the cache of XGBoost's allocator."""
_NODE_BATCH = 2048
_PAGES_AT_ONCE = 3
"""One in use, and two on their way."""
_SPLIT_BYTES = 128
"""A candidate split, of which there is one for each column and node."""


@dataclass(frozen=True)
class GpuProjection(Projection):
    def on_gpu(self, cached_nodes: int) -> dict[str, Terms]:
        """By phase. Sorting a window takes less than binning a batch."""
        train, folds = self.job.matrices[0], self.job.trees.folds
        resident = [m for m in self._placed("gpu") if m.binned or m is train]
        paged = self._placed("memory") + self._placed("disk")
        shards = {
            "reserved": _RESERVED,
            "bins": sum(folds * self._packed(m, self.rows(m)) for m in resident),
            "raw values": sum(
                8 * folds * (m.stored(self.rows(m)) + self.rows(m))
                for m in self.job.matrices
                if not m.binned
            ),
            "cache pages": sum(self._shard_count * _PAGES_AT_ONCE * self._page(m) for m in paged),
        }
        nodes = self.histogram_nodes
        batch = min(2 if self.job.trees.lossguide else _NODE_BATCH, (nodes + 1) // 2)
        # The store doubles as it grows, and holds its old contents meanwhile.
        kept = 3 * min(nodes, cached_nodes + batch) + (batch if cached_nodes < nodes else 0)
        sides = sum(4 * self.rows(m) * m.side_values for m in self.job.matrices)
        # Beyond the CPU's: gradients in fixed point, and a second copy of the rows' order.
        more = (16 * self.job.trees.outputs + 8) * self.rows(train)
        boosting = {
            "per-row state": self._training_state() + folds * (sides + more),
            "histograms": folds * kept * self.histogram_bytes + batch * train.width * _SPLIT_BYTES,
            "conversion": max(map(self._conversion, resident), default=0),
        }
        batches = (self._uploaded(m) for m in self.job.matrices if not self._is_binned_on_host(m))
        return {
            "binning": shards | {"batch": max(batches, default=0)},
            "boosting": shards | boosting,
        }

    @property
    def disk_headroom(self) -> int:
        return int(2 * max(map(self._page, self._placed("disk")), default=0))

    def _place(self, shape: Shape) -> str:
        return next(
            p for m, p in zip(self.job.matrices, self.layout.places, strict=True) if m is shape
        )

    def _is_binned_on_host(self, shape: Shape) -> bool:
        """XGBoost then moves the bins to the GPU itself, and keeps the host's too."""
        return self._place(shape) == "gpu" and bool(shape.fill or not shape.binned)

    def _packed(self, shape: Shape, rows: int) -> float:
        """Every row is as long as the longest. Unless one is full, a code names its column too."""
        longest = min(shape.longest_row or shape.width, shape.width)
        codes = self.job.bins + 1 if shape.has_missing else self.job.widest_column
        return rows * longest * math.ceil(math.log2(max(2, codes))) / 8

    def _page(self, shape: Shape) -> float:
        """In RAM, batches are joined up to ``page_bytes``. On disk each is a page."""
        joined = self.layout.page_bytes if self._place(shape) == "memory" else 0
        whole = self._packed(shape, self.rows(shape))
        return min(whole, joined + self._packed(shape, self._batch_rows(shape)))

    def _uploaded(self, shape: Shape) -> float:
        rows = self._batch_rows(shape)
        return (
            4 * rows * shape.width
            + 12 * self._stored(shape, rows) * bool(shape.fill)
            + 16 * rows
            + self._packed(shape, rows)
        )

    def _conversion(self, shape: Shape) -> float:
        if not self._is_binned_on_host(shape):
            return 0
        # Raw values are sorted for XGBoost's sketch.
        return (4 if shape.binned else 24) * shape.stored(self.rows(shape)) + 8 * self.rows(shape)

    def _batch_rows(self, shape: Shape) -> int:
        if self._is_binned_on_host(shape):
            return super()._batch_rows(shape)
        return min(
            self.rows(shape),
            rows_in(self.layout.batch_words, max(shape.width, self._row_words(shape))),
        )

    def _bin_bytes(self, shape: Shape, rows: int) -> float:
        """On the host."""
        if self._is_binned_on_host(shape):
            return super()._bin_bytes(shape, rows)
        return 0 if self._place(shape) == "gpu" else self._packed(shape, rows)

    def _mapped_bytes(self, shape: Shape) -> float:
        return _PAGES_AT_ONCE * self._page(shape)

    def _histograms(self, cached_nodes: int) -> float:
        return 0

    def _page_buffers(self) -> float:
        return 0
