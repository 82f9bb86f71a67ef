"""Matches a request with the workers of an attempt, and with the data once that is read."""

from __future__ import annotations

from dask_boost._client.params import check_constraints
from dask_boost._client.request import Request
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.boost import try_devices
from dask_boost._steps.context import FitContext
from dask_boost.errors import warn


def warn_of_workers(request: Request, attempt: FitAttempt) -> None:
    """Warn if a request cannot use all the workers, or asks for more threads than they have."""
    reason = request.reason_for_one_rank
    count = len(attempt.possible_ranks)
    if reason and min(count, request.workers or count) > 1:
        warn(f"This fit runs on one worker, because in XGBoost {reason}.")
    elif request.workers and request.workers > count:
        warn(
            f"workers={request.workers} is more than the {count} that the fit can use. It begins "
            "with those, and may take in more as they join."
        )
    wanted, fewest = request.params.nthread or 0, min(worker.nthread for worker in attempt.workers)
    if wanted > fewest:
        warn(
            f"nthread={wanted} is capped at each worker's share of its host's cores, which is as "
            f"low as {fewest}. Leave nthread unset, or start workers with more threads."
        )


def check_devices(request: Request, attempt: FitAttempt) -> None:
    """Raise if the workers' devices do not work, or do not suit a request."""
    if attempt.has_gpus:
        request.check_for_gpus(attempt.workers, has_categories=False)
    try_devices(attempt)


def matched_with_data(request: Request, context: FitContext) -> Request:
    """Check a request against the columns that were read, and return it with any classes."""
    schema, classes = context.schema(), context.classes()
    check_constraints(request.constraints, schema)
    if context.attempt.has_gpus:
        request.check_for_gpus(context.attempt.workers, bool(schema.categorical_positions))
    if not classes:
        return request
    for matrix in context.matrices:
        classes.numbers(matrix.class_labels)  # This refuses any other class.
    return request.with_classes(classes)
