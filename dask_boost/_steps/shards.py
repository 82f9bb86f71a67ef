"""The binning step: turns each worker's blocks into shards, keeping those that it already has.

No communicator is open meanwhile. The shards agree on their bins because all take the same cuts.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dask_boost._blocks.block import FEATURES
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import Holders, Needs, find_or_read_blocks
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.plan import shard_settings, sketching_group, view_keys
from dask_boost._steps.rows import rows_for_worker
from dask_boost._steps.transfer import (
    finish_with_blocks,
    peers_of,
    planned_ranges,
    transfer_blocks,
)
from dask_boost._table.cache import ShardFormat, ShardRecord
from dask_boost._table.dataset import Dataset
from dask_boost._table.view import View
from dask_boost._worker import process
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.binning import BinningSpec, ShardBuilder, ShardSpec, replace_sides
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.rows import Rows
from dask_boost._worker.store import ShardKey


@dataclass(frozen=True)
class _PlannedShard:
    """A shard that the plan wants on some worker."""

    matrix: View
    rows: range
    """The range of the table's rows whose selected ones it has."""
    place: str
    """``"gpu"``, ``"memory"`` or ``"disk"``."""
    key: ShardKey


_ByWorker = dict[str, list[_PlannedShard]]
_Sides = tuple[ShardKey, str, Rows]
"""A shard, and the token and the rows of the fields that it is to have."""
ShardKeys = dict[str, dict[View, ShardKey]]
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
    projected: int
    """The size that the plan projects for the worker's process."""


def build_shards(
    context: FitContext,
    plan: Plan,
    shard_format: ShardFormat,
    margin_models: Mapping[View, MarginModel],
) -> ShardKeys:
    """Give each worker of the plan its shard of each matrix, and then keep or free the blocks.

    The matrices of ``margin_models`` also get the margins of that model, from their raw rows.
    """
    attempt, views = context.attempt, view_keys(context)
    planned = _planned_shards(context, plan, shard_format)
    held = attempt.call_workers(Call(BoostWorkerPlugin.shard_tokens, context.held_ids))
    lacking = _lacking_shards(context, planned, held)
    tokens = {worker: {shard.key.token for shard in shards} for worker, shards in planned.items()}
    settings = shard_settings(context, shard_format)
    records = {
        worker.address: ShardRecord(
            worker._layout, views, tokens[worker.address], settings[worker.address]
        )
        for worker in plan.workers
    }
    context.train.dataset.cache.record_layout(attempt.addresses, records)
    _drop_other_shards(context, planned, lacking)  # The plan has no room for old and new.
    outdated = {
        worker: [
            shard
            for shard in shards
            if shard not in lacking[worker]
            and held[worker][shard.key.token] != shard.matrix.sides_token()
        ]
        for worker, shards in planned.items()
    }
    if any(outdated.values()):
        _replace_sides(context, shard_format, outdated)
    read = {
        worker: [s for s in shards if s in lacking[worker] or s.matrix in margin_models]
        for worker, shards in planned.items()
    }
    if any(read.values()):
        needs = _needs(read)
        transfer_blocks(context, plan, needs)
        is_shared = any(shard.matrix.is_subset for shards in read.values() for shard in shards)
        holders = find_or_read_blocks(attempt, needs) if is_shared else {}
        specs = _build_specs(context, plan, shard_format, margin_models, lacking, read, holders)
        _build(context, plan, specs)
    elif any(outdated.values()):
        finish_with_blocks(context, None)
    context.train.record_plan(plan)
    for dataset in context.datasets:
        dataset.cache.record_shards(attempt.seconds.get("binning", 0))
    return {
        worker: {shard.matrix: shard.key for shard in shards} for worker, shards in planned.items()
    }


def drop_sketched_shards(context: FitContext) -> None:
    """Free the shards of a ``DaskDMatrix`` after an interruption.

    XGBoost sketches those on all ranks together, and may have finished on only some.
    """
    train = context.train.dataset
    if train.held and not train.binned:
        context.attempt.call_workers(Call(BoostWorkerPlugin.drop_shards, [train.held.id]))


def feature_weights(train: View, column_map: ColumnMap) -> np.ndarray | None:
    """Return a matrix's ``feature_weights``, for the columns that XGBoost sees."""
    weights, table = train.dataset.column_weights, train.table
    if weights is None:
        return None
    return np.asarray(table.features.per_feature(weights))[table.encoder(column_map).sources]


def _planned_shards(context: FitContext, plan: Plan, shard_format: ShardFormat) -> _ByWorker:
    """Return each worker's shards, in the order of ``context.matrices``."""
    planned: _ByWorker = {worker.address: [] for worker in plan.workers}
    common, earlier = shard_format.token, Counter[str]()
    for i, matrix in enumerate(context.matrices):
        matrix_id, ranges = matrix.table.id, planned_ranges(plan, matrix)
        # Folds and views may have the same rows, and each needs a DMatrix of its own.
        role = f"{matrix_id} {matrix.key} {matrix in context.trained}"
        earlier[role] += 1
        role += f" {earlier[role]} {bool(context.folds)}"
        if not context.train.dataset.binned:  # XGBoost's own sketch goes by the weights.
            role += matrix.sides_token("weight") + sketching_group(context)
        for worker in plan.workers:
            rows, place = ranges[worker.address], worker._layout.places[i]
            pages = worker._layout.batch_words if place == "disk" else place
            token = f"{common} {role} {rows} {pages} {worker.device}"
            planned[worker.address].append(
                _PlannedShard(matrix, rows, place, ShardKey(matrix_id, token))
            )
    return planned


def _lacking_shards(
    context: FitContext, planned: _ByWorker, held: Mapping[str, Collection[str]]
) -> _ByWorker:
    """Return those of the planned shards that have to be built, given the tokens that are held."""
    absent = {w: [shard for shard in planned[w] if shard.key.token not in held[w]] for w in planned}
    # XGBoost sketches a raw training matrix on all ranks together, and only once.
    sketched = set() if context.train.dataset.binned else set(context.trained)
    sketched &= {shard.matrix for shards in absent.values() for shard in shards}
    return {
        w: [shard for shard in planned[w] if shard in absent[w] or shard.matrix in sketched]
        for w in planned
    }


def _drop_other_shards(context: FitContext, planned: _ByWorker, lacking: _ByWorker) -> None:
    """Free each shard of the fit's tables that is not going to be used as it is."""
    calls = {}
    for address in context.attempt.addresses:
        keep = [
            shard.key.token for shard in planned.get(address, ()) if shard not in lacking[address]
        ]
        calls[address] = Call(BoostWorkerPlugin.drop_shards, context.held_ids, keep)
    context.session.call_each(calls)


def _replace_sides(context: FitContext, shard_format: ShardFormat, outdated: _ByWorker) -> None:
    """Give shards that were last used by another view the labels and weights of this one."""

    def fields(shard: _PlannedShard) -> list[str]:
        return [name for name in shard.matrix.table.fields if name != FEATURES]

    needs = Needs()
    for shard in itertools.chain(*outdated.values()):
        needs.add(shard.matrix, shard.rows, None, fields(shard))
    holders = find_or_read_blocks(context.attempt, needs)
    specs: dict[str, list[_Sides]] = defaultdict(list)
    for worker, shards in outdated.items():
        for shard in shards:
            matrix = shard.matrix
            peers = peers_of(worker, holders[matrix.dataset])
            rows = rows_for_worker(matrix, shard.rows, shard_format.encoding, peers, fields(shard))
            specs[worker].append((shard.key, matrix.sides_token(), rows))
    with context.attempt.timed("loading"):
        context.attempt.run("loading", _replace_sides_task, specs)


def _needs(read: _ByWorker) -> Needs:
    needs = Needs()
    for worker, shards in read.items():
        for shard in shards:
            needs.add(shard.matrix, shard.rows, None if shard.matrix.is_subset else worker)
    return needs


def _build_specs(
    context: FitContext,
    plan: Plan,
    shard_format: ShardFormat,
    margin_models: Mapping[View, MarginModel],
    lacking: _ByWorker,
    read: _ByWorker,
    holders: Mapping[Dataset, Holders],
) -> dict[str, BuildSpec]:
    """Say what each worker is to do. ``read`` is ``lacking`` and the shards that need margins."""
    train, encoding = context.train.dataset, shard_format.encoding
    readers = {shard.matrix for shards in read.values() for shard in shards}
    counts = Counter(matrix.dataset for matrix in readers)
    shared = {m.dataset for m in readers if m.is_subset or counts[m.dataset] > 1}
    weights = feature_weights(context.train, encoding.column_map)
    cuts = shard_format.cuts if train.binned else None

    def rows(worker: WorkerPlan, shard: _PlannedShard, column_map: ColumnMap) -> Rows:
        matrix, for_model = shard.matrix, replace(encoding, column_map=column_map)
        peers = peers_of(worker.address, holders[matrix.dataset]) if matrix.is_subset else None
        return rows_for_worker(matrix, shard.rows, for_model, peers)

    def shard_spec(worker: WorkerPlan, shard: _PlannedShard) -> ShardSpec:
        matrix = shard.matrix
        return ShardSpec(
            shard.key,
            matrix.key,
            matrix.sides_token(),
            rows(worker, shard, encoding.column_map),
            context.is_binned(matrix, encoding),
            context.needs_extra_bins(matrix, encoding, shard_format.twins),
            shard.place,
            weights if matrix in context.trained else None,
        )

    def margins(worker: WorkerPlan, shard: _PlannedShard) -> tuple[MarginModel, Rows]:
        model = margin_models[shard.matrix]
        return model, rows(worker, shard, model.column_map)

    hosts, host_disk = {w.address: w.host for w in context.attempt.workers}, Counter[str]()
    for worker in plan.workers:
        host_disk[hosts[worker.address]] += worker.disk
    return {
        worker.address: BuildSpec(
            BinningSpec(worker._layout, shard_format.column_map, cuts),
            [shard_spec(worker, shard) for shard in lacking[worker.address]],
            {
                shard.key: margins(worker, shard)
                for shard in read[worker.address]
                if shard.matrix in margin_models
            },
            {
                dataset.table.id: worker._keeps_blocks and not dataset.table.is_persisted
                for dataset in context.datasets
                if dataset not in shared
            },
            (worker.disk, host_disk[hosts[worker.address]]),
            worker.projected,
        )
        for worker in plan.workers
        if read.get(worker.address)
    }


def _build(context: FitContext, plan: Plan, specs: Mapping[str, BuildSpec]) -> None:
    """Have the workers build shards from the blocks that they and their peers hold."""
    attempt = context.attempt
    if not any(spec.shards for spec in specs.values()):  # There are only margins to predict.
        with attempt.timed("boosting"):
            attempt.run("boosting", _build_task, specs, task_name="predicting")
            finish_with_blocks(context, plan)
        return
    count = sum(shard.rows.count for spec in specs.values() for shard in spec.shards)
    with attempt.timed("binning"):
        with attempt.progress("binning", count, "rows"):
            attempt.run("binning", _build_task, specs)
        finish_with_blocks(context, plan)


# On the workers


def _replace_sides_task(attempt: WorkerAttempt, shards: list[_Sides]) -> None:
    for key, token, rows in shards:
        replace_sides(attempt, key, token, rows)


def _build_task(attempt: WorkerAttempt, build: BuildSpec) -> None:
    """Predict this worker's margins, and build its shards."""
    layout, store = build.binning.layout, attempt.store
    if "disk" in layout.places:
        # XGBoost does not ask before it writes, so other matrices' kept blocks must go first.
        matrices = store.held(spec.key.matrix for spec in build.shards).values()
        written = sum(held.blocks.disk_bytes for held in matrices) if layout.blocks_on_disk else 0
        worker_bytes, host_bytes = (nbytes - written for nbytes in build.disk)
        store.disk.make_room(worker_bytes, host_bytes, attempt.limits)
    for key, (model, rows) in build.margins.items():
        still_needed = max(0, build.projected - process.resident())
        attempt.margins[key] = model.margins(attempt, rows, still_needed)
    builder = ShardBuilder(attempt, build.binning)
    for spec in build.shards:
        held = store[spec.key.matrix]
        with attempt.reusing_buffers():
            held.add_shard(spec.key.token, builder.build(spec))
        if spec.key.matrix in build.keeps_blocks:
            held.blocks.finish(build.keeps_blocks[spec.key.matrix], attempt.limits)
