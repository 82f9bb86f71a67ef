"""What each attempt of a fit is to train: all of its models at once, or one fold after another."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import xgboost
from xgboost.callback import TrainingCallback

from dask_boost._client.callback_copies import as_given
from dask_boost._client.request import Request
from dask_boost._client.snapshots import Snapshots
from dask_boost._protocol.events import Notice, Round
from dask_boost._steps.context import FitContext, Fold
from dask_boost._steps.plan import may_fit
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.snapshots import CallbackState
from dask_boost._worker.boosting.spec import BoostResult, ModelResult

_FIRST_STRETCH = 32
"""With early stopping, folds in turn first get this many rounds, and then twice as many each time.

Each turn bins a fold anew, so this keeps the turns few, at the cost of rounds past the best.
"""


@dataclass(frozen=True)
class Turn:
    """The models that one attempt trains, and how far."""

    models: Sequence[int]
    """Their numbers: 0 in ``train``, and those of the folds in ``cv``."""
    folds: Sequence[Fold]
    rounds: int
    callbacks: list[TrainingCallback]
    is_one_of_several: bool = False


class Turns:
    """The turns of one fit. There is just one, unless the folds of ``cv`` do not fit side by side.

    Then each fold in turn is brought to some round, and all to a later one if need be.
    ``announce`` is given the rounds that all folds have done.
    """

    def __init__(
        self, request: Request, snapshots: Snapshots, announce: Callable[[Round], None]
    ) -> None:
        self._snapshots, self._announce = snapshots, announce
        self._callbacks = list(map(as_given, request.callbacks))
        # Early stopping watches the mean of all folds, which in turn only the client has.
        self._stoppers, self._others = fold_scores.split_stoppers(self._callbacks)
        self._most_rounds = self._goal = request.rounds
        """``_goal`` is the number of rounds that the folds are now being brought to."""
        may_stop_early = self._stoppers or request.client_callbacks
        if may_stop_early and not request.params.obstacle_to_snapshots:
            self._goal = min(request.rounds, _FIRST_STRETCH)
        self._fold_count = 0
        """The number of folds, once they run in turn."""
        self._done: dict[int, ModelResult] = {}
        """The folds that have reached ``_goal``."""
        self._announced = 0
        self.has_more = False
        """Whether further turns follow the one that has finished last."""

    @property
    def are_several(self) -> bool:
        return self._fold_count > 0

    def next(self, context: FitContext, folds: Sequence[Fold]) -> Turn:
        """Return the turn that is due, once the cuts are known."""
        if len(folds) > 1 and not (self.are_several or may_fit(replace(context, folds=folds))):
            context.attempt.emit(Notice("The folds do not fit side by side, so they run in turn."))
            self._fold_count = len(folds)
        if not self.are_several:
            return Turn(range(len(folds) or 1), folds, self._most_rounds, self._callbacks)
        number = len(self._done)  # After a restart, that is the same fold again.
        self._goal = max(self._goal, self._snapshots.most_rounds)
        return Turn([number], [folds[number]], self._goal, self._others, is_one_of_several=True)

    def finish(self, result: BoostResult) -> BoostResult | None:
        """Take the result of a turn. Returns that of all models, if they are now level."""
        if not self.are_several:
            return result
        self._done |= result.models
        self.has_more = len(self._done) < self._fold_count
        if self.has_more:
            return None
        models, self._done = self._done, {}
        histories = [model.history for model in models.values()]
        stoppers, noted = copy.deepcopy(self._stoppers), xgboost.Booster()
        state = CallbackState(stoppers)
        replayed = fold_scores.replay(stoppers, histories, noted)
        rounds = fold_scores.rounds_in(replayed.history)
        for epoch in range(self._announced, rounds):
            self._announce(Round(epoch, fold_scores.over_folds(histories, epoch)))
        self._announced = max(self._announced, rounds)
        self.has_more = not replayed.stopped and self._goal <= rounds < self._most_rounds
        self._goal = min(self._most_rounds, 2 * self._goal)
        for model in models.values():
            model.grown.booster.set_attr(**noted.attributes())
        return BoostResult(
            {number: replace(model, rounds=rounds) for number, model in models.items()},
            stopped_early=replayed.stopped,
            callbacks=result.callbacks | state.changes(),
        )

    def end_at(self, rounds: int) -> None:
        """Have the turns from now on bring all models to so many rounds, and no further."""
        self._most_rounds = self._goal = rounds
        self._done = {}
