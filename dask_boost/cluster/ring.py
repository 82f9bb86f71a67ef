"""A rank's membership of XGBoost's communicator, from which it can always be freed."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from xgboost import collective, config_context
from xgboost.core import XGBoostError

from dask_boost._internals import Descriptor, xgboost_sockets
from dask_boost.cluster import nccl, sockets
from dask_boost.cluster.agent import Agent
from dask_boost.cluster.failures import Interrupted, Unreachable
from dask_boost.cluster.guard import Guard
from dask_boost.cluster.tracker import cause_in
from dask_boost.cluster.xgboost_log import COLLECTIVE_SOURCES
from dask_boost.errors import TrainingError
from dask_boost.planning.devices import is_cuda

_CONNECT_SECONDS = 10
_LEAVE_SECONDS = 1


@dataclass(frozen=True)
class Ring:
    """What every rank needs in order to join."""

    tracker: dict[str, Any]
    config: collective.Config
    timeout: float

    @contextlib.contextmanager
    def member(self, rank: int, agent: Agent, lease: str) -> Iterator[None]:
        """Any wait on the other ranks stops once the attempt ends, or a link stays silent."""
        worker, held = str(agent.worker.name), agent.check_lease(lease)
        ended, patience = held.ended, math.inf
        if is_cuda(held.device):
            nccl.follow_dask(agent.worker.address)
            patience = self.timeout / 2
        guarding = functools.partial(Guard, ended=ended, on_deadlock=agent.restart_deadlocked)
        context = collective.CommunicatorContext(**self._arguments(rank))
        links = self._join(context, worker, guarding)
        guard = guarding(lambda: links, self.timeout, patience=patience)
        sockets.reset_on_close(links, True)
        try:
            with guard:
                yield
            sockets.reset_on_close(links, False)  # The last message may still be on its way.
        except XGBoostError as error:
            if guard.silent_peer:
                raise Interrupted(
                    f"The link from worker {worker} to {guard.silent_peer} was silent for "
                    "boost.worker-timeout."
                ) from None
            if "NCCL" in str(error) and not ended.is_set():
                raise nccl.failure(error, worker) from None
            if ended.is_set() or re.search(rf"\[{COLLECTIVE_SOURCES}", str(error)):
                raise Interrupted(f"Worker {worker} lost a peer: {cause_in(error)}") from None
            raise
        finally:
            try:
                with guarding(_opened_from_now(), self.timeout, grace=_LEAVE_SECONDS):
                    context.__exit__()
            except XGBoostError:
                # That must hide no error of the user's, nor leave a thread of XGBoost's listening.
                sockets.sever(links)

    def _arguments(self, rank: int) -> dict[str, Any]:
        # Ranks follow the task ids, sorted as text. XGBoost's retries would only delay a restart.
        own: dict[str, Any] = {"dmlc_task_id": f"{rank:08}", "dmlc_retry": 1}
        arguments = self.config.get_comm_config(self.tracker | own)
        if getattr(self.config, "worker_port", None) is not None:  # XGBoost 3.2 has none.
            arguments = self.config.update_worker_args(arguments)
        return arguments

    def _join(
        self, context: collective.CommunicatorContext, worker: str, guarding: Callable[..., Guard]
    ) -> set[Descriptor]:
        port = int(context.args.get("dmlc_worker_port") or 0)
        sockets.wait_for_port(port)
        opened = _opened_from_now()
        try:
            # The threads that this starts keep that verbosity. They would log each lost peer.
            with guarding(opened, min(self.timeout, _CONNECT_SECONDS)), config_context(verbosity=0):
                context.__enter__()
        except XGBoostError as error:
            sockets.sever(opened())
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
