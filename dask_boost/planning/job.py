"""A fit, described by the sizes that decide how much memory it takes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """One matrix. The defaults describe the cheapest data, for a matrix that is not yet read."""

    rows: int
    width: int
    side_values: int = 1
    """Labels, weights, margins and bounds, a row."""
    storage: str = "auto"
    binned: bool = True
    """False for a ``DaskDMatrix``, whose raw values XGBoost keeps."""
    filled: float = 1.0
    """The share of values that are not missing."""
    has_missing: bool = False
    has_sparse_column: bool = False
    partition_bytes: int = 0
    """The largest partition, as Dask computes it."""
    is_frame: bool = False
    evaluated: bool = False


@dataclass(frozen=True)
class Trees:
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


@dataclass(frozen=True)
class Job:
    matrices: tuple[Shape, ...]
    """The training matrix, and then the others."""
    trees: Trees
    bins: int
    """Over all columns."""
    widest_column: int
    """The most bins that one column has."""
    sorting_rows: int = 0
    """Rows in one of the windows that are summarised, or 0 if an earlier fit found the cuts."""


@dataclass(frozen=True)
class Layout:
    """How one worker holds its rows."""

    parts: int
    on_disk: tuple[bool, ...]
    """For each matrix."""
    batch_values: int
    """Values handed to XGBoost at a time. On disk, each batch becomes one page."""
    blocks_on_disk: bool

    def has_shard_of(self, other: Layout) -> bool:
        """Whether the training shard built for one serves the other."""
        same_pages = not self.on_disk[0] or self.batch_values == other.batch_values
        return (self.parts, self.on_disk[0]) == (other.parts, other.on_disk[0]) and same_pages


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
