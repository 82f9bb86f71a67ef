"""What a fit's callbacks have changed in themselves, saved and put back."""

from __future__ import annotations

import contextlib
import pickle
from collections import Counter, deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xgboost
from dask.sizeof import sizeof
from xgboost.callback import TrainingCallback

Changes = dict[str, dict[str, bytes]]
"""By callback and attribute, a pickled pair: whether it was changed in place, and its value."""

_DATA_BYTES = 2**22
"""An attribute that starts out this large is taken for data that does not change in place."""


class CallbackState:
    def __init__(self, callbacks: Sequence[TrainingCallback], booster: xgboost.Booster) -> None:
        self._callbacks, self._booster = _by_name(callbacks), booster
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

    def changes(self) -> Changes:
        return {
            name: {
                key: value
                for key, value in self._pickled(name).items()
                if hash(value) != self._digests.get((name, key))
            }
            for name in self._callbacks
        }

    def restore(self, changes: Changes) -> None:
        for name, callback in self._callbacks.items():
            for key, saved in changes.get(name, {}).items():
                in_place, value = pickle.loads(saved)
                # An objective or another callback may share the object.
                if not (in_place and _overwrite(vars(callback).get(key), value)):
                    vars(callback)[key] = value

    def _pickled(self, name: str) -> dict[str, bytes]:
        pickled = {}
        for key, value in vars(self._callbacks[name]).items():
            in_place = key in self._at_start[name] and value is self._at_start[name][key]
            is_live_model = isinstance(value, xgboost.Booster) and (
                getattr(value, "narrow", value) is self._booster
            )
            if not (is_live_model or (in_place and (name, key) in self._data)):
                # An open file or a lock is for `before_training` to make again.
                with contextlib.suppress(Exception):
                    pickled[key] = cloudpickle.dumps((in_place, value))
        return pickled


def _by_name(callbacks: Sequence[TrainingCallback]) -> dict[str, TrainingCallback]:
    """A script that resumes from a checkpoint may have gained or lost callbacks."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        named[f"{kind} {seen[kind]}"] = callback
    return named


def _overwrite(target: Any, value: Any) -> bool:
    """Returns False for a kind of object whose contents cannot be replaced."""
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
