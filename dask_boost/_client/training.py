"""The public ``train`` and ``plan``. Each checks its arguments and starts a ``Fit``."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._client.connection import for_any_client
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.fit import Fit, TrainResult
from dask_boost._client.given_model import Model
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._client.params import Parameters
from dask_boost._client.request import DEFAULT_RESTARTS, Evals, Request
from dask_boost._planning.plan import Plan
from dask_boost._planning.working_set import WorkingSet, checked_working_set
from dask_boost._positional import also_by_position


@also_by_position
@for_any_client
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
    working_set: WorkingSet = None,
    client_callbacks: Sequence[TrainingCallback] | None = None,
) -> TrainResult:
    """Train a model across the cluster, as ``xgboost.dask.train`` does.

    Returns a dict of the ``booster``, the ``history`` of its scores, and a ``report``. Raises
    ``BudgetError`` if the job does not fit on the workers, and ``DataError`` if the data cannot be
    used.

    If a worker is lost, the fit restarts from its last snapshot. It gives up after ``max_restarts``
    restarts in a row that add no round. ``checkpoint`` is a directory or fsspec URL in which the
    client saves the fit's progress. The same call then resumes from there.

    With ``working_set``, the rounds use a sample that is drawn anew every few rounds and favours
    the rows with large gradients. Give a share of the rows, a number of rows, or ``"auto"`` for as
    many as train in RAM. Scores are still computed on all rows of the eval sets.

    ``callbacks`` run on every worker, and get their state back at the end. ``client_callbacks`` run
    in this thread, once for each round and in order, which suits tools such as Optuna and MLflow.
    """
    if early_stopping_rounds and not evals:
        raise ValueError("early_stopping_rounds needs data to evaluate on. Pass evals.")
    request = replace(
        Request.from_arguments(client, params, dtrain, num_boost_round, evals, obj, xgb_model),
        custom_metric=custom_metric,
        collective_config=coll_cfg,
        checkpoint=checkpoint,
        max_restarts=max_restarts,
        working_set=checked_working_set(working_set),
    ).with_callbacks(callbacks, client_callbacks, early_stopping_rounds)
    return Fit(request, RoundPrinter(verbose_eval)).train()


@for_any_client
def plan(
    client: Client,
    params: Parameters,
    dtrain: DaskDMatrix,
    num_boost_round: int = 10,
    *,
    evals: Evals | None = None,
    obj: Callable[..., Any] | None = None,
    xgb_model: Model | None = None,
    working_set: WorkingSet = None,
) -> Plan:
    """Return the ``Plan`` that ``train`` would follow, or one that says why the job does not fit.

    It reads the data, unless the shape alone rules the job out. ``train`` does not read it again.
    """
    request = Request.from_arguments(client, params, dtrain, num_boost_round, evals, obj, xgb_model)
    request = replace(request, working_set=checked_working_set(working_set))
    return Fit(request, RoundPrinter(False), "plan").plan()
