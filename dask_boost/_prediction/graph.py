"""Builds the task graph that applies a predictor to each partition of a collection."""

from __future__ import annotations

import logging
import math
import operator
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key
from distributed import Client, Future

from dask_boost import _config
from dask_boost._blocks import gpu
from dask_boost._blocks.block import BLOCK_WORDS
from dask_boost._input.convert import row_slice
from dask_boost._input.graph import inlined_subgraphs, map_over_partitions, partition_graph
from dask_boost._input.lineage import Lineage
from dask_boost._input.row_order import unplaceable_predictions
from dask_boost._input.source import Field, check_equal_rows
from dask_boost._internals import dask_graphs
from dask_boost._planning.memory import predicting_bytes, reading_bytes, room_on_a_fresh_worker
from dask_boost._planning.resources import WorkerResources
from dask_boost._prediction.predictor import Predictor, read_partition

logger = logging.getLogger(__name__)

_OUTPUT_VALUES = BLOCK_WORDS
"""The number of values to aim for in a piece of a result, unless its input has more."""
_MOST_GROWTH = 4
"""A partition of unknown length is split if its result is over this many times as wide."""


def map_predictor(
    client: Client,
    workers: Sequence[WorkerResources],
    predictor: Predictor,
    model: Future,
    data: Field,
    margin: Field | None,
    keeps_partitions: bool,
) -> da.Array | dd.Series | dd.DataFrame:
    """Return the lazy collection of predictions for ``data``, with optional base margins.

    A frame whose margins share its partitions goes through ``map_partitions``. Anything else gets a
    graph of its own, in which margins are realigned and large results are split. So does a frame
    whose leaves or SHAP values the workers have no room for otherwise, unless
    ``keeps_partitions``.
    """
    tight_lengths = None
    if not keeps_partitions:
        tight_lengths = _lengths_if_memory_is_tight(client, workers, predictor, data)
    frames = [field.collection for field in (data, margin) if field and field.is_frame]
    if (
        predictor.as_frame
        and tight_lengths is None
        and (not margin or (margin.is_frame and dask_graphs.share_partitions(*frames)))
    ):
        # This way the result stays aligned with its frame, and can be assigned to it.
        return dd.map_partitions(
            predictor,
            frames[0],
            model,
            *frames[1:],
            meta=_frame_meta(predictor, data),
            enforce_metadata=False,
            token="boost-predict",
        )
    pieces = _piece_counts(data, predictor, tight_lengths)
    graph, (parts, *margin_parts) = partition_graph([data, margin] if margin else [data])
    if not Lineage.trace(graph, parts, data.is_frame).is_repeatable:
        raise unplaceable_predictions()
    name = f"boost-predict-{uuid.uuid4().hex}"
    rows: Sequence[float] = data.partition_rows or [math.nan] * len(parts)
    margins: list[Any] = [None] * len(parts)
    if margin:
        margins = _aligned_margins(client, graph, (data, parts), (margin, margin_parts[0]))
    if tight_lengths:
        size = _input_bytes(data, max(tight_lengths))
        parts = _read_within_limits(graph, parts, margin_parts, predictor, size)
    keys: list[Key] = []
    lengths = []
    for part, own_margin, length, count in zip(parts, margins, rows, pieces, strict=True):
        for piece in range(count):
            key: Any = (name, len(keys), *(0 for _ in predictor.row_shape))
            graph[key] = Task(
                key, _predict, predictor, model, TaskRef(part), own_margin, piece, count
            )
            keys.append(key)
            lengths.append(length * (piece + 1) // count - length * piece // count)
    if predictor.as_frame and not isinstance(data.collection, da.Array):
        meta = _frame_meta(predictor, data)
        divisions = data.collection.divisions
        if len(keys) > len(parts):
            divisions = [None] * (len(keys) + 1)
            logger.warning(
                "To fit in the workers' memory, the result has %d partitions where the data has "
                "%d. To combine it with the data, predict from smaller partitions.",
                len(keys),
                len(parts),
            )
        return dd.from_graph(graph, meta, divisions, keys, "boost-predict")
    layers = HighLevelGraph.from_collections(name, graph, dependencies=())
    chunks = (tuple(lengths), *((size,) for size in predictor.row_shape))
    return da.Array(layers, name, chunks, meta=predictor.empty(0))


def with_partition_lengths(client: Client, field: Field) -> Field:
    """Return the field with its partitions' lengths known, which may take a pass over the data."""
    if field.partition_rows:
        return field
    graph, (keys,) = partition_graph([field])
    return replace(field, counted_rows=tuple(_lengths(client, graph, field, keys)))


def _frame_meta(predictor: Predictor, data: Field) -> Any:
    return predictor.wrap(predictor.empty(0), data.meta.index)


def _lengths_if_memory_is_tight(
    client: Client, workers: Sequence[WorkerResources], predictor: Predictor, data: Field
) -> Sequence[int] | None:
    """Return the partitions' lengths, if some worker cannot take one on each thread at once.

    This applies to leaves and SHAP values, which can dwarf their input. Only for them is it worth
    counting the rows now, if Dask does not know them. Of a frame, that reads only one column.
    """
    if not (predictor.mode.is_wide and workers):
        return None
    frame = data.collection if isinstance(data.collection, dd.DataFrame) else None
    counted = with_partition_lengths(client, data if frame is None else data.select([0]))
    assert counted.partition_rows is not None
    rows = max(counted.partition_rows)
    if frame is not None:  # Dask merges the files of a table when it reads few of their columns.
        rows *= math.ceil(frame.npartitions / frame.optimize().npartitions)
    size = _input_bytes(data, rows)
    each = max(
        reading_bytes(size, 0, data.is_frame),
        size + predicting_bytes(4 * rows * predictor.row_values),
    )
    fraction = predictor.limits.memory_fraction
    if all(w.nthread * each <= room_on_a_fresh_worker(fraction * w.memory_limit) for w in workers):
        return None
    return counted.partition_rows


def _input_bytes(data: Field, rows: int) -> int:
    """Return the size of a dense partition. A sparse one's width says nothing of its size."""
    return 0 if data.may_be_sparse else 8 * rows * data.width


def _read_within_limits(
    graph: dict[Key, Any],
    parts: list[Key],
    others: list[list[Key]],
    predictor: Predictor,
    size: int,
) -> list[Key]:
    """Add tasks that wait for memory before they compute each partition, and return their keys."""
    subgraphs = inlined_subgraphs(graph, [*([part] for part in parts), *others])
    name, keys = f"boost-read-{uuid.uuid4().hex}", list(parts)
    tunes = _config.flag("tune-process")
    for i, subgraph in enumerate(subgraphs[: len(parts)]):
        if subgraph.tasks:
            inputs = map(TaskRef, subgraph.inputs)
            keys[i] = key = (name, i)
            graph[key] = Task(key, read_partition, predictor, tunes, size, subgraph, *inputs)
    return keys


def _piece_counts(
    data: Field, predictor: Predictor, tight_lengths: Sequence[int] | None
) -> list[int]:
    """Return the number of pieces that each partition is predicted in.

    This keeps the partitions of the result small where, as with SHAP values, it dwarfs the input.
    """
    if tight_lengths:
        values = predictor.row_values
        return [
            max(1, min(rows, math.ceil(rows * values / _OUTPUT_VALUES))) for rows in tight_lengths
        ]
    growth = 1 if predictor.as_frame else predictor.row_values / data.width
    if data.partition_rows is None:
        return [math.ceil(growth / 2) if growth > _MOST_GROWTH else 1] * data.collection.npartitions
    # A dense input's size bounds the number of pieces. A sparse one's width says nothing of it.
    most = math.inf if data.may_be_sparse and not predictor.as_frame else round(growth)
    return [
        int(max(1, min(math.ceil(rows * predictor.row_values / _OUTPUT_VALUES), most, rows)))
        for rows in data.partition_rows
    ]


def _predict(
    predictor: Predictor, model: Any, partition: Any, margin: Any, piece: int, count: int
) -> Any:
    """Predict piece number ``piece`` out of ``count`` of a partition. This runs on a worker."""
    if count > 1:
        partition = _piece(partition, piece, count)
        margin = None if margin is None else _piece(margin, piece, count)
    return predictor(partition, model, margin)


def _piece(partition: Any, piece: int, count: int) -> Any:
    rows = partition.shape[0]
    return row_slice(partition, rows * piece // count, rows * (piece + 1) // count)


def _aligned_margins(
    client: Client,
    graph: dict[Key, Any],
    data: tuple[Field, list[Key]],
    margin: tuple[Field, list[Key]],
) -> list[Any]:
    """Return, for each partition of the data, a task or reference that gives its margins.

    ``data`` and ``margin`` are each a field and the keys of its partitions. If both have equally
    many partitions of unknown lengths, they are paired as they are. Otherwise rows are counted.
    """
    if len(data[1]) == len(margin[1]) and not (data[0].partition_rows or margin[0].partition_rows):
        return [TaskRef(key) for key in margin[1]]
    ours, theirs = (np.cumsum([0, *_lengths(client, graph, *side)]) for side in (data, margin))
    check_equal_rows({"data": int(ours[-1]), "base_margin": int(theirs[-1])})
    tasks = []
    for start, stop in pairwise(ours):
        first = min(int(np.searchsorted(theirs, start, "right")), len(margin[1])) - 1
        last = max(first + 1, int(np.searchsorted(theirs, stop)))
        sources = List(*map(TaskRef, margin[1][first:last]))
        offsets = int(start - theirs[first]), int(stop - theirs[first])
        tasks.append(Task(None, _join_margins, sources, *offsets))
    return tasks


def _lengths(client: Client, graph: dict[Key, Any], field: Field, keys: list[Key]) -> Sequence[int]:
    """Return the number of rows in each partition, computing the partitions if it is unknown."""
    if field.partition_rows:
        return field.partition_rows
    (shapes,) = map_over_partitions(client, operator.attrgetter("shape"), graph, [keys])
    return [shape[0] for shape in shapes]


def _join_margins(parts: list[Any], start: int, stop: int) -> np.ndarray:
    return np.concatenate([np.asarray(gpu.to_host(part)) for part in parts])[start:stop]
