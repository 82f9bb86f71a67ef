"""Shows callbacks the model that the user will get, while the one in training is only part of it.

It may have fewer columns: a sparse fit trains on only those that have values, and a GPU is given
bare category codes. It may have fewer rounds: see ``margins``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import xgboost

from dask_boost._model.column_map import NO_CONSTRAINTS
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.boosting.earlier import EarlierRounds

Widen = Callable[[xgboost.Booster], xgboost.Booster]
_OWN = {
    *("growing", "num_boosted_rounds", "set_param"),
    *("_earlier", "_widen", "_whole", "_check_settable", "_copy", "_copy_is_of"),
}
"""The attributes that belong to the view itself."""
_SAME_IN_A_PART = {"__class__", "attr", "attributes", "best_iteration", "best_score", "set_attr"}
"""The attributes that come from the model in training."""
_ABOUT_COLUMNS = {"feature_names", "feature_types", *NO_CONSTRAINTS}
"""The attributes and parameters that refer to columns."""
_WHEN_NARROW = "in a sparse fit, or with categories on a GPU"
_UNSUPPORTED = {"boost", "load_config", "load_model", "update"}
"""The methods that would change only the copy, and not the model in training."""


class BoosterView(xgboost.Booster):
    """A proxy for the model in training that saves, predicts and dumps as the whole model.

    ``growing`` is the model in training, ``earlier`` has any rounds before its own, and
    ``widen`` adds the columns that it lacks, if any. A whole copy is made only when one is needed.
    Early stopping and learning-rate schedules need none, and what they set reaches ``growing``.
    """

    def __init__(
        self,
        growing: xgboost.Booster,
        earlier: EarlierRounds,
        widen: Widen | None,
    ) -> None:
        self.growing, self._earlier, self._widen = growing, earlier, widen
        self._copy_is_of: object = None

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        if name in _UNSUPPORTED:
            raise NotImplementedError(
                f"A callback cannot call {name} on the model {_WHEN_NARROW}, with a working set, "
                "or in a fit that goes on from a model's margins. Call it on model.copy(), or "
                "pass a model to start from as xgb_model."
            )
        return getattr(self.growing if name in _SAME_IN_A_PART else self._whole(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            object.__setattr__(self, name, value)
        else:
            self._check_settable(name)
            setattr(self.growing, name, value)

    def num_boosted_rounds(self) -> int:
        return self._earlier.rounds + self.growing.num_boosted_rounds()

    def set_param(self, params: Any, value: Any = None) -> None:
        """Set parameters on the model in training."""
        pairs = [(params, value)] if isinstance(params, str) else params
        pairs = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
        for name, _ in pairs:
            self._check_settable(name)
        self.growing.set_param(pairs)
        self._copy_is_of = None

    def __getitem__(self, rounds: Any) -> BoosterView:
        self.num_boosted_rounds()  # XGBoost applies new settings with all ranks.
        part = outside_communicator(lambda: self._earlier.joined(self.growing)[rounds])
        return BoosterView(part, EarlierRounds(), self._widen)

    def __del__(self) -> None:
        """Skip ``Booster.__del__``: the proxy has no handle, and the models free themselves."""

    def _whole(self) -> xgboost.Booster:
        """Return the whole model, making the copy anew if the one in training has changed."""
        state = self.num_boosted_rounds(), self.growing.attributes()
        if state != self._copy_is_of:
            widen = self._widen or (lambda booster: booster)
            self._copy = outside_communicator(lambda: widen(self._earlier.joined(self.growing)))
            self._copy_is_of = state
        return self._copy

    def _check_settable(self, name: str) -> None:
        if self._widen and name in _ABOUT_COLUMNS:
            raise NotImplementedError(
                f"A callback cannot set {name} {_WHEN_NARROW}. Give constraints in the parameters, "
                "and names and types to the matrix."
            )
