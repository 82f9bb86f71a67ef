"""What callbacks are given as the model, where no single ``Booster`` has all of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import xgboost

CHANGING_METHODS = {"boost", "load_config", "load_model", "update"}
"""The methods that would change only a copy, and not the model in training."""
_OF_THE_VIEW = {"viewed", "num_boosted_rounds", "set_param", "_whole", "_copy", "_copy_is_of"}
_OF_THE_BOOSTER = {"__class__", "attr", "attributes", "best_iteration", "best_score", "set_attr"}


class Viewed(Protocol):
    """The model behind a ``BoosterView``."""

    @property
    def booster(self) -> xgboost.Booster:
        """What keeps the attributes and parameters that callbacks set."""

    def count_rounds(self) -> int: ...

    def whole(self) -> xgboost.Booster:
        """Return the model as the user would get it now."""

    def part(self, rounds: Any) -> xgboost.Booster:
        """Return a slice of the model."""

    def check_change(self, name: str) -> None:
        """Raise if a callback may not call this method, or set this attribute or parameter."""


class BoosterView(xgboost.Booster):
    """A proxy that saves, predicts and dumps as the whole model, and passes on what is set on it.

    The whole model is put together only when it is needed, which it is not for early stopping or a
    schedule of learning rates.
    """

    def __init__(self, viewed: Viewed) -> None:
        self.viewed = viewed
        self._copy_is_of: object = None

    def __getattribute__(self, name: str) -> Any:
        if name in _OF_THE_VIEW:
            return object.__getattribute__(self, name)
        if name in CHANGING_METHODS:
            self.viewed.check_change(name)
        return getattr(self.viewed.booster if name in _OF_THE_BOOSTER else self._whole(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_THE_VIEW:
            object.__setattr__(self, name, value)
        else:
            self.viewed.check_change(name)
            setattr(self.viewed.booster, name, value)

    def __getitem__(self, rounds: Any) -> xgboost.Booster:
        return self.viewed.part(rounds)

    def __del__(self) -> None:
        """Skip ``Booster.__del__``, as a proxy has no handle to free."""

    def num_boosted_rounds(self) -> int:
        return self.viewed.count_rounds()

    def set_param(self, params: Any, value: Any = None) -> None:
        self.viewed.check_change("set_param")
        if isinstance(params, str):
            params = {params: value}
        pairs = list(params.items() if isinstance(params, Mapping) else params)
        for name, _ in pairs:
            self.viewed.check_change(name)
        self.viewed.booster.set_param(pairs)
        self._copy_is_of = None

    def _whole(self) -> xgboost.Booster:
        state = self.num_boosted_rounds(), self.viewed.booster.attributes()
        if state != self._copy_is_of:
            self._copy = self.viewed.whole()
            self._copy_is_of = state
        return self._copy


class FoldsView:
    """The models of ``cv``, as ``xgboost.cv`` gives them to a callback.

    It sets attributes and parameters on every fold's model, and reads them from the first.
    """

    def __init__(self, models: Sequence[xgboost.Booster], count_rounds: Callable[[], int]) -> None:
        self._models = models
        self.num_boosted_rounds = count_rounds

    def set_attr(self, **attributes: Any) -> None:
        for model in self._models:
            model.set_attr(**attributes)

    def set_param(self, params: Any, value: Any = None) -> None:
        for model in self._models:
            model.set_param(params, value)

    def attr(self, key: str) -> str | None:
        return self._models[0].attr(key)

    def attributes(self) -> dict[str, str | None]:
        return self._models[0].attributes()

    @property
    def best_iteration(self) -> int:
        return self._models[0].best_iteration

    @best_iteration.setter
    def best_iteration(self, iteration: int) -> None:
        self.set_attr(best_iteration=iteration)

    @property
    def best_score(self) -> float:
        return self._models[0].best_score

    @best_score.setter
    def best_score(self, score: float) -> None:
        self.set_attr(best_score=score)
