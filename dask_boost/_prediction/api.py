"""The public ``predict`` and ``inplace_predict``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import xgboost
from distributed import Client, Future

from dask_boost._client.connection import driver
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._input.source import Collection
from dask_boost._positional import also_by_position
from dask_boost._prediction.request import Prediction

Trained = Mapping[str, Any] | xgboost.Booster | Future


@also_by_position
@driver
def predict(
    client: Client,
    model: Trained,
    data: DaskDMatrix | da.Array | dd.DataFrame,
    *,
    output_margin: bool = False,
    missing: float = np.nan,
    pred_leaf: bool = False,
    pred_contribs: bool = False,
    approx_contribs: bool = False,
    pred_interactions: bool = False,
    validate_features: bool = True,
    iteration_range: tuple[int, int] = (0, 0),
    strict_shape: bool = False,
    device: str | None = None,
) -> Collection:
    """Predict lazily, keeping the order of the rows.

    A frame gives a Series or DataFrame with its index. An array or a matrix gives an array, and
    so does any result of more than two dimensions. ``device`` need not be the one that trained.
    """
    options = {
        "output_margin": output_margin,
        "pred_leaf": pred_leaf,
        "pred_contribs": pred_contribs,
        "approx_contribs": approx_contribs,
        "pred_interactions": pred_interactions,
        "iteration_range": iteration_range,
        "strict_shape": strict_shape,
    }
    return Prediction(_booster(model), options, missing, validate_features, device).lazily(
        client, data, None
    )


@also_by_position
@driver
def inplace_predict(
    client: Client,
    model: Trained,
    data: da.Array | dd.DataFrame,
    *,
    iteration_range: tuple[int, int] = (0, 0),
    predict_type: str = "value",
    missing: float = np.nan,
    validate_features: bool = True,
    base_margin: Collection | None = None,
    strict_shape: bool = False,
    device: str | None = None,
) -> Collection:
    """As ``predict``, for values or margins, and with an optional ``base_margin``."""
    if predict_type not in ("value", "margin"):
        raise ValueError(f"predict_type is {predict_type!r}. Choose 'value' or 'margin'.")
    options = {
        "output_margin": predict_type == "margin",
        "iteration_range": iteration_range,
        "strict_shape": strict_shape,
    }
    prediction = Prediction(_booster(model), options, missing, validate_features, device)
    return prediction.lazily(client, data, base_margin)


def _booster(model: Trained) -> xgboost.Booster:
    found = model.result() if isinstance(model, Future) else model
    found = found.get("booster") if isinstance(found, Mapping) else found
    if not isinstance(found, xgboost.Booster):
        raise TypeError(
            f"model must be a Booster, the result of train, or a future of one, not "
            f"{type(model).__name__}."
        )
    return found
