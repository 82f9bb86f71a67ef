"""Predicts one partition, a slice at a time. This runs on a worker, or for local data in place."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xgboost
from dask.sizeof import sizeof

from dask_boost._blocks import gpu
from dask_boost._blocks.block import (
    BLOCK_WORDS,
    FEATURES,
    Block,
    Values,
    even_slices,
    rows_that_fit,
)
from dask_boost._config import Limits
from dask_boost._input.convert import Converter, row_slice
from dask_boost._input.graph import InlinedSubgraph
from dask_boost._input.source import check_equal_rows
from dask_boost._model.encoder import Encoder
from dask_boost._model.kernel.loading import repays_loading
from dask_boost._model.predicting import Trees, predict_rows
from dask_boost._model.unseen import Unseen
from dask_boost._planning.devices import DeviceRequest, is_cuda
from dask_boost._planning.memory import predicting_bytes, reading_bytes
from dask_boost._prediction.drift import DriftReporter
from dask_boost._worker import process
from dask_boost._worker.device import check_device_used, first_use, working_on
from dask_boost._worker.plugin import get_plugin
from dask_boost._worker.process import openmp_threads
from dask_boost.errors import DataError

_GPU_SLICE_WORDS = 4 * BLOCK_WORDS
_WHERE = "a partition"
_ROWS_A_THREAD = 256
"""Fewer rows than this are not worth waking another thread for."""


class Model:
    """A private copy of a Booster. As a task's result, it is sent to each worker once."""

    def __init__(self, serialised: bytes) -> None:
        self._serialised = serialised
        self._boosters: dict[str, xgboost.Booster] = {}
        self._trees: dict[tuple[int, int], Trees] = {}
        self._lock = threading.Lock()

    def on(self, device: str = "cpu", where: str = "the client") -> xgboost.Booster:
        """Return the booster that predicts on a device. ``where`` names this process in errors."""
        with self._lock:
            if device not in self._boosters:
                booster = xgboost.Booster(model_file=bytearray(self._serialised))
                with first_use(device, where):
                    booster.set_param({"device": device})
                    check_device_used(booster, device, where)  # Configures it, before it is shared.
                self._boosters[device] = booster
            return self._boosters[device]

    def trees(self, iteration_range: tuple[int, int]) -> Trees:
        """Return some of its rounds, which are converted for the kernel once for all partitions."""
        booster = self.on()
        with self._lock:
            if iteration_range not in self._trees:
                self._trees[iteration_range] = Trees(booster, iteration_range)
            return self._trees[iteration_range]

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._serialised,)

    def __sizeof__(self) -> int:
        return 2 * len(self._serialised)


@dataclass(frozen=True)
class Mode:
    """What to predict: the arguments of ``Booster.predict``."""

    options: dict[str, Any]
    needs_dmatrix: bool
    """False if ``inplace_predict`` will do. It is faster, but gives only values and margins."""
    finish: Callable[[np.ndarray], np.ndarray] | None
    """Turns XGBoost's result into the user's, such as probabilities into labels."""

    @property
    def is_wide(self) -> bool:
        """Whether a row's result has a number for each tree or column, not only for each output."""
        return any(map(self.options.get, ("pred_leaf", "pred_contribs", "pred_interactions")))

    def run(
        self,
        booster: xgboost.Booster,
        types: list[str] | None,
        values: Values,
        margin: np.ndarray | None,
    ) -> np.ndarray:
        """Predict some encoded rows, whose feature types are ``types``."""
        margin = None if margin is None else gpu.to_device_of(values, margin)
        result = predict_rows(
            booster,
            values,
            margin,
            self.options,
            in_place=not self.needs_dmatrix,
            feature_types=types,
        )
        return self.finish(gpu.to_host(result)) if self.finish else result

    def from_margins(self, trees: Trees, margins: np.ndarray) -> np.ndarray:
        """Return the results of rows to whose margins the trees have been added already."""
        of_no_round = replace(self, options=self.options | {"iteration_range": (0, 0)})
        return of_no_round.run(
            trees.treeless, None, np.zeros((len(margins), 1), np.float32), margins
        )


@dataclass(frozen=True)
class BlockRows:
    """The rows of a partition that have already been converted to blocks."""

    blocks: list[Block]

    @property
    def shape(self) -> tuple[int]:
        return (sum(block.rows for block in self.blocks),)

    @property
    def index(self) -> pd.Index:
        first, *others = [block.index for block in self.blocks if block.index is not None]
        return first.append(others)

    def take(self, mask: np.ndarray) -> BlockRows:
        """Return the rows for which a mask is true."""
        masks = np.split(mask, np.cumsum([block.rows for block in self.blocks[:-1]], dtype=int))
        return BlockRows(
            [
                block if chosen.all() else block.take(np.flatnonzero(chosen))
                for block, chosen in zip(self.blocks, masks, strict=True)
                if chosen.any()
            ]
        )


@dataclass(frozen=True)
class Predictor:
    """The function that each task of a prediction calls on its partition."""

    mode: Mode
    converter: Converter
    encoder: Encoder
    row_shape: tuple[int, ...]
    """The shape of one row's result."""
    dtype: np.dtype
    limits: Limits
    device_request: DeviceRequest
    as_frame: bool = False
    names: tuple[Hashable, ...] | None = None
    """The names of such a frame's columns, or None to number them."""
    trees: int = 0
    """The number of trees that it adds to each row, or 0 if the kernel could not do that."""
    partitions_a_worker: float = 1
    drift: DriftReporter | None = None
    """None if the model has no categories, or predicts in this process."""

    @property
    def row_values(self) -> int:
        """How many numbers one row's result has."""
        return int(np.prod(self.row_shape))

    def __call__(self, partition: Any, model: Model, margin: Any = None) -> Any:
        plugin = get_plugin()
        device = self.device_request.on(plugin.resources, self.device_request.device or "cpu")

        @contextlib.contextmanager
        def free_threads(values: int) -> Iterator[int]:
            with (
                plugin.threads.borrow_idle(values // _ROWS_A_THREAD) as threads,
                openmp_threads(threads),
            ):
                yield threads

        memory, rows, unseen = plugin.memory(self.limits), partition.shape[0], Unseen()
        result_bytes = 4 * rows * self.row_values
        memory.check_prediction(rows, result_bytes)
        # These are converted whole, and other partitions a block at a time.
        is_whole = gpu.is_on_gpu(partition) or self.converter.is_sparse(partition)
        needed = predicting_bytes(result_bytes) + (3 * sizeof(partition) if is_whole else 0)
        with (
            plugin.threads.acquire_one(lambda: needed, memory.prediction_room),
            working_on(device, plugin.title),
        ):
            memory.make_room_to_predict(plugin.threads.needed_bytes())
            trees = None
            if self.trees and device == "cpu" and not is_whole:
                if repays_loading(rows * self.partitions_a_worker, self.trees):
                    memory.load_kernel(beside=plugin.threads.needed_bytes())
                trees = model.trees(tuple(self.mode.options["iteration_range"]))
            result, booster = self.empty(rows), model.on(device, plugin.title)
            batches = self.encoded(partition, unseen, on_gpu=is_cuda(device))
            self._fill(result, batches, margin, booster, device, free_threads, trees)
        if self.drift:
            self.drift.report(unseen)
        return self.wrap(result, partition.index) if self.as_frame else result

    def predict_locally(
        self, data: Any, booster: xgboost.Booster, margin: Any, unseen: Unseen
    ) -> np.ndarray:
        """Predict data in this process, with the threads that the model asks for."""
        if margin is not None:
            check_equal_rows({FEATURES: data.shape[0], "base_margin": margin.shape[0]})
        device, result = self.device_request.device or "cpu", self.empty(data.shape[0])
        if device != "cpu":
            device = "cuda:0" if device == "cuda" else device
            booster = Model(bytes(booster.save_raw())).on(device)
        with working_on(device, "the client"):
            batches = self.encoded(data, unseen, on_gpu=is_cuda(device))
            self._fill(result, batches, margin, booster, device, contextlib.nullcontext)
        return result

    def empty(self, rows: int) -> Any:
        """Return an array for results. It is where the data is, whichever device predicts."""
        make = gpu.empty if self.device_request.data_is_on_gpu else np.empty
        return make((rows, *self.row_shape), self.dtype)

    def wrap(self, result: Any, index: Any) -> Any:
        """Return results as a Series or a frame with this index."""
        name, *_ = self.names or [0]
        result = result if result.ndim == 1 else result.reshape(len(result), self.row_values)
        if self.device_request.data_is_on_gpu:
            return gpu.to_cudf(result, index, self.names)
        # Only labels are objects. From `object`, Dask could not tell Parquet that they are text.
        dtype = pd.StringDtype() if result.dtype == object else result.dtype
        if result.ndim == 1:
            return pd.Series(result, index, dtype, name, copy=False)
        return pd.DataFrame(result, index, self.names and list(self.names), dtype, copy=False)

    def _fill(
        self,
        result: Any,
        batches: Iterator[Values],
        margin: Any,
        booster: xgboost.Booster,
        device: str,
        threads_for: Callable[[int], contextlib.AbstractContextManager[Any]],
        trees: Trees | None = None,
    ) -> None:
        margins = None if margin is None else _margins(margin, len(result))
        mode, stop = self.mode, 0
        for values in batches:
            if is_cuda(device) and scipy.sparse.issparse(values):
                mode = replace(mode, needs_dmatrix=True)  # Only that takes sparse rows to a GPU.
            elif is_cuda(device):
                values = gpu.upload(values)
            start, stop = stop, stop + values.shape[0]
            own_margins = None if margins is None else margins[start:stop]
            with threads_for(values.shape[0] * self.row_values) as threads:
                added = trees.by_kernel(own_margins, values, threads) if trees else None
                if trees and added is not None:
                    part = mode.from_margins(trees, added)
                else:
                    part = mode.run(booster, self.encoder.column_map.types, values, own_margins)
            result[start:stop] = gpu.to_device_of(result, part.reshape(-1, *self.row_shape))

    def encoded(self, partition: Any, unseen: Unseen, *, on_gpu: bool) -> Iterator[Values]:
        """Yield a partition's rows as XGBoost is given them, and add them to the tally."""
        if isinstance(partition, BlockRows):
            blocks = iter(partition.blocks)
        elif on_gpu and gpu.is_dense_numbers(partition) and not self.converter.labelled:
            most = rows_that_fit(_GPU_SLICE_WORDS, max(self.converter.width or 1, self.row_values))
            parts = (row_slice(partition, *rows) for rows in even_slices(len(partition), most))
            blocks = (self.converter.on_gpu(part, _WHERE) for part in parts)
        else:
            table = self.converter.table(partition, _WHERE)
            blocks = (piece() for piece in self.converter.pieces(table, _WHERE, self.row_values))
        for block in blocks:
            yield from self.encoder.encode(block, unseen, as_sparse=block.is_sparse)


def read_partition(
    predictor: Predictor, tunes_process: bool, size: int, subgraph: InlinedSubgraph, *inputs: Any
) -> Any:
    """Compute a partition of about ``size`` bytes once the worker has room, as loading does."""
    plugin = get_plugin()
    memory, needed = plugin.memory(predictor.limits), reading_bytes(size, 0, is_frame=True)
    with plugin.threads.acquire_one(lambda: needed, memory.prediction_room):
        memory.make_room_to_predict(plugin.threads.needed_bytes())
        pools = process.limited_pools(plugin.resources.nthread)
        with pools if tunes_process else contextlib.nullcontext():
            (partition,), _ = subgraph.run(inputs)
        if not predictor.converter.labelled:
            partition = _without_float64(partition)
        process.trim()
    return partition


def _without_float64(partition: Any) -> Any:
    """Return a partition in the float32 that it would be converted to anyway, at half the size."""
    with np.errstate(over="ignore"):  # The conversion reports an overflow as an infinite value.
        if isinstance(partition, pd.DataFrame):
            wide = [name for name, dtype in partition.dtypes.items() if dtype == np.float64]
            return partition.astype(dict.fromkeys(wide, np.float32))
        is_wide = type(partition) is np.ndarray and partition.dtype == np.float64
        return partition.astype(np.float32) if is_wide else partition


def _margins(partition: Any, rows: int) -> np.ndarray:
    converter = Converter("base_margin")
    margins = converter.convert(converter.table(partition, _WHERE), _WHERE).values
    if len(margins) != rows:
        raise DataError(
            f"A partition of data has {rows:,} rows, but that of base_margin has {len(margins):,}. "
            "Select both from one frame, or give base_margin as an array with known chunks."
        )
    return margins[:, 0] if margins.shape[1] == 1 else margins
