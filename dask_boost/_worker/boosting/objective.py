"""Lets an object of XGBoost's ``Objective`` classes serve wherever a function does.

XGBoost 3.2 to 3.4 have these. They are also given the round's number, and a ``TreeObjective`` may
have other gradients for finding splits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def _xgboost_bases(objective: Function | None) -> dict[str, type]:
    kinds = type(objective).__mro__
    return {kind.__name__: kind for kind in kinds if kind.__module__ == "xgboost.objective"}


def takes_round(objective: Function | None) -> bool:
    """Return whether an objective is called with the round's number first."""
    return bool(_xgboost_bases(objective))


def for_round(objective: Function | None, epoch: int) -> Function | None:
    """Return an objective as a ``function(margins, dmatrix)``."""
    return (
        functools.partial(objective, epoch) if objective and takes_round(objective) else objective
    )


def has_split_gradients(objective: Any) -> bool:
    """Return whether an objective is a ``TreeObjective`` with a ``split_grad`` of its own."""
    base: Any = _xgboost_bases(objective).get("TreeObjective")
    return base is not None and type(objective).split_grad is not base.split_grad


def with_split_gradients(function: Function, objective: Any) -> Function:
    """Return such a function for ``Booster.update``, with any ``split_grad`` of the objective."""
    if not has_split_gradients(objective):
        return function
    base = _xgboost_bases(objective)["TreeObjective"]
    methods = {
        "__call__": lambda self, epoch, margins, dmatrix: function(margins, dmatrix),
        "split_grad": lambda self, *arguments: objective.split_grad(*arguments),
    }
    return type(base.__name__, (base,), methods)()
