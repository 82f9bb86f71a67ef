"""The binning step: turns each worker's blocks into shards, keeping those that it already has.

No communicator is open meanwhile. The shards agree on their bins because all take the same cuts.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_boost._binning.cuts import Cuts
from dask_boost._config import xgboost_config
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.growth import load
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._planning.resources import WorkerResources
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.plan import selection_keys
from dask_boost._steps.rows import rows_for_worker
from dask_boost._steps.transfer import (
    Holders,
    Needs,
    find_or_read_blocks,
    finish_with_blocks,
    peers_of,
    planned_ranges,
    transfer_blocks,
)
from dask_boost._table.dataset import Dataset, ShardRecord
from dask_boost._table.selection import Selection
from dask_boost._worker.binning import BinningSpec, ShardBuilder, ShardSpec
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.rows import Rows
from dask_boost._worker.store import ShardKey


@dataclass(frozen=True)
class _PlannedShard:
    """A shard that the plan wants on some worker."""

    matrix: Selection
    rows: range
    """The range of the data set's rows whose selected ones it has."""
    place: str
    """``"gpu"``, ``"memory"`` or ``"disk"``."""
    key: ShardKey


_ByWorker = dict[str, list[_PlannedShard]]
ShardKeys = dict[str, dict[Selection, ShardKey]]
"""Each worker's shard of each matrix."""


@dataclass(frozen=True)
class BuildSpec:
    """The shards that one worker is to build, and their margins."""

    binning: BinningSpec
    shards: list[ShardSpec]
    margins: dict[ShardKey, tuple[MarginModel, Rows]]
    """The margins to predict, for these shards or for ones that the worker has."""
    keeps_blocks: dict[str, bool]
    """By matrix, for those whose blocks only this worker reads, and which can then leave RAM."""
    disk: tuple[int, int]
    """The disk space that the plan needs on this worker, and on all workers of its host."""


def build_shards(context: FitContext, plan: Plan) -> ShardKeys:
    """Give each worker of the plan its shard of each matrix, and then keep or free the blocks."""
    planned = _planned_shards(context, plan)
    lacking = _lacking_shards(context, planned)
    record_layout(context, plan)
    _drop_other_shards(context, planned, lacking)  # The plan has no room for old and new.
    read = {
        w: [own for own in shards if own in lacking[w] or own.matrix in context.margin_models]
        for w, shards in planned.items()
    }
    if any(read.values()):
        transfer_blocks(context, plan, needs := _needs(read))
        is_shared = any(own.matrix.parent for shards in read.values() for own in shards)
        holders = find_or_read_blocks(context, needs) if is_shared else {}
        specs = _build_specs(context, plan, lacking, read, holders, context.session.workers)
        _build(context, plan, specs)
    context.train.plan = plan
    for dataset in context.datasets:
        dataset.state.has_shards = True
    return {worker: {own.matrix: own.key for own in shards} for worker, shards in planned.items()}


def record_layout(context: FitContext, plan: Plan) -> None:
    """Have later plans prefer this layout, so that they keep whatever gets built of it."""
    planned, selections = _planned_shards(context, plan), selection_keys(context)
    context.train.dataset.state.built = {
        w.address: ShardRecord(w._layout, selections, {own.key.token for own in planned[w.address]})
        for w in plan.workers
    }


def shard_specs_for_newcomers(
    context: FitContext,
    plan: Plan,
    newcomers: Collection[str],
    holders: Mapping[Dataset, Holders],
    workers: Sequence[WorkerResources],
) -> dict[str, BuildSpec]:
    """Return what each newcomer has to build for a plan on ``workers``, once it has its blocks."""
    planned = {w: own for w, own in _planned_shards(context, plan).items() if w in newcomers}
    specs = _build_specs(context, plan, planned, planned, holders, workers)
    return {worker: replace(spec, margins={}) for worker, spec in specs.items()}


def drop_sketched_shards(context: FitContext) -> None:
    """Free the shards of a ``DaskDMatrix`` after an interruption.

    XGBoost sketches those on all ranks together, and may have finished on only some.
    """
    if not context.train.dataset.binned and (loaded := context.train.dataset.loaded):
        context.session.call_workers(Call(BoostWorkerPlugin.drop_shards, [loaded.id]))


def binning_spec(context: FitContext, worker: WorkerPlan, cuts: Cuts | None) -> BinningSpec:
    column_map = context.shard_format.encoding.column_map
    return BinningSpec(
        worker.nthread,
        worker.device,
        worker._layout,
        context.limits,
        column_map,
        cuts,
        xgboost_config(),
    )


def feature_weights(context: FitContext) -> np.ndarray | None:
    """Return the training matrix's ``feature_weights``, for the columns that XGBoost sees."""
    train, column_map = context.train.dataset, context.shard_format.encoding.column_map
    weights = train.column_weights
    if weights is None:
        return None
    return np.asarray(train.features.per_feature(weights))[train.encoder(column_map).sources]


def _planned_shards(context: FitContext, plan: Plan) -> _ByWorker:
    """Return each worker's shards, in the order of ``context.matrices``."""
    planned: _ByWorker = {worker.address: [] for worker in plan.workers}
    common = context.shard_format.token
    for i, matrix in enumerate(context.matrices):
        matrix_id, ranges = matrix.dataset.state.id, planned_ranges(plan, matrix)
        # Two folds may have the same rows, and each model needs a DMatrix of its own.
        role = f"{matrix in context.trained} {i if context.folds else ''}"
        for worker in plan.workers:
            rows, place = ranges[worker.address], worker._layout.places[i]
            pages = worker._layout.batch_words if place == "disk" else place
            token = f"{common} {matrix_id} {matrix.key} {role} {rows} {pages} {worker.device}"
            planned[worker.address].append(
                _PlannedShard(matrix, rows, place, ShardKey(matrix_id, token))
            )
    return planned


def _lacking_shards(context: FitContext, planned: _ByWorker) -> _ByWorker:
    """Return those of the planned shards that have to be built."""
    held = context.session.call_workers(Call(BoostWorkerPlugin.shard_tokens, context.loaded_ids))
    absent = {w: [own for own in planned[w] if own.key.token not in held[w]] for w in planned}
    # XGBoost sketches a raw training matrix on all ranks together, and only once.
    sketched = set() if context.train.dataset.binned else set(context.trained)
    sketched &= {shard.matrix for shards in absent.values() for shard in shards}
    return {
        w: [own for own in planned[w] if own in absent[w] or own.matrix in sketched]
        for w in planned
    }


def _drop_other_shards(context: FitContext, planned: _ByWorker, lacking: _ByWorker) -> None:
    """Free each shard of the fit's data sets that is not going to be used as it is."""
    calls = {}
    for address in (worker.address for worker in context.session.workers):
        keep = [own.key.token for own in planned.get(address, ()) if own not in lacking[address]]
        calls[address] = Call(BoostWorkerPlugin.drop_shards, context.loaded_ids, keep)
    context.session.call_each(calls)


def _needs(read: _ByWorker) -> Needs:
    needs = Needs()
    for worker, shards in read.items():
        for shard in shards:
            needs.add(shard.matrix, shard.rows, None if shard.matrix.parent else worker)
    return needs


def _build_specs(
    context: FitContext,
    plan: Plan,
    lacking: _ByWorker,
    read: _ByWorker,
    holders: Mapping[Dataset, Holders],
    workers: Sequence[WorkerResources],
) -> dict[str, BuildSpec]:
    """Say what each worker is to do. ``read`` is ``lacking`` and the shards that need margins."""
    session, train, encoding = context.session, context.train.dataset, context.shard_format.encoding
    shared = {own.matrix.dataset for shards in read.values() for own in shards if own.matrix.parent}
    weights, cuts = feature_weights(context), context.shard_format.cuts if train.binned else None

    def rows(worker: WorkerPlan, shard: _PlannedShard, column_map: ColumnMap) -> Rows:
        matrix, own_encoding = shard.matrix, replace(encoding, column_map=column_map)
        peers = peers_of(worker.address, holders[matrix.dataset]) if matrix.parent else None
        return rows_for_worker(session.attempt_id, matrix, shard.rows, own_encoding, peers)

    def shard_spec(worker: WorkerPlan, shard: _PlannedShard) -> ShardSpec:
        matrix = shard.matrix
        return ShardSpec(
            shard.key,
            matrix.key,
            rows(worker, shard, encoding.column_map),
            context.is_binned(matrix, encoding),
            context.needs_extra_bins(matrix, encoding),
            shard.place,
            weights if matrix in context.trained else None,
        )

    hosts, host_disk = {w.address: w.host for w in workers}, Counter[str]()
    for worker in plan.workers:
        host_disk[hosts[worker.address]] += worker.disk
    return {
        worker.address: BuildSpec(
            binning_spec(context, worker, cuts),
            [shard_spec(worker, shard) for shard in lacking[worker.address]],
            {
                shard.key: (model, rows(worker, shard, model.column_map))
                for shard in read[worker.address]
                if (model := context.margin_models.get(shard.matrix))
            },
            {
                dataset.state.id: worker.kept_blocks > 0 and not dataset.is_persisted
                for dataset in context.datasets
                if dataset not in shared
            },
            (worker.disk, host_disk[hosts[worker.address]]),
        )
        for worker in plan.workers
        if read.get(worker.address)
    }


def _build(context: FitContext, plan: Plan, specs: Mapping[str, BuildSpec]) -> None:
    """Have the workers build shards from the blocks that they and their peers hold."""
    session = context.session
    if not any(spec.shards for spec in specs.values()):  # There are only margins to predict.
        with context.timed("boosting"):
            session.run("boosting", build_task, specs, task_name="predicting")
            finish_with_blocks(context, plan)
        return
    count = sum(shard.rows.count for spec in specs.values() for shard in spec.shards)
    with context.timed("binning"):
        with session.progress("binning", count, "rows"):
            start = time.monotonic()
            session.run("binning", build_task, specs)
        # The most, as a step that builds only some of the shards is quicker than a change would be.
        loaded, seconds = context.train.dataset.state, (time.monotonic() - start) / load(plan)
        loaded.binning_seconds = max(loaded.binning_seconds, seconds)
        finish_with_blocks(context, plan)


# On the workers


def build_task(plugin: BoostWorkerPlugin, build: BuildSpec) -> None:
    """Predict this worker's margins, and build its shards."""
    layout, limits = build.binning.layout, build.binning.limits
    if "disk" in layout.places:
        # XGBoost does not ask before it writes, so other matrices' kept blocks must go first.
        held = plugin.store.held(spec.key.matrix for spec in build.shards).values()
        written = sum(own.blocks.disk_bytes for own in held) if layout.blocks_on_disk else 0
        own_bytes, host_bytes = (nbytes - written for nbytes in build.disk)
        plugin.store.disk.make_room(own_bytes, host_bytes, limits)
    for key, (model, rows) in build.margins.items():
        plugin.check_attempt(rows.attempt_id).margins[key] = model.margins(plugin, rows)
    builder = ShardBuilder(plugin, build.binning)
    for spec in build.shards:
        own = plugin.store[spec.key.matrix]
        own.shards = own.shards | {spec.key.token: builder.build(spec)}
        if spec.key.matrix in build.keeps_blocks:
            own.blocks.finish(build.keeps_blocks[spec.key.matrix], limits)
