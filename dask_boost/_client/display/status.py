"""Where a fit stands, as its events add up."""

from __future__ import annotations

from dataclasses import dataclass, field

from dask.utils import format_bytes

from dask_boost._planning.plan import Plan
from dask_boost._protocol import events
from dask_boost._protocol.events import Step


@dataclass
class Status:
    step: Step | None = None
    plan: Plan | None = None
    disk: dict[str, int] = field(default_factory=dict)
    curves: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)
    """By metric, eval set and round, so that a round that is redone counts once."""
    notices: list[str] = field(default_factory=list)
    spilling: str | None = None
    ending: events.Ended | None = None

    def add(self, event: events.Event) -> None:
        match event:
            case events.Started(phase, total, unit, done):
                self.step = Step(phase, total, unit, done)
            case events.Advanced(worker, phase, amount, disk):
                self.disk[worker] = disk
                if self.step and self.step.phase == phase:
                    self.step.done = min(self.step.total, self.step.done + amount)
            case events.Completed() if self.step:
                self.step.done, self.step.is_open = self.step.total, False
            case events.Planned(plan):
                self.plan, self.spilling = plan, _spilling_in(plan) or self.spilling
            case events.Spilled(worker) if not self.spilling:
                self.spilling = f"Worker {worker} is spilling the rows it reads to disk."
            case events.Round(number, scores):
                self._add_round(number, scores)
            case events.Notice(text):
                self.notices.append(text)
                self._stop()
            case events.Ended(error):
                self.ending = event
                if self.step and not error:
                    self.step.total = self.step.done  # To stop early is not to fail.
                self._stop()

    @property
    def latest_scores(self) -> list[str]:
        """First the one that early stopping watches, as a terminal may have room for no other."""
        return [
            f"{name}-{metric} {next(reversed(curve.values())):.5g}"
            for metric, curves in reversed(self.curves.items())
            for name, curve in reversed(curves.items())
        ]

    def _add_round(self, number: int, scores: events.Scores) -> None:
        if self.step:
            self.step.done = number + 1
        for name, metrics in scores.items():
            for metric, value in metrics.items():
                curve = self.curves.setdefault(metric, {}).setdefault(name, {})
                curve[number] = value[0] if isinstance(value, tuple) else value

    def _stop(self) -> None:
        if self.step:
            self.step.is_open = False


def _spilling_in(plan: Plan) -> str | None:
    sizes = [worker.disk for worker in plan.workers if "disk" in worker._layout.places]
    return (
        f"Spilling: {len(sizes)} of {len(plan.workers)} workers keep bins on disk, and use up to "
        f"{format_bytes(max(sizes))} there."
        if sizes
        else None
    )
