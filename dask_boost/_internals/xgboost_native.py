"""XGBoost's messages, sockets, handshake and private attributes."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import json
import os
import re
import stat
import struct
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import xgboost.core
from xgboost import Booster, XGBModel
from xgboost.callback import EarlyStopping

from dask_boost import _xgboost_version

# XGBoost's messages. It has one class of error, so only the text tells what went wrong.

_COLLECTIVE_SOURCES = r"(socket|comm|loop|allreduce|allgather|broadcast|poll_utils)\.(cc|h):"
LOST_PEER = re.compile(rf"\[{_COLLECTIVE_SOURCES}")
"""Matches an error from the communicator, by the C++ files that raise such errors."""
FAILED_TO_CONNECT = re.compile(r"Failed to connect to (\S+:\d+)")
"""Matches an error in joining the communicator, and captures the address that was tried."""
FAILED_TO_LISTEN = re.compile("bind")
NCCL_FAILED = re.compile(".*NCCL.*")
"""Matches the line of an error in which XGBoost quotes NCCL."""
GPU_IS_FULL = re.compile("Memory allocation error|cudaErrorMemoryAllocation|out_of_memory")
"""Matches XGBoost's error, CUDA's, and that of RMM, which CuPy uses once cuDF is imported."""
LOGGED_WARNING = re.compile(r"WARNING: \S+:\d+:(.*)", re.DOTALL)
"""Matches a warning in XGBoost's log, and captures its text."""
LOGGED_NOISE = re.compile(rf"\] (Task \w+ got rank|Rank) \d+$|Empty dataset|/{_COLLECTIVE_SOURCES}")
"""Matches what a user need not see: rank numbers, a rank with no rows of an eval set, and lost
peers, which a fit reports in its own words."""


def cause_in(error: Exception | str) -> str:
    """Return the root cause in an XGBoost error, without its source location and stack."""
    lines = str(error).partition("Stack trace")[0].strip().splitlines()
    return lines[-1].rpartition("]: ")[2].strip()


# XGBoost

Descriptor = tuple[int, int]
"""A file descriptor and its inode, which tells it from a later one with the same number."""


def xgboost_sockets() -> set[Descriptor]:
    """Return the process's inheritable sockets. XGBoost's are inheritable, and Python's are not."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(number) if os.get_inheritable(number) else None
            if status and stat.S_ISSOCK(status.st_mode):
                found.add((number, status.st_ino))
    return found


async def answer_as_tracker(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    task_id: str,
    start: Callable[[int, int], Awaitable[tuple[int, list[tuple[str, int]]]]],
) -> None:
    """Answer one call of the rank with this task id, as in XGBoost's ``collective/protocol.h``.

    ``start`` is given the rank's port and its error port. It returns the rank's number, and the
    addresses of all ranks.
    """
    length = struct.Struct("i")

    async def receive(most_bytes: int) -> Any:
        (nbytes,) = length.unpack(await reader.readexactly(length.size))
        return json.loads(await reader.readexactly(min(nbytes, most_bytes)))

    def send(**message: Any) -> None:
        text = json.dumps(message).encode()
        writer.write(length.pack(len(text)) + text)

    writer.write(await reader.readexactly(length.size))  # Both sides send one magic number.
    if (await receive(most_bytes=1000))["task_id"] != task_id:
        return
    command = await receive(most_bytes=sys.maxsize)
    if "port" in command:
        rank, addresses = await start(command["port"], command["error_port"])
        next_rank = (rank + 1) % len(addresses)
        host, port = addresses[next_rank]
        send(world_size=len(addresses))
        send(rank=next_rank, host=host, port=port)
    elif "msg" in command:
        print(command["msg"], flush=True)


@contextlib.contextmanager
def xgboost_logging_to(receive: Callable[[str], None]) -> Iterator[None]:
    """Pass what XGBoost logs on this thread to ``receive``.

    This is only a comfort, so if XGBoost lacks the hook it goes on logging as it likes.
    """
    library: Any = getattr(xgboost.core, "_LIB", None)
    if not (hasattr(library, "XGBRegisterLogCallback") and hasattr(library, "callback")):
        yield
        return
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(
        lambda message: receive(message.decode(errors="replace"))
    )
    library.XGBRegisterLogCallback(callback)
    try:
        yield
    finally:
        library.XGBRegisterLogCallback(library.callback)


def min_delta(stopper: EarlyStopping) -> float:
    """Return the ``min_delta`` that the callback was made with."""
    return stopper._min_delta


def set_booster(estimator: XGBModel, booster: Booster) -> None:
    """Set what ``get_booster`` returns. ``load_model`` would also overwrite the parameters."""
    estimator._Booster = booster


def seed_after_rounds(seed: int, rounds: int) -> int:
    """Return a seed under which a booster draws as if it had so many more rounds.

    With ``seed_per_iteration``, XGBoost seeds 32 bits with 127 times ``seed`` plus the booster's
    rounds. XGBoost 3.2 adds the number that is given to ``update`` instead.
    """
    if not rounds or not _xgboost_version.SEEDS_BY_OWN_ROUNDS:
        return seed
    return (seed + rounds * pow(127, -1, 2**32)) % 2**32
