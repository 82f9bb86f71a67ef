"""What the boosting loop trains, as callbacks see it: one model, or the folds of ``cv`` in step."""

from __future__ import annotations

import abc
import functools
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback

from dask_boost._model.views import BoosterView, FoldsView
from dask_boost._protocol.events import History, Scores
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.boosting.metrics import record
from dask_boost._worker.boosting.model import Model
from dask_boost._worker.boosting.spec import RankSpec
from dask_boost._worker.boosting.view import ModelOnRank
from dask_boost._worker.working_set.model import SampledModel


class Models(abc.ABC):
    """The models that one rank trains in step."""

    def __init__(self, attempt: WorkerAttempt, rank: RankSpec) -> None:
        self._spec = rank.boost
        self.each: dict[int, Model] = (
            {0: SampledModel(attempt, rank, rank.working_set)}
            if rank.working_set
            else {number: Model(attempt, rank, number) for number in rank.shards}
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

    def __init__(self, attempt: WorkerAttempt, rank: RankSpec) -> None:
        super().__init__(attempt, rank)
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
        return BoosterView(ModelOnRank(model.grown, None if column_map.kept is None else widen))

    def evaluate(self, epoch: int) -> Scores:
        scores = {name: named | custom for name, (named, custom) in self._model.evaluate().items()}
        record(self.history, scores)
        return scores

    def after_training(self) -> None:
        for callback in self._spec.callbacks:
            self._call_hook(callback, "after_training")

    def _call_hook(self, callback: TrainingCallback, hook: str) -> None:
        """Call a hook that returns the model, and go on with whichever model it returns."""
        column_map = self._spec.column_map
        booster = getattr(callback, hook)(model=self.for_callbacks())
        if not isinstance(booster, xgboost.Booster):
            raise TypeError(f"{type(callback).__name__}.{hook} must return the model.")
        if isinstance(booster, BoosterView):
            booster = booster.viewed.booster
        elif column_map.kept is not None:
            narrow = outside_communicator(lambda: column_map.for_shards(column_map.narrow(booster)))
            booster = self._model.new_booster(narrow)
        self._model.replace(booster)


class FoldModels(Models):
    """Some or all of the models of ``cv``. One whose snapshot is ahead waits for the others."""

    def before_training(self) -> int:
        callbacks, models = self._spec.callbacks, self.each.values()
        for callback in callbacks:
            callback.before_training(self.for_callbacks())
        # Early stopping is told the scores again, as folds that ran in turn have no state for it.
        stoppers, others = fold_scores.split_stoppers(callbacks)
        first_round = self._spec.first_round
        for number, model in self.each.items():
            model.start(others, restores_callbacks=self._spec.rounds_done(number) == first_round)
        histories = [model.history for model in models]
        self.history = fold_scores.replay(stoppers, histories, self.for_callbacks()).history
        return first_round

    def for_callbacks(self) -> Any:
        models = self.each.values()
        boosters = [model.booster for model in models]
        return FoldsView(boosters, lambda: min(model.rounds for model in models))

    def evaluate(self, epoch: int) -> Scores:
        for model in self.each.values():
            if fold_scores.rounds_in(model.history) == epoch:
                fold_scores.record_fold(model.history, model.evaluate())
        scores = fold_scores.over_folds([model.history for model in self.each.values()], epoch)
        record(self.history, scores)
        return scores

    def after_training(self) -> None:
        for callback in self._spec.callbacks:
            callback.after_training(self.for_callbacks())
