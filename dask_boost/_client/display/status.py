"""Adds up a fit's events into its current status."""

from __future__ import annotations

from dataclasses import dataclass, field

from dask.utils import format_bytes

from dask_boost._planning.plan import Plan
from dask_boost._protocol import events
from dask_boost._protocol.events import PhaseProgress


@dataclass
class Status:
    """Where a fit stands. Every listener is given the same one."""

    progress: PhaseProgress | None = None
    plan: Plan | None = None
    disk: dict[str, int] = field(default_factory=dict)
    """The size of each worker's spill files."""
    curves: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)
    """The scores by metric, eval set and round, so that a round which is redone counts once."""
    notices: list[str] = field(default_factory=list)
    spilling: str | None = None
    """A sentence that says what is being spilled to disk, if anything is."""
    waiting: str | None = None
    """A sentence that says what the fit is waiting for, while it does."""
    subject: events.Subject | None = None
    outcome: events.Outcome | None = None
    refusal: str | None = None
    ending: events.Ended | None = None

    def add(self, event: events.Event) -> None:
        match event:
            case events.PhaseStarted(phase, total, unit, done):
                self.progress = PhaseProgress(phase, total, unit, done)
            case events.DiskUsed(worker, nbytes):
                self.disk[worker] = nbytes
            case events.Advanced(_, phase, amount):
                if self.progress and self.progress.phase == phase:
                    self.progress.done = min(self.progress.total, self.progress.done + amount)
            case events.PhaseFinished() if self.progress:
                self.progress.done, self.progress.is_open = self.progress.total, False
            case events.Planned(plan):
                self.plan, self.spilling = plan, _spilling_in(plan) or self.spilling
            case events.Spilled(worker) if not self.spilling:
                self.spilling = f"Worker {worker} is spilling the rows it reads to disk."
            case events.Round(number, scores):
                self._add_round(number, scores)
            case events.Notice(text):
                self.notices.append(text)
            case events.Waiting(text):
                self.waiting = text
            case events.Subject():
                self.subject = event
            case events.Draw(first_round, rows):
                note = f"The sample since round {first_round:,} has {rows:,} rows."
                self.subject = events.Subject(f"a sample of {rows:,}", note)
            case events.Refused(text, plan):
                self.refusal, self.plan = text, plan or self.plan
            case events.Outcome(asked, done):
                self.outcome = event
                if self.progress and self.progress.phase == "boosting":
                    self.progress.done, self.progress.total = done, asked
            case events.Ended():
                self.ending, self.waiting = event, None
                if self.progress:
                    self.progress.is_open = False

    def label_of(self, progress: PhaseProgress) -> str:
        """Return the words before a step's bar, such as "boosting fold 2 of 5"."""
        if self.subject and progress.phase == "boosting":
            return f"boosting {self.subject.label}"
        return progress.phase

    @property
    def latest_scores(self) -> list[str]:
        """The last round's scores as text, starting with the one that early stopping watches.

        If the fit has stopped early, it says so instead.
        """
        if self.outcome and self.outcome.stopped_early:
            return [f"stopped early.{self.outcome.best_text}".rstrip(".")]
        return [
            f"{name}-{metric} {next(reversed(curve.values())):.5g}"
            for metric, curves in reversed(self.curves.items())
            for name, curve in reversed(curves.items())
        ]

    def _add_round(self, number: int, scores: events.Scores) -> None:
        if self.progress:
            self.progress.done = number + 1
        for name, metrics in scores.items():
            for metric, value in metrics.items():
                curve = self.curves.setdefault(metric, {}).setdefault(name, {})
                curve[number] = value[0] if isinstance(value, tuple) else value


def _spilling_in(plan: Plan) -> str | None:
    sizes = [worker.disk for worker in plan.workers if "disk" in worker._layout.places]
    return (
        f"Spilling: {len(sizes)} of {len(plan.workers)} workers keep bins on disk, and use up to "
        f"{format_bytes(max(sizes))} there."
        if sizes
        else None
    )
