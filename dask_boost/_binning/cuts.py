"""The bin edges that every shard shares, and how XGBoost is made to adopt them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._binning.summary import Summary, bucket_numbers, stripes
from dask_boost._blocks.block import run_starts

Thresholds = tuple[np.ndarray, np.ndarray]
"""The columns and the values at which a model splits."""
NO_THRESHOLDS: Thresholds = (np.empty(0, int), np.empty(0, np.float32))


def summary_size(max_bin: int) -> int:
    """Points a column in a summary. Four a bin keep bins within a few percent of equal."""
    return 4 * max(max_bin, 64)


@dataclass(frozen=True)
class Cuts:
    """For each column, the lowest value of each bin, and its maximum where XGBoost needs that."""

    offsets: np.ndarray
    values: np.ndarray
    max_bin: int
    summary_points: int
    """How large the summary was that they are drawn from."""

    @classmethod
    def from_summary(
        cls,
        summary: Summary,
        max_bin: int,
        least_shares: np.ndarray,
        thresholds: Thresholds = NO_THRESHOLDS,
    ) -> Cuts:
        """``least_shares`` gives the share of each column's weight that a bin must hold.

        Bins are not merged across ``thresholds``: XGBoost runs a model it continues on the bins.
        """
        columns, values = thresholds
        parts = []
        for a, b in stripes(summary.offsets):
            edges, own = _edges(summary.columns(a, b), max_bin), (a <= columns) & (columns < b)
            needed = _next_edges(edges, columns[own] - a, values[own])
            parts.append(_merge_thin(edges, least_shares[a:b], needed))
        edges = Summary.side_by_side(parts)
        return cls(edges.offsets, edges.values, max_bin, len(summary.values))

    def has_edges_of(self, other: Cuts) -> bool:
        same_sizes = np.array_equal(self.offsets, other.offsets)
        return same_sizes and np.array_equal(self.values, other.values)

    def column(self, position: int) -> np.ndarray:
        return self.values[self.offsets[position] : self.offsets[position + 1]]

    def bins(self, categorical: Sequence[int]) -> np.ndarray:
        """How many bins each column has."""
        bins = np.clip(np.diff(self.offsets), 1, self.max_bin)
        for position in categorical:
            bins[position] = self.column(position).max(initial=0) + 1
        return bins

    def reference(self, feature_types: Sequence[str] | None) -> xgboost.QuantileDMatrix:
        """A tiny matrix to pass as ``ref=``: XGBoost's sketch of it is exactly these cuts.

        Given ``max_bin + 1`` values it takes the last only as the upper bound. A categorical
        column gets a bin for every code up to its maximum.
        """
        sizes = np.diff(self.offsets)
        rows = np.arange(len(self.values)) - np.repeat(self.offsets[:-1], sizes)
        shape = (max(1, sizes.max()), len(sizes))
        return xgboost.QuantileDMatrix(
            scipy.sparse.csc_matrix((self.values, rows, self.offsets), shape).tocsr(),
            max_bin=self.max_bin,
            feature_types=feature_types and list(feature_types),
            enable_categorical=True,
            nthread=1,
        )


def _edges(summary: Summary, max_bin: int) -> Summary:
    keep = run_starts(summary.point_columns, bucket_numbers(summary, max_bin))
    keep[summary.offsets[1:][summary.sizes > 0] - 1] = True
    points = np.flatnonzero(keep)
    return summary.take(points, np.add.reduceat(summary.weights, points))


def _next_edges(edges: Summary, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The edges that send rows to the same side of each value as all the edges would."""

    def in_order(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
        # NumPy orders complex numbers by the real part first, so one search covers all columns.
        return np.column_stack([major, minor]).astype(np.float64).view(np.complex128)[:, 0]

    points = in_order(edges.point_columns, edges.values).searchsorted(in_order(columns, values))
    first, stop = edges.offsets[columns], edges.offsets[columns + 1]
    points, first, stop, values = (a[points < stop] for a in (points, first, stop, values))
    # XGBoost takes a first bin for the bottom of the column's range, so it is kept small.
    lowest = edges.values[first]
    points += (points == first) & (values > lowest - np.abs(lowest))
    return points[(first < points) & (points < stop)]


def _merge_thin(edges: Summary, least_shares: np.ndarray, needed: np.ndarray) -> Summary:
    """Going up each column, join bins until they hold its least share. Needed edges stay."""
    merged = (least_shares > 0) & (edges.sizes > 1)
    keep = ~merged[edges.point_columns]
    first, stop = edges.offsets[:-1][merged], edges.offsets[1:][merged]
    before = np.append(0, np.cumsum(edges.weights, dtype=np.float64))
    # The margin lets a bin of exactly the least weight pass, however it was rounded.
    least = (before[stop] - before[first]) * least_shares[merged] * (1 - 1e-6)
    latest, growing = first.copy(), np.arange(len(first))
    while len(growing):
        keep[latest[growing]] = True
        end, weight = stop[growing], least[growing]
        following = np.searchsorted(before, before[latest[growing]] + weight)
        following = np.clip(following, latest[growing] + 1, end)
        enough_left = (following < end) & (before[end] - before[following] >= weight)
        growing = growing[enough_left]
        latest[growing] = following[enough_left]
    needed = needed[merged[edges.point_columns[needed]]]
    keep[needed] = True
    np.maximum.at(latest, first.searchsorted(needed, "right") - 1, needed)
    # XGBoost's range for a column reaches as far again from zero as its outer points, and a split
    # of present from missing sends values beyond that the wrong way.
    top, greatest = edges.values[latest], edges.values[stop - 1]
    needs_greatest = np.maximum(top, 0) <= greatest / 2
    keep[stop[needs_greatest] - 1] = True
    keep[first[needs_greatest & (latest == first) & (top >= 0)]] = False
    points = np.flatnonzero(keep)
    return edges.take(points, edges.weights[points])
