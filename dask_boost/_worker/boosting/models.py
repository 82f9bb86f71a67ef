"""One rank's part in a cross-validation. The folds grow in step, so that they can stop together."""

from __future__ import annotations

from typing import Any

import numpy as np
import xgboost

from dask_boost._protocol.events import Round, Scores
from dask_boost._worker.boosting.loop import Loop, RankSpec
from dask_boost._worker.boosting.metrics import merged, record
from dask_boost._worker.plugin import BoostWorkerPlugin

SETS = ("train", "test")
Table = dict[str, list[float]]


class FoldModels:
    """What a callback is given as the model, as in ``xgboost.cv``. It sets all the folds' alike."""

    def __init__(self, boosters: list[xgboost.Booster]) -> None:
        self._boosters = boosters

    def set_attr(self, **attributes: Any) -> None:
        for booster in self._boosters:
            booster.set_attr(**attributes)

    def set_param(self, params: Any, value: Any = None) -> None:
        for booster in self._boosters:
            booster.set_param(params, value)

    def attr(self, key: str) -> str | None:
        return self._boosters[0].attr(key)

    def num_boosted_rounds(self) -> int:
        return self._boosters[0].num_boosted_rounds()

    @property
    def best_iteration(self) -> int:
        return self._boosters[0].best_iteration

    @property
    def best_score(self) -> float:
        return self._boosters[0].best_score


def cross_validate(agent: BoostWorkerPlugin, rank: RankSpec) -> Table:
    """If it stops early, the table ends at the best round."""
    loop, job, kept = Loop(agent, rank), rank.boosting, None
    parts: tuple[Scores, ...] = ()
    shards = loop.dmatrices(job.train)
    pairs = list(zip(shards[::2], shards[1::2], strict=True))
    with loop.joined():
        boosters = [loop.booster(pair, None) for pair in pairs]
        models: Any = FoldModels(boosters)
        for callback in job.callbacks:
            callback.before_training(models)
        for epoch in range(job.rounds):
            if loop.stops("before_iteration", models, epoch):
                break
            by_fold = []
            for booster, pair in zip(boosters, pairs, strict=True):
                loop.update(booster, pair[0], epoch)
                parts = job.metrics.built_in_and_custom(booster, list(zip(pair, SETS, strict=True)))
                by_fold.append(merged(*parts))
            loop.check_memory(epoch + 1)
            record(loop.history, scores := _spread(by_fold))
            stops = loop.stops("after_iteration", models, epoch)
            if rank.number == 0:
                loop.tell(Round(epoch, scores))
            if stops:
                kept = models.best_iteration + 1 if models.attr("best_iteration") else None
                break
        for callback in job.callbacks:
            callback.after_training(models)
    return {
        f"{name}-{metric}-{statistic}": [pair[i] for pair in loop.history[name][metric][:kept]]
        for part in parts
        for name, metrics in part.items()
        for metric in metrics
        for i, statistic in enumerate(("mean", "std"))
    }


def _spread(by_fold: list[Scores]) -> Scores:
    def of(name: str, metric: str) -> tuple[float, float]:
        values = [scores[name][metric] for scores in by_fold]
        return float(np.mean(values)), float(np.std(values))

    return {name: {metric: of(name, metric) for metric in by_fold[0][name]} for name in SETS}
