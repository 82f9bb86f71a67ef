"""What the tasks in Dask's graphs do, and how to get a graph that several collections share."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dask.array as da
import dask.config
from dask.core import flatten
from dask.task_spec import Alias, GraphNode, Task, TaskRef
from dask.typing import Key

from dask_boost import _config

_REORDERING_LAYERS = re.compile(
    "(shuffle|hash.join).transfer|(task|simple|disk)shuffle|broadcastjoin|^sample-"
    "|^n(largest|smallest)"
)
_SORTING_FUNCTIONS = re.compile(r"Sort(Values|Index)Blockwise\.")


def joint_graph(collections: Sequence[Any]) -> tuple[dict[Key, GraphNode], list[list[Key]]]:
    """Return one optimised graph for collections of one kind, and the keys of each collection.

    What the collections share, such as a Parquet read, is computed once.
    """
    from dask._task_spec import convert_legacy_graph
    from dask.base import collections_to_expr

    # Tuning is the step that joins arrays' graphs. For frames it only merges partitions.
    with _config.temporarily({"optimization.tune.active": isinstance(collections[0], da.Array)}):
        expression = collections_to_expr(collections).optimize()
    keys = [list(flatten(nested)) for nested in expression.__dask_keys__()]
    return unfused(convert_legacy_graph(dict(expression.__dask_graph__()))), keys


def unfused(graph: Mapping[Key, GraphNode]) -> dict[Key, GraphNode]:
    """Return a graph in which the tasks that Dask has fused stand by themselves again.

    Each array that is taken from a frame has a fused copy of the frame's tasks. Unfused, the copies
    have the same keys, and run once.
    """
    flat, pending = dict(graph), list(graph)
    while pending:
        key = pending.pop()
        task = flat[key]
        if not (isinstance(task, Task) and task.has_subgraph()):
            continue
        inner, result, names, *inputs = task.args
        input_keys = tuple(getattr(given, "key", None) for given in inputs)
        # A blockwise layer of arrays gives its inner tasks the same names in every chunk.
        if isinstance(result, tuple) and names == input_keys:
            flat |= {key: Alias(key, result)} | inner
            pending += inner
    return flat


def layer_of(key: Key) -> str:
    """Return the name that the keys of all of a collection's partitions share."""
    return str(key[0] if isinstance(key, tuple) else key)


def row_inputs(task: GraphNode) -> list[Key] | None:
    """Return the keys whose rows a task may pass on in their order, or None if it reorders them."""
    layer = layer_of(task.key)
    if not (isinstance(task, Task) and task.dependencies):
        return list(task.dependencies)
    function = getattr(task.func, "__qualname__", "")
    if _REORDERING_LAYERS.search(layer) or _SORTING_FUNCTIONS.match(function):
        return None
    side = 0
    if function == "merge_chunk":
        how, on_index = task.kwargs["how"], task.kwargs["left_index"] and task.kwargs["right_index"]
        if how == "outer" and not on_index:
            return None
        side = int(how == "right")
    elif function not in ("assign", "getitem"):
        return list(task.dependencies)
    rows = task.args[side]
    return [rows.key] if isinstance(rows, TaskRef) else list(task.dependencies)


def needs_the_scheduler(task: GraphNode) -> bool:
    """Whether a task takes its rows from a P2P shuffle, and so works only if Dask runs it."""
    return any(layer_of(key).startswith("shuffle-barrier") for key in task.dependencies)


def is_constant(keys: Iterable[Key]) -> bool:
    """Whether these are chunks of an array such as ``ones``, whose order cannot matter."""
    return all(re.match("(ones|zeros|full)_like-", layer_of(key)) for key in keys)


def shuffles_repeat(keys: Iterable[Key]) -> bool:
    """Whether the shuffles among these tasks order the rows alike for any selection of columns.

    A shuffle on disk never does. And the fewer columns of Parquet Dask reads, the more files it
    joins into one partition, which sends the rows to other partitions of the shuffle.
    """
    joins_files = dask.config.get("optimization.tune.active", True)
    return not any(
        layer.startswith("diskshuffle") or (joins_files and layer.startswith("read_parquet"))
        for layer in set(map(layer_of, keys))
    )


def call_in(task: GraphNode) -> functools.partial[Any] | None:
    """Return the function that a task calls and its arguments, without Dask's wrappers."""
    if not isinstance(task, Task):
        return None
    if task.func is operator.getitem and isinstance(task.args[0], Task):
        return call_in(task.args[0])
    return functools.partial(task.kwargs.get("_func", task.func), *task.args, **task.kwargs)


def share_partitions(one: Any, other: Any) -> bool:
    """Whether Dask pairs these frames partition by partition, without looking at their indexes."""
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return are_co_aligned(one.expr, other.expr)


def given_graphs(collection: Any) -> list[Mapping[Key, Any]]:
    """Return the very graphs that ``from_graph`` was given for the frames behind a collection."""
    return [source.operand("layer") for source in _graph_sources(collection)]


def with_frame_replaced(collection: Any, graph: Mapping[Key, Any], new: Any) -> Any:
    """Return a collection that is computed from ``new``, in place of the frame of ``graph``."""
    from dask.dataframe.dask_expr._collection import new_collection

    old = next(source for source in _graph_sources(collection) if source.operand("layer") is graph)
    return new_collection(collection.expr.substitute(old, new.expr))


def _graph_sources(collection: Any) -> list[Any]:
    from dask.dataframe.dask_expr.io.io import FromGraph

    is_array = isinstance(collection, da.Array)
    return [] if is_array else list(collection.expr.find_operations(FromGraph))
