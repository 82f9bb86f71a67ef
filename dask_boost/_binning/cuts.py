"""The cuts (bin edges) that every shard shares, and how XGBoost is made to adopt them."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import chain

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._binning.summary import Summary, bucket_numbers, stripes
from dask_boost._blocks.block import run_starts
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.kernel.codes import MOST_CATEGORIES, Codebook
from dask_boost._model.twins import Twins

Thresholds = tuple[np.ndarray, np.ndarray]
"""The column and the value of each split in a model, as two arrays."""
NO_THRESHOLDS: Thresholds = (np.empty(0, int), np.empty(0, np.float32))
_MOST_CODES_A_VALUE = 3
"""A raw value takes four bytes."""
_FAR = np.float32(1e37)
"""An edge beyond any real value, which XGBoost can double and double again."""


def summary_size(max_bin: int) -> int:
    """Return how many points a summary keeps for each column.

    Four points a bin keep the weights of the bins within a few percent of equal.
    """
    return 4 * max(max_bin, 64)


@dataclass(frozen=True)
class Cuts:
    """The bin edges of every column.

    A column's edges are the lowest value of each bin, then its maximum where XGBoost needs that.
    """

    offsets: np.ndarray
    """Where each column's edges start in ``values``, followed by the total number of edges."""
    values: np.ndarray
    max_bin: int
    summary_points: int
    """The number of points, over all columns, in the summary that the cuts came from."""

    @classmethod
    def from_summary(
        cls,
        summary: Summary,
        max_bin: int,
        least_shares: np.ndarray,
        thresholds: Thresholds = NO_THRESHOLDS,
        *,
        twins: Twins | None = None,
    ) -> Cuts:
        """Compute cuts that split each column into at most ``max_bin`` bins of about equal weight.

        ``least_shares`` gives the share of each column's weight that a bin must hold. Smaller bins
        are merged, but never across ``thresholds``, the splits of a model that is being continued:
        XGBoost evaluates that model on the binned values.

        With ``twins``, the result has the columns of a shard, and gaps take one of a twin's bins.
        """
        columns, values = thresholds
        value_bins = np.full(len(summary.sizes), max_bin)
        value_bins[list(twins.numeric if twins else ())] -= 1
        parts = []
        for start, stop in stripes(summary.offsets):
            edges = _equal_weight_edges(summary.columns(start, stop), value_bins[start:stop])
            in_stripe = (start <= columns) & (columns < stop)
            needed = _edges_for_thresholds(edges, columns[in_stripe] - start, values[in_stripe])
            parts.append(_merge_small_bins(edges, least_shares[start:stop], needed))
        edges = Summary.side_by_side(parts)
        cuts = cls(edges.offsets, edges.values, max_bin, len(summary.values))
        return cuts._with_bins_for_gaps(twins) if twins else cuts

    def _with_bins_for_gaps(self, twins: Twins) -> Cuts:
        columns = [self.column(number) for number in twins.sources]
        for above, below in twins.pairs:
            edges = columns[above] if len(columns[above]) else np.zeros(1, np.float32)
            lowest_values = edges[: self.max_bin - 1]  # This leaves out at most the maximum.
            bottom, top = -_beyond(-edges[0]), _beyond(edges[-1])
            columns[above] = np.append(lowest_values, top)
            columns[below] = np.append([-_beyond(-bottom), bottom], lowest_values[1:])
        for column, code in twins.gap_codes.items():
            columns[twins.sources.searchsorted(column)] = np.array([code], np.float32)
        return self._with_edges(columns, self.max_bin)

    def _with_edges(self, columns: Sequence[np.ndarray], max_bin: int) -> Cuts:
        offsets = np.cumsum([0, *map(len, columns)])
        return Cuts(offsets, np.concatenate(columns), max_bin, self.summary_points)

    def has_edges_of(self, other: Cuts) -> bool:
        """Return whether both have exactly the same edges in every column."""
        same_sizes = np.array_equal(self.offsets, other.offsets)
        return same_sizes and np.array_equal(self.values, other.values)

    def column(self, column_number: int) -> np.ndarray:
        """Return the edges of one column."""
        return self.values[self.offsets[column_number] : self.offsets[column_number + 1]]

    def bins(self, categorical: Sequence[int]) -> np.ndarray:
        """Return each column's number of bins. A ``categorical`` one has a bin for every code."""
        bins = np.clip(np.diff(self.offsets), 1, self.max_bin)
        for column_number in categorical:
            bins[column_number] = self.column(column_number).max(initial=0) + 1
        return bins

    def opened(self, column_map: ColumnMap) -> Cuts:
        """Return these cuts for training on other rows, whose values may be outside their range.

        Such a value is in an outer bin. A split that parts present from missing is at the range's
        end, and so would send the value the other way in prediction than in training. The range is
        therefore made to hold all numbers and all categories. Twins have no such splits.
        """
        columns = np.split(self.values, self.offsets[1:-1])
        shards = column_map.of_shards
        pairs = column_map.twins.pairs if column_map.twins else []
        left_alone = {*shards.categorical_columns, *chain(*pairs)}
        for number in set(range(len(columns))) - left_alone:
            columns[number] = np.concatenate([[-_FAR], columns[number][1 : self.max_bin], [_FAR]])
        for number, edges in self._edges_for_all_categories(shards).items():
            columns[number] = edges
        return self._with_edges(columns, self.max_bin)

    def extended(self, column_map: ColumnMap) -> Cuts:
        """Return these cuts with a bin for each category, and one for values above all others.

        XGBoost puts a value above the last cut into the last bin. A tree may split at that cut, to
        part present from missing, and would then send the value's bin the other way than itself.
        """
        offsets, cuts = self._xgboost_cuts(column_map)
        # XGBoost starts a column with a bound that may be infinite, where we have the least value.
        columns = [
            np.append(self.column(number)[:1], edges[1:])
            for number, edges in enumerate(np.split(cuts, offsets[1:-1]))
        ]
        for number, edges in self._edges_for_all_categories(column_map).items():
            columns[number] = edges
        columns = [np.unique(values[np.isfinite(values)]) for values in columns]
        return self._with_edges(columns, self.max_bin + 1)

    def _edges_for_all_categories(self, column_map: ColumnMap) -> dict[int, np.ndarray]:
        """Return edges by categorical column, with bins even for the categories that no row has."""
        edges = {}
        for position in column_map.schema.categorical_positions:
            number = column_map.column_of(position)
            names = column_map.schema.categories.get(position)
            highest = max(self.column(number).max(initial=0), len(names.names) - 1 if names else 0)
            edges[number] = np.array([highest], np.float32)
        return edges

    def has_edges_at(self, thresholds: Thresholds, column_map: ColumnMap) -> bool:
        """Return whether a model with these splits predicts the same from a shard as from rows."""
        offsets, cuts = self._xgboost_cuts(column_map.of_shards)
        columns, values = thresholds
        is_numeric = ~np.isin(columns, column_map.of_shards.categorical_columns)
        own_columns = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        edges = _sort_keys(own_columns, cuts)
        if column_map.twins:  # A split at a column's outer bound would not part the gaps' bin.
            edges = np.delete(edges, np.append(offsets[:-1], offsets[1:] - 1))
        return bool(np.isin(_sort_keys(columns[is_numeric], values[is_numeric]), edges).all())

    def codebook(self, column_map: ColumnMap, complete: Set[int]) -> Codebook | None:
        """Return the codes that tell an encoded row's bins, or None if they would save little.

        ``complete`` has the columns in which the rows to be coded have no gaps.
        """
        shards, twins = column_map.of_shards, column_map.twins
        offsets, cuts = self._xgboost_cuts(shards)
        sources = twins.sources.tolist() if twins else range(column_map.width)
        categorical = shards.categorical_columns
        bins = self.bins(categorical)
        categories = {sources[column]: int(bins[column]) for column in categorical}
        without_gaps_in_shards = {*complete, *(twins.numeric if twins else ())}
        thresholds: dict[int, np.ndarray] = {}
        for source, edges in zip(sources, np.split(cuts, offsets[1:-1]), strict=True):
            if source not in categories:
                # A split at one of the two outer edges only parts the gaps from all values.
                edges = edges[1:-1] if source in without_gaps_in_shards else edges
                thresholds[source] = np.union1d(thresholds.get(source, edges), edges)
        codebook = Codebook(thresholds, categories, complete)
        is_small = codebook.zero_column <= _MOST_CODES_A_VALUE * column_map.width
        has_few_categories = max(categories.values(), default=0) <= MOST_CATEGORIES
        return codebook if is_small and has_few_categories else None

    def _xgboost_cuts(self, column_map: ColumnMap) -> tuple[np.ndarray, np.ndarray]:
        offsets, cuts = self.reference(column_map.types).get_quantile_cut()
        return offsets.astype(np.int64), cuts

    def reference(self, feature_types: Sequence[str] | None) -> xgboost.QuantileDMatrix:
        """Return a tiny matrix to pass as ``ref=``. XGBoost's sketch of it is exactly these cuts.

        Given ``max_bin + 1`` values, XGBoost takes the last only as the upper bound. A categorical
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


def _beyond(value: np.float32) -> np.float32:
    """Return the threshold by which XGBoost parts the values up to this one from the gaps."""
    return value + (np.abs(value) + np.float32(1e-5))


def _equal_weight_edges(summary: Summary, bins: np.ndarray) -> Summary:
    """Return the lowest point of each bucket, and each column's maximum, as a summary.

    The weight of an edge is that of all the points from it up to the next edge.
    """
    keep = run_starts(summary.point_columns, bucket_numbers(summary, bins))
    keep[summary.offsets[1:][summary.sizes > 0] - 1] = True
    points = np.flatnonzero(keep)
    return summary.take(points, np.add.reduceat(summary.weights, points))


def _sort_keys(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    # NumPy orders complex numbers by the real part first, so one search covers all columns.
    return np.column_stack([columns, values]).astype(np.float64).view(np.complex128)[:, 0]


def _edges_for_thresholds(edges: Summary, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the indices of the edges that must survive merging, given a model's splits.

    With these edges, rows go to the same side of each split as they would with all the edges.
    """
    points = _sort_keys(edges.point_columns, edges.values).searchsorted(_sort_keys(columns, values))
    first, stop = edges.offsets[columns], edges.offsets[columns + 1]
    points, first, stop, values = (a[points < stop] for a in (points, first, stop, values))
    # XGBoost reads a value in the first bin as the bottom of the column's range, so that bin is
    # kept small.
    lowest = edges.values[first]
    points += (points == first) & (values > lowest - np.abs(lowest))
    return points[(first < points) & (points < stop)]


def _merge_small_bins(edges: Summary, least_shares: np.ndarray, needed: np.ndarray) -> Summary:
    """Merge each column's bins, from the lowest up, until each holds its least share of weight.

    The edges whose indices are in ``needed`` are kept regardless.
    """
    merged = (least_shares > 0) & (edges.sizes > 1)
    keep = ~merged[edges.point_columns]
    first, stop = edges.offsets[:-1][merged], edges.offsets[1:][merged]
    before = np.append(0, np.cumsum(edges.weights, dtype=np.float64))
    # The margin lets a bin of exactly the least weight pass, however it was rounded.
    least = (before[stop] - before[first]) * least_shares[merged] * (1 - 1e-6)
    # All columns advance together, one bin a pass. `latest` is each column's last kept edge, and
    # `growing` lists the columns that may have enough weight left for another bin.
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
