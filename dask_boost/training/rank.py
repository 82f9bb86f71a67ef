"""One rank's part in a fit."""

from __future__ import annotations

import xgboost
from xgboost.callback import TrainingCallback

from dask_boost.cluster.agent import Agent
from dask_boost.events import Round
from dask_boost.training.loop import Loop, Rank
from dask_boost.training.metrics import History, record
from dask_boost.training.sampling import Sampling
from dask_boost.training.snapshots import Snapshots
from dask_boost.training.wide_view import WideView


def boost(agent: Agent, rank: Rank) -> tuple[xgboost.Booster, History] | None:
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
    def __init__(self, agent: Agent, rank: Rank) -> None:
        super().__init__(agent, rank)
        (self._train,) = self.dmatrices(self.job.train)
        self._evals = [(self.dmatrices(matrix)[0], name) for matrix, name in self.job.evals]
        self._shards = [self._train, *(shard for shard, _ in self._evals)]

    def run(self) -> xgboost.Booster:
        job = self.job
        booster = self.booster(self._shards, job.model)
        job.narrowing.schema.record_on(booster)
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
        sampling = Sampling(booster) if job.takes_snapshots else None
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
        narrowing, constraints = self.job.narrowing, self.job.constraints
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
        narrowing = self.job.narrowing
        if narrowing.kept is None:
            return model
        return self.booster(self._shards, narrowing.narrow(model))
