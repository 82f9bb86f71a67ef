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

from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._internals import spillable_bytes
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.memory import MODEL_COPIES
from dask_boost._protocol.events import Round
from dask_boost._worker import process
from dask_boost._worker.boosting.allreduce import greatest, intercept
from dask_boost._worker.boosting.full_width import FullWidthBooster
from dask_boost._worker.boosting.metrics import History, Metrics, record
from dask_boost._worker.boosting.snapshots import Resumption, RoundSeeding, Snapshot, Snapshots
from dask_boost._worker.device import confirm
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import BudgetError


@dataclass(frozen=True)
class BoostSpec:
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
    column_map: ColumnMap
    constraints: dict[str, Any]
    """In the user's columns."""
    xgboost_config: dict[str, Any]
    resumption: Resumption | None
    cached_nodes: int | None
    """The most histograms that are kept, which an earlier attempt may have planned otherwise."""
    takes_snapshots: bool
    snapshots_last_round: bool


@dataclass(frozen=True)
class RankSpec:
    boosting: BoostSpec
    lease: str
    number: int
    nthread: int
    device: str
    memory_ceiling: int
    memory_without_model: int
    """As projected. Whatever the process grows beyond this is taken to be the model."""
    ring: CommunicatorSpec | None
    """None for a lone rank."""


class Loop:
    def __init__(self, agent: BoostWorkerPlugin, rank: RankSpec) -> None:
        self.agent, self.rank, self.job = agent, rank, rank.boosting
        self.history: History = {}

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        rank = self.rank
        with contextlib.ExitStack() as stack:
            stack.enter_context(xgboost.config_context(**self.job.xgboost_config))
            stack.enter_context(process.reusing_buffers())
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
        confirm(booster, self.rank.device, self.agent.title)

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
                f"{format_bytes(process.resident())} after {rounds} rounds, too near its "
                f"limit of {format_bytes(self.agent.resources.memory_limit)} to go on and return "
                "the model. The model, a callback or other work takes more than was planned. "
                "Train fewer or shallower trees, or give the workers more memory."
            )

    def _excess(self) -> int:
        size, rank = process.resident(), self.rank
        if rank.number == 0:
            grown = size - rank.memory_without_model - spillable_bytes(self.agent.worker)
            size += (MODEL_COPIES - 1) * max(0, grown)
        return size - rank.memory_ceiling


def boost(agent: BoostWorkerPlugin, rank: RankSpec) -> tuple[xgboost.Booster, History] | None:
    """Rank 0 returns the model, which all have."""
    loop = _FitLoop(agent, rank)
    with loop.joined():
        booster = loop.run()
        loop.confirm_device(booster)  # A callback may have set another.
    # Opening a model starts CUDA, which the client may lack and should be spared.
    booster.set_param({"device": "cpu"})
    return (booster.reset(), loop.history) if rank.number == 0 else None


def _apply_settings(booster: xgboost.Booster) -> None:
    """XGBoost does this lazily and with all ranks, so it must not fall to one rank's snapshot."""
    booster.num_boosted_rounds()


class _FitLoop(Loop):
    def __init__(self, agent: BoostWorkerPlugin, rank: RankSpec) -> None:
        super().__init__(agent, rank)
        (self._train,) = self.dmatrices(self.job.train)
        self._evals = [(self.dmatrices(matrix)[0], name) for matrix, name in self.job.evals]
        self._shards = [self._train, *(shard for shard, _ in self._evals)]

    def run(self) -> xgboost.Booster:
        job = self.job
        booster = self.booster(self._shards, job.model)
        job.column_map.schema.record_on(booster)
        for callback in job.callbacks:
            booster = self._model_from(callback, "before_training", booster)
        self._boost(booster)
        for callback in job.callbacks:
            booster = self._model_from(callback, "after_training", booster)
        return booster

    def _boost(self, booster: xgboost.Booster) -> None:
        job, rank = self.job, self.rank
        _apply_settings(booster)
        snapshots, first = Snapshots(booster, job.callbacks), 0
        if job.resumption:
            self.history = snapshots.restore(job.resumption, rank.device)
            booster.set_param({"nthread": rank.nthread, "max_cached_hist_node": job.cached_nodes})
            first = job.resumption.state.rounds
        sampling = RoundSeeding(booster) if job.takes_snapshots else None
        for epoch in range(first, job.rounds):
            if self.stops("before_iteration", self._for_callbacks(booster), epoch):
                return
            if sampling and epoch > first:
                sampling.before_round()
            self.update(booster, self._train, epoch)
            self.check_memory(epoch + 1)
            record(self.history, scores := job.metrics.evaluate(booster, self._evals))
            stops = self.stops("after_iteration", self._for_callbacks(booster), epoch)
            _apply_settings(booster)
            if rank.number == 0:
                is_last = job.snapshots_last_round and epoch + 1 == job.rounds
                # A stop is not recorded. Resumed, the callbacks decide on it again.
                if job.takes_snapshots and not stops and (snapshots.is_due or is_last):
                    self.tell(snapshots.take(epoch + 1, self.history))
                self.tell(Round(epoch, scores))
            if stops:
                return

    def _for_callbacks(self, booster: xgboost.Booster) -> xgboost.Booster:
        column_map, constraints = self.job.column_map, self.job.constraints
        if column_map.kept is None:
            return booster
        return FullWidthBooster(booster, lambda narrow: column_map.widen(narrow, constraints))

    def _model_from(
        self, callback: TrainingCallback, hook: str, booster: xgboost.Booster
    ) -> xgboost.Booster:
        model = getattr(callback, hook)(model=self._for_callbacks(booster))
        if not isinstance(model, xgboost.Booster):
            raise TypeError(f"{type(callback).__name__}.{hook} must return the model.")
        if isinstance(model, FullWidthBooster):
            return model.narrow
        column_map = self.job.column_map
        if column_map.kept is None:
            return model
        return self.booster(self._shards, column_map.narrow(model))
