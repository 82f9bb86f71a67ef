"""Saves rank 0's state between two rounds, and restores it on every rank of a later attempt.

That state is the trees, XGBoost's configuration, the callbacks' attributes and the random draws.
"""

from __future__ import annotations

import contextlib
import json
import math
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xgboost
from dask.sizeof import sizeof
from xgboost.callback import TrainingCallback

from dask_boost._model.model_json import is_linear, tree_params
from dask_boost._protocol.events import CallbackChanges, Snapshot, TrainingState
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.boosting.earlier import EarlierRounds
from dask_boost._worker.boosting.metrics import History

_TIME_SHARE = 0.01
_LEAST_SECONDS = 0.5
_MOST_SECONDS = 3
"""The longest time between snapshots. Waiting longer would not make the trees cheaper to send."""
_DROPS_TREES = b"weight_drop["
"""The key of dart's tree weights in UBJSON. The bracket tells it from a column of that name."""
_MEMORY_OVER_SAVED = 3
"""A tree's node takes 34 bytes when saved, and up to 100 in the vectors of a growing model."""
_COPIES_TO_SEND = 5
"""An attribute is pickled alone and again in its message, each time into a growing buffer."""
_DATA_BYTES = 2**22
"""An attribute that starts out this large is taken for data that does not change in place."""
_SHARES = ("colsample", "subsample")


@dataclass(frozen=True)
class Resumption:
    """The whole model so far, and the state that goes with it."""

    model: bytes
    state: TrainingState


class Snapshots:
    """Takes and restores snapshots of one booster. Make it after ``before_training`` has run."""

    def __init__(
        self,
        booster: xgboost.Booster,
        earlier: EarlierRounds,
        callbacks: Sequence[TrainingCallback],
        model: int,
    ) -> None:
        self._booster, self._earlier, self._model = booster, earlier, model
        self._callbacks = outside_communicator(lambda: CallbackState(callbacks, booster))
        self.rounds = 0
        """The rounds of the fit that the latest snapshot has."""
        self._model_rounds = 0
        self._is_whole = False
        """Whether each round changes the earlier ones, so that the model is always sent whole."""
        self._saved_bytes = 0
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        """Whether it is time for a snapshot. They are spaced to take about 1% of the time."""
        return time.monotonic() >= self._due

    @property
    def callback_bytes(self) -> int:
        """The memory that a snapshot needs in order to send the callbacks' attributes."""
        return self._callbacks.sending_bytes()

    def most_model_bytes(self, rounds: int) -> float:
        """Return a bound on the model's memory after so many rounds, from the snapshots so far."""
        if not self.rounds:
            return math.inf
        return _MEMORY_OVER_SAVED * self._saved_bytes * rounds / self.rounds

    def take(self, rounds: int, history: History) -> Snapshot:
        """Return the trees since the last snapshot, and the state after so many rounds."""
        start = time.monotonic()
        snapshot = outside_communicator(lambda: self._take(rounds, history))
        seconds = max(_LEAST_SECONDS, (time.monotonic() - start) / _TIME_SHARE)
        self._due = start + (seconds if self._is_whole else min(seconds, _MOST_SECONDS))
        return snapshot

    def restore(self, resumption: Resumption, device: str, with_callbacks: bool) -> History:
        """Put the booster and the callbacks into a saved state, and return the history.

        The booster is changed in place, because a callback may have kept a reference to it.
        """
        booster, state = self._booster, resumption.state
        config = json.loads(state.config or booster.save_config())
        config["learner"]["generic_param"]["device"] = device  # It was saved with rank 0's.
        booster.load_model(bytearray(resumption.model))
        booster.load_config(json.dumps(config))
        self._callbacks.restore(state.callbacks if with_callbacks else {})
        self.rounds, self._model_rounds = state.rounds, booster.num_boosted_rounds()
        self._is_whole = self._rewrites_rounds(resumption.model)
        self._saved_bytes = len(resumption.model)
        return pickle.loads(state.history)

    def _take(self, rounds: int, history: History) -> Snapshot:
        booster = self._booster
        model_rounds = self._earlier.rounds + booster.num_boosted_rounds()
        # A callback may have added rounds of its own, or loaded another model.
        has_grown_alike = model_rounds - self._model_rounds == rounds - self.rounds
        since, pieces = 0, []
        if self.rounds and has_grown_alike and not self._is_whole:
            since, pieces = self.rounds, self._earlier.saved_since(self._model_rounds, booster)
        if not since or self._rewrites_rounds(pieces[-1]):
            since, pieces = 0, [*self._earlier.pieces, bytes(booster.save_raw())]
            self._is_whole = self._rewrites_rounds(pieces[-1])
        self._saved_bytes = sum(map(len, pieces)) + (self._saved_bytes if since else 0)
        self.rounds, self._model_rounds = rounds, model_rounds
        changed = self._callbacks.changes()
        config, past = booster.save_config(), cloudpickle.dumps(history)
        attributes = {key: value or "" for key, value in booster.attributes().items()}
        state = TrainingState(rounds, attributes, config, past, changed)
        return Snapshot(since, pieces, state, self._model)

    def _rewrites_rounds(self, model: bytes) -> bool:
        return _DROPS_TREES in model or is_linear(self._booster)


class CallbackState:
    """Saves and restores the attributes that callbacks change in themselves during a fit."""

    def __init__(self, callbacks: Sequence[TrainingCallback], booster: object = None) -> None:
        self._callbacks, self._booster = by_name(callbacks), booster
        self._at_start = {name: dict(vars(c)) for name, c in self._callbacks.items()}
        self._data = {
            (name, key)
            for name, values in self._at_start.items()
            for key, value in values.items()
            if sizeof(value) > _DATA_BYTES
        }
        self._digests = {
            (name, key): hash(value)
            for name in self._callbacks
            for key, value in self._pickled(name).items()
        }

    def changes(self) -> CallbackChanges:
        """Return the attributes that differ from when this was made."""
        return {
            name: {
                key: value
                for key, value in self._pickled(name).items()
                if hash(value) != self._digests.get((name, key))
            }
            for name in self._callbacks
        }

    def sending_bytes(self) -> int:
        """Return about the memory that it takes to send ``changes``."""
        saved = (value for name in self._callbacks for _, _, value in self._saved(name))
        return _COPIES_TO_SEND * sum(map(sizeof, saved))

    def restore(self, changes: CallbackChanges) -> None:
        for name, callback in self._callbacks.items():
            for key, saved in changes.get(name, {}).items():
                in_place, value = pickle.loads(saved)
                assign(callback, key, value, in_place)

    def _pickled(self, name: str) -> dict[str, bytes]:
        pickled = {}
        for key, in_place, value in self._saved(name):
            # An open file or a lock is for `before_training` to make again.
            with contextlib.suppress(Exception):
                pickled[key] = cloudpickle.dumps((in_place, value))
        return pickled

    def _saved(self, name: str) -> Iterator[tuple[str, bool, Any]]:
        """Yield the attributes to save: the key, whether it is the original object, the value."""
        for key, value in vars(self._callbacks[name]).items():
            in_place = key in self._at_start[name] and value is self._at_start[name][key]
            is_live_model = isinstance(value, xgboost.Booster) and (
                getattr(value, "growing", value) is self._booster
            )
            if not (is_live_model or (in_place and (name, key) in self._data)):
                yield key, in_place, value


def by_name(callbacks: Sequence[TrainingCallback]) -> dict[str, TrainingCallback]:
    """Name callbacks by class, as a script that resumes from a checkpoint may have added some."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        named[f"{kind} {seen[kind]}"] = callback
    return named


def assign(callback: TrainingCallback, key: str, value: Any, in_place: bool) -> None:
    """Set an attribute, if possible in place, as an objective or the user may share the object."""
    if not (in_place and _overwrite(vars(callback).get(key), value)):
        vars(callback)[key] = value


def _overwrite(target: Any, value: Any) -> bool:
    """Give ``target`` the contents of ``value``. Returns False if its type does not allow that."""
    kind = type(value)
    if type(target) is not kind:
        return False
    if isinstance(value, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(value, list | deque):
        target.clear()
        target.extend(value)
    elif kind is np.ndarray and (target.shape, target.dtype) == (value.shape, value.dtype):
        target[...] = value
    elif kind is SimpleNamespace or _is_only_attributes(value):
        return _overwrite(vars(target), vars(value))
    else:
        return False
    return True


def _is_only_attributes(value: Any) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__")
    pickles_plainly = all(getattr(type(value), hook) is getattr(object, hook) for hook in hooks)
    return pickles_plainly and hasattr(value, "__dict__")


class RoundSeeding:
    """Makes a round's random draws the same whether or not the fit was resumed just before it.

    From 3.3 on, XGBoost keeps its generator in the configuration, which snapshots hold. XGBoost
    3.2 cannot save it, so there each round starts from a seed of its own.
    """

    def __init__(self, booster: xgboost.Booster) -> None:
        self._booster = booster
        self._renews_sampler = self._has_started = False
        config = json.loads(booster.save_config())
        if "rng_state" not in config["learner"]["generic_param"]:
            booster.set_param({"seed_per_iteration": True})
            shares = [v for name, v in tree_params(config).items() if name.startswith(_SHARES)]
            self._renews_sampler = any(float(share) < 1 for share in shares)

    def before_round(self) -> None:
        """Call this before each round."""
        if self._renews_sampler and self._has_started:
            # This has the column sampler made anew, as in a resumed fit. Only then is it seeded,
            # with a draw that shifts those of the rows.
            self._booster.load_config(self._booster.save_config())
        self._has_started = True
