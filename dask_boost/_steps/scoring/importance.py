"""The step of ``permutation_importance``: scores a model again with some columns permuted.

A *feature* here is one column, or several that are permuted together. The ranks take as many
features and repeats at once as their memory holds. In one pass over the rows, they send those
columns' values to the rows that the permutations name. In a second, they predict the rows with the
values that they have been sent.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dask_boost._blocks import sparse
from dask_boost._blocks.block import BLOCK_WORDS, FEATURES, Values, even_slices
from dask_boost._blocks.permutation import permuted
from dask_boost._model.kernel.loading import repays_loading
from dask_boost._model.model_json import count_trees, is_linear
from dask_boost._model.rerun import Rerun
from dask_boost._steps.context import FitContext
from dask_boost._steps.rows import row_words
from dask_boost._steps.scoring.ranks import PHASE, Rank, ScoreSpec, divide_rows, on_ranks
from dask_boost._worker.boosting.allreduce import allreduce_max, outside_communicator
from dask_boost._worker.exchange import exchange

_COPIES_IN_TRANSIT, _ROW_BYTES_IN_TRANSIT = 4, 48
"""What a rank holds while it exchanges columns, besides the results: copies, and rows' numbers."""
_BUFFER_BYTES = 6 * 4 * BLOCK_WORDS
"""A block, its encoded rows, a copy to change, and what XGBoost makes of those."""
_PERMUTED_AT_ONCE = 2**16


@dataclass(frozen=True)
class _Spec:
    features: Sequence[np.ndarray]
    """XGBoost's columns in each feature."""
    repeats: int
    seed: int
    row_words: float


class Changes(NamedTuple):
    """What permuting does to the last of the metrics."""

    metric: str
    by_feature: np.ndarray
    """The score with a feature permuted, less that of the rows as they are, for each repeat."""


def permute(
    context: FitContext, spec: ScoreSpec, features: Sequence[np.ndarray], repeats: int, seed: int
) -> Changes:
    """Score the model with each feature permuted. ``features`` has their positions."""
    assert context.model is not None
    column_map = spec.model.column_map
    used = column_map.columns if context.model_spec.linear else context.model.splits[0]
    is_used = np.zeros(column_map.schema.width, bool)
    is_used[used] = True
    numbers = [number for number, positions in enumerate(features) if is_used[positions].any()]
    columns = [
        column_map.columns.searchsorted(features[number][is_used[features[number]]])
        for number in numbers
    ]
    words = row_words(context.train.table, context.encoding())
    work = functools.partial(_permute_all, _Spec(columns, repeats, seed, words))
    metric, of_used = on_ranks(context, spec, divide_rows(context), work)[0]
    changes = np.zeros((len(features), repeats))
    changes[numbers] = of_used
    return Changes(metric, changes)


def destinations(rows: range, total: int, seed: int, repeat: int) -> np.ndarray:
    """Return the number of the row to which each of some rows gives its values in a repeat."""
    slices = even_slices(len(rows), _PERMUTED_AT_ONCE)
    parts = [permuted(rows[start:stop], total, [seed, repeat]) for start, stop in slices]
    return np.concatenate(parts).view(np.int64)


# On the workers


def _permute_all(spec: _Spec, rank: Rank) -> Changes:
    permuter = _Permuter(spec, rank)
    changes, first = np.zeros((len(spec.features), spec.repeats)), 0
    # A model that uses none of the features is still scored, which names the metric.
    while True:
        count, at_once = permuter.batch_from(first)
        features = range(first, first + count)
        for start, stop in even_slices(spec.repeats, at_once):
            metric, found = permuter.changes(features, range(start, stop))
            changes[first : features.stop, start:stop] = found
        first = features.stop
        if first == len(spec.features):
            return Changes(metric, changes)


class _Permuter:
    """One rank's part in scoring the permuted rows. All ranks must make the same calls."""

    def __init__(self, spec: _Spec, rank: Rank) -> None:
        self._spec, self._rank, self._attempt = spec, rank, rank.attempt
        self._to_score = rank.check_memory()
        self._model = outside_communicator(self._load_model)
        self._parts = [self._model.part_on(columns) for columns in spec.features]
        self._part_bytes = np.array(list(map(self._model.bytes_for, self._parts)))

    def batch_from(self, first: int) -> tuple[int, int]:
        """Return how many features from this one on, and how many repeats, all ranks can hold."""
        features, all_repeats = range(first, len(self._spec.features)), self._spec.repeats
        if not features:
            return 0, all_repeats
        memory, room = self._attempt.memory, self._attempt.memory.spare_bytes()
        memory.check_permuting(self._rank.rows.count, int(self._peaks(features[:1], 1)[0]))
        fitting = [n for n in range(1, all_repeats + 1) if self._peaks(features[:1], n)[0] <= room]
        repeats = _least_of_ranks(max(fitting, default=1))
        count = int(np.count_nonzero(self._peaks(features, repeats) <= room))
        return _least_of_ranks(max(1, count)), repeats

    def _peaks(self, features: range, repeats: int) -> np.ndarray:
        """Return the memory for a batch that ends with each of these features."""
        rows, outputs = self._rank.rows, self._rank.spec.model.outputs
        columns = np.cumsum([len(self._spec.features[feature]) for feature in features])
        words = np.minimum(3 * columns if rows.as_sparse else columns, self._spec.row_words)
        values, trees = 4 * rows.count * words, np.cumsum(self._part_bytes[features])
        margins = 4 * rows.count * outputs * (1 + repeats * np.arange(1, len(features) + 1))
        exchanging = (_COPIES_IN_TRANSIT + repeats) * values + _ROW_BYTES_IN_TRANSIT * rows.count
        predicting = repeats * values + trees + margins + margins // repeats
        scoring = margins + self._to_score
        return np.max([exchanging + _BUFFER_BYTES, predicting + _BUFFER_BYTES, scoring], axis=0)

    def changes(self, features: range, repeats: range) -> Changes:
        """Score the rows with each of some features permuted, in each of some repeats."""
        whole, margins = self._margins(features, repeats)
        metric, unpermuted = self._last_score(whole)
        changes = np.empty((len(features), len(repeats)))
        for place in np.ndindex(changes.shape):
            changes[place] = self._last_score(margins[place])[1] - unpermuted
        return Changes(metric, changes)

    def _margins(self, features: range, repeats: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' own margins, and those for each feature and repeat."""
        own_columns = [self._spec.features[feature] for feature in features]
        columns = np.unique(np.concatenate([np.empty(0, int), *own_columns]))
        given = self._permuted_columns(columns, repeats) if features else []
        return outside_communicator(lambda: self._predict(features, columns, given))

    def _load_model(self) -> Rerun:
        model, rows, nthread = self._rank.spec.model, self._rank.rows, self._attempt.nthread
        booster, (start, stop) = model.booster(nthread), model.iteration_range
        if (start or stop) and not is_linear(booster):
            booster = booster[start : stop or booster.num_boosted_rounds()]
        # A tree runs again for each feature that it splits on, and few have under three.
        trees = count_trees(booster) * self._spec.repeats * min(3, len(self._spec.features))
        if not rows.as_sparse and repays_loading(rows.count, trees):
            self._attempt.memory.load_kernel(beside=2 * self._to_score)
        return Rerun.of(booster, model.column_map.types, nthread)

    def _batches(self) -> Iterator[Values]:
        return self._rank.rows.batches(self._attempt, FEATURES, BLOCK_WORDS, enough=0)

    def _permuted_columns(self, columns: np.ndarray, repeats: range) -> list[Values]:
        """Return the values that this rank's rows get in some columns, in each repeat."""
        values = sparse.stacked([batch[:, columns] for batch in self._batches()])
        return [self._permuted(values, repeat) for repeat in repeats]

    def _permuted(self, values: Values, repeat: int) -> Values:
        rank, starts = self._rank, self._rank.starts
        own_rows = range(starts[rank.number], starts[rank.number + 1])
        takers = destinations(own_rows, starts[-1], self._spec.seed, repeat)
        receivers = np.searchsorted(starts[1:], takers, "right").astype(np.uint16)
        by_receiver = np.argsort(receivers, kind="stable")
        ends = np.bincount(receivers, minlength=len(rank.workers)).cumsum()
        outgoing = [
            {"takers": takers[givers], "values": values[givers]}
            for givers in np.split(by_receiver, ends[:-1])
        ]
        del takers, by_receiver
        incoming = exchange(self._attempt, rank.workers, outgoing)
        del outgoing
        takers = np.concatenate([parcel["takers"] for parcel in incoming]) - own_rows.start
        order = np.empty_like(takers)
        order[takers] = np.arange(len(takers))
        return sparse.stacked([parcel["values"] for parcel in incoming])[order]

    def _predict(
        self, features: range, columns: np.ndarray, given: Sequence[Values]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Do as ``_margins``, given the values of ``_permuted_columns``."""
        rank, spec, nthread = self._rank, self._spec, self._attempt.nthread
        parts = [self._parts[feature] for feature in features]
        trees = [self._model.trees(part) if len(part) else None for part in parts]
        whole = np.empty((rank.rows.count, rank.spec.model.outputs), np.float32)
        margins = np.empty((len(features), len(given), *whole.shape), np.float32)
        share = len(features) * len(given) / (len(spec.features) * spec.repeats) if given else 0
        offsets, rows = rank.fields.get("base_margin"), slice(0, 0)
        for batch in self._batches():
            rows = slice(rows.stop, rows.stop + batch.shape[0])
            own_offsets = None if offsets is None else offsets[rows]
            whole[rows], rests = self._model.margins(own_offsets, batch, parts)
            new_values, changing = [values[rows] for values in given], _Changing(batch)
            for number, feature in enumerate(features):
                self._attempt.check()
                own, of_feature = spec.features[feature], trees[number]
                if of_feature is None:  # Only rounds outside of `iteration_range` use it.
                    margins[number, :, rows] = whole[rows]
                    continue
                for repeat, values in enumerate(new_values):
                    changed = changing.with_columns(own, values[:, columns.searchsorted(own)])
                    added = of_feature.added_to(rests[number], changed, nthread)
                    margins[number, repeat, rows] = added
            self._attempt.advance(PHASE, int(share * batch.shape[0]))
        return whole, margins

    def _last_score(self, margins: np.ndarray) -> tuple[str, float]:
        self._attempt.check()
        return self._rank.scorer.scores(self._rank.fields, margins).popitem()


class _Changing:
    """Some rows, in which one feature after another gets other values."""

    def __init__(self, rows: Values) -> None:
        self._rows, self._changed = rows, np.empty(0, int)
        self._copy = None if scipy.sparse.issparse(rows) else rows.copy(order="K")

    def with_columns(self, columns: np.ndarray, values: Values) -> Values:
        """Return the rows with only these columns replaced. The next call changes the result."""
        if self._copy is None:
            return sparse.with_columns(self._rows, columns, values)
        self._copy[:, self._changed] = self._rows[:, self._changed]
        self._copy[:, columns], self._changed = values, columns
        return self._copy


def _least_of_ranks(count: int) -> int:
    return -int(allreduce_max(-count))
