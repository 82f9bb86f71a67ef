"""Reads the Parquet data that a command is given, as a Dask DataFrame.

``dd.read_parquet`` is not used, because it silently takes the columns from the first file and skips
files by their names. It also turns large integer ids into floats where one is null.
"""

from __future__ import annotations

import difflib
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from glob import escape, has_magic
from pathlib import PurePosixPath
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
from dask_boost._blocks.text import plain_kind
from dask_boost._cli.delta import is_delta_table, latest_files
from dask_boost._files import Location
from dask_boost._input.parquet import ParquetRead

_PARTITION_VALUES = 2**23
"""Row groups are joined into partitions of about this many values."""
_CONVERT = "dd.read_csv(files, dtype_backend='pyarrow').to_parquet(folder, write_index=False)"
_MAGIC = b"PAR1"
_PARQUET = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us")
"""In Arrow's default of nanoseconds, Spark's dates after 2262 would wrap round."""
_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
"""What marks the folder of a table format whose files cannot be read as plain Parquet."""
_FOR_DELTA = "Give the table's own folder, and choose rows with --where."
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

    def as_parquet_read(
        self, schema: pa.Schema, categorical: list[str], columns: list[str] | None = None
    ) -> ParquetRead:
        """Describe what ``_read_part`` reads, so that a large part can be read in batches."""
        fragment = self.fragment

        def as_frame(rows: pa.Table, start: int) -> pd.DataFrame:
            stored = pa.schema([field for field in schema if field.name in rows.column_names])
            table = rows.select(stored.names).cast(stored)
            frame = _completed(self, table, schema, columns or schema.names, categorical, start)
            frame.index += start
            return frame

        groups = [group.id for group in fragment.row_groups]
        return ParquetRead(fragment.open, groups, columns or schema.names, as_frame, "us")


def read(
    url: str,
    needed: Sequence[str],
    text: Collection[str] = (),
    *,
    features: Sequence[str] = (),
    others: bool = True,
    dropped: Sequence[str] = (),
    categorical: Collection[str] = (),
) -> dd.DataFrame:
    """Open Parquet or a Delta table lazily, and check that it has the ``needed`` columns.

    It must give a model's ``features`` too. With ``others`` it has all further columns, except
    ``dropped`` and any that pandas stored as the index. The columns in ``text`` are not parsed as
    numbers if they come from folder names. Those in ``categorical`` become dictionaries.
    """
    location = Location.of(url)
    delta = latest_files(location) if is_delta_table(location) else None
    folders = {} if delta else files_in(location.system, location.path)
    files = delta.paths if delta else list(folders)
    if not files:
        raise ClickException(f"{url} has no files, or does not exist.")
    fragments = [_open(location, file) for file in files]
    schemas = [delta.schema if delta else fragment.physical_schema for fragment in fragments]
    stored = {name for stored_schema in schemas for name in stored_schema.names}
    # A model's features x_0, x_1 and so on may come from the lists in a column x.
    needed = list(needed)
    for name in features:
        of_lists = re.sub(r"_\d+$", "", name)
        needed.append(of_lists if name not in stored and of_lists in stored else name)
    indexes = {
        name
        for stored_schema in schemas
        for name in _index_columns(stored_schema)
        if isinstance(name, str)
    }
    unwanted = (indexes | set(dropped) if others else stored) - set(needed)
    schema = _unified_schema(files, schemas, unwanted)
    columns = delta.partitions if delta else folder_columns(list(folders.values()), text)
    known = [*sorted(stored), *columns]
    wanted = set(columns if others else needed) - stored - (set(dropped) - set(needed))
    columns = {name: values for name, values in columns.items() if name in wanted}
    schema = pa.schema(
        [*schema, *(pa.field(name, values.type) for name, values in columns.items())]
    )
    parts = [
        part
        for i, fragment in enumerate(fragments)
        for part in _parts(fragment, {name: values[i] for name, values in columns.items()})
    ]
    for name in dict.fromkeys([*needed, *dropped]):
        if name not in known and not all(name in part.ranges for part in parts):
            likely = difflib.get_close_matches(name, known, 5, 0)
            raise ClickException(f"{url} has no column {name!r}. The nearest are {likely}.")
        if name not in known and name in needed:
            schema = schema.append(pa.field(name, pa.int64()))
    codes = [name for name, values in columns.items() if _are_codes(values)]
    categorical = {*categorical, *codes}.union(*map(_declared_categorical, schemas))
    options = {"schema": schema, "categorical": sorted(categorical)}
    meta = _as_frame(schema.empty_table(), categorical)
    with _config.temporarily({"dataframe.convert-string": False}):
        return dd.from_map(_read_part, parts, meta=meta, label="read-parquet", **options)


def _are_codes(folders: pa.Array) -> bool:
    """Whether the values in folder names are categories, as in month=01, and not such as dates."""
    return pa.types.is_string(folders.type) and not plain_kind(folders.drop_null().to_pylist())


def _declared_categorical(schema: pa.Schema) -> set[str]:
    """Return a file's categorical columns. Parquet itself remembers only those of text."""
    described = (schema.pandas_metadata or {}).get("columns", ())
    in_pandas = {
        column["field_name"] for column in described if column["pandas_type"] == "categorical"
    }
    return in_pandas | {field.name for field in schema if pa.types.is_dictionary(field.type)}


def _open(table: Location, file: str) -> ds.ParquetFileFragment:
    try:
        (fragment,) = ds.dataset([file], format=_PARQUET, filesystem=table.system).get_fragments()
    except (pa.ArrowException, OSError) as error:
        if table.system.cat_file(file, 0, len(_MAGIC)) == _MAGIC:
            raise ClickException(f"{file} is Parquet that Arrow cannot open: {error}") from None
        raise ClickException(
            f"{file} is not Parquet.\nConvert it, if it is CSV, with Dask's {_CONVERT}"
        ) from None
    return fragment


def _index_columns(schema: pa.Schema) -> list[str | dict]:
    """Return pandas' record of the index: a name for a stored column, a dict for a range."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _unified_schema(files: list[str], schemas: list[pa.Schema], unwanted: set[str]) -> pa.Schema:
    """Return one schema for all files, without ``unwanted`` columns, or raise if they differ."""
    zones = defaultdict(set)
    for field in itertools.chain(*schemas):
        zones[field.name].add(getattr(field.type, "tz", None))

    def plain(field: pa.Field) -> pa.Field:
        """Return a column without the differences in how the same values are stored."""
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if getattr(kind, "tz", None) and len(zones[field.name] - {None}) > 1:
            kind = pa.timestamp(kind.unit, "UTC")
        return field.with_type(_VIEWS.get(kind, kind))

    schemas = [
        pa.schema([plain(f) for f in of_file if f.name not in unwanted]) for of_file in schemas
    ]
    for file, schema in zip(files, schemas, strict=True):
        odd = set(schema.names) ^ set(schemas[0].names)
        if odd:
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
    # A file with some of a frame's rows, as `partition_cols` makes, has the range of all.
    ranges = {name: values for name, values in ranges.items() if len(values) == starts[-1]}
    for _, run in itertools.groupby(
        range(len(groups)), lambda i: starts[i] * len(schema) // _PARTITION_VALUES
    ):
        numbers = list(run)
        rows = slice(starts[numbers[0]], starts[numbers[-1] + 1])
        of_part = {name: values[rows] for name, values in ranges.items()}
        yield _Part(fragment.subset(row_group_ids=numbers), of_part, constants)
    if not groups:
        yield _Part(fragment, ranges, constants)


def _read_part(
    part: _Part, schema: pa.Schema, categorical: list[str], columns: list[str] | None = None
) -> pd.DataFrame:
    """Read one partition on a worker. Dask passes ``columns`` if only some are needed."""
    names = schema.names if columns is None else columns
    stored = [name for name in names if name in part.fragment.physical_schema.names]
    table = part.fragment.to_table(schema=schema, columns=stored, use_threads=False)
    return _completed(part, table, schema, names, categorical, start=0)


def _completed(
    part: _Part,
    table: pa.Table,
    schema: pa.Schema,
    names: list[str],
    categorical: list[str],
    start: int,
) -> pd.DataFrame:
    """Return a part's rows from ``start`` on, with the columns that the file lacks."""
    count = len(table)
    for name in [name for name in names if name not in table.column_names]:
        if name in part.constants:
            values = pa.repeat(part.constants[name], count)
        elif name in part.ranges:
            values = pa.array(part.ranges[name][start : start + count], pa.int64())
        else:  # A Delta table has gained the column since the file was written.
            values = pa.nulls(count, schema.field(name).type)
        table = table.append_column(name, values)
    return _as_frame(table.select(names), categorical)


def _as_frame(table: pa.Table, categorical: Collection[str]) -> pd.DataFrame:
    for i, name in enumerate(table.column_names):
        if name in categorical:
            table = table.set_column(i, name, table[name].dictionary_encode())
    return table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def files_in(system: fsspec.AbstractFileSystem, path: str) -> dict[str, list[str]]:
    """Map each file under a path or glob to the names of the folders between ``path`` and it.

    The files are in natural order, without hidden ones and the empty objects that mark folders.
    """
    if system.isfile(path) and system.size(path) != 0:
        _check_is_plain(system, posixpath.dirname(path))
        return {path: []}
    base, roots = path, [path]
    if not system.exists(path):
        base = "/".join(itertools.takewhile(lambda name: not has_magic(name), path.split("/")))
        roots = system.glob(path)
    found = {file for root in roots for file in system.find(root)}
    logs = (re.fullmatch(r"(.*)/(_delta_log|\.hoodie|metadata)/.*", file) for file in found)
    for folder in {base, *(match[1] for match in logs if match)}:
        _check_is_plain(system, folder)
    folders = {str(folder) for file in found for folder in PurePosixPath(file).parents}
    files = [file for file in found - folders if not file.endswith(("/", "_$folder$"))]
    files.sort(key=natural_sort_key)
    names = {file: posixpath.relpath(file, base).split("/") for file in files}
    return {
        file: parts[:-1]
        for file, parts in names.items()
        if file == path or not any(name[0] in "._" and "=" not in name for name in parts)
    }


def _check_is_plain(system: fsspec.AbstractFileSystem, folder: str) -> None:
    """Raise if a folder is a table that has a log of its rows, or holds some files of one."""
    # Iceberg keeps its partitions in a folder named data.
    root = re.sub(r"(/data)?(/[^/]*=[^/]*)*/?$", "", folder)
    for table, (log, kind) in itertools.product({folder, root}, _LOGS.items()):
        if system.glob(f"{escape(table)}/{log}"):
            remedy = _FOR_DELTA if kind == "Delta" else "Export it to plain Parquet."
            raise ClickException(
                f"{table} is a table of {kind}, whose files may hold rows that it has since "
                f"replaced. {remedy}"
            )


def folder_columns(folders: list[list[str]], text: Collection[str]) -> dict[str, pa.Array]:
    """Return the columns that folders named ``key=value`` define, with one value for each file.

    A column is numeric if all its values are numbers, unless it is named in ``text``.
    """
    split = ((folder.partition("=") for folder in path) for path in folders)
    pairs = [{unquote(k): unquote(v) for k, equals, v in path if equals} for path in split]
    columns = {}
    for name in dict.fromkeys(itertools.chain(*pairs)):
        values = [None if by_name.get(name, _NULL) == _NULL else by_name[name] for by_name in pairs]
        kinds = (
            kind
            for kind, pattern in _NUMBERS.items()
            if name not in text and all(v is None or re.fullmatch(pattern, v) for v in values)
        )
        columns[name] = pa.array(values, pa.string()).cast(next(kinds, pa.string()))
    return columns
