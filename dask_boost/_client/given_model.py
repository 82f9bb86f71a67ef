"""Turns a model, in any form that the user may give it in, into a ``Booster``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import xgboost
from distributed import Future
from xgboost.core import XGBoostError

from dask_boost._files import Location, is_url
from dask_boost._internals.xgboost_native import cause_in

Model = (
    Mapping[str, Any]
    | xgboost.Booster
    | xgboost.XGBModel
    | Future
    | str
    | os.PathLike[str]
    | bytearray
)
"""The result of ``train``, a booster, a future of either, an estimator, or a saved model."""


def load_booster(model: Model, argument: str) -> xgboost.Booster:
    """Return the booster of a model in any form. ``argument`` names it in errors."""
    if isinstance(model, str | os.PathLike | bytearray):
        return _saved_booster(model, argument)
    if isinstance(model, xgboost.XGBModel):
        return model.get_booster()
    found = model.result() if isinstance(model, Future) else model
    found = found.get("booster") if isinstance(found, Mapping) else found
    if not isinstance(found, xgboost.Booster):
        raise TypeError(
            f"{argument} must be a Booster, the result of train, a future of either, a fitted "
            f"estimator or a path, not {type(model).__name__}."
        )
    return found


def _saved_booster(model: str | os.PathLike[str] | bytearray, argument: str) -> xgboost.Booster:
    try:
        return xgboost.Booster(model_file=loadable(model))
    except XGBoostError as error:
        raise XGBoostError(
            f"XGBoost {xgboost.__version__} cannot load {argument}: {cause_in(error)} Give a "
            "Booster, or a file that save_model has written."
        ) from None


def loadable(model: Model) -> str | os.PathLike[str] | bytearray:
    """Return a model as XGBoost's ``load_model`` takes it, which knows no URLs."""
    if isinstance(model, str | os.PathLike | bytearray):
        return bytearray(Location.of(str(model)).read()) if is_url(model) else model
    return load_booster(model, "The model").save_raw()
