"""Keeps our work on a worker to its threads: all of them, and no more."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from dask_boost._blocks import gpu

T = TypeVar("T")
R = TypeVar("R")


class ThreadBudget:
    """Shares a worker's threads among our tasks, of which Dask may start more than it has cores."""

    def __init__(self, size: int, running_tasks: Callable[[], int]) -> None:
        self._size = size
        self._running_tasks = running_tasks
        self._taken = 0
        self._holders: dict[int, Callable[[], int]] = {}
        """The memory that each thread which holds one of ours needs."""
        self._changed = threading.Condition()

    def resize(self, size: int) -> None:
        """Change how many threads there are to share."""
        with self._changed:
            self._size = size
            self._changed.notify_all()

    @contextmanager
    def acquire_one(self, needed: Callable[[], int], room: Callable[[], int]) -> Iterator[None]:
        """Wait for one thread and for memory, and hold them.

        The bytes that all holders have ``needed`` must stay within ``room``, except that a caller
        never waits for memory when there is no holder.
        """

        def is_free() -> bool:
            wanted = self.needed_bytes() + needed()
            return not self._taken or (self._taken < self._size and wanted <= room())

        if threading.get_ident() in self._holders:
            yield  # A partition that we load may itself be a prediction of ours.
            return
        with self._changed:
            self._changed.wait_for(is_free)
            self._taken += 1
            self._holders[threading.get_ident()] = needed
        try:
            yield
        finally:
            with self._changed:
                del self._holders[threading.get_ident()]
            self._give_back(1)

    def needed_bytes(self) -> int:
        """Return the memory that all who hold a thread need between them."""
        with self._changed:
            return sum(holder() for holder in self._holders.values())

    @contextmanager
    def borrow_idle(self, wanted: int) -> Iterator[int]:
        """Hold idle threads beside the caller's own, and yield how many that makes in all."""
        with self._changed:
            busy = max(self._taken, self._running_tasks())
            extra = max(0, min(wanted - 1, self._size - busy))
            self._taken += extra
        try:
            yield 1 + extra
        finally:
            self._give_back(extra)

    @contextmanager
    def acquire_all(self) -> Iterator[None]:
        """Wait until no task holds a thread, and hold them all. No new task gets one meanwhile."""
        with self._changed:
            size = self._size
            self._taken += size
            self._changed.wait_for(lambda: not self._holders)
        try:
            yield
        finally:
            self._give_back(size)

    def _give_back(self, count: int) -> None:
        with self._changed:
            self._taken -= count
            self._changed.notify_all()


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Do as ``map`` does on several threads, with no more items in memory than threads."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "dask-boost", gpu.thread_initializer()) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            del item
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
