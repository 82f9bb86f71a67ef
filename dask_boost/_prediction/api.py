"""The public ``predict`` and ``inplace_predict``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import xgboost
from distributed import Client

from dask_boost._client.given_model import Model, load_booster
from dask_boost._client.matrix import DaskDMatrix, view_of
from dask_boost._input.source import Collection
from dask_boost._positional import also_by_position
from dask_boost._prediction.request import Prediction, check_same_missing, rounds_of
from dask_boost._session.connection import for_any_client


@also_by_position
@for_any_client
def predict(
    client: Client,
    model: Model,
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
    as_frame: bool = False,
) -> Collection:
    """Return a model's predictions as a lazy Dask collection, in the order of the rows.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    model : Booster, dict, estimator, str or path
        A model, the dict that ``train`` returns, a future of either, a fitted estimator, or the
        path or URL of a saved model. An estimator gives what its booster does, such as
        probabilities, with its own ``missing`` and by default its rounds up to ``best_iteration``.
    data : DaskDMatrix, Dask array or Dask DataFrame
        The rows. A frame's columns are matched to the model's by name, and any others are not read.
    missing : float
        The value that marks a missing entry, if not the one that the model remembers. A matrix uses
        its own, and its own ``base_margin``.
    device : str, optional
        Where to predict, which need not be where the model was trained. By default it is a GPU if
        all workers are dask-cuda's or the data is on a GPU, and otherwise the CPU.
    as_frame : bool
        Whether a frame, or a matrix of one, always gives a Series or a frame, whose columns are
        named for the classes, outputs or features.
    output_margin, pred_leaf, pred_contribs, approx_contribs, pred_interactions : bool
        As in ``xgboost.Booster.predict``.
    validate_features, iteration_range, strict_shape : optional
        As in ``xgboost.Booster.predict``.

    Returns
    -------
    Dask array, Series or DataFrame
        A frame gives a Series or a frame with the same index. An array or a matrix gives an array,
        and so does any result of more than two dimensions.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> out = dask_boost.train(client, {}, dtrain, 10)
    >>> dask_boost.predict(client, out, X).compute().shape
    (1000,)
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
    prediction = _prediction(model, data, options, missing, validate_features, device)
    return replace(prediction, as_frame=as_frame).lazily(client, data, None)


@also_by_position
@for_any_client
def inplace_predict(
    client: Client,
    model: Model,
    data: da.Array | dd.DataFrame,
    *,
    iteration_range: tuple[int, int] = (0, 0),
    predict_type: str = "value",
    missing: float = np.nan,
    validate_features: bool = True,
    base_margin: Collection | None = None,
    strict_shape: bool = False,
    device: str | None = None,
    as_frame: bool = False,
) -> Collection:
    """Return a model's values or margins as a lazy Dask collection.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    model : Booster, dict, estimator, str or path
        As in ``predict``.
    data : Dask array or DataFrame
        The rows.
    predict_type : {"value", "margin"}
        Whether to transform the scores, say to probabilities, or to leave them as margins.
    base_margin : Dask array, Series or DataFrame, optional
        Initial margins, which are paired with ``data`` by row number.
    iteration_range, missing, validate_features, strict_shape, device, as_frame : optional
        As in ``predict``.

    Returns
    -------
    Dask array, Series or DataFrame
        As in ``predict``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> out = dask_boost.train(client, {}, dtrain, 10)
    >>> dask_boost.inplace_predict(client, out, X, predict_type="margin").compute().shape
    (1000,)
    """
    if predict_type not in ("value", "margin"):
        raise ValueError(f"predict_type is {predict_type!r}. Choose 'value' or 'margin'.")
    options = {
        "output_margin": predict_type == "margin",
        "iteration_range": iteration_range,
        "strict_shape": strict_shape,
    }
    prediction = _prediction(model, data, options, missing, validate_features, device)
    return replace(prediction, as_frame=as_frame).lazily(client, data, base_margin)


def _prediction(
    model: Model,
    data: Any,
    options: dict[str, Any],
    missing: float | None,
    validate_features: bool,
    device: str | None,
) -> Prediction:
    """Describe a prediction. An estimator gives its own rounds and ``missing``, if none are."""
    booster, (start, stop) = load_booster(model, "model"), options["iteration_range"]
    options = options | {"iteration_range": (start, stop or rounds_of(model)[1])}
    if isinstance(data, DaskDMatrix):
        check_same_missing(model, view_of(data, "data"))
    if isinstance(model, xgboost.XGBModel) and (missing is None or np.isnan(missing)):
        missing = model.missing
    return Prediction(booster, options, missing, validate_features, device)
