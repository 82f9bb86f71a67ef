"""The public ``train`` and ``plan``."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import xgboost
from distributed import Client
from pandas.api.types import is_integer
from xgboost.callback import EarlyStopping, TrainingCallback
from xgboost.collective import Config

from dask_boost.cluster.calling import driver
from dask_boost.errors import DataError
from dask_boost.matrix.api import DaskDMatrix, dataset_of
from dask_boost.matrix.dataset import Dataset
from dask_boost.planning.plan import Plan
from dask_boost.training.fit import Fit, TrainResult
from dask_boost.training.params import Parameters, Params
from dask_boost.training.request import DEFAULT_RESTARTS, Request

Evals = Sequence[tuple[DaskDMatrix, str]]
Model = xgboost.Booster | str | os.PathLike[str] | bytearray


@driver
def train(
    client: Client,
    params: Parameters,
    dtrain: DaskDMatrix,
    num_boost_round: int = 10,
    *,
    evals: Evals | None = None,
    obj: Callable[..., Any] | None = None,
    early_stopping_rounds: int | None = None,
    xgb_model: Model | None = None,
    verbose_eval: int | bool = True,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: Callable[..., Any] | None = None,
    coll_cfg: Config | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_restarts: int = DEFAULT_RESTARTS,
) -> TrainResult:
    """Train a model across the cluster, as ``xgboost.dask.train`` does.

    Returns ``{"booster": ..., "history": ..., "report": ...}``. Raises ``BudgetError`` if the
    job does not fit on the workers, and ``DataError`` if the data cannot be used.

    A lost worker costs a restart from the last snapshot, of which there may be ``max_restarts``.
    ``checkpoint`` is a directory or fsspec URL where the client keeps the fit's progress, and
    from which the same call resumes.
    """
    if isinstance(max_restarts, bool) or not is_integer(max_restarts) or max_restarts < 0:
        raise ValueError(f"max_restarts is {max_restarts!r}. Give an integer of at least 0.")
    if not isinstance(coll_cfg, Config | None):
        raise TypeError(f"coll_cfg is {coll_cfg!r}. Give an xgboost.collective.Config.")
    callbacks = list(callbacks or ())
    for callback in callbacks:
        if not isinstance(callback, TrainingCallback):
            raise TypeError(f"{callback!r} is not an xgboost.callback.TrainingCallback.")
    if early_stopping_rounds:
        if not evals:
            raise ValueError("early_stopping_rounds needs something to watch. Pass evals.")
        callbacks.append(EarlyStopping(rounds=early_stopping_rounds))
    request = replace(
        _request(client, params, dtrain, num_boost_round, evals, obj, xgb_model),
        custom_metric=custom_metric,
        callbacks=callbacks,
        print_period=int(verbose_eval or 0),
        collective_config=coll_cfg or Config(),
        checkpoint=checkpoint,
        max_restarts=max_restarts,
    )
    if checkpoint is not None and request.params.updates_trees:
        raise ValueError(
            "XGBoost cannot save a model half way through process_type='update'. Leave checkpoint "
            "unset."
        )
    return Fit(request).run()


@driver
def plan(
    client: Client,
    params: Parameters,
    dtrain: DaskDMatrix,
    num_boost_round: int = 10,
    *,
    evals: Evals | None = None,
    obj: Callable[..., Any] | None = None,
    xgb_model: Model | None = None,
) -> Plan:
    """What ``train`` would decide for these arguments, whether or not the job fits.

    It reads the data, unless the shape alone rules the job out. ``train`` does not read it again.
    """
    return Fit(_request(client, params, dtrain, num_boost_round, evals, obj, xgb_model)).plan()


def _request(
    client: Client,
    params: Parameters,
    dtrain: DaskDMatrix,
    rounds: int,
    evals: Evals | None,
    objective: Callable[..., Any] | None,
    model: Model | None,
) -> Request:
    dataset = dataset_of(dtrain, "dtrain")
    if objective is None and not dataset.fields.keys() & {"label", "label_lower_bound"}:
        raise DataError("dtrain has no label. Pass one to the matrix.")
    if model is not None and not isinstance(model, xgboost.Booster):
        model = xgboost.Booster(model_file=model)
    checked = _evals(evals or (), dataset)
    return Request(client, Params.of(params, dataset), dataset, checked, rounds, objective, model)


def _evals(evals: Evals, train: Dataset) -> list[tuple[Dataset, str]]:
    checked: dict[str, Dataset] = {}
    for matrix, name in evals:
        if name in checked:
            raise ValueError(f"Two eval sets are named {name!r}. Give each its own name.")
        dataset = checked[name] = dataset_of(matrix, f"The eval set {name!r}")
        ours, theirs = (
            d.fields["label"].width if "label" in d.fields else 0 for d in (train, dataset)
        )
        if ours and theirs != ours:
            raise DataError(
                f"The eval set {name!r} has {theirs} label columns and dtrain has {ours}. "
                "Give both the same labels."
            )
    return [(dataset, name) for name, dataset in checked.items()]
