"""Projects the memory of a rank that boosts on a GPU: the GPU's, and what is left to the host.

The constants follow XGBoost's data structures, and have not been measured on a GPU.
``benchmarks/gpu.py`` sets them beside what a fit takes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask_boost._blocks.block import rows_in
from dask_boost._planning.job import MatrixStats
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
        train, folds = self.job.matrices[0], self.job.model_spec.folds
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
        batch = min(2 if self.job.model_spec.lossguide else _NODE_BATCH, (nodes + 1) // 2)
        # The store doubles as it grows, and holds its old contents meanwhile.
        kept = 3 * min(nodes, cached_nodes + batch) + (batch if cached_nodes < nodes else 0)
        sides = sum(4 * self.rows(m) * m.side_values for m in self.job.matrices)
        # Beyond the CPU's: gradients in fixed point, and a second copy of the rows' order.
        more = (16 * self.job.model_spec.outputs + 8) * self.rows(train)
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

    def _place(self, matrix: MatrixStats) -> str:
        return next(
            p for m, p in zip(self.job.matrices, self.layout.places, strict=True) if m is matrix
        )

    def _is_binned_on_host(self, matrix: MatrixStats) -> bool:
        """XGBoost then moves the bins to the GPU itself, and keeps the host's too."""
        return self._place(matrix) == "gpu" and bool(matrix.nnz or not matrix.binned)

    def _packed(self, matrix: MatrixStats, rows: int) -> float:
        """Every row is as long as the longest. Unless one is full, a code names its column too."""
        longest = min(matrix.longest_row or matrix.width, matrix.width)
        codes = self.job.bins + 1 if matrix.has_missing else self.job.widest_column
        return rows * longest * math.ceil(math.log2(max(2, codes))) / 8

    def _page(self, matrix: MatrixStats) -> float:
        """In RAM, batches are joined up to ``page_bytes``. On disk each is a page."""
        joined = self.layout.page_bytes if self._place(matrix) == "memory" else 0
        whole = self._packed(matrix, self.rows(matrix))
        return min(whole, joined + self._packed(matrix, self._batch_rows(matrix)))

    def _uploaded(self, matrix: MatrixStats) -> float:
        rows = self._batch_rows(matrix)
        return (
            4 * rows * matrix.width
            + 12 * self._stored(matrix, rows) * bool(matrix.nnz)
            + 16 * rows
            + self._packed(matrix, rows)
        )

    def _conversion(self, matrix: MatrixStats) -> float:
        if not self._is_binned_on_host(matrix):
            return 0
        # Raw values are sorted for XGBoost's sketch.
        return (4 if matrix.binned else 24) * matrix.stored(self.rows(matrix)) + 8 * self.rows(
            matrix
        )

    def _batch_rows(self, matrix: MatrixStats) -> int:
        if self._is_binned_on_host(matrix):
            return super()._batch_rows(matrix)
        return min(
            self.rows(matrix),
            rows_in(self.layout.batch_words, max(matrix.width, self._row_words(matrix))),
        )

    def _bin_bytes(self, matrix: MatrixStats, rows: int) -> float:
        """On the host."""
        if self._is_binned_on_host(matrix):
            return super()._bin_bytes(matrix, rows)
        return 0 if self._place(matrix) == "gpu" else self._packed(matrix, rows)

    def _mapped_bytes(self, matrix: MatrixStats) -> float:
        return _PAGES_AT_ONCE * self._page(matrix)

    def _histograms(self, cached_nodes: int) -> float:
        return 0

    def _page_buffers(self) -> float:
        return 0
