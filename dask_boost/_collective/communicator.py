"""Joins XGBoost's communicator, and turns its failures into errors that name a cause."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
from distributed import Worker, get_worker
from distributed.comm import get_address_host, resolve_address
from xgboost import collective, config_context
from xgboost.core import XGBoostError

from dask_boost import _config, _xgboost_version
from dask_boost._collective import sockets
from dask_boost._collective.interrupt import DeadlockRule, SocketWatcher
from dask_boost._collective.sockets import Address
from dask_boost._collective.tls import TlsRelay
from dask_boost._collective.tracker import LocalTracker
from dask_boost._fault_points import fault_point
from dask_boost._internals import dask_servers, xgboost_native
from dask_boost._internals.xgboost_native import Descriptor, cause_in
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import CallsFromWorkers, FitSettings, Interrupted, Unreachable
from dask_boost.errors import DeviceError

_CONNECT_SECONDS = 10
_LEAVE_SECONDS = 1
_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


class CommunicatorContext(collective.CommunicatorContext):
    """A context in which a Dask task of your own is a rank of XGBoost's communicator.

    Parameters
    ----------
    **args
        The ``worker_args()`` of a tracker that you run. If that has ``sortby="task"``, ranks follow
        the workers' names.

    Examples
    --------
    >>> import xgboost
    >>> def rank_of_this_worker(args):
    ...     with dask_boost.CommunicatorContext(**args):
    ...         return xgboost.collective.get_rank()
    >>> workers = list(client.nthreads())
    >>> tracker = xgboost.RabitTracker(len(workers), "127.0.0.1", sortby="task")
    >>> tracker.start()
    >>> args = tracker.worker_args()
    >>> tasks = [client.submit(rank_of_this_worker, args, workers=w, pure=False) for w in workers]
    >>> sorted(client.gather(tasks))
    [0, 1]
    >>> tracker.wait_for()
    >>> tracker.free()
    """

    def __init__(self, **args: Any) -> None:
        worker = get_worker()
        if "dmlc_task_id" not in map(str.lower, args):
            args["dmlc_task_id"] = f"{worker.name!s:0>8} {worker.address}"
        super().__init__(**args)


@dataclass(frozen=True)
class CommunicatorSpec:
    """What every rank of an attempt needs in order to join the communicator."""

    workers: Sequence[str]
    """The ranks' Dask addresses, in order."""
    config: collective.Config


def uses_tls(workers: Sequence[str]) -> bool:
    """Whether Dask encrypts its connections to workers with these addresses."""
    return any(address.startswith(("tls://", "wss://")) for address in workers)


class Communicator:
    """One worker's part in a communicator.

    Its waits end with ``Interrupted`` when ``ended`` is set or a link dies. If one cannot be ended,
    ``on_deadlock`` is called.
    """

    def __init__(
        self,
        spec: CommunicatorSpec,
        attempt_id: str,
        settings: FitSettings,
        worker: Worker,
        ended: threading.Event,
        on_deadlock: Callable[[], None],
        *,
        on_gpu: bool,
    ) -> None:
        self._spec, self._worker, self._ended, self._on_gpu = spec, worker, ended, on_gpu
        self._attempt_id, self._timeout, self._ports = attempt_id, settings.timeout, settings.ports
        self._rank = spec.workers.index(worker.address)
        self._deadlock = DeadlockRule(self._timeout / 2, on_gpu, on_deadlock)
        self._loop = dask_servers.event_loop(worker)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Make the calling thread a rank."""
        # A rank's port is open only while it joins, so none starts before all are ready.
        self._wait_for_all("ready")
        fault_point("joining")
        with contextlib.ExitStack() as stack:
            tracker = self._join(stack)
            self._wait_for_all("joined")
            links, relay = sockets.with_an_end_at(tracker.ranks), None
            sockets.reset_on_close(links)
            if uses_tls(self._spec.workers):
                relay = TlsRelay(self._worker.security, tracker.ranks)
                links = stack.enter_context(relay).descriptors
                self._wait_for_all("encrypted")
            with self._watching(links, relay):
                yield
            self._wait_for_all("done")  # Or else a reset could overtake the last message.

    def _join(self, stack: contextlib.ExitStack) -> LocalTracker:
        """Connect to the other ranks, until ``stack`` is closed."""

        async def exchange(address: Address) -> list[Address]:
            addresses = await self._meet("listening", address)
            # XGBoost may take a stray connection for a rank's, and wait for it to speak.
            watcher.give_up_in(self._timeout + 1)
            return addresses

        def waited_on() -> set[Descriptor]:
            addresses = [tracker.address, *tracker.ranks]
            return sockets.with_an_end_at(addresses) | sockets.connecting_to(addresses)

        host = _ip_address(self._worker.address)
        tracker = stack.enter_context(LocalTracker(self._loop, self._rank, host, exchange))
        silence = min(self._timeout, _CONNECT_SECONDS)
        watcher = SocketWatcher(waited_on, silence, self._ended, self._deadlock)
        try:
            # The threads that this starts keep the verbosity. They would log each lost peer.
            with watcher, config_context(verbosity=0):
                self._init_on_a_free_port(tracker)
        except XGBoostError as error:
            raise self._failure_to_join(error, tracker, watcher) from None
        stack.callback(self._leave, tracker)
        return tracker

    def _init_on_a_free_port(self, tracker: LocalTracker) -> None:
        config, ports = self._spec.config, self._ports
        # XGBoost's retries would only delay a restart.
        arguments = config.get_comm_config(tracker.arguments | {"dmlc_retry": 1})
        if _xgboost_version.HAS_WORKER_PORT and config.worker_port is not None:
            ports = [int(config.update_worker_args({})["dmlc_worker_port"] or 0)]
        for port in ports:
            try:
                collective.CommunicatorContext(**arguments, dmlc_worker_port=port).__enter__()
                return
            except XGBoostError as error:
                if not (port and xgboost_native.FAILED_TO_LISTEN.search(str(error))):
                    raise
                cause = cause_in(error)
        which = f"port {ports[0]}" if len(ports) == 1 else f"ports {ports[0]} to {ports[-1]}"
        raise Unreachable(
            f"Worker {self._worker.name} cannot listen on {which}: {cause} Each worker on a host "
            "needs a free port of its own. Give boost.worker-port a range, such as '9092:9099', "
            "or worker_port in coll_cfg a function.",
            [self._worker.address],
        )

    def _failure_to_join(
        self, error: XGBoostError, tracker: LocalTracker, watcher: SocketWatcher
    ) -> Interrupted:
        name, target = self._worker.name, xgboost_native.FAILED_TO_CONNECT.search(str(error))
        for worker, (host, port) in zip(self._spec.workers, tracker.ranks, strict=False):
            if target and target[1] == f"{host}:{port}" and not self._ended.is_set():
                return Unreachable(
                    f"Worker {name} cannot reach XGBoost's port of another worker at {target[1]}. "
                    "Allow TCP between the workers, or set boost.worker-port to an open port.",
                    [self._worker.address, worker],
                    # A refusal may only mean that the other rank has just failed.
                    is_lasting=watcher.has_severed,
                )
        cause = tracker.error or cause_in(error)
        return Interrupted(f"Worker {name} could not join the others: {cause}")

    @contextlib.contextmanager
    def _watching(self, links: set[Descriptor], relay: TlsRelay | None) -> Iterator[None]:
        """End any wait on the links that would last for ever, and explain XGBoost's error."""
        watcher = SocketWatcher(lambda: links, self._timeout, self._ended, self._deadlock)
        name = self._worker.name
        try:
            with watcher, contextlib.ExitStack() as on_failure:
                if self._on_gpu:  # NCCL lets no rank leave alone, so the others must fail too.
                    on_failure.callback(sockets.sever, links)
                yield
                on_failure.pop_all()
        except XGBoostError as error:
            if watcher.silent_peer:
                raise Interrupted(
                    f"The link from worker {name} to {watcher.silent_peer} was silent for "
                    "boost.worker-timeout."
                ) from None
            if relay and relay.error:
                raise Unreachable(
                    f"TLS failed between worker {name} and another: {relay.error}. Each worker's "
                    "certificate must be signed by the cluster's authority.",
                    [self._worker.address],
                    is_lasting=False,
                ) from None
            if xgboost_native.NCCL_FAILED.search(str(error)) and not self._ended.is_set():
                raise nccl_failure(error, str(name)) from None
            if self._ended.is_set() or xgboost_native.LOST_PEER.search(str(error)):
                raise Interrupted(
                    f"Worker {name} lost a peer, so this attempt ends: {cause_in(error)}"
                ) from None
            raise

    def _leave(self, tracker: LocalTracker) -> None:
        fault_point("leaving")
        watcher = SocketWatcher(
            lambda: sockets.with_an_end_at([tracker.address]),
            self._timeout,
            self._ended,
            self._deadlock,
            grace=_LEAVE_SECONDS,
        )
        if self._on_gpu:  # Leaving waits in NCCL for all ranks, which may be waiting for this one.
            watcher.give_up_in(self._timeout / 2)
        # XGBoost's last step is to call its own error port, and fails because that is closed.
        with watcher, config_context(verbosity=0), contextlib.suppress(XGBoostError):
            collective.finalize()

    def _wait_for_all(self, stage: str) -> None:
        """Return once every rank has come to this stage."""

        def check_not_ended() -> None:
            if self._ended.is_set():
                raise Interrupted(f"The fit no longer holds worker {self._worker.name}.")

        rpc.wait_for(self._meet(stage, None), self._worker, check_not_ended)

    async def _meet(self, stage: str, value: Any) -> list[Any]:
        """Return the value of every rank, once all have come to this stage."""
        call = rpc.Call(CallsFromWorkers.meet, self._attempt_id, stage, self._rank, value)
        try:
            return (await rpc.send_to_scheduler(self._worker, call, self._timeout)).result()
        except OSError as error:
            name = self._worker.name
            raise Interrupted(f"Worker {name} cannot reach the scheduler: {error}.") from None


def _ip_address(dask_address: str) -> str:
    if dask_address.startswith("inproc://"):
        return "127.0.0.1"
    return get_address_host(resolve_address(dask_address))


def check_nccl_is_private(ranks: Sequence[WorkerResources]) -> None:
    """Raise if ranks on GPUs would exchange in plain text what their cluster keeps encrypted."""
    addresses = [rank.address for rank in ranks if rank.gpu]
    is_exposed = uses_tls(addresses) and len(set(map(get_address_host, addresses))) > 1
    if is_exposed and not _config.flag("gpu.allow-unencrypted"):
        raise DeviceError(
            "This cluster uses TLS, but GPUs on several hosts exchange histograms and labels "
            "through NCCL, which cannot be encrypted. Give the matrix the workers of one host, "
            "set device='cpu', or accept that with the setting boost.gpu.allow-unencrypted."
        )


def use_dask_interface_for_nccl(address: str) -> None:
    """Point NCCL at the network interface of a worker's address, unless the user has chosen one.

    Left to itself, NCCL may choose an interface that leads nowhere. It reads the setting only once.
    """
    host = get_address_host(address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(interface.address == host for interface in addresses):
            os.environ.setdefault(_NCCL_INTERFACE, f"={name}")


def nccl_failure(error: Exception, worker: str) -> Unreachable:
    """Return the error to raise when NCCL fails. If a peer proves lost, the fit still restarts."""
    line = xgboost_native.NCCL_FAILED.search(str(error))
    return Unreachable(
        f"NCCL failed on worker {worker}, with "
        f"{_NCCL_INTERFACE}={os.environ.get(_NCCL_INTERFACE, '')}: "
        f"{cause_in(line[0] if line else error)} Start the workers with NCCL_DEBUG=INFO to see "
        f"why. The usual causes are another interface in {_NCCL_INTERFACE}, closed ports between "
        "hosts, and a container with too small a /dev/shm."
    )
