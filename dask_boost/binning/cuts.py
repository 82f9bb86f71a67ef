"""The bin edges that every shard shares, and how XGBoost is made to adopt them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import xgboost

from dask_boost.binning.summary import Summary, bucket_numbers, run_starts, stripes


def summary_size(max_bin: int) -> int:
    """Points a column in a summary. Four a bin keep bins within a few percent of equal."""
    return 4 * max(max_bin, 64)


@dataclass(frozen=True)
class Cuts:
    """For each column, the lowest value of each bin, and then the column's maximum."""

    offsets: np.ndarray
    values: np.ndarray
    max_bin: int

    @classmethod
    def of(cls, summary: Summary, max_bin: int) -> Cuts:
        edges = Summary.side_by_side(
            [_edges(summary.columns(*stripe), max_bin) for stripe in stripes(summary.offsets)]
        )
        return cls(edges.offsets, edges.values, max_bin)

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
    return summary.take(points, summary.weights[points])
