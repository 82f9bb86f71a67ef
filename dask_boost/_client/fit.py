"""One fit of ``train`` or ``cv``, as the client runs it. ``Fit._steps`` reads top to bottom."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import xgboost

from dask_boost._client.callback_copies import take_state
from dask_boost._client.checkpoint import Checkpoints
from dask_boost._client.checks import check_devices, matched_with_data, warn_of_workers
from dask_boost._client.client_callbacks import ClientCallbacks
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.endings import Ending, Reason
from dask_boost._client.newcomers import Newcomers, possible_ranks_before_binning
from dask_boost._client.report import Report, best_round
from dask_boost._client.request import Request
from dask_boost._client.snapshots import Snapshots
from dask_boost._client.translation import Translation, margin_models
from dask_boost._client.turns import Turn, Turns
from dask_boost._model.schema import RECORD_ATTRIBUTE
from dask_boost._protocol.events import (
    Draw,
    Event,
    History,
    Outcome,
    PhaseFinished,
    PhaseStarted,
    Round,
    Snapshot,
    Subject,
)
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.boost import RankRows, boost
from dask_boost._steps.choose import choose_workers
from dask_boost._steps.context import FitContext, Fold
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.folds import Folds
from dask_boost._steps.plan import plan_and_make_room
from dask_boost._steps.read import read_to_train
from dask_boost._steps.shards import build_shards, drop_sketched_shards
from dask_boost._steps.working_set import prepare_working_set
from dask_boost._views import counted
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.spec import BoostResult


@dataclass(frozen=True)
class Trained:
    """What an attempt has trained."""

    result: BoostResult
    folds: Sequence[Fold]
    translation: Translation


class Fit:
    """One call of ``train`` or ``cv``, over all of its attempts.

    With client callbacks, the attempts run on a thread of their own. Only ``run``, and
    ``_model_so_far`` for a callback, are then called on the caller's.
    """

    def __init__(self, request: Request, printer: RoundPrinter) -> None:
        request.check_early()
        self._request = request
        self._checkpoints = None if request.checkpoint is None else Checkpoints(request)
        self._snapshots = self._checkpoints.snapshots if self._checkpoints else Snapshots()
        self._turns = Turns(request, self._snapshots, self._on_round_of_all_models)
        self.client_callbacks = ClientCallbacks(request, self._model_so_far, self._scores_so_far)
        if self.client_callbacks:
            self._snapshots.keep_earlier()
        self._runner = request.runner(
            "cv" if request.folds else "train",
            printer=printer,
            snapshots=self._snapshots,
            on_event=self._on_event,
        )
        self._draws: dict[int, Draw] = {}
        """The samples of a working set, by their first round."""
        self._translation: Translation | None = None
        """That of the latest attempt that had a plan, by which its snapshots are to be read."""
        self._result: BoostResult | None = None
        """What the ranks have returned, which a client callback may be waiting for."""
        self._has_warned = False

    def run(self) -> tuple[Trained, Report]:
        """Train the models. Any error of ``train`` carries the rounds that were done."""
        runner = self._runner
        try:
            trained = self.client_callbacks.serve(runner.id, runner.run, self._steps, self._settle)
        except BaseException as error:
            self._attach_model(error)
            raise
        finally:
            if self._checkpoints:
                self._checkpoints.save(self._passed_snapshots)
        take_state(self._request.callbacks, trained.result.callbacks)
        return trained, self._report(trained)

    def _steps(self, attempt: FitAttempt) -> Trained | Reason:
        """Make one attempt. Returns what it has trained, or why it has stopped in good order."""
        request, snapshots = self._request, self._snapshots
        context = self._context(attempt)
        if attempt.terms.has_restarted:
            drop_sketched_shards(context)
        if not self._has_warned:
            self._has_warned = True
            warn_of_workers(request, attempt)
        check_devices(request, attempt)

        read_to_train(
            context, request.folds.pending_columns(request.train) if request.folds else ()
        )
        folds = request.folds.split(context) if request.folds else []
        request = matched_with_data(request, context)
        context = replace(context, model_spec=request.model_spec)
        if self._checkpoints:
            self._checkpoints.match_data(request, folds, attempt.emit)

        shard_format = find_cuts(context)
        if self.client_callbacks.has_new_stop:
            return Reason.STOPPED_BY_CALLBACK
        candidates = possible_ranks_before_binning(context, snapshots)
        choice = choose_workers(replace(context, folds=folds), candidates)
        if not attempt.adopt(choice):
            have_joined = choice.count > len(attempt.possible_ranks)
            return Reason.WORKERS_JOINED if have_joined else Reason.OTHER_WORKERS_CHOSEN
        turn = self._turns.next(context, folds)
        context = replace(context, folds=turn.folds)
        models_so_far = margin_models(request, context, shard_format, turn, snapshots)
        plan = plan_and_make_room(context, predicts_margins=bool(models_so_far))
        translation = Translation(request, shard_format.column_map, plan)
        self._translation = translation
        if self._checkpoints:
            self._checkpoints.record_working_set(plan.working_set)

        rows: Mapping[str, RankRows]
        if plan.working_set is None:
            rows = build_shards(context, plan, shard_format, models_so_far)
        else:
            seed, learning_rate = request.params.seed, request.params.learning_rate
            rows = prepare_working_set(context, plan, shard_format, seed, learning_rate)

        if request.folds:
            attempt.emit(_subject(request.folds, turn, len(folds)))
        spec = translation.for_ranks(turn, snapshots)
        newcomers = Newcomers(context, plan, spec, snapshots)
        result = boost(
            context,
            plan,
            rows,
            spec,
            should_stop=lambda: self.client_callbacks.has_new_stop or newcomers.are_worth_a_stop(),
        )
        if not result.is_unfinished:
            return Trained(result, folds, translation)
        if self.client_callbacks.has_new_stop:
            return Reason.STOPPED_BY_CALLBACK
        # If the client has not asked the ranks to stop, the scheduler has.
        return Reason.WORKERS_JOINED if newcomers.are_wanted else Reason.WORKER_RETIRED

    def _settle(self, ending: Ending[Trained]) -> Ending[Trained]:
        """Let the client callbacks see an attempt's last rounds, and return how it has then ended.

        If one of them has raised an error, so does this.
        """
        callbacks, trained, result = self.client_callbacks, ending.result, None
        if trained:
            # With folds in turn, only this gives the callbacks any rounds.
            result = self._result = self._turns.finish(trained.result)
            callbacks.catch_up(self._on_event)

        stop_at = callbacks.take_stop(ranks_have_finished=result is not None)
        if stop_at is not None:
            # The next attempt goes on from the last snapshot before the stop, and ends there.
            self._snapshots.go_back(stop_at)
            self._turns.end_at(stop_at)
            # A loss is still the reason, so that the next attempt is a restart like any other.
            return ending if ending.error else Ending(ending.attempt, Reason.STOPPED_BY_CALLBACK)

        if trained is None:
            return ending
        is_stopped = callbacks.stop_at is not None
        if result is None or (self._turns.has_more and not is_stopped):
            return Ending(ending.attempt, Reason.TURN_FINISHED)
        for model in result.models.values():
            model.grown.booster.set_attr(**callbacks.attributes())
        self._on_event(self._outcome(result))
        result = replace(result, stopped_early=result.stopped_early or is_stopped)
        return replace(ending, result=replace(trained, result=result))

    def _context(self, attempt: FitAttempt) -> FitContext:
        """Return the request's context, with what the fit has to keep to once it has rounds."""
        context, checkpoints = self._request.context(attempt), self._checkpoints
        if context.working_set == "auto" and self._snapshots.total_rounds:
            if self._translation:
                context = replace(context, working_set=self._translation.plan.working_set)
            elif checkpoints:
                context = replace(context, working_set=checkpoints.working_set)
        return replace(context, resumed=checkpoints.resumed) if checkpoints else context

    # Events

    def _on_event(self, event: Event | Snapshot) -> None:
        """Take an event from a worker or from a step. All of a fit's events pass through here."""
        if isinstance(event, Snapshot):
            self._snapshots.add(event)
        elif isinstance(event, Draw):
            self._draws[event.round] = event
        if isinstance(event, Snapshot | Round):
            self._snapshots.forget_before(self.client_callbacks.rounds_passed)
            if self._checkpoints:
                self._checkpoints.save_if_due(self._passed_snapshots)
        # The listeners get a round once the client callbacks have let it pass.
        for passed in self.client_callbacks.take_passed():
            self._runner.show(passed)
        if isinstance(event, Round) and self._turns.are_several:
            self._runner.show(Round(event.number, {}))  # The scores are those of only one fold.
        elif isinstance(event, Round):
            self._on_round_of_all_models(event)
        elif not (
            self.client_callbacks.is_redoing and isinstance(event, PhaseStarted | PhaseFinished)
        ):
            self._runner.show(event)

    def _on_round_of_all_models(self, event: Round) -> None:
        if self.client_callbacks:
            self.client_callbacks.offer(event)
        else:
            self._runner.show(event)

    # The model so far

    @property
    def _passed_snapshots(self) -> Snapshots:
        """The snapshots, without any round that a client callback may yet end the fit before."""
        return self._snapshots.as_of(self.client_callbacks.rounds_passed)

    def _scores_so_far(self, rounds: int) -> History:
        """Return the history of the first rounds, from the snapshots."""
        snapshots = self._snapshots.by_model
        return self._history([snapshots[number].history() for number in sorted(snapshots)], rounds)

    def _history(self, by_model: Sequence[History], rounds: int) -> History:
        """Return the scores of the first rounds, as callbacks see them."""
        if self._request.folds:
            return fold_scores.history(by_model, rounds)
        return {
            name: {metric: scores[:rounds] for metric, scores in metrics.items()}
            for name, metrics in by_model[0].items()
        }

    def _model_so_far(self, rounds: int) -> xgboost.Booster | None:
        """Return the model after so many rounds of this fit, or None if they have yet to arrive."""
        snapshot, translation = self._snapshots.by_model.get(0), self._translation
        if translation and snapshot and snapshot.rounds >= rounds:
            whole = snapshot.booster(translation.column_map)
        elif translation and self._result:
            whole = self._result.models[0].grown.joined()
        else:
            return None
        booster = whole[: self._request.earlier_rounds + rounds]
        booster.set_attr(**{RECORD_ATTRIBUTE: whole.attr(RECORD_ATTRIBUTE)})
        return translation.for_user(booster)

    def _attach_model(self, error: BaseException) -> None:
        """Give an error of any class the ``booster`` and ``history`` of the last snapshot."""
        snapshot, translation = self._snapshots.by_model.get(0), self._translation
        has_model = getattr(error, "booster", None) is not None
        if snapshot and translation and not (has_model or self._request.folds):
            booster = translation.for_user(snapshot.booster(translation.column_map))
            vars(error).update(booster=booster, history=snapshot.history())

    # The report

    def _outcome(self, result: BoostResult) -> Outcome:
        request, models = self._request, list(result.models.values())
        rounds = min(model.rounds for model in models)
        callbacks = [*request.client_callbacks, *request.callbacks]
        best = best_round(
            callbacks,
            models[0].grown.booster,
            self._history([model.history for model in models], rounds),
            request.earlier_rounds,
        )
        saves_best = any(getattr(callback, "save_best", False) for callback in callbacks)
        is_best_used = request.predicts_with_best or saves_best or request.folds is not None
        return Outcome(request.rounds, rounds, best, is_best_used)

    def _report(self, trained: Trained) -> Report:
        runner, outcome = self._runner, self._outcome(trained.result)
        return Report(
            trained.translation.plan,
            runner.peaks,
            runner.seconds,
            runner.changes.recoveries,
            trained.result.models[0].history,
            tuple(draw for draw in self._draws.values() if draw.round < outcome.done),
            runner.changes.resizes,
            outcome,
        )


def _subject(folds: Folds, turn: Turn, count: int) -> Subject:
    """Return the event that says which of so many folds an attempt boosts."""
    if folds.subject:
        return Subject(folds.subject)
    means = f"The curves are the means of {counted(count, 'fold')}."
    if turn.is_one_of_several:
        return Subject(f"fold {turn.models[0] + 1} of {count}", f"The folds run in turn. {means}")
    return Subject(counted(count, "fold"), means)
