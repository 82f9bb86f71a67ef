"""Joins XGBoost's communicator, and turns its failures into errors that name a cause."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
from distributed import get_worker
from distributed.comm import get_address_host
from xgboost import collective, config_context
from xgboost.core import XGBoostError

from dask_boost import _internals
from dask_boost._collective import interrupt
from dask_boost._collective.interrupt import DeadlockRule, SocketWatcher
from dask_boost._collective.tracker import TrackerArgs
from dask_boost._fault_points import fault_point
from dask_boost._internals import Descriptor, cause_in
from dask_boost._protocol.leases import Interrupted, Unreachable
from dask_boost.errors import TrainingError

_CONNECT_SECONDS = 10
_LEAVE_SECONDS = 1
_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


class CommunicatorContext(collective.CommunicatorContext):
    """Joins XGBoost's communicator from a Dask task of your own, with a tracker's ``worker_args``.

    With ``sortby="task"`` on the tracker, ranks follow the workers' names.
    """

    def __init__(self, **args: Any) -> None:
        worker = get_worker()
        if "dmlc_task_id" not in map(str.lower, args):
            args["dmlc_task_id"] = f"{worker.name!s:0>8} {worker.address}"
        super().__init__(**args)


@dataclass(frozen=True)
class CommunicatorSpec:
    """What every rank of an attempt needs in order to join the communicator."""

    tracker: TrackerArgs
    config: collective.Config
    timeout: float
    """``boost.worker-timeout``, in seconds."""

    @contextlib.contextmanager
    def joined(
        self,
        rank: int,
        worker: str,
        ended: threading.Event,
        on_deadlock: Callable[[], None],
        *,
        on_gpu: bool,
    ) -> Iterator[None]:
        """Make the calling thread a rank, whose waits end when ``ended`` is set or a link dies.

        Such a wait raises ``Interrupted``. If it cannot be ended, ``on_deadlock`` is called.
        ``worker`` is the name to use in messages.
        """
        deadlock = DeadlockRule(self.timeout / 2, on_gpu, on_deadlock)
        watching = functools.partial(SocketWatcher, ended=ended, deadlock=deadlock)
        fault_point("joining")
        context = collective.CommunicatorContext(**self._arguments(rank))
        ours = functools.partial(interrupt.used_in_joining, self.tracker["dmlc_tracker_port"])
        with interrupt.one_attempt_joining(self.tracker["dmlc_tracker_port"]):
            links, listeners = self._join(context, worker, watching, ours)
        watcher = watching(lambda: links, self.timeout)
        interrupt.reset_on_close(links, True)
        try:
            with watcher, contextlib.ExitStack() as on_failure:
                if on_gpu:  # NCCL lets no rank leave alone, so the others must fail too.
                    on_failure.callback(interrupt.sever, links)
                yield
                on_failure.pop_all()
            interrupt.reset_on_close(links, False)  # The last message may still be on its way.
        except XGBoostError as error:
            if watcher.silent_peer:
                raise Interrupted(
                    f"The link from worker {worker} to {watcher.silent_peer} was silent for "
                    "boost.worker-timeout."
                ) from None
            if _internals.NCCL_FAILED.search(str(error)) and not ended.is_set():
                raise nccl_failure(error, worker) from None
            if ended.is_set() or _internals.LOST_PEER.search(str(error)):
                raise Interrupted(
                    f"Worker {worker} lost a peer, so this attempt ends: {cause_in(error)}"
                ) from None
            raise
        finally:
            fault_point("leaving")
            try:
                # Leaving opens a new connection to the tracker, which may be gone.
                opened = interrupt.opened_from_now()
                # On a GPU it also waits in NCCL for all ranks, which may be waiting for this one.
                deadline = self.timeout / 2 if on_gpu else math.inf
                with watching(
                    opened, self.timeout, grace=_LEAVE_SECONDS, surely_ours=ours, deadline=deadline
                ):
                    context.__exit__()
            except XGBoostError:
                # That must hide no error of the user's, nor leave a thread of XGBoost's listening.
                interrupt.sever(links | listeners)

    def _arguments(self, rank: int) -> dict[str, Any]:
        # Ranks follow the task ids, sorted as text. XGBoost's retries would only delay a restart.
        own: dict[str, Any] = {"dmlc_task_id": f"{rank:08}", "dmlc_retry": 1}
        arguments = self.config.get_comm_config(self.tracker | own)
        if getattr(self.config, "worker_port", None) is not None:  # XGBoost 3.2 has none.
            arguments = self.config.update_worker_args(arguments)
        return arguments

    def _join(
        self,
        context: collective.CommunicatorContext,
        worker: str,
        watching: Callable[..., SocketWatcher],
        ours: Callable[[set[Descriptor]], set[Descriptor]],
    ) -> tuple[set[Descriptor], set[Descriptor]]:
        """Enter the context. Returns the links to other ranks, and XGBoost's other sockets."""
        port = int(context.args.get("dmlc_worker_port") or 0)
        interrupt.wait_for_port(port)
        opened = interrupt.opened_from_now()
        with watching(opened, min(self.timeout, _CONNECT_SECONDS), surely_ours=ours):
            try:
                # The threads that this starts keep the verbosity. They would log each lost peer.
                with config_context(verbosity=0), contextlib.ExitStack() as on_failure:
                    on_failure.enter_context(context)
                    links = interrupt.links_between_ranks(opened())
                    on_failure.pop_all()
            except XGBoostError as error:
                interrupt.sever(ours(opened()))
                raise _failure_to_join(error, worker, port) from None
        return links, ours(opened()) - links


def _failure_to_join(error: XGBoostError, worker: str, port: int) -> TrainingError:
    if target := _internals.FAILED_TO_CONNECT.search(str(error)):
        is_tracker = _internals.FAILED_TO_REACH_TRACKER.search(str(error))
        what = "tracker" if is_tracker else "port of another worker"
        return Unreachable(
            f"Worker {worker} cannot reach XGBoost's {what} at {target[1]}. Allow TCP between "
            "the workers, or name open ports in coll_cfg."
        )
    if port and _internals.FAILED_TO_LISTEN.search(str(error)):
        return TrainingError(
            f"Worker {worker} cannot listen on port {port}: {cause_in(error)} Give worker_port "
            "in coll_cfg a free port, and another for each worker on a host."
        )
    return Interrupted(f"Worker {worker} could not join the others: {cause_in(error)}")


def use_dask_interface_for_nccl(address: str) -> None:
    """Point NCCL at the network interface of a worker's address, unless the user has chosen one.

    Left to itself, NCCL may choose an interface that leads nowhere. It reads the setting only once.
    """
    host = get_address_host(address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == host for own in addresses):
            os.environ.setdefault(_NCCL_INTERFACE, f"={name}")


def nccl_failure(error: Exception, worker: str) -> Unreachable:
    """Return the error to raise when NCCL fails. If a peer proves lost, the fit still restarts."""
    line = _internals.NCCL_FAILED.search(str(error))
    return Unreachable(
        f"NCCL failed on worker {worker}, with "
        f"{_NCCL_INTERFACE}={os.environ.get(_NCCL_INTERFACE, '')}: "
        f"{cause_in(line[0] if line else error)} Start the workers with NCCL_DEBUG=INFO to see "
        f"why. The usual causes are another interface in {_NCCL_INTERFACE}, closed ports between "
        "hosts, and a container with too small a /dev/shm."
    )
