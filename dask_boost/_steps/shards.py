"""Builds a worker's shards from its blocks. No communicator is open: all ranks share the cuts."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from dask_boost._binning.cuts import Cuts
from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, Values, rows_in
from dask_boost._blocks.queries import QID, query_sizes, query_weights
from dask_boost._client.dataset import Binning, Dataset, ShardRecord
from dask_boost._client.session import FitSession
from dask_boost._config import Limits, xgboost_config
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.job import Layout
from dask_boost._planning.memory import MIB, page_headroom
from dask_boost._planning.plan import Plan
from dask_boost._steps.folds import Folding, Folds, foldings
from dask_boost._steps.rows import Rows
from dask_boost._steps.transfer import gather, planned_ranges
from dask_boost._worker import process
from dask_boost._worker.disk import DiskClaim
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import Shard


@dataclass(frozen=True)
class _Wanted:
    dataset: Dataset
    rows: range
    place: str
    token: str
    """Equal for two shards if one can stand in for the other."""


class Builder:
    """``datasets`` starts with the training matrix."""

    def __init__(
        self,
        session: FitSession,
        datasets: Sequence[Dataset],
        binning: Binning,
        plan: Plan,
        limits: Limits,
        folds: Folds | None,
    ) -> None:
        self._session, self._binning, self._plan, self._limits = session, binning, plan, limits
        self._datasets, self._folds = datasets, folds
        self._ids = [dataset.state.id for dataset in datasets]
        self._wanted = self._find_wanted()
        held = session.ask("shard_tokens", self._ids)
        # XGBoost sketches raw shards together, once, and folds take a count of all labels.
        all_or_none = folds or not datasets[0].binned
        if all_or_none and any(w[0].token not in held[a] for a, w in self._wanted.items()):
            held = {worker: tokens[1:] for worker, tokens in held.items()}
        self._lacking = {
            worker: [shard for shard in wanted if shard.token not in held[worker]]
            for worker, wanted in self._wanted.items()
        }

    @property
    def has_work(self) -> bool:
        return any(self._lacking.values())

    def fetch_blocks(self) -> None:
        # Shards that are to be replaced go first: the plan has no room for both.
        tokens = {
            worker: [shard.token for shard in wanted if shard not in self._lacking[worker]]
            for worker, wanted in self._wanted.items()
        }
        addresses = [worker.address for worker in self._session.workers]
        self._session.ask_each(
            {w: ("keep_shards", self._ids, tokens.get(w, [])) for w in addresses}
        )
        ranges: dict[Dataset, dict[str, range]] = {}
        for worker, lacking in self._lacking.items():
            for shard in lacking:
                ranges.setdefault(shard.dataset, {})[worker] = shard.rows
        gather(self._session, self._plan, ranges, self._limits)

    def bin(self) -> None:
        encoding, train = self._binning.encoding, self._datasets[0]
        cuts = self._binning.cuts if train.binned else None
        weights = train.column_weights
        if weights is not None:
            weights = weights[train.encoder(encoding.column_map).sources]
        by_worker, jobs = {}, {}
        if self._folds:
            rows = {
                a: Rows.from_dataset(self._session.id, train, w[0].rows, encoding)
                for a, w in self._wanted.items()
            }
            by_worker = foldings(self._session, self._folds, train, rows)
        for worker in self._plan.workers:
            specs = [
                ShardSpec(
                    shard.token,
                    Rows.from_dataset(self._session.id, shard.dataset, shard.rows, encoding),
                    shard.dataset.is_binned_with(train, encoding),
                    shard.place,
                    weights if shard.dataset is train else None,
                    by_worker.get(worker.address),
                )
                for shard in self._lacking[worker.address]
            ]
            if specs:
                jobs[worker.address] = BuildSpec(
                    worker.nthread,
                    worker.device,
                    worker._layout,
                    self._limits,
                    encoding.column_map,
                    cuts,
                    specs,
                    xgboost_config(),
                )
        count = sum(len(shard.rows) for lacking in self._lacking.values() for shard in lacking)
        with self._session.step(
            "binning", count * (self._folds.count if self._folds else 1), "rows"
        ):
            self._session.run("binning", build, jobs)
        self._session.ask_all("drop_blocks", self._ids)

    def remember(self) -> None:
        """Let the next plan prefer what is now built."""
        self._datasets[0].state.built = {
            w.address: ShardRecord(w._layout, [shard.token for shard in self._wanted[w.address]])
            for w in self._plan.workers
        }
        self._datasets[0].state.plan = self._plan
        for dataset in self._datasets:
            dataset.state.has_shards = True

    def _find_wanted(self) -> dict[str, list[_Wanted]]:
        workers = self._plan.workers
        wanted: dict[str, list[_Wanted]] = {worker.address: [] for worker in workers}
        for i, dataset in enumerate(self._datasets):
            role = f"{self._binning.token} {self._ids[i]} {not i} {self._folds}"
            ranges = planned_ranges(self._plan, dataset)
            for worker in workers:
                rows, place = ranges[worker.address], worker._layout.places[i]
                pages = worker._layout.batch_words if place == "disk" else place
                token = f"{role} {rows} {pages} {worker.device}"
                wanted[worker.address].append(_Wanted(dataset, rows, place, token))
        return wanted


@dataclass(frozen=True)
class ShardSpec:
    token: str
    rows: Rows
    binned: bool
    place: str
    feature_weights: np.ndarray | None
    folding: Folding | None


@dataclass(frozen=True)
class BuildSpec:
    nthread: int
    device: str
    layout: Layout
    limits: Limits
    column_map: ColumnMap
    cuts: Cuts | None
    shards: list[ShardSpec]
    xgboost_config: dict[str, Any]


def build(plugin: BoostWorkerPlugin, job: BuildSpec) -> None:
    with xgboost.config_context(**job.xgboost_config):
        reference = job.cuts.reference(job.column_map.types) if job.cuts else None
        for spec in job.shards:
            holding = plugin.holding(spec.rows.matrix)
            holding.shard = _shard(plugin, job, spec, reference)
            holding.blocks.clear()


class _Batches(xgboost.DataIter):
    """XGBoost makes several passes, each of which reads the blocks afresh."""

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


class _Cache:
    """The directory for XGBoost's pages, which it writes with no regard for any limit."""

    def __init__(self, plugin: BoostWorkerPlugin, limits: Limits) -> None:
        self._disk, self._limits = plugin.disk, limits
        self.claim: DiskClaim = plugin.disk.claim(0, limits)
        with plugin.disk.writing(limits):
            self.claim.path.mkdir(mode=0o700)

    def measure(self) -> None:
        """Count the files against the worker's limit."""
        self.claim.nbytes = sum(file.stat().st_size for file in self.claim.path.iterdir())

    def check(self, headroom: int) -> None:
        self.measure()
        self._disk.check(headroom, self._limits)


def _shard(
    plugin: BoostWorkerPlugin, job: BuildSpec, spec: ShardSpec, reference: xgboost.DMatrix | None
) -> Shard:
    before, free = process.resident(), gpu.free_bytes(job.device)
    dmatrices, disk_bytes = [], 0
    for part, kept in _parts(plugin, spec, job.device):
        cache = _Cache(plugin, job.limits) if spec.place == "disk" else None
        dmatrices.append(dmatrix := _features(plugin, job, part, kept, reference, cache))
        _set_info(plugin, part, kept, dmatrix)
        if cache:
            cache.measure()
            disk_bytes += cache.claim.nbytes
            # XGBoost deletes its own files, so their directory has to outlive the matrix.
            weakref.finalize(dmatrix, lambda claim: None, cache.claim)
    process.trim()
    grown, taken = process.resident() - before, free - gpu.free_bytes(job.device)
    return Shard(spec.token, dmatrices, max(0, grown), disk_bytes, job.device, max(0, taken))


def _parts(
    plugin: BoostWorkerPlugin, spec: ShardSpec, device: str
) -> Iterator[tuple[ShardSpec, np.ndarray | None]]:
    """Each DMatrix of a shard, and a mask of its rows unless it has them all."""
    if spec.folding is None:
        yield spec, None
        return
    folds = spec.folding.of_rows(plugin, spec.rows)
    # Like any sparse eval set on a CPU, these keep their values.
    test = replace(spec, binned=spec.binned and (is_cuda(device) or not spec.rows.as_sparse))
    for fold in range(spec.folding.folds.count):
        yield spec, folds != fold
        yield test, folds == fold


def _set_info(
    plugin: BoostWorkerPlugin, spec: ShardSpec, kept: np.ndarray | None, dmatrix: xgboost.DMatrix
) -> None:
    sizes = None
    if QID in spec.rows.spans:
        # Set afterwards, queries are whole wherever the pages end.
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
    job: BuildSpec,
    spec: ShardSpec,
    kept: np.ndarray | None,
    reference: xgboost.DMatrix | None,
    cache: _Cache | None,
) -> xgboost.DMatrix:
    is_empty = not (spec.rows.count if kept is None else kept.any())
    pages_to_gpu = is_cuda(job.device) and spec.place != "gpu" and not is_empty
    # Sparse rows are binned on the host, from where XGBoost moves bins but cannot page them.
    uploads = pages_to_gpu or (is_cuda(job.device) and not spec.rows.as_sparse)
    words = job.layout.batch_words
    period = rows_in(words, job.column_map.width) if uploads else sys.maxsize

    # A page's edges affect the sums, and so must not depend on the partitions. Others do not.
    enough = sys.maxsize if cache or uploads else words // 2
    passes = itertools.count()

    def batches() -> Iterator[Values]:
        bins = len(job.cuts.values) if job.cuts else 0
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

    options: dict[str, Any] = {"nthread": job.nthread, "enable_categorical": True}
    if not (spec.binned or cache):
        arguments = job.column_map.for_xgboost(spec.rows.whole(plugin, FEATURES, kept))
        plugin.advance("binning", arguments["data"].shape[0])
        return xgboost.DMatrix(**arguments, **options)
    paging: dict[str, Any] = {}
    if cache and (pages_to_gpu or not is_cuda(job.device)):
        paging = {"cache_prefix": str(cache.claim.path / "page")}
    elif pages_to_gpu:
        paging = {
            "cache_prefix": "",
            "on_host": True,
            "min_cache_page_bytes": job.layout.page_bytes,
        }
        options["cache_host_ratio"] = 1.0  # XGBoost would size its share by all of the GPU.
    iterator = _Batches(batches, job.column_map, **paging)
    if not (spec.binned and job.cuts):
        return xgboost.DMatrix(iterator, **options)
    kind = xgboost.ExtMemQuantileDMatrix if paging else xgboost.QuantileDMatrix
    return kind(iterator, ref=reference, max_bin=job.cuts.max_bin, **options)
