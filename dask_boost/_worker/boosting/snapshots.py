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
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xgboost
from dask.sizeof import sizeof
from xgboost.callback import TrainingCallback

from dask_boost._model.model_json import NO_CONSTRAINTS, is_linear, tree_params
from dask_boost._model.rounds import GrowingModel, Rounds
from dask_boost._model.views import BoosterView
from dask_boost._protocol.events import CallbackChanges, History, Snapshot, TrainingState
from dask_boost._worker.boosting.allreduce import outside_communicator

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


class Snapshotter:
    """Takes and restores snapshots of one model. Make it after ``before_training`` has run."""

    def __init__(
        self, model: GrowingModel, callbacks: Sequence[TrainingCallback], number: int
    ) -> None:
        self._model, self._number = model, number
        self._callbacks = outside_communicator(lambda: CallbackState(callbacks, model.booster))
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

    def restore(self, snapshot: Snapshot, device: str, width: int, with_callbacks: bool) -> None:
        """Put the booster and the callbacks into the state of a snapshot that is in one piece.

        The booster is changed in place, because a callback may have kept a reference to it.
        ``width`` is the number of columns in the shards.
        """
        booster, state = self._model.booster, snapshot.state
        (saved,) = snapshot.trees.pieces
        config = json.loads(state.config or booster.save_config())
        config["learner"]["generic_param"]["device"] = device  # It was saved with rank 0's.
        shape = config["learner"]["learner_model_param"]
        if int(shape["num_feature"]) not in (0, width):  # Only one of the two fits has twins.
            shape["num_feature"], params = (
                str(width),
                tree_params(json.loads(booster.save_config())),
            )
            tree_params(config).update({name: params[name] for name in NO_CONSTRAINTS})
        booster.load_model(bytearray(saved))
        booster.load_config(json.dumps(config))
        self._callbacks.restore(state.callbacks if with_callbacks else {})
        self.rounds, self._model_rounds = state.rounds, booster.num_boosted_rounds()
        self._is_whole = self._rewrites_rounds(snapshot.trees)
        self._saved_bytes = len(saved)

    def _take(self, rounds: int, history: History) -> Snapshot:
        booster, model_rounds = self._model.booster, self._model.count
        # A callback may have added rounds of its own, or loaded another model.
        has_grown_alike = model_rounds - self._model_rounds == rounds - self.rounds
        since, trees = 0, Rounds()
        if self.rounds and has_grown_alike and not self._is_whole:
            since, trees = self.rounds, self._model.since(self._model_rounds)
        if not since or self._rewrites_rounds(trees):
            since, trees = 0, self._model.saved()
            self._is_whole = self._rewrites_rounds(trees)
        self._saved_bytes = trees.nbytes + (self._saved_bytes if since else 0)
        self.rounds, self._model_rounds = rounds, model_rounds
        state = TrainingState(
            rounds,
            {key: value or "" for key, value in booster.attributes().items()},
            booster.save_config(),
            cloudpickle.dumps(history),
            self._callbacks.changes(),
        )
        return Snapshot(since, trees, state, self._number)

    def _rewrites_rounds(self, trees: Rounds) -> bool:
        return _DROPS_TREES in trees.pieces[-1] or is_linear(self._model.booster)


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
            booster = value.viewed.booster if isinstance(value, BoosterView) else value
            is_live_model = booster is not None and booster is self._booster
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
