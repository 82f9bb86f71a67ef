"""Finds out from a task graph what decides the order of a collection's rows."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from dask.task_spec import GraphNode
from dask.tokenize import tokenize
from dask.typing import Key
from dask.utils import funcname, key_split

from dask_boost._input.graph import is_computed, needed_keys
from dask_boost._internals import dask_graphs

IN_MEMORY = "boost-in-memory"
"""How the keys begin of data that the user has given in memory."""
SAVED_SHUFFLE = "saved"
"""Stands among ``past_reorderings`` for those of a table that no longer has its source."""
_KEEP_ORDER = {"builtins", "dask", "dask_boost", "distributed", "operator", "_operator", "toolz"}
_KEEP_ORDER |= {"cudf", "cupy", "dask_cudf", "numpy", "pandas", "pyarrow", "scipy", "sparse"}
"""The packages whose functions give their rows in the same order every time, unless from SQL."""
_TABLE_TOKEN = re.compile(r"(?:^|^boost-\w+-)((?:shuffled|ordered)[0-9a-f]{16})\b")


def table_token(digest: str, *, is_shuffled: bool) -> str:
    """Return what names a table's rows in their order, in the keys of tasks that give them."""
    return f"{'shuffled' if is_shuffled else 'ordered'}{digest[:16]}"


@functools.lru_cache
def _table_of(layer: str) -> str | None:
    match = _TABLE_TOKEN.match(layer)
    return match[1] if match else None


class UserCall(NamedTuple):
    """The tasks of one layer that call a function which may give its rows in any order."""

    layer: str
    function: str
    code: int
    """A hash that tells apart functions of one name, such as lambdas."""
    transforms: bool
    """Whether it is mapped over the partitions of another collection."""
    reads: str | None
    """A token of its arguments, if it is a source that Dask asks for only some columns."""


@dataclass(frozen=True)
class Lineage:
    """What decides the order of a collection's rows."""

    reorderings: frozenset[str] = frozenset()
    """The layers that merge, sort or shuffle the rows whenever the collection is computed."""
    past_reorderings: frozenset[str] = frozenset()
    """Those that did so before the rows were persisted. Only the scheduler knows them."""
    persisted: tuple[Key, ...] = ()
    """The first and the last of the persisted partitions that the rows come from."""
    tables: frozenset[str] = frozenset()
    """The ``table_token`` of each matrix whose kept columns or predictions the rows come from."""
    user_calls: frozenset[UserCall] = frozenset()
    is_frame: bool = False
    is_in_memory: bool = False
    is_constant: bool = False
    is_repeatable: bool = True
    """False if Dask orders the rows of a frame otherwise for each selection of its columns."""

    @classmethod
    def trace(
        cls, graph: Mapping[Key, GraphNode], keys: Sequence[Key], is_frame: bool = False
    ) -> Lineage:
        """Return the lineage of these partitions, as far as ``graph`` has the tasks behind them."""
        reorderings, persisted, calls = set[str](), list[Key](), dict[str, UserCall | None]()
        of_tables = set()
        for key, is_reordering in _row_ancestors(graph, keys):
            layer = dask_graphs.layer_of(key)
            if _table_of(layer):
                of_tables.add(layer)
            elif not is_computed(graph, key):
                persisted.append(key)
            elif is_reordering:
                reorderings.add(layer)
            elif layer not in calls:
                calls[layer] = _user_call(key, graph[key])
        is_planned_anew = is_frame and reorderings
        return cls(
            frozenset(reorderings),
            persisted=tuple(persisted[:1] + persisted[-1:]),
            user_calls=frozenset(filter(None, calls.values())),
            is_frame=is_frame,
            is_in_memory=any(layer.startswith(IN_MEMORY) for layer in calls),
            is_constant=dask_graphs.is_constant(keys),
            is_repeatable=not is_planned_anew
            or dask_graphs.shuffles_repeat(needed_keys(graph, keys)),
        ).with_past(of_tables)

    def with_past(self, layers: Set[str]) -> Lineage:
        """Return this with some reorderings and tables added, which have fixed the rows' order."""
        tables = frozenset(filter(None, map(_table_of, layers)))
        past = {layer for layer in layers if not _table_of(layer)}
        past |= {token for token in tables if token.startswith("shuffled")}
        return replace(
            self, tables=self.tables | tables, past_reorderings=self.past_reorderings | past
        )

    @property
    def is_shuffled(self) -> bool:
        """Whether the rows have come through a merge, sort or shuffle, now or in the past."""
        return bool(self.reorderings or self.past_reorderings)

    def follows_table(self, token: str | None) -> bool:
        """Whether the rows are one table's, and still in its order."""
        return self.tables == {token} and not self.reorderings | (self.past_reorderings - {token})

    def is_one_run_with(self, other: Lineage) -> bool:
        """Whether both have their rows in the same order, if one graph computes them."""
        if self.is_constant or other.is_constant:
            return True
        ours = self.reorderings | self.past_reorderings
        theirs = other.reorderings | other.past_reorderings
        return ours == theirs and not self.function_run_twice(other)

    def function_run_twice(self, other: Lineage) -> str | None:
        """Return the name of a function of the user's that Dask calls for each of the two."""
        ours, theirs = self.user_calls - other.user_calls, other.user_calls - self.user_calls
        # Dask plans an array when it is taken from a frame, and the frame anew.
        planned_apart = self.is_frame != other.is_frame
        suspects = [
            {
                (call.function, call.code, call.reads)
                for call in calls
                if call.reads or (call.transforms and planned_apart)
            }
            for calls in (ours, theirs)
        ]
        return min((function for function, *_ in suspects[0] & suspects[1]), default=None)

    def was_reordered_like(self, other: Lineage) -> bool:
        """Whether both were persisted after the same kinds of shuffle, which repeat their order."""
        if self.past_reorderings & self.tables or other.past_reorderings & other.tables:
            return False  # Nothing is known of how a table was shuffled.
        kinds = [set(map(key_split, side.past_reorderings)) for side in (self, other)]
        return kinds[0] == kinds[1] and dask_graphs.shuffles_repeat(self.past_reorderings)

    def needs_one_run_with(self, other: Lineage) -> bool:
        """Whether the two may have their rows in different orders, if they are computed apart."""
        functions = [{call.function for call in side.user_calls} for side in (self, other)]
        return bool((self.reorderings and other.reorderings) or functions[0] & functions[1])


def _row_ancestors(
    graph: Mapping[Key, GraphNode], keys: Sequence[Key]
) -> Iterator[tuple[Key, bool]]:
    """Yield the keys that the rows pass through, back to any that reorders them, which says so."""
    partitions = Counter(map(dask_graphs.layer_of, graph))

    def is_broadcast(key: Key) -> bool:
        return is_computed(graph, key) and partitions[dask_graphs.layer_of(key)] == 1

    pending, seen = list(keys), set(keys)
    while pending:
        key = pending.pop()
        has_inputs = is_computed(graph, key) and not _table_of(dask_graphs.layer_of(key))
        inputs = dask_graphs.row_inputs(graph[key]) if has_inputs else []
        # A mean or a lookup table goes to every partition, and gives it no rows.
        if inputs and not all(map(is_broadcast, graph[key].dependencies)):
            inputs = [dependency for dependency in inputs if not is_broadcast(dependency)] or None
        yield key, inputs is None
        pending += [dependency for dependency in inputs or () if dependency not in seen]
        seen.update(inputs or ())


def _user_call(key: Key, task: GraphNode) -> UserCall | None:
    call = dask_graphs.call_in(task)
    if call is None:
        return None
    package = (getattr(call.func, "__module__", None) or "builtins").partition(".")[0]
    if package in _KEEP_ORDER and "sql" not in funcname(call.func):
        return None
    selects_columns = "columns" in call.keywords and not task.dependencies
    return UserCall(
        dask_graphs.layer_of(key),
        funcname(call.func),
        hash(getattr(call.func, "__code__", None)),
        transforms=isinstance(key, tuple) and bool(task.dependencies),
        reads=tokenize(call.args) if selects_columns else None,
    )
