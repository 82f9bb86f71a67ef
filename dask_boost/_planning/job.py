"""The planner's inputs: the sizes that decide a fit's memory, and each worker's current usage.

``Layout``, which says how a worker holds its rows, is here too, since an earlier fit's layout is
part of the usage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class NnzProfile:
    """An upper bound on how many values any given number of a sparse matrix's rows store.

    Workers get equal numbers of rows but not of values, so each is projected to get the fullest.
    """

    rows: np.ndarray
    """The running total of rows over the blocks, from the fullest block to the emptiest."""
    values: np.ndarray
    """The running total of stored values, in the same order."""
    full_columns: int
    """The number of columns so full that XGBoost may keep an entry for every row."""
    rare_share: float
    """The share of the stored values that are in the other columns."""

    @classmethod
    def from_blocks(
        cls, rows: Sequence[int], values: Sequence[int], full_columns: int, rare: int
    ) -> NnzProfile:
        """Build a profile from each block's numbers of rows and of stored values.

        ``rare`` is the number of values outside the full columns.
        """
        order = np.argsort(-np.divide(values, rows))
        by_rows, by_values = (np.append(0.0, np.array(n)[order]).cumsum() for n in (rows, values))
        return cls(by_rows, by_values, full_columns, rare / max(1, by_values[-1]))

    def most(self, rows: int) -> float:
        """Return the number of values that the fullest ``rows`` rows store."""
        return float(np.interp(rows, self.rows, self.values))


@dataclass(frozen=True)
class MatrixStats:
    """The sizes and properties of one matrix that decide its memory.

    The defaults describe the cheapest data, for a matrix that is not yet read.
    """

    rows: int
    width: int
    """The number of columns that XGBoost sees."""
    side_values: int = 1
    """The number of labels, weights, margins and bounds in each row."""
    storage: str = "auto"
    binned: bool = True
    """Whether only bins are kept. False for a ``DaskDMatrix``, whose raw values XGBoost keeps."""
    filled: float = 1.0
    """The share of values that are not missing."""
    nnz: NnzProfile | None = None
    """The stored values if XGBoost is given sparse rows. It then replaces ``filled``."""
    longest_row: int | None = None
    """The most values that one sparse row stores."""
    has_missing: bool = False
    may_lack_complete_rows: bool = False
    """Whether every row of some shard may have a missing value."""
    has_sparse_column: bool = False
    """Whether some column may be so empty that XGBoost stores it sparsely."""
    has_twins: bool = False
    """Whether ``width`` counts twins, for which each batch is copied."""
    code_bytes: int = 0
    """The size of the codes that a working set keeps of each row, or 0 if it keeps none."""
    block_words: int | None = None
    """The total size of the feature blocks, in words. None means one for each row and column."""
    partition_bytes: int = 0
    """The size of the largest partition, as Dask computes it."""
    is_frame: bool = False
    converted_whole: bool = False
    """Whether a partition is converted at once (if sparse), or a block at a time (if dense)."""
    evaluated: bool = False
    """Whether metrics are computed on this matrix after each round."""
    is_read: bool = True
    """False while only the shape is known, and not whether values are missing."""
    has_margins: bool = False
    """Whether the rows start from margins of their own: a ``base_margin``, or a model's."""
    extra_bins: int = 0
    """The bins that a column has beyond those of the training matrix."""
    is_persisted: bool = False
    """Whether Dask holds the partitions, so that the blocks need not be kept."""
    block_share: float = 1.0
    """The most of the blocks that one worker holds, if they do not move with the rows."""
    query_starts: np.ndarray | None = field(default=None, compare=False)
    """The first row of each query, followed by the total number of rows. None without ``qid``."""

    @cached_property
    def largest_query(self) -> int:
        """The number of rows in the largest query, or 1 if there are no queries."""
        return 1 if self.query_starts is None else int(np.diff(self.query_starts).max())

    def stored(self, rows: int) -> float:
        """Return the most values, not counting missing ones, that ``rows`` rows have."""
        return self.nnz.most(rows) if self.nnz else rows * self.width * self.filled

    def words(self, rows: int) -> float:
        """Return the size in words of ``rows`` rows as XGBoost is given them, dense or CSR."""
        return 2 * self.nnz.most(rows) + rows if self.nnz else rows * self.width

    def block_bytes(self, rows: int) -> float:
        """Return the size of the blocks that hold ``rows`` rows, over all fields."""
        words = self.rows * self.width if self.block_words is None else self.block_words
        share = self.words(rows) / max(1, self.words(self.rows))
        return 4 * (words * share + rows * self.side_values)


@dataclass(frozen=True)
class ModelSpec:
    """The properties of the model and its training that decide memory, read from the parameters."""

    max_bin: int = 256
    max_depth: int = 6
    max_leaves: int = 0
    least_leaf_rows: float = 1
    """The fewest rows that ``min_child_weight`` lets a leaf have, which bounds a tree's size."""
    lossguide: bool = False
    outputs: int = 1
    """The number of predictions for each row: classes, targets or quantiles."""
    vector_leaf: bool = False
    parallel_trees: int = 1
    rounds: int = 10
    samples_by_gradient: bool = False
    approx: bool = False
    linear: bool = False
    only_adds_trees: bool = True
    """Whether a round leaves the earlier ones as they are."""
    one_rank: bool = False
    """Whether the fit must run on one rank, as XGBoost would silently go wrong on several."""
    plain_objective: bool = True
    """Whether the objective keeps nothing but gradients: squared error, logistic or softmax."""
    python_objective: bool = False
    custom_metric: bool = False
    cached_nodes: int = 65536
    """The most histograms to keep: the user's ``max_cached_hist_node``, or XGBoost's default."""
    initial_model_bytes: int = 0
    """The size of the ``xgb_model`` that training continues from."""
    sorts_scores: bool = False
    """Whether a metric sorts the predictions, as AUC and NDCG do."""
    ranks_queries: bool = False
    folds: int = 1
    """The number of models that grow side by side, which may be above 1 in cross-validation."""
    matrix_has_max_bin: bool = False
    """Whether ``max_bin`` was given to the matrix, so that the parameters cannot change it."""
    may_sample: bool = False
    """Whether the fit could have a working set."""


@dataclass(frozen=True)
class Job:
    """Everything that the planner knows about a fit: its matrices, its model and its bins."""

    matrices: tuple[MatrixStats, ...]
    """What gets a shard: the rows that each model trains on, followed by the other eval sets."""
    model_spec: ModelSpec
    bins: int
    """The total number of bins over all columns."""
    widest_column: int
    """The most bins that one column has."""
    window_rows: int = 0
    """The rows in each window that is summarised, or 0 if there are no cuts left to find."""
    summary_points: int | None = None
    """The number of points in the summary of all rows, once that is known."""
    category_bytes: dict[str, int] = field(default_factory=dict)
    """The size of one copy of each column's category names, by the column's description."""
    parents: tuple[MatrixStats, ...] = ()
    """The matrices whose blocks hold the rows, if some of ``matrices`` are subsets or folds."""
    streamed: tuple[MatrixStats, ...] = ()
    """With a working set, the training matrix and eval sets. ``matrices`` is then the sample."""

    @property
    def train(self) -> MatrixStats:
        """All the rows that the first model learns from, whether or not they are sampled."""
        return (self.streamed or self.matrices)[0]

    @property
    def sources(self) -> tuple[MatrixStats, ...]:
        """The matrices that are read. The cuts come from the first."""
        return self.parents or self.matrices

    @property
    def trained(self) -> tuple[MatrixStats, ...]:
        """The matrices that are trained on, one for each model."""
        return self.matrices[: self.model_spec.folds]

    @property
    def uses_kernel(self) -> bool:
        """Whether a working set adds its trees to the rows with the compiled kernel."""
        return any(matrix.code_bytes for matrix in self.streamed)

    def without_codes(self) -> Job:
        """Return the job as it is if a working set leaves the kernel out."""
        return self.with_matrices(lambda matrix: replace(matrix, code_bytes=0))

    def with_matrices(self, change: Callable[[MatrixStats], MatrixStats]) -> Job:
        """Return the job with every matrix passed through ``change``."""
        groups = (self.matrices, self.parents, self.streamed)
        matrices, parents, streamed = (tuple(map(change, group)) for group in groups)
        return replace(self, matrices=matrices, parents=parents, streamed=streamed)


@dataclass(frozen=True)
class Layout:
    """How one worker holds its rows."""

    parts: int
    """The worker's share of the rows, out of ``spread.PARTS``."""
    places: tuple[str, ...]
    """Where each matrix's shard lives: ``"gpu"``, ``"memory"`` or ``"disk"``."""
    batch_words: int
    """The words that are handed to XGBoost at a time. On disk, each batch becomes one page."""
    blocks_on_disk: bool
    """Whether the blocks wait on disk, and not in RAM, until they are binned."""
    page_bytes: int = 0
    """The size of the pages that a GPU reads from RAM."""

    def has_shard_of(self, other: Layout) -> bool:
        """Return whether a training shard that was built for ``other`` also serves this layout."""
        same_pages = self.places[0] != "disk" or self.batch_words == other.batch_words
        return (self.parts, self.places[0]) == (other.parts, other.places[0]) and same_pages


@dataclass(frozen=True)
class GpuUsage:
    """The state of a worker's GPU memory just before a fit, in bytes."""

    free: int
    """The memory available to XGBoost, including what the fit's own shards already take."""
    limit: int | None = None
    """dask-cuda's ``device_memory_limit``."""
    pool: int = 0
    """The memory that RMM has set aside, and that XGBoost cannot use."""
    results: int = 0
    """The memory that Dask's results take on the GPU."""


@dataclass(frozen=True)
class Usage:
    """The state of a worker's memory and disk just before a fit, in bytes."""

    held: int
    """The size of the process without the fit's own data."""
    spillable: int = 0
    """Dask's own results, which are not part of ``held`` and can be moved to disk."""
    shards: int = 0
    """The memory of the shards that an earlier fit left, which is not part of ``held``."""
    dask_data: int = 0
    """The size of all Dask's results, spilled ones too. Loading can bring those back to RAM."""
    disk_free: int = 2**60
    own_files: int = 0
    """The disk space of the fit's own data and of all kept blocks, which counts as free."""
    disk_allowance: int = 2**60
    """The disk space that ``boost.disk.limit`` leaves for this fit."""
    file_system: int = 0
    """An id of the file system that the worker spills to, which others on its host may share."""
    disk_is_memory: bool = False
    """Whether spill files take up RAM, as on tmpfs."""
    blocks_spilled: bool = False
    """Whether blocks of this fit are on disk because RAM had no room for them."""
    kept_blocks: int = 0
    """The size of the blocks that earlier fits on the same matrices have kept on disk."""
    layout: Layout | None = None
    """The layout of the shards that the worker has from an earlier fit, if any."""
    has_all_shards: bool = False
    """Whether all shards exist in that layout, so that only boosting remains to be done."""
    has_kernel: bool = False
    """Whether the tree kernel is loaded, and so is a part of ``held``."""
    gpu: GpuUsage | None = None
