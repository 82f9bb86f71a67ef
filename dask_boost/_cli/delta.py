"""Asks ``deltalake`` which files a Delta table has now. They are then read as any Parquet is."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds
from click import ClickException
from dask.utils import natural_sort_key

from dask_boost._files import Location, is_url

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class DeltaFiles(NamedTuple):
    """The latest version of a table."""

    paths: list[str]
    schema: pa.Schema
    """The columns that are in the files. An older file may lack some."""
    partitions: dict[str, pa.Array]
    """The other columns, with a value for each file."""


def is_delta_table(location: Location) -> bool:
    return location.system.isdir(posixpath.join(location.path, "_delta_log"))


def latest_files(location: Location) -> DeltaFiles:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise ClickException(
            f"{location.url} is a table of Delta. Install dask-boost[delta] to read it."
        ) from None
    try:
        table = DeltaTable(location.url if is_url(location.url) else location.path)
        # This refuses deletion vectors and renamed columns, which the files alone do not show.
        dataset = table.to_pyarrow_dataset()
    except DeltaError as error:
        cause = str(error).partition(" but these")[0].partition(" but this")[0].rstrip(". ")
        raise ClickException(
            f"{location.url} is a table of Delta that cannot be read: {cause}. Export it to plain "
            "Parquet."
        ) from None
    fragments = sorted(dataset.get_fragments(), key=lambda found: natural_sort_key(found.path))
    keys = [ds.get_partition_keys(fragment.partition_expression) for fragment in fragments]
    partitions = {
        name: pa.array([of_file[name] for of_file in keys], dataset.schema.field(name).type)
        for name in table.metadata().partition_columns
    }
    stored = [
        field.with_nullable(True)
        for field in dataset.schema
        if field.name not in partitions and not _PANDAS_INDEX.fullmatch(field.name)
    ]
    paths = [posixpath.join(location.path, fragment.path) for fragment in fragments]
    return DeltaFiles(paths, pa.schema(stored), partitions)
