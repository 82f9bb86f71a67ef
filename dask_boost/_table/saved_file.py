"""One Arrow file of a saved matrix, which is checked whenever it is read."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import pyarrow as pa

from dask_boost._blocks.arrow import from_arrow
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
    def write(cls, folder: Location, name: str, table: pa.Table) -> SavedFile:
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            # `write_table` would leave out the categories of a table without rows.
            columns = [column.combine_chunks() for column in table.columns]
            writer.write_batch(pa.record_batch(columns, table.schema))
        content = sink.getvalue().to_pybytes()
        (folder / name).overwrite(content)
        return cls(folder, name, len(content), zlib.crc32(content))

    def table(self) -> pa.Table:
        file = self.folder / self.name
        try:
            content = file.system.cat_file(file.path)
        except OSError as error:
            problem = f"cannot be read ({error!r}), and every worker must be able to read it"
            raise DamagedMatrix.in_file(self.folder, self.name, problem) from None
        self.check_size(len(content))
        if zlib.crc32(content) != self.crc32:
            raise DamagedMatrix.in_file(self.folder, self.name, "is damaged")
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(content, options=options).read_all()

    def block(self) -> Block:
        return from_arrow(self.table())

    def check_size(self, size: int | None) -> None:
        """Raise unless the file has been found with its size. None means that it is missing."""
        if size != self.size:
            problem = "is missing" if size is None else f"has {size:,} of its {self.size:,} bytes"
            raise DamagedMatrix.in_file(self.folder, self.name, problem)
