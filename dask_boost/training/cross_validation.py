"""The public ``cv``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost.cluster.calling import driver
from dask_boost.data.folds import MOST_FOLDS, Folds
from dask_boost.data.queries import QID
from dask_boost.diagnostics.printing import RoundPrinter
from dask_boost.errors import DataError, check_at_least
from dask_boost.matrix.api import DaskDMatrix
from dask_boost.matrix.dataset import Dataset
from dask_boost.training.fit import Fit
from dask_boost.training.params import Parameters, as_dict
from dask_boost.training.request import DEFAULT_RESTARTS, Request, with_early_stopping


@driver
def cv(
    client: Client,
    params: Parameters,
    dtrain: DaskDMatrix,
    num_boost_round: int = 10,
    *,
    nfold: int = 3,
    stratified: bool = False,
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
    max_restarts: int = DEFAULT_RESTARTS,
) -> pd.DataFrame | dict[str, list[float]]:
    """Cross-validate across the cluster, with the arguments and the table of ``xgboost.cv``.

    A row's fold follows from its number, the seed and, if ``stratified``, the labels. If the
    matrix has ``qid``, whole queries are dealt out. A lost worker costs a restart from round 0.
    """
    check_at_least("nfold", nfold, 2)
    check_at_least("seed", seed, 0)
    if nfold > MOST_FOLDS:
        raise ValueError(f"nfold is {nfold:,}, and each holds all rows. Use at most {MOST_FOLDS}.")
    values = as_dict(params) | ({"eval_metric": metrics} if len(metrics) else {})
    request = replace(
        Request.of(client, values, dtrain, num_boost_round, None, obj, None),
        custom_metric=custom_metric,
        callbacks=with_early_stopping(callbacks, early_stopping_rounds, maximize),
        collective_config=coll_cfg,
        max_restarts=max_restarts,
        folds=Folds(int(nfold), int(seed), bool(shuffle), bool(stratified)),
    )
    if stratified:
        _check_has_strata(request.train)
    table, _ = Fit(request, RoundPrinter(verbose_eval, show_stdv)).cross_validate()
    return pd.DataFrame(table) if as_pandas else table


def _check_has_strata(train: Dataset) -> None:
    if QID in train.fields:
        raise DataError("dtrain has qid, so its folds are whole queries. Leave stratified unset.")
    if train.side_widths.get("label") != 1:
        raise DataError("Stratified folds need one column of labels. Leave stratified unset.")
