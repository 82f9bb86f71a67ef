"""A matrix's kept columns as a lazy frame, and the columns that users derive from that."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat
from dask.task_spec import Task
from dask.typing import Key
from distributed import Client

from dask_boost._blocks import gpu
from dask_boost._blocks.block import KEEP
from dask_boost._input.source import Field
from dask_boost._internals import dask_graphs
from dask_boost._table.dataset import Dataset
from dask_boost._table.lazy import LazyRows, RowReader
from dask_boost._table.view import View


@dataclass(frozen=True, eq=False)
class _ViewGraph(Mapping[Key, Any]):
    """The tasks that read one field of a view. A pickled copy is a plain graph."""

    tasks: dict[Key, Any]
    view: View
    name: str
    owner: object
    """The user's matrix, whose blocks would be freed if it were collected."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __getitem__(self, key: Key) -> Any:
        return self.tasks[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.tasks,)


def frame_of(rows: LazyRows, name: str, owner: object = None) -> dd.DataFrame:
    """Return a numbered table's kept columns, or its one column of labels as numbers."""
    keep, read = rows.view.table.keep, _read_kept if name == KEEP else _read_labels
    meta = gpu.to_host(keep.meta) if keep and name == KEEP else pd.DataFrame({name: np.empty(0)})
    meta = meta.set_axis(pd.Index([], np.int64))
    ranges, layer = rows.ranges(), rows.name("kept")
    tasks, readers = rows.readers(ranges)
    keys: list[Key] = [(layer, number) for number in range(len(ranges))]
    for key, reader in zip(keys, readers, strict=True):
        tasks[key] = Task(key, read, reader, meta)
    graph = _ViewGraph(tasks, rows.view, name, owner)
    return dd.from_graph(graph, meta, rows.divisions(ranges), keys, "boost-kept")


def views_behind(column: Field, dataset: Dataset) -> list[tuple[View, str]]:
    """Return the views of a matrix whose ``frame_of`` a column is derived from, with the field."""
    return [(graph.view, graph.name) for graph in _graphs_behind(column, dataset)]


def renewed(client: Client, column: Field, dataset: Dataset) -> Field:
    """Return a column that is derived from the matrix's blocks as they are now.

    The user may have taken the kept columns before the matrix was read again, in another order.
    """
    collection = column.collection
    for graph in _graphs_behind(column, dataset):
        rows = LazyRows(client, graph.view, [graph.name], may_compute=False)
        collection = dask_graphs.with_frame_replaced(collection, graph, frame_of(rows, graph.name))
    return replace(column, collection=collection)


def _graphs_behind(column: Field, dataset: Dataset) -> list[_ViewGraph]:
    graphs = dask_graphs.given_graphs(column.collection)
    return [g for g in graphs if isinstance(g, _ViewGraph) and g.view.dataset is dataset]


# On the workers


def _read_kept(reader: RowReader, meta: pd.DataFrame) -> pd.DataFrame:
    frames: list[Any] = [block.frame for block in reader.read(KEEP)] or [meta]
    # Unlike pandas, Dask joins categorical columns whose categories differ.
    whole = frames[0].copy() if len(frames) == 1 else concat(frames, ignore_index=True)
    return whole.set_axis(reader.numbers)


def _read_labels(reader: RowReader, meta: pd.DataFrame) -> pd.DataFrame:
    parts = [block.exact_column(0) for block in reader.read("label")]
    return pd.DataFrame({"label": np.concatenate([np.empty(0), *parts])}, reader.numbers)
