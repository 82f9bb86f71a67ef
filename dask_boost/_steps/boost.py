"""The last step: runs the boosting loop on every rank.

The ranks' part is large enough for a package of its own, ``_worker.boosting``.
"""

from __future__ import annotations

from collections.abc import Mapping

from xgboost.collective import Config

from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._protocol.events import PhaseStarted
from dask_boost._protocol.leases import WorkersChange
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._steps.context import FitContext
from dask_boost._steps.shards import ShardKeys
from dask_boost._steps.transfer import finish_with_blocks
from dask_boost._worker.boosting.loop import boost_task
from dask_boost._worker.boosting.spec import BoostResult, BoostSpec, RankSpec
from dask_boost._worker.device import try_device
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import ShardKey
from dask_boost._worker.working_set.spec import WorkingSetSpec

_VARYING_TERMS = ("model", "Dask's data")


def boost(context: FitContext, plan: Plan, shards: ShardKeys, spec: BoostSpec) -> BoostResult:
    """Boost on the shards of the plan's workers, and return what rank 0 has at the end."""
    # A fold is scored on its training rows too.
    matrices = [[fold.train, *fold] for fold in context.folds] or [[context.train, *context.evals]]
    by_model = dict(zip(spec.resumptions, matrices, strict=True))
    keys = {
        worker: {model: [own[matrix] for matrix in used] for model, used in by_model.items()}
        for worker, own in shards.items()
    }
    return _run_ranks(context, plan, spec, keys, {})


def boost_on_samples(
    context: FitContext, plan: Plan, working_sets: Mapping[str, WorkingSetSpec], spec: BoostSpec
) -> BoostResult:
    """Do as ``boost`` with a working set, whose ranks read the blocks until the last round."""
    keys = {worker: {0: [own.shard]} for worker, own in working_sets.items()}
    result = _run_ranks(context, plan, spec, keys, working_sets)
    finish_with_blocks(context, plan)
    return result


def _run_ranks(
    context: FitContext,
    plan: Plan,
    spec: BoostSpec,
    shards: Mapping[str, dict[int, list[ShardKey]]],
    working_sets: Mapping[str, WorkingSetSpec],
) -> BoostResult:
    session = context.session
    with context.timed("boosting"):
        communicator = choose_ranks(
            context, [w.address for w in plan.workers], spec.collective_config
        )
        ranks = {
            worker.address: RankSpec(
                spec,
                session.attempt_id,
                number,
                shards[worker.address],
                worker.nthread,
                worker.device,
                _projected_without_model(worker),
                communicator,
                working_sets.get(worker.address),
            )
            for number, worker in enumerate(plan.workers)
        }
        done = min(own.state.rounds if own else 0 for own in spec.resumptions.values())
        session.emit(PhaseStarted("boosting", spec.rounds, "rounds", done))
        # Dask's dashboard would take the word "boosting" for a hash, and leave it out.
        result = session.run("boosting", boost_task, ranks, task_name="training")[0]
    if result.is_unfinished:
        raise WorkersChange
    return result


def try_devices(context: FitContext) -> None:
    """Boost one row on each GPU, so that one which cannot be used fails before any data is read."""
    if devices := {w.address: w.device for w in context.session.workers if w.device != "cpu"}:
        context.session.run("loading", _try_device_task, devices)


def choose_ranks(
    context: FitContext, workers: list[str], config: Config
) -> CommunicatorSpec | None:
    """Make some workers the attempt's ranks. Returns what they need in order to find each other."""
    session = context.session
    session.call(Call(BoostSchedulerPlugin.set_ranks, session.fit_id, workers))
    if len(workers) == 1:
        return None
    meet = BoostSchedulerPlugin.meet
    return CommunicatorSpec(
        session.attempt_id, workers, config, session.ports, session.timeout, meet
    )


def _projected_without_model(worker: WorkerPlan) -> int:
    return sum(n for term, n in worker.phases["boosting"].items() if term not in _VARYING_TERMS)


# On the workers


def _try_device_task(plugin: BoostWorkerPlugin, device: str) -> None:
    try_device(device, plugin.title)
