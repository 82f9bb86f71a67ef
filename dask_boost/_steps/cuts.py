"""Finds a matrix's cuts from the blocks on the workers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from dask.utils import format_bytes

from dask_boost._binning.cuts import NO_THRESHOLDS, Cuts, Thresholds, summary_size
from dask_boost._binning.summary import Node, Summary, finish, grow, merge, summarise
from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, Values, column_counts, rows_in
from dask_boost._client.dataset import Binning, Dataset, FeatureEncoding
from dask_boost._client.session import FitSession
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.plan import Plan
from dask_boost._steps.rows import Rows
from dask_boost._worker import process
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.threads import parallel_map
from dask_boost.errors import BudgetError, DataError

_MOST_CATEGORIES = 2**24
_SPARSE_VALUES_PER_BIN = 16
_RUN_WORDS = 2**22
"""The most that is sorted at once. Changing this changes the cuts, and so the models."""
_LEAST_SORTED, _MOST_STRIDE = 2**18, 8
"""A sample of this many rows puts a cut within a tenth of a percent of its rank."""
_Run = tuple[int, Values, np.ndarray | None]
"""A window's number, and some of its rows with their weights. A dense window is one run."""
_Found = tuple[list[Node], np.ndarray]
"""The summaries of some consecutive windows, and how many values each column has in them."""


def window_rows(dataset: Dataset, encoding: FeatureEncoding) -> int:
    """Rows that are summarised together. This depends on the data alone, as the cuts must."""
    row_words: float = encoding.column_map.width
    if encoding.is_sparse and dataset.is_read:
        stored = sum(block.stored for block in dataset.catalog.blocks[FEATURES])
        row_words = (
            2 * (stored / dataset.catalog.rows + dataset.written_zeros(encoding.column_map)) + 1
        )
    return min(2**17, rows_in(_RUN_WORDS, row_words))


def whole_windows(rows: range, total: int, window: int) -> range:
    """The rows of the windows that start within a rank's range."""
    start, stop = (min(total, -(-edge // window) * window) for edge in (rows.start, rows.stop))
    return range(start, stop)


@dataclass(frozen=True)
class _Summarise:
    rows: Rows
    window: int
    first_window: int
    size: int
    stride: int
    threads: int
    allowed: int
    counts_values: bool
    device: str


def find_binning(
    session: FitSession,
    plan: Plan,
    dataset: Dataset,
    encoding: FeatureEncoding,
    max_bin: int,
    ranges: Mapping[str, range],
    thresholds: Callable[[], Thresholds],
) -> Binning:
    """``ranges`` are whole windows, in order, whose blocks the workers hold."""
    size, window = summary_size(max_bin), window_rows(dataset, encoding)
    least = _least_values(dataset, encoding.column_map)
    merges = bool((least > 1).any())
    jobs = {
        worker.address: _Summarise(
            Rows.from_dataset(session.id, dataset, rows, encoding),
            window,
            rows.start // window,
            size,
            min(_MOST_STRIDE, max(1, dataset.catalog.rows // _LEAST_SORTED)),
            worker._sorting_threads,
            worker.allowed,
            merges,
            worker.device,
        )
        for worker in plan.workers
        if (rows := ranges[worker.address])
    }
    with session.step("summarising", dataset.catalog.rows, "rows"):
        join = functools.partial(_join, size)
        nodes, counts = functools.reduce(join, session.run("summarising", _summarise, jobs, join))
    least_shares = np.where(least > 1, least / np.maximum(1, counts), 0)
    summary = finish(nodes, size)
    cuts_for = functools.partial(Cuts.from_summary, summary, max_bin, least_shares)
    drawn_for = thresholds() if merges else NO_THRESHOLDS
    cuts = cuts_for(drawn_for)
    _check_codes(cuts, encoding.column_map)
    return Binning(encoding, cuts, cuts_for if merges else None, drawn_for)


def _least_values(dataset: Dataset, column_map: ColumnMap) -> np.ndarray:
    """How many values a bin of each column must hold."""
    least = np.full(column_map.width, dataset.min_values_per_bin or 1)
    if dataset.binned and dataset.min_values_per_bin is None:
        sources = dataset.encoder(column_map).sources
        least[dataset.column_stats.sparse_columns.holds(sources)] = _SPARSE_VALUES_PER_BIN
    least[column_map.categorical_columns] = 1
    return least


def _check_codes(cuts: Cuts, column_map: ColumnMap) -> None:
    for position in column_map.schema.categorical_positions:
        codes = cuts.column(column_map.column_of(position))
        if ((codes < 0) | (codes >= _MOST_CATEGORIES) | (codes % 1 != 0)).any():
            raise DataError(
                f"{column_map.schema.describe(position)} has the feature type 'c', but holds "
                f"values "
                f"that are not whole numbers from 0 to {_MOST_CATEGORIES - 1}. "
                "Make it a categorical column."
            )


@process.reusing_buffers()
def _summarise(plugin: BoostWorkerPlugin, job: _Summarise) -> _Found:
    counts = np.zeros(job.rows.widths[FEATURES], np.int64)

    def summarise_run(run: _Run) -> tuple[int, Summary]:
        number, values, weights = run
        with gpu.using(job.device):
            uploads = is_cuda(job.device) and not job.rows.as_sparse
            values = gpu.upload(values) if uploads else values
            return number, summarise(values, weights, job.size, job.stride)

    summaries = parallel_map(summarise_run, _runs(plugin, job, counts), job.threads)
    join = functools.partial(merge, size=job.size)
    nodes: list[Node] = []
    for number, runs in itertools.groupby(summaries, lambda item: item[0]):
        leaf = Node(number, 1, functools.reduce(join, (summary for _, summary in runs)))
        nodes = grow([*nodes, leaf], job.size)
        _check_room(plugin, nodes, job.allowed)
    return nodes, counts


def _join(size: int, left: _Found, right: _Found) -> _Found:
    return grow([*left[0], *right[0]], size), left[1] + right[1]


def _check_room(plugin: BoostWorkerPlugin, nodes: list[Node], allowed: int) -> None:
    """The plan cannot know how many distinct values there are. Merging holds them twice."""
    size = sum(8 * len(node.summary.values) for node in nodes)
    ceiling = (allowed + plugin.resources.memory_limit) // 2
    if size > allowed // 10 and process.resident() + 2 * size > ceiling:
        raise BudgetError(
            f"The columns have so many distinct values that summarising them takes over "
            f"{format_bytes(size)} on worker {plugin.worker.name}, which is allowed "
            f"{format_bytes(allowed)}. Their histograms would take more. Give the workers more "
            "memory, round the values, or use fewer columns."
        )


def _runs(plugin: BoostWorkerPlugin, job: _Summarise, counts: np.ndarray) -> Iterator[_Run]:
    """Adds to ``counts`` as it goes."""
    rows, done, weights = job.rows, 0, None
    weight_windows = rows.batches(plugin, "weight", job.window)
    for values in rows.batches(plugin, FEATURES, _RUN_WORDS, job.window):
        number, start = divmod(done, job.window)
        done += values.shape[0]
        if "weight" in rows.spans and not start:
            weights = next(weight_windows)[:, 0]
        if job.counts_values:
            counts += column_counts(values)
        own = None if weights is None else weights[start : start + values.shape[0]]
        yield job.first_window + number, values, own
        plugin.advance("summarising", values.shape[0])
        del values
