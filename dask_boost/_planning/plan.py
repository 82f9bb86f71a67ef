"""The planner's result: ``Plan``, with a ``WorkerPlan`` for each rank."""

from __future__ import annotations

from dataclasses import dataclass, field

import pandas as pd
from dask.utils import format_bytes

from dask_boost import _views
from dask_boost._planning.job import Layout


@dataclass(frozen=True)
class WorkerPlan:
    """What one worker does in a fit, and the memory and disk that it is projected to need.

    All sizes are in bytes. ``projected`` is the expected peak size of the worker's process, and
    ``phases`` breaks it down. The worker ``fits`` if ``projected``, ``disk`` and ``gpu_projected``
    are within ``allowed``, ``disk_allowed`` and ``gpu_allowed``.

    The worker trains on ``rows`` rows with ``nthread`` threads on ``device``, and ``storage`` says
    where it keeps them: ``"gpu"``, ``"memory"`` or ``"disk"``. Afterwards it keeps ``kept_blocks``
    bytes of raw rows on disk, so that later fits need not read the source.
    """

    address: str
    name: str
    rows: int
    """The number of training rows that this worker gets."""
    nthread: int
    device: str
    """The device as this worker's XGBoost names it, such as ``"cpu"`` or ``"cuda:0"``."""
    gpu: str | None
    """The UUID of the worker's GPU, or None if it does not train on one."""
    storage: str
    """Where the training shard lives: ``"gpu"``, ``"memory"`` or ``"disk"``."""
    allowed: int
    """The size that the process may reach: ``boost.memory.fraction`` of its memory limit."""
    phases: dict[str, dict[str, int]]
    """The projected memory of the worker's process, by phase and term."""
    gpu_allowed: int
    """The GPU memory that the fit may plan on, or 0 without a GPU."""
    gpu_phases: dict[str, dict[str, int]]
    """The projected GPU memory, by phase and term. It is empty without a GPU."""
    disk: int
    """The projected disk space for spilled blocks and XGBoost's cache files."""
    disk_allowed: int
    """The worker's share of the free disk space, capped by ``boost.disk.limit``."""
    _layout: Layout = field(repr=False, compare=False)
    _sorting_threads: int = field(repr=False, compare=False)
    """How many windows the worker has room to summarise at once."""
    _dask_bytes_to_spill: int = field(repr=False, compare=False)
    """How much of Dask's own results must move to disk to make room for the fit."""
    kept_blocks: int = 0
    """The disk space of the raw rows that the worker keeps for later fits."""
    _keeps_blocks: bool = field(default=False, repr=False, compare=False)
    """Whether it has room to keep raw rows, even if none are with it now."""
    _pass_threads: int = field(default=1, repr=False, compare=False)
    """How many chunks the worker has room to compute at once, with a working set."""
    _uses_kernel: bool = field(default=False, repr=False, compare=False)
    """Whether it has room for the tree kernel and the rows' codes, with a working set."""

    @property
    def projected(self) -> int:
        """The projected peak memory of the worker's process: the total of its largest phase."""
        return max(sum(terms.values()) for terms in self.phases.values())

    @property
    def gpu_projected(self) -> int:
        """The projected peak GPU memory, or 0 without a GPU."""
        return max((sum(terms.values()) for terms in self.gpu_phases.values()), default=0)

    @property
    def fits(self) -> bool:
        """Whether the projected memory, disk and GPU memory are all within what is allowed."""
        fits_host = self.projected <= self.allowed and self.disk <= self.disk_allowed
        return fits_host and self.gpu_projected <= self.gpu_allowed


@dataclass(frozen=True, repr=False)
class Plan:
    """How a fit divides its rows among the workers, and whether it fits in their memory and disks.

    ``dask_boost.plan`` returns one without training, and ``Report.plan`` is the one that a fit
    followed. Print it for a table of the workers.

    Attributes
    ----------
    workers : tuple of WorkerPlan
        The rows, threads, storage and memory of each worker that trains.
    reason : str or None
        How many of the cluster's workers the fit takes, and why.
    fits : bool
        Whether the job fits. If not, ``train`` would raise the ``refusal`` as a ``BudgetError``.
    refusal : str or None
        Why the job does not fit, and what would work.
    max_cached_hist_node : int
        The number of histograms that XGBoost may keep.
    working_set : int or None
        The most rows in a sample, or None if every round uses all rows.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> sum(worker.rows for worker in dask_boost.plan(client, {}, dtrain).workers)
    1000
    """

    workers: tuple[WorkerPlan, ...]
    """The workers' plans, in rank order. A worker that would get no rows is left out."""
    max_cached_hist_node: int
    """The value of this XGBoost parameter on all ranks, lowered if memory is short."""
    refusal: str | None = None
    """Why the job does not fit and what would work, or None."""
    working_set: int | None = None
    """The most rows in a sample, over all workers, or None for a fit without a working set."""
    reason: str | None = None
    """How many workers the fit takes, and why. None in a plan that does not fit."""
    _least_workers: int | None = field(default=None, repr=False)
    """For a job that does not fit, the fewest such workers on which it may, if any will do."""
    _warning: str | None = field(default=None, repr=False)
    """For a job that fits, any text that says that it may not fit on the GPUs."""

    @property
    def fits(self) -> bool:
        """Whether the job fits on every worker. If not, ``refusal`` says why."""
        return self.refusal is None

    def __repr__(self) -> str:
        notes = [self.reason, working_set_text(self), self.refusal or self._warning]
        return "\n".join([worker_table(self), *filter(None, notes)])

    def _repr_html_(self) -> str:
        return _views.render(
            "plan", plan=self, working_set=working_set_text(self), warning=self._warning
        )


def working_set_text(plan: Plan) -> str:
    """Return a sentence about a plan's working set, or nothing if it has none."""
    if plan.working_set is None:
        return ""
    total = sum(worker.rows for worker in plan.workers)
    share = 100 * plan.working_set / max(1, total)
    return f"The working set has up to {plan.working_set:,} of the {total:,} rows ({share:.3g}%)."


def worker_table(plan: Plan, **more_columns: list[str]) -> str:
    """Return a text table with a row for each worker, and with ``more_columns`` at its right."""
    rows = [
        {
            "worker": worker.name,
            "rows": f"{worker.rows:,}",
            "nthread": worker.nthread,
            "device": worker.device,
            "storage": worker.storage,
            "disk": format_bytes(worker.disk),
            "kept blocks": format_bytes(worker.kept_blocks),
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
