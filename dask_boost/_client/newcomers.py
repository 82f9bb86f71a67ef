"""Decides whether to stop an attempt for workers that have joined. The next one takes them in."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

import cloudpickle

from dask_boost import _config
from dask_boost._client.snapshots import Snapshots
from dask_boost._collective.communicator import check_nccl_is_private
from dask_boost._planning.cost import Pace, Work, seconds_saved
from dask_boost._planning.plan import Plan
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.events import Notice
from dask_boost._protocol.rpc import Call
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.choose import choose_workers
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import absent_blocks, block_holders
from dask_boost._steps.plan import describe_job
from dask_boost._steps.transfer import planned_needs
from dask_boost._views import counted
from dask_boost._worker.boosting.spec import BoostSpec
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import BudgetError, DaskBoostError, DataError

_QUIET_SECONDS, _MOST_SETTLING_SECONDS = 2, 10
"""Arrivals make one change until there has been none for a while, or the first has waited long."""
_LEAST_TIMED_SECONDS = 1


def possible_ranks_before_binning(
    context: FitContext, snapshots: Snapshots
) -> list[WorkerResources]:
    """Return the workers to choose from, with any new ones if there is no work to lose."""
    attempt = context.attempt
    has_work_to_lose = context.train.dataset.cache.has_shards or snapshots.total_rounds
    if attempt.arrivals and not has_work_to_lose and _config.flag("use-new-workers"):
        with contextlib.suppress(DaskBoostError):  # `Newcomers` says why, once the ranks boost.
            return _usable_ranks(attempt)
    return attempt.possible_ranks


class Newcomers:
    """Watches one attempt's boosting for workers that would make it finish sooner."""

    def __init__(
        self,
        context: FitContext,
        plan: Plan,
        spec: BoostSpec,
        snapshots: Snapshots,
    ) -> None:
        self._context, self._attempt, self._plan = context, context.attempt, plan
        self._spec, self._snapshots = spec, snapshots
        can_grow = spec.takes_snapshots and not context.model_spec.one_rank
        self._is_watching = can_grow and _config.flag("use-new-workers")
        self._waiting_since: dict[str, float] = {}
        self._considered: frozenset[str] = frozenset()
        self.are_wanted = False

    def are_worth_a_stop(self) -> bool:
        """Consider any new arrivals, and return ``are_wanted``. Call this after each poll."""
        if self._is_watching and not self.are_wanted and self._have_settled() and self._is_timed():
            self._considered, self._waiting_since = self._attempt.arrivals, {}
            try:
                self.are_wanted = self._consider()
            except Exception as error:  # The fit does not need them, so it must not fail.
                text = f"The fit goes on without the workers that have joined: {error}"
                self._attempt.emit(Notice(text))
        return self.are_wanted

    def _have_settled(self) -> bool:
        """Whether there are new arrivals, and no more seem to come."""
        now = time.monotonic()
        for address in self._attempt.arrivals - self._considered:
            self._waiting_since.setdefault(address, now)
        waits = [now - since for since in self._waiting_since.values()]
        return bool(waits) and (
            min(waits) >= _QUIET_SECONDS or max(waits) >= _MOST_SETTLING_SECONDS
        )

    def _is_timed(self) -> bool:
        """Whether the rounds have run for long enough to tell their pace and their trees."""
        first, latest = self._attempt.first_round, self._attempt.latest_round
        has_trees = self._spec.snapshots.keys() <= self._snapshots.by_model.keys()
        return bool(
            has_trees and first and latest and latest.time - first.time >= _LEAST_TIMED_SECONDS
        )

    def _consider(self) -> bool:
        """Return whether the arrivals would save time. Raises if they could not be taken in."""
        attempt, ranks = self._attempt, _usable_ranks(self._attempt)
        newcomers = [rank for rank in ranks if rank.address in attempt.arrivals]
        if not newcomers:
            return False
        planned = {worker.address for worker in self._plan.workers}
        now = [rank for rank in ranks if rank.address in planned]
        choice = choose_workers(self._context, ranks)
        then, pace = [*now, *newcomers][: choice.count], self._pace()
        network = attempt.session.settings.network
        if len(then) <= len(now):
            return self._decline(newcomers, str(choice))
        if seconds_saved(self._work(), pace, now, then, network) <= 0:
            rounds = counted(pace.rounds_left, "round")
            return self._decline(newcomers, f"A change would not pay for the {rounds} left.")
        self._check_rows_can_move()
        spec = self._spec
        user_code = cloudpickle.dumps((spec.objective, spec.metrics, spec.callbacks))
        check = Call(BoostWorkerPlugin.check_code, user_code)
        attempt.session.call_each({worker.address: check for worker in newcomers})
        attempt.ask_next_for(choice)
        return True

    def _decline(self, newcomers: Sequence[WorkerResources], why: str) -> bool:
        known = {worker.address for worker in self._attempt.possible_ranks}
        count = sum(worker.address not in known for worker in newcomers)
        if count:  # The others have only been given up by another fit.
            joined = "1 worker has" if count == 1 else f"{count:,} workers have"
            self._attempt.emit(Notice(f"{joined} joined, and the fit goes on without. {why}"))
        return False

    def _work(self) -> Work:
        """Return the job's sizes, with those of the trees that it has turned out to grow."""
        snapshots = [self._snapshots.by_model[number] for number in self._spec.snapshots]
        nodes = [size for snapshot in snapshots for size in snapshot.trees.last_tree_sizes()]
        return replace(Work.of_job(describe_job(self._context)), splits=sum(nodes) / 2)

    def _pace(self) -> Pace:
        first, latest = self._attempt.first_round, self._attempt.latest_round
        assert first is not None
        assert latest is not None
        has_shards = self._plan.working_set is None  # A sample is binned within a round.
        return Pace(
            rounds_done=latest.rounds,
            rounds_left=self._spec.rounds - latest.rounds,
            round_seconds=(latest.time - first.time) / (latest.rounds - first.rounds),
            binning_seconds=self._context.train.dataset.cache.binning_seconds if has_shards else 0,
        )

    def _check_rows_can_move(self) -> None:
        """Raise if a change would alter the model, or need the source, which may have changed."""
        context = self._context
        if not (context.train.dataset.binned or self._plan.working_set):
            raise DataError(
                "XGBoost would find other bins for a DaskDMatrix on more workers, which would "
                "change the model. Use a DaskQuantileDMatrix."
            )
        holders = block_holders(self._attempt, context.datasets)
        absent = absent_blocks(planned_needs(context, self._plan), holders)
        unsaved = [d for d, keys in absent.items() if not keys <= d.table.files.keys()]
        if not all(dataset.table.is_persisted for dataset in unsaved):
            raise BudgetError(
                "The source would have to be read again, because the workers have not kept its "
                "rows. They do if boost.disk.directory is not on tmpfs, and has room for twice the "
                "raw rows."
            )


def _usable_ranks(attempt: FitAttempt) -> list[WorkerResources]:
    ranks = attempt.session.possible_ranks()
    check_nccl_is_private(ranks)
    return ranks
