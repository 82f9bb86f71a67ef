"""What a rank is asked to do, and the steps of a round that a fit and its folds share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from dask.utils import format_bytes
from xgboost.callback import TrainingCallback

from dask_boost._internals import spillable_bytes
from dask_boost.cluster import allocators, gpu_use, process_memory
from dask_boost.cluster.agent import Agent
from dask_boost.cluster.ring import Ring
from dask_boost.data.narrowing import Narrowing
from dask_boost.errors import BudgetError
from dask_boost.events import Round
from dask_boost.planning.memory import MODEL_COPIES
from dask_boost.training.across_ranks import greatest
from dask_boost.training.intercept import intercept
from dask_boost.training.metrics import History, Metrics
from dask_boost.training.snapshots import Resumption, Snapshot


@dataclass(frozen=True)
class Boosting:
    """What all ranks are asked to do."""

    params: dict[str, Any]
    """These, like ``model``, are in the narrowing's columns."""
    rounds: int
    train: str
    evals: list[tuple[str, str]]
    """Each eval set's matrix and name."""
    objective: Callable[..., Any] | None
    outputs: int
    metrics: Metrics
    callbacks: list[TrainingCallback]
    model: xgboost.Booster | None
    narrowing: Narrowing
    constraints: dict[str, Any]
    """In the user's columns."""
    xgboost_config: dict[str, Any]
    resumption: Resumption | None
    cached_nodes: int | None
    """The most histograms that are kept, which an earlier attempt may have planned otherwise."""
    takes_snapshots: bool
    snapshots_last_round: bool


@dataclass(frozen=True)
class Rank:
    boosting: Boosting
    lease: str
    number: int
    nthread: int
    device: str
    memory_ceiling: int
    memory_without_model: int
    """As projected. Whatever the process grows beyond this is taken to be the model."""
    ring: Ring | None
    """None for a lone rank."""


class Loop:
    def __init__(self, agent: Agent, rank: Rank) -> None:
        self.agent, self.rank, self.job = agent, rank, rank.boosting
        self.history: History = {}

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        rank = self.rank
        with contextlib.ExitStack() as stack:
            stack.enter_context(xgboost.config_context(**self.job.xgboost_config))
            stack.enter_context(allocators.reusing_buffers())
            if rank.ring:
                stack.enter_context(rank.ring.member(rank.number, self.agent, rank.lease))
            yield

    def dmatrices(self, matrix: str) -> list[xgboost.DMatrix]:
        shard = self.agent.holding(matrix).shard
        assert shard is not None
        return shard.dmatrices

    def booster(
        self, shards: Sequence[xgboost.DMatrix], model: xgboost.Booster | None
    ) -> xgboost.Booster:
        """It is to be trained on the first shard."""
        params = self.job.params | {"nthread": self.rank.nthread, "device": self.rank.device}
        if model is None and self.job.objective is None:
            params |= intercept(params, shards[0])
        booster = xgboost.Booster(params, list(shards), model_file=model)
        self.confirm_device(booster)
        return booster

    def confirm_device(self, booster: xgboost.Booster) -> None:
        gpu_use.confirm(booster, self.rank.device, self.agent.title)

    def update(self, booster: xgboost.Booster, shard: xgboost.DMatrix, epoch: int) -> None:
        """A Python objective never sees an empty shard, as a rank may have in a fold."""
        objective, nothing = self.job.objective, np.empty((0, self.job.outputs), np.float32)
        is_spared = objective and not shard.num_row()
        booster.update(
            shard, epoch, fobj=(lambda *_: (nothing, nothing)) if is_spared else objective
        )

    def stops(self, hook: str, model: Any, epoch: int) -> bool:
        """If a callback stops one rank, say on a timer, it stops them all."""
        self.agent.check_lease(self.rank.lease)
        callbacks, default = self.job.callbacks, getattr(TrainingCallback, hook)
        active = [getattr(c, hook) for c in callbacks if getattr(type(c), hook) is not default]
        stop = any(method(model, epoch, self.history) for method in active)
        # XGBoost may report a failed exchange only at the next one. So one ends each round, and
        # no snapshot holds a tree or a metric that was made from half a sum.
        return bool(greatest(stop)) if active or hook == "after_iteration" else stop

    def tell(self, event: Round | Snapshot) -> None:
        self.agent.check_lease(self.rank.lease).outbox.put(event)

    def check_memory(self, rounds: int) -> None:
        if (excess := self._excess()) <= 0:
            return
        self.agent.run_on_loop(self.agent.spill_dask_data(excess))
        if self._excess() > 0:
            raise BudgetError(
                f"Worker {self.agent.worker.name} has grown to "
                f"{format_bytes(process_memory.resident())} after {rounds} rounds, too near its "
                f"limit of {format_bytes(self.agent.allotment.memory_limit)} to go on and return "
                "the model. The model, a callback or other work takes more than was planned. "
                "Train fewer or shallower trees, or give the workers more memory."
            )

    def _excess(self) -> int:
        size, rank = process_memory.resident(), self.rank
        if rank.number == 0:
            grown = size - rank.memory_without_model - spillable_bytes(self.agent.worker)
            size += (MODEL_COPIES - 1) * max(0, grown)
        return size - rank.memory_ceiling
