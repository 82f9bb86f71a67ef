"""The fit of ``cv``, which trains the folds side by side or, if they do not fit so, in turn."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import xgboost
from xgboost.callback import EarlyStopping, TrainingCallback

from dask_boost._client.callback_copies import as_given
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.fit import Fit
from dask_boost._client.report import Report
from dask_boost._client.request import Request
from dask_boost._model.model_json import is_linear
from dask_boost._protocol.events import Event, Notice, Round
from dask_boost._steps.context import FitContext, Fold
from dask_boost._steps.plan import may_fit
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.fold_scores import Table
from dask_boost._worker.boosting.metrics import History
from dask_boost._worker.boosting.snapshots import CallbackState
from dask_boost._worker.boosting.spec import ModelResult

_FIRST_STRETCH = 32
"""With early stopping, folds in turn first get this many rounds, and then twice as many each time.

Each turn bins a fold anew, so this keeps the turns few, at the cost of rounds past the best.
"""


@dataclass(frozen=True)
class Validated:
    """What cross-validation has found."""

    table: Table
    folds: list[Fold]
    models: list[ModelResult]
    rounds: int
    """The rounds that count, which the models may have more than."""
    report: Report


class CrossValidation(Fit):
    """One call of ``cv``. Each turn is an attempt of its own, so any of them can be restarted."""

    def __init__(self, request: Request, printer: RoundPrinter) -> None:
        super().__init__(request, printer, "cv")
        self._folds: list[Fold] = []
        self._is_in_turn = False

    def run(self) -> Validated:
        """Train a model on each of the request's folds."""
        self._run(self._train_folds)
        self._callbacks.after_training(self._callbacks.model)
        models = [self._result.models[number] for number in range(len(self._folds))]
        histories = [model.history for model in models]
        rounds = min(map(fold_scores.rounds_in, histories))
        stopped_early = self._result.stopped_early or self._callbacks.stop_at is not None
        if stopped_early and (best := models[0].growing.attr("best_iteration")):
            rounds = min(rounds, int(best) + 1)
        table = fold_scores.table(histories, rounds)
        return Validated(table, self._folds, models, rounds, self._report(_means(table)))

    def boosters(self, found: Validated) -> list[xgboost.Booster]:
        """Return each fold's model with the rounds of the table, as the user is to have it."""
        boosters = []
        for model in found.models:
            booster = model.booster()
            if 0 < found.rounds < booster.num_boosted_rounds() and not is_linear(booster):
                attributes, booster = booster.attributes(), booster[: found.rounds]
                booster.set_attr(**attributes)
            boosters.append(self._for_user(booster))
        return boosters

    def _train_folds(self) -> None:
        if not (self._is_in_turn or self._runner.attempt(self._new_context, self._side_by_side)):
            self._runner.emit(Notice("The folds do not fit side by side, so they run in turn."))
            self._is_in_turn = True
        if self._is_in_turn:
            self._in_turn()

    def _side_by_side(self, context: FitContext) -> bool:
        """Train all folds at once, or return False if they do not fit."""
        context.folds = self._folds = self._prepare(context)
        if len(self._folds) > 1 and not may_fit(context):
            return False
        self._boost(context, range(len(self._folds)))
        return True

    def _in_turn(self) -> None:
        """Bring one fold after another to some round, and then all to a later one if need be."""
        request, announced = self._request, 0
        # Early stopping watches the mean of all folds, which only the client has.
        callbacks = list(map(as_given, request.callbacks))
        stoppers = [own for own in callbacks if isinstance(own, EarlyStopping)]
        others = [own for own in callbacks if not isinstance(own, EarlyStopping)]
        stretch, models = request.rounds, {}
        if (stoppers or self._callbacks) and not request.params.obstacle_to_snapshots:
            stretch = min(request.rounds, _FIRST_STRETCH)
        while True:
            stretch = max(stretch, self._snapshots.most_rounds)
            for number in range(len(self._folds)):
                turn = functools.partial(self._one_fold, number, stretch, others)
                self._runner.attempt(self._new_context, turn)
                models[number] = self._result.models[number]
            histories = [model.history for model in models.values()]
            attributes, state = _Attributes(), CallbackState(copies := copy.deepcopy(stoppers))
            replayed = fold_scores.replay(copies, histories, attributes)
            rounds = fold_scores.rounds_in(replayed.history)
            for epoch in range(announced, rounds):
                event = Round(epoch, fold_scores.over_folds(histories, epoch))
                for shown in super()._on_event(event):
                    self._runner.listeners.emit(shown)
            self._callbacks.catch_up()
            is_stopped = replayed.stopped or self._callbacks.stop_at is not None
            if is_stopped or rounds < stretch or rounds >= request.rounds:
                break
            announced, stretch = rounds, min(request.rounds, 2 * stretch)
        for model in models.values():
            model.growing.set_attr(**attributes)
        self._result = replace(
            self._result,
            models={number: replace(model, rounds=rounds) for number, model in models.items()},
            stopped_early=replayed.stopped,
            callbacks=self._result.callbacks | state.changes(),
        )

    def _one_fold(
        self, number: int, rounds: int, callbacks: list[TrainingCallback], context: FitContext
    ) -> None:
        context.folds = [self._prepare(context)[number]]
        self._boost(
            context, [number], rounds=rounds, callbacks=callbacks, snapshots_last_round=True
        )

    def _on_event(self, event: Event) -> Sequence[Event]:
        """In turn, withhold one fold's scores. ``_in_turn`` announces the means of all."""
        if self._is_in_turn and isinstance(event, Round):
            self._save_if_due()
            return [Round(event.number, {})]
        return super()._on_event(event)

    def _scores_before(self, rounds: int) -> History:
        histories = [self._snapshots.by_model[n].history() for n in range(len(self._folds))]
        return fold_scores.history(histories, rounds)

    def _history(self) -> History:
        models = self._result.models.values()
        return fold_scores.history([m.history for m in models], min(m.rounds for m in models))


class _Attributes(dict[str, str]):
    """Stands in for the model in ``EarlyStopping.after_iteration``, which only sets attributes."""

    set_attr = dict.update


def _means(table: Table) -> dict[str, dict[str, list[float]]]:
    """Return the means of a table as a history, for the report."""
    history: dict[str, dict[str, list[float]]] = {}
    for column, values in table.items():
        name, _, metric = column.removesuffix("-mean").partition("-")
        if column.endswith("-mean"):
            history.setdefault(name, {})[metric] = values
    return history
