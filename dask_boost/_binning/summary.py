"""A mergeable summary of how each column's values are distributed.

Each window of rows is summarised on its own. Merging loses detail, so the result depends on the
order of the merges. ``merge_siblings`` and ``merge_all`` therefore merge in a fixed binary tree
over the windows' numbers, which makes the result the same however the windows are spread over
workers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dask_boost._blocks import gpu
from dask_boost._blocks.block import Values, mix, run_starts

_STRIPE_POINTS = 2**17
"""How many points are worked on at a time, so that temporaries stay small on wide data."""
_STRIPE_COLUMNS = 16
"""How many dense columns are transposed at a time: one cache line of each row."""
_SAMPLE_ROWS_PER_POINT = 8
"""The fewest rows that a sample has for each point of the summary."""
_COMMON_BUCKETS = 4
"""A value is very common if its weight would fill more than this many buckets."""


@dataclass(frozen=True)
class Summary:
    """An approximate distribution of each column, as points in increasing order of value.

    A point is a value and the weight of the rows that it stands for. A column with few distinct
    values has a point for each. A column's minimum and maximum are always points.
    """

    offsets: np.ndarray
    """Where each column's points start in ``values`` and ``weights``, followed by their total."""
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_columns(cls, columns: Sequence[tuple[np.ndarray, np.ndarray]]) -> Summary:
        """Build a summary from the values and the weights of each column's points."""
        values, weights = zip(*columns, strict=True)
        return cls(
            np.cumsum([0, *map(len, values)]),
            np.concatenate(values, dtype=np.float32),
            np.concatenate(weights, dtype=np.float32),
        )

    @classmethod
    def side_by_side(cls, parts: Sequence[Summary]) -> Summary:
        """Concatenate summaries of different columns into one summary of all those columns."""
        return cls(
            np.concatenate([[0], *(part.sizes for part in parts)]).cumsum(),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )

    @property
    def sizes(self) -> np.ndarray:
        """The number of points in each column."""
        return np.diff(self.offsets)

    @property
    def point_columns(self) -> np.ndarray:
        """The column of each point."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def columns(self, start: int, stop: int) -> Summary:
        """Return the summary of the columns from ``start`` up to ``stop``."""
        first, last = self.offsets[start], self.offsets[stop]
        offsets = self.offsets[start : stop + 1] - first
        return Summary(offsets, self.values[first:last], self.weights[first:last])

    def select(self, columns: np.ndarray) -> Summary:
        """Return the summary of the columns with these numbers. -1 gives an empty column."""
        sizes = np.append(self.sizes, 0)[columns]
        offsets = np.append(0, np.cumsum(sizes))
        points = np.arange(offsets[-1]) + np.repeat(self.offsets[columns] - offsets[:-1], sizes)
        return Summary(offsets, self.values[points], self.weights[points])

    def take(self, points: np.ndarray, weights: np.ndarray) -> Summary:
        """Return a summary of only the points at these increasing indices, with new weights."""
        offsets = np.searchsorted(points, self.offsets)
        return Summary(offsets, self.values[points], weights.astype(np.float32))


def summarise(values: Values, weights: np.ndarray | None, size: int, stride: int = 1) -> Summary:
    """Summarise rows in about ``size`` points a column. Sparse rows must store no NaN.

    Dense rows are sorted on the device that they are on. If they have no weights, columns with many
    distinct values are summarised from a sample of about one row in ``stride``.
    """
    if scipy.sparse.issparse(values):
        parts = _sparse_stripes(values, weights)
    else:
        parts = _dense_stripes(values, weights, size, stride)
    return Summary.side_by_side([_compress(part, size) for part in parts])


def merge(left: Summary, right: Summary, size: int) -> Summary:
    """Merge two summaries of the same columns into one with about ``size`` points a column."""
    merged = [
        _compress(_union(left.columns(start, stop), right.columns(start, stop)), size)
        for start, stop in stripes(left.offsets + right.offsets)
    ]
    return Summary.side_by_side(merged)


def stripes(offsets: np.ndarray) -> Iterator[tuple[int, int]]:
    """Split columns into ``(start, stop)`` ranges of about ``_STRIPE_POINTS`` points each."""
    edges = np.searchsorted(offsets, np.arange(_STRIPE_POINTS, offsets[-1], _STRIPE_POINTS))
    return pairwise(sorted({0, *edges.tolist(), len(offsets) - 1}))


def bucket_numbers(summary: Summary, buckets: int | np.ndarray) -> np.ndarray:
    """Return each point's bucket number within its column.

    A column's points are split into at most ``buckets`` runs of about equal weight. A point counts
    for no more than one bucket's weight: otherwise a column that is 99% zeros would spend its
    buckets on zero. In a column with no more points than buckets, each point gets its own.
    """
    sizes = summary.sizes
    buckets = np.broadcast_to(buckets, len(sizes))
    is_filled, starts = sizes > 0, summary.offsets[:-1]

    def total(by_point: np.ndarray) -> np.ndarray:
        by_column = np.zeros(len(sizes))
        by_column[is_filled] = np.add.reduceat(by_point, starts[is_filled], dtype=np.float64)
        return by_column

    def for_points(by_column: np.ndarray) -> np.ndarray:
        return np.repeat(by_column, sizes)

    weights = summary.weights.astype(np.float64)
    # A very common value is made two buckets wide, so that no neighbour can share its bucket.
    common = weights > for_points(_COMMON_BUCKETS * total(weights) / buckets)
    weights[common] = 0
    weights[for_points(total(weights) == 0) & ~common] = 1
    available = buckets - 2 * total(common)
    # `cap` is the weight of one bucket. Capping the heavy points leaves less weight to share out,
    # which lowers the cap again, so it is found by iteration.
    cap = total(weights) / available
    for _ in range(16):
        heavy = weights > for_points(cap)
        if not heavy.any():
            break
        light = total(np.where(heavy, 0, weights))
        left = np.maximum(available - total(heavy), 1)
        cap, earlier = np.where((light > 0) & (sizes > buckets), light / left, cap), cap
        if (cap >= 0.99 * earlier).all():
            break
    weights = np.minimum(weights, for_points(cap))
    # Unlike the sums above, this one is rounded. Adding in another order would move some cuts.
    capped = np.bincount(summary.point_columns, weights, len(sizes))
    widths = weights * for_points(available / capped.clip(1e-300))
    widths[common] = 2
    before = np.cumsum(widths) - widths
    first = for_points(starts)
    middles = before - before[first] + widths / 2
    by_weight = np.minimum(middles, for_points(buckets - 1)).astype(np.int64)
    return np.where(for_points(sizes > buckets), by_weight, np.arange(len(first)) - first)


def _dense_stripes(
    values: np.ndarray, weights: np.ndarray | None, size: int, stride: int
) -> Iterator[Summary]:
    """Yield the summaries of dense rows, ``_STRIPE_COLUMNS`` columns at a time."""
    count, sample = max(len(values) // stride, _SAMPLE_ROWS_PER_POINT * size), None
    if weights is None and 2 * count <= len(values):
        # One pseudo-random row is drawn from each interval, because evenly spaced rows could all be
        # from the same hour, or the same sensor.
        edges = np.arange(count + 1) * len(values) // count
        sample = edges[:-1] + (mix(edges[1:].view(np.uint64)) >> 1).view(np.int64) % np.diff(edges)
    for start in range(0, values.shape[1], _STRIPE_COLUMNS):
        columns = values[:, start : start + _STRIPE_COLUMNS].T.copy(order="C")
        columns += 0  # Turns -0.0 into 0.0.
        if sample is None:
            points = [_column_points(*pair, size) for pair in _sorted_columns(columns, weights)]
        else:
            drawn = _sorted_columns(columns[:, sample].copy(order="C"), None)
            points = [
                _points_from_sample(columns[i], sorted_sample, size)
                for i, (sorted_sample, _) in enumerate(drawn)
            ]
        yield Summary.from_columns(points)


def _points_from_sample(
    column: Values, sample: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's points, estimated from a sorted sample of it.

    If the sample has many ties or missing values, the whole column is sorted and used instead.
    """
    sample = sample[: np.searchsorted(sample, np.float32(np.nan))]
    if len(sample) < _SAMPLE_ROWS_PER_POINT * size // 2 or run_starts(sample).mean() < 0.5:
        return _column_points(*next(_sorted_columns(column.reshape(1, -1), None)), size)
    sample[[0, -1]] = gpu.to_host(np.nanmin(column)), gpu.to_host(np.nanmax(column))
    values, weights = _column_points(sample, None, size)
    return values, weights * (int(np.count_nonzero(~np.isnan(column))) / len(sample))


def _sorted_columns(
    columns: Values, weights: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield each column sorted and in host memory, with the weights in the same order.

    ``columns`` has one column in each row. Without weights it is sorted in place.
    """
    if weights is None:
        columns.sort(axis=1)
        yield from ((column, None) for column in gpu.to_host(columns))
        return
    for column in columns:
        order = column.argsort()
        yield gpu.to_host(column[order]), weights[gpu.to_host(order)]


def _sparse_stripes(values: Values, weights: np.ndarray | None) -> Iterator[Summary]:
    """Yield exact summaries of sparse rows, a range of columns at a time."""
    csc = values.tocsc()
    csc.data += 0  # Turns -0.0 into 0.0.
    if weights is None:
        weights = np.ones(values.shape[0], np.float32)
    unsorted = Summary(csc.indptr.astype(np.int64), csc.data, weights[csc.indices])
    del csc
    for stripe in stripes(unsorted.offsets):
        part = unsorted.columns(*stripe)
        yield _distinct_points(part.offsets, part.point_columns, part.values, part.weights)


def _column_points(
    column: np.ndarray, weights: np.ndarray | None, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the weights of the points of one sorted column."""
    count = int(np.searchsorted(column, np.float32(np.nan)))  # NaN sorts last.
    column = column[:count]
    cumulative = None if weights is None else np.cumsum(weights[:count], dtype=np.float64)
    if count > 2 * size:
        # Evenly spaced order statistics will do, unless ties make many of them the same.
        total = count if cumulative is None else cumulative[-1]
        ranks = (np.arange(size) + 0.5) * (total / size)
        picks = ranks.astype(np.intp) if cumulative is None else np.searchsorted(cumulative, ranks)
        sample = column[np.concatenate([[0], picks, [-1]])]
        starts = np.flatnonzero(run_starts(sample))
        if len(starts) > size // 2:
            shares = np.concatenate([[0], np.full(size, total / size), [0]])
            return sample[starts], np.add.reduceat(shares, starts)
    edges = np.append(np.flatnonzero(run_starts(column)), count)
    before = edges if cumulative is None else np.append(0, cumulative)[edges]
    return column[edges[:-1]], np.diff(before)


def _union(left: Summary, right: Summary) -> Summary:
    """Combine two summaries of the same columns, keeping every distinct value."""
    return _distinct_points(
        left.offsets + right.offsets,
        np.concatenate([left.point_columns, right.point_columns]),
        np.concatenate([left.values, right.values]),
        np.concatenate([left.weights, right.weights]),
    )


def _distinct_points(
    offsets: np.ndarray, column: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> Summary:
    """Sort points by column and value, and add up the weights of equal ones."""
    # Flipping a negative float's other bits makes integer order agree with float order.
    bits = values.view(np.int32)
    keys = (column << 32) + (bits ^ ((bits >> 31) & 0x7FFFFFFF))
    order = keys.argsort(kind="stable")  # Linear time on two sorted runs.
    starts = np.flatnonzero(run_starts(keys[order]))
    every = Summary(offsets, values[order], weights[order])
    return every.take(starts, np.add.reduceat(every.weights, starts))


def _compress(summary: Summary, size: int) -> Summary:
    """Reduce each column to about ``size`` points, by replacing each bucket with one point.

    That point is the bucket's weighted median, so that errors do not add up in one direction.
    """
    if summary.sizes.max() <= size + 2:
        return summary
    starts = run_starts(summary.point_columns, bucket_numbers(summary, size))
    filled = summary.sizes > 0
    starts[summary.offsets[1:][filled] - 1] = True  # The maximum stays,
    starts[summary.offsets[:-1][summary.sizes > 1] + 1] = True  # and so does the minimum.
    first = np.flatnonzero(starts)
    last = np.append(first[1:], len(starts)) - 1
    cumulative = np.cumsum(summary.weights, dtype=np.float64)
    weights = np.add.reduceat(summary.weights, first, dtype=np.float64)
    medians = np.searchsorted(cumulative, cumulative[last] - weights / 2)
    return summary.take(np.clip(medians, first, last), weights)


class Node(NamedTuple):
    """A node of the merge tree: the summary of ``span`` windows, from window number ``first``.

    ``span`` is a power of two, and ``first`` is a multiple of it.
    """

    first: int
    span: int
    summary: Summary


def merge_siblings(nodes: Iterable[Node], size: int) -> list[Node]:
    """Merge consecutive nodes wherever two are siblings in the tree, and return what remains.

    Of ``n`` windows, at most ``2 log2(n)`` nodes remain.
    """
    merged_nodes: list[Node] = []
    for node in nodes:
        while (
            merged_nodes
            and merged_nodes[-1].span == node.span
            and merged_nodes[-1].first % (2 * node.span) == 0
        ):
            left = merged_nodes.pop()
            node = Node(left.first, 2 * left.span, merge(left.summary, node.summary, size))
        merged_nodes.append(node)
    return merged_nodes


def merge_all(nodes: Iterable[Node], size: int) -> Summary:
    """Return the summary of all windows, given nodes that cover them in order."""
    summaries = [node.summary for node in reversed(merge_siblings(nodes, size))]
    return reduce(lambda right, left: merge(left, right, size), summaries)
