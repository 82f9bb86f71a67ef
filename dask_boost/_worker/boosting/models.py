"""What the boosting loop trains, as callbacks see it: one model, or the folds of ``cv`` in step."""

from __future__ import annotations

import abc
import functools
from typing import Any

import xgboost
from xgboost.callback import EarlyStopping, TrainingCallback

from dask_boost._protocol.events import Scores
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.metrics import History, merged, record
from dask_boost._worker.boosting.model import Model
from dask_boost._worker.boosting.spec import RankSpec
from dask_boost._worker.boosting.view import BoosterView
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.working_set.model import SampledModel


class Models(abc.ABC):
    """The models that one rank trains in step."""

    def __init__(self, plugin: BoostWorkerPlugin, rank: RankSpec) -> None:
        self._spec = rank.boost
        self.each: dict[int, Model] = (
            {0: SampledModel(plugin, rank, rank.working_set)}
            if rank.working_set
            else {number: Model(plugin, rank, number) for number in rank.shards}
        )
        self.history: History = {}
        """The scores that callbacks are given."""

    @abc.abstractmethod
    def before_training(self) -> int:
        """Call that hook of the callbacks, restore any snapshots, and return the next round."""

    @abc.abstractmethod
    def for_callbacks(self) -> Any:
        """Return what a callback is given as the model."""

    @abc.abstractmethod
    def evaluate(self, epoch: int) -> Scores:
        """Add a round's scores to ``history`` and return them. They are the same on every rank."""

    @abc.abstractmethod
    def after_training(self) -> None:
        """Call that hook of the callbacks."""


class SingleModel(Models):
    """The model of ``train``."""

    def __init__(self, plugin: BoostWorkerPlugin, rank: RankSpec) -> None:
        super().__init__(plugin, rank)
        (self._model,) = self.each.values()

    def before_training(self) -> int:
        for callback in self._spec.callbacks:
            self._call_hook(callback, "before_training")
        self._model.start(self._spec.callbacks, restores_callbacks=True)
        self.history = self._model.history
        return self._model.rounds

    def for_callbacks(self) -> xgboost.Booster:
        model, column_map = self._model, self._spec.column_map
        if column_map.kept is None and not model.may_be_split:
            return model.booster
        widen = functools.partial(column_map.widen, constraints=self._spec.constraints)
        return BoosterView(model.booster, model.earlier, None if column_map.kept is None else widen)

    def evaluate(self, epoch: int) -> Scores:
        record(self.history, scores := merged(*self._model.evaluate()))
        return scores

    def after_training(self) -> None:
        for callback in self._spec.callbacks:
            self._call_hook(callback, "after_training")

    def _call_hook(self, callback: TrainingCallback, hook: str) -> None:
        """Call a hook that returns the model, and go on with whichever model it returns."""
        booster, column_map = (
            getattr(callback, hook)(model=self.for_callbacks()),
            self._spec.column_map,
        )
        if not isinstance(booster, xgboost.Booster):
            raise TypeError(f"{type(callback).__name__}.{hook} must return the model.")
        if isinstance(booster, BoosterView):
            booster = booster.growing
        elif column_map.kept is not None:
            booster = self._model.new_booster(column_map.narrow(booster))
        self._model.replace(booster)


class FoldModels(Models):
    """Some or all of the models of ``cv``. One whose snapshot is ahead waits for the others."""

    def before_training(self) -> int:
        callbacks, models = self._spec.callbacks, self.each.values()
        for callback in callbacks:
            callback.before_training(self.for_callbacks())
        # Early stopping is told the scores again, as folds that ran in turn have no state for it.
        stoppers = [own for own in callbacks if isinstance(own, EarlyStopping)]
        others = [own for own in callbacks if not isinstance(own, EarlyStopping)]
        done = {n: own.state.rounds if own else 0 for n, own in self._spec.resumptions.items()}
        for number, model in self.each.items():
            model.start(others, restores_callbacks=done[number] == min(done.values()))
        histories = [model.history for model in models]
        self.history = fold_scores.replay(stoppers, histories, self.for_callbacks()).history
        return min(done.values())

    def for_callbacks(self) -> Any:
        return PackedBoosters(list(self.each.values()))

    def evaluate(self, epoch: int) -> Scores:
        for model in self.each.values():
            if fold_scores.rounds_in(model.history) == epoch:
                fold_scores.record_fold(model.history, *model.evaluate())
        scores = fold_scores.over_folds([model.history for model in self.each.values()], epoch)
        record(self.history, scores)
        return scores

    def after_training(self) -> None:
        for callback in self._spec.callbacks:
            callback.after_training(self.for_callbacks())


class PackedBoosters:
    """What a callback of ``cv`` is given as the model, as in ``xgboost.cv``.

    It sets attributes and parameters on every fold's booster, and reads them from the first.
    """

    def __init__(self, models: list[Model]) -> None:
        self._models, self._first = models, models[0].booster

    def set_attr(self, **attributes: Any) -> None:
        for model in self._models:
            model.booster.set_attr(**attributes)

    def set_param(self, params: Any, value: Any = None) -> None:
        for model in self._models:
            model.booster.set_param(params, value)

    def attr(self, key: str) -> str | None:
        return self._first.attr(key)

    def num_boosted_rounds(self) -> int:
        return min(model.rounds for model in self._models)

    @property
    def best_iteration(self) -> int:
        return self._first.best_iteration

    @property
    def best_score(self) -> float:
        return self._first.best_score
