"""Says why a job does not fit, and finds changes under which it would."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from dask.utils import format_bytes

from dask_boost._config import Limits
from dask_boost._planning.budget import Budget
from dask_boost._planning.job import GpuUsage, Job, MatrixStats, Usage
from dask_boost._planning.memory import BUILT_IN_METRICS
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._planning.planner import (
    MOST_GPU_STEPS,
    fits_among,
    make_plan,
    with_more_gpu_memory,
    would_fit,
)
from dask_boost._planning.working_set import on_least_sample
from dask_boost._views import counted

T = TypeVar("T")
_MOST_WORKERS = 4096
_NOTABLE = 0.05
"""Dask's results on a GPU are worth mentioning above this share of the projected memory."""
_HEADROOM = 1.05
"""The margin on a remedy, so that it still works when the workers hold a little more than now."""
_TERM_IN_A_SENTENCE = {"already held": "the memory that is already held"}
_NO_REMEDY = "several changes together, starting with those that shrink that term"
_UNEVEN_LOADING = 1.25
_UNREAD = " The data is not read yet, so this allows for missing values. Without any it takes less."


def plan_or_refuse(job: Job, cluster: Sequence[Budget]) -> Plan:
    """Return the plan for a job, with a cause and remedies in ``refusal`` if it does not fit."""
    plan = make_plan(job, cluster)
    if plan.fits:
        return (
            plan
            if all(worker.fits for worker in plan.workers)
            else _with_warning(job, cluster, plan)
        )
    # Only the hosts' memory and disks refuse a job, so the cause is sought with ample GPUs.
    shown, cluster = plan, with_more_gpu_memory(cluster, MOST_GPU_STEPS)
    plan = make_plan(job, cluster) if any(worker.gpu for worker in plan.workers) else plan
    worker, budget = _worst_worker(plan, cluster)
    cause, counts = _cause(worker, budget), range(len(cluster) + 1, _MOST_WORKERS)
    least = _first_that_works(counts, lambda n: fits_among(job, budget, n))
    # Unread data is planned at its cheapest. A remedy has to work whatever the data turns out to
    # be.
    costliest = job.with_matrices(_at_its_costliest)
    if costliest != job:
        plan_for_remedies, note = make_plan(costliest, cluster), _UNREAD
    else:
        plan_for_remedies, note = plan, ""
    remedies = "; or ".join(
        _remedies(costliest, cluster, *_worst_worker(plan_for_remedies, cluster))
    )
    refusal = f"{cause} What would work: {remedies or _NO_REMEDY}.{note}"
    return replace(shown, refusal=refusal, _least_workers=least)


def _with_warning(job: Job, cluster: Sequence[Budget], plan: Plan) -> Plan:
    """Add the warning to a plan that is projected to need more GPU memory than it is allowed."""
    worker, budget = _worst_worker(plan, cluster)
    remedies = "; or ".join(_remedies(job, cluster, worker, budget)) or _NO_REMEDY
    warning = (
        f"{_cause(worker, budget)} That estimate has never been measured, so the fit is tried all "
        f"the same. What would be within it: {remedies}."
    )
    return replace(plan, _warning=warning)


def _at_its_costliest(matrix: MatrixStats) -> MatrixStats:
    return matrix if matrix.is_read else replace(matrix, has_missing=True, has_sparse_column=True)


def _worst_worker(plan: Plan, cluster: Sequence[Budget]) -> tuple[WorkerPlan, Budget]:
    """Return the worker that is furthest from fitting, and its budget."""
    worker = max(
        plan.workers,
        key=lambda w: (not w.fits, w.gpu_projected > w.gpu_allowed, w.projected / w.allowed),
    )
    return worker, next(budget for budget in cluster if budget.worker.address == worker.address)


def _disk_that_works(job: Job, worker: WorkerPlan) -> str:
    """Return the disk for a worker's pages and blocks.

    Loading spills blocks whenever RAM is short, and may put more than its share on a worker.
    """
    share = worker.rows / max(1, job.train.rows)
    blocks = sum(matrix.block_bytes(int(share * matrix.rows)) for matrix in job.sources)
    unplanned = (_UNEVEN_LOADING - worker._layout.blocks_on_disk) * blocks
    return format_bytes(int(_HEADROOM * (worker.disk + unplanned)))


def _cause(worker: WorkerPlan, budget: Budget) -> str:
    """Return the sentences that say which resource this worker lacks, and by how much."""
    subject = f"Worker {worker.name} ({worker.address}) is projected to need"
    if worker.gpu_projected > worker.gpu_allowed:
        return (
            f"{subject} {format_bytes(worker.gpu_projected)} of GPU memory for its {worker.rows:,} "
            f"rows, and is allowed {format_bytes(worker.gpu_allowed)}. "
            f"{_largest_phase(worker.gpu_phases)[1]}"
        )
    if worker.projected <= worker.allowed:
        return (
            f"{subject} {format_bytes(worker.disk)} of disk for its {worker.rows:,} rows, and is "
            f"allowed {format_bytes(worker.disk_allowed)}."
        )
    phase, largest = _largest_phase(worker.phases)
    return (
        f"{subject} {format_bytes(worker.projected)} of memory while {phase} its {worker.rows:,} "
        f"rows, and is allowed {format_bytes(worker.allowed)} of its "
        f"{format_bytes(budget.worker.memory_limit)}. {largest}"
    )


def _largest_phase(phases: dict[str, dict[str, int]]) -> tuple[str, str]:
    """Return the name of the largest phase, and a sentence about its largest term."""
    phase, terms = max(phases.items(), key=lambda item: sum(item[1].values()))
    term, size = max(terms.items(), key=lambda item: item[1])
    return (
        phase,
        f"The largest term is {_TERM_IN_A_SENTENCE.get(term, term)}, at {format_bytes(size)}.",
    )


def _gpu_remedies(worker: WorkerPlan, usage: GpuUsage) -> Iterator[str]:
    yield f"{format_bytes(int(_HEADROOM * worker.gpu_projected))} allowed on each GPU"
    if usage.limit and usage.limit < min(worker.gpu_projected, usage.free):
        yield f"a device_memory_limit above its {format_bytes(usage.limit)}"
    if usage.pool:
        yield f"an rmm_pool_size below its {format_bytes(usage.pool)}, which XGBoost cannot use"
    if usage.results > _NOTABLE * worker.gpu_projected:
        yield f"releasing the {format_bytes(usage.results)} that Dask has persisted on the GPU"


def _remedies(
    job: Job, cluster: Sequence[Budget], worker: WorkerPlan, budget: Budget
) -> Iterator[str]:
    """Yield each change that would make the job fit, as a phrase to follow "What would work:".

    ``worker`` is the one that is furthest from fitting, and ``budget`` is its budget.
    """

    def fits(job: Job = job, **usage: Any) -> bool:
        changed = [replace(b, usage=replace(b.usage, **usage)) if usage else b for b in cluster]
        return would_fit(job, changed)

    if budget.usage.gpu and worker.gpu_projected > worker.gpu_allowed:
        yield from _gpu_remedies(worker, budget.usage.gpu)
    elif worker.projected > worker.allowed:
        # Try more memory in steps of 1%, up to a million times what the worker has.
        factors = [1.01**step for step in range(1400)]
        roomy = replace(budget, disk_allowed=Usage.disk_free)
        factor = _first_that_works(
            factors, lambda f: _fits_on(job, _scaled(roomy, f), len(cluster))
        )
        if factor:
            memory = format_bytes(int(factor * budget.worker.memory_limit))
            short = not _fits_on(job, _scaled(budget, factor), len(cluster))
            disk = f" and {_disk_that_works(job, worker)} of disk" if short else ""
            yield f"{memory} of memory a worker{disk}"
        usual = Limits.memory_fraction * budget.worker.memory_limit / budget.allowed
        if usual > 1 and _fits_on(job, _scaled(budget, usual), len(cluster)):
            yield f"boost.memory.fraction at its default of {Limits.memory_fraction}"
    else:
        yield (
            f"{_disk_that_works(job, worker)} of disk a worker "
            "(boost.disk.directory, boost.disk.limit)"
        )
    count = _first_that_works(
        range(len(cluster) + 1, _MOST_WORKERS), lambda n: _fits_on(job, budget, n)
    )
    if count:
        yield f"{count} such workers, each with as much disk"
    if job.model_spec.may_sample and fits(on_least_sample(job)):
        yield 'working_set="auto"' + ("" if job.streamed else ", to boost on samples of the rows")
    if fits(replace(job, model_spec=replace(job.model_spec, custom_metric=False))):
        yield f"smaller eval sets, or {BUILT_IN_METRICS}"
    depths = range(min(job.model_spec.max_depth or 32, 32) - 1, 0, -1)
    depth = _first_that_works(
        depths, lambda d: fits(replace(job, model_spec=replace(job.model_spec, max_depth=d)))
    )
    if depth:
        yield f"max_depth={depth}"
    rounds = _first_that_works(
        range(job.model_spec.rounds - 1, 0, -1),
        lambda n: fits(replace(job, model_spec=replace(job.model_spec, rounds=n))),
    )
    if rounds:
        yield counted(rounds, "round")
    trees = _first_that_works(
        range(job.model_spec.parallel_trees - 1, 0, -1),
        lambda n: fits(replace(job, model_spec=replace(job.model_spec, parallel_trees=n))),
    )
    if trees:
        yield f"num_parallel_tree={trees}"
    bins = [2**power for power in range(16, 3, -1) if 2**power < job.model_spec.max_bin]
    max_bin = _first_that_works(bins, lambda n: fits(_with_max_bin(job, n)))
    if max_bin:
        where = " on a new matrix" if job.model_spec.matrix_has_max_bin else ""
        yield f"max_bin={max_bin}{where}"
    if fits(_with_matrices(job, storage="auto")):
        yield 'storage="auto"'
    if fits(_with_matrices(job, binned=True)):
        yield "a DaskQuantileDMatrix"
    if fits(_with_matrices(job, partition_bytes=0)):
        yield "smaller partitions, from the source on"
        if not (job.matrices[0].is_frame or job.matrices[0].nnz):
            yield "a sparse `meta` on the array, if its blocks are sparse"
    if job.category_bytes:
        *others, (largest, _) = sorted(job.category_bytes.items(), key=lambda item: item[1])
        if fits(replace(job, category_bytes=dict(others))):
            yield f"leaving out {largest[0].lower()}{largest[1:]}, whose category names are large"
    if fits(disk_is_memory=False):
        yield "a boost.disk.directory that is not on tmpfs, which counts as memory"
    if fits(held=budget.usage.held // 2):
        yield "freeing what the workers already hold, such as matrices that are not closed"


def _first_that_works(candidates: Sequence[T], works: Callable[[T], bool]) -> T | None:
    """Return the first candidate that works, by bisection: all later ones must work too."""
    index = bisect_left(candidates, True, key=works)
    return candidates[index] if index < len(candidates) else None


def _fits_on(job: Job, budget: Budget, workers: int) -> bool:
    """Return whether the job fits, with a margin, on this many workers that have this budget."""
    return fits_among(job, _scaled(budget, 1 / _HEADROOM), workers)


def _scaled(budget: Budget, factor: float) -> Budget:
    """Return the budget with its memory scaled by ``factor``. GPU memory is only scaled down."""
    return replace(
        budget,
        allowed=int(budget.allowed * factor),
        gpu_allowed=int(budget.gpu_allowed * min(1, factor)),
    )


def _with_matrices(job: Job, **changes: Any) -> Job:
    return job.with_matrices(lambda matrix: replace(matrix, **changes))


def _with_max_bin(job: Job, max_bin: int) -> Job:
    """Return the job as it would be with a lower ``max_bin``, which does not limit categories."""
    categorical = job.widest_column > job.model_spec.max_bin
    return replace(
        job,
        model_spec=replace(job.model_spec, max_bin=max_bin),
        bins=job.bins if categorical else min(job.bins, job.matrices[0].width * max_bin),
        widest_column=job.widest_column if categorical else min(job.widest_column, max_bin),
    )
