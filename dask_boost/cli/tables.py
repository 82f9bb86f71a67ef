"""Opens the Parquet that a command is given."""

from __future__ import annotations

import difflib
import posixpath
from collections.abc import Sequence

import dask.dataframe as dd
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from click import ClickException
from fsspec.core import has_magic

_CONVERT = (
    'Convert it first, say for CSV with: python -c "import dask.dataframe as dd; '
    "dd.read_csv('table.csv').to_parquet('table')\""
)


def read(url: str, needed: Sequence[str]) -> dd.DataFrame:
    """A column that pandas stored as the index is no feature, but is there if it is needed."""
    system, path = fsspec.url_to_fs(url)
    files = _files(system, path)
    if not files:
        raise ClickException(f"{url} has no files, or does not exist.")
    _check_columns(system, files)
    # Given the folder, Arrow takes columns only from the names of the folders below it.
    source = path if system.isdir(path) else files
    table = dd.read_parquet(source, filesystem=system, parquet_file_extension=None)
    if table.index.name in set(needed) - set(table.columns):
        table = table.reset_index()
    for name in needed:
        if name not in table.columns:
            likely = difflib.get_close_matches(name, list(map(str, table.columns)), 5, 0)
            raise ClickException(f"{url} has no column {name!r}. The nearest are {likely}.")
    return table


def _files(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
    """As in Arrow, a name that starts with a dot or an underscore is not data."""
    if system.isfile(path):
        return [path]
    roots = system.glob(path) if has_magic(path) and not system.exists(path) else [path]
    return [
        file
        for root in roots
        for file in system.find(root)
        if not any(
            part.startswith((".", "_"))
            for part in posixpath.relpath(file, root if root == path else f"{root}/..").split("/")
        )
    ]


def _check_columns(system: fsspec.AbstractFileSystem, files: list[str]) -> None:
    """Dask goes by the first file: it would skip a later one's own columns, and blank the rest."""
    first: set[str] | None = None
    for file in files:
        try:
            names = set(pq.read_schema(file, filesystem=system).names)
        except pa.ArrowInvalid:
            raise ClickException(f"{file} is not Parquet, or is cut short.\n{_CONVERT}") from None
        names = {name for name in names if not name.startswith("__")}
        first = names if first is None else first
        if names != first:
            raise ClickException(
                f"Only one of {files[0]} and {file} has the column {min(names ^ first)!r}. Give "
                "all files the same columns."
            )
