"""The fit of ``cv``, which trains the folds side by side or, if they do not fit so, in turn."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import xgboost
from xgboost.callback import EarlyStopping

from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.fit import Fit
from dask_boost._client.report import Report
from dask_boost._client.request import Request
from dask_boost._model.model_json import is_linear
from dask_boost._protocol.events import Notice, Round
from dask_boost._steps.context import FitContext, Fold
from dask_boost._steps.plan import may_fit
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.fold_scores import Table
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
        super().__init__(request, printer)
        self._folds: list[Fold] = []
        self._models: dict[int, ModelResult] = {}
        self._stoppers = [own for own in request.callbacks if isinstance(own, EarlyStopping)]
        self._is_in_turn = self._stopped_early = self._is_done = False
        self._stretch = request.rounds
        """In turn, the round that all folds are being brought to."""
        if self._stoppers and not request.params.obstacle_to_snapshots:
            self._stretch = min(request.rounds, max(_FIRST_STRETCH, self._snapshots.most_rounds))
        self._waiting: list[int] = []
        """In turn, the folds that have yet to get there."""
        self._is_announcing = False
        self._announced = 0

    def run(self) -> Validated:
        """Train a model on each of the request's folds."""
        with self._saving_checkpoints():
            self._runner.leased(self._take_turns)
        models = [self._models[number] for number in range(len(self._folds))]
        histories = [model.history for model in models]
        rounds = min(map(fold_scores.rounds_in, histories))
        if self._stopped_early and (best := models[0].growing.attr("best_iteration")):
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

    def _take_turns(self) -> None:
        while not self._is_done:
            self._runner.attempt(self._new_context, self._take_turn)

    def _take_turn(self, context: FitContext) -> None:
        context.folds = self._folds = self._prepare(context)
        numbers = list(range(len(self._folds)))
        if not self._is_in_turn and len(numbers) > 1 and not may_fit(context):
            self._is_in_turn, self._waiting = True, numbers
            self._runner.emit(Notice("The folds do not fit side by side, so they run in turn."))
        if not self._is_in_turn:
            result = self._boost(context, numbers)
            self._models, self._stopped_early, self._is_done = (
                result.models,
                result.stopped_early,
                True,
            )
            return
        number = self._waiting[0]
        context.folds = [self._folds[number]]
        # Early stopping watches the mean of all folds, which only the client has.
        callbacks = [own for own in self._request.callbacks if own not in self._stoppers]
        self._stretch = max(self._stretch, self._snapshots.most_rounds)
        self._models |= self._boost(
            context, [number], rounds=self._stretch, callbacks=callbacks, snapshots_last_round=True
        ).models
        self._waiting.remove(number)
        if not self._waiting:
            self._end_stretch()

    def _end_stretch(self) -> None:
        """Announce the rounds that all folds now have, and decide whether more are to follow."""
        histories = [self._models[number].history for number in sorted(self._models)]
        stoppers, attributes = copy.deepcopy(self._stoppers), _Attributes()
        replayed = fold_scores.replay(stoppers, histories, attributes)
        rounds = fold_scores.rounds_in(replayed.history)
        self._is_announcing = True
        for epoch in range(self._announced, rounds):
            self._runner.emit(Round(epoch, fold_scores.over_folds(histories, epoch)))
        self._is_announcing, self._announced = False, rounds
        for model in self._models.values():
            model.growing.set_attr(**attributes)
        self._stopped_early = replayed.stopped
        self._is_done = replayed.stopped or rounds < self._stretch or rounds >= self._request.rounds
        self._stretch = min(self._request.rounds, 2 * self._stretch)
        self._waiting = sorted(self._models)

    def _on_round(self, event: Round) -> Round:
        is_of_one_fold = self._is_in_turn and not self._is_announcing
        return super()._on_round(Round(event.number, {}) if is_of_one_fold else event)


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
