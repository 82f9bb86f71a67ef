"""The user's callbacks: which of them go to the workers, and the state that comes back.

As with ``xgboost.dask``, one callback can serve many fits, each of which starts from the state that
the user gave it. So a callback that takes on its copy's state keeps a note of what it was before.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Sequence
from typing import Any

from dask.base import tokenize
from xgboost.callback import EarlyStopping, TrainingCallback

from dask_boost._protocol.events import CallbackChanges
from dask_boost._worker.boosting.snapshots import assign, by_name

Callbacks = Sequence[TrainingCallback] | None
_NOTE = "_before_dask_boost"
"""The attribute that holds, for each one that a fit has changed, a token of the new value and a
list with the earlier value, if there was one. Pickles have it, so it is of built-in types."""


def split_callbacks(
    callbacks: Callbacks, client_callbacks: Callbacks
) -> tuple[list[TrainingCallback], list[TrainingCallback]]:
    """Check the callbacks, and return those for the workers and those for the client.

    Optuna's would report to a copy of the study on a worker. XGBoost's ``EarlyStopping`` belongs
    there, where its state is part of every snapshot.
    """
    for_workers, for_client = list(callbacks or ()), list(client_callbacks or ())
    for callback in [*for_workers, *for_client]:
        if not isinstance(callback, TrainingCallback):
            raise TypeError(f"{callback!r} is not an xgboost.callback.TrainingCallback.")
    on_workers = [callback for callback in for_workers if not reports_to_optuna(callback)]
    on_workers += [callback for callback in for_client if type(callback) is EarlyStopping]
    on_client = [callback for callback in for_client if type(callback) is not EarlyStopping]
    return on_workers, [*filter(reports_to_optuna, for_workers), *on_client]


def reports_to_optuna(callback: TrainingCallback) -> bool:
    """Whether a callback is Optuna's, or holds a trial or a study."""
    return any(map(_is_from_optuna, [callback, *vars(callback).values()]))


def _is_from_optuna(value: Any) -> bool:
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return not {"optuna", "optuna_integration"}.isdisjoint(packages)


def as_given(callback: TrainingCallback) -> TrainingCallback:
    """Return a callback as the user has set it up, without what earlier fits have left in it."""
    if _NOTE not in vars(callback):
        return callback
    fresh = copy.copy(callback)
    del vars(fresh)[_NOTE]
    for key, (_, earlier) in _left_by_fits(callback).items():
        if earlier:
            vars(fresh)[key] = copy.deepcopy(earlier[0])
        else:
            del vars(fresh)[key]
    return fresh


def take_state(callbacks: Sequence[TrainingCallback], changes: CallbackChanges) -> None:
    """Give the user's callbacks the state that their copies have reached."""
    for name, callback in by_name(callbacks).items():
        state, note = vars(callback), _left_by_fits(callback)
        for key, saved in changes.get(name, {}).items():
            with contextlib.suppress(Exception):  # Its class may exist only on the workers.
                in_place, value = pickle.loads(saved)
                before = [copy.deepcopy(state[key])] if key in state else []
                earlier = note[key][1] if key in note else before
                if key in note and in_place and isinstance(value, list):
                    value = state[key] + value[len(earlier[0]) :]  # It gathers over all fits.
                assign(callback, key, value, in_place)
                note[key] = tokenize(state[key]), earlier
        if note:
            state[_NOTE] = note


def _left_by_fits(callback: TrainingCallback) -> dict[str, tuple[str, list[Any]]]:
    """Return the entries of a callback's note, except for what the user has since changed."""
    state = vars(callback)
    entries = state.get(_NOTE, {}).items()
    return {
        key: entry for key, entry in entries if key in state and tokenize(state[key]) == entry[0]
    }
