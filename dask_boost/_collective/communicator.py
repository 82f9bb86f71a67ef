"""A rank's membership of XGBoost's communicator, from which it can always be freed."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
from distributed import get_worker
from distributed.comm import get_address_host
from xgboost import collective, config_context
from xgboost.core import XGBoostError

from dask_boost._collective import interrupt
from dask_boost._collective.interrupt import SocketWatcher
from dask_boost._collective.tracker import cause_in
from dask_boost._internals import COLLECTIVE_SOURCES, Descriptor, xgboost_sockets
from dask_boost._planning.devices import is_cuda
from dask_boost._protocol.leases import Interrupted, Unreachable
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import TrainingError

_CONNECT_SECONDS = 10
_LEAVE_SECONDS = 1
_INTERFACE = "NCCL_SOCKET_IFNAME"


@dataclass(frozen=True)
class CommunicatorSpec:
    """What every rank needs in order to join."""

    tracker: dict[str, Any]
    config: collective.Config
    timeout: float

    @contextlib.contextmanager
    def member(self, rank: int, agent: BoostWorkerPlugin, lease: str) -> Iterator[None]:
        """Any wait on the other ranks stops once the attempt ends, or a link stays silent."""
        worker, held = str(agent.worker.name), agent.check_lease(lease)
        ended, patience = held.ended, math.inf
        if is_cuda(held.device):
            follow_dask(agent.worker.address)
            patience = self.timeout / 2
        guarding = functools.partial(
            SocketWatcher, ended=ended, on_deadlock=agent.restart_deadlocked
        )
        context = collective.CommunicatorContext(**self._arguments(rank))
        links = self._join(context, worker, guarding)
        guard = guarding(lambda: links, self.timeout, patience=patience)
        interrupt.reset_on_close(links, True)
        try:
            with guard:
                yield
            interrupt.reset_on_close(links, False)  # The last message may still be on its way.
        except XGBoostError as error:
            if guard.silent_peer:
                raise Interrupted(
                    f"The link from worker {worker} to {guard.silent_peer} was silent for "
                    "boost.worker-timeout."
                ) from None
            if "NCCL" in str(error) and not ended.is_set():
                raise failure(error, worker) from None
            if ended.is_set() or re.search(rf"\[{COLLECTIVE_SOURCES}", str(error)):
                raise Interrupted(f"Worker {worker} lost a peer: {cause_in(error)}") from None
            raise
        finally:
            try:
                with guarding(_opened_from_now(), self.timeout, grace=_LEAVE_SECONDS):
                    context.__exit__()
            except XGBoostError:
                # That must hide no error of the user's, nor leave a thread of XGBoost's listening.
                interrupt.sever(links)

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
        guarding: Callable[..., SocketWatcher],
    ) -> set[Descriptor]:
        port = int(context.args.get("dmlc_worker_port") or 0)
        interrupt.wait_for_port(port)
        opened = _opened_from_now()
        try:
            # The threads that this starts keep that verbosity. They would log each lost peer.
            with guarding(opened, min(self.timeout, _CONNECT_SECONDS)), config_context(verbosity=0):
                context.__enter__()
        except XGBoostError as error:
            interrupt.sever(opened())
            raise self._failure_to_join(error, worker, port) from None
        return opened()

    def _failure_to_join(self, error: XGBoostError, worker: str, port: int) -> TrainingError:
        if target := re.search(r"Failed to connect to (\S+:\d+)", str(error)):
            what = "tracker" if "connect to the tracker" in str(error) else "port of another worker"
            return Unreachable(
                f"Worker {worker} cannot reach XGBoost's {what} at {target[1]}. Allow TCP between "
                "the workers, or name open ports in coll_cfg."
            )
        if port and "bind" in str(error):
            return TrainingError(
                f"Worker {worker} cannot listen on port {port}: {cause_in(error)} Give worker_port "
                "in coll_cfg a free port, and another for each worker on a host."
            )
        return Interrupted(f"Worker {worker} could not join the others: {cause_in(error)}")


def _opened_from_now() -> Callable[[], set[Descriptor]]:
    before = xgboost_sockets()
    return lambda: xgboost_sockets() - before


def follow_dask(address: str) -> None:
    """Left to itself, NCCL may choose an interface that leads nowhere. It reads this only once."""
    host = get_address_host(address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == host for own in addresses):
            os.environ.setdefault(_INTERFACE, f"={name}")


def failure(error: Exception, worker: str) -> Unreachable:
    """If it turns out that a peer was lost, the fit restarts as after any interruption."""
    said = next((line for line in str(error).splitlines() if "NCCL" in line), cause_in(error))
    return Unreachable(
        f"NCCL failed on worker {worker}, with {_INTERFACE}={os.environ.get(_INTERFACE, '')}: "
        f"{said.rpartition(']: ')[2].strip()} Start the workers with NCCL_DEBUG=INFO to see why. "
        f"The usual causes are another interface in {_INTERFACE}, closed ports between hosts, and "
        "a container with too small a /dev/shm."
    )


class CommunicatorContext(collective.CommunicatorContext):
    """Joins XGBoost's communicator from a Dask task of your own, with a tracker's ``worker_args``.

    With ``sortby="task"`` on the tracker, ranks follow the workers' names.
    """

    def __init__(self, **args: Any) -> None:
        worker = get_worker()
        if "dmlc_task_id" not in map(str.lower, args):
            args["dmlc_task_id"] = f"{worker.name!s:0>8} {worker.address}"
        super().__init__(**args)
