"""What the client asks of the ranks, and what they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.rounds import GrowingModel
from dask_boost._protocol.events import CallbackChanges, History, Snapshot
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost._worker.store import ShardKey
from dask_boost._worker.working_set.spec import WorkingSetSpec


@dataclass(frozen=True)
class BoostSpec:
    """What all ranks are asked to do."""

    params: dict[str, Any]
    """XGBoost's parameters. These and ``model`` number the columns as XGBoost sees them."""
    rounds: int
    evals: list[str]
    """The name of each eval set."""
    has_folds: bool
    objective: Callable[..., Any] | None
    outputs: int
    metrics: Metrics
    callbacks: list[TrainingCallback]
    model: xgboost.Booster | None
    """The model to continue."""
    only_adds_trees: bool
    """Whether a round adds trees and leaves the earlier ones as they are."""
    column_map: ColumnMap
    constraints: dict[str, Any]
    """The parameters that name columns, as the user gave them."""
    collective_config: Config
    snapshots: dict[int, Snapshot | None]
    """The number of each model to train, and the snapshot that it goes on from."""
    cached_nodes: int | None
    """``max_cached_hist_node``, which the attempt that took the snapshot may have set otherwise."""
    takes_snapshots: bool
    snapshots_last_round: bool
    """Whether the last round gets a snapshot even if none is due, for more rounds to follow."""

    def rounds_done(self, model: int) -> int:
        """Return the round from which a model goes on."""
        snapshot = self.snapshots[model]
        return snapshot.rounds if snapshot else 0

    @property
    def first_round(self) -> int:
        """The round from which the attempt goes on, which is that of the model furthest behind."""
        return min(map(self.rounds_done, self.snapshots))


@dataclass(frozen=True)
class RankSpec:
    """What one rank is asked to do."""

    boost: BoostSpec
    number: int
    shards: dict[int, list[ShardKey]]
    """For each model, the shard that it trains on and then that of each eval set."""
    projected_without_model: int
    """The memory that the plan projects for this worker while boosting, apart from the model."""
    communicator: CommunicatorSpec | None
    """None for a lone rank."""
    working_set: WorkingSetSpec | None


@dataclass(frozen=True)
class ModelResult:
    """A model as the ranks have it, and its scores."""

    grown: GrowingModel
    """It is joined on the client, as that takes memory which a rank may not have."""
    history: History
    rounds: int
    """How many rounds this fit has given it."""


@dataclass(frozen=True)
class BoostResult:
    """What rank 0 returns. Other ranks return an empty one."""

    models: dict[int, ModelResult] = field(default_factory=dict)
    stopped_early: bool = False
    """Whether a callback has stopped the rounds on seeing their scores."""
    is_unfinished: bool = False
    """Whether the ranks were asked to stop, for another attempt to go on from the snapshots."""
    callbacks: CallbackChanges = field(default_factory=dict)
    """What the callbacks have changed in themselves."""
