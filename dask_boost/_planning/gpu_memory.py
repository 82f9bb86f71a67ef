"""Projects the GPU memory and the host memory of a rank that boosts on a GPU.

The constants follow XGBoost's data structures, and have not been measured on a GPU.
``benchmarks/gpu.py`` compares them with what a fit takes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask_boost._blocks.block import rows_that_fit
from dask_boost._planning.job import MatrixStats
from dask_boost._planning.memory import MIB, Projection, Terms

GPU_RESERVED = 512 * MIB
"""Room for kernels that load on first use, NCCL's buffers and XGBoost's allocator cache."""
_NODE_BATCH = 2048
"""The most histograms that XGBoost builds at a time on a GPU."""
_PAGES_AT_ONCE = 3
"""The pages that a shard holds at a time: one in use, and two being prefetched."""
_SPLIT_BYTES = 128
"""The size of a candidate split, of which there is one for each column and node."""


@dataclass(frozen=True)
class GpuProjection(Projection):
    """The projection for a rank on a GPU. The inherited methods give the host's part."""

    def on_gpu(self, cached_nodes: int) -> dict[str, Terms]:
        """Return the projected GPU memory, by phase and term.

        Summarising is left out, because sorting a window takes less than binning a batch.
        """
        train, folds = self.job.matrices[0], self.job.model_spec.folds
        resident = [m for m in self._placed("gpu") if m.binned or self._is_trained(m)]
        paged = self._placed("memory") + self._placed("disk")
        shards = {
            "reserved": GPU_RESERVED,
            "bins": sum(self._packed_bytes(m, self.rows(m)) for m in resident),
            "raw values": sum(
                8 * (m.stored(self.rows(m)) + self.rows(m))
                for m in self.job.matrices
                if not m.binned
            ),
            "cache pages": sum(_PAGES_AT_ONCE * self._gpu_page_bytes(m) for m in paged),
        }
        nodes = self.histogram_nodes
        batch = min(2 if self.job.model_spec.lossguide else _NODE_BATCH, (nodes + 1) // 2)
        # XGBoost's histogram buffer doubles as it grows, and holds its old contents meanwhile.
        kept = 3 * min(nodes, cached_nodes + batch) + (batch if cached_nodes < nodes else 0)
        sides = sum(4 * self.rows(m) * m.side_values for m in self.job.matrices)
        # Unlike a CPU, a GPU also keeps fixed-point gradients and a second copy of the row order.
        trained_rows = sum(map(self.rows, self.job.trained))
        gpu_only_state = (16 * self.job.model_spec.outputs + 8) * trained_rows
        boosting = {
            "per-row state": self._training_state() + sides + gpu_only_state,
            "histograms": folds * kept * self.histogram_bytes + batch * train.width * _SPLIT_BYTES,
            "conversion": max(map(self._conversion_bytes, resident), default=0),
        }
        batches = (
            self._upload_bytes(m) for m in self.job.matrices if not self._is_binned_on_host(m)
        )
        return {
            "binning": shards | {"batch": max(batches, default=0)},
            "boosting": shards | boosting,
        }

    @property
    def disk_headroom(self) -> int:
        """The disk space that must stay free for writing: twice the largest page."""
        return int(2 * max(map(self._gpu_page_bytes, self._placed("disk")), default=0))

    def _place(self, matrix: MatrixStats) -> str:
        return next(
            p for m, p in zip(self.job.matrices, self.layout.places, strict=True) if m is matrix
        )

    def _is_binned_on_host(self, matrix: MatrixStats) -> bool:
        """Return whether a matrix that lives on the GPU is first built on the host.

        XGBoost then moves the bins to the GPU itself, and keeps the host's copy too.
        """
        return self._place(matrix) == "gpu" and bool(matrix.nnz or not matrix.binned)

    def _packed_bytes(self, matrix: MatrixStats, rows: int) -> float:
        """Return the size of ``rows`` rows in XGBoost's bit-packed GPU format (ELLPACK).

        Every row is padded to the longest. If no row is complete, each code must identify its
        column as well as its bin, which takes more bits.
        """
        longest = min(matrix.longest_row or matrix.width, matrix.width)
        codes = self.job.widest_column + (1 if matrix.has_missing else 0)
        if matrix.has_missing and (longest < matrix.width or matrix.may_lack_complete_rows):
            codes = self.job.bins + 1
        return rows * longest * math.ceil(math.log2(max(2, codes))) / 8

    def _gpu_page_bytes(self, matrix: MatrixStats) -> float:
        """Return the size of one page that the GPU reads from the host.

        In RAM, batches are joined up to ``Layout.page_bytes``. On disk, each batch is a page.
        """
        joined = self.layout.page_bytes if self._place(matrix) == "memory" else 0
        whole = self._packed_bytes(matrix, self.rows(matrix))
        return min(whole, joined + self._packed_bytes(matrix, self._batch_rows(matrix)))

    def _upload_bytes(self, matrix: MatrixStats) -> float:
        """Return the GPU memory that uploading and binning one batch takes."""
        rows = self._batch_rows(matrix)
        return (
            4 * rows * matrix.width
            + (12 * self._stored(matrix, rows) if matrix.nnz else 0)
            + 16 * rows
            + self._packed_bytes(matrix, rows)
        )

    def _conversion_bytes(self, matrix: MatrixStats) -> float:
        """Return the temporary GPU memory for converting a shard that was built on the host."""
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
            rows_that_fit(self.layout.batch_words, max(matrix.width, self._row_words(matrix))),
        )

    def _bin_bytes(self, matrix: MatrixStats, rows: int) -> float:
        """Return the size of the bins of ``rows`` rows on the host."""
        if self._is_binned_on_host(matrix):
            return super()._bin_bytes(matrix, rows)
        return 0 if self._place(matrix) == "gpu" else self._packed_bytes(matrix, rows)

    def _mapped_bytes(self, matrix: MatrixStats) -> float:
        return _PAGES_AT_ONCE * self._gpu_page_bytes(matrix)

    def _histograms(self, cached_nodes: int) -> float:
        return 0

    def _page_buffers(self, train: MatrixStats) -> float:
        return 0
