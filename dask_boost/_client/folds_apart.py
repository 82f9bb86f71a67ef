"""Runs the folds of ``cv`` as fits of their own, at once and on separate workers.

That is for folds which need not grow in step, because no callback watches their mean.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from dask_boost import _config
from dask_boost._client.checks import check_devices, matched_with_data
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.fit import Fit, Trained
from dask_boost._client.report import Report
from dask_boost._client.request import Request
from dask_boost._client.runner import total_seconds
from dask_boost._protocol.events import Ended, Round
from dask_boost._session import connection
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.choose import choose_for_each_fold
from dask_boost._steps.context import Fold
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.folds import KnownFolds
from dask_boost._steps.read import read_to_train
from dask_boost._views import counted
from dask_boost._worker.boosting import fold_scores
from dask_boost._worker.boosting.spec import BoostResult

_WAIT_SECONDS = 0.1


class _Split(NamedTuple):
    """The folds, and how many workers each is to take. None is for all folds in step."""

    folds: list[Fold]
    workers: int | None


def may_run_apart(request: Request) -> bool:
    """Whether nothing ties the folds to each other, or to given workers."""
    has_callbacks = bool(request.callbacks or request.client_callbacks)
    is_placed = request.workers or _config.flag("use-all-workers")
    return not (has_callbacks or is_placed or request.checkpoint is not None)


def train_folds(request: Request, printer: RoundPrinter) -> tuple[Trained, Report]:
    """Do as ``Fit.run`` for a request that ``may_run_apart``, in whichever way is quicker."""
    given = request.folds
    assert given is not None
    request.check_early()

    def split(attempt: FitAttempt) -> _Split:
        context = request.context(attempt)
        check_devices(request, attempt)
        read_to_train(context, given.pending_columns(request.train))
        folds = given.split(context)
        context = replace(context, model_spec=matched_with_data(request, context).model_spec)
        find_cuts(context)
        return _Split(folds, choose_for_each_fold(replace(context, folds=folds)))

    reading = request.runner("read")
    folds, workers = reading.run(split)
    if workers is None:
        trained, report = Fit(replace(request, folds=KnownFolds(given, folds)), printer).run()
    else:
        requests = [
            replace(request, folds=KnownFolds(given, folds, number), workers_for_fold=workers)
            for number in range(len(folds))
        ]
        trained, report = _joined(_run_at_once(requests))
        _print_means(trained.result, printer)
    seconds = total_seconds([reading.seconds, report.seconds])
    recoveries = reading.changes.recoveries + report.recoveries
    return trained, replace(report, seconds=seconds, recoveries=recoveries)


def _run_at_once(requests: Sequence[Request]) -> list[tuple[Trained, Report]]:
    """Run each fit on a thread. The scheduler queues them, and the first to fail ends all."""
    started = [connection.start_thread(Fit(each, RoundPrinter(False)).run) for each in requests]
    fits = [running for running, _ in started]
    try:
        while not all(fit.done() for fit in fits):
            connection.check_not_cancelled()
            done, _ = concurrent.futures.wait(fits, _WAIT_SECONDS, "FIRST_EXCEPTION")
            for fit in done:
                fit.result()
        return [fit.result() for fit in fits]
    finally:
        for _, cancelled in started:
            cancelled.set()
        concurrent.futures.wait(fits)


def _joined(by_fold: Sequence[tuple[Trained, Report]]) -> tuple[Trained, Report]:
    """Return the result and the report of all folds."""
    each, reports = [trained for trained, _ in by_fold], [report for _, report in by_fold]
    trained = Trained(
        BoostResult({number: fold.result.models[0] for number, fold in enumerate(each)}),
        [fold.folds[0] for fold in each],
        min((fold.translation for fold in each), key=attrgetter("plan.max_cached_hist_node")),
    )
    workers = {worker.address: worker for report in reports for worker in report.plan.workers}
    size = counted(len(reports[0].plan.workers), "worker")
    reason = f"The {len(each)} folds ran apart, on {size} each."
    return trained, replace(
        reports[0],
        plan=replace(trained.translation.plan, workers=tuple(workers.values()), reason=reason),
        measured={worker: peaks for r in reports for worker, peaks in r.measured.items()},
        seconds=total_seconds(report.seconds for report in reports),
        recoveries=tuple(recovery for report in reports for recovery in report.recoveries),
        resizes=tuple(resize for report in reports for resize in report.resizes),
    )


def _print_means(result: BoostResult, printer: RoundPrinter) -> None:
    histories = [model.history for model in result.models.values()]
    for epoch in range(min(map(fold_scores.rounds_in, histories))):
        printer(Round(epoch, fold_scores.over_folds(histories, epoch)))
    printer(Ended(None))
