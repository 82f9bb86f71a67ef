"""Finds a matrix's cuts from the blocks on the workers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dask_boost.binning import forest
from dask_boost.binning.cuts import Cuts, summary_size
from dask_boost.binning.summary import summarise
from dask_boost.cluster.agent import Agent
from dask_boost.cluster.lease import Lease
from dask_boost.cluster.threads import parallel_map
from dask_boost.data.blocks import FEATURES, rows_in
from dask_boost.data.schema import Schema
from dask_boost.errors import DataError
from dask_boost.matrix.dataset import Dataset
from dask_boost.matrix.rows import Rows

_MOST_CATEGORIES = 2**24


def window_rows(width: int) -> int:
    """Rows that are sorted together. Changing this changes the cuts, and so the models."""
    return min(2**17, rows_in(2**22, width))


def whole_windows(rows: range, total: int, width: int) -> range:
    """The rows of the windows that start within a rank's range."""
    window = window_rows(width)
    start, stop = (min(total, -(-edge // window) * window) for edge in (rows.start, rows.stop))
    return range(start, stop)


@dataclass(frozen=True)
class _Summarise:
    rows: Rows
    first_window: int
    size: int
    threads: int


def find_cuts(
    lease: Lease,
    dataset: Dataset,
    schema: Schema,
    max_bin: int,
    ranges: Mapping[str, range],
    threads: Mapping[str, int],
) -> Cuts:
    """``ranges`` are whole windows, in order, whose blocks the workers hold."""
    size = summary_size(max_bin)
    jobs = {
        worker: _Summarise(
            Rows.of(lease.id, dataset, rows, schema),
            rows.start // window_rows(schema.width),
            size,
            threads[worker],
        )
        for worker, rows in ranges.items()
        if rows
    }
    forests = lease.run("summarising", _summarise, jobs)
    cuts = Cuts.of(forest.finish(itertools.chain(*forests), size), max_bin)
    for position in schema.categorical_positions:
        codes = cuts.column(position)
        if ((codes < 0) | (codes >= _MOST_CATEGORIES) | (codes % 1 != 0)).any():
            raise DataError(
                f"{schema.describe(position)} has the feature type 'c', but holds values that are "
                f"not whole numbers from 0 to {_MOST_CATEGORIES - 1}. Make it a categorical column."
            )
    return cuts


def _summarise(agent: Agent, job: _Summarise) -> list[forest.Node]:
    rows = job.rows
    window = window_rows(rows.widths[FEATURES])

    def leaf(item: tuple[int, np.ndarray, np.ndarray | None]) -> forest.Node:
        number, values, weights = item
        summary = summarise(values, None if weights is None else weights[:, 0], job.size)
        return forest.Node(number, 1, summary)

    windows = zip(
        itertools.count(job.first_window),
        rows.batches(agent, FEATURES, window),
        rows.batches(agent, "weight", window) if "weight" in rows.spans else itertools.repeat(None),
    )
    return forest.grow(parallel_map(leaf, windows, job.threads), job.size)
