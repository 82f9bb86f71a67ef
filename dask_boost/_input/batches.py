"""Computes a loading task's partitions batch by batch, if they come from Parquet row by row."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from dask.task_spec import GraphNode
from dask.typing import Key
from dask.utils import key_split

from dask_boost._input.graph import InlinedSubgraph
from dask_boost._input.parquet import ParquetRead, Scratch
from dask_boost._internals import dask_graphs, dask_parquet


class ParquetSubgraph:
    """A subgraph and the values of its inputs, with what the footers tell of its Parquet reads."""

    def __init__(self, subgraph: InlinedSubgraph, inputs: Sequence[Any]) -> None:
        self._subgraph, self._inputs = subgraph, dict(zip(subgraph.inputs, inputs, strict=True))
        found = {key: _reads_in(task) for key, task in subgraph.tasks.items()}
        self._reads = {key: reads for key, reads in found.items() if reads}
        self._derived: dict[Key, GraphNode] = {}
        """The tasks that take their rows from the reads."""
        sources = {
            key: task.dependencies - self._inputs.keys() for key, task in subgraph.tasks.items()
        }
        for key in graphlib.TopologicalSorter(sources).static_order():
            if any(source in self._reads or source in self._derived for source in sources[key]):
                self._derived[key] = subgraph.tasks[key]

    @property
    def nbytes(self) -> int:
        """About the size of all that is read from Parquet, which may be nothing."""
        return sum(read.nbytes for reads in self._reads.values() for read in reads)

    @property
    def obstacle(self) -> str | None:
        """The name of a step that could give other rows if it ran on batches, if there is one."""
        if not all(read.as_frame for reads in self._reads.values() for read in reads):
            return "read_parquet with aggregate_files or Arrow's file system"
        lengths = {tuple(read.rows for read in reads) for reads in self._reads.values()}
        if len(lengths) > 1:
            return "reading several files side by side"
        for key, task in self._derived.items():
            others = task.dependencies - self._reads.keys() - self._derived.keys()
            takes_other_rows = any(
                other not in self._inputs
                or isinstance(self._inputs[other], pd.DataFrame | pd.Series)
                for other in others
                if not dask_parquet.is_literal(self._subgraph.tasks.get(other))
            )
            if takes_other_rows or not dask_parquet.is_row_wise(task):
                return key_split(key)
        return None

    def batches(
        self, batch_bytes: int, reader_bytes: int, scratch: Scratch
    ) -> Iterator[tuple[tuple[Any, ...], int]]:
        """Yield what ``InlinedSubgraph.run`` returns, for each batch of about so many bytes.

        A partition that does not come from Parquet is whole in the first, and None in the others.
        """
        total_rows = sum(read.rows for read in next(iter(self._reads.values())))
        rows = max(1, total_rows * batch_bytes // self.nbytes)
        streams = [
            itertools.chain(*(read.frames(rows, reader_bytes, scratch) for read in reads))
            for reads in self._reads.values()
        ]
        tasks = {key: task for key, task in self._subgraph.tasks.items() if key not in self._reads}
        subgraph = replace(self._subgraph, tasks=tasks, inputs=(*self._inputs, *self._reads))
        batched = [key for key in subgraph.outputs if key in self._reads or key in self._derived]
        for frames in zip(*streams, strict=True):
            partitions, size = subgraph.run([*self._inputs.values(), *frames])
            by_key = dict(zip(subgraph.outputs, partitions, strict=True))
            yield tuple(map(by_key.get, self._subgraph.outputs)), size
            del frames, partitions, by_key
            subgraph = replace(subgraph, outputs=tuple(batched))


def _reads_in(task: GraphNode) -> list[ParquetRead]:
    """Return the reads whose frames a task joins end to end, or none if it is no such task."""
    call = dask_graphs.call_in(task)
    if call and call.args and hasattr(call.args[0], "as_parquet_read"):  # The command line's
        return [call.args[0].as_parquet_read(**call.keywords)]
    return list(itertools.starmap(ParquetRead, dask_parquet.parquet_reads(task)))
