"""Keeps our work on a worker to its threads: all of them, and no more."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ThreadBudget:
    """Shares a worker's threads among our tasks, of which Dask may start more than it has cores."""

    def __init__(self, size: int, running_tasks: Callable[[], int]) -> None:
        self._size = size
        self._running_tasks = running_tasks
        self._taken = 0
        self._holders: set[int] = set()
        self._changed = threading.Condition()

    def resize(self, size: int) -> None:
        """Change how many threads there are to share."""
        with self._changed:
            self._size = size
            self._changed.notify_all()

    @contextmanager
    def acquire_one(self, most_at_once: Callable[[], int] | None = None) -> Iterator[None]:
        """Wait for one thread, and hold it.

        ``most_at_once`` returns how many callers there is memory for. The first never waits.
        """
        if threading.get_ident() in self._holders:
            yield  # A partition that we load may itself be a prediction of ours.
            return
        with self._changed:
            self._changed.wait_for(
                lambda: self._taken < max(1, min(self._size, (most_at_once or self._all)()))
            )
            self._taken += 1
            self._holders.add(threading.get_ident())
        try:
            yield
        finally:
            self._holders.remove(threading.get_ident())
            self._give_back(1)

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
            self._taken += (size := self._size)
            self._changed.wait_for(lambda: not self._holders)
        try:
            yield
        finally:
            self._give_back(size)

    def _all(self) -> int:
        return self._size

    def _give_back(self, count: int) -> None:
        with self._changed:
            self._taken -= count
            self._changed.notify_all()


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Do as ``map`` does on several threads, with no more items in memory than threads."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "dask-boost") as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            del item
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
