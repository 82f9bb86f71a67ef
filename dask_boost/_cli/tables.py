"""Reads the Parquet data that a command is given, as a Dask DataFrame.

``dd.read_parquet`` is not used, because it silently takes the columns from the first file and skips
files by their names. It also turns large integer ids into floats where one is null.
"""

from __future__ import annotations

import difflib
import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from glob import has_magic
from urllib.parse import unquote

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from click import ClickException
from dask.utils import natural_sort_key

from dask_boost import _config

_PARTITION_VALUES = 2**23
"""Row groups are joined into partitions of about this many values."""
_CONVERT = (
    'Convert it first, say for CSV with: python -c "import dask.dataframe as dd; '
    "dd.read_csv('table.csv').to_parquet('table')\""
)
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
"""The folders that mark a table format whose files cannot be read as plain Parquet."""
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = "-?(0|[1-9][0-9]{0,17})"
"""The pattern of an integer. Digits with a leading zero are a code, such as a postal code."""
_NUMBERS = {pa.int64(): _WHOLE, pa.float64(): rf"{_WHOLE}(\.[0-9]+)?([eE][-+]?[0-9]+)?"}


@dataclass(frozen=True)
class _Part:
    """The source of one partition: some row groups of a file, and the columns it lacks."""

    fragment: ds.ParquetFileFragment
    ranges: dict[str, range]
    """The values of each named ``RangeIndex``, which pandas stores only as start, stop and step."""
    constants: dict[str, pa.Scalar]
    """The values of the columns that come from folder names, such as ``city=Oslo``."""


def read(url: str, needed: Sequence[str], text: Collection[str] = ()) -> dd.DataFrame:
    """Open a Parquet file, folder or glob lazily, and check that it has the ``needed`` columns.

    A column that pandas stored as the index is left out, unless it is needed. The columns in
    ``text`` are not parsed as numbers if they come from folder names.
    """
    system, path = fsspec.url_to_fs(url)
    if not (files := files_in(system, path)):
        raise ClickException(f"{url} has no files, or does not exist.")
    fragments = [_open(system, file) for file in files]
    schemas = [fragment.physical_schema for fragment in fragments]
    unwanted = {name for own in schemas for name in _index_columns(own) if isinstance(name, str)}
    schema = _unified_schema(list(files), schemas, unwanted - set(needed))
    columns = folder_columns(list(files.values()), text)
    columns = {name: values for name, values in columns.items() if name not in schema.names}
    schema = pa.schema([*schema, *(pa.field(name, own.type) for name, own in columns.items())])
    parts = [
        part
        for i, fragment in enumerate(fragments)
        for part in _parts(fragment, {name: values[i] for name, values in columns.items()})
    ]
    for name in needed:
        if name not in schema.names and all(name in part.ranges for part in parts):
            schema = schema.append(pa.field(name, pa.int64()))
        elif name not in schema.names:
            likely = difflib.get_close_matches(name, schema.names, 5, 0)
            raise ClickException(f"{url} has no column {name!r}. The nearest are {likely}.")
    # Parquet itself remembers only categories that are text.
    described = (schemas[0].pandas_metadata or {}).get("columns", ())
    categorical = {own["field_name"] for own in described if own["pandas_type"] == "categorical"}
    options = {"schema": schema, "categorical": sorted(categorical)}
    meta = _as_frame(schema.empty_table(), categorical)
    with _config.temporarily({"dataframe.convert-string": False}):
        return dd.from_map(_read_part, parts, meta=meta, label="read-parquet", **options)


def _open(system: fsspec.AbstractFileSystem, file: str) -> ds.ParquetFileFragment:
    try:
        (fragment,) = ds.dataset([file], format="parquet", filesystem=system).get_fragments()
    except pa.ArrowInvalid:
        raise ClickException(f"{file} is not Parquet, or is cut short.\n{_CONVERT}") from None
    return fragment


def _index_columns(schema: pa.Schema) -> list[str | dict]:
    """Return pandas' record of the index: a name for a stored column, a dict for a range."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _unified_schema(files: list[str], schemas: list[pa.Schema], unwanted: set[str]) -> pa.Schema:
    """Return one schema for all files, without ``unwanted`` columns, or raise if they differ."""
    schemas = [pa.schema([f for f in schema if f.name not in unwanted]) for schema in schemas]
    for file, schema in zip(files, schemas, strict=True):
        if odd := set(schema.names) ^ set(schemas[0].names):
            raise ClickException(
                f"Only one of {files[0]} and {file} has the column {min(odd)!r}. Give all files "
                "the same columns."
            )
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowTypeError as error:
        raise ClickException(
            f"The files differ in a column's type. {error}. Store it as one type."
        ) from None


def _parts(fragment: ds.ParquetFileFragment, constants: dict[str, pa.Scalar]) -> Iterator[_Part]:
    """Yield the partitions of one file. A file with no row groups gives one empty partition."""
    schema, groups = fragment.physical_schema, fragment.row_groups
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in _index_columns(schema)
        if isinstance(index, dict) and index["name"]
    }
    starts = np.cumsum([0, *(group.num_rows for group in groups)])
    for _, run in itertools.groupby(
        range(len(groups)), lambda i: starts[i] * len(schema) // _PARTITION_VALUES
    ):
        numbers = list(run)
        rows = slice(starts[numbers[0]], starts[numbers[-1] + 1])
        own = {name: values[rows] for name, values in ranges.items()}
        yield _Part(fragment.subset(row_group_ids=numbers), own, constants)
    if not groups:
        yield _Part(fragment, ranges, constants)


def _read_part(
    part: _Part, schema: pa.Schema, categorical: list[str], columns: list[str] | None = None
) -> pd.DataFrame:
    """Read one partition on a worker. Dask passes ``columns`` if only some are needed."""
    table = part.fragment.to_table(schema=schema, columns=columns, use_threads=False)
    for name in set(table.column_names) - set(part.fragment.physical_schema.names):
        if name in part.constants:
            values = pa.repeat(part.constants[name], len(table))
        else:
            values = pa.array(part.ranges[name], pa.int64())
        table = table.set_column(table.column_names.index(name), name, values)
    return _as_frame(table, categorical)


def _as_frame(table: pa.Table, categorical: Collection[str]) -> pd.DataFrame:
    for i, name in enumerate(table.column_names):
        if name in categorical:
            table = table.set_column(i, name, table[name].dictionary_encode())
    return table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def files_in(system: fsspec.AbstractFileSystem, path: str) -> dict[str, list[str]]:
    """Map each file under a path or glob to the names of the folders between ``path`` and it.

    The files are in natural order, and hidden ones are left out.
    """
    if system.isfile(path):
        return {path: []}
    base, roots = path, [path]
    if not system.exists(path):
        base = "/".join(itertools.takewhile(lambda name: not has_magic(name), path.split("/")))
        roots = system.glob(path)
    for log, kind in _LOGS.items():
        if system.exists(f"{base}/{log}"):
            raise ClickException(
                f"{base} is a {kind} table, whose files may hold rows that it has since replaced. "
                "Export it to plain Parquet."
            )
    files = sorted((file for root in roots for file in system.find(root)), key=natural_sort_key)
    names = {file: posixpath.relpath(file, base).split("/") for file in files}
    return {
        file: own[:-1]
        for file, own in names.items()
        if not any(name[0] in "._" and "=" not in name for name in own)
    }


def folder_columns(folders: list[list[str]], text: Collection[str]) -> dict[str, pa.Array]:
    """Return the columns that folders named ``key=value`` define, with one value for each file.

    A column is numeric if all its values are numbers, unless it is named in ``text``.
    """
    split = ((folder.partition("=") for folder in own) for own in folders)
    pairs = [{unquote(k): unquote(v) for k, equals, v in own if equals} for own in split]
    columns = {}
    for name in dict.fromkeys(itertools.chain(*pairs)):
        values = [None if own.get(name, _NULL) == _NULL else own[name] for own in pairs]
        kinds = (
            kind
            for kind, pattern in _NUMBERS.items()
            if name not in text and all(v is None or re.fullmatch(pattern, v) for v in values)
        )
        columns[name] = pa.array(values, pa.string()).cast(next(kinds, pa.string()))
    return columns
