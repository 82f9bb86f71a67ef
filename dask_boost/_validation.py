"""The public ``cv``, which builds on both training and prediction."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict, cast

import pandas as pd
import xgboost
from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.fit import Fit
from dask_boost._client.folds_apart import may_run_apart, train_folds
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._client.params import Parameters, as_dict
from dask_boost._client.report import Report
from dask_boost._client.request import Request
from dask_boost._client.runner import DEFAULT_RESTARTS
from dask_boost._input.row_order import unplaceable_predictions
from dask_boost._input.source import Collection
from dask_boost._model.model_json import first_rounds
from dask_boost._prediction.from_blocks import PREDICTED, can_be_placed, predict_blocks
from dask_boost._prediction.request import Prediction
from dask_boost._protocol.events import History
from dask_boost._session.connection import for_any_client
from dask_boost._steps.folds import Folds
from dask_boost._table.lazy import LazyRows
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.fold_scores import ScoreTable


class Details(TypedDict):
    """What ``cv`` returns with ``return_details``."""

    table: pd.DataFrame | ScoreTable
    boosters: list[xgboost.Booster]
    histories: list[History]
    predictions: Collection
    report: Report


class _Details(dict[str, Any]):
    """``Details`` that say why they have no predictions, if they are asked for them."""

    def __missing__(self, key: str) -> Any:
        raise unplaceable_predictions() if key == "predictions" else KeyError(key)


@for_any_client
def cv(
    client: Client,
    params: Parameters,
    dtrain: DaskDMatrix,
    num_boost_round: int = 10,
    *,
    nfold: int = 3,
    stratified: bool = False,
    groups: Any = None,
    folds: Any = None,
    metrics: str | Sequence[str] = (),
    obj: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    as_pandas: bool = True,
    verbose_eval: int | bool | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[TrainingCallback] | None = None,
    shuffle: bool = True,
    custom_metric: Callable[..., Any] | None = None,
    coll_cfg: Config | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_restarts: int = DEFAULT_RESTARTS,
    return_details: bool = False,
    client_callbacks: Sequence[TrainingCallback] | None = None,
    workers: int | None = None,
) -> pd.DataFrame | ScoreTable | Details:
    """Cross-validate across the cluster, with the arguments and the table of ``xgboost.cv``.

    By default a row's fold follows from its number and the seed. If the matrix has ``qid``, each
    query goes to one fold.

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
    nfold : int
        The number of folds.
    stratified : bool
        Whether each fold gets an equal share of each class.
    groups : Series or array, optional
        Each row's group, such as its customer. No group is on both sides of a fold.
    folds : Series, array, list or splitter, optional
        Each row's fold (-1 for never tested), a list of ``(train, test)`` pairs of boolean masks or
        of row numbers, or a scikit-learn splitter.
    metrics : str or list of str
        XGBoost's metrics, in place of ``eval_metric``.
    maximize : bool, optional
        Whether early stopping takes a higher score to be better.
    early_stopping_rounds : int, optional
        Stop once the mean of the last test metric has not improved for so many rounds.
    as_pandas : bool
        Whether the table is a DataFrame, or a dict of lists.
    verbose_eval, show_stdv : bool or int, optional
        Whether and how often to print the scores, and whether with their deviations.
    seed, shuffle : int, bool
        The seed for dividing the rows, and whether they are divided at random or in order.
    return_details : bool
        Whether to return more than the table.
    workers : int, optional
        How many workers to train all folds on. By default each fold may get workers of its own.
    obj, callbacks, custom_metric, coll_cfg, checkpoint, max_restarts, client_callbacks : optional
        As in ``train``.

    Returns
    -------
    DataFrame or dict
        The mean and deviation of each score after each round. With ``return_details``, a dict of
        that ``table``, each fold's model and scores as ``boosters`` and ``histories``, the lazy
        out-of-fold ``predictions`` in row order, and a ``report``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> list(dask_boost.cv(client, {}, dtrain, 5, nfold=2).columns)
    ['train-rmse-mean', 'train-rmse-std', 'test-rmse-mean', 'test-rmse-std']
    """
    values = as_dict(params) | ({"eval_metric": metrics} if len(metrics) else {})
    request = Request.from_arguments(client, values, dtrain, num_boost_round, None, obj, None)
    request = replace(
        request,
        custom_metric=custom_metric,
        collective_config=coll_cfg,
        checkpoint=checkpoint,
        max_restarts=max_restarts,
        workers=workers,
        folds=Folds.from_arguments(request.train, nfold, stratified, shuffle, seed, groups, folds),
    ).with_callbacks(callbacks, client_callbacks, early_stopping_rounds, maximize)
    printer = RoundPrinter(verbose_eval, show_stdv)
    if may_run_apart(request):
        trained, report = train_folds(request, printer)
    else:
        fit = Fit(request, printer)
        trained, report = fit.run()
        fit.client_callbacks.after_training(fit.client_callbacks.model)
    models = [trained.result.models[number] for number in range(len(trained.folds))]
    histories = [model.history for model in models]
    rounds = min(map(fold_scores.rounds_in, histories))
    best = models[0].grown.booster.attr("best_iteration")
    if best and trained.result.stopped_early:  # As in XGBoost, the table then ends at the best.
        rounds = min(rounds, int(best) + 1)
    columns = fold_scores.table(histories, rounds)
    table = pd.DataFrame(columns) if as_pandas else columns
    if not return_details:
        return table
    boosters = [
        trained.translation.for_user(first_rounds(model.grown.joined(), rounds)) for model in models
    ]
    as_frame = request.train.table.features.is_frame or request.train.table.keep is not None
    options = {"output_margin": False, "iteration_range": (0, 0), "strict_shape": False}
    parts = [
        Prediction(booster, options, None, True, request.params.device).part(
            client, fold.test, as_frame=as_frame
        )
        for booster, fold in zip(boosters, trained.folds, strict=True)
    ]
    details = _Details(
        table=table,
        boosters=boosters,
        histories=[fold_scores.of_one_fold(history, rounds) for history in histories],
        report=replace(report, history=_means(columns)),
    )
    if can_be_placed(request.train, as_frame):
        details["predictions"] = predict_blocks(LazyRows(client, request.train, PREDICTED), parts)
    return cast(Details, details)


def _means(table: ScoreTable) -> History:
    """Return the means of a table as a history, for the report."""
    history: History = {}
    for column, values in table.items():
        name, _, metric = column.removesuffix("-mean").partition("-")
        if column.endswith("-mean"):
            history.setdefault(name, {})[metric] = values
    return history
