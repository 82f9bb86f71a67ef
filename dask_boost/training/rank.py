"""One rank's boosting loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from dask.utils import format_bytes
from xgboost import collective
from xgboost.callback import TrainingCallback

from dask_boost._internals import spillable_bytes
from dask_boost.cluster import process_memory
from dask_boost.cluster.agent import Agent
from dask_boost.cluster.ring import Ring
from dask_boost.data.narrowing import Narrowing
from dask_boost.errors import BudgetError
from dask_boost.planning.memory import MODEL_COPIES
from dask_boost.training.metrics import History, Scores, evaluate
from dask_boost.training.sampling import Sampling
from dask_boost.training.snapshots import Resumption, Snapshot, Snapshots
from dask_boost.training.wide_view import WideView


@dataclass(frozen=True)
class Round:
    """What rank 0 tells the client after each."""

    number: int
    scores: Scores
    snapshot: Snapshot | None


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
    custom_metric: Callable[..., Any] | None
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
    memory_ceiling: int
    memory_without_model: int
    """As projected. Whatever the process grows beyond this is taken to be the model."""
    ring: Ring | None
    """None for a lone rank."""


def boost(agent: Agent, rank: Rank) -> tuple[xgboost.Booster, History] | None:
    """Rank 0 returns the model, which all have."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(xgboost.config_context(**rank.boosting.xgboost_config))
        if rank.ring:
            stack.enter_context(rank.ring.member(rank.number, agent, rank.lease))
        booster, history = _Loop(agent, rank).run()
    return (booster.reset(), history) if rank.number == 0 else None


def _apply_settings(booster: xgboost.Booster) -> None:
    """XGBoost does this lazily and with all ranks, so it must not fall to one rank's snapshot."""
    booster.num_boosted_rounds()


class _Loop:
    def __init__(self, agent: Agent, rank: Rank) -> None:
        self._agent, self._rank, self._job = agent, rank, rank.boosting
        self._train = self._shard(self._job.train)
        self._evals = [(self._shard(matrix), name) for matrix, name in self._job.evals]
        self._history: History = {}

    def run(self) -> tuple[xgboost.Booster, History]:
        job = self._job
        booster = self._booster_from(job.model)
        job.narrowing.schema.record_on(booster)
        for callback in job.callbacks:
            booster = self._model_from(callback, "before_training", booster)
        self._boost(booster)
        for callback in job.callbacks:
            booster = self._model_from(callback, "after_training", booster)
        return booster, self._history

    def _boost(self, booster: xgboost.Booster) -> None:
        job, rank = self._job, self._rank
        _apply_settings(booster)
        snapshots, first = Snapshots(booster, job.callbacks), 0
        if job.resumption:
            self._history = snapshots.restore(job.resumption)
            booster.set_param({"nthread": rank.nthread, "max_cached_hist_node": job.cached_nodes})
            first = job.resumption.state.rounds
        sampling = Sampling(booster) if job.takes_snapshots else None
        for epoch in range(first, job.rounds):
            outbox = self._agent.check_lease(rank.lease).outbox
            if self._stops("before_iteration", booster, epoch):
                return
            if sampling and epoch > first:
                sampling.before_round()
            booster.update(self._train, epoch, fobj=job.objective)
            self._check_memory(epoch + 1)
            scores = self._evaluate(booster)
            stops = self._stops("after_iteration", booster, epoch)
            _apply_settings(booster)
            if rank.number == 0:
                is_last = job.snapshots_last_round and epoch + 1 == job.rounds
                # A stop is not recorded. Resumed, the callbacks decide on it again.
                wanted = job.takes_snapshots and not stops and (snapshots.is_due or is_last)
                snapshot = snapshots.take(epoch + 1, self._history) if wanted else None
                outbox.put(Round(epoch, scores, snapshot))
            if stops:
                return

    def _booster_from(self, model: xgboost.Booster | None) -> xgboost.Booster:
        return xgboost.Booster(
            self._job.params | {"nthread": self._rank.nthread},
            [self._train, *(shard for shard, _ in self._evals)],
            model_file=model,
        )

    def _for_callbacks(self, booster: xgboost.Booster) -> xgboost.Booster:
        narrowing, constraints = self._job.narrowing, self._job.constraints
        if narrowing.kept is None:
            return booster
        return WideView(booster, lambda narrow: narrowing.widen(narrow, constraints))

    def _model_from(
        self, callback: TrainingCallback, hook: str, booster: xgboost.Booster
    ) -> xgboost.Booster:
        model = getattr(callback, hook)(model=self._for_callbacks(booster))
        if not isinstance(model, xgboost.Booster):
            raise TypeError(f"{type(callback).__name__}.{hook} must return the model.")
        if isinstance(model, WideView):
            return model.narrow
        narrowing = self._job.narrowing
        return model if narrowing.kept is None else self._booster_from(narrowing.narrow(model))

    def _shard(self, matrix: str) -> xgboost.DMatrix:
        shard = self._agent.holding(matrix).shard
        assert shard is not None
        return shard.dmatrix

    def _evaluate(self, booster: xgboost.Booster) -> Scores:
        job = self._job
        scores = evaluate(booster, self._evals, job.custom_metric, job.objective is not None)
        for name, metrics in scores.items():
            for metric, value in metrics.items():
                self._history.setdefault(name, {}).setdefault(metric, []).append(value)
        return scores

    def _stops(self, hook: str, booster: xgboost.Booster, epoch: int) -> bool:
        """If a callback stops one rank, say on a timer, it stops them all."""
        callbacks = self._job.callbacks
        default = getattr(TrainingCallback, hook)
        active = [getattr(c, hook) for c in callbacks if getattr(type(c), hook) is not default]
        model = self._for_callbacks(booster)
        stop = any(method(model, epoch, self._history) for method in active)
        # XGBoost may report a failed exchange only at the next one. So one ends each round, and
        # no snapshot holds a tree or a metric that was made from half a sum.
        if (active or hook == "after_iteration") and collective.is_distributed():
            return bool(collective.allreduce(np.array([stop], np.int32), collective.Op.MAX)[0])
        return stop

    def _check_memory(self, rounds: int) -> None:
        if self._excess() > 0:
            self._agent.run_on_loop(self._agent.spill_dask_data(self._excess()))
        if self._excess() > 0:
            raise BudgetError(
                f"Worker {self._agent.worker.name} has grown to "
                f"{format_bytes(process_memory.resident())} after {rounds} rounds, too near its "
                f"limit of {format_bytes(self._agent.allotment.memory_limit)} to go on and return "
                "the model. The model, a callback or other work takes more than was planned. "
                "Train fewer or shallower trees, or give the workers more memory."
            )

    def _excess(self) -> int:
        size, rank = process_memory.resident(), self._rank
        if rank.number == 0:
            grown = size - rank.memory_without_model - spillable_bytes(self._agent.worker)
            size += (MODEL_COPIES - 1) * max(0, grown)
        return size - rank.memory_ceiling
