"""A fit, described by the sizes that decide how much memory it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class NnzProfile:
    """The values that sparse rows store. Workers get equal rows, but not equal values."""

    rows: np.ndarray
    values: np.ndarray
    """Running totals over the blocks, from the fullest to the emptiest."""
    full_columns: int
    """Those that XGBoost may keep an entry of every row for."""
    rare_share: float
    """Of the values, those in other columns."""

    @classmethod
    def from_blocks(
        cls, rows: Sequence[int], values: Sequence[int], full_columns: int, rare: int
    ) -> NnzProfile:
        order = np.argsort(-np.divide(values, rows))
        by_rows, by_values = (np.append(0.0, np.array(n)[order]).cumsum() for n in (rows, values))
        return cls(by_rows, by_values, full_columns, rare / max(1, by_values[-1]))

    def most(self, rows: int) -> float:
        return float(np.interp(rows, self.rows, self.values))


@dataclass(frozen=True)
class MatrixStats:
    """One matrix. The defaults describe the cheapest data, for a matrix that is not yet read."""

    rows: int
    width: int
    """The columns that XGBoost sees."""
    side_values: int = 1
    """Labels, weights, margins and bounds, a row."""
    storage: str = "auto"
    binned: bool = True
    """False for a ``DaskDMatrix``, whose raw values XGBoost keeps."""
    filled: float = 1.0
    """The share of values that are not missing."""
    nnz: NnzProfile | None = None
    """In place of that, where XGBoost is given sparse rows."""
    longest_row: int | None = None
    """The most values that one of those has."""
    has_missing: bool = False
    has_sparse_column: bool = False
    block_words: int | None = None
    """The size of the features' blocks. None is a word for each row and column."""
    partition_bytes: int = 0
    """The largest partition, as Dask computes it."""
    is_frame: bool = False
    converted_whole: bool = False
    """A sparse partition is; a dense one is converted a block at a time."""
    evaluated: bool = False
    query_starts: np.ndarray | None = field(default=None, compare=False)

    @cached_property
    def largest_query(self) -> int:
        return 1 if self.query_starts is None else int(np.diff(self.query_starts).max())

    def stored(self, rows: int) -> float:
        """The most values that so many rows have."""
        return self.nnz.most(rows) if self.nnz else rows * self.width * self.filled

    def words(self, rows: int) -> float:
        """Their size as XGBoost is given them."""
        return 2 * self.nnz.most(rows) + rows if self.nnz else rows * self.width

    def block_bytes(self, rows: int) -> float:
        words = self.rows * self.width if self.block_words is None else self.block_words
        share = self.words(rows) / max(1, self.words(self.rows))
        return 4 * (words * share + rows * self.side_values)


@dataclass(frozen=True)
class ModelSpec:
    """What the parameters say about the model."""

    max_bin: int = 256
    max_depth: int = 6
    max_leaves: int = 0
    least_leaf_rows: float = 1
    lossguide: bool = False
    outputs: int = 1
    """Classes, targets or quantiles."""
    vector_leaf: bool = False
    parallel_trees: int = 1
    rounds: int = 10
    samples_by_gradient: bool = False
    approx: bool = False
    linear: bool = False
    one_rank: bool = False
    """XGBoost would give a wrong model on several, without a word."""
    plain_objective: bool = True
    """Squared error, logistic or softmax, which keep nothing but gradients."""
    python_objective: bool = False
    cached_nodes: int = 65536
    """The most histograms the user lets XGBoost keep; this is its own default."""
    initial_model_bytes: int = 0
    sorts_scores: bool = False
    """For a metric such as AUC or NDCG."""
    ranks_queries: bool = False
    folds: int = 1
    """In cross-validation, so many models grow together. Each has all rows, to train or test."""


@dataclass(frozen=True)
class Job:
    matrices: tuple[MatrixStats, ...]
    """The training matrix, and then the others."""
    model_spec: ModelSpec
    bins: int
    """Over all columns."""
    widest_column: int
    """The most bins that one column has."""
    sorting_rows: int = 0
    """Rows in one of the windows that are summarised, or 0 if an earlier fit found the cuts."""
    summary_points: int | None = None
    """In the summary of all rows, once that is known."""


@dataclass(frozen=True)
class Layout:
    """How one worker holds its rows."""

    parts: int
    places: tuple[str, ...]
    """For each matrix: ``"gpu"``, ``"memory"`` or ``"disk"``."""
    batch_words: int
    """What is handed to XGBoost at a time. On disk, each batch becomes one page."""
    blocks_on_disk: bool
    page_bytes: int = 0
    """Of the pages that a GPU reads from RAM."""

    def has_shard_of(self, other: Layout) -> bool:
        """Whether the training shard built for one serves the other."""
        same_pages = self.places[0] != "disk" or self.batch_words == other.batch_words
        return (self.parts, self.places[0]) == (other.parts, other.places[0]) and same_pages


@dataclass(frozen=True)
class GpuUsage:
    free: int
    """To XGBoost, counting what the fit's own shards take."""
    limit: int | None = None
    """dask-cuda's ``device_memory_limit``."""
    pool: int = 0
    """What RMM has set aside, and XGBoost cannot use."""
    results: int = 0
    """What Dask keeps there."""


@dataclass(frozen=True)
class Usage:
    """A worker's memory and disk just before a fit."""

    held: int
    """The size of the process without the fit's own data."""
    spillable: int = 0
    """Dask's own results, which are not part of ``held`` and can be moved to disk."""
    shards: int = 0
    """The memory of the shards that an earlier fit left, which is not part of ``held``."""
    dask_data: int = 0
    """All of Dask's results, on disk too. Loading a persisted input brings them back to RAM."""
    disk_free: int = 2**60
    own_files: int = 0
    """What the fit's data takes on disk already, and so is free as far as the fit goes."""
    disk_allowance: int = 2**60
    """What ``boost.disk.limit`` leaves."""
    file_system: int = 0
    disk_is_memory: bool = False
    blocks_spilled: bool = False
    layout: Layout | None = None
    """That of the shards it has from an earlier fit."""
    has_all_shards: bool = False
    """With that layout, only boosting remains to be done."""
    gpu: GpuUsage | None = None
