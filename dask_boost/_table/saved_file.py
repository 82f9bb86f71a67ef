"""One Arrow file of a saved matrix, which is checked whenever it is read."""

from __future__ import annotations

import contextlib
import zlib
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from dask_boost._blocks.arrow import describe_dtype, from_arrow, to_arrow
from dask_boost._blocks.block import Block
from dask_boost._files import Location
from dask_boost.errors import DataError


class DamagedMatrix(DataError):
    """A file of a saved matrix is missing, or is not as it was written."""

    @classmethod
    def in_file(cls, folder: Location, name: str, problem: str) -> DamagedMatrix:
        return cls(
            f"{folder.url.rstrip('/')}/{name} {problem}. Restore it from a copy, or save the "
            "matrix again. If another has been saved there since it was opened, open that."
        )


@dataclass(frozen=True)
class SavedFile:
    """A file's place, and what it was like when it was written."""

    folder: Location
    name: str
    size: int
    crc32: int

    @classmethod
    def write(cls, folder: Location, name: str, content: bytes) -> SavedFile:
        (folder / name).overwrite(content)
        return cls(folder, name, len(content), zlib.crc32(content))

    def is_copy_of(self, other: SavedFile | None) -> bool:
        """Whether both were written with the same bytes, given that they are for the same block."""
        return other is not None and (self.size, self.crc32) == (other.size, other.crc32)

    def holds(self, content: bytes) -> bool:
        """Whether the file has these bytes, and has them still."""
        return (len(content), zlib.crc32(content)) == (self.size, self.crc32) and self.is_intact()

    def is_intact(self) -> bool:
        try:
            self._content()
        except DamagedMatrix:
            return False
        return True

    def table(self) -> pa.Table:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(self._content(), options=options).read_all()

    def _content(self) -> bytes:
        file = self.folder / self.name
        try:
            content = file.system.cat_file(file.path)
        except OSError as error:
            problem = f"cannot be read ({error!r}), and every worker must be able to read it"
            raise DamagedMatrix.in_file(self.folder, self.name, problem) from None
        self.check_size(len(content))
        if zlib.crc32(content) != self.crc32:
            raise DamagedMatrix.in_file(self.folder, self.name, "is damaged")
        return content

    def block(self) -> Block:
        return from_arrow(self.table())

    def check_size(self, size: int | None) -> None:
        """Raise unless the file has been found with its size. None means that it is missing."""
        if size != self.size:
            problem = "is missing" if size is None else f"has {size:,} of its {self.size:,} bytes"
            raise DamagedMatrix.in_file(self.folder, self.name, problem)


def as_file(table: pa.Table) -> bytes:
    """Return the content of a table's file."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        # `write_table` would leave out the categories of a table without rows.
        columns = [column.combine_chunks() for column in table.columns]
        writer.write_batch(pa.record_batch(columns, table.schema))
    return sink.getvalue().to_pybytes()


def check_dtypes_return(meta: pd.DataFrame) -> None:
    """Raise ``DataError`` unless kept columns would come back from a file with these dtypes."""
    for name, dtype in meta.dtypes.items():
        content = as_file(to_arrow(Block.of_frame(meta[[name]])))
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
            back = from_arrow(pa.ipc.open_file(content).read_all()).frame
            if back is not None and describe_dtype(back[name].dtype) == describe_dtype(dtype):
                continue
        raise DataError(
            f"Column {name!r} of keep has the dtype {dtype}, which a saved matrix cannot hold. "
            "Give it another, with `astype`."
        )
