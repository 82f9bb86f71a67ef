"""The user's ``callbacks``: which of them go to the workers, and the state that comes back."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

from xgboost.callback import EarlyStopping, TrainingCallback

from dask_boost._protocol.events import CallbackChanges
from dask_boost._worker.boosting.snapshots import CallbackState, by_name
from dask_boost.errors import warn

Callbacks = Sequence[TrainingCallback] | None
_first_states: dict[int, tuple[dict[str, Any], set[str]]] = {}
"""By a callback's id: what it had in the attributes that a fit changed, and those that it added."""


def sorted_callbacks(
    callbacks: Callbacks, client_callbacks: Callbacks
) -> tuple[list[TrainingCallback], list[TrainingCallback]]:
    """Check the callbacks, and return those for the workers and those for the client."""
    given, on_client = list(callbacks or ()), list(client_callbacks or ())
    for callback in [*given, *on_client]:
        if not isinstance(callback, TrainingCallback):
            raise TypeError(f"{callback!r} is not an xgboost.callback.TrainingCallback.")
    # On a worker, Optuna's would report to a copy of the study.
    on_workers = [callback for callback in given if not _is_from_optuna(callback)]
    for callback in on_workers:
        if any(map(_is_from_optuna, vars(callback).values())):
            warn(
                f"{type(callback).__name__} is in callbacks, so each worker has a copy of its "
                "Optuna trial. Give it in client_callbacks."
            )
    return on_workers, [*filter(_is_from_optuna, given), *on_client]


def _is_from_optuna(value: Any) -> bool:
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return not {"optuna", "optuna_integration"}.isdisjoint(packages)


def take_state(
    callbacks: Sequence[TrainingCallback], changes: CallbackChanges, stopped_by: str | None
) -> None:
    """Give the user's callbacks the state that their copies have reached.

    A callback that stops fits would end its next one at once with that state. So the state that it
    had before is put aside, for ``as_first_given``.
    """
    for name, callback in by_name(callbacks).items():
        if (isinstance(callback, EarlyStopping) or name == stopped_by) and changes.get(name):
            if id(callback) not in _first_states:
                _first_states[id(callback)] = {}, set()
                weakref.finalize(callback, _first_states.pop, id(callback))
            first, added = _first_states[id(callback)]
            for key in changes[name].keys() - first.keys() - added:
                if key in vars(callback):
                    first[key] = copy.deepcopy(vars(callback)[key])
                else:
                    added.add(key)
    CallbackState.apply(callbacks, changes)


def as_first_given(callback: TrainingCallback) -> TrainingCallback:
    """Return a callback for a new fit: itself, or a copy without the state that stopped a fit."""
    if id(callback) not in _first_states:
        return callback
    (first, added), fresh = _first_states[id(callback)], copy.copy(callback)
    vars(fresh).update(copy.deepcopy(first))
    for key in added:
        vars(fresh).pop(key, None)
    return fresh
