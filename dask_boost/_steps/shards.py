"""The binning step: turns each worker's blocks into shards, keeping those that it already has.

No communicator is open meanwhile. The shards agree on their bins because all take the same cuts.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from dask_boost._binning.cuts import Cuts
from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, Values, rows_that_fit
from dask_boost._blocks.queries import QID, query_sizes, query_weights
from dask_boost._client.dataset import Dataset, ShardRecord
from dask_boost._config import Limits, xgboost_config
from dask_boost._fault_points import fault_point
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.job import Layout
from dask_boost._planning.memory import MIB, page_headroom
from dask_boost._planning.plan import Plan
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.folds import WorkerFolds, split_into_folds
from dask_boost._steps.rows import Rows
from dask_boost._steps.transfer import planned_ranges, transfer_blocks
from dask_boost._worker import process
from dask_boost._worker.disk import DiskClaim
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import Shard


@dataclass(frozen=True)
class _PlannedShard:
    """A shard that the plan wants on some worker."""

    dataset: Dataset
    rows: range
    place: str
    """``"gpu"``, ``"memory"`` or ``"disk"``."""
    token: str
    """Equal for two shards if one can replace the other."""


_ByWorker = dict[str, list[_PlannedShard]]


@dataclass(frozen=True)
class _ShardSpec:
    """What a worker needs in order to build one shard."""

    token: str
    rows: Rows
    binned: bool
    place: str
    feature_weights: np.ndarray | None
    worker_folds: WorkerFolds | None


@dataclass(frozen=True)
class _BuildSpec:
    """The shards that one worker is to build, and what they have in common."""

    nthread: int
    device: str
    layout: Layout
    limits: Limits
    column_map: ColumnMap
    cuts: Cuts | None
    shards: list[_ShardSpec]
    xgboost_config: dict[str, Any]


def build_shards(context: FitContext, plan: Plan) -> None:
    """Give each worker of the plan its shard of each matrix, and then free the blocks."""
    planned = _planned_shards(context, plan)
    lacking = _lacking_shards(context, planned)
    # The next plan prefers this layout, so it keeps what is built even if this step is cut short.
    context.train.state.built = {
        w.address: ShardRecord(w._layout, [shard.token for shard in planned[w.address]])
        for w in plan.workers
    }
    if any(lacking.values()):
        _drop_other_shards(context, planned, lacking)  # The plan has no room for old and new.
        ranges: dict[Dataset, dict[str, range]] = {}
        for worker, shards in lacking.items():
            for shard in shards:
                ranges.setdefault(shard.dataset, {})[worker] = shard.rows
        transfer_blocks(context, plan, ranges)
        with context.timed("binning"):
            _build(context, plan, lacking)
            drop = Call(BoostWorkerPlugin.drop_blocks, context.loaded_ids)
            context.session.call_claimed_workers(drop)
    context.train.state.plan = plan
    for dataset in context.datasets:
        dataset.state.has_shards = True


def drop_sketched_shards(context: FitContext) -> None:
    """Free the shards of a ``DaskDMatrix`` after an interruption.

    XGBoost sketches those on all ranks together, and may have finished on only some.
    """
    if not context.train.binned and (loaded := context.train.loaded):
        context.session.call_workers(Call(BoostWorkerPlugin.drop_shards, [loaded.id]))


def _planned_shards(context: FitContext, plan: Plan) -> _ByWorker:
    """Return each worker's shards, starting with that of the training matrix."""
    planned: _ByWorker = {worker.address: [] for worker in plan.workers}
    for i, dataset in enumerate(context.datasets):
        role = f"{context.shard_format.token} {dataset.state.id} {dataset is context.train}"
        ranges = planned_ranges(plan, dataset)
        for worker in plan.workers:
            rows, place = ranges[worker.address], worker._layout.places[i]
            pages = worker._layout.batch_words if place == "disk" else place
            token = f"{role} {context.folds} {rows} {pages} {worker.device}"
            planned[worker.address].append(_PlannedShard(dataset, rows, place, token))
    return planned


def _lacking_shards(context: FitContext, planned: _ByWorker) -> _ByWorker:
    """Return those of the planned shards that have to be built."""
    held = context.session.call_workers(Call(BoostWorkerPlugin.shard_tokens, context.loaded_ids))
    # XGBoost sketches raw shards together, once, and folds take a count of all labels.
    all_or_none = context.folds or not context.train.binned
    if all_or_none and any(own[0].token not in held[w].values() for w, own in planned.items()):
        for tokens in held.values():
            tokens.pop(context.train.state.id, None)
    return {
        worker: [shard for shard in shards if shard.token not in held[worker].values()]
        for worker, shards in planned.items()
    }


def _drop_other_shards(context: FitContext, planned: _ByWorker, lacking: _ByWorker) -> None:
    """Free each shard of the fit's matrices that is not going to be used as it is."""
    calls = {}
    for address in (worker.address for worker in context.session.workers):
        keep = [shard.token for shard in planned.get(address, ()) if shard not in lacking[address]]
        calls[address] = Call(BoostWorkerPlugin.drop_shards, context.loaded_ids, keep)
    context.session.call_each(calls)


def _build(context: FitContext, plan: Plan, lacking: _ByWorker) -> None:
    """Have the workers build shards from blocks that they already hold."""
    session, train, encoding = context.session, context.train, context.shard_format.encoding

    def rows_of(shard: _PlannedShard) -> Rows:
        return Rows.from_dataset(session.attempt_id, shard.dataset, shard.rows, encoding)

    weights = train.column_weights
    if weights is not None:
        weights = weights[train.encoder(encoding.column_map).sources]
    worker_folds = {}
    if context.folds:  # Then every worker lacks its one shard.
        rows = {worker: rows_of(shards[0]) for worker, shards in lacking.items()}
        worker_folds = split_into_folds(session, context.folds, train, rows)
    specs = {
        worker.address: _BuildSpec(
            worker.nthread,
            worker.device,
            worker._layout,
            context.limits,
            encoding.column_map,
            context.shard_format.cuts if train.binned else None,
            [
                _ShardSpec(
                    shard.token,
                    rows_of(shard),
                    shard.dataset.is_binned_with(train, encoding),
                    shard.place,
                    weights if shard.dataset is train else None,
                    worker_folds.get(worker.address),
                )
                for shard in lacking[worker.address]
            ],
            xgboost_config(),
        )
        for worker in plan.workers
        if lacking[worker.address]
    }
    count = sum(len(shard.rows) for shards in lacking.values() for shard in shards)
    with session.progress("binning", count * (context.folds.count if context.folds else 1), "rows"):
        session.run("binning", _build_task, specs)


# On the workers


def _build_task(plugin: BoostWorkerPlugin, build: _BuildSpec) -> None:
    with xgboost.config_context(**build.xgboost_config):
        reference = build.cuts.reference(build.column_map.types) if build.cuts else None
        for spec in build.shards:
            held = plugin.store[spec.rows.matrix]
            held.shard = _shard(plugin, build, spec, reference)
            held.blocks.clear()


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
    plugin: BoostWorkerPlugin,
    build: _BuildSpec,
    spec: _ShardSpec,
    reference: xgboost.DMatrix | None,
) -> Shard:
    """Build one shard, and measure what it takes."""
    fault_point("binning")
    before, free = process.resident(), gpu.free_bytes(build.device)
    dmatrices, pages = [], []
    for part, kept in _dmatrix_rows(plugin, spec, build.device):
        cache = _PageDirectory(plugin, build.limits) if spec.place == "disk" else None
        dmatrices.append(dmatrix := _features(plugin, build, part, kept, reference, cache))
        _set_info(plugin, part, kept, dmatrix)
        if cache:
            pages.append(cache.finish())
            # XGBoost deletes its own files, so their directory has to outlive the matrix.
            weakref.finalize(dmatrix, lambda claim: None, cache.claim)
    process.trim()
    grown, taken = process.resident() - before, free - gpu.free_bytes(build.device)
    return Shard(spec.token, dmatrices, max(0, grown), pages, build.device, max(0, taken))


def _dmatrix_rows(
    plugin: BoostWorkerPlugin, spec: _ShardSpec, device: str
) -> Iterator[tuple[_ShardSpec, np.ndarray | None]]:
    """Yield the spec of each DMatrix of a shard, and a mask of its rows unless it has them all."""
    if spec.worker_folds is None:
        yield spec, None
        return
    folds = spec.worker_folds.folds_of(plugin, spec.rows)
    # Like any sparse eval set on a CPU, these keep their values.
    test = replace(spec, binned=spec.binned and (is_cuda(device) or not spec.rows.as_sparse))
    for fold in range(spec.worker_folds.folds.count):
        yield spec, folds != fold
        yield test, folds == fold


def _set_info(
    plugin: BoostWorkerPlugin, spec: _ShardSpec, kept: np.ndarray | None, dmatrix: xgboost.DMatrix
) -> None:
    """Give a DMatrix its labels, weights, queries and other fields."""
    sizes = None
    if QID in spec.rows.spans:
        # XGBoost would split a query that spans two batches, so the queries are set afterwards.
        dmatrix.set_group(sizes := query_sizes(spec.rows.whole(plugin, QID, kept)))
    for name in spec.rows.spans.keys() - {FEATURES, QID}:
        values = spec.rows.whole(plugin, name, kept)
        values = values[:, 0] if values.shape[1] == 1 else values
        if name == "weight" and sizes is not None:
            values = query_weights(values, sizes)
        dmatrix.set_info(**{name: values})
    if spec.feature_weights is not None:
        dmatrix.set_info(feature_weights=spec.feature_weights)


def _features(
    plugin: BoostWorkerPlugin,
    build: _BuildSpec,
    spec: _ShardSpec,
    kept: np.ndarray | None,
    reference: xgboost.DMatrix | None,
    cache: _PageDirectory | None,
) -> xgboost.DMatrix:
    """Return a DMatrix of the features, of whichever class suits their place and device."""
    is_empty = not (spec.rows.count if kept is None else kept.any())
    pages_to_gpu = is_cuda(build.device) and spec.place != "gpu" and not is_empty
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
        for batch in spec.rows.batches(plugin, FEATURES, words, period, kept, enough):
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
        arguments = build.column_map.for_xgboost(spec.rows.whole(plugin, FEATURES, kept))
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
    if not (spec.binned and build.cuts):
        return xgboost.DMatrix(iterator, **options)
    kind = xgboost.ExtMemQuantileDMatrix if paging else xgboost.QuantileDMatrix
    return kind(iterator, ref=reference, max_bin=build.cuts.max_bin, **options)
