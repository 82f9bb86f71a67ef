"""Predicts one partition on a worker, a slice at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xgboost
from dask.sizeof import sizeof
from dask.utils import format_bytes

from dask_boost.cluster.agent import Agent
from dask_boost.cluster.threads import openmp_threads
from dask_boost.data.blocks import FEATURES, Values
from dask_boost.data.convert import Converter, Table
from dask_boost.data.encoder import Encoder
from dask_boost.data.source import check_equal_rows
from dask_boost.errors import BudgetError, DataError
from dask_boost.planning.memory import CONVERSION_BYTES

_WHERE = "a partition"
_ROWS_A_THREAD = 256
"""Fewer rows than this are not worth waking another thread for."""


class Model:
    """A private copy of a Booster. As a task's result, it is sent to each worker once."""

    def __init__(self, serialised: bytes) -> None:
        self._serialised = serialised
        self.booster = xgboost.Booster(model_file=bytearray(serialised))
        self.booster.num_features()  # Configures it now, before threads share it.

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._serialised,)

    def __sizeof__(self) -> int:
        return 2 * len(self._serialised)


@dataclass(frozen=True)
class Mode:
    """What to predict: the arguments of ``Booster.predict``."""

    options: dict[str, Any]
    needs_dmatrix: bool
    """Only values and margins of trees can be predicted in place, which is faster."""
    finish: Callable[[np.ndarray], np.ndarray]
    """Turns XGBoost's result into the user's, such as probabilities into labels."""

    def run(
        self,
        booster: xgboost.Booster,
        types: list[str] | None,
        values: Values,
        margin: np.ndarray | None,
    ) -> np.ndarray:
        return self.finish(self._predict(booster, types, values, margin))

    def _predict(
        self,
        booster: xgboost.Booster,
        types: list[str] | None,
        values: Values,
        margin: np.ndarray | None,
    ) -> np.ndarray:
        if self.needs_dmatrix:
            matrix = xgboost.DMatrix(
                values, base_margin=margin, feature_types=types, enable_categorical=True
            )
            return booster.predict(matrix, validate_features=False, **self.options)
        return booster.inplace_predict(
            # XGBoost 3.2 takes no `csr_array` here.
            scipy.sparse.csr_matrix(values) if scipy.sparse.issparse(values) else values,
            base_margin=margin,
            predict_type="margin" if self.options["output_margin"] else "value",
            iteration_range=self.options["iteration_range"],
            strict_shape=self.options["strict_shape"],
            validate_features=False,
        )


@dataclass(frozen=True)
class Predictor:
    mode: Mode
    converter: Converter
    encoder: Encoder
    row_shape: tuple[int, ...]
    dtype: np.dtype
    memory_fraction: float
    as_frame: bool = False

    @property
    def row_values(self) -> int:
        return int(np.prod(self.row_shape))

    def __call__(self, partition: Any, model: Model, margin: Any = None) -> Any:
        table, agent = self.converter.table(partition, _WHERE), Agent.of()

        @contextlib.contextmanager
        def free_threads(values: int) -> Iterator[None]:
            with agent.threads.widen(values // _ROWS_A_THREAD) as threads, openmp_threads(threads):
                yield

        at_once = self._most_at_once(agent, table)
        with agent.threads.one(lambda: at_once):
            result = self._by_slices(table, model.booster, margin, free_threads)
        return self.wrap(result, partition.index) if self.as_frame else result

    def here(self, data: Any, booster: xgboost.Booster, margin: Any) -> np.ndarray:
        """Away from the cluster, with the threads that the model asks for."""
        if margin is not None:
            check_equal_rows({FEATURES: data.shape[0], "base_margin": margin.shape[0]})
        table = self.converter.table(data, _WHERE)
        return self._by_slices(table, booster, margin, contextlib.nullcontext)

    def _by_slices(
        self,
        table: Table,
        booster: xgboost.Booster,
        margin: Any,
        threads_for: Callable[[int], contextlib.AbstractContextManager[Any]],
    ) -> np.ndarray:
        rows, types = table.shape[0], self.encoder.narrowing.types
        margins = None if margin is None else _margins(margin, rows)
        result, stop = np.empty((rows, *self.row_shape), self.dtype), 0
        for values in self._encoded(table):
            start, stop = stop, stop + values.shape[0]
            own_margins = None if margins is None else margins[start:stop]
            with threads_for(values.shape[0] * self.row_values):
                part = self.mode.run(booster, types, values, own_margins)
            result[start:stop] = part.reshape(-1, *self.row_shape)
        return result

    @staticmethod
    def wrap(result: np.ndarray, index: pd.Index) -> pd.Series | pd.DataFrame:
        if result.ndim == 1:
            return pd.Series(result, index, result.dtype, name=0, copy=False)
        return pd.DataFrame(result, index, copy=False)

    def _encoded(self, table: Table) -> Iterator[Values]:
        for piece in self.converter.pieces(table, _WHERE, self.row_values):
            block = piece()
            yield from self.encoder.encode(block, as_sparse=block.is_sparse)

    def _most_at_once(self, agent: Agent, table: Table) -> int:
        """How many such partitions can be predicted side by side, in half the allowance."""
        allowed, rows = int(agent.allotment.memory_limit * self.memory_fraction), table.shape[0]
        if (size := 4 * rows * self.row_values) > allowed // 2:
            raise BudgetError(
                f"Predicting a partition of {rows:,} rows gives {format_bytes(size)}, over half of "
                f"the {format_bytes(allowed)} that worker {agent.worker.name} is allowed. "
                "Use smaller partitions."
            )
        whole = 3 * sizeof(table) if self.converter.is_sparse(table) else 0
        return allowed // 2 // (size + whole + CONVERSION_BYTES)


def _margins(partition: Any, rows: int) -> np.ndarray:
    converter = Converter("base_margin")
    margins = converter.convert(converter.table(partition, _WHERE), _WHERE).values
    if len(margins) != rows:
        raise DataError(
            f"A partition of data has {rows:,} rows, but that of base_margin has {len(margins):,}. "
            "Select both from one frame, or give base_margin as an array with known chunks."
        )
    return margins[:, 0] if margins.shape[1] == 1 else margins
