"""Runs steps on the workers under a lease, and after an interruption runs them again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from distributed import Client

from dask_boost._client.display.listeners import Listeners, RoundPrinter
from dask_boost._client.recovery import RECOVERABLE, Restarts, SnapshotChains
from dask_boost._client.resizing import Resizes
from dask_boost._input.row_column import RowColumn
from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.events import Draw, Ended, Event, Refused, Round, Snapshot, Title
from dask_boost._protocol.leases import Claim, LossReason
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._session.session import FitSession
from dask_boost._steps.context import FitContext
from dask_boost._steps.group_queries import group_queries
from dask_boost._steps.load import load, select_rows
from dask_boost._table.dataset import Dataset
from dask_boost.errors import BudgetError, TrainingError

T = TypeVar("T")


class Runner:
    """The lease, the attempts and the events of one call of ``train``, ``cv`` or ``evaluate``.

    The workers are those of the first of ``datasets``. ``snapshots`` is where rank 0's are added.
    """

    def __init__(
        self,
        client: Client,
        datasets: Sequence[Dataset],
        device: DeviceRequest,
        nthread: int | None,
        max_restarts: int,
        snapshots: SnapshotChains,
        printer: RoundPrinter,
        title: Title,
    ) -> None:
        self._datasets, self._snapshots = datasets, snapshots
        self.session = FitSession(client, _claim(client, datasets), device, nthread, self.emit)
        self.restarts = Restarts(self.session, max_restarts, snapshots)
        self.resizes = Resizes(self.session, self.restarts, snapshots)
        self.on_snapshot: Callable[[], None] = lambda: None
        self.for_listeners: Callable[[Event], Sequence[Event]] = lambda event: [event]
        """Is told of each event, and returns what the listeners are to be told."""
        self.listeners = Listeners.for_fit(self.session, printer, title)
        self.draws: dict[int, Draw] = {}
        """The samples of a working set, by their first round."""
        self._context: FitContext | None = None
        """The context of the latest attempt."""
        self._binned_before = {d for d in datasets if d.loaded and d.loaded.has_shards}
        self._has_finished_a_round = False

    def leased(self, work: Callable[[], T]) -> T:
        """Return the result of ``work``, which runs while the workers are held.

        They are released whatever happens. A context manager could not ensure that after Ctrl-C.
        """
        try:
            self.session.acquire()
            for dataset in self._datasets:
                dataset.share_original(self.session)
            result = work()
            self.restarts.finish_timing()
            self.resizes.finish_timing()
            self.emit(Ended(None))
            self.session.release()
        except BaseException as error:
            if isinstance(error, BudgetError):
                self.emit(Refused(str(error), error._plan))
            # Only its kind: the dashboard is open to all, and a message may quote the data.
            self.emit(Ended(f"It ended with {type(error).__name__}."))
            self._free_what_is_useless(error)
            raise
        finally:
            self.session.release()  # Also if Ctrl-C has cut the first call short.
        return result

    def run(self, new_context: Callable[[], FitContext], steps: Callable[[FitContext], T]) -> T:
        """Do as ``attempt``, under a lease of its own."""
        return self.leased(lambda: self.attempt(new_context, steps))

    def attempt(self, new_context: Callable[[], FitContext], steps: Callable[[FitContext], T]) -> T:
        """Return what ``steps`` does in the first attempt that is not interrupted.

        Each step skips what the workers still hold from an earlier attempt or fit.
        """
        while True:
            context = self._context = new_context()
            context.prefers_disk, self._has_finished_a_round = self.restarts.prefers_disk, False
            try:
                with self.session.attempt(may_restart=self.restarts.has_more):
                    self.resizes.on_attempt()
                    result = steps(context)
                self.resizes.keep_workers_if_fixed()
                return result
            except RECOVERABLE as error:
                if not self.resizes.goes_on_after(error):
                    self.restarts.retry_or_raise(error, context)

    def emit(self, event: Event | Snapshot) -> None:
        """Take an event from a worker or from a step. All of a fit's events pass through here."""
        if isinstance(event, Snapshot):
            self._snapshots.add(event)
            return self.on_snapshot()
        if isinstance(event, Draw):
            self.draws[event.round] = event
        elif isinstance(event, Round):
            self._has_finished_a_round = True
            self.restarts.finish_timing()
            self.resizes.on_round(event.number)
        for shown in self.for_listeners(event):
            self.listeners.emit(shown)

    def _free_what_is_useless(self, error: BaseException) -> None:
        """After a failure, free only what the next fit could not use or has no room for."""
        if (context := self._context) is None:
            return  # Another fit may be using the matrices.
        lacks_memory = isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
        lacks_memory |= any(w.reason is LossReason.OUT_OF_MEMORY for w in self.session.lost)
        # XGBoost sketches a DaskDMatrix with all ranks in the first round. If the connections were
        # broken just then, only some ranks may have the result, and would go on without the others.
        was_cut_short = isinstance(error, TrainingError) or not isinstance(error, Exception)
        may_be_half_sketched = (
            was_cut_short and context.phase == "boosting" and not self._has_finished_a_round
        )
        for dataset in self._datasets:
            if (
                not dataset.is_read
                or (lacks_memory and dataset not in self._binned_before)
                or (
                    may_be_half_sketched and dataset is context.train.dataset and not dataset.binned
                )
            ):
                with contextlib.suppress(Exception):
                    dataset.free(wait=not self.session.is_cut_off)


def read(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Run the steps after which the rows of the context's matrices are known."""
    load(context, columns)
    group_queries(context)
    select_rows(context, columns)


def _claim(client: Client, datasets: Sequence[Dataset]) -> Claim:
    """Return the workers and matrices that the fit needs to itself."""
    connection.register_plugin(client)
    first = datasets[0]
    if isinstance(first.workers, tuple):
        first.workers = connection.call(
            client, Call(BoostSchedulerPlugin.worker_names, first.workers)
        )
    workers = None if first.workers is None else frozenset(first.workers)
    return Claim(workers, frozenset(dataset.claim_id for dataset in datasets))
