"""Projects one worker's memory and disk, term by term.

The constants follow XGBoost's data structures and are checked by ``benchmarks/memory_grid.py``.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from dask_boost._binning.cuts import summary_size
from dask_boost._blocks.block import BLOCK_WORDS, rows_that_fit
from dask_boost._planning.job import Job, Layout, MatrixStats
from dask_boost._planning.spread import PARTS

Terms = dict[str, float]
"""Bytes by the name of what takes them, such as ``"bins"`` or ``"histograms"``."""
MIB = 2**20
RESERVED = 32 * MIB
"""Room for code that is paged in later, thread stacks, network buffers and allocator slack."""
_FRESH_WORKER = 300 * MIB
"""What Python, Dask, pandas and XGBoost take."""
KEPT_ON_TMPFS = 32 * MIB
"""The most that a worker keeps of raw rows on tmpfs, where files take memory."""
STAGING_SHARE = 0.5
"""Blocks stay in RAM while the process is below this share of what it is allowed."""
UNKNOWN_PARTITION = 256 * MIB
"""The size that is assumed for a partition until a worker has seen one."""
SIMILAR_LIMITS = 1.25
"""Workers whose memory limits are within this factor are taken to have room for the same work."""
WHOLE_SHARE = 1 / 16
"""Parquet is read in batches if a partition takes over this share of what a worker is allowed."""
CONVERSION_BYTES = 4 * BLOCK_WORDS * 3
"""What one thread needs to convert, store or send a block."""
MOST_GATHERED = 8
"""The most summaries that the client fetches. More than that are first merged among the workers."""
_NODE_BATCH = 512
"""XGBoost builds this many histograms at a time, whatever ``max_cached_hist_node`` says."""
MODEL_COPIES = 3
"""Returning the model takes this many times the memory that it holds while it grows."""
_NODE_BYTES = 100 * MODEL_COPIES
NAME_COPIES = 22
"""A fit holds its category names about so many times: in the tasks' arguments, for pandas, in the
shards, and twice in the model, which is copied for snapshots and to be returned."""
CHUNK_VALUES = 2**19
"""The most margins in a chunk, which is what a thread handles at a time in a pass over all rows."""
MOST_CANDIDATES = 2
"""A draw sets aside at most so many times the rows that it expects."""
BUILT_IN_METRICS = "XGBoost's own metrics in place of a function, which is given all rows at once"


def names_bytes(names: Collection[str]) -> int:
    """Return the size of one copy of some category names, with their entries in a list or dict."""
    # Text that is not ASCII is larger in the model's JSON, where each character is an escape.
    return sum(24 + len(name) * (1 if name.isascii() else 6) for name in names)


def reading_bytes(computed: int, converted: int, is_frame: bool) -> int:
    """Return the peak memory of a task that computes a partition and converts it to blocks.

    ``computed`` and ``converted`` are the bytes that go through each step. An array needs room for
    casts and selections. Reading Parquet peaks at 3.8 times the frame that it returns.
    """
    return (4 if is_frame else 3) * computed + min(CONVERSION_BYTES, 3 * converted)


def room_on_a_fresh_worker(allowed: float) -> float:
    """Return what tasks may take of a worker's allowed memory, where it cannot be measured."""
    return max(allowed / 2, allowed - _FRESH_WORKER)


def predicting_bytes(result: int) -> int:
    """Return the peak memory of predicting a result of this size, and of a task that then uses it.

    Writing a frame to Parquet takes two more copies of it.
    """
    return 3 * result + CONVERSION_BYTES


def scoring_bytes(rows: int, outputs: int, side_values: int, copies: int = 0) -> int:
    """Return the peak memory of ``evaluate``: copies of the margins and labels, and their order.

    ``copies`` is the number of further ones.
    """
    row_bytes = 48 + 20 * outputs + 12 * side_values + 4 * copies * (outputs + side_values)
    return rows * row_bytes + min(CONVERSION_BYTES, 1000 * rows)


def custom_metric_bytes(rows: int, outputs: int, side_values: int) -> tuple[int, int]:
    """Return what a custom metric on so many rows keeps between rounds, and what a call takes.

    A call has the predictions and labels. The function is allowed what scikit-learn's take, which
    is a few copies of those as float64, and their order.
    """
    return rows * (8 + 4 * side_values), rows * (64 + 16 * outputs + 8 * side_values)


def page_headroom(rows: int, width: int, stored: float, bins: int) -> int:
    """Return the disk space that must be free before XGBoost writes a page of this shape.

    XGBoost aborts its process if a write fails. The result is twice the costliest kind of page, as
    other workers may be writing to the same disk.
    """
    entries = min(rows * width, 5 * stored)
    return int(2 * (4 * stored + 10 * entries + 8 * rows + _cuts_bytes(width, bins)))


def bin_copies(matrix: MatrixStats, rows: int, stored: float, widest: int) -> tuple[float, float]:
    """Return the sizes of XGBoost's two copies of the bins of some rows with ``stored`` values.

    One is by row, for building histograms. The other is by column, for splitting rows. ``widest``
    is the most bins that a column of the training matrix has.
    """
    values, widest = rows * matrix.width, widest + matrix.extra_bins
    code = 1 if widest <= 2**8 else 2 if widest <= 2**16 else 4
    if not matrix.has_missing:
        return values * code, values * code
    if not matrix.has_sparse_column:
        return 4 * stored, values * (code + 1 / 8)
    # Each entry gets a row number too. From 20% full, a column has one for every row.
    entries = min(values, 5 * stored)
    nnz = matrix.nnz
    if nnz:
        entries = min(entries, nnz.full_columns * rows + nnz.rare_share * stored)
    return 4 * stored, entries * (code + 1 / 8 + 8)


def _cuts_bytes(width: int, bins: int) -> int:
    """Return the size of the cuts, which every page and in-memory matrix keeps, however small."""
    return 32 * width + 24 * bins


@dataclass(frozen=True)
class Projection:
    """The memory and disk that one worker would need for a job, given a layout.

    ``summarising``, ``binning`` and ``boosting`` return the terms of those phases. The planner adds
    what does not depend on XGBoost: loading, the blocks, and what the worker already holds.
    """

    job: Job
    layout: Layout
    nthread: int
    ranks: int
    """The number of workers that train together."""

    def rows(self, matrix: MatrixStats) -> int:
        """Return the most rows of a matrix that this worker can get, as no query is split."""
        share = -(-matrix.rows * self.layout.parts // PARTS)
        return min(matrix.rows, share + matrix.largest_query - 1)

    @property
    def block_bytes(self) -> int:
        """The size of this worker's blocks over all matrices, and of any working set's arrays."""
        return sum(map(self._block_bytes, self.job.sources)) + self._scratch_bytes()

    @property
    def keepable_bytes(self) -> int:
        """The size of those of its blocks that are worth keeping for later fits."""
        return sum(self._block_bytes(m) for m in self.job.sources if not m.is_persisted)

    def _block_bytes(self, matrix: MatrixStats) -> int:
        rows = min(self.rows(matrix), math.ceil(matrix.block_share * matrix.rows))
        return int(matrix.block_bytes(rows))

    def _scratch_bytes(self) -> int:
        """Return the size of the streamed rows' codes, fields and margins, and of candidates."""
        if not self.job.streamed:
            return 0
        sample, outputs = self.job.matrices[0], self.job.model_spec.outputs
        rows = min(MOST_CANDIDATES * self.rows(sample), self.rows(self.job.train))
        words = sample.words(rows) + rows * (sample.side_values + outputs)
        for matrix in self.job.streamed:
            fields_and_margins = matrix.side_values + outputs
            codes = matrix.code_bytes / 4
            if matrix is self.job.train:
                words += self.rows(matrix) * (codes + fields_and_margins)
            if matrix.evaluated:  # It may have scores for AUC too.
                words += self.rows(matrix) * (codes + fields_and_margins + outputs)
        return int(4 * words)

    def passes(self, threads: int) -> Terms:
        """Return the terms for a working set's pass that computes so many chunks at once."""
        if not self.job.streamed:
            return {}
        spec, each = self.job.model_spec, 0.0
        for matrix in self.job.streamed:
            rows = min(self.rows(matrix), CHUNK_VALUES // spec.outputs or 1)
            words = min(matrix.words(self.rows(matrix)), BLOCK_WORDS)
            rows = min(rows, rows_that_fit(int(words), self._row_words(matrix)))
            # A block, and its encoded copy. Then the arrays with a value for each row or margin.
            features = (16 if matrix.nnz else 8) * words + rows * matrix.code_bytes
            each = max(each, features + rows * (40 + 24 * spec.outputs + 8 * matrix.side_values))
        # One more chunk is being read. The histograms of labels and priorities take the rest.
        return {"chunks": (threads + 0.5) * each + 4 * (threads + 4) * MIB}

    @property
    def cache_bytes(self) -> int:
        """The size of the cache files that XGBoost writes for the shards on disk."""
        return int(sum(self._pages(m) * self._page_bytes(m) for m in self._placed("disk")))

    @property
    def disk_headroom(self) -> int:
        """The disk space that must stay free, so that XGBoost can write its largest page."""
        headroom = 0
        for matrix in self._placed("disk"):
            rows = self._batch_rows(matrix)
            stored = self._stored(matrix, rows) if matrix.nnz else rows * matrix.width
            headroom = max(headroom, page_headroom(rows, matrix.width, stored, self.job.bins))
        return headroom

    @property
    def shard_bytes(self) -> int:
        """The memory that the shards keep between fits."""
        return int(sum(self._shards().values()))

    @property
    def tree_nodes(self) -> int:
        """The most nodes that one tree can have, or 0 for a linear model."""
        model_spec = self.job.model_spec
        leaves = min(
            max(matrix.rows for matrix in self.job.trained) / model_spec.least_leaf_rows,
            model_spec.max_leaves or math.inf,
        )
        if model_spec.max_depth:
            leaves = min(leaves, 2 ** min(model_spec.max_depth, 40))
        return 0 if model_spec.linear else max(1, 2 * int(leaves) - 1)

    @property
    def histogram_nodes(self) -> int:
        """The number of a tree's nodes that get a histogram: all but the deepest level."""
        depth = self.job.model_spec.max_depth
        return min(self.tree_nodes, 2 ** min(depth, 40) - 1) if depth else self.tree_nodes

    @property
    def histogram_bytes(self) -> int:
        """The size of one node's histogram."""
        model_spec = self.job.model_spec
        return 16 * self.job.bins * (model_spec.outputs if model_spec.vector_leaf else 1)

    def model_bytes(self, rounds: int) -> int:
        """Return the model's memory after ``rounds`` rounds of full trees, with its copies."""
        model_spec = self.job.model_spec
        node = (
            _NODE_BYTES + 48 * model_spec.outputs
            if model_spec.vector_leaf
            else _NODE_BYTES * model_spec.outputs
        )
        count = model_spec.folds * rounds * model_spec.parallel_trees
        return 6 * model_spec.initial_model_bytes + count * self.tree_nodes * node

    def summarising(self, threads: int) -> Terms:
        """Return the terms for finding the cuts, with ``threads`` windows being sorted at once."""
        train, window = self.job.sources[0], self.job.window_rows
        if not (window and train.rows):
            return {}
        size = summary_size(self.job.model_spec.max_bin)
        windows = math.ceil(self.rows(train) / window)
        # Summaries are merged pairwise, in a tree. A worker keeps one for each level at either end
        # of its rows, and two for the merge under way.
        count = 2 * math.log2(windows + 1) + 2
        stored = train.stored(self.rows(train))
        if self.ranks > MOST_GATHERED:
            # The last merge among the workers joins two such sets, each of many workers' rows.
            neighbours = self.ranks / MOST_GATHERED
            count, stored = 4 * math.log2(neighbours * windows + 1) + 2, 2 * neighbours * stored
        points = min(train.width * size * count, 2 * stored)
        points = min(points, count * (self.job.summary_points or math.inf))
        kept = 8 * (points + count * train.width)
        rows = min(window, train.rows)
        if train.nnz:
            # The rows, their pieces, a copy by column with weights, and scratch space for the
            # columns that are being sorted.
            sorting = 14 * min(train.words(rows), BLOCK_WORDS) + 16 * MIB + 48 * train.width
        else:
            sorting = 8 * train.words(rows) + 16 * 20 * rows  # Two copies, and scratch space.
        sorting += 8 * min(size * train.width, train.stored(rows))  # The window's summary.
        return {"sorting": min(threads, windows) * sorting + 16 * MIB, "summaries": kept}

    def binning(self) -> Terms:
        """Return the terms for building the shards from the blocks."""
        batch = max(self._batch_bytes(m) for m in self.job.matrices)
        page = max((self._page_bytes(m) for m in self._placed("disk")), default=0)
        # The reference matrix and its sketch, and a count of each bin for each thread.
        cuts = self.job.bins * (100 + 8 * self.nthread) + 200 * self.job.matrices[0].width
        labels = max(8 * self.rows(m) * m.side_values for m in self.job.matrices)
        if self.job.parents and not self.job.streamed:
            # The chosen rows are copied out of each block, and peers fetch blocks meanwhile.
            blocks = max(matrix.words(matrix.rows) for matrix in self.job.parents)
            batch += 4 * min(blocks, 4 * BLOCK_WORDS)
        return self._shards() | {"batch": batch + page + labels, "cuts": cuts}

    def boosting(self, cached_nodes: int, model_bytes: int) -> Terms:
        """Return the terms for training, given the histograms to cache and the model's size."""
        terms = self._shards()
        terms["per-row state"] += self._training_state()
        trained = self.job.trained
        terms |= {"histograms": len(trained) * self._histograms(cached_nodes), "model": model_bytes}
        if self.job.model_spec.custom_metric:
            terms["custom metric"] = self._custom_metric()
        # Lists to sample from, and another copy of the cuts.
        terms["columns"] = sum(96 * train.width for train in trained)
        terms["page buffers"] = sum(
            self._page_buffers(train) for train in self._placed("disk") if self._is_trained(train)
        )
        if not trained[0].binned and not self.job.model_spec.linear:
            # XGBoost 3.2 gathers every rank's sketch on every rank.
            stored, width = max(m.stored(self.rows(m)) for m in trained), trained[0].width
            of_rank = min(2.4 * MIB * width, 48 * stored) + 200 * width
            terms["sketch"] = of_rank + 32 * min(8 * self.job.bins, stored) * self.ranks
        return terms

    def on_gpu(self, cached_nodes: int) -> dict[str, Terms]:
        """Return the projected GPU memory by phase and term, which is empty for a rank on a CPU."""
        return {}

    def _placed(self, *places: str) -> list[MatrixStats]:
        """Return the matrices whose shards the layout puts in any of these places."""
        pairs = zip(self.job.matrices, self.layout.places, strict=True)
        return [matrix for matrix, place in pairs if place in places]

    def _is_trained(self, matrix: MatrixStats) -> bool:
        return any(matrix is train for train in self.job.trained)

    def _page_buffers(self, train: MatrixStats) -> float:
        """Return the size of XGBoost's buffers for splitting rows, which each page has its own of.

        Rounds touch more and more of them: half after the first, nine tenths after sixty.
        """
        splits = min(_NODE_BATCH // 2, (self.histogram_nodes + 1) // 2)
        splits = 1 if self.job.model_spec.lossguide else splits
        return self._pages(train) * splits * 32 * 2**10

    def _shards(self) -> Terms:
        """Return the terms for the finished shards, which binning and boosting both hold."""
        mapped = sum(map(self._mapped_bytes, self._placed("disk")))
        sides = sum(4 * self.rows(m) * m.side_values for m in self.job.matrices)
        return {
            "bins": sum(self._bin_bytes(m, self.rows(m)) for m in self._placed("memory", "gpu")),
            "cache pages": mapped,
            "per-row state": sides,
        }

    def _mapped_bytes(self, matrix: MatrixStats) -> float:
        """Return the resident part of the memory-mapped pages of a shard on disk.

        A pass touches one copy of one page's bins, and only the start of the pages read ahead.
        """
        mapped = min(2 if self.nthread <= 2 else 3, self._pages(matrix))
        page = self._page_bytes(matrix)
        if not matrix.binned:
            return mapped * page
        rows = self._batch_rows(matrix)
        touched = 8 * rows + max(self._bin_copies(matrix, rows))
        return min(
            mapped * page, touched + mapped * (_cuts_bytes(matrix.width, self.job.bins) + 4 * MIB)
        )

    def _bin_copies(self, matrix: MatrixStats, rows: int) -> tuple[float, float]:
        return bin_copies(matrix, rows, self._stored(matrix, rows), self.job.widest_column)

    def _stored(self, matrix: MatrixStats, rows: int) -> float:
        """Return the number of values in ``rows`` of this worker's rows, at average density."""
        return matrix.stored(self.rows(matrix)) * rows / max(1, self.rows(matrix))

    def _bin_bytes(self, matrix: MatrixStats, rows: int) -> float:
        """Return the size of ``rows`` rows inside XGBoost: bins, cuts and any raw values."""
        total = (
            8 * rows
            + _cuts_bytes(matrix.width, self.job.bins)
            + sum(self._bin_copies(matrix, rows))
        )
        if matrix.binned:
            return total
        raw = 8 * self._stored(matrix, rows) + 8 * rows
        if not self._is_trained(matrix):
            return raw
        # approx and gblinear keep a second copy of the values, sorted by column.
        return total + raw * (3 if self.job.model_spec.approx or self.job.model_spec.linear else 1)

    def _batch_rows(self, matrix: MatrixStats) -> int:
        return min(
            self.rows(matrix), rows_that_fit(self.layout.batch_words, self._row_words(matrix))
        )

    def _row_words(self, matrix: MatrixStats) -> float:
        rows = max(1, self.rows(matrix))
        return matrix.words(rows) / rows

    def _batch_bytes(self, matrix: MatrixStats) -> float:
        """Return the memory for assembling one batch from blocks, to hand it to XGBoost."""
        whole = not matrix.binned and matrix in self._placed("memory", "gpu")
        rows = self.rows(matrix) if whole else self._batch_rows(matrix)
        # The batch, and two blocks on their way into it.
        batch = self._row_words(matrix) * rows * (2 if matrix.has_twins else 1)
        words = batch + 2 * min(matrix.words(self.rows(matrix)), BLOCK_WORDS)
        # Sparse pieces are joined all at once, and encoding one takes copies.
        return (8 if matrix.nnz else 4) * words

    def _pages(self, matrix: MatrixStats) -> int:
        return max(1, math.ceil(self.rows(matrix) / max(1, self._batch_rows(matrix))))

    def _page_bytes(self, matrix: MatrixStats) -> float:
        return self._bin_bytes(matrix, self._batch_rows(matrix))

    def _training_state(self) -> float:
        """Return the memory that boosting and evaluation keep for each row, over all rows."""
        model_spec = self.job.model_spec
        # Row partitions and positions; then a prediction and a gradient pair for each output.
        per_row = 24 + 12 * model_spec.outputs + (8 if model_spec.outputs > 1 else 0)
        per_row += 8 * model_spec.outputs  # Finding the intercept takes gradients of its own.
        per_row += 8 * model_spec.outputs if model_spec.vector_leaf else 0
        per_row += 4 * (model_spec.parallel_trees + 1) if model_spec.parallel_trees > 1 else 0
        per_row += 12 if model_spec.samples_by_gradient else 0
        per_row += 0 if model_spec.plain_objective else 8
        if model_spec.python_objective:
            per_row += 32 * model_spec.outputs
        # Ranking keeps the order within each query, and scratch space to find it.
        per_row += 24 if model_spec.ranks_queries else 0
        evaluated = [self.rows(m) for m in self.job.matrices if m.evaluated]
        training = per_row * sum(map(self.rows, self.job.trained))
        # The margins that were given, those that training starts from, and the latest.
        training += sum(
            12 * model_spec.outputs * self.rows(m) for m in self.job.matrices if m.has_margins
        )
        scoring = (16 + 8 * model_spec.outputs) * sum(evaluated)
        sorting = (
            (40 + 4 * model_spec.outputs) * max(evaluated, default=0)
            if model_spec.sorts_scores
            else 0
        )
        return training + scoring + sorting

    def _custom_metric(self) -> float:
        """Return the memory for giving a function all rows of each eval set, one after another."""
        outputs, streamed = self.job.model_spec.outputs, self.job.streamed
        evaluated = [matrix for matrix in streamed or self.job.matrices if matrix.evaluated]
        sizes = [custom_metric_bytes(m.rows, outputs, m.side_values) for m in evaluated]
        copies = 1.0 if self.ranks > 1 else 0.0
        if streamed:  # An eval set has no shard then, so a rank holds its own rows' fields as well.
            copies += 1 / self.ranks
        return copies * sum(kept for kept, _ in sizes) + max((call for _, call in sizes), default=0)

    def _histograms(self, cached_nodes: int) -> float:
        """Return the size of the histograms that are cached, being sent, or private to a thread."""
        nodes = self.histogram_nodes
        batch = min(2 if self.job.model_spec.lossguide else _NODE_BATCH, (nodes + 1) // 2)
        kept = max(batch, min(nodes, cached_nodes))
        # Without its parent in the cache, a node's sibling is built and sent as well.
        sent = (batch / 2 if cached_nodes >= nodes else batch) / self.ranks if self.ranks > 1 else 0
        return (kept + sent + (self.nthread if nodes else 0)) * self.histogram_bytes
