"""The last step: runs the boosting loop on every rank.

The ranks' part is large enough for a package of its own, ``_worker.boosting``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from xgboost.collective import Config

from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._protocol.events import PhaseStarted
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.context import FitContext
from dask_boost._steps.transfer import finishing_with_blocks
from dask_boost._table.view import View
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.loop import boost_task
from dask_boost._worker.boosting.spec import BoostResult, BoostSpec, RankSpec
from dask_boost._worker.device import try_device
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import ShardKey
from dask_boost._worker.working_set.spec import WorkingSetSpec

_VARYING_TERMS = ("model", "Dask's data")
RankRows = Mapping[View, ShardKey] | WorkingSetSpec
"""What a rank trains on: its shard of each matrix, or the rows to draw samples from."""


def boost(
    context: FitContext,
    plan: Plan,
    rows: Mapping[str, RankRows],
    spec: BoostSpec,
    should_stop: Callable[[], bool],
) -> BoostResult:
    """Boost on the plan's workers, and return what rank 0 has at the end.

    Other fits can use the matrices meanwhile. Once ``should_stop`` says so, the ranks finish their
    round and the result ``is_unfinished``.
    """
    attempt, addresses = context.attempt, [worker.address for worker in plan.workers]

    def stop_if_asked() -> None:
        if should_stop():
            stop = Call(BoostWorkerPlugin.stop_after_round, attempt.id)
            attempt.session.call_each({addresses[0]: stop})

    with attempt.timed("boosting"):
        communicator = choose_ranks(attempt, addresses, spec.collective_config)
        ranks = {}
        for number, worker in enumerate(plan.workers):
            shards, working_set = _shards_by_model(context, spec, rows[worker.address])
            projected = _projected_without_model(worker)
            ranks[worker.address] = RankSpec(
                spec, number, shards, projected, communicator, working_set
            )
        is_streamed = plan.working_set is not None
        finish = finishing_with_blocks(context, plan)
        if is_streamed:
            attempt.call_workers(Call(BoostWorkerPlugin.pin_blocks, context.held_ids))
        attempt.session.narrow(context.held_ids)
        attempt.emit(PhaseStarted("boosting", spec.rounds, "rounds", spec.first_round))
        # Dask's dashboard would take the word "boosting" for a hash, and leave it out.
        result, *_ = attempt.run(
            "boosting", boost_task, ranks, task_name="training", after_poll=stop_if_asked
        )
    if is_streamed and not result.is_unfinished:
        attempt.call_workers(finish)  # The samples were drawn from the blocks until now.
    return result


def try_devices(attempt: FitAttempt) -> None:
    """Boost one row on each GPU, so that one which cannot be used fails before any data is read."""
    devices = {
        worker.address: worker.device for worker in attempt.workers if worker.device != "cpu"
    }
    if devices:
        attempt.run("loading", _try_device_task, devices)


def choose_ranks(
    attempt: FitAttempt, workers: list[str], config: Config
) -> CommunicatorSpec | None:
    """Make some workers the attempt's ranks. Returns what they need in order to find each other."""
    attempt.session.call(Call(BoostSchedulerPlugin.set_ranks, attempt.session.fit_id, workers))
    return CommunicatorSpec(workers, config) if len(workers) > 1 else None


def _shards_by_model(
    context: FitContext, spec: BoostSpec, rows: RankRows
) -> tuple[dict[int, list[ShardKey]], WorkingSetSpec | None]:
    """Return a rank's ``shards`` and ``working_set``."""
    if isinstance(rows, WorkingSetSpec):
        return {0: [rows.shard]}, rows
    # A fold is scored on its training rows too.
    matrices = [[fold.train, *fold] for fold in context.folds] or [[context.train, *context.evals]]
    keys = [[rows[matrix] for matrix in of_model] for of_model in matrices]
    return dict(zip(spec.snapshots, keys, strict=True)), None


def _projected_without_model(worker: WorkerPlan) -> int:
    return sum(n for term, n in worker.phases["boosting"].items() if term not in _VARYING_TERMS)


# On the workers


def _try_device_task(attempt: WorkerAttempt, device: str) -> None:
    try_device(device, attempt.title)
