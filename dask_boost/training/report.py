"""What a fit planned, beside what it took."""

from __future__ import annotations

from dataclasses import dataclass

from dask.utils import format_bytes

from dask_boost.planning.plan import Plan, worker_table


@dataclass(frozen=True)
class Recovery:
    cause: str
    phase: str
    """The one that was interrupted."""
    round: int
    """The one that the fit went on from."""
    seconds: float
    """From the end of the interrupted attempt to the end of the next round."""

    def __str__(self) -> str:
        return f"{self.cause} Went on from round {self.round} after {self.seconds:.1f} s."


@dataclass(frozen=True, repr=False)
class Report:
    plan: Plan
    """That of the last attempt."""
    measured: dict[str, dict[str, int]]
    """The peak resident bytes of each worker's process in that attempt, by address and phase."""
    seconds: dict[str, float]
    """Wall time by phase, over all attempts. A phase that an earlier fit has done is absent."""
    recoveries: tuple[Recovery, ...]

    def __repr__(self) -> str:
        peaks = [self.measured.get(worker.address) for worker in self.plan.workers]
        measured = [format_bytes(max(peak.values())) if peak else "" for peak in peaks]
        times = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in self.seconds.items())
        table = worker_table(self.plan, measured=measured)
        return "\n".join([table, times, *map(str, self.recoveries)])
