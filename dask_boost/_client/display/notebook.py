"""Shows progress in a notebook, as one output with a line for each phase.

It is plain HTML and no widget, so a notebook that is saved keeps it, even if it is not trusted.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from dask_boost import _views
from dask_boost._client.display.bars import COUNTS, QUICK_SECONDS, meter_options
from dask_boost._client.display.status import Status
from dask_boost._protocol.events import Ended, Event, PhaseFinished, PhaseProgress, Round


@dataclass
class _Line:
    """The latest step of one phase. A restart's step takes the place of the earlier one."""

    progress: PhaseProgress
    options: dict[str, Any]
    is_shown: bool
    label: str = ""
    text: str = ""
    start: float = field(default_factory=time.monotonic)

    def update(self, status: Status) -> None:
        progress, seconds = self.progress, time.monotonic() - self.start
        self.is_shown |= seconds >= QUICK_SECONDS
        self.label = status.label_of(progress)
        self.options["total"] = progress.total
        self.text = tqdm.format_meter(
            progress.done,
            elapsed=seconds,
            postfix=", ".join(status.latest_scores) if progress.phase == "boosting" else "",
            bar_format=COUNTS,
            **self.options,
        )


class NotebookProgress:
    """The listener that keeps a fit's output up to date."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._output: Any = None
        self._shown = ""

    def __call__(self, event: Event, status: Status) -> None:
        if isinstance(event, Round):
            return  # Rounds come in bunches, so draw once on the call that follows them.
        progress = status.progress
        if progress:
            line = self._lines.get(progress.phase)
            if line is None or line.progress is not progress:
                line = _Line(progress, meter_options(progress), bool(line and line.is_shown))
                self._lines[progress.phase] = line
            if progress.is_open or isinstance(event, PhaseFinished | Ended):
                line.update(status)
        lines = [line for line in self._lines.values() if line.is_shown]
        error = status.ending.error if lines and status.ending else None
        notes = [note for note in (status.spilling, status.waiting, error) if note]
        if lines or notes or self._output:
            self._show(lines, notes)

    def _show(self, lines: list[_Line], notes: list[str]) -> None:
        from IPython.display import display  # Only a notebook has it.

        text = "\n".join([*(f"{line.label}: {line.text}" for line in lines), *notes])
        if text == self._shown:
            return
        self._shown = text
        html = _views.render("progress", lines=lines, notes=notes)
        bundle = {"text/html": html, "text/plain": text}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)
