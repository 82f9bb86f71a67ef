"""What a fit planned, beside what it took."""

from __future__ import annotations

from dataclasses import dataclass

from dask.utils import format_bytes

from dask_boost.planning.plan import Plan, worker_table


@dataclass(frozen=True, repr=False)
class Report:
    plan: Plan
    measured: dict[str, dict[str, int]]
    """The peak resident bytes of each worker's process, by address and phase."""
    seconds: dict[str, float]
    """Wall time by phase. A phase that an earlier fit has done is absent."""

    def __repr__(self) -> str:
        peaks = [max(self.measured[worker.address].values()) for worker in self.plan.workers]
        times = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in self.seconds.items())
        return f"{worker_table(self.plan, measured=list(map(format_bytes, peaks)))}\n{times}"
