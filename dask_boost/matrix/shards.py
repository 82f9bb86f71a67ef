"""Builds a worker's shards from its blocks. No communicator is open: all ranks share the cuts."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from dask_boost.binning.cuts import Cuts
from dask_boost.cluster import allocators, process_memory
from dask_boost.cluster.agent import Agent, Shard
from dask_boost.config import Limits
from dask_boost.data import gpu
from dask_boost.data.blocks import FEATURES, Values, rows_in
from dask_boost.data.disk import DiskClaim
from dask_boost.data.narrowing import Narrowing
from dask_boost.data.queries import QID, query_sizes, query_weights
from dask_boost.matrix.folding import Folding
from dask_boost.matrix.rows import Rows
from dask_boost.planning.devices import is_cuda
from dask_boost.planning.job import Layout
from dask_boost.planning.memory import MIB, page_headroom


@dataclass(frozen=True)
class ShardSpec:
    token: str
    rows: Rows
    binned: bool
    place: str
    feature_weights: np.ndarray | None
    folding: Folding | None


@dataclass(frozen=True)
class Build:
    nthread: int
    device: str
    layout: Layout
    limits: Limits
    narrowing: Narrowing
    cuts: Cuts | None
    shards: list[ShardSpec]
    xgboost_config: dict[str, Any]


def build(agent: Agent, job: Build) -> None:
    with xgboost.config_context(**job.xgboost_config):
        reference = job.cuts.reference(job.narrowing.types) if job.cuts else None
        for spec in job.shards:
            holding = agent.holding(spec.rows.matrix)
            holding.shard = _shard(agent, job, spec, reference)
            holding.blocks.clear()


class _Batches(xgboost.DataIter):
    """XGBoost makes several passes, each of which reads the blocks afresh."""

    def __init__(
        self,
        batches: Callable[[], Iterator[Values]],
        narrowing: Narrowing,
        on_host: bool = False,
        **paging: Any,
    ) -> None:
        super().__init__(on_host=on_host, **paging)
        self._batches = batches
        self._narrowing = narrowing
        self._pass: Iterator[Values] | None = None

    def reset(self) -> None:
        self._pass = None

    def next(self, input_data: Callable[..., None]) -> bool:
        self._pass = self._pass or self._batches()
        if (batch := next(self._pass, None)) is None:
            return False
        input_data(**self._narrowing.for_xgboost(batch))
        return True


class _Cache:
    """The directory for XGBoost's pages, which it writes with no regard for any limit."""

    def __init__(self, agent: Agent, limits: Limits) -> None:
        self._disk, self._limits = agent.disk, limits
        self.claim: DiskClaim = agent.disk.claim(0, limits)
        with agent.disk.writing(limits):
            self.claim.path.mkdir(mode=0o700)

    def measure(self) -> None:
        """Count the files against the worker's limit."""
        self.claim.nbytes = sum(file.stat().st_size for file in self.claim.path.iterdir())

    def check(self, headroom: int) -> None:
        self.measure()
        self._disk.check(headroom, self._limits)


def _shard(agent: Agent, job: Build, spec: ShardSpec, reference: xgboost.DMatrix | None) -> Shard:
    before, free = process_memory.resident(), gpu.free_bytes(job.device)
    dmatrices, disk_bytes = [], 0
    for part, kept in _parts(agent, spec, job.device):
        cache = _Cache(agent, job.limits) if spec.place == "disk" else None
        dmatrices.append(dmatrix := _features(agent, job, part, kept, reference, cache))
        _set_info(agent, part, kept, dmatrix)
        if cache:
            cache.measure()
            disk_bytes += cache.claim.nbytes
            # XGBoost deletes its own files, so their directory has to outlive the matrix.
            weakref.finalize(dmatrix, lambda claim: None, cache.claim)
    allocators.trim()
    grown, taken = process_memory.resident() - before, free - gpu.free_bytes(job.device)
    return Shard(spec.token, dmatrices, max(0, grown), disk_bytes, job.device, max(0, taken))


def _parts(
    agent: Agent, spec: ShardSpec, device: str
) -> Iterator[tuple[ShardSpec, np.ndarray | None]]:
    """Each DMatrix of a shard, and a mask of its rows unless it has them all."""
    if spec.folding is None:
        yield spec, None
        return
    folds = spec.folding.of_rows(agent, spec.rows)
    # Like any sparse eval set on a CPU, these keep their values.
    test = replace(spec, binned=spec.binned and (is_cuda(device) or not spec.rows.as_sparse))
    for fold in range(spec.folding.folds.count):
        yield spec, folds != fold
        yield test, folds == fold


def _set_info(
    agent: Agent, spec: ShardSpec, kept: np.ndarray | None, dmatrix: xgboost.DMatrix
) -> None:
    sizes = None
    if QID in spec.rows.spans:
        # Set afterwards, queries are whole wherever the pages end.
        dmatrix.set_group(sizes := query_sizes(spec.rows.whole(agent, QID, kept)))
    for name in spec.rows.spans.keys() - {FEATURES, QID}:
        values = spec.rows.whole(agent, name, kept)
        values = values[:, 0] if values.shape[1] == 1 else values
        if name == "weight" and sizes is not None:
            values = query_weights(values, sizes)
        dmatrix.set_info(**{name: values})
    if spec.feature_weights is not None:
        dmatrix.set_info(feature_weights=spec.feature_weights)


def _features(
    agent: Agent,
    job: Build,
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
    period = rows_in(words, job.narrowing.width) if uploads else sys.maxsize

    # A page's edges affect the sums, and so must not depend on the partitions. Others do not.
    enough = sys.maxsize if cache or uploads else words // 2
    passes = itertools.count()

    def batches() -> Iterator[Values]:
        bins = len(job.cuts.values) if job.cuts else 0
        # Of XGBoost's passes over a quantile matrix, the second bins, and takes most of the time.
        is_counted = next(passes) == int(spec.binned)
        for batch in spec.rows.batches(agent, FEATURES, words, period, kept, enough):
            if cache:
                cache.check(page_headroom(batch.shape[0], batch.shape[1], batch.size, bins))
            yield gpu.upload(batch) if uploads else batch
            agent.advance("binning", batch.shape[0] * is_counted)
            if is_counted and batch.size > MIB // 2:
                # XGBoost reallocates its bins for each batch. In a used heap the old copies linger.
                allocators.trim()
            del batch

    options: dict[str, Any] = {"nthread": job.nthread, "enable_categorical": True}
    if not (spec.binned or cache):
        arguments = job.narrowing.for_xgboost(spec.rows.whole(agent, FEATURES, kept))
        agent.advance("binning", arguments["data"].shape[0])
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
    iterator = _Batches(batches, job.narrowing, **paging)
    if not (spec.binned and job.cuts):
        return xgboost.DMatrix(iterator, **options)
    kind = xgboost.ExtMemQuantileDMatrix if paging else xgboost.QuantileDMatrix
    return kind(iterator, ref=reference, max_bin=job.cuts.max_bin, **options)
