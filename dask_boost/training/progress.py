"""The client's copy of a fit so far, put together from snapshots."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field

import xgboost

from dask_boost.data.model_json import is_linear, joined
from dask_boost.data.narrowing import Narrowing
from dask_boost.training.metrics import History
from dask_boost.training.snapshots import Resumption, Snapshot, State


@dataclass
class Progress:
    pieces: list[bytes] = field(default_factory=list)
    """Models of consecutive rounds. They are joined only if something goes wrong."""
    state: State | None = None

    @property
    def rounds(self) -> int:
        return self.state.rounds if self.state else 0

    def add(self, snapshot: Snapshot) -> None:
        """One that does not follow on, because a message was lost or repeated, is ignored."""
        if snapshot.since == 0:
            self.pieces, self.state = [snapshot.trees], snapshot.state
        elif snapshot.since == self.rounds:
            self.pieces, self.state = [*self.pieces, snapshot.trees], snapshot.state

    def history(self) -> History:
        assert self.state is not None
        return pickle.loads(self.state.history)

    def booster(self, narrowing: Narrowing) -> xgboost.Booster:
        """With the columns that the ranks see."""
        assert self.state is not None
        models = (xgboost.Booster(model_file=bytearray(piece)) for piece in self.pieces)
        booster = next(models)
        # The XGBoost that wrote a checkpoint may have encoded the labels otherwise than this one.
        is_labelled = narrowing.kept is None and narrowing.schema.categories
        if len(self.pieces) > 1 or (is_labelled and not is_linear(booster)):
            booster = joined(booster, models, narrowing.stored_categories if is_labelled else None)
        booster.set_attr(**dict.fromkeys(booster.attributes()) | self.state.attributes)
        return booster

    def resumption(self, narrowing: Narrowing) -> Resumption | None:
        if self.state is None:
            return None
        return Resumption(bytes(self.booster(narrowing).save_raw()), self.state)
