"""Predicts a matrix that has been read, from the blocks that the workers hold.

The result is lazy, and may be computed after the blocks have gone. A task that finds one missing
computes its partition again.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import dask.array as da
import dask.core
import dask.dataframe as dd
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, worker_client

from dask_boost import _config
from dask_boost._blocks.block import BLOCK_WORDS, FEATURES, Block, BlockKey, Span, even_slices
from dask_boost._blocks.row_set import RowSet
from dask_boost._input.catalog import BlockInfo
from dask_boost._input.convert import Converter, row_slice
from dask_boost._input.graph import inlined_subgraphs, is_persisted
from dask_boost._prediction.predictor import BlockRows, Model, Predictor
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._steps.load import SourceChanged
from dask_boost._table.view import View
from dask_boost._worker.peers import BlockFinder
from dask_boost._worker.plugin import get_plugin

_Partition = tuple[str, int]
"""The name of a field, and the number of one of its partitions."""
_PREDICTED = (FEATURES, "base_margin")


@dataclass(frozen=True)
class Part:
    """A model, and the rows that it predicts. Later parts overwrite earlier ones."""

    predictor: Predictor
    model: Future
    rows: View


class HeldBlocks:
    """Where the blocks are that predicting a matrix reads, at the time of asking."""

    def __init__(self, client: Client, matrix: View) -> None:
        self._matrix, dataset = matrix, matrix.dataset
        self._fields = [name for name in _PREDICTED if name in dataset.table.fields]
        held = connection.call(client, Call(BoostSchedulerPlugin.block_holders, dataset.table.id))
        self._holders = {key: worker for worker, keys in held.items() for key in keys}

    @property
    def are_complete(self) -> bool:
        """Whether no partition has to be computed again."""
        blocks = self._matrix.table.catalog.source.blocks
        return all(block.key in self._holders for name in self._fields for block in blocks[name])

    def can_be_placed(self, as_frame: bool) -> bool:
        """Whether the user could tell which row each prediction is for."""
        order = self._matrix.table.catalog.order
        return order.lineage.is_repeatable or (as_frame and order.identifies_rows)

    def predict(self, parts: Sequence[Part]) -> da.Array | dd.Series | dd.DataFrame:
        """Return the lazy predictions for the matrix, with NaN for rows that are in no part."""
        dataset, first = self._matrix.dataset, parts[0].predictor
        name, keys, lengths = f"boost-predict-{uuid.uuid4().hex}", list[Key](), []
        pieces = [(rows, self._spans(rows)) for rows in self._ranges(first)]
        graph, sources = self._sources([key for _, spans in pieces for key in _keys_in(spans)])
        block_rows = self._block_rows()
        for rows, spans in pieces:
            blocks, selected = _keys_in(spans), _within(self._matrix, rows)
            needed = sorted({(block.field, block.partition) for block in blocks})
            spec = _TaskSpec(
                matrix=dataset.table.id,
                spans=spans,
                holders={key: self._holders[key] for key in blocks if key in self._holders},
                block_rows={key: block_rows[key] for key in blocks},
                converters={name: dataset.table.fields[name].converter for name in spans},
                selected=selected,
                parts=[_within(part.rows, rows) for part in parts],
                timeout=_config.seconds("worker-timeout", least=2),
                predictors=[part.predictor for part in parts],
                partitions=needed,
                no_index=dataset.table.features.meta.index if first.as_frame else None,
            )
            key: Any = (name, len(keys), *(() if first.as_frame else (0 for _ in first.row_shape)))
            inputs = List(*(sources[partition] for partition in needed))
            models = List(*(part.model for part in parts))
            graph[key] = Task(key, _predict, spec, models, inputs)
            keys.append(key)
            lengths.append(selected.count if selected else len(rows))
        if first.as_frame:
            meta = first.wrap(first.empty(0), dataset.table.features.meta.index)
            divisions = dataset.table.features.collection.divisions  # type: ignore[union-attr]
            divisions = divisions if len(divisions) == len(keys) + 1 else [None] * (len(keys) + 1)
            return dd.from_graph(graph, meta, divisions, keys, "boost-predict")
        layers = HighLevelGraph.from_collections(name, graph, dependencies=())
        chunks = (tuple(lengths), *((size,) for size in first.row_shape))
        return da.Array(layers, name, chunks, meta=first.empty(0))

    def _ranges(self, predictor: Predictor) -> list[range]:
        """Return the source's rows for each task: a partition, or a part if the result is wide."""
        dataset = self._matrix.dataset
        lengths = [
            dataset.table.catalog.partition_rows[i]
            for i in range(len(dataset.table.run.keys[FEATURES]))
        ]
        most = (
            max(1, BLOCK_WORDS // predictor.row_values) if predictor.mode.is_wide else max(lengths)
        )
        return [
            range(first + start, first + stop)
            for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
            for start, stop in even_slices(length, most) or [(0, 0)]
        ]

    def _block_rows(self) -> dict[BlockKey, tuple[int, int]]:
        """Return the rows of its partition at which each block starts and stops."""
        found, start = {}, 0
        for name in self._fields:
            for block in self._matrix.table.catalog.source.blocks[name]:
                start = start if block.key.piece else 0
                found[block.key] = (start, start + block.rows)
                start += block.rows
        return found

    def _spans(self, rows: range) -> dict[str, list[Span]]:
        """Return the blocks of a range of the source's rows, or none if no row is selected."""
        selected, catalog = _within(self._matrix, rows), self._matrix.table.catalog.source
        rows = rows if selected is None or selected.count else range(0)
        return {name: catalog.spans(name, rows) for name in self._fields}

    def _sources(self, blocks: Sequence[BlockKey]) -> tuple[dict[Key, Any], dict[_Partition, Any]]:
        """Return a graph, and what a task is given for each partition behind these blocks.

        That is the partition if a block of it is not held, and otherwise a way to compute it.
        """
        run = self._matrix.table.run
        keys = {(b.field, b.partition): run.keys[b.field][b.partition] for b in blocks}
        absent = {(block.field, block.partition) for block in blocks if block not in self._holders}
        graph: dict[Key, Any] = dict(run.graph) if absent else {}
        sources: dict[_Partition, Any] = {}
        whole = f"boost-source-{uuid.uuid4().hex}"
        for partition, key in keys.items():
            if partition in absent or is_persisted(run.graph, [key]):
                sources[partition] = TaskRef(key)
                graph = graph or dict(run.graph)
                continue
            (subgraph,) = inlined_subgraphs(run.graph, [[key]])
            if not subgraph.inputs:
                sources[partition] = DataNode(None, _Recipe(subgraph.tasks, key, is_local=True))
            else:
                graph.setdefault(whole, DataNode(whole, _Recipe(run.graph, key, is_local=False)))
                sources[partition] = Task(
                    None, _Recipe.for_key, TaskRef(whole), DataNode(None, key)
                )
        return graph, sources


def _keys_in(spans: Mapping[str, Sequence[Span]]) -> set[BlockKey]:
    return {span.key for of_field in spans.values() for span in of_field}


def _within(matrix: View, rows: range) -> RowSet | None:
    return matrix.source_rows and matrix.source_rows.within(rows)


@dataclass(frozen=True)
class _Recipe:
    """The tasks that compute a partition, which Dask is not to run unless a block has gone."""

    graph: dict[Key, Any]
    key: Key
    is_local: bool
    """Whether they can run inside another task."""

    def for_key(self, key: Key) -> _Recipe:
        return replace(self, key=key)

    def compute(self) -> Any:
        if self.is_local:
            return dask.core.get(self.graph, [self.key])[0]
        with worker_client() as client:
            return client.get(self.graph, [self.key])[0]


@dataclass(frozen=True)
class _TaskSpec:
    """The rows that one task predicts. A ``RowSet`` of None stands for all of them."""

    matrix: str
    spans: dict[str, list[Span]]
    holders: dict[BlockKey, str]
    block_rows: dict[BlockKey, tuple[int, int]]
    """Where each block starts and stops in its partition."""
    converters: dict[str, Converter]
    selected: RowSet | None
    parts: list[RowSet | None]
    timeout: float
    predictors: list[Predictor]
    partitions: list[_Partition]
    """What each of the task's sources is for."""
    no_index: Any
    """The index of an empty result, if that is a frame."""


# On the workers


def _predict(spec: _TaskSpec, models: list[Model], sources: list[Any]) -> Any:
    reader = _BlockReader(spec, dict(zip(spec.partitions, sources, strict=True)))
    features, first = BlockRows(reader.read(FEATURES)), spec.predictors[0]
    margins = [block.values for block in reader.read("base_margin")]
    selected = spec.selected.mask() if spec.selected else np.ones(features.shape[0], bool)
    result = first.empty(int(selected.sum()))
    if result.dtype.kind == "f":
        result[:] = np.nan
    for predictor, model, rows in zip(spec.predictors, models, spec.parts, strict=True):
        in_part = rows.mask() if rows else selected
        if features.blocks and in_part.any():
            margin = np.concatenate(margins)[in_part] if margins else None
            found = replace(predictor, as_frame=False)(features.take(in_part), model, margin)
            result[in_part[selected]] = found
    if not first.as_frame:
        return result
    return first.wrap(result, features.index[selected] if features.blocks else spec.no_index)


class _BlockReader:
    """Gets a task's blocks, and makes from the source any that no worker has."""

    def __init__(self, spec: _TaskSpec, sources: Mapping[_Partition, Any]) -> None:
        plugin = get_plugin()
        self._spec, self._sources = spec, sources
        self._finder = BlockFinder(plugin.worker, plugin.store, spec.timeout)
        self._tables: dict[_Partition, Any] = {}

    def read(self, field: str) -> list[Block]:
        spec, blocks = self._spec, []
        for key, start, stop in spec.spans.get(field, []):
            (block,) = self._finder.get(spec.matrix, [key], spec.holders.get(key), self._converted)
            blocks.append(block.slice(start, stop))
        return blocks

    def _converted(self, key: BlockKey) -> Block:
        partition, where = (key.field, key.partition), f"partition {key.partition}"
        if partition not in self._tables:
            source, converter = self._sources[partition], self._spec.converters[key.field]
            source = source.compute() if isinstance(source, _Recipe) else source
            self._tables[partition] = converter.table(source, where)
        # Loading may have cut the partition into blocks at other rows, if it read it in batches.
        rows = row_slice(self._tables[partition], *self._spec.block_rows[key])
        for make in self._spec.converters[key.field].pieces(rows, where)[:1]:
            block = make()
            if BlockInfo.from_block(key, block, block.value_counts()[1]).key == key:
                return block
        raise SourceChanged.in_field(key.field)
