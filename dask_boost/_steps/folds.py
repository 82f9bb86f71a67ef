"""The step that divides the rows of ``cv`` into folds, in each of the ways that it can be asked to.

The client works out the folds, and holds each side of each as a ``View``. They depend on the
rows and the arguments alone, and not on the partitions or the workers.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse
from dask.tokenize import tokenize

from dask_boost._blocks.block import mix
from dask_boost._blocks.permutation import permuted
from dask_boost._blocks.queries import QID, hash_ids
from dask_boost._input.row_column import RowColumn
from dask_boost._input.row_order import IN_MEMORY_ORDER
from dask_boost._model.classes import MOST_CLASSES
from dask_boost._steps.context import FitContext, Fold
from dask_boost._steps.transfer import rows_by_worker
from dask_boost._table.view import View
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.rows import Rows
from dask_boost.errors import DataError, check_at_least

MOST_FOLDS = 100
_NEVER_TESTED = -1
_BUCKETS = 2**14
"""Groups are dealt out to the folds in at most so many buckets. More groups share them."""
_STEP = 2**18
_FOR_GROUPS = "To keep groups together, give groups and nfold, and leave folds unset."
_Masks = Iterator[tuple[np.ndarray, np.ndarray]]


class Folds(abc.ABC):
    """A way to divide a matrix's rows into folds."""

    columns: Sequence[RowColumn] = ()
    """What must be loaded first."""
    token: object
    """Equal for two that give the same folds."""
    subject: str | None = None
    """Words such as "fold 2 of 5", if this stands for only one."""

    @staticmethod
    def from_arguments(
        train: View,
        nfold: int,
        stratified: bool,
        shuffle: bool,
        seed: int,
        groups: Any,
        folds: Any,
    ) -> Folds:
        """Check the arguments of ``cv``. As in XGBoost, ``folds`` overrides those before it."""
        if folds is not None:
            if groups is not None:
                raise ValueError(f"groups and folds each decide the folds. {_FOR_GROUPS}")
            return _given_folds(folds)
        check_at_least("nfold", nfold, 2)
        check_at_least("seed", seed, 0)
        _check_count("nfold is", nfold)
        if stratified and QID in train.table.fields:
            raise DataError(
                "dtrain has qid, so its folds are whole queries. Leave stratified unset."
            )
        if stratified and train.table.side_widths.get("label") != 1:
            raise DataError("Stratified folds need one column of labels. Leave stratified unset.")
        if groups is None:
            return RandomFolds(int(nfold), int(seed), bool(shuffle), bool(stratified))
        return _GroupFolds(int(nfold), int(seed), bool(stratified), groups)

    def pending_columns(self, train: View) -> Sequence[RowColumn]:
        """Return ``columns``, or none if an earlier call or attempt has made these folds."""
        return () if self._made_before(train) else self.columns

    def split(self, context: FitContext) -> list[Fold]:
        """Return the folds of ``context.train``, once it and ``pending_columns`` are loaded."""
        train = context.train
        folds = self._made_before(train)
        if folds:
            return folds
        folds = []
        for number, sides in enumerate(self._masks(context)):
            _check_count("The number of folds is at least", number + 1)
            names = (f"The {side} side of fold {number}" for side in ("training", "test"))
            folds.append(Fold(*map(train.part, sides, names)))
        if not folds:
            raise DataError("folds gives no fold to test on. Give at least one.")
        train.record_folds(self.token, folds)
        return folds

    @abc.abstractmethod
    def _masks(self, context: FitContext) -> _Masks:
        """Yield each fold's training and test mask, in the order of the source."""

    def _made_before(self, train: View) -> list[Fold] | None:
        token, folds = train.latest_folds or (None, None)
        return folds if folds and token == self.token and folds[0].train.is_known else None


class KnownFolds(Folds):
    """Folds that have been made, or only the one of some ``number``.

    A splitter without a seed would give others each time, so they are made again only if the
    matrix has had to be read again.
    """

    def __init__(self, given: Folds, folds: list[Fold], number: int | None = None) -> None:
        self._given, self._folds, self._number = given, folds, number
        self.subject = None if number is None else f"fold {number + 1} of {len(folds)}"

    def pending_columns(self, train: View) -> Sequence[RowColumn]:
        return () if self._folds[0].train.is_known else self._given.pending_columns(train)

    def split(self, context: FitContext) -> list[Fold]:
        if not self._folds[0].train.is_known:
            self._folds = self._given.split(context)
        return self._folds if self._number is None else [self._folds[self._number]]

    def _masks(self, context: FitContext) -> _Masks:
        return self._given._masks(context)


@dataclass(frozen=True)
class RandomFolds(Folds):
    """Folds of equally many rows, or whole queries, and with ``stratified`` of each class."""

    count: int
    seed: int
    shuffle: bool
    stratified: bool

    @property
    def token(self) -> object:  # type: ignore[override]
        return self

    def assign(self, total: int, stratum: int = 0) -> np.ndarray:
        """Return the fold of each of so many rows or queries. The sizes differ by at most one."""
        size, larger = divmod(total, self.count)
        ends = np.cumsum(size + (np.arange(self.count) < larger), dtype=np.uint64)
        folds = np.empty(total, np.uint8)
        for start in range(0, total, _STEP):
            rows = range(start, min(total, start + _STEP))
            if self.shuffle:
                places = permuted(rows, total, [self.seed, stratum])
            else:
                places = np.arange(rows.start, rows.stop, dtype=np.uint64)
            folds[start : start + _STEP] = ends.searchsorted(places, "right")
        # The larger folds would otherwise be the first ones in every stratum.
        return (folds + stratum % self.count) % self.count if self.shuffle else folds

    def _masks(self, context: FitContext) -> _Masks:
        train = context.train
        if self.stratified:
            strata = _strata(context)
            folds, sizes = np.empty(len(strata), np.uint8), np.bincount(strata).tolist()
            self._check_enough(max(sizes), "rows of any class")
            folds[np.argsort(strata, kind="stable")] = np.concatenate(
                [self.assign(size, stratum) for stratum, size in enumerate(sizes)]
            )
        elif train.query_starts is not None:
            starts = train.query_starts
            self._check_enough(len(starts) - 1, "queries")
            folds = train.in_source_order(np.repeat(self.assign(len(starts) - 1), np.diff(starts)))
        else:
            self._check_enough(train.count, "rows")
            folds = self.assign(train.count)
        return _one_against_rest(folds, range(self.count))

    def _check_enough(self, most: int, units: str) -> None:
        if most < self.count:
            raise DataError(
                f"nfold is {self.count}, and dtrain has at most {most} {units}. Use fewer folds."
            )


class _GroupFolds(Folds):
    """Folds of whole groups, which have about equally many rows, or rows of each class."""

    def __init__(self, count: int, seed: int, stratified: bool, groups: Any) -> None:
        self._count, self._stratified = count, stratified
        self.columns = [
            RowColumn.from_argument("groups", groups, functools.partial(_group_codes, seed))
        ]
        self.token = "groups", count, seed, stratified, tokenize(groups)

    def _masks(self, context: FitContext) -> _Masks:
        train, pieces = context.train, context.train.pieces_of(self.columns[0])
        buckets = train.values_of_rows(_buckets(pieces), "groups")
        strata = _strata(context) if self._stratified else np.zeros(len(buckets), np.uint8)
        sizes = scipy.sparse.csr_array((_BUCKETS, int(strata.max()) + 1))
        for start in range(0, len(buckets), 16 * _STEP):
            cells = buckets[start : start + 16 * _STEP], strata[start : start + 16 * _STEP]
            sizes += scipy.sparse.csr_array((np.ones(len(cells[0])), cells), sizes.shape)
        found = np.count_nonzero(np.diff(sizes.indptr))
        if found < self._count:
            raise DataError(
                f"nfold is {self._count}, and groups has {found} values. Use fewer folds."
            )
        return _one_against_rest(deal_out(sizes, self._count)[buckets], range(self._count))


def _buckets(pieces: Sequence[tuple[np.ndarray | None, np.ndarray]]) -> np.ndarray:
    """Return each row's bucket, from what ``_group_codes`` has made of each partition."""
    groups = np.empty(0, np.uint64)
    for hashes, _ in pieces:
        if hashes is not None and len(groups) <= _BUCKETS:
            groups = np.union1d(groups, hashes)
    is_few = len(groups) <= _BUCKETS and all(hashes is not None for hashes, _ in pieces)
    bucket_of: Any = groups.searchsorted if is_few else _hashed
    parts = [
        codes if hashes is None else bucket_of(hashes).astype(np.uint16)[codes]
        for hashes, codes in pieces
    ]
    return np.concatenate([np.empty(0, np.uint16), *parts])


def _hashed(hashes: np.ndarray) -> np.ndarray:
    return (hashes % _BUCKETS).astype(np.uint16)


def deal_out(sizes: scipy.sparse.csr_array, count: int) -> np.ndarray:
    """Return a fold for each row of ``sizes``, which counts a bucket's rows in each class.

    Each bucket goes to the fold that has least of its classes so far. The large ones go first, so
    that the small ones can even out the folds.
    """
    totals, class_sizes = sizes.sum(axis=1), sizes.sum(axis=0)
    shares, rows = np.zeros((count, sizes.shape[1])), np.zeros(count)
    folds, filled = np.zeros(len(totals), np.uint8), np.flatnonzero(totals)
    # Buckets of about one size keep their order, which is random.
    for bucket in filled[np.argsort(-np.floor(np.log2(totals[filled])), kind="stable")]:
        entries = slice(*sizes.indptr[bucket : bucket + 2])
        classes = sizes.indices[entries]
        added = sizes.data[entries] / class_sizes[classes]
        fold = folds[bucket] = np.lexsort([rows, shares[:, classes] @ added])[0]
        shares[fold, classes] += added
        rows[fold] += totals[bucket]
    return folds


class _ColumnFolds(Folds):
    """The folds that a column names, in the order of its values."""

    def __init__(self, column: Any) -> None:
        self.columns = [RowColumn.from_argument("folds", column, _fold_codes)]
        self.token = "column", tokenize(column)

    def _masks(self, context: FitContext) -> _Masks:
        train, pieces = context.train, context.train.pieces_of(self.columns[0])
        names = list(dict.fromkeys(name for used, _ in pieces for name in used))
        _check_count("The number of values in folds is at least", len(set(names) - {_NEVER_TESTED}))
        names.sort(key=lambda name: (isinstance(name, str), name))
        parts = [np.array(list(map(names.index, used)), np.uint8)[codes] for used, codes in pieces]
        folds = train.values_of_rows(np.concatenate([np.empty(0, np.uint8), *parts]), "folds")
        tested = [code for code in np.unique(folds).tolist() if names[code] != _NEVER_TESTED]
        return _one_against_rest(folds, tested)


class _PairFolds(Folds):
    """Folds whose sides are each given as a mask or as row numbers."""

    def __init__(self, pairs: Iterable[Any]) -> None:
        self._pairs = []
        for number, pair in enumerate(pairs):
            _check_count("The number of folds is at least", number + 1)
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise DataError(
                    f"Entry {number} of folds is not a pair. Give (train, test) for each."
                )
            self._pairs.append([_side(f"A side of fold {number}", side) for side in pair])
        self.columns = [
            side for pair in self._pairs for side in pair if isinstance(side, RowColumn)
        ]
        self.token = object()

    def _masks(self, context: FitContext) -> _Masks:
        for number, pair in enumerate(self._pairs):
            name = f"A side of fold {number}"
            if any(isinstance(side, np.ndarray) for side in pair):
                IN_MEMORY_ORDER.check_against(context.train.table.catalog.order, "folds")
            train, test = (_as_mask(context.train, name, side) for side in pair)
            shared = np.count_nonzero(train & test)
            if shared:
                raise DataError(
                    f"Fold {number} would be tested on {shared:,} rows that it is also trained on. "
                    "Give each row to at most one of its sides."
                )
            yield train, test


class _SplitterFolds(Folds):
    """The folds of a scikit-learn splitter, which is given the labels of all rows."""

    def __init__(self, splitter: Any) -> None:
        self._splitter, self.token = splitter, object()

    def _masks(self, context: FitContext) -> _Masks:
        train, labels = context.train, None
        if train.table.side_widths.get("label") == 1:
            labels = train.in_source_order(np.concatenate(_on_labels(context, _labels_task)))
        for number, pair in enumerate(self._splitter.split(X=np.arange(train.count), y=labels)):
            first, second = (_as_mask(train, f"A side of fold {number}", side) for side in pair)
            yield first, second


def _given_folds(folds: Any) -> Folds:
    if isinstance(folds, int | np.integer):
        raise ValueError(f"folds is {folds}. Give the number of folds as nfold.")
    if hasattr(folds, "split") and not isinstance(folds, str) and not hasattr(folds, "ndim"):
        kind = type(folds)
        if kind.__module__.startswith("sklearn.") and "Group" in kind.__name__:
            raise ValueError(f"{kind.__name__} would not be given the groups. {_FOR_GROUPS}")
        return _SplitterFolds(folds)
    if isinstance(folds, Iterator) or (
        isinstance(folds, tuple | list) and not any(map(np.isscalar, folds[:1]))
    ):
        return _PairFolds(folds)
    return _ColumnFolds(folds)


def _side(name: str, given: Any) -> RowColumn | np.ndarray:
    """Check one side of a fold. A mask that has an index is loaded, so that it is checked too."""
    is_series_mask = isinstance(given, pd.Series) and pd.api.types.is_bool_dtype(given)
    if is_series_mask or dask.is_dask_collection(given):
        return RowColumn.mask(name, given)
    values = np.asarray(given)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
        raise DataError(
            f"{name} is neither a boolean mask nor a list of row numbers. Give one of those."
        )
    return values


def _as_mask(train: View, name: str, side: RowColumn | np.ndarray) -> np.ndarray:
    values = train.booleans_of(side) if isinstance(side, RowColumn) else np.asarray(side)
    if values.dtype == bool:
        return train.values_of_rows(values, name)
    if values.size and not 0 <= values.min() <= values.max() < train.count:
        raise DataError(
            f"{name} has row numbers from {values.min():,} to {values.max():,}, and dtrain has "
            f"{train.count:,} rows. Give positions, and not the labels of an index."
        )
    mask = np.zeros(train.count, bool)
    mask[values.astype(np.intp, copy=False)] = True
    if np.count_nonzero(mask) < len(values):
        raise DataError(
            f"{name} has a row number twice. Give each once, or a mask of the dtype bool."
        )
    return mask


def _one_against_rest(folds: np.ndarray, tested: Iterable[int]) -> _Masks:
    return ((folds != fold, folds == fold) for fold in tested)


def _check_count(subject: str, count: int) -> None:
    if count > MOST_FOLDS:
        raise DataError(
            f"{subject} {count:,}, and each fold trains a model. Use at most {MOST_FOLDS}."
        )


def _strata(context: FitContext) -> np.ndarray:
    """Return the number of each row's class, in the order of the labels."""
    pieces = _on_labels(context, _classes_task)
    classes = np.unique(np.concatenate([labels for labels, _ in pieces]))
    _check_strata(classes)
    return np.concatenate(
        [classes.searchsorted(labels).astype(np.uint16)[codes] for labels, codes in pieces]
    )


def _on_labels(context: FitContext, task: Any) -> list[Any]:
    rows = rows_by_worker(context, context.attempt.workers, ["label"])
    with context.attempt.timed("loading"):
        return context.attempt.run("loading", task, rows)


def _check_strata(labels: np.ndarray) -> None:
    if len(labels) > MOST_CLASSES or (labels % 1).any():
        raise DataError(
            f"Stratified folds need labels that are whole numbers, of at most {MOST_CLASSES:,} "
            "classes. For a regression, leave stratified unset."
        )


# On the workers


def _labels_task(attempt: WorkerAttempt, rows: Rows) -> np.ndarray:
    return rows.whole(attempt, "label")[:, 0]


def _classes_task(attempt: WorkerAttempt, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    classes, codes = np.unique(_labels_task(attempt, rows), return_inverse=True)
    _check_strata(classes)
    return classes, codes.astype(np.uint16)


def _group_codes(seed: int, groups: pd.Series) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the groups' hashes and each row's place in them, or if too many only its bucket."""
    key = np.random.SeedSequence(seed).generate_state(1, "u8")
    codes, hashes = pd.factorize(mix(hash_ids(groups) + key))
    if len(hashes) > _BUCKETS:
        return None, _hashed(hashes)[codes]
    return hashes, codes.astype(np.uint16)


def _fold_codes(folds: pd.Series) -> tuple[list[Any], np.ndarray]:
    codes, names = pd.factorize(folds)
    _check_count("The number of values in folds is at least", len(names) - 1)
    return list(names), codes.astype(np.uint8)
