"""The cluster that a command runs on."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import dask
from click import ClickException
from dask.utils import parse_timedelta
from distributed import Client

from dask_boost import config


@dataclass(frozen=True)
class Cluster:
    scheduler: str | None
    scheduler_file: str | None
    workers: int | None
    memory_limit: str | None

    def connect(self) -> Client:
        # Dask logs what the command goes on to report in a line.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        if self.scheduler and self.scheduler_file:
            raise ClickException("Give --scheduler or --scheduler-file, not both.")
        if not (
            self.scheduler or self.scheduler_file or dask.config.get("scheduler-address", None)
        ):
            # One worker with all the threads holds the histograms only once.
            return Client(
                n_workers=self.workers or 1,
                memory_limit=self.memory_limit or "auto",
                host="127.0.0.1",
                dashboard_address=None,
                silence_logs=logging.CRITICAL,
            )
        if self.memory_limit:
            raise ClickException("--memory-limit is for a local cluster. Give it to `dask worker`.")
        if self.scheduler_file:
            _wait_for(Path(self.scheduler_file))
        client = Client(self.scheduler, scheduler_file=self.scheduler_file)
        client.wait_for_workers(self.workers or 1, timeout=config.seconds("wait-for-workers"))
        return client


def _wait_for(file: Path) -> None:
    """A batch script may start the scheduler just before us. Dask would wait for ever."""
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    deadline = time.monotonic() + seconds
    while not file.exists():
        if time.monotonic() > deadline:
            raise ClickException(
                f"{file} has not appeared in {seconds:g} s. Start `dask scheduler` with that "
                "--scheduler-file."
            )
        time.sleep(0.1)
