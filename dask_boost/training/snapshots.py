"""Takes a rank's state between two rounds, and puts it back in another attempt."""

from __future__ import annotations

import json
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass

import cloudpickle
import xgboost
from xgboost.callback import TrainingCallback

from dask_boost.data.model_json import forget_text
from dask_boost.training.across_ranks import alone
from dask_boost.training.callback_state import CallbackState, Changes
from dask_boost.training.metrics import History

_TIME_SHARE = 0.01
_LEAST_SECONDS = 0.5
_MOST_SECONDS = 3
"""Between snapshots. Waiting longer would not make the same trees cheaper to send."""
_REWRITES_ROUNDS = (b"gblinear", b"weight_drop")
"""A model with these in it changes what earlier rounds have made, so it is sent whole."""


@dataclass(frozen=True)
class State:
    """All that the next round depends on, apart from the trees."""

    rounds: int
    attributes: dict[str, str]
    config: str
    """With any learning rate that a schedule has set, and the state of the random numbers."""
    history: bytes
    """Pickled."""
    callbacks: Changes


@dataclass(frozen=True)
class Snapshot:
    since: int
    """The rounds that earlier snapshots hold. With none, ``trees`` is the whole model."""
    trees: bytes
    state: State


@dataclass(frozen=True)
class Resumption:
    model: bytes
    state: State


class Snapshots:
    """Made once the callbacks have had their ``before_training``."""

    def __init__(self, booster: xgboost.Booster, callbacks: Sequence[TrainingCallback]) -> None:
        self._booster = booster
        self._callbacks = alone(lambda: CallbackState(callbacks, booster))
        self._rounds = self._model_rounds = 0
        self._is_whole = False
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def take(self, rounds: int, history: History) -> Snapshot:
        start = time.monotonic()
        snapshot = alone(lambda: self._take(rounds, history))
        seconds = max(_LEAST_SECONDS, (time.monotonic() - start) / _TIME_SHARE)
        self._due = start + (seconds if self._is_whole else min(seconds, _MOST_SECONDS))
        return snapshot

    def restore(self, resumption: Resumption, device: str) -> History:
        """In place, because a callback may have kept the model."""
        booster, state = self._booster, resumption.state
        config = json.loads(state.config or booster.save_config())
        config["learner"]["generic_param"]["device"] = device  # It has rank 0's, as that was then.
        booster.load_model(bytearray(resumption.model))
        booster.load_config(json.dumps(config))
        self._callbacks.restore(state.callbacks)
        self._rounds, self._model_rounds = state.rounds, booster.num_boosted_rounds()
        self._is_whole = _rewrites_rounds(resumption.model)
        return pickle.loads(state.history)

    def _take(self, rounds: int, history: History) -> Snapshot:
        booster, model_rounds = self._booster, self._booster.num_boosted_rounds()
        # A callback may have added rounds of its own, or loaded another model.
        has_grown_alike = model_rounds - self._model_rounds == rounds - self._rounds
        since, trees = 0, b""
        if self._rounds and has_grown_alike and not self._is_whole:
            part = booster[self._model_rounds :]
            forget_text(part)
            since, trees = self._rounds, bytes(part.save_raw())
        if not since or _rewrites_rounds(trees):
            since, trees = 0, bytes(booster.save_raw())
            self._is_whole = _rewrites_rounds(trees)
        self._rounds, self._model_rounds = rounds, model_rounds
        changed = self._callbacks.changes()
        config, past = booster.save_config(), cloudpickle.dumps(history)
        attributes = {key: value or "" for key, value in booster.attributes().items()}
        return Snapshot(since, trees, State(rounds, attributes, config, past, changed))


def _rewrites_rounds(model: bytes) -> bool:
    return any(mark in model for mark in _REWRITES_ROUNDS)
