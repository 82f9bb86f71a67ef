"""Shows progress: a bar for each phase in a terminal, or occasional lines in a log."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

from dask_boost._client.display.status import Status
from dask_boost._protocol.events import Event, PhaseProgress, Round

QUICK_SECONDS = 0.5
"""A phase that ends sooner is not shown, or a search over small fits would fill the screen."""
_LINE_SECONDS = 30
"""The interval between progress lines in a log."""
_COLUMNS_BEFORE_SCORES = 52
"""The terminal width that is kept for the bar and its counts. The label and scores get the rest."""
COUNTS = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"


class Bars:
    """A listener that shows a fit's current step as a progress bar, and says when workers spill."""

    def __init__(self) -> None:
        self._progress: PhaseProgress | None = None
        self._meter: _Meter | None = None
        self._spilling: str | None = None

    def __call__(self, event: Event, status: Status) -> None:
        if isinstance(event, Round):
            return  # Rounds come in bunches, so draw once on the call that follows them.
        if self._meter and self._progress:
            self._meter.show(self._progress, status)
            if self._progress is not status.progress or not self._progress.is_open:
                self._meter.close()
                self._meter = None
        if status.progress and status.progress is not self._progress:
            self._progress = status.progress
            self._meter = _Meter(status.progress, status)
        if status.spilling and status.spilling != self._spilling:
            self._spilling = status.spilling
            tqdm.write(status.spilling, sys.stderr)


def meter_options(progress: PhaseProgress) -> dict[str, Any]:
    """Return tqdm's arguments for a step that has just started."""
    return {
        "total": progress.total,
        "initial": progress.done,
        # The short unit leaves room for the scores.
        "unit": "it" if progress.phase == "boosting" else f" {progress.unit}",
        "unit_scale": progress.total >= 100_000,
    }


class _Meter:
    """The display of one step: a tqdm bar, or plain lines if stderr is not a terminal."""

    def __init__(self, progress: PhaseProgress, status: Status) -> None:
        self._options = meter_options(progress)
        self._label, self._done, self._scores = status.label_of(progress), progress.done, ""
        self._start = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=self._label,
            bar_format="{desc} |{bar}| " + COUNTS,
            disable=None,  # tqdm then disables the bar unless it writes to a terminal.
            delay=QUICK_SECONDS,
            miniters=0,
            smoothing=0,
            dynamic_ncols=True,
            **self._options,
        )
        self._is_plain = self._bar.disable

    def show(self, progress: PhaseProgress, status: Status) -> None:
        """Bring the display up to date with the step's progress and the latest scores."""
        more, self._done = progress.done - self._done, progress.done
        self._bar.total = self._options["total"] = progress.total
        self._label = status.label_of(progress)
        if progress.phase == "boosting":
            self._scores = self._as_many_as_fit(status.latest_scores)
        if not self._is_plain:
            self._bar.set_description_str(self._label, refresh=False)
            self._bar.set_postfix_str(self._scores, refresh=False)
            self._bar.update(more)
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._write_line()

    def close(self) -> None:
        """End the bar. In a log, write a last line if the step advanced and was not quick."""
        self._bar.close()
        has_moved = self._done > self._options["initial"]
        if self._is_plain and has_moved and time.monotonic() - self._start >= QUICK_SECONDS:
            self._write_line()

    def _as_many_as_fit(self, scores: list[str]) -> str:
        width = getattr(self._bar, "ncols", None)  # Only a terminal's is a number.
        taken = _COLUMNS_BEFORE_SCORES + len(self._label)
        room = width - taken if isinstance(width, int) else sys.maxsize
        while len(scores) > 1 and len(", ".join(scores)) > room:
            scores = scores[:-1]
        return ", ".join(scores)

    def _write_line(self) -> None:
        self._last_line = time.monotonic()
        line = self._bar.format_meter(
            self._done,
            elapsed=self._last_line - self._start,
            prefix=self._label,
            postfix=self._scores,
            bar_format="{desc}: {percentage:.0f}% " + COUNTS,
            **self._options,
        )
        print(line, file=sys.stderr, flush=True)
