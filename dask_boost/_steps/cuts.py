"""The step that finds the cuts: the edges of the bins, which all shards share.

Workers summarise the rows in windows of a fixed size, and the summaries merge in a fixed tree. So
the cuts depend on neither the partitions nor the workers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dask_boost._binning.cuts import NO_THRESHOLDS, Cuts, summary_size
from dask_boost._binning.summary import Node, Summary, merge, merge_all, merge_siblings, summarise
from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, BlockKey, Values, column_counts
from dask_boost._fault_points import fault_point
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.plan import Plan
from dask_boost._planning.twins import choose_twins
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import Needs
from dask_boost._steps.plan import drop_shards, provisional_plan, spill_dask_data
from dask_boost._steps.rows import SORTED_WORDS, rows_for_worker, window_rows
from dask_boost._steps.transfer import planned_ranges, transfer_blocks
from dask_boost._table.cache import FeatureEncoding, ShardFormat, Summaries
from dask_boost._table.view import View
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.process import REUSED_BYTES
from dask_boost._worker.rows import Rows
from dask_boost._worker.threads import parallel_map
from dask_boost.errors import DataError

_MOST_CATEGORIES = 2**24
_SPARSE_VALUES_PER_BIN = 16
_MOST_NARROW_COLUMNS = 256
"""Up to this width a histogram takes about 1 MiB at most, so merging bins would save little."""
_LEAST_SORTED, _MOST_STRIDE = 2**18, 8
"""A sample of this many rows puts a cut within a tenth of a percent of its rank."""
_LARGE_SUMMARY_BYTES = 2**21
"""Larger summaries are kept out of the heap, as boosting would fill the holes that they leave."""
_Batch = tuple[int, Values, np.ndarray | None]
"""A window's number, and some of its rows with their weights. A dense window is one batch."""
_Nodes = tuple[list[Node], np.ndarray]
"""The summaries of some consecutive windows, and how many values each column has in them."""


@dataclass(frozen=True)
class _SummarySpec:
    """The windows that one worker is to summarise, and how."""

    rows: Rows
    window: int
    """The rows in a window."""
    first_window: int
    size: int
    """The points for each column in a summary."""
    stride: int
    """One row in so many is sorted, in the columns where a sample will do."""
    threads: int
    copies: set[BlockKey]
    """The blocks that the worker has only for its last window, and frees afterwards."""


def find_cuts(context: FitContext) -> ShardFormat:
    """Return the cuts and encoding for a fit. The matrix keeps them for later ones."""
    known = context.known_shard_format()
    if known:
        return known
    encoding = context.encoding()
    if not context.needs_cuts(encoding):
        provisional_plan(context)
        return context.keep_shard_format(ShardFormat(encoding, None))
    summaries = find_summaries(context.for_summarising())
    summary, counts, least_shares = summaries.summary, summaries.counts, summaries.least_shares
    if summaries.encoding.columns != encoding.columns:
        summarised = context.train.dataset.table.encoder(summaries.encoding.column_map).sources
        wanted = context.train.table.encoder(encoding.column_map).sources
        columns = pd.Index(summarised).get_indexer(wanted)
        summary, counts, least_shares = (
            summary.select(columns),
            counts[columns],
            least_shares[columns],
        )
    merges_bins = bool(least_shares.any())
    max_bin = context.model_spec.max_bin
    rows, twins = context.train.table.catalog.rows, None
    if encoding.may_have_twins:
        twins = choose_twins(encoding.column_map, summary, counts, rows, max_bin)
    cuts_for = functools.partial(Cuts.from_summary, summary, max_bin, least_shares, twins=twins)
    drawn_for = context.model_thresholds(encoding.column_map) if merges_bins else NO_THRESHOLDS
    cuts = cuts_for(drawn_for)
    complete = (
        frozenset() if encoding.is_sparse else frozenset(np.flatnonzero(counts == rows).tolist())
    )
    shard_format = ShardFormat(
        encoding, cuts, cuts_for if merges_bins else None, drawn_for, twins, complete
    )
    _check_codes(cuts, shard_format.column_map)
    return context.keep_shard_format(shard_format)


def find_summaries(context: FitContext) -> Summaries:
    """Return the summaries of all rows of the training matrix, with the matrix's own weights."""
    train, encoding = context.train.dataset, context.encoding()
    if train.summaries and train.summaries.suit(encoding, context.model_spec.max_bin):
        return train.summaries
    plan = provisional_plan(context)
    drop_shards(context, context.attempt.addresses)  # New cuts make them useless.
    spill_dask_data(context, plan)
    whole = View(train, columns=context.train.columns)
    ranges, window = planned_ranges(plan, whole), window_rows(whole.table, encoding)
    total = train.table.catalog.rows
    windows = {w: _whole_windows(rows, total, window) for w, rows in ranges.items()}
    # Fetch the rows that the worker is to train on as well, so that blocks travel only once.
    wanted = {w: range(rows.start, max(rows.stop, windows[w].stop)) for w, rows in ranges.items()}
    transfer_blocks(context, plan, Needs.of_ranges(train, wanted))
    with context.attempt.timed("summarising"):
        return train.keep_summaries(_summarise(context, plan, whole, encoding, windows))


def _whole_windows(rows: range, total: int, window: int) -> range:
    """Return the rows of the windows that start within a rank's range."""
    start, stop = (min(total, -(-edge // window) * window) for edge in (rows.start, rows.stop))
    return range(start, stop)


def _summarise(
    context: FitContext,
    plan: Plan,
    whole: View,
    encoding: FeatureEncoding,
    ranges: Mapping[str, range],
) -> Summaries:
    """Have each worker summarise its range of whole windows, and merge the results."""
    attempt, dataset, max_bin = context.attempt, whole.dataset, context.model_spec.max_bin
    size, window = summary_size(max_bin), window_rows(whole.table, encoding)
    least = _least_values(whole, encoding)
    planned = planned_ranges(plan, whole)

    def keys(rows: range) -> set[BlockKey]:
        return {
            span.key
            for name in dataset.table.fields
            for span in dataset.table.catalog.spans(name, rows)
        }

    specs = {
        worker.address: _SummarySpec(
            rows_for_worker(whole, ranges[worker.address], encoding),
            window,
            ranges[worker.address].start // window,
            size,
            min(_MOST_STRIDE, max(1, dataset.table.catalog.rows // _LEAST_SORTED)),
            worker._sorting_threads,
            keys(ranges[worker.address]) - keys(planned[worker.address]),
        )
        for worker in plan.workers
        if ranges[worker.address]
    }
    with attempt.progress("summarising", dataset.table.catalog.rows, "rows"):
        combine = functools.partial(_combine, size)
        parts = attempt.run("summarising", _summarise_task, specs, combine=combine)
        nodes, counts = functools.reduce(combine, parts)
    least_shares = np.where(least > 1, least / np.maximum(1, counts), 0)
    return Summaries(encoding, max_bin, merge_all(nodes, size), counts, least_shares)


def _least_values(whole: View, encoding: FeatureEncoding) -> np.ndarray:
    """Return how many values a bin of each column must hold."""
    dataset, column_map = whole.dataset, encoding.column_map
    least = np.full(column_map.width, dataset.min_values_per_bin or 1)
    is_wide = column_map.width > _MOST_NARROW_COLUMNS or encoding.as_version_1
    if dataset.binned and dataset.min_values_per_bin is None and is_wide:
        sources = whole.table.encoder(column_map).sources
        least[dataset.table.column_stats.sparse_columns.holds(sources)] = _SPARSE_VALUES_PER_BIN
    least[column_map.categorical_columns] = 1
    return least


def _check_codes(cuts: Cuts, column_map: ColumnMap) -> None:
    """Raise if a column that ``feature_types`` calls categorical holds anything but codes."""
    for position in column_map.schema.categorical_positions:
        codes = cuts.column(int(column_map.shard_positions.searchsorted(position)))
        if ((codes < 0) | (codes >= _MOST_CATEGORIES) | (codes % 1 != 0)).any():
            raise DataError(
                f"{column_map.schema.describe(position)} has the feature type 'c', but holds "
                f"values that are not whole numbers from 0 to {_MOST_CATEGORIES - 1}. Make it a "
                "categorical column."
            )


# On the workers


def _summarise_task(attempt: WorkerAttempt, spec: _SummarySpec) -> _Nodes:
    """Summarise this worker's windows, and merge their summaries as far as the tree allows."""
    counts = np.zeros(spec.rows.widths[FEATURES], np.int64)
    fault_point("summarising")

    def summarise_batch(batch: _Batch) -> tuple[int, Summary]:
        number, values, weights = batch
        if is_cuda(attempt.device) and not spec.rows.as_sparse:
            values = gpu.upload(values)
        return number, summarise(values, weights, spec.size, spec.stride)

    summaries = parallel_map(summarise_batch, _batches(attempt, spec, counts), spec.threads)
    join = functools.partial(merge, size=spec.size)
    nodes: list[Node] = []
    has_large_summaries = 4 * spec.size * len(counts) > _LARGE_SUMMARY_BYTES
    with attempt.reusing_buffers(_LARGE_SUMMARY_BYTES if has_large_summaries else REUSED_BYTES):
        for number, parts in itertools.groupby(summaries, lambda item: item[0]):
            leaf = Node(number, 1, functools.reduce(join, (summary for _, summary in parts)))
            nodes = merge_siblings([*nodes, leaf], spec.size)
            attempt.memory.check_summaries(sum(8 * len(node.summary.values) for node in nodes))
    attempt.store[spec.rows.matrix].blocks.discard(*spec.copies)
    return nodes, counts


def _combine(size: int, left: _Nodes, right: _Nodes) -> _Nodes:
    """Merge the results of neighbouring workers. The client does the last few merges."""
    return merge_siblings([*left[0], *right[0]], size), left[1] + right[1]


def _batches(attempt: WorkerAttempt, spec: _SummarySpec, counts: np.ndarray) -> Iterator[_Batch]:
    """Yield the rows in batches that can be sorted, and add each column's values to ``counts``."""
    rows, done, weights = spec.rows, 0, None
    weight_windows = rows.batches(attempt, "weight", spec.window)
    for values in rows.batches(attempt, FEATURES, SORTED_WORDS, spec.window):
        number, start = divmod(done, spec.window)
        done += values.shape[0]
        if "weight" in rows.pieces and not start:
            weights = next(weight_windows)[:, 0]
        counts += column_counts(values)
        of_batch = None if weights is None else weights[start : start + values.shape[0]]
        yield spec.first_window + number, values, of_batch
        attempt.advance("summarising", values.shape[0])
        del values
