"""Lets a fit go on with other workers without a restart, and records each such change."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from dask_boost import _config
from dask_boost._client.newcomers import Newcomers
from dask_boost._client.recovery import Restarts, SnapshotChains
from dask_boost._client.report import Resize
from dask_boost._collective.communicator import check_nccl_is_private
from dask_boost._internals import dask_servers
from dask_boost._protocol.events import Notice
from dask_boost._protocol.leases import (
    Interrupted,
    LossReason,
    Unreachable,
    WorkersChange,
    describe,
)
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session.session import FitSession
from dask_boost._steps.context import FitContext
from dask_boost._worker.boosting.spec import BoostSpec
from dask_boost.errors import BudgetError, DaskBoostError


class Resizes:
    """The changes of one fit's workers: those that join, are retired, or are waited for."""

    def __init__(self, session: FitSession, restarts: Restarts, snapshots: SnapshotChains) -> None:
        self.done: list[Resize] = []
        self._session, self._restarts, self._snapshots = session, restarts, snapshots
        self._uses_new_workers = _config.flag("use-new-workers")
        self._newcomers: Newcomers | None = None
        self._names: dict[str, str] = {}
        """The names of the latest attempt's workers, by address."""
        self._ever_used: set[str] = set()
        """The names of the workers of all attempts."""
        self._proven: set[str] = set()
        """The addresses of the workers that the fit began with, or has done a round with."""
        self._restarts_seen = 0
        self._stopped_at = time.monotonic()
        """When the latest round or attempt ended, from which a change is timed."""
        self._is_timing = False
        self._waited = 0.0
        """The part of ``boost.wait-for-workers`` that is used up."""
        self._rounds_at_retirement = -1

    def on_attempt(self) -> None:
        """Record and announce how a new attempt's workers differ, unless it is a restart."""
        before, now = self._names, {w.address: w.name for w in self._session.workers}
        is_restart = self._restarts_seen < len(self._restarts.recoveries)
        self._names, self._restarts_seen = now, len(self._restarts.recoveries)
        self._ever_used.update(now.values())
        self._proven = self._proven or set(now)
        if before and before.keys() != now.keys() and not is_restart:
            joined = tuple(name for address, name in now.items() if address not in before)
            left = tuple(name for address, name in before.items() if address not in now)
            self.done.append(resize := Resize(self._snapshots.rounds, joined, left, len(now)))
            self._is_timing = True
            self._session.emit(Notice(f"{resize.cause} The fit goes on {resize.outcome}."))
            if left:
                self._restarts.latest_loss = resize.cause

    def on_round(self, number: int) -> None:
        self.finish_timing()
        self._proven.update(self._names)
        if self._newcomers:
            self._newcomers.on_round(number)

    def finish_timing(self) -> None:
        """Record how long the latest change took, if it was still under way."""
        if self._is_timing:
            self.done[-1] = replace(self.done[-1], seconds=time.monotonic() - self._stopped_at)
        self._is_timing, self._stopped_at = False, time.monotonic()

    def take_in_before_binning(self, context: FitContext) -> None:
        """Raise ``WorkersChange`` if workers have joined while the data was read."""
        session, is_binned = self._session, context.train.dataset.state.has_shards
        is_free = not (is_binned or self._snapshots.total_rounds)
        ranks = []
        if self._uses_new_workers and is_free and session.arrivals:
            with contextlib.suppress(DaskBoostError):  # `Newcomers` reports an unusable worker.
                possible = session.possible_ranks()
                check_nccl_is_private(possible)
                ranks = possible
        if session.arrivals & {worker.address for worker in ranks}:
            raise WorkersChange(are_joining=True)

    @contextlib.contextmanager
    def watching_for_workers(self, context: FitContext, spec: BoostSpec) -> Iterator[None]:
        """Take in the workers that join while the ranks boost, where that saves time."""
        session = self._session
        if not (self._uses_new_workers and spec.takes_snapshots):
            yield
            return
        self._newcomers = Newcomers(context, spec, self._snapshots)
        idle, steps = session.meanwhile, self._newcomers.take_in()
        # The steps advance after each poll, on this thread, so they need no lock.
        session.meanwhile = lambda: next(steps, None)
        try:
            yield
        except WorkersChange as change:
            change.are_joining = self._newcomers.on_stop()
            raise
        finally:
            session.meanwhile, self._newcomers = idle, None
            steps.close()

    def keep_workers_if_fixed(self) -> None:
        """Keep a further attempt, such as the next fold's, off new workers if it is not to grow."""
        self._session.next_workers = None
        if not self._uses_new_workers:
            self.keep_workers()

    def keep_workers(self) -> None:
        """Keep the next attempt off the workers that the latest one did not have."""
        self._session.next_workers = frozenset(self._names.values())

    def goes_on_after(self, error: Exception) -> bool:
        """Return whether another attempt can start without a restart, once it can."""
        session = self._session
        self.finish_timing()
        if isinstance(error, BudgetError):
            needed = error._plan and error._plan._least_workers
            return bool(needed) and self._wait_for_more_workers(needed)
        if isinstance(error, WorkersChange) and error.are_joining:
            return True
        if isinstance(error, Unreachable) and not session.lost:
            return self._leave_out_newcomers(error)
        are_retired = {worker.reason for worker in session.lost} == {LossReason.RETIRED}
        is_retirement = isinstance(error, Interrupted if are_retired else WorkersChange)
        # If workers keep ending before the model gains a round, `max_restarts` has to end the fit.
        if not is_retirement or self._snapshots.total_rounds == self._rounds_at_retirement:
            return False
        self._rounds_at_retirement = self._snapshots.total_rounds
        self._restarts.latest_loss = describe(session.lost) or str(error)
        seconds = _config.seconds("wait-for-replacement")
        is_short = len(session.possible_ranks()) < len(session.workers)
        # A Nanny may restart the worker, unless the cluster has scaled down.
        if seconds and is_short and self._on_the_way(gone=set()) != 0:
            session.emit(Notice(f"A worker was retired. Waiting up to {seconds:g} s for another."))
            session.wait_for_replacements(seconds)
        return True

    def _leave_out_newcomers(self, error: Unreachable) -> bool:
        """Go on without those of the workers at fault that are new. Returns whether any are."""
        session, newcomers = self._session, error.workers - self._proven
        # If all earlier workers have been replaced, the new ones are all that the fit has.
        if not (newcomers and self._proven & self._names.keys()):
            return False
        session.call(Call(BoostSchedulerPlugin.leave_out, session.fit_id, newcomers))
        names = ", ".join(self._names.get(address, address) for address in sorted(newcomers))
        session.emit(Notice(f"{error} The fit leaves out what has joined: {names}."))
        return True

    def _wait_for_more_workers(self, needed: int) -> bool:
        """Wait for so many workers if the cluster has asked for them. Returns whether they came."""
        session, seconds = self._session, _config.seconds("wait-for-workers") - self._waited

        def has_enough() -> bool:
            return len(session.possible_ranks()) >= needed

        def may_get_enough() -> bool:
            # This comes first, as a worker may arrive between the two calls.
            coming = self._on_the_way(gone=self._ever_used) or 0
            return coming + len(session.possible_ranks()) >= needed

        if seconds > 0 and not has_enough() and may_get_enough():
            session.emit(
                Notice(
                    f"The job needs about {needed} workers, and has {len(session.workers)}. The "
                    f"cluster has asked for more. Waiting up to {seconds:.0f} s for them."
                )
            )
            start = time.monotonic()
            session.wait_until(lambda: has_enough() or not may_get_enough(), seconds)
            self._waited += time.monotonic() - start
        # The count is an estimate, so any new worker is worth another plan.
        return any(worker.address not in self._names for worker in session.possible_ranks())

    def _on_the_way(self, *, gone: set[str]) -> int | None:
        """Return how many workers that the fit may use are yet to arrive, or None if unknown."""
        session = self._session
        if (requested := dask_servers.requested_workers(session.client, gone)) is None:
            return None
        present = session.call(Call(BoostSchedulerPlugin.available_workers, session.fit_id))
        names = {worker.name for worker in present}
        absent = sum(map(session.claim.covers, requested - names))
        # An SSHCluster does not pass the names on to its workers, so only their number tells.
        return absent if requested & names else max(0, absent - len(names))
