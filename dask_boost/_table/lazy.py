"""Builds lazy Dask collections from a matrix's blocks: its kept columns, and its predictions.

Such a collection may be computed after the blocks have moved or gone. A task that misses one reads
its file if it was saved, and otherwise computes its partition again.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import dask.core
import pandas as pd
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key
from distributed import Client, worker_client

from dask_boost import _config
from dask_boost._blocks.block import (
    BLOCK_WORDS,
    FEATURES,
    Block,
    BlockKey,
    even_slices,
    rows_that_fit,
)
from dask_boost._blocks.row_set import RowSet
from dask_boost._input.catalog import BlockInfo
from dask_boost._input.convert import Converter, row_slice
from dask_boost._input.graph import inlined_subgraphs, is_persisted
from dask_boost._input.source_run import SourceChanged, SourceRun
from dask_boost._protocol.leases import CallsFromWorkers, Interrupted
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.matrices import Matrices
from dask_boost._session import connection
from dask_boost._table.saved_file import SavedFile
from dask_boost._table.view import View
from dask_boost._worker.peers import BlockFinder
from dask_boost._worker.plugin import get_plugin
from dask_boost._worker.rows import Piece
from dask_boost.errors import DataError

_Partition = tuple[str, int]
"""The name of a field in the keys of its blocks, and the number of one of its partitions."""
_MOST_WORDS = 4 * BLOCK_WORDS
"""The size of the blocks behind one partition of a numbered table."""


class LazyRows:
    """Some fields of a view, and where their blocks are at the time of asking.

    Without ``may_compute``, a task that misses a block raises ``Interrupted``. Its graph then has
    nothing of the source, which may be large.
    """

    def __init__(
        self, client: Client, view: View, fields: Sequence[str], *, may_compute: bool = True
    ) -> None:
        self.view, self._table, self._may_compute = view, view.table, may_compute
        self._fields = [name for name in fields if name in self._table.stored_fields]
        held = connection.call(client, Call(Matrices.block_holders, self._table.id))
        self._holders = {key: worker for worker, keys in held.items() for key in keys}
        self._timeout = _config.seconds("worker-timeout", least=2)

    @property
    def are_complete(self) -> bool:
        """Whether no partition has to be computed again."""
        return all(key in self._holders or key in self._table.files for key in self._places)

    def name(self, prefix: str) -> str:
        """Return a name for the tasks, which tells ``Lineage`` of a numbered table."""
        table = f"-{self._table.catalog.order.table}" if self._table.is_numbered else ""
        return f"boost-{prefix}{table}-{uuid.uuid4().hex}"

    def ranges(self, most_rows: int | None = None) -> list[range]:
        """Return the source's rows for each task: a partition, or a part of a large one."""
        catalog = self._table.catalog.source
        most = most_rows or catalog.rows
        if self._table.is_numbered:  # Its divisions could not describe an empty partition.
            lengths = list(catalog.partition_rows.values())
            words = sum(block.words for blocks in catalog.blocks.values() for block in blocks)
            most = min(most, rows_that_fit(_MOST_WORDS, words / catalog.rows))
        else:
            count = len(self._table.runs[0].keys[FEATURES])
            lengths = [catalog.partition_rows[partition] for partition in range(count)]
        return [
            range(first + start, first + stop)
            for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
            for start, stop in even_slices(length, most) or [(0, 0)]
        ]

    def divisions(self, ranges: Sequence[range]) -> list[int]:
        """Return the divisions of a numbered frame whose partitions have these rows."""
        starts = [*(rows.start for rows in ranges), ranges[-1].stop - 1]
        return [self._first_number + start for start in starts]

    def readers(self, ranges: Sequence[range]) -> tuple[dict[Key, Any], list[Task]]:
        """Return a task that gives a ``RowReader`` for each range, and the graph that they need."""
        graph: dict[Key, Any] = {}
        sources: dict[_Partition, Any] = {}
        tasks = []
        for rows in ranges:
            spec = self._spec(rows)
            for key in spec.remakes:
                if _partition_of(key) not in sources:
                    sources[_partition_of(key)] = self._source(key, graph)
            tasks.append(Task(None, RowReader, spec, List(*map(sources.get, spec.partitions))))
        return graph, tasks

    def _spec(self, rows: range) -> _ReaderSpec:
        view, files = self.view, self._table.files
        pieces = {
            name: [
                Piece(span, chosen, self._holders.get(span.key))
                for span, chosen in view.source_spans(name, rows)
            ]
            for name in self._fields
        }
        keys = [piece.span.key for of_field in pieces.values() for piece in of_field]
        remakes = {
            key: (self._run_of(key).fields[key.field].converter, *self._places[key])
            for key in keys
            if self._may_compute and key not in files
        }
        numbering = view.dataset.numbering
        assert numbering is not None
        return _ReaderSpec(
            matrix=self._table.id,
            numbering=numbering.id,
            numbers=range(self._first_number + rows.start, self._first_number + rows.stop),
            selected=view.source_rows and view.source_rows.within(rows),
            pieces=pieces,
            files={key: files[key] for key in keys if key in files},
            remakes=remakes,
            timeout=self._timeout,
        )

    def _source(self, block: BlockKey, graph: dict[Key, Any]) -> Any:
        """Return a block's partition if that is needed or at hand, or else a way to compute it."""
        run = self._run_of(block)
        key = run.keys[block.field][run.partition_of(block)]
        if _partition_of(block) in self._absent or is_persisted(run.graph, [key]):
            if key not in graph:
                graph |= run.graph
            return TaskRef(key)
        (subgraph,) = inlined_subgraphs(run.graph, [[key]])
        if not subgraph.inputs:
            return DataNode(None, _Recipe(subgraph.tasks, key, is_local=True))
        whole = f"boost-source-{run.id}"
        graph.setdefault(whole, DataNode(whole, _Recipe(run.graph, None, is_local=False)))
        return Task(None, _Recipe.for_key, TaskRef(whole), DataNode(None, key))

    def _run_of(self, block: BlockKey) -> SourceRun:
        run = self._table.run_of(block)
        assert run is not None
        return run

    @property
    def _first_number(self) -> int:
        numbering = self.view.dataset.numbering
        return numbering.start if numbering else 0

    @cached_property
    def _absent(self) -> set[_Partition]:
        return set(map(_partition_of, self._places.keys() - self._holders.keys()))

    @cached_property
    def _places(self) -> dict[BlockKey, tuple[int, int]]:
        """The rows of its partition at which each block starts and stops."""
        places, start = {}, 0
        for name in self._fields:
            for block in self._blocks(name):
                start = start if block.key.piece else 0
                places[block.key] = (start, start + block.rows)
                start += block.rows
        return places

    def _blocks(self, name: str) -> Iterable[BlockInfo]:
        side = self.view.sides.get(name)
        return side.reading.blocks.blocks if side else self._table.catalog.source.blocks[name]


def _partition_of(key: BlockKey) -> _Partition:
    return key.field, key.partition


@dataclass(frozen=True)
class _Recipe:
    """The tasks that compute a partition, which Dask is not to run unless a block has gone."""

    graph: dict[Key, Any]
    key: Any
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
class _ReaderSpec:
    """The rows that one task reads."""

    matrix: str
    numbering: str
    numbers: range
    selected: RowSet | None
    """Which of those rows the view has, or None for all."""
    pieces: dict[str, list[Piece]]
    files: dict[BlockKey, SavedFile]
    remakes: dict[BlockKey, tuple[Converter, int, int]]
    """How each block is made from its partition, and where it starts and stops in that."""
    timeout: float

    @property
    def partitions(self) -> list[_Partition]:
        return sorted(set(map(_partition_of, self.remakes)))


# On the workers


class RowReader:
    """Gets the selected rows of one task."""

    def __init__(self, spec: _ReaderSpec, sources: Sequence[Any]) -> None:
        plugin = get_plugin()
        self._spec = spec
        self._sources: Mapping[_Partition, Any] = dict(zip(spec.partitions, sources, strict=True))
        self._finder = BlockFinder(plugin.worker, plugin.store, spec.timeout)
        self._tables: dict[_Partition, Any] = {}

    @property
    def numbers(self) -> pd.Index:
        """The index that the rows have in a numbered frame."""
        spec = self._spec
        numbers = pd.RangeIndex(spec.numbers.start, spec.numbers.stop)
        return pd.Index(numbers.to_numpy()[spec.selected.mask()]) if spec.selected else numbers

    def read(self, field: str) -> list[Block]:
        blocks = []
        for piece in self._spec.pieces.get(field, []):
            (block,) = self._finder.get(self._spec.matrix, [piece.span.key], piece.peer, self._lost)
            blocks.append(piece.rows_of(block))
        return blocks

    def _lost(self, key: BlockKey) -> Block:
        spec = self._spec
        if key in spec.files:
            return spec.files[key].block()
        if key not in spec.remakes:
            raise Interrupted("A worker has left with some of the kept columns.")
        if self._finder.ask_scheduler(Call(CallsFromWorkers.has_ended, spec.numbering)):
            raise DataError(
                "The matrix has been read again since this collection was taken from it, and its "
                "rows came in another order. Take its kept columns and predictions anew."
            )
        (converter, start, stop), partition = spec.remakes[key], _partition_of(key)
        where = f"partition {key.partition}"
        if partition not in self._tables:
            source = self._sources[partition]
            source = source.compute() if isinstance(source, _Recipe) else source
            self._tables[partition] = converter.table(source, where)
        # Loading may have cut the partition into blocks at other rows, if it read it in batches.
        rows = row_slice(self._tables[partition], start, stop)
        if rows.shape[0] == stop - start:
            block = converter.block(rows, where)
            if BlockInfo.from_block(key, block, block.value_counts()[1]).key == key:
                return block
        raise SourceChanged.in_field(converter.field)
