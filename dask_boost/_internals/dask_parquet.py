"""What a task of ``dd.read_parquet`` reads, and which tasks after it work row by row."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from dask.core import flatten
from dask.task_spec import Alias, GraphNode, Task
from dask.utils import key_split
from pandas.api.types import is_string_dtype

from dask_boost._internals.dask_graphs import call_in, layer_of

_ROW_WISE_LAYERS = re.compile(
    "(getitem|assign|drop_by_shallow_copy|to_frame|values|to_numeric|to_timedelta"
    "|to_pyarrow_string|fillna|dropna|isna|notnull|isin|between|where|mask|clip|round|abs|replace"
    "|map|add|sub|mul|truediv|floordiv|mod|pow|neg|inv|and_|or_|xor|eq|ne|lt|le|gt|ge|log|log1p"
    "|sqrt|exp)-[0-9a-f]+$"
)
_ROW_WISE_FUNCTIONS = re.compile(r"(PropertyMap|FunctionMap|RenameFrame|RenameSeries)\.")
_LIBRARIES = {"_operator", "dask", "dask_boost", "numpy", "operator"}


class Read(NamedTuple):
    """What a task reads of one file."""

    open: Callable[[], Any]
    row_groups: list[int] | None
    columns: list[str]
    as_frame: Callable[[pa.Table, int], pd.DataFrame] | None
    """None if we cannot make of some rows what Dask makes of them."""


def is_row_wise(task: GraphNode) -> bool:
    """Whether a task gives the same rows if it runs on batches of its partition, one by one."""
    call, step = call_in(task), key_split(task.key)
    if call is None:
        return isinstance(task, Alias)
    function = getattr(call.func, "__qualname__", "")
    if function == "ToDatetime.operation":  # Without a format, pandas goes by the first row.
        return "format" in call.keywords
    if step == "astype":  # An integer is spelt as a float if another in its batch is null.
        dtypes = call.args[1].values() if isinstance(call.args[1], dict) else call.args[1:2]
        return not any(map(is_string_dtype, dtypes))
    if step == "getitem" and isinstance(call.args[1], tuple | slice):  # That of an array
        index = call.args[1]
        return isinstance(index, tuple) and isinstance(index[0], slice) and index[0] == slice(None)
    # A function of the user's may have the name of one of Dask's.
    package = (getattr(call.func, "__module__", None) or "numpy").partition(".")[0]
    is_dasks = package in _LIBRARIES or call.func in (pd.to_numeric, pd.to_timedelta)
    is_known = _ROW_WISE_FUNCTIONS.match(function) or _ROW_WISE_LAYERS.match(layer_of(task.key))
    return is_dasks and bool(is_known)


def is_literal(task: GraphNode | None) -> bool:
    """Whether a task is an argument that the user has given, such as the values of ``isin``."""
    return task is not None and layer_of(task.key).startswith("delayed-")


def parquet_reads(task: GraphNode) -> list[Read]:
    """Return the reads whose frames a task joins end to end, if it is one of ``read_parquet``."""
    if not (isinstance(task, Task) and re.match("read_?parquet", layer_of(task.key))):
        return []
    function = getattr(task.func, "__name__", "")
    if function == "concat":
        return [read for inner in task.args[0].args for read in parquet_reads(inner)]
    if function == "_table_to_pandas":  # This and the next are for filesystem="arrow".
        options = task.args[0].kwargs
        return [_read_by_arrow(options["fragment_wrapper"], options["columns"])]
    if function == "_load_multiple_files":
        return [_read_by_arrow(wrapper, task.args[1]) for wrapper, _ in task.args[0]]
    return _reads_by_fsspec(task.func, task.args[0])


def _read_by_arrow(wrapper: Any, columns: list[str]) -> Read:
    return Read(wrapper.fragment.open, None, columns, None)


def _reads_by_fsspec(reader: Any, parts: Any) -> list[Read]:
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    if getattr(reader, "engine", None) is not ArrowDatasetEngine:
        return []
    filters = reader.common_kwargs.get("filters") or []
    filtered = [name for name, _, _ in flatten(filters)]
    columns = [*reader.columns, *(reader.index or ()), *filtered]
    pieces = [part["piece"] for part in flatten([parts])]
    return [
        Read(
            functools.partial(reader.fs.open, path),
            None if groups in (None, [None]) else list(flatten([groups])),
            columns,
            functools.partial(_as_dask_reads, reader, path) if len(pieces) == 1 else None,
        )
        for path, groups, _ in pieces
    ]


def _as_dask_reads(reader: Any, path: str, table: pa.Table, start: int) -> pd.DataFrame:
    """Return the frame that ``read_parquet`` makes of some rows, after ``start`` earlier ones."""
    options = reader.common_kwargs
    if options.get("partitions"):
        partitioning = options["dataset"]["partitioning"]
        (file,) = ds.dataset(path, filesystem=reader.fs, partitioning=partitioning).get_fragments()
        values = ds.get_partition_keys(file.partition_expression)
        for name in {folder.name for folder in options["partitions"]} - set(table.column_names):
            table = table.append_column(name, pa.repeat(values.get(name), len(table)))
    if options.get("filters"):
        from dask.dataframe.io.parquet.arrow import _filters_to_expression

        table = table.filter(_filters_to_expression(options["filters"]))

    class GivenRows(reader.engine):
        @classmethod
        def _read_table(cls, *args: Any, **options: Any) -> pa.Table:
            return table

    reader = copy.copy(reader)
    reader.engine = GivenRows
    frame = reader({"piece": (path, None, None)})
    # Rows that no stored index describes are numbered through the whole file.
    is_numbered = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None
    if is_numbered and (frame.index.start == 0 or options.get("filters")):
        frame.index = pd.RangeIndex(start, start + len(frame))
    return frame
