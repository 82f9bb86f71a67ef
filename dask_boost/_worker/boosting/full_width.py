"""Shows callbacks a model with all the user's columns, while the one in training has fewer.

A sparse fit trains on only the columns that have values, and a GPU is given bare category codes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import xgboost

from dask_boost._model.column_map import NO_CONSTRAINTS
from dask_boost._worker.boosting.allreduce import outside_communicator

_OWN = {"narrow", "set_param", "_widen", "_wide", "_copy", "_copy_is_of"}
"""The attributes that belong to the wrapper itself."""
_SAME_AT_ANY_WIDTH = {
    "__class__",
    "attr",
    "attributes",
    "best_iteration",
    "best_score",
    "num_boosted_rounds",
    "set_attr",
}
"""The attributes that do not depend on the columns, and so come from the model in training."""
_ABOUT_COLUMNS = {"feature_names", "feature_types", *NO_CONSTRAINTS}
"""The attributes and parameters that a callback may not set, because they refer to columns."""
_WHEN = "in a sparse fit, or with categories on a GPU"
_UNSUPPORTED = {"boost", "load_config", "load_model", "update"}
"""The methods that would change only the copy, and not the model in training."""


class FullWidthBooster(xgboost.Booster):
    """A proxy for the model in training that saves, predicts and dumps with the user's columns.

    ``narrow`` is the model in training, and ``widen`` makes a full-width copy of it, only when one
    is needed. Early stopping and learning-rate schedules need no copy, and what they set reaches
    ``narrow``.
    """

    def __init__(
        self, narrow: xgboost.Booster, widen: Callable[[xgboost.Booster], xgboost.Booster]
    ) -> None:
        self.narrow, self._widen = narrow, widen
        self._copy_is_of: object = None

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        if name in _UNSUPPORTED:
            raise NotImplementedError(
                f"A callback cannot call {name} on the model {_WHEN}. Call it on "
                "model.copy(), or pass a model to start from as xgb_model."
            )
        return getattr(self.narrow if name in _SAME_AT_ANY_WIDTH else self._wide(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            object.__setattr__(self, name, value)
        else:
            _check_settable(name)
            setattr(self.narrow, name, value)

    def set_param(self, params: Any, value: Any = None) -> None:
        """Set parameters on the model in training, refusing any that refer to columns."""
        pairs = [(params, value)] if isinstance(params, str) else params
        pairs = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
        for name, _ in pairs:
            _check_settable(name)
        self.narrow.set_param(pairs)
        self._copy_is_of = None

    def __getitem__(self, rounds: Any) -> FullWidthBooster:
        return FullWidthBooster(self.narrow[rounds], self._widen)

    def __del__(self) -> None:
        """Skip ``Booster.__del__``: the proxy has no handle, and both models free themselves."""

    def _wide(self) -> xgboost.Booster:
        """Return the full-width copy, making it anew if the model has changed."""
        state = self.narrow.num_boosted_rounds(), self.narrow.attributes()
        if state != self._copy_is_of:
            self._copy = outside_communicator(lambda: self._widen(self.narrow))
            self._copy_is_of = state
        return self._copy


def _check_settable(name: str) -> None:
    if name in _ABOUT_COLUMNS:
        raise NotImplementedError(
            f"A callback cannot set {name} {_WHEN}. Give constraints in the parameters, "
            "and names and types to the matrix."
        )
