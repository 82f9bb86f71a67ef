"""Reads Parquet in batches, where a partition is too large to read whole.

Dask reads at least a row group at a time, and pandas writes up to a million rows in one.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

_BUFFER_BYTES = 2**16
_PAGE_BYTES = 7 * 2**19
"""What Arrow holds of a column that it reads: a page and a dictionary, each packed and decoded."""
_VALUE_BYTES = {"BOOLEAN": 1, "FLOAT": 4, "BYTE_ARRAY": 24}
"""What a value takes in a frame, if not 8 bytes. Integers become floats if one is null."""
_TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
_SAMPLE_ROWS, _SAMPLED_ABOVE = 2048, 50_000
Scratch = Callable[[int], AbstractContextManager[Path]]
"""Gives the path for a temporary file of so many bytes."""


@dataclass(frozen=True)
class ParquetRead:
    """Some row groups and columns of one file, and how their rows become a frame."""

    open: Callable[[], Any]
    row_groups: Sequence[int] | None
    """None is all of them."""
    columns: Sequence[str]
    as_frame: Callable[[pa.Table, int], pd.DataFrame] | None
    """Is given some rows, and how many it has returned so far. None if they must be read whole."""
    int96_unit: str | None = None

    @cached_property
    def _metadata(self) -> pq.FileMetaData:
        with self.open() as file:
            return pq.read_metadata(file)

    @cached_property
    def _groups(self) -> list[int]:
        every = range(self._metadata.num_row_groups)
        return list(every if self.row_groups is None else self.row_groups)

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, int]]:
        """The bytes that each column takes in a frame, and in Arrow's reader."""
        schema = self._metadata.schema.to_arrow_schema()
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        wanted = {*self.columns, *(name for name in index if isinstance(name, str))}
        sizes = {name: (0, 0) for name in schema.names if name in wanted}
        texts = [f.name for f in schema if f.name in sizes and f.type in _TEXTS]
        row_bytes = {name: self._row_bytes(name) for name in texts if self.rows > _SAMPLED_ABOVE}
        for group in map(self._metadata.row_group, self._groups):
            for chunk in map(group.column, range(group.num_columns)):
                path = chunk.path_in_schema
                name = path if path in sizes else path.partition(".")[0]  # A list's values
                if name in sizes:
                    stored = chunk.total_uncompressed_size
                    value_bytes = row_bytes.get(name) or _VALUE_BYTES.get(chunk.physical_type, 8)
                    decoded = chunk.num_values * value_bytes
                    in_frame, in_reader = sizes[name]
                    sizes[name] = (
                        in_frame + max(stored, decoded),
                        max(in_reader, min(_PAGE_BYTES, 3 * stored)),
                    )
        return sizes

    def _row_bytes(self, column: str) -> int:
        """Measure a column of text on its first rows. The footer counts repeated text only once."""
        with contextlib.closing(self._tables([column], _SAMPLE_ROWS)) as tables:
            sample = next(tables)
        return max(_VALUE_BYTES["BYTE_ARRAY"], sample.nbytes // len(sample))

    @cached_property
    def rows(self) -> int:
        return sum(self._metadata.row_group(number).num_rows for number in self._groups)

    @property
    def nbytes(self) -> int:
        """About the size of the frame, by the file's footer."""
        return sum(in_frame for in_frame, _ in self._sizes.values())

    def frames(self, rows: int, most_bytes: int, scratch: Scratch) -> Iterator[pd.DataFrame]:
        """Yield the frame in batches of up to so many rows, with a reader of about ``most_bytes``.

        If the pages of all columns take more, they are read a few at a time, by way of files.
        """
        assert self.as_frame is not None
        ends = itertools.accumulate(in_reader for _, in_reader in self._sizes.values())
        runs = itertools.groupby(zip(self._sizes, ends, strict=True), lambda c: c[1] // most_bytes)
        column_sets = [[name for name, _ in run] for _, run in runs] or [[]]
        with contextlib.ExitStack() as files:
            readers: list[Iterator[pa.Table]] = [
                self._tables(columns, rows) for columns in column_sets
            ]
            for i, columns in enumerate(column_sets[:-1]):
                nbytes = sum(self._sizes[name][0] for name in columns)
                readers[i] = _by_way_of(files.enter_context(scratch(nbytes)), readers[i])
            start = returned = 0
            for tables in zip(*readers, strict=True):
                table = _with_range_index(_side_by_side(tables), start, self.rows)
                frame = self.as_frame(table, returned)
                start, returned = start + len(table), returned + len(frame)
                del table, tables
                yield frame
                del frame

    def _tables(self, columns: list[str], rows: int) -> Generator[pa.Table, None, None]:
        with self.open() as file:
            reader = pq.ParquetFile(
                file,
                metadata=self._metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit=self.int96_unit,
            )
            # A batch that spans row groups would end early in some columns, such as dictionaries.
            for group in self._groups:
                for batch in reader.iter_batches(rows, [group], columns, use_threads=False):
                    yield pa.Table.from_batches([batch])


def _by_way_of(path: Path, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Write all tables to a file now, and return an iterator that reads them back."""
    sizes = []
    with path.open("wb") as file:
        for table in tables:
            start = file.tell()
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(table)
            sizes.append(file.tell() - start)

    def read_back() -> Iterator[pa.Table]:
        with path.open("rb") as file:
            for size in sizes:
                yield pa.ipc.open_stream(file.read(size)).read_all()

    return read_back()


def _side_by_side(tables: Sequence[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    schema = pa.schema([f for table in tables for f in table.schema], tables[-1].schema.metadata)
    return pa.table([column for table in tables for column in table.columns], schema=schema)


def _with_range_index(table: pa.Table, start: int, total: int) -> pa.Table:
    """Return some of ``total`` rows, with their part of any range that pandas stored as index."""
    described = table.schema.pandas_metadata
    if described is None:
        return table
    for index in described["index_columns"]:
        if isinstance(index, dict):
            whole = range(index["start"], index["stop"], index["step"])
            part = (whole if len(whole) == total else range(total))[start : start + len(table)]
            index.update(start=part.start, stop=part.stop, step=part.step)
    return table.replace_schema_metadata({"pandas": json.dumps(described)})
