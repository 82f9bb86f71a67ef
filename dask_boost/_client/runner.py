"""Runs a call's steps under a lease, in one attempt after another until they have a result."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from distributed import Client

from dask_boost._client.changes import Changes
from dask_boost._client.display.listeners import Listeners, RoundPrinter
from dask_boost._client.endings import Ending, Policy, Reason
from dask_boost._client.garbage import rare_full_collections
from dask_boost._client.snapshots import Snapshots
from dask_boost._model.unseen import Unseen
from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.events import Ended, Event, Notice, Refused, Snapshot, Title
from dask_boost._protocol.leases import Claim, Demand, LossReason
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._session.attempt import FitAttempt, Terms
from dask_boost._session.session import FitSession
from dask_boost._table.dataset import Dataset
from dask_boost.errors import BudgetError, TrainingError, warn

T = TypeVar("T")
Steps = Callable[[FitAttempt], T | Reason]
"""Returns its result, or why it has stopped without one. It skips what the workers still hold."""

DEFAULT_RESTARTS = 3


class Runner:
    """The lease and the attempts of one call of ``train``, ``cv``, ``plan`` or ``evaluate``.

    The workers are among those of the first of ``datasets``. The first attempt asks for
    ``demand``, unless all are to be used and the user has given no number of ``workers``. Events go
    straight to the listeners, unless ``on_event`` takes them. ``snapshots`` tells how far the
    models have got.
    """

    def __init__(
        self,
        client: Client,
        datasets: Sequence[Dataset],
        title: Title,
        device: DeviceRequest,
        nthread: int | None = None,
        *,
        demand: Demand,
        workers: int | None = None,
        max_restarts: int = DEFAULT_RESTARTS,
        printer: RoundPrinter | None = None,
        snapshots: Snapshots | None = None,
        on_event: Callable[[Event | Snapshot], None] | None = None,
    ) -> None:
        self._datasets, self._snapshots = datasets, snapshots or Snapshots()
        claim = _claim(client, datasets)
        self._session = FitSession(client, claim, device, nthread, on_event or self.show)
        self.id = self._session.fit_id
        self._listeners = Listeners.for_fit(self._session, printer or RoundPrinter(False), title)
        self.changes = Changes()
        if self._session.settings.uses_all_workers and not workers:
            demand = Demand(shards=demand.shards)
        self._policy = Policy(
            self._session, self._snapshots, self.changes, max_restarts, datasets[0].storage, demand
        )
        self.attempts: list[FitAttempt] = []
        self._partitions = sum(dataset.table.known_partitions for dataset in datasets)
        self._binned_before = {d for d in datasets if d.held and d.held.has_shards}

    def run(self, steps: Steps[T], settle: Callable[[Ending[T]], Ending[T]] = lambda e: e) -> T:
        """Return the result of the first attempt that finishes.

        ``settle`` is given each ending once all of the attempt's events have come, and returns it
        as it stands in the light of those.
        """
        session = self._session
        # A context manager could not ensure that the workers are released after Ctrl-C.
        try:
            ending = settle(self._attempt(steps, self._policy.first_terms()))
            while ending.reason is not Reason.FINISHED:
                ending = settle(self._attempt(steps, self._policy.what_follows(ending)))
            session.emit(Ended(None))
            session.release()
        except BaseException as error:
            if isinstance(error, BudgetError):
                session.emit(Refused(str(error), error._plan))
            # Only its kind: the dashboard is open to all, and a message may quote the data.
            session.emit(Ended(f"It ended with {type(error).__name__}."))
            self._free_what_is_useless(error)
            raise
        finally:
            session.release()  # Also if Ctrl-C has cut the first call short.
        self._warn_of_drift()
        assert ending.result is not None
        return ending.result

    def show(self, event: Event | Snapshot) -> None:
        """Pass an event to the progress bars, the log and the dashboard."""
        if not isinstance(event, Snapshot):
            self._listeners.emit(event)

    @property
    def seconds(self) -> dict[str, float]:
        """The wall time of each phase, over all attempts."""
        return total_seconds(attempt.seconds for attempt in self.attempts)

    @property
    def peaks(self) -> dict[str, dict[str, int]]:
        """The peak memory by worker and phase: in the last attempt, or else before its choice."""
        *earlier, last = self.attempts
        peaks = last.peaks
        if earlier and earlier[-1].plan is None and not earlier[-1].lost:
            for worker, phases in earlier[-1].peaks.items():
                later = peaks.get(worker, {})
                higher = {phase: max(peak, later.get(phase, 0)) for phase, peak in phases.items()}
                peaks = peaks | {worker: later | higher}
        return peaks

    def _attempt(self, steps: Steps[T], terms: Terms) -> Ending[T]:
        """Run the steps once, and return why they have ended."""
        attempt = FitAttempt(self._session, terms)
        self.attempts.append(attempt)
        try:
            with attempt.running(), rare_full_collections(self._partitions):
                for dataset in self._datasets:
                    dataset.share_original(self._session)
                resize = self.changes.add_beginning(attempt, self._snapshots.rounds)
                if resize:
                    attempt.emit(Notice(f"{resize.cause} The fit goes on {resize.outcome}."))
                result = steps(attempt)
        except Exception as error:
            return Ending.from_error(attempt, error)
        finally:
            self.changes.add_end(attempt)
        if isinstance(result, Reason):
            return Ending(attempt, result)
        return Ending(attempt, Reason.FINISHED, result)

    def _warn_of_drift(self) -> None:
        """Warn of each matrix's unseen categories, going by the attempt that encoded most of it."""
        for matrix in dict.fromkeys(m for attempt in self.attempts for m in attempt.unseen):
            tallies = [Unseen.total(a.unseen.get(matrix, {}).values()) for a in self.attempts]
            unseen = max(tallies, key=lambda tally: tally.rows)
            for message in unseen.warnings(f"a matrix's {unseen.rows:,} rows").values():
                warn(message)

    def _free_what_is_useless(self, error: BaseException) -> None:
        """After a failure, free only what the next fit could not use or has no room for."""
        if not (self.attempts and self.attempts[-1].workers):
            return
        attempt, train = self.attempts[-1], self._datasets[0]
        lacks_memory = isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
        lacks_memory |= any(worker.reason is LossReason.OUT_OF_MEMORY for worker in attempt.lost)
        # XGBoost sketches a DaskDMatrix with all ranks in the first round. If the connections were
        # broken just then, only some ranks may have the result, and would go on without the others.
        was_cut_short = isinstance(error, TrainingError) or not isinstance(error, Exception)
        was_in_first_round = attempt.phase == "boosting" and not attempt.first_round
        may_be_half_sketched = was_cut_short and was_in_first_round and not train.binned
        useless = [
            dataset
            for dataset in self._datasets
            if not dataset.is_read
            or (lacks_memory and dataset not in self._binned_before)
            or (may_be_half_sketched and dataset is train)
        ]
        session = self._session
        with contextlib.suppress(Exception):
            if session.holds_matrices:
                for dataset in useless:
                    dataset.free(wait=not session.is_cut_off)
            elif useless:  # Other fits may be using the matrices, but not these workers.
                ids = [dataset.held.id for dataset in useless if dataset.held]
                session.call(Call(BoostSchedulerPlugin.drop_shards, session.fit_id, ids))


def total_seconds(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Add up some times by phase."""
    total: Counter[str] = Counter()
    for seconds in parts:
        total.update(seconds)
    return dict(total)


def _claim(client: Client, datasets: Sequence[Dataset]) -> Claim:
    """Return the workers and matrices that the fit may use."""
    connection.register_plugin(client)
    workers = datasets[0].worker_names(client)
    return Claim(workers, frozenset(dataset.claim_id for dataset in datasets))
