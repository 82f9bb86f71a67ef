"""What ``dask boost check`` finds out on a worker. ``client.run`` calls these functions."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xgboost
from distributed import Worker

from dask_boost._config import Limits
from dask_boost._protocol import rpc
from dask_boost._worker import process
from dask_boost._worker.disk import Disk, is_in_memory, mount_of
from dask_boost._worker.plugin import BoostWorkerPlugin


@dataclass(frozen=True)
class Inspection:
    """A worker's idle memory, its spill folder, and what its XGBoost is built with."""

    resident: int
    folder: str
    free: int
    file_system: str
    is_in_memory: bool
    spins: bool
    """Whether the kernel calls the device rotational, as it does some virtual ones too."""
    build: str
    has_nvidia_driver: bool


def inspect(limits: Limits, dask_worker: Worker) -> Inspection:
    """Describe this worker. Raises if it cannot write to its spill folder."""
    folder = Disk(str(dask_worker.name), dask_worker.local_directory).directory(limits)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"0")
    number, info = folder.stat().st_dev, xgboost.build_info()
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")
    # A partition has the flag in the folder of its disk.
    flags = [device / step / "queue/rotational" for step in (".", "..")]
    parts = {name: info.get(f"{name}_VERSION") for name in ("CUDA", "NCCL")}
    return Inspection(
        process.resident(),
        str(folder),
        shutil.disk_usage(folder).free,
        mount_of(folder)[1],
        is_in_memory(folder),
        any(flag.exists() and flag.read_text().strip() == "1" for flag in flags),
        " and ".join(
            f"{name} {'.'.join(map(str, version))}" if version else f"no {name}"
            for name, version in parts.items()
        ),
        Path("/dev/nvidiactl").exists(),
    )


async def unreachable(
    peers: Mapping[str, Sequence[str]], seconds: float, dask_worker: Worker
) -> list[str]:
    """Return those of this worker's ``peers`` that do not answer it within so many seconds."""
    call, to_ask = rpc.Call(BoostWorkerPlugin.shard_tokens, []), peers[dask_worker.address]
    sending = (asyncio.wait_for(rpc.send(dask_worker, peer, call), seconds) for peer in to_ask)
    replies = await asyncio.gather(*sending, return_exceptions=True)
    return [
        peer for peer, reply in zip(to_ask, replies, strict=True) if isinstance(reply, Exception)
    ]
