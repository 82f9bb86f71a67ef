"""Assigns the rows of ``cv`` to folds, as part of building the shards.

A row's fold follows from its number alone, so each worker can work out those of its own rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dask_boost._blocks.block import mix
from dask_boost._blocks.queries import QID, query_sizes
from dask_boost._client.dataset import Dataset
from dask_boost._client.session import FitSession
from dask_boost._model.classes import MOST_CLASSES
from dask_boost._steps.rows import Rows
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import DataError

MOST_FOLDS = 100
_STEP = 2**18
_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Folds:
    """The ``nfold``, ``seed``, ``shuffle`` and ``stratified`` of a call to ``cv``."""

    count: int
    seed: int
    shuffle: bool
    stratified: bool

    def assign(self, numbers: range, total: int, stratum: int = 0) -> np.ndarray:
        """Return the fold of each of these numbers, out of ``total`` rows or queries.

        The folds differ in size by at most one.
        """
        size, larger = divmod(total, self.count)
        ends = np.cumsum(size + (np.arange(self.count) < larger), dtype=np.uint64)
        folds = np.empty(len(numbers), np.uint16)
        for start in range(0, len(numbers), _STEP):
            part = numbers[start : start + _STEP]
            places = np.arange(part.start, part.stop, dtype=np.uint64)
            if self.shuffle:
                places = self._shuffled(places, total, stratum)
            folds[start : start + _STEP] = ends.searchsorted(places, "right")
        # The larger folds would otherwise be the first ones in every stratum.
        return (folds + stratum % self.count) % self.count if self.shuffle else folds

    def _shuffled(self, numbers: np.ndarray, total: int, stratum: int) -> np.ndarray:
        """Return where a seeded permutation of ``range(total)`` puts these numbers.

        A Feistel network permutes a power of four, and what lands past the end goes in again.
        """
        bits = np.uint64(max(1, ((total - 1).bit_length() + 1) // 2))
        mask = (np.uint64(1) << bits) - np.uint64(1)
        keys = np.random.SeedSequence([self.seed, stratum]).generate_state(_FEISTEL_ROUNDS, "u8")
        pending = np.arange(len(numbers))
        while len(pending):
            left, right = numbers[pending] >> bits, numbers[pending] & mask
            for key in keys:
                left, right = right, left ^ (mix(right + key) & mask)
            numbers[pending] = (left << bits) | right
            pending = pending[numbers[pending] >= total]
        return numbers


@dataclass(frozen=True)
class WorkerFolds:
    """What one worker needs in order to find the folds of its rows.

    Rows, or queries, are numbered within their class. Without ``stratified`` there is one class.
    """

    folds: Folds
    numbers: dict[float, range]
    """The numbers of this worker's rows or queries, by label."""
    totals: dict[float, int]
    """How many there are on all workers, by label."""

    def folds_of(self, plugin: BoostWorkerPlugin, rows: Rows) -> np.ndarray:
        """Return the fold of each of the worker's rows. This runs on the worker."""
        by_stratum = [
            self.folds.assign(self.numbers[label], total, stratum)
            for stratum, (label, total) in enumerate(sorted(self.totals.items()))
        ]
        folds = np.concatenate(by_stratum)
        if QID in rows.spans:
            return np.repeat(folds, query_sizes(rows.whole(plugin, QID)))
        if self.folds.stratified:
            folds[np.argsort(rows.whole(plugin, "label")[:, 0], kind="stable")] = folds.copy()
        return folds


def split_into_folds(
    session: FitSession, folds: Folds, dataset: Dataset, rows: Mapping[str, Rows]
) -> dict[str, WorkerFolds]:
    """Return what each worker needs to know, given the rows of every worker in order."""
    starts = dataset.catalog.query_starts
    if folds.stratified:
        counts = session.run("binning", _count_labels_task, rows)
    else:
        edges = np.cumsum([0, *(own.count for own in rows.values())])
        edges = edges if starts is None else starts.searchsorted(edges)
        counts = [Counter({0.0: count}) for count in np.diff(edges).tolist()]
    totals, before, result = dict(sum(counts, Counter())), Counter[float](), {}
    _check_strata(np.array(list(totals)))
    if max(totals.values()) < folds.count:
        units = "rows of any class" if folds.stratified else "rows" if starts is None else "queries"
        raise DataError(
            f"nfold is {folds.count}, and dtrain has at most {max(totals.values())} {units}. "
            "Use fewer folds."
        )
    for worker, own in zip(rows, counts, strict=True):
        numbers = {label: range(before[label], before[label] + own[label]) for label in totals}
        result[worker] = WorkerFolds(folds, numbers, totals)
        before += own
    return result


# On the workers


def _count_labels_task(plugin: BoostWorkerPlugin, rows: Rows) -> Counter[float]:
    labels, counts = np.unique(rows.whole(plugin, "label"), return_counts=True)
    _check_strata(labels)
    return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


def _check_strata(labels: np.ndarray) -> None:
    if len(labels) > MOST_CLASSES or (labels % 1).any():
        raise DataError(
            f"Stratified folds need labels that are whole numbers, of at most {MOST_CLASSES:,} "
            "classes. For a regression, leave stratified unset."
        )
