"""The step that chooses how many workers a fit takes, once its cuts are known.

A call asks for workers before it knows how many it needs. If the choice differs, the attempt ends,
and the next asks for those. This module runs on the client.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from dask_boost._planning import choice as choosing
from dask_boost._planning.budget import Budget
from dask_boost._planning.choice import BudgetOf, Choice
from dask_boost._planning.job import Job
from dask_boost._planning.resources import WorkerResources
from dask_boost._planning.working_set import with_working_set
from dask_boost._protocol.leases import Demand
from dask_boost._steps.context import FitContext
from dask_boost._steps.plan import describe_job, worker_budgets
from dask_boost._table.view import View

_BYTES_TO_WAIT_FOR, _BYTES_TO_TAKE = 2**26, 2**22
"""A pass over rows waits for a worker for each so many bytes, and takes a free one for these."""


def demand_to_read(matrices: Sequence[View], passes: int = 1) -> Demand:
    """Return the demand of a call that only goes over these rows. It waits for at most half."""
    tables = [matrix.dataset.table for matrix in matrices]
    sizes = [passes * table.known_bytes for table in tables]
    if not all(sizes):
        return Demand(enough_share=0.5)
    # The source may have much work to do for few rows.
    is_read = all(matrix.is_known for matrix in matrices)
    most = math.ceil(sum(sizes) / _BYTES_TO_TAKE) if is_read else None
    return Demand(most, math.ceil(sum(sizes) / _BYTES_TO_WAIT_FOR), enough_share=0.5)


def demand_to_train(matrices: Sequence[View], workers: int | None, *, has_cuts: bool) -> Demand:
    """Return a fit's first demand. If it has no pass over the table to make, it is for a guess."""
    demand, train = demand_to_read(matrices), matrices[0]
    if has_cuts and all(matrix.is_known for matrix in matrices):
        if workers:
            return Demand(workers)
        if train.plan:
            return replace(demand, most=len(train.plan.workers))
    return replace(demand, enough=min(filter(None, [demand.enough, workers]), default=None))


def choose_workers(context: FitContext, workers: Sequence[WorkerResources]) -> Choice:
    """Return how many of these workers, which have the largest first, the fit is to take."""
    attempt, earlier = context.attempt, context.attempt.terms.choice
    is_redoing = attempt.terms.demand.names is not None and attempt.plan is None
    if earlier and is_redoing:
        return earlier
    # Or else the count could go to and fro between workers that have room and ones that have not.
    least = min(earlier.least if earlier else 1, len(workers))
    if context.workers:
        why = f"as it was asked for {context.workers:,}"
        return Choice(workers[: context.workers], len(workers), why, least, is_given=True)
    if context.session.settings.uses_all_workers:
        return choosing.all_of(workers, "as boost.use-all-workers is set")
    if attempt.has_gpus and not context.model_spec.one_rank:
        return choosing.all_of(workers, "as it trains on GPUs")
    job = _job_on_any(context)
    by_time = replace(_by_time(context, job, workers), least=least)
    return choosing.with_enough_memory(by_time, job, workers, _budget_of(context))


def choose_for_each_fold(context: FitContext) -> int | None:
    """Return how many workers each fold is to take as a fit of its own, if that is quicker."""
    workers, settings = context.attempt.possible_ranks, context.session.settings
    if context.attempt.has_gpus or min(len(context.folds), len(workers)) < 2:
        return None
    job, budget_of = describe_job(context), _budget_of(context)
    in_step = choose_workers(context, workers)
    for count in choosing.count_for_each_fold(job, in_step, workers, settings.network):
        is_allowed = count == 1 or not context.model_spec.one_rank
        if is_allowed and choosing.has_room(choosing.first_fold(job), workers[:count], budget_of):
            return count
    return None


def _by_time(context: FitContext, job: Job, workers: Sequence[WorkerResources]) -> Choice:
    if context.model_spec.one_rank:
        return Choice(workers[:1], len(workers), "as XGBoost would get it wrong on more")
    if context.workers_for_fold:
        like = workers[: context.workers_for_fold]
        return Choice(like, len(workers), "as each fold is a fit of its own")
    return choosing.quickest(job, workers, context.session.settings.network)


def _job_on_any(context: FitContext) -> Job:
    """Return the job. With ``working_set="auto"``, more workers come before a sample."""
    job = describe_job(context)
    if context.working_set in (None, "auto"):
        return job
    return with_working_set(job.without_codes(), context.working_set, [])


def _budget_of(context: FitContext) -> BudgetOf:
    """Return what gives any worker's budget, as if it held as much as the fullest at hand."""

    @functools.cache
    def fullest() -> Budget:
        return max(worker_budgets(context), key=lambda budget: budget.usage.held)

    def budget_of(worker: WorkerResources) -> Budget:
        usage = replace(fullest().usage, layout=None, has_all_shards=False, shards=0)
        allowed = int(worker.memory_limit * context.limits.memory_fraction)
        return replace(fullest(), worker=worker, usage=usage, allowed=allowed)

    return budget_of
