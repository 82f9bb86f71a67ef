"""What the client tells a rank that boosts on a working set."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dask_boost._model.kernel.codes import Codebook
from dask_boost._worker.binning import BinningSpec
from dask_boost._worker.rows import Rows
from dask_boost._worker.store import ShardKey


@dataclass(frozen=True)
class StreamSpec:
    """A rank's rows of one matrix, whose blocks are all on its worker."""

    first_row: int
    """The number of the first of them among the rows of the matrix."""
    chunks: list[Rows]
    """Consecutive rows that one thread handles at a time. There is at least one chunk."""
    codebook: Codebook | None
    """The codes to keep of the rows, which later passes read in their place."""


@dataclass(frozen=True)
class WorkingSetSpec:
    """What one rank needs in order to draw and bin its part of each sample."""

    rows: int
    """The most rows in a sample, over all ranks."""
    rounds_per_draw: int
    seed: int
    streams: list[StreamSpec]
    """The training matrix, and then each eval set."""
    parts: dict[str, int]
    """Each rank's address and its share of a sample, in rank order."""
    shard: ShardKey
    """Where the sample's shard is held. Its ``matrix`` is the id of the ``Scratch`` too."""
    block_rows: int
    """The rows in each block of a sample."""
    threads: int
    """How many chunks the worker has the cores and the memory to compute at once."""
    boosting_bytes: int
    """The memory that the plan projects for boosting on a sample."""
    binning: BinningSpec
    feature_weights: np.ndarray | None
