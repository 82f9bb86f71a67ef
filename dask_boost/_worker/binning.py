"""Builds a shard from rows, in RAM, on disk or on a GPU. No communicator may be open meanwhile."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xgboost

from dask_boost._binning.cuts import Cuts
from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, REPLACEABLE, Values, rows_that_fit
from dask_boost._fault_points import fault_point
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.devices import is_cuda
from dask_boost._planning.job import Layout
from dask_boost._planning.memory import MIB, page_headroom
from dask_boost._worker import process
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.device import configured
from dask_boost._worker.disk import DiskClaim
from dask_boost._worker.rows import Rows
from dask_boost._worker.store import Shard, ShardKey

_MOST_HELD_WORDS = 2**18
"""The rows of a shard up to this size are read once, and held for all of XGBoost's passes."""
_LEAST_FRAME_ROWS = 2**14
"""XGBoost 3.5 bins a frame a quarter faster than an array. Fewer rows do not repay making one."""


@dataclass(frozen=True)
class ShardSpec:
    """What a worker needs in order to build one shard."""

    key: ShardKey
    view: str
    sides: str
    rows: Rows
    binned: bool
    has_extra_bins: bool
    place: str
    feature_weights: np.ndarray | None


@dataclass(frozen=True)
class BinningSpec:
    """What all shards of one worker have in common."""

    layout: Layout
    column_map: ColumnMap
    cuts: Cuts | None


class ShardBuilder:
    """Builds the shards of one worker. They agree on their bins, as all take the same cuts."""

    def __init__(self, attempt: WorkerAttempt, binning: BinningSpec) -> None:
        self._attempt, self._binning = attempt, binning
        self._references: dict[bool, _Reference] = {}

    def build(self, spec: ShardSpec) -> Shard:
        """Build one shard, and measure what it takes."""
        attempt, binning = self._attempt, self._binning
        fault_point("binning")
        with configured(attempt.settings.xgboost_config, attempt.device):
            reference = self._reference(spec.has_extra_bins)
            before, free = process.resident(), gpu.free_bytes(attempt.device)
            cache = _PageDirectory(attempt) if spec.place == "disk" else None
            with attempt.store.disk.paging([cache.claim.path] if cache else []):
                dmatrix = _features(attempt, binning, spec, reference, cache)
            spec.rows.set_info(attempt, dmatrix)
            if spec.feature_weights is not None:
                dmatrix.set_info(feature_weights=spec.feature_weights)
        pages = cache.finish() if cache else None
        if pages:
            # XGBoost deletes its own files, so their directory has to outlive the matrix.
            weakref.finalize(dmatrix, lambda claim: None, pages)
        process.trim()
        return Shard(
            dmatrix=dmatrix,
            view=spec.view,
            sides=spec.sides,
            has_base_margin="base_margin" in spec.rows.pieces,
            model_margins=None,
            memory_bytes=max(0, process.resident() - before),
            pages=pages,
            device=attempt.device,
            gpu_bytes=max(0, free - gpu.free_bytes(attempt.device)),
        )

    def _reference(self, has_extra_bins: bool) -> _Reference | None:
        cuts, column_map = self._binning.cuts, self._binning.column_map.of_shards
        if cuts and has_extra_bins not in self._references:
            cuts = cuts.extended(column_map) if has_extra_bins else cuts
            reference = _Reference(cuts.reference(column_map.types), cuts.max_bin)
            self._references[has_extra_bins] = reference
        return self._references.get(has_extra_bins)


def replace_sides(attempt: WorkerAttempt, key: ShardKey, sides: str, rows: Rows) -> None:
    """Give a shard the labels, weights, margins and bounds of another view of the same rows."""
    held, shard = attempt.store[key.matrix], attempt.store.shard(key)
    held.add_shard(key.token, replace(shard, sides=None))  # The new ones may be refused half way.
    shard.dmatrix.set_info(**{name: np.empty(0, np.float32) for name in REPLACEABLE})
    rows.set_info(attempt, shard.dmatrix)
    has_margin = "base_margin" in rows.pieces
    held.add_shard(key.token, replace(shard, sides=sides, has_base_margin=has_margin))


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
        self._names: list[str] | None = None
        self._types: list[str] | None = None

    def reset(self) -> None:
        self._pass = None

    def next(self, input_data: Callable[..., None]) -> bool:
        self._pass = self._pass or self._batches()
        batch = next(self._pass, None)
        if batch is None:
            return False
        arguments = self._column_map.for_xgboost(batch)
        self._names, self._types = arguments.get("feature_names"), arguments["feature_types"]
        if isinstance(arguments["data"], np.ndarray) and len(batch) >= _LEAST_FRAME_ROWS:
            arguments["data"] = pd.DataFrame(arguments["data"], copy=False)
        input_data(**arguments)
        return True

    def remove_made_up_names(self, dmatrix: xgboost.DMatrix) -> None:
        """Remove the names and types that XGBoost has made up for the columns of a frame."""
        if self._names is None:
            dmatrix.feature_names = None
        if self._types is None:
            dmatrix.feature_types = None


class _PageDirectory:
    """The directory for XGBoost's pages, which it writes with no regard for any limit."""

    def __init__(self, attempt: WorkerAttempt) -> None:
        self._disk, self._limits = attempt.store.disk, attempt.limits
        self.claim: DiskClaim = self._disk.claim(0, self._limits)
        with self._disk.writing(self._limits):
            self.claim.path.mkdir(mode=0o700)

    def finish(self) -> DiskClaim:
        """Return the claim on the pages, which are now complete."""
        with self._disk.writing(self._limits):
            self._measure()
            self.claim.seal()
        return self.claim

    def prepare_for_page(self, headroom: int) -> None:
        """Reserve room for the next page, as XGBoost aborts its process if a write fails."""
        with self._disk.writing(self._limits):
            self._measure()
            self._disk.check(headroom, self._limits)
            self.claim.reserve(headroom // 2)

    def _measure(self) -> None:
        """Count the files against the worker's limit, without what was reserved."""
        self.claim.reserve(0)
        self.claim.nbytes = sum(file.stat().st_size for file in self.claim.files())


def _with_first_row_apart(batches: Iterator[Values]) -> Iterator[Values]:
    """Yield the same rows. Room can be reserved in a file only once a first page has made it."""
    first = next(batches, None)
    if first is not None:
        yield from [first[:1], first[1:]] if first.shape[0] > 1 else [first]
        del first
        yield from batches


def _features(
    attempt: WorkerAttempt,
    binning: BinningSpec,
    spec: ShardSpec,
    reference: _Reference | None,
    cache: _PageDirectory | None,
) -> xgboost.DMatrix:
    """Return a DMatrix of the features, of whichever class suits their place and device."""
    shard_width = binning.column_map.of_shards.width
    pages_to_gpu = is_cuda(attempt.device) and spec.place != "gpu" and spec.rows.count > 0
    # Sparse rows are binned on the host, from where XGBoost moves bins but cannot page them.
    uploads = pages_to_gpu or (is_cuda(attempt.device) and not spec.rows.as_sparse)
    # The layout counts the words that XGBoost is given, which are more if there are twins.
    words = binning.layout.batch_words * binning.column_map.width // shard_width
    period = rows_that_fit(words, binning.column_map.width) if uploads else sys.maxsize

    # Where pages end affects the order of sums, so it must not depend on the partitions. In RAM
    # a batch may end where a block does, which saves a copy.
    enough = sys.maxsize if cache or uploads else words // 2
    passes = itertools.count()

    def read() -> Iterator[Values]:
        return spec.rows.batches(attempt, FEATURES, words, period, enough)

    # XGBoost makes several passes, and a few rows may be spread over very many blocks.
    is_small = spec.rows.count * binning.column_map.width <= _MOST_HELD_WORDS
    held = list(read()) if is_small and (spec.binned or cache) else None

    def batches() -> Iterator[Values]:
        bins = len(binning.cuts.values) if binning.cuts else 0
        # Of XGBoost's passes over a quantile matrix, the second bins, and takes most of the time.
        is_counted = next(passes) == int(spec.binned)
        rows = iter(held) if held else read()
        for batch in _with_first_row_apart(rows) if cache else rows:
            if cache:
                stored = batch.size * shard_width // batch.shape[1]
                cache.prepare_for_page(page_headroom(batch.shape[0], shard_width, stored, bins))
            yield gpu.upload(batch) if uploads else batch
            if is_counted:
                attempt.advance("binning", batch.shape[0])
            if is_counted and batch.size > MIB // 2:
                # XGBoost reallocates its bins for each batch. In a used heap the old copies linger.
                process.trim()
            del batch

    options: dict[str, Any] = {"nthread": attempt.nthread, "enable_categorical": True}
    if not (spec.binned or cache):
        arguments = binning.column_map.for_xgboost(spec.rows.whole(attempt, FEATURES))
        attempt.advance("binning", arguments["data"].shape[0])
        return xgboost.DMatrix(**arguments, **options)
    paging: dict[str, Any] = {}
    if cache and (pages_to_gpu or not is_cuda(attempt.device)):
        paging = {"cache_prefix": str(cache.claim.path / "page")}
    elif pages_to_gpu:
        paging = {
            "cache_prefix": "",
            "on_host": True,
            "min_cache_page_bytes": binning.layout.page_bytes,
        }
        options["cache_host_ratio"] = 1.0  # XGBoost would size its share by all of the GPU.
    iterator = _Batches(batches, binning.column_map, **paging)
    if spec.binned and reference:
        kind = xgboost.ExtMemQuantileDMatrix if paging else xgboost.QuantileDMatrix
        dmatrix: xgboost.DMatrix = kind(
            iterator, ref=reference.ref, max_bin=reference.max_bin, **options
        )
    else:
        dmatrix = xgboost.DMatrix(iterator, **options)
    iterator.remove_made_up_names(dmatrix)
    held = None  # A matrix on disk keeps its iterator.
    return dmatrix
