"""Measures this process the way Dask does: by its resident set."""

from __future__ import annotations

import functools
import os
import threading

import psutil

_SAMPLE_SECONDS = 0.02


def resident() -> int:
    return _process(os.getpid()).memory_info().rss


_process = functools.cache(psutil.Process)


class PeakSampler:
    """Records the highest resident size in each phase, until stopped."""

    def __init__(self, phase: str) -> None:
        self.peaks: dict[str, int] = {}
        self._phase = phase
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dask-boost-memory", daemon=True)
        self._thread.start()

    def enter(self, phase: str) -> None:
        self._sample()
        self._phase = phase
        self._sample()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        phase = self._phase
        self.peaks[phase] = max(self.peaks.get(phase, 0), resident())
