"""The binning step: turns each worker's blocks into shards, keeping those that it already has.

No communicator is open meanwhile. The shards agree on their bins because all take the same cuts.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xgboost

from dask_boost._binning.cuts import Cuts
from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, Values, rows_that_fit
from dask_boost._client.dataset import ShardRecord
from dask_boost._client.selection import Selection
from dask_boost._config import Limits, xgboost_config
from dask_boost._fault_points import fault_point
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.job import Layout
from dask_boost._planning.memory import MIB, page_headroom
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.plan import selection_keys
from dask_boost._steps.rows import Rows
from dask_boost._steps.transfer import (
    Needs,
    find_or_read_blocks,
    finish_with_blocks,
    peers_of,
    planned_ranges,
    transfer_blocks,
)
from dask_boost._worker import process
from dask_boost._worker.disk import DiskClaim
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import Shard, ShardKey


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
class _ShardSpec:
    """What a worker needs in order to build one shard."""

    key: ShardKey
    selection: str
    rows: Rows
    binned: bool
    has_extra_bins: bool
    place: str
    feature_weights: np.ndarray | None
    is_only_reader: bool
    """Whether nothing else reads the worker's blocks of the matrix, which can then leave RAM."""
    keeps_blocks: bool


@dataclass(frozen=True)
class _BuildSpec:
    """The shards that one worker is to build, and what they have in common."""

    nthread: int
    device: str
    layout: Layout
    limits: Limits
    column_map: ColumnMap
    cuts: Cuts | None
    margin_model: MarginModel | None
    shards: list[_ShardSpec]
    disk: tuple[int, int]
    """The disk space that the plan needs on this worker, and on all workers of its host."""
    xgboost_config: dict[str, Any]


def build_shards(context: FitContext, plan: Plan) -> ShardKeys:
    """Give each worker of the plan its shard of each matrix, and then keep or free the blocks."""
    planned, selections = _planned_shards(context, plan), selection_keys(context)
    lacking = _lacking_shards(context, planned)
    # The next plan prefers this layout, so it keeps what is built even if this step is cut short.
    context.train.dataset.state.built = {
        w.address: ShardRecord(w._layout, selections, {own.key.token for own in planned[w.address]})
        for w in plan.workers
    }
    _drop_other_shards(context, planned, lacking)  # The plan has no room for old and new.
    if any(lacking.values()):
        needs = Needs()
        for worker, shards in lacking.items():
            for shard in shards:
                needs.add(shard.matrix, shard.rows, None if shard.matrix.parent else worker)
        transfer_blocks(context, plan, needs)
        _build(context, plan, lacking, needs)
    context.train.plan = plan
    for dataset in context.datasets:
        dataset.state.has_shards = True
    return {worker: {own.matrix: own.key for own in shards} for worker, shards in planned.items()}


def drop_sketched_shards(context: FitContext) -> None:
    """Free the shards of a ``DaskDMatrix`` after an interruption.

    XGBoost sketches those on all ranks together, and may have finished on only some.
    """
    if not context.train.dataset.binned and (loaded := context.train.dataset.loaded):
        context.session.call_workers(Call(BoostWorkerPlugin.drop_shards, [loaded.id]))


def _planned_shards(context: FitContext, plan: Plan) -> _ByWorker:
    """Return each worker's shards, in the order of ``context.matrices``."""
    planned: _ByWorker = {worker.address: [] for worker in plan.workers}
    common = f"{context.shard_format.token} {context.margin_model and context.margin_model.digest}"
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


def _build(context: FitContext, plan: Plan, lacking: _ByWorker, needs: Needs) -> None:
    """Have the workers build shards from the blocks that they and their peers hold."""
    session, train, encoding = context.session, context.train.dataset, context.shard_format.encoding
    shared = {
        own.matrix.dataset for shards in lacking.values() for own in shards if own.matrix.parent
    }
    holders = find_or_read_blocks(context, needs) if shared else {}
    weights = train.column_weights
    if weights is not None:
        weights = weights[train.encoder(encoding.column_map).sources]

    def shard_spec(worker: WorkerPlan, shard: _PlannedShard) -> _ShardSpec:
        matrix, dataset = shard.matrix, shard.matrix.dataset
        peers = peers_of(worker.address, holders[dataset]) if matrix.parent else None
        return _ShardSpec(
            shard.key,
            matrix.key,
            Rows.for_worker(session.attempt_id, matrix, shard.rows, encoding, peers),
            context.is_binned(matrix, encoding),
            context.needs_extra_bins(matrix, encoding),
            shard.place,
            weights if matrix in context.trained else None,
            dataset not in shared,
            worker.kept_blocks > 0 and not dataset.is_persisted,
        )

    hosts, host_disk = {w.address: w.host for w in session.workers}, Counter[str]()
    for worker in plan.workers:
        host_disk[hosts[worker.address]] += worker.disk
    specs = {
        worker.address: _BuildSpec(
            worker.nthread,
            worker.device,
            worker._layout,
            context.limits,
            encoding.column_map,
            context.shard_format.cuts if train.binned else None,
            context.margin_model,
            [shard_spec(worker, shard) for shard in lacking[worker.address]],
            (worker.disk, host_disk[hosts[worker.address]]),
            xgboost_config(),
        )
        for worker in plan.workers
        if lacking[worker.address]
    }
    count = sum(shard.rows.count for spec in specs.values() for shard in spec.shards)
    with context.timed("binning"):
        with session.progress("binning", count, "rows"):
            session.run("binning", _build_task, specs)
        finish_with_blocks(context, plan)


# On the workers


def _build_task(plugin: BoostWorkerPlugin, build: _BuildSpec) -> None:
    if "disk" in build.layout.places:
        # XGBoost does not ask before it writes, so other matrices' kept blocks must go first.
        held = plugin.store.held(spec.key.matrix for spec in build.shards).values()
        written = sum(own.blocks.disk_bytes for own in held) if build.layout.blocks_on_disk else 0
        own_bytes, host_bytes = (nbytes - written for nbytes in build.disk)
        plugin.store.disk.make_room(own_bytes, host_bytes, build.limits)

    @functools.cache
    def reference(has_extra_bins: bool) -> _Reference | None:
        if build.cuts is None:
            return None
        cuts = build.cuts.extended(build.column_map) if has_extra_bins else build.cuts
        return _Reference(cuts.reference(build.column_map.types), cuts.max_bin)

    with xgboost.config_context(**build.xgboost_config):
        for spec in build.shards:
            shard = _shard(plugin, build, spec, reference(spec.has_extra_bins))
            own = plugin.store[spec.key.matrix]
            own.shards = own.shards | {spec.key.token: shard}
            if spec.is_only_reader:
                own.blocks.finish(spec.keeps_blocks, build.limits)


class _Reference(NamedTuple):
    """The arguments that make XGBoost adopt our cuts."""

    ref: xgboost.DMatrix
    max_bin: int


class _Batches(xgboost.DataIter):
    """Hands XGBoost the rows. It makes several passes, each of which reads the blocks afresh."""

    def __init__(
        self,
        batches: Callable[[], Iterator[Values]],
        column_map: ColumnMap,
        on_host: bool = False,
        **paging: Any,
    ) -> None:
        super().__init__(on_host=on_host, **paging)
        self._batches = batches
        self._column_map = column_map
        self._pass: Iterator[Values] | None = None

    def reset(self) -> None:
        self._pass = None

    def next(self, input_data: Callable[..., None]) -> bool:
        self._pass = self._pass or self._batches()
        if (batch := next(self._pass, None)) is None:
            return False
        input_data(**self._column_map.for_xgboost(batch))
        return True


class _PageDirectory:
    """The directory for XGBoost's pages, which it writes with no regard for any limit."""

    def __init__(self, plugin: BoostWorkerPlugin, limits: Limits) -> None:
        self._disk, self._limits = plugin.store.disk, limits
        self.claim: DiskClaim = plugin.store.disk.claim(0, limits)
        with plugin.store.disk.writing(limits):
            self.claim.path.mkdir(mode=0o700)

    def measure(self) -> None:
        """Count the files against the worker's limit."""
        with self._disk.writing(self._limits):
            self.claim.nbytes = sum(file.stat().st_size for file in self.claim.files())

    def finish(self) -> DiskClaim:
        """Return the claim on the pages, which are now complete."""
        self.measure()
        with self._disk.writing(self._limits):
            self.claim.seal()
        return self.claim

    def check(self, headroom: int) -> None:
        """Raise unless the disk has room for so many more bytes."""
        self.measure()
        self._disk.check(headroom, self._limits)


def _shard(
    plugin: BoostWorkerPlugin, build: _BuildSpec, spec: _ShardSpec, reference: _Reference | None
) -> Shard:
    """Build one shard, and measure what it takes."""
    fault_point("binning")
    before, free = process.resident(), gpu.free_bytes(build.device)
    cache = _PageDirectory(plugin, build.limits) if spec.place == "disk" else None
    dmatrix = _features(plugin, build, spec, reference, cache)
    spec.rows.set_info(plugin, dmatrix)
    if spec.feature_weights is not None:
        dmatrix.set_info(feature_weights=spec.feature_weights)
    if pages := cache.finish() if cache else None:
        # XGBoost deletes its own files, so their directory has to outlive the matrix.
        weakref.finalize(dmatrix, lambda claim: None, pages)
    margins = build.margin_model.margins(plugin, spec.rows) if build.margin_model else None
    process.trim()
    grown, taken = process.resident() - before, free - gpu.free_bytes(build.device)
    return Shard(
        dmatrix,
        spec.selection,
        "base_margin" in spec.rows.pieces,
        margins,
        max(0, grown),
        pages,
        build.device,
        max(0, taken),
    )


def _features(
    plugin: BoostWorkerPlugin,
    build: _BuildSpec,
    spec: _ShardSpec,
    reference: _Reference | None,
    cache: _PageDirectory | None,
) -> xgboost.DMatrix:
    """Return a DMatrix of the features, of whichever class suits their place and device."""
    pages_to_gpu = is_cuda(build.device) and spec.place != "gpu" and spec.rows.count > 0
    # Sparse rows are binned on the host, from where XGBoost moves bins but cannot page them.
    uploads = pages_to_gpu or (is_cuda(build.device) and not spec.rows.as_sparse)
    words = build.layout.batch_words
    period = rows_that_fit(words, build.column_map.width) if uploads else sys.maxsize

    # Where pages end affects the order of sums, so it must not depend on the partitions. In RAM
    # a batch may end where a block does, which saves a copy.
    enough = sys.maxsize if cache or uploads else words // 2
    passes = itertools.count()

    def batches() -> Iterator[Values]:
        bins = len(build.cuts.values) if build.cuts else 0
        # Of XGBoost's passes over a quantile matrix, the second bins, and takes most of the time.
        is_counted = next(passes) == int(spec.binned)
        for batch in spec.rows.batches(plugin, FEATURES, words, period, enough):
            if cache:
                cache.check(page_headroom(batch.shape[0], batch.shape[1], batch.size, bins))
            yield gpu.upload(batch) if uploads else batch
            plugin.advance("binning", batch.shape[0] * is_counted)
            if is_counted and batch.size > MIB // 2:
                # XGBoost reallocates its bins for each batch. In a used heap the old copies linger.
                process.trim()
            del batch

    options: dict[str, Any] = {"nthread": build.nthread, "enable_categorical": True}
    if not (spec.binned or cache):
        arguments = build.column_map.for_xgboost(spec.rows.whole(plugin, FEATURES))
        plugin.advance("binning", arguments["data"].shape[0])
        return xgboost.DMatrix(**arguments, **options)
    paging: dict[str, Any] = {}
    if cache and (pages_to_gpu or not is_cuda(build.device)):
        paging = {"cache_prefix": str(cache.claim.path / "page")}
    elif pages_to_gpu:
        paging = {
            "cache_prefix": "",
            "on_host": True,
            "min_cache_page_bytes": build.layout.page_bytes,
        }
        options["cache_host_ratio"] = 1.0  # XGBoost would size its share by all of the GPU.
    iterator = _Batches(batches, build.column_map, **paging)
    if not (spec.binned and reference):
        return xgboost.DMatrix(iterator, **options)
    kind = xgboost.ExtMemQuantileDMatrix if paging else xgboost.QuantileDMatrix
    return kind(iterator, ref=reference.ref, max_bin=reference.max_bin, **options)
