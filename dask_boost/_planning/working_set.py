"""Sizes a working set, and turns a job on all rows into one on a sample of them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from dask_boost._planning.budget import Budget
from dask_boost._planning.job import Job
from dask_boost._planning.planner import make_plan

WorkingSet = int | float | Literal["auto"] | None
"""A number of rows, a share of the rows, as many as train in RAM, or None for all."""
_LEAST_ROWS = 100
_LEAST_AUTO_ROWS = 10_000
"""If not even so many rows fit, then the rows are not what is in the way."""
_AUTO_HEADROOM = 1.1
"""The sample is built many times, in a heap that is no longer fresh."""
_LONGER_ROWS = 1.5
"""The sparse rows with large gradients may store more values than the others."""
LEARNING_PER_DRAW = 3.0
"""A sample serves until its rounds' learning rates add up to this."""
_LARGE_SHARE = 0.1
"""A sample above this share serves longer, in proportion. It takes more to bin, and to overfit."""
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 100


def checked_working_set(given: Any) -> WorkingSet:
    """Return the user's ``working_set`` with a number of rows as an int, and a share as a float."""
    if given is None or (isinstance(given, str) and given == "auto"):
        return None if given is None else "auto"
    if isinstance(given, float | np.floating) and 0 < given <= 1:
        return float(given)
    if (
        isinstance(given, int | float | np.integer | np.floating)
        and given >= _LEAST_ROWS
        and given % 1 == 0
    ):
        return int(given)
    raise ValueError(
        f"working_set is {given!r}. Give a share of the rows such as 0.05, a whole number of at "
        f'least {_LEAST_ROWS} rows, or "auto".'
    )


def rounds_per_draw(learning_rate: float, share: float) -> int:
    """Return how many rounds are trained on each sample, which has this share of the rows."""
    learning = LEARNING_PER_DRAW * max(1, share / _LARGE_SHARE)
    rounds = learning / learning_rate if learning_rate else _MOST_ROUNDS
    return min(max(round(rounds), _FEWEST_ROUNDS), _MOST_ROUNDS)


def with_working_set(job: Job, wanted: WorkingSet, cluster: Sequence[Budget]) -> Job:
    """Return the job on the sample that is wanted, or as it is if that would have all the rows.

    The kernel changes only the speed, so it is left out if the sample would lack RAM beside it.
    """
    sampled = _sampled(job, wanted, cluster)
    if not sampled.uses_kernel or _trains_in_ram(sampled, cluster):
        return sampled
    return _sampled(job.without_codes(), wanted, cluster)


def _sampled(job: Job, wanted: WorkingSet, cluster: Sequence[Budget]) -> Job:
    total = job.matrices[0].rows
    if wanted == "auto":
        return _largest_in_ram(job, cluster)
    rows = max(_LEAST_ROWS, round(wanted * total)) if isinstance(wanted, float) else wanted
    return job if rows is None or rows >= total else on_sample(job, rows)


def on_least_sample(job: Job) -> Job:
    """Return the job on the smallest sample that ``"auto"`` takes, which is not all the rows."""
    return on_sample(job.without_codes(), min(max(0, job.train.rows - 1), _LEAST_AUTO_ROWS))


def on_sample(job: Job, rows: int) -> Job:
    """Return the job that boosts on a sample of so many rows, and streams over its matrices."""
    train, nnz = job.train, job.train.nnz
    if nnz and train.longest_row:
        nnz = replace(
            nnz, values=np.minimum(_LONGER_ROWS * nnz.values, train.longest_row * nnz.rows)
        )
    sample = replace(
        train,
        rows=rows,
        nnz=nnz,
        # The weights that XGBoost is given, and the factors in them.
        side_values=train.side_values + 2,
        storage="memory" if train.storage == "memory" else "auto",
        binned=True,
        evaluated=False,
        has_margins=True,
    )
    parents = tuple(replace(source, block_share=1) for source in job.sources)
    return replace(job, matrices=(sample,), streamed=job.streamed or job.matrices, parents=parents)


def _in_ram(job: Job) -> Job:
    train, *others = job.matrices
    return replace(job, matrices=(replace(train, storage="memory"), *others))


def _trains_in_ram(job: Job, cluster: Sequence[Budget]) -> bool:
    plan = make_plan(_in_ram(job), cluster)
    return plan.fits and all(w.storage == "gpu" or not w.gpu for w in plan.workers)


def _largest_in_ram(job: Job, cluster: Sequence[Budget]) -> Job:
    if _trains_in_ram(job, cluster):
        return job
    total, least = job.matrices[0].rows, on_least_sample(job)
    # Two digits, so that a little more or less free memory seldom changes the model.
    sizes = [digits * 10**power for power in range(3, 12) for digits in range(10, 100)]
    sizes = [rows for rows in sizes if rows < total]

    def is_too_large(rows: int) -> bool:
        return not _trains_in_ram(on_sample(job, int(_AUTO_HEADROOM * rows)), cluster)

    count = bisect_left(sizes, True, key=is_too_large)
    if not count and any(matrix.code_bytes for matrix in job.matrices):
        return _largest_in_ram(job.without_codes(), cluster)
    return _in_ram(on_sample(job, sizes[count - 1])) if count else least
