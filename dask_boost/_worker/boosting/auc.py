"""Computes the areas under the ROC and precision-recall curves over the rows of all ranks.

XGBoost averages each rank's own area, which is a different number. Here the ranks add up their
positives and negatives in ranges of scores, and split those ranges within which the order could
still matter. What they exchange does not grow with the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from xgboost import collective

from dask_boost._blocks.block import run_starts
from dask_boost._worker.boosting.allreduce import (
    KEYS,
    allreduce_max,
    allreduce_sum,
    running_total,
    sorted_keys,
)
from dask_boost.errors import DataError

TOLERANCE = 5e-5
"""The most by which a computed area may differ from the exact one."""
_PIECES = 2**14
"""The approximate number of new ranges that are counted in one allreduce."""
_FEW = _PIECES // 8
"""If at most this many ranges still mix positives and negatives, keep splitting them.

This makes the area exact on small data.
"""
_Measure = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]
"""A function that returns the area, and a bound on the error that each range contributes.

It takes the positive and the negative weight in each range, with the highest scores first.
"""


def _roc(positive: np.ndarray, negative: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the area under the ROC curve and the error bounds, treating each range as tied."""
    positive, negative = positive / positive.sum(), negative / negative.sum()
    return float((negative * (positive.cumsum() - positive / 2)).sum()), positive * negative / 2


def _precision_recall(positive: np.ndarray, negative: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the area under the precision-recall curve, and each range's error bound.

    As in XGBoost, false positives grow in step with true ones along a range of ties.
    """
    error_bound, gains = np.zeros(len(positive)), positive > 0
    hits, misses = (running_total(masses)[:-1][gains] for masses in (positive, negative))
    positive, negative, seen = positive[gains], negative[gains], hits + misses
    mass, recall = positive + negative, positive / positive.sum()
    at_end, growth = positive / mass, np.log1p(mass / np.where(seen > 0, seen, 1))
    precision = at_end + (hits - at_end * seen) / mass * growth
    highest = (hits + positive) / (seen + positive)
    lowest = hits / np.where(seen > 0, seen + negative, 1)
    error_bound[gains] = recall * (highest - lowest)
    return float((recall * precision).sum()), error_bound


MEASURES: dict[str, _Measure] = {"auc": _roc, "aucpr": _precision_recall}
"""The metrics that are computed here in place of XGBoost's, by name."""


@dataclass(frozen=True)
class _Ranges:
    """Disjoint ranges of score keys in ascending order, with their totals over all ranks.

    Each holds the keys from ``first`` to ``last`` inclusive, and has rows at both ends.
    ``positive`` and ``negative`` are sums of weights, and ``rows`` is a count.
    """

    first: np.ndarray
    last: np.ndarray
    positive: np.ndarray
    negative: np.ndarray
    rows: np.ndarray

    def __getitem__(self, index: np.ndarray) -> _Ranges:
        return _Ranges(*(column[index] for column in vars(self).values()))

    def merged(self, other: _Ranges) -> _Ranges:
        """Return these ranges and the ``other`` ones together, in order."""
        both = _Ranges(*map(np.append, vars(self).values(), vars(other).values()))
        return both[np.argsort(both.first, kind="stable")]


def labels_of_output(
    labels: np.ndarray, output: int, outputs: int
) -> tuple[np.ndarray, int | None]:
    """Return the column of labels that goes with an output, and its class if it is that of one.

    One column of labels for several outputs means multiclass.
    """
    if labels.shape[1] >= outputs:
        return labels[:, output], None
    if output == 0 and not np.isin(labels, np.arange(outputs)).all():
        raise DataError(
            f"The model's classes are the whole numbers from 0 to {outputs - 1}, and the labels go "
            f"from {labels.min():g} to {labels.max():g}. Number them as in training."
        )
    return labels[:, 0], output


def binary_labels(labels: np.ndarray, of_class: int | None) -> np.ndarray:
    """Return labels from 0 to 1: those that are given, or whether they are a class's number."""
    if of_class is not None:
        return (labels == of_class).astype(np.float32)
    if len(labels) and not 0 <= labels.min() <= labels.max() <= 1:
        raise DataError(
            f"auc, aucpr and thresholds need labels from 0 to 1, and these go from "
            f"{labels.min():g} to {labels.max():g}. Recode them, or choose another metric."
        )
    return labels


class SortedScores:
    """Some rows' scores for one output, in order, with running totals of their labels' weights.

    With ``of_class``, the labels are class numbers, and that class is scored against the rest.
    """

    def __init__(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | None,
        of_class: int | None,
    ) -> None:
        labels = binary_labels(labels, of_class)
        self._keys, rows = sorted_keys(-scores)
        labels = labels[rows]
        masses = np.float32(1) if weights is None else weights[rows]
        self._positive = running_total(labels * masses)
        self._negative = running_total((1 - labels) * masses)

    @property
    def distinct_keys(self) -> np.ndarray:
        return self._keys[run_starts(self._keys)]

    def count(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays with a column for each range of keys.

        One has the positive weight, the negative weight and the rows, and is to be summed. The
        other has minus the first key and the last key, of which the maximum is to be taken.
        """
        begin, end = self._keys.searchsorted(starts), self._keys.searchsorted(stops)
        masses = [totals[end] - totals[begin] for totals in (self._positive, self._negative)]
        extremes, has_rows = np.full((2, len(starts)), -KEYS), begin < end
        extremes[:, has_rows] = -self._keys[begin[has_rows]], self._keys[end[has_rows] - 1]
        return np.array([*masses, end - begin]), extremes


class Curve:
    """One output's scores against labels from 0 to 1, from which areas are computed.

    ``parts`` yields this rank's rows, and is called a few times. The constructor and ``area`` use
    allreduce, so every rank must call them. ``positive`` and ``negative`` are the total weights.
    ``is_of_class`` says that it is the curve of one class of several against the rest.
    ``all_keys`` are those of all ranks, if they are known, which spares the search for them.
    """

    def __init__(
        self,
        parts: Callable[[], Iterable[SortedScores]],
        is_of_class: bool,
        all_keys: np.ndarray | None = None,
    ) -> None:
        self._parts, self.is_of_class = parts, is_of_class
        whole = np.array([0]), np.array([KEYS])
        self._whole = self._count(*(whole if all_keys is None else (all_keys, all_keys + 1)))
        self.positive, self.negative = self._whole.positive.sum(), self._whole.negative.sum()

    def area(self, measure: _Measure) -> float:
        """Return the area to within ``TOLERANCE``, or NaN if all labels are of one class."""
        if not (self.positive and self.negative):
            return np.nan
        ranges = self._whole
        while True:
            area, error_bound = measure(ranges.positive, ranges.negative)
            error_bound *= (ranges.first < ranges.last) & (ranges.negative > 0)
            mixed = np.count_nonzero(error_bound)
            if not mixed or (error_bound.sum() <= TOLERANCE and mixed > _FEW):
                return min(area, 1.0)
            # Splitting a range into n divides its error bound by n, so the total is least if
            # the pieces are shared out in proportion to the square roots of the bounds.
            pieces = _PIECES * np.sqrt(error_bound) / np.sqrt(error_bound).sum()
            pieces = np.maximum(
                pieces, 2 * (error_bound >= np.median(error_bound[error_bound > 0]))
            )
            pieces = np.minimum(pieces, np.minimum(4 * ranges.rows, ranges.last - ranges.first + 1))
            split = pieces >= 2
            ranges = ranges[~split].merged(self._split(ranges[split], pieces[split].astype(int)))

    def _split(self, ranges: _Ranges, pieces: np.ndarray) -> _Ranges:
        """Split each range into its number of equally wide pieces, and count those."""
        parents = np.repeat(np.arange(len(pieces)), pieces)
        number = np.arange(len(parents)) - (pieces.cumsum() - pieces)[parents]
        first, width = ranges.first[parents], (ranges.last - ranges.first + 1)[parents]
        return self._count(*(first + width * n // pieces[parents] for n in (number, number + 1)))

    def _count(self, starts: np.ndarray, stops: np.ndarray) -> _Ranges:
        """Total the keys from each start up to its stop over all ranks, and drop empty ranges."""
        totals, extremes = np.zeros((3, len(starts))), np.full((2, len(starts)), -KEYS)
        for part in self._parts():
            part_totals, part_extremes = part.count(starts, stops)
            totals, extremes = totals + part_totals, np.maximum(extremes, part_extremes)
        positive, negative, rows = allreduce_sum(totals)
        minus_first, last = allreduce_max(extremes)
        return _Ranges(-minus_first, last, positive, negative, rows)[rows > 0]


def curves_of(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
) -> Iterator[Curve]:
    """Yield a curve for each column of this rank's ``scores``, which are rows by columns."""

    def curve(column: int) -> Curve:
        truth, of_class = labels_of_output(labels, column, scores.shape[1])
        rows = SortedScores(scores[:, column], truth, weights, of_class)
        # For so few rows the search would end with the exact area too, on any number of ranks.
        is_small = len(scores) <= 2 * _FEW and not collective.is_distributed()
        return Curve(lambda: [rows], of_class is not None, rows.distinct_keys if is_small else None)

    return map(curve, range(scores.shape[1]))


def mean_areas(names: list[str], curves: Iterable[Curve]) -> dict[str, float]:
    """Return the named areas (``auc``, ``aucpr``), averaged over the curves of a model."""
    areas, sizes = [], []
    for curve in curves:
        areas.append([curve.area(MEASURES[name]) for name in names])
        sizes.append(curve.positive + np.finfo(float).tiny if curve.is_of_class else 1)
        del curve  # Or else the sorted rows of two would be held at once.
    # As in XGBoost, classes count by their size in ROC only.
    return {
        name: float(np.average(by_curve, weights=sizes if name == "auc" else None))
        for name, by_curve in zip(names, np.transpose(areas), strict=True)
    }
