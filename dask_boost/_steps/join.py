"""The steps that prepare a worker which has joined, while the ranks go on boosting.

They only fill that worker's cache. The next attempt plans anew, and finds it there.
"""

from __future__ import annotations

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dask_boost._blocks.block import BlockKey
from dask_boost._config import Limits
from dask_boost._internals import dask_servers
from dask_boost._planning.growth import Link
from dask_boost._planning.job import Usage
from dask_boost._planning.plan import Plan
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.rpc import Call
from dask_boost._session.session import FitSession
from dask_boost._steps.context import FitContext
from dask_boost._steps.shards import BuildSpec, build_task, shard_specs_for_newcomers
from dask_boost._steps.transfer import (
    TransferSpec,
    absent_blocks,
    block_holders,
    planned_needs,
    transfer_specs,
    transfer_task,
)
from dask_boost._worker.device import try_device
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import BudgetError, DataError


@dataclass(frozen=True)
class SurveySpec:
    """What a newcomer needs in order to measure its room, and its link to the rank ``peer``."""

    attempt_id: str
    matrices: list[str]
    limits: Limits
    uses_rmm: bool
    peer: str
    user_code: bytes
    """The objective, metric and callbacks. An error in Dask's own unpickling ends a worker."""


@dataclass(frozen=True)
class PreparationSpec:
    """The blocks that a newcomer is to copy, and the shards that it is to build."""

    matrices: list[str]
    transfer: TransferSpec | None
    build: BuildSpec | None


def preparation_specs(
    context: FitContext, plan: Plan, workers: Sequence[WorkerResources]
) -> dict[str, PreparationSpec]:
    """Return what each newcomer has to do for a plan on ``workers``.

    Raises if the change would alter the model, or need the source, which may give other rows now.
    """
    if not (context.train.dataset.binned or plan.working_set):
        raise DataError(
            "XGBoost would find other bins for a DaskDMatrix on more workers, which would change "
            "the model. Use a DaskQuantileDMatrix."
        )
    session = context.session
    newcomers = {w.address for w in plan.workers} - {w.address for w in session.workers}
    needs, holders = (
        planned_needs(context, plan),
        block_holders(session, context.datasets),
    )
    if absent := absent_blocks(needs, holders):
        if all(dataset.is_persisted for dataset in absent):
            return {}  # The ranks have the threads that it takes to convert Dask's partitions.
        raise BudgetError(
            "The source would have to be read again, because the workers have not kept its rows. "
            "They do if boost.disk.directory is not on tmpfs, and has room for twice the raw rows."
        )
    transfers, builds = transfer_specs(context, plan, needs, holders), {}
    if plan.working_set is None:
        builds = shard_specs_for_newcomers(context, plan, newcomers, holders, workers)
    return {
        worker: PreparationSpec(
            context.loaded_ids,
            transfers.get(worker),
            builds.get(worker),
        )
        for worker in newcomers
    }


def free_originals(session: FitSession, prepared: Iterable[PreparationSpec]) -> None:
    """Free the blocks that newcomers have copied, once the ranks have stopped for the change."""
    moved = defaultdict[str, dict[str, list[BlockKey]]](lambda: defaultdict(list))
    for pull in (pull for spec in prepared if spec.transfer for pull in spec.transfer.pulls):
        moved[pull.matrix][pull.peer] += pull.moved
    for matrix, by_peer in moved.items():
        discard = BoostWorkerPlugin.discard_blocks
        session.call_each({peer: Call(discard, matrix, keys) for peer, keys in by_peer.items()})


# On the workers


def survey_task(plugin: BoostWorkerPlugin, spec: SurveySpec) -> tuple[Usage, Link]:
    """Check that this worker can train, and measure what the forecast needs."""
    if (device := plugin.check_attempt(spec.attempt_id).spec.device) != "cpu":
        try_device(device, plugin.title)

    async def unpickle() -> None:
        pickle.loads(spec.user_code)

    # On the event loop, as Dask does it. Some modules can be imported only on the main thread.
    asyncio.run_coroutine_threadsafe(unpickle(), dask_servers.event_loop(plugin.worker)).result()
    link = plugin.measure_link(spec.attempt_id, spec.peer)
    return plugin.measure_usage(spec.matrices, spec.limits, spec.uses_rmm), link


def prepare_task(plugin: BoostWorkerPlugin, spec: PreparationSpec) -> None:
    """Copy this worker's blocks, and build its shards in place of any that it has."""
    for held in plugin.store.held(spec.matrices).values():
        held.keep_shards(lambda token, shard: False)
    if spec.transfer:
        transfer_task(plugin, spec.transfer.as_copies())  # The change may not come about.
    if spec.build:
        build_task(plugin, spec.build)
