"""Starts a booster's predictions from given margins, and keeps that cheap in every round.

The margins are the user's ``base_margin``, or what earlier rounds predict from the raw rows, which
their bins need not reproduce. Either way they become the shards' ``base_margin``, and the booster
in training has only the rounds that follow.

From 3.5 on, XGBoost predicts a matrix that has a base margin with all trees again in each round.
Two things avoid that:

- The first round leaves the training margins in XGBoost's cache. The base margin is then taken off
  that shard, and XGBoost goes on adding each new tree to the cache.
- An eval set's base margin is advanced by the newest round alone, and a model without trees scores
  it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import xgboost

from dask_boost import _xgboost_version
from dask_boost._model.model_json import leaf_values, without_rounds
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.store import Shard

_NONE = np.empty(0, np.float32)
_CHECKED_AT_ONCE = 2**16
_MOST_CACHED = 32
"""XGBoost starts to forget predictions once a booster has seen twice as many matrices."""


class _ShardMargins:
    """The base margins of one shard. ``_NONE`` stands for none."""

    def __init__(self, shard: Shard) -> None:
        self.dmatrix, rows = shard.dmatrix, shard.dmatrix.num_row()
        self.has_start = shard.has_base_margin
        """Whether the matrix has margins to start from. Unlike ``start``, all ranks agree on it."""
        has_values = rows and shard.has_base_margin
        self.given = self.dmatrix.get_base_margin().reshape(rows, -1) if has_values else _NONE
        self.start = self.current = self.given

    def set(self, values: np.ndarray) -> None:
        if values is not self.current and self.dmatrix.num_row():
            self.dmatrix.set_info(base_margin=values)
        self.current = values

    def start_from(self, values: np.ndarray) -> None:
        self.set(values)
        self.start, self.has_start = values, True

    def predicted(self, booster: xgboost.Booster, rounds: tuple[int, int] = (0, 0)) -> np.ndarray:
        """Return the margins that a booster's rounds add up to, on top of the current ones."""
        if not self.dmatrix.num_row():
            return _NONE
        return booster.predict(
            self.dmatrix, output_margin=True, iteration_range=rounds, validate_features=False
        )


class Margins:
    """The margins of one model's shards, of which the first is trained on.

    ``only_adds_trees`` says that a round leaves the earlier ones as they are. If it does not, the
    shards simply keep the user's margins. Call ``close`` to give those back in any case.
    """

    def __init__(self, shards: Sequence[Shard], *, only_adds_trees: bool) -> None:
        self._only_adds_trees = only_adds_trees
        self._treeless: xgboost.Booster | None = None
        self._trusts_cache = False
        """Whether XGBoost's cache has proved to keep the training margins."""
        self.use(shards)

    def use(self, shards: Sequence[Shard]) -> None:
        """Go on with other shards, or with none so that they can be freed."""
        self._shards = list({id(shard): shard for shard in shards}.values())
        self._all = list(map(_ShardMargins, self._shards))
        self._evals = self._all[1:]
        self._rounds = 0
        """How many of the booster's rounds the margins of the eval sets have."""
        self._cached: np.ndarray | None = None
        """The first training margins in XGBoost's cache, while only the cache has their start."""

    @property
    def _train(self) -> _ShardMargins:
        return self._all[0]

    @property
    def has_model_margins(self) -> bool:
        """Whether the shards have come with the margins of the model so far."""
        return self._shards[0].model_margins is not None

    @property
    def may_absorb_rounds(self) -> bool:
        """Whether rounds that are already there should be replaced by their margins."""
        return self._only_adds_trees and (self.has_model_margins or self._train.has_start)

    def start_from_model_margins(self) -> None:
        """Start from the margins that the shards have come with, in place of the user's."""
        for shard, margins in zip(self._shards, self._all, strict=True):
            assert shard.model_margins is not None
            margins.start_from(shard.model_margins)

    def absorb(self, earlier: xgboost.Booster) -> None:
        """Add what a model predicts from the shards, as their raw rows may be gone."""
        for shard in self._all:
            shard.start_from(outside_communicator(functools.partial(shard.predicted, earlier)))

    def before_round(self, booster: xgboost.Booster) -> None:
        """Go back to the slow way if a callback has cleared XGBoost's cache."""
        if self._cached is not None and not np.array_equal(self._cached, self._head(booster)):
            self._train.set(self._train.start)
            self._cached = None

    def after_round(self, booster: xgboost.Booster) -> None:
        """Bring the margins up to date with a booster's newest round. All ranks must call this."""
        if not self._only_adds_trees:
            return
        rounds = booster.num_boosted_rounds()
        evals = [shard for shard in self._evals if shard.has_start]
        if rounds == 1 and self._train.start.size:
            self._leave_to_cache(booster)
        elif self._cached is not None:
            self._cached = self._head(booster)
        if evals and self._treeless is None:
            self._treeless = outside_communicator(lambda: without_rounds(booster))
        for shard in evals:
            shard.set(shard.predicted(booster, (self._rounds, rounds)))
        self._rounds = rounds

    def booster_for(self, booster: xgboost.Booster, dmatrix: xgboost.DMatrix) -> xgboost.Booster:
        """Return the model whose predictions for a shard are those of the whole model."""
        is_advanced = any(shard.dmatrix is dmatrix and shard.has_start for shard in self._evals)
        return self._treeless if is_advanced and self._treeless else booster

    @contextlib.contextmanager
    def as_given(self, dmatrix: xgboost.DMatrix) -> Iterator[None]:
        """Give a shard the user's ``base_margin`` for a while, for a function of theirs to see."""
        changed = [(shard, shard.current) for shard in self._all if shard.dmatrix is dmatrix]
        for shard, _ in changed:
            shard.set(shard.given)
        yield
        for shard, current in changed:
            shard.set(current)

    def close(self) -> None:
        """Leave the shards as they were built, for the next fit."""
        for shard in self._all:
            shard.set(shard.given)

    def _leave_to_cache(self, booster: xgboost.Booster) -> None:
        """Take the base margin off the training shard, if XGBoost's cache proves to have it."""
        if not _xgboost_version.FORGETS_PREDICTIONS_WITH_MARGINS or len(self._all) > _MOST_CACHED:
            return
        self._train.set(_NONE)
        if not self._trusts_cache:
            leaves = outside_communicator(lambda: leaf_values(booster))
            self._trusts_cache = _adds_one_of(
                leaves, self._train.start, self._train.predicted(booster)
            )
        if self._trusts_cache:
            self._cached = self._head(booster)
        else:
            self._train.set(self._train.start)

    def _head(self, booster: xgboost.Booster) -> np.ndarray:
        return self._train.predicted(booster)[:1000].copy()


def _adds_one_of(leaves: np.ndarray, before: np.ndarray, after: np.ndarray) -> bool:
    """Whether each margin has changed by one of some sorted values, as it does in a round.

    To predict the round in order to compare would take very long on wide sparse bins.
    """
    before, after = before.ravel(), after.ravel()
    for start in range(0, len(before), _CHECKED_AT_ONCE):
        old, new = before[start:][:_CHECKED_AT_ONCE], after[start:][:_CHECKED_AT_ONCE]
        rounding = np.spacing(np.abs(old) + np.abs(new))
        change = new.astype(float) - old
        nearest = leaves.take(leaves.searchsorted(change - rounding), mode="clip")
        if not (np.abs(nearest - change) <= rounding).all():
            return False
    return True
