"""The public ``train`` and ``plan``."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._positional import also_by_position
from dask_boost.cluster.calling import driver
from dask_boost.diagnostics.printing import RoundPrinter
from dask_boost.matrix.api import DaskDMatrix
from dask_boost.planning.plan import Plan
from dask_boost.training.fit import Fit, TrainResult
from dask_boost.training.params import Parameters
from dask_boost.training.request import DEFAULT_RESTARTS, Evals, Model, Request, with_early_stopping


@also_by_position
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
    if early_stopping_rounds and not evals:
        raise ValueError("early_stopping_rounds needs something to watch. Pass evals.")
    request = replace(
        Request.of(client, params, dtrain, num_boost_round, evals, obj, xgb_model),
        custom_metric=custom_metric,
        callbacks=with_early_stopping(callbacks, early_stopping_rounds),
        collective_config=coll_cfg,
        checkpoint=checkpoint,
        max_restarts=max_restarts,
    )
    return Fit(request, RoundPrinter(verbose_eval)).run()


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
    request = Request.of(client, params, dtrain, num_boost_round, evals, obj, xgb_model)
    return Fit(request, RoundPrinter(False)).plan()
