"""What the client asks of the ranks, and what they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._config import Limits
from dask_boost._model.column_map import ColumnMap
from dask_boost._worker.boosting.metrics import History, Metrics
from dask_boost._worker.boosting.snapshots import Resumption

Table = dict[str, list[float]]
"""The columns of the table that ``cv`` returns, such as ``test-rmse-mean``."""


@dataclass(frozen=True)
class BoostSpec:
    """What all ranks are asked to do."""

    params: dict[str, Any]
    """XGBoost's parameters. These and ``model`` number the columns as XGBoost sees them."""
    rounds: int
    train: str
    """The id of the training matrix."""
    evals: list[tuple[str, str]]
    """The id and the name of each eval set."""
    has_folds: bool
    """Whether the training shard is split into folds, each of which gets a model."""
    objective: Callable[..., Any] | None
    outputs: int
    metrics: Metrics
    callbacks: list[TrainingCallback]
    model: xgboost.Booster | None
    """The model to continue."""
    column_map: ColumnMap
    constraints: dict[str, Any]
    """The parameters that name columns, as the user gave them."""
    xgboost_config: dict[str, Any]
    collective_config: Config
    limits: Limits
    resumption: Resumption | None
    """The snapshot to go on from."""
    cached_nodes: int | None
    """``max_cached_hist_node``, which the attempt that took the snapshot may have set otherwise."""
    takes_snapshots: bool
    snapshots_last_round: bool
    """Whether the last round gets a snapshot even if none is due, for a checkpoint to be whole."""


@dataclass(frozen=True)
class RankSpec:
    """What one rank is asked to do."""

    boost: BoostSpec
    attempt_id: str
    number: int
    nthread: int
    device: str
    projected_without_model: int
    """The memory that the plan projects for this worker while boosting, apart from the model."""
    communicator: CommunicatorSpec | None
    """None for a lone rank."""


@dataclass(frozen=True)
class BoostResult:
    """What rank 0 returns: a model and its history, or for ``cv`` a table. Others return none."""

    booster: xgboost.Booster | None = None
    history: History = field(default_factory=dict)
    table: Table = field(default_factory=dict)
