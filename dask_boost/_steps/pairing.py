"""Traces collections on the cluster, and checks the pairing of those that no fit loads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import Client

from dask_boost._input.graph import map_over_partitions, partition_graph
from dask_boost._input.lineage import Lineage
from dask_boost._input.row_order import RowOrder, check_may_pair
from dask_boost._input.source import Field
from dask_boost._internals import dask_graphs
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.matrices import Matrices
from dask_boost._session import connection


def trace(
    client: Client, graph: Mapping[Key, GraphNode], keys: Sequence[Key], field: Field
) -> Lineage:
    """Return a field's lineage, with what happened to its rows before they were persisted."""
    lineage = Lineage.trace(graph, keys, field.is_frame)
    if not lineage.persisted:
        return lineage
    past = connection.call(client, Call(Matrices.reorderings, lineage.persisted))
    return lineage.with_past(past)


def check_paired(client: Client, data: Field, other: Field) -> None:
    """Raise ``DataError`` unless a column has its rows in the order of ``data``.

    This computes both, unless their graphs settle the matter.
    """
    fields, name = [data, other], other.converter.field
    graph, keys = partition_graph(fields)
    connection.register_plugin(client)
    lineages = [
        trace(client, graph, partitions, field)
        for partitions, field in zip(keys, fields, strict=True)
    ]
    check_may_pair(lineages[0], lineages[1], name)
    may_differ_in_index = (
        data.is_frame
        and other.is_frame
        and not dask_graphs.share_partitions(data.collection, other.collection)
    )
    if may_differ_in_index or not lineages[0].is_one_run_with(lineages[1]):
        partitions = map_over_partitions(client, RowOrder.from_partition, graph, keys)
        ours, theirs = (
            replace(sum(orders, RowOrder()), lineage=lineage)
            for orders, lineage in zip(partitions, lineages, strict=True)
        )
        theirs.check_against(ours, name)
