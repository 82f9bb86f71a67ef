"""Predicts a matrix that has been read, from the blocks that the workers hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task
from dask.typing import Key
from distributed import Future

from dask_boost._blocks.block import BLOCK_WORDS, FEATURES, rows_that_fit
from dask_boost._blocks.row_set import RowSet
from dask_boost._prediction.predictor import BlockRows, Model, Predictor
from dask_boost._table.lazy import LazyRows, RowReader
from dask_boost._table.view import View

PREDICTED = (FEATURES, "base_margin")
"""The fields that a prediction reads."""


@dataclass(frozen=True)
class Part:
    """A model, and the rows that it predicts. Later parts overwrite earlier ones."""

    predictor: Predictor
    model: Future
    rows: View


@dataclass(frozen=True)
class _TaskSpec:
    """What one task predicts."""

    predictors: list[Predictor]
    parts: list[RowSet | None]
    """Those of the task's rows that each predicts, or None for all."""
    no_index: Any
    """The index of an empty frame of results, or None if the rows' numbers are the index."""


def can_be_placed(matrix: View, as_frame: bool) -> bool:
    """Whether the user could tell which row each prediction is for."""
    table = matrix.table
    order = table.catalog.order
    return table.is_numbered or order.lineage.is_repeatable or (as_frame and order.identifies_rows)


def predict_blocks(lazy: LazyRows, parts: Sequence[Part]) -> da.Array | dd.Series | dd.DataFrame:
    """Return the lazy predictions for a matrix, with NaN for rows that are in no part."""
    matrix, table, first = lazy.view, lazy.view.table, parts[0].predictor
    ranges = lazy.ranges(
        rows_that_fit(BLOCK_WORDS, first.row_values) if first.mode.is_wide else None
    )
    has_own_index = first.as_frame and not table.is_numbered
    no_index = table.features.meta.index if has_own_index else None
    graph, readers = lazy.readers(ranges)
    name, keys, lengths = lazy.name("predict"), list[Key](), []
    for rows, reader in zip(ranges, readers, strict=True):
        selected = matrix.source_rows and matrix.source_rows.within(rows)
        spec = _TaskSpec(
            [part.predictor for part in parts],
            [None if part.rows is matrix else _among(part.rows, rows, selected) for part in parts],
            no_index,
        )
        key: Any = (name, len(keys), *(() if first.as_frame else (0 for _ in first.row_shape)))
        graph[key] = Task(key, _predict, spec, List(*(part.model for part in parts)), reader)
        keys.append(key)
        lengths.append(selected.count if selected else len(rows))
    if not first.as_frame:
        layers = HighLevelGraph.from_collections(name, graph, dependencies=())
        chunks = (tuple(lengths), *((size,) for size in first.row_shape))
        return da.Array(layers, name, chunks, meta=first.empty(0))
    divisions: Sequence[Any]
    if table.is_numbered:
        no_index, divisions = pd.Index([], np.int64), lazy.divisions(ranges)
    else:
        divisions = table.features.collection.divisions  # type: ignore[union-attr]
        divisions = divisions if len(divisions) == len(keys) + 1 else [None] * (len(keys) + 1)
    meta = first.wrap(first.empty(0), no_index)
    return dd.from_graph(graph, meta, divisions, keys, "boost-predict")


def _among(part: View, rows: range, selected: RowSet | None) -> RowSet:
    """Return which of the selected ones in a range of the source's rows are in a part."""
    assert part.source_rows is not None
    mask = part.source_rows.mask(rows.start, rows.stop)
    return RowSet.from_mask(mask[selected.mask()] if selected else mask)


# On the workers


def _predict(spec: _TaskSpec, models: list[Model], reader: RowReader) -> Any:
    features, first = BlockRows(reader.read(FEATURES)), spec.predictors[0]
    margins = [block.values for block in reader.read("base_margin")]
    result = first.empty(features.shape[0])
    if result.dtype.kind == "f":
        result[:] = np.nan
    for predictor, model, rows in zip(spec.predictors, models, spec.parts, strict=True):
        in_part = rows.mask() if rows else np.ones(len(result), bool)
        if in_part.any():
            margin = np.concatenate(margins)[in_part] if margins else None
            found = replace(predictor, as_frame=False)(features.take(in_part), model, margin)
            result[in_part] = found
    if not first.as_frame:
        return result
    if spec.no_index is None:
        return first.wrap(result, reader.numbers)
    return first.wrap(result, features.index if features.blocks else spec.no_index)
