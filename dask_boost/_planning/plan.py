"""The decision a fit acts on."""

from __future__ import annotations

from dataclasses import dataclass, field

import pandas as pd
from dask.utils import format_bytes

from dask_boost import _views
from dask_boost._planning.job import Layout


@dataclass(frozen=True)
class WorkerPlan:
    """One rank. All sizes are in bytes."""

    address: str
    name: str
    rows: int
    nthread: int
    device: str
    gpu: str | None
    """Its UUID."""
    storage: str
    """Where the training shard lives: ``"gpu"``, ``"memory"`` or ``"disk"``."""
    allowed: int
    phases: dict[str, dict[str, int]]
    """The projected memory of the worker's process, by phase and term."""
    gpu_allowed: int
    gpu_phases: dict[str, dict[str, int]]
    disk: int
    disk_allowed: int
    _layout: Layout = field(repr=False)
    _sorting_threads: int = field(repr=False)
    _dask_bytes_to_spill: int = field(repr=False)

    @property
    def projected(self) -> int:
        return max(sum(terms.values()) for terms in self.phases.values())

    @property
    def gpu_projected(self) -> int:
        return max((sum(terms.values()) for terms in self.gpu_phases.values()), default=0)

    @property
    def fits(self) -> bool:
        fits_host = self.projected <= self.allowed and self.disk <= self.disk_allowed
        return fits_host and self.gpu_projected <= self.gpu_allowed


@dataclass(frozen=True, repr=False)
class Plan:
    """Who trains on how many rows, with what, and whether it fits."""

    workers: tuple[WorkerPlan, ...]
    """In rank order. A worker that would get no rows is left out."""
    max_cached_hist_node: int
    refusal: str | None = None
    """Why the job does not fit and what would work, or None."""

    @property
    def fits(self) -> bool:
        return self.refusal is None

    def __repr__(self) -> str:
        return "\n".join([worker_table(self), *([self.refusal] if self.refusal else [])])

    def _repr_html_(self) -> str:
        return _views.render("plan", plan=self)


def worker_table(plan: Plan, **more_columns: list[str]) -> str:
    rows = [
        {
            "worker": worker.name,
            "rows": f"{worker.rows:,}",
            "nthread": worker.nthread,
            "device": worker.device,
            "storage": worker.storage,
            "disk": format_bytes(worker.disk),
            "allowed": format_bytes(worker.allowed),
            "projected": format_bytes(worker.projected),
        }
        | _gpu_columns(worker)
        for worker in plan.workers
    ]
    return pd.DataFrame(rows).assign(**more_columns).to_string(index=False)


def _gpu_columns(worker: WorkerPlan) -> dict[str, str]:
    if worker.gpu is None:
        return {}
    return {
        "GPU": worker.gpu[:12],
        "GPU allowed": format_bytes(worker.gpu_allowed),
        "GPU projected": format_bytes(worker.gpu_projected),
    }
