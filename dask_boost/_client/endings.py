"""Why an attempt has ended, and whether and where another follows: ``Policy.what_follows``."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Generic, NoReturn, TypeVar

from dask_boost import _config
from dask_boost._client.changes import Changes
from dask_boost._client.snapshots import Snapshots
from dask_boost._client.waiting import Waiting
from dask_boost._input.source_run import SourceChanged
from dask_boost._planning.choice import LACK_OF_ROOM, Choice
from dask_boost._protocol.events import Notice
from dask_boost._protocol.leases import (
    Demand,
    Interrupted,
    LossReason,
    LostWorker,
    Unreachable,
    describe,
)
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session.attempt import FitAttempt, Terms
from dask_boost._session.session import FitSession
from dask_boost._steps.find_blocks import ReloadNeeded
from dask_boost.errors import BudgetError, DeviceError, TrainingError

T = TypeVar("T")

_WORTH_SPILLING = 0.1
"""After a kill for memory, bins must take this share of the allowance for disk to be a remedy."""


class Reason(enum.Enum):
    """Why an attempt has ended."""

    FINISHED = enum.auto()
    OTHER_WORKERS_CHOSEN = enum.auto()
    """The fit is to take more or fewer workers than it had asked for before it knew its size."""
    TURN_FINISHED = enum.auto()
    """It has trained one of the folds that run in turn, and more turns follow."""
    STOPPED_BY_CALLBACK = enum.auto()
    """A client callback has ended the fit at a round that the ranks were past."""
    WORKERS_JOINED = enum.auto()
    WORKER_RETIRED = enum.auto()
    INTERRUPTED = enum.auto()
    """A worker, a link or a spill file was lost."""
    BLOCKS_GONE = enum.auto()
    """Lost blocks could not be made again, so their matrix has to be read whole."""
    REFUSED = enum.auto()
    """The job does not fit on the attempt's workers, or cannot use their devices."""
    FAILED = enum.auto()
    """Any other error, such as that of a callback."""


@dataclass(frozen=True)
class Ending(Generic[T]):
    """An attempt that is over, and why."""

    attempt: FitAttempt
    reason: Reason
    result: T | None = None
    error: Exception | None = None

    @classmethod
    def from_error(cls, attempt: FitAttempt, error: Exception) -> Ending[T]:
        if isinstance(error, ReloadNeeded | SourceChanged):
            reason = Reason.BLOCKS_GONE
        elif isinstance(error, BudgetError | DeviceError):
            reason = Reason.REFUSED
        elif isinstance(error, Interrupted):
            reason = _reason_for_loss(attempt)
        else:
            reason = Reason.FAILED
        return cls(attempt, reason, error=error)

    def with_later_losses(self) -> Ending[T]:
        """Return this, unless a worker was lost after an orderly end, as callbacks caught up."""
        if self.error or self.reason is Reason.WORKER_RETIRED:
            return self
        self.attempt.poll()
        return Ending(self.attempt, _reason_for_loss(self.attempt)) if self.attempt.lost else self

    @property
    def had_too_few_workers(self) -> bool:
        """Whether the job lacked room on fewer workers than it could have had."""
        attempt, choice = self.attempt, self.attempt.choice
        most = choice.count if choice and choice.is_given else len(attempt.possible_ranks)
        is_short = len(attempt.workers) < most and attempt.terms.demand.names is None
        return is_short and isinstance(self.error, BudgetError) and not attempt.first_round

    @property
    def cause(self) -> str:
        """A sentence or more about a loss. A lost worker explains any error that came of it."""
        return describe(self.attempt.lost) or str(self.error or "A worker was retired.")


def _reason_for_loss(attempt: FitAttempt) -> Reason:
    are_all_retired = {worker.reason for worker in attempt.lost} == {LossReason.RETIRED}
    return Reason.WORKER_RETIRED if are_all_retired else Reason.INTERRUPTED


class Policy:
    """Decides whether another attempt follows one that has not finished, and on which workers."""

    def __init__(
        self,
        session: FitSession,
        snapshots: Snapshots,
        changes: Changes,
        max_restarts: int,
        storage: str,
        first_demand: Demand,
    ) -> None:
        self._first_demand = first_demand
        self._choice: Choice | None = None
        self._is_under_way = False
        self._session, self._snapshots, self._changes = session, snapshots, changes
        self._max_restarts, self._waiting = max_restarts, Waiting(session, changes)
        self._uses_new_workers = _config.flag("use-new-workers")
        self._may_use_disk = storage == "auto"
        self._prefers_disk = self._source_has_changed = False
        self._restarts_without_progress = 0
        self._rounds_at_restart, self._rounds_at_retirement = 0, -1
        self._proven: set[str] = set()
        """The addresses of the workers that the fit began with, or has done a round with."""
        self._on_trial: frozenset[str] = frozenset()
        """The newcomers that the rounds have just stopped for."""
        self._were_silent: set[str] = set()
        """The workers that were silent before the fit had used them."""

    def first_terms(self) -> Terms:
        return self._terms(self._first_demand)

    def what_follows(self, ending: Ending[T]) -> Terms:
        """Return the terms of the next attempt once it can begin, or raise what ends the fit."""
        ending = ending.with_later_losses()
        attempt, error = ending.attempt, ending.error
        self._choice = attempt.choice
        if attempt.phase == "boosting":  # A further turn waits for its workers, as the first did.
            self._is_under_way = ending.reason is not Reason.TURN_FINISHED
        if attempt.first_round or not self._proven:
            self._proven.update(attempt.addresses)
        if ending.reason is Reason.OTHER_WORKERS_CHOSEN:
            self._changes.add_choice()
            if not self._is_under_way:
                self._proven.clear()
            return self._terms(self._demand())
        newcomers_at_fault, self._on_trial = self._newcomers_at_fault(ending), frozenset()
        names = frozenset(worker.name for worker in attempt.workers)
        same_workers = Demand(names=names, shards=self._first_demand.shards)
        rounds = self._snapshots.rounds_gained
        match ending.reason:
            case Reason.STOPPED_BY_CALLBACK:
                # The last rounds are done again, and on other workers might come out otherwise.
                return self._terms(same_workers)
            case Reason.TURN_FINISHED if not self._uses_new_workers:
                return self._terms(same_workers)
            case Reason.TURN_FINISHED:
                pass
            case Reason.WORKERS_JOINED:
                self._on_trial = attempt.arrivals if rounds else frozenset()
            case _ if newcomers_at_fault:
                self._leave_out(newcomers_at_fault, ending.cause)
            # If workers keep ending before the model gains a round, that counts as a restart.
            case Reason.WORKER_RETIRED if rounds != self._rounds_at_retirement:
                self._rounds_at_retirement = rounds
                self._changes.add_retirement(ending.cause)
                self._waiting.for_a_successor()
            case Reason.WORKER_RETIRED | Reason.INTERRUPTED:
                self._restart(ending)
            case Reason.BLOCKS_GONE if self._may_read_again(error):
                if attempt.lost:  # Loading goes on without a worker, but it is still a restart.
                    self._restart(ending)
            case Reason.REFUSED if ending.had_too_few_workers:
                self._take_more(attempt)
            case Reason.REFUSED if self._waits_for_more(ending):
                pass
            case _:
                self._give_up(ending)
        return self._terms(self._demand())

    def _terms(self, demand: Demand) -> Terms:
        return Terms(
            demand,
            self._choice,
            self._is_under_way,
            may_restart=self._restarts_without_progress < self._max_restarts,
            has_restarted=bool(self._changes.recoveries),
            prefers_disk=self._prefers_disk,
        )

    def _demand(self) -> Demand:
        """Return the demand for the workers that have been chosen, if any have."""
        choice, shards = self._choice, self._first_demand.shards
        if choice is None:
            return self._first_demand
        if self._session.settings.uses_all_workers and not choice.is_given:
            return Demand(shards=shards)
        demand = Demand.for_choice(choice, shards)
        return replace(demand, enough=choice.least) if self._is_under_way else demand

    def _take_more(self, attempt: FitAttempt) -> None:
        self._changes.add_choice()
        choice, workers = self._choice, attempt.possible_ranks
        if choice is None:
            self._first_demand = Demand(shards=self._first_demand.shards)
        elif choice.is_given:
            self._choice = replace(choice, least=choice.count)
        else:
            self._choice = Choice(workers, len(workers), LACK_OF_ROOM, least=len(workers))

    def _waits_for_more(self, ending: Ending[T]) -> bool:
        """Wait for the workers that a refused job needs. Returns whether any has come."""
        attempt, choice = ending.attempt, ending.attempt.choice
        if choice and choice.is_given and choice.count < choice.among:
            return False
        had = {worker.address for worker in attempt.possible_ranks}
        return self._waiting.for_more_workers(ending.error, had)

    def _newcomers_at_fault(self, ending: Ending[T]) -> frozenset[str]:
        """Return the new workers without which a failed attempt would have gone on."""
        attempt, error = ending.attempt, ending.error
        lost = frozenset(worker.address for worker in attempt.lost)
        if error is None or attempt.first_round or lost & self._proven:
            return frozenset()
        # If all earlier workers have been replaced, the new ones are all that the fit has.
        if isinstance(error, Unreachable) and not lost and self._proven & set(attempt.addresses):
            return error.workers.intersection(attempt.addresses) - self._proven
        # An error that was not their fault will come again without them.
        is_an_error = ending.reason in (Reason.REFUSED, Reason.FAILED)
        return self._on_trial if is_an_error else self._on_trial & lost

    def _leave_out(self, workers: frozenset[str], cause: str) -> None:
        session = self._session
        session.call(Call(BoostSchedulerPlugin.leave_out, session.fit_id, workers))
        names = ", ".join(
            self._changes.workers.get(address, address) for address in sorted(workers)
        )
        session.emit(Notice(f"{cause} The fit leaves out what has joined: {names}."))

    def _may_read_again(self, error: Exception | None) -> bool:
        """Reading a changed source whole shows whether only its order has changed. Once will do."""
        if not isinstance(error, SourceChanged):
            return True
        has_changed_before, self._source_has_changed = self._source_has_changed, True
        return not has_changed_before

    def _restart(self, ending: Ending[T]) -> None:
        """Count a restart and wait for replacements, or raise if it would be of no use."""
        attempt, error, cause = ending.attempt, ending.error, ending.cause
        is_lasting = isinstance(error, Unreachable) and error.is_lasting and not attempt.lost
        if is_lasting and not self._changes.recoveries:
            raise TrainingError(cause) from None  # It never worked, so the set-up is at fault.
        killed = [worker for worker in attempt.lost if worker.reason is LossReason.OUT_OF_MEMORY]
        if killed and not (self._may_use_disk and all(_would_spill(w, attempt) for w in killed)):
            raise TrainingError(
                f"{cause} That was while {attempt.phase}, and would happen again. A partition, a "
                "callback or other work on it takes more than was planned. Use smaller "
                "partitions, lower boost.memory.fraction, or give the workers more memory."
            ) from None
        self._prefers_disk |= bool(killed)
        self._count_against_max_restarts(ending)
        self._source_has_changed, rounds = False, self._snapshots.rounds
        self._changes.add_restart(cause, attempt.phase, rounds)
        number, where = len(self._changes.recoveries), ", with the shards on disk" if killed else ""
        self._session.emit(Notice(f"{cause} Restart {number} goes on from round {rounds}{where}."))
        self._waiting.for_replacements()

    def _count_against_max_restarts(self, ending: Ending[T]) -> None:
        lost, rounds = ending.attempt.lost, self._snapshots.rounds_gained
        if rounds > self._rounds_at_restart:
            self._rounds_at_restart, self._restarts_without_progress = rounds, 0
        # Leaving out a worker that was never used is no failure, unless it happens again.
        silent = {worker.address for worker in lost if worker.reason is LossReason.UNRESPONSIVE}
        is_excused = lost and len(silent - self._were_silent) == len(lost)
        self._were_silent |= silent
        if is_excused:
            return
        if self._restarts_without_progress >= self._max_restarts:
            raise TrainingError(
                f"{ending.cause} That was while {ending.attempt.phase}, and "
                f"max_restarts={self._max_restarts} allows no further restart without progress. "
                "The workers' logs tell why. Raise max_restarts if workers may be lost several "
                "times before a round is finished."
            ) from None
        self._restarts_without_progress += 1

    def _give_up(self, ending: Ending[T]) -> NoReturn:
        error, loss = ending.error, self._changes.latest_loss
        assert error is not None
        if loss and ending.reason is not Reason.FAILED:
            raise TrainingError(f"{loss} The fit cannot go on. {error}") from error
        raise error


def _would_spill(killed: LostWorker, attempt: FitAttempt) -> bool:
    """Whether putting the shards on disk would free much memory on a worker."""
    if attempt.terms.prefers_disk or attempt.plan is None:
        return False
    return any(
        worker.address == killed.address
        and worker.phases["boosting"].get("bins", 0) >= _WORTH_SPILLING * worker.allowed
        for worker in attempt.plan.workers
    )
