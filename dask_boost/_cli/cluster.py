"""Connects a command to an existing cluster, or starts a local one for it."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask
from click import ClickException
from dask.utils import format_bytes, parse_bytes, parse_timedelta
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_boost import _config

_LEAST_MEMORY = 2**29
"""The smallest memory limit for a local worker.

With less, Dask may pause a worker for its imports alone, and never resume it.
"""


@dataclass(frozen=True)
class Cluster:
    """The command-line options that say which cluster to use."""

    scheduler: str | None
    scheduler_file: str | None
    workers: int | None
    memory_limit: str | None

    @contextmanager
    def connect(self) -> Iterator[Client]:
        """Connect to the cluster that the options or Dask's settings name, or start one."""
        # The command reports each error in one line, so Dask need not log it as well.
        for name in ("asyncio", "distributed"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        if self.scheduler and self.scheduler_file:
            raise ClickException("Give --scheduler or --scheduler-file, not both.")
        if not (
            self.scheduler or self.scheduler_file or dask.config.get("scheduler-address", None)
        ):
            with self._start() as client:
                yield client
            return
        if self.memory_limit:
            raise ClickException(
                "--memory-limit is for a local cluster. On another, give it to `dask worker`."
            )
        if self.scheduler_file:
            _wait_for(Path(self.scheduler_file))
        with Client(self.scheduler, scheduler_file=self.scheduler_file) as client:
            client.wait_for_workers(self.workers or 1, timeout=_config.seconds("wait-for-workers"))
            yield client

    def _start(self) -> Client:
        """Start a local cluster and return its client.

        The default is one worker with all the threads, which holds the histograms only once.
        """
        workers = self.workers or 1
        limit = parse_bytes(self.memory_limit) if self.memory_limit else MEMORY_LIMIT // workers
        if limit < _LEAST_MEMORY:
            raise ClickException(
                f"A worker would have {format_bytes(limit)}, and needs "
                f"{format_bytes(_LEAST_MEMORY)}. Raise --memory-limit, or lower --workers."
            )
        client = Client(
            n_workers=workers,
            memory_limit=limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        client.run(_ignore_ctrl_c)
        return client


def _ignore_ctrl_c() -> None:
    """Make a worker ignore Ctrl-C, which a terminal sends to it too. The client shuts it down."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _wait_for(file: Path) -> None:
    """Wait for the scheduler file to appear, for at most Dask's connect timeout.

    A batch script may start the scheduler just before this command. Dask would wait for ever.
    """
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    deadline = time.monotonic() + seconds
    while not file.exists():
        if time.monotonic() > deadline:
            raise ClickException(
                f"{file} has not appeared in {seconds:g} s. Start `dask scheduler` with that "
                "--scheduler-file."
            )
        time.sleep(0.1)
