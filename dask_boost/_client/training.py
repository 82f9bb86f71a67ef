"""The public ``train`` and ``plan``."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import xgboost
from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._client.checks import check_devices, matched_with_data, warn_of_workers
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.endings import Ending, Reason
from dask_boost._client.fit import Fit
from dask_boost._client.given_model import Model
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._client.params import Parameters
from dask_boost._client.report import Report
from dask_boost._client.request import Evals, Request
from dask_boost._client.runner import DEFAULT_RESTARTS
from dask_boost._planning.plan import Plan
from dask_boost._planning.working_set import WorkingSet, checked_working_set
from dask_boost._positional import also_by_position
from dask_boost._protocol.events import History, Planned, Refused
from dask_boost._session.attempt import FitAttempt
from dask_boost._session.connection import for_any_client
from dask_boost._steps.choose import choose_workers
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.plan import final_plan
from dask_boost._steps.read import read_to_train
from dask_boost.errors import BudgetError


class TrainResult(TypedDict):
    """What ``train`` returns."""

    booster: xgboost.Booster
    history: History
    report: Report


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
    workers: int | None = None,
) -> TrainResult:
    """Train a model across the cluster, as ``xgboost.dask.train`` does.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    params : dict
        XGBoost's parameters.
    dtrain : DaskDMatrix
        The rows to train on.
    num_boost_round : int
        The most rounds to train.
    evals : list of (DaskDMatrix, str), optional
        The matrices to score after each round, with their names.
    obj : callable, optional
        A custom objective, which is given one worker's rows at a time.
    early_stopping_rounds : int, optional
        Stop once the last metric of the last eval set has not improved for so many rounds.
    xgb_model : Booster, dict, estimator, str or path, optional
        A model to add rounds to.
    verbose_eval : bool or int
        Whether to print the scores, or after how many rounds each time.
    callbacks : list of TrainingCallback, optional
        Callbacks that run on every worker, and get their state back at the end.
    custom_metric : callable, optional
        A metric, which is given all rows of an eval set at once.
    coll_cfg : xgboost.collective.Config, optional
        The port, timeout and retries for the connections between workers.
    checkpoint : str or path, optional
        A directory or fsspec URL in which to save progress. The same call then resumes from there.
    max_restarts : int
        How many restarts in a row may add no round, before the fit gives up.
    working_set : float, int or "auto", optional
        Boost on a sample that is drawn anew every few rounds, and favours large gradients. Give a
        share of the rows, a number of rows, or ``"auto"`` for as many as train in RAM.
    client_callbacks : list of TrainingCallback, optional
        Callbacks that run in this thread, once for each round and in order, as Optuna's need to.
    workers : int, optional
        How many workers to train on, whichever are free. By default it is as many as make the fit
        quicker, or as its memory needs.

    Returns
    -------
    dict
        The ``booster``, the ``history`` of its scores, and a ``Report`` as ``report``.

    Raises
    ------
    BudgetError
        If the job does not fit on the workers.
    DataError
        If the data cannot be used.
    TrainingError
        If the cluster fails, and the fit cannot recover.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> out = dask_boost.train(client, {}, dtrain, 10)
    >>> out["booster"].num_boosted_rounds()
    10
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
        workers=workers,
    ).with_callbacks(callbacks, client_callbacks, early_stopping_rounds)
    return train_model(request, verbose_eval)


def train_model(request: Request, verbose_eval: int | bool | None) -> TrainResult:
    """Do as ``train``, with arguments that have been checked."""
    fit = Fit(request, RoundPrinter(verbose_eval))
    trained, report = fit.run()
    model = trained.result.models[0]
    booster = fit.client_callbacks.after_training(
        trained.translation.for_user(model.grown.joined())
    )
    return {"booster": booster, "history": model.history, "report": report}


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
    workers: int | None = None,
) -> Plan:
    """Return the plan that ``train`` would follow, without training.

    It reads the data, unless the shape alone rules the job out. ``train`` does not read it again.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    params : dict
        XGBoost's parameters.
    dtrain : DaskDMatrix
        The rows to train on.
    num_boost_round : int
        The most rounds to train.
    evals, obj, xgb_model, working_set, workers : optional
        As in ``train``.

    Returns
    -------
    Plan
        Each worker's rows and memory. If the job does not fit, its ``refusal`` says what would.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> dask_boost.plan(client, {"max_depth": 8}, dtrain, 100).fits
    True
    """
    request = Request.from_arguments(client, params, dtrain, num_boost_round, evals, obj, xgb_model)
    request = replace(request, working_set=checked_working_set(working_set), workers=workers)
    request.check_early()

    def steps(attempt: FitAttempt) -> Plan | Reason:
        context = request.context(attempt)
        if attempt is runner.attempts[0]:
            warn_of_workers(request, attempt)
        check_devices(request, attempt)
        read_to_train(context)
        context = replace(context, model_spec=matched_with_data(request, context).model_spec)
        find_cuts(context)
        if not attempt.adopt(choose_workers(context, attempt.possible_ranks)):
            return Reason.OTHER_WORKERS_CHOSEN
        chosen = final_plan(context)
        attempt.emit(Planned(chosen))
        return chosen

    def with_refusal_as_result(ending: Ending[Plan]) -> Ending[Plan]:
        error = ending.error
        if not (isinstance(error, BudgetError) and error._plan) or ending.had_too_few_workers:
            return ending
        ending.attempt.emit(Refused(str(error), error._plan))
        return Ending(ending.attempt, Reason.FINISHED, error._plan)

    runner = request.runner("plan")
    return runner.run(steps, with_refusal_as_result)
