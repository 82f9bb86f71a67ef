"""Opens the Parquet that a command is given.

``dd.read_parquet`` goes by the first file's columns and skips files by their names, both silently.
It also turns large integer ids into floats where one is null.
"""

from __future__ import annotations

import difflib
import itertools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import has_magic

import dask
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from click import ClickException

_PARTITION_VALUES = 2**23
_CONVERT = (
    'Convert it first, say for CSV with: python -c "import dask.dataframe as dd; '
    "dd.read_csv('table.csv').to_parquet('table')\""
)


@dataclass(frozen=True)
class _Part:
    """Some row groups of one file."""

    fragment: ds.ParquetFileFragment
    ranges: dict[str, range]
    """A named index that pandas stored as its start and step."""


def read(url: str, needed: Sequence[str]) -> dd.DataFrame:
    """A column that pandas stored as the index is no feature, but is there if it is needed."""
    system, path = fsspec.url_to_fs(url)
    base, files = _files(system, path)
    if not files:
        raise ClickException(f"{url} has no files, or does not exist.")
    options = {"partitioning": "hive", "partition_base_dir": base, "filesystem": system}
    try:
        dataset = ds.dataset(files, format="parquet", **options)
        fragments = list(dataset.get_fragments())
        schemas = [dataset.schema, *(fragment.physical_schema for fragment in fragments)]
    except pa.ArrowInvalid as error:
        file = next((file for file in files if f"'{file}'" in str(error)), url)
        raise ClickException(f"{file} is not Parquet, or is cut short.\n{_CONVERT}") from None
    parts = [part for fragment in fragments for part in _parts(fragment)]
    unwanted = {name for own in schemas for name in _index(own) if isinstance(name, str)}
    schema = _unified(files, schemas, unwanted - set(needed))
    for name in needed:
        if name not in schema.names and all(name in part.ranges for part in parts):
            schema = schema.append(pa.field(name, pa.int64()))
        elif name not in schema.names:
            likely = difflib.get_close_matches(name, schema.names, 5, 0)
            raise ClickException(f"{url} has no column {name!r}. The nearest are {likely}.")
    meta = _as_frame(schema.empty_table())
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(_read_part, parts, schema=schema, meta=meta, label="read-parquet")


def _files(system: fsspec.AbstractFileSystem, path: str) -> tuple[str, list[str]]:
    """The folder below which ``name=value`` is a column, and the files that are not hidden."""
    if system.isfile(path):
        return posixpath.dirname(path), [path]
    base, roots = path, [path]
    if not system.exists(path):
        base = "/".join(itertools.takewhile(lambda name: not has_magic(name), path.split("/")))
        roots = system.glob(path)
    files = [
        file
        for root in roots
        for file in system.find(root)
        if not any(name[0] in "._" for name in posixpath.relpath(file, base).split("/"))
    ]
    return base, sorted(files, key=dask.utils.natural_sort_key)


def _index(schema: pa.Schema) -> list[str | dict]:
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _unified(files: list[str], schemas: list[pa.Schema], unwanted: set[str]) -> pa.Schema:
    """``schemas`` has that of the whole, and then each file's."""
    schemas = [pa.schema([f for f in schema if f.name not in unwanted]) for schema in schemas]
    for file, schema in zip(files, schemas[1:], strict=True):
        if odd := set(schema.names) ^ set(schemas[1].names):
            raise ClickException(
                f"Only one of {files[0]} and {file} has the column {min(odd)!r}. Give all files "
                "the same columns."
            )
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowTypeError as error:
        raise ClickException(f"The files differ. {error}. Store it as one type.") from None


def _parts(fragment: ds.ParquetFileFragment) -> Iterator[_Part]:
    schema, groups = fragment.physical_schema, fragment.row_groups
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in _index(schema)
        if isinstance(index, dict) and index["name"]
    }
    starts = np.cumsum([0, *(group.num_rows for group in groups)])
    for _, run in itertools.groupby(
        range(len(groups)), lambda i: starts[i] * len(schema) // _PARTITION_VALUES
    ):
        numbers = list(run)
        rows = slice(starts[numbers[0]], starts[numbers[-1] + 1])
        own = {name: values[rows] for name, values in ranges.items()}
        yield _Part(fragment.subset(row_group_ids=numbers), own)
    if not groups:
        yield _Part(fragment, ranges)


def _read_part(part: _Part, schema: pa.Schema, columns: list[str] | None = None) -> pd.DataFrame:
    table = part.fragment.to_table(schema=schema, columns=columns, use_threads=False)
    for name in part.ranges.keys() & set(table.column_names):
        if name not in part.fragment.physical_schema.names:
            values = pa.array(part.ranges[name], pa.int64())
            table = table.set_column(table.column_names.index(name), name, values)
    return _as_frame(table)


def _as_frame(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
