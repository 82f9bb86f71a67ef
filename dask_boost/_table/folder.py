"""The folder of a saved matrix: opening it, and replacing it whole or not at all.

No file is ever changed. A save writes files under new names, then the manifest that lists them, and
only then deletes those that are no longer listed.
"""

from __future__ import annotations

import contextlib
import json
import re
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from dask_boost._blocks import gpu
from dask_boost._blocks.arrow import to_arrow
from dask_boost._blocks.block import Block, BlockKey
from dask_boost._files import Location
from dask_boost._table import manifest
from dask_boost._table.manifest import Record, Saved
from dask_boost._table.saved_file import DamagedMatrix, SavedFile, as_file
from dask_boost.errors import DataError

MANIFEST = "dask-boost-matrix.json"
_DATA_FILE = r"[a-z_]+(-\d+-\d+-[0-9a-f]{16})?\.[0-9a-f]{12}\.arrow"
_OUR_FILE = re.compile(rf"{_DATA_FILE}|\.({_DATA_FILE}|{MANIFEST})\.[0-9a-f]{{8}}\.partial")
"""The files beside the manifest, and what a save that was killed leaves of any."""


def is_saved_matrix(folder: Location) -> bool:
    return folder.system.isfile((folder / MANIFEST).path)


def are_present(files: Collection[SavedFile]) -> bool:
    """Whether some files are still where they were written, with their sizes."""
    sizes = {folder: folder.sizes() for folder in {file.folder for file in files}}
    return all(sizes[file.folder].get(file.name) == file.size for file in files)


def open_folder(folder: Location) -> Saved:
    """Read a folder's manifest, and check that all the files which it lists are there."""
    if not is_saved_matrix(folder):
        raise DataError(
            f"{folder.url} is not a saved matrix, as it has no {MANIFEST}. Give the folder that "
            "`save` or `dask boost prepare` has written."
        )
    record, sizes = _read_manifest(folder), folder.sizes()

    def listed(entry: Record) -> SavedFile:
        file = _listed_file(folder, entry)
        file.check_size(sizes.get(file.name))
        return file

    files = list(map(listed, record["blocks"]))
    kept_columns = listed(record["kept"]).block().frame if record["kept"] else None
    saved = manifest.load(record, listed(record["arrays"]).table(), kept_columns)
    keys = (block.key for block in saved.table.catalog.result.blocks)
    return replace(saved, table=replace(saved.table, files=dict(zip(keys, files, strict=True))))


@dataclass(frozen=True)
class Draft:
    """A save that is under way. Workers are given this too."""

    folder: Location
    """Where the files go, which is beside the user's folder until a new one is complete."""
    present: Mapping[str, int]
    """The sizes of the files that were there before."""
    earlier: Mapping[BlockKey, SavedFile]
    """The blocks of the matrix that was there before. Those that stay are not written again."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def check_loses_no_rows(self, files: Mapping[BlockKey, SavedFile], keys: Set[BlockKey]) -> None:
        """Raise if the folder has this matrix's first rows, and others that were appended since."""
        start = min((key.partition for key in self.earlier), default=None)
        first = [key for key in self.earlier if key.partition == start]
        is_related = first and all(self.earlier[key].is_copy_of(files.get(key)) for key in first)
        if is_related and self.earlier.keys() - keys:
            raise DataError(
                f"{self.folder.url} has rows that were appended since this matrix was opened or "
                "saved, and they would be lost. Open it again and append to that, or give another "
                "folder."
            )

    def for_blocks(self, keys: Iterable[BlockKey]) -> Draft:
        """Return as much of this as a worker needs in order to write these blocks."""
        earlier = {key: self.earlier[key] for key in keys if key in self.earlier}
        return replace(self, present={}, earlier=earlier)

    def write_block(self, key: BlockKey, block: Block) -> SavedFile:
        content = as_file(to_arrow(block))
        if key in self.earlier and self.earlier[key].holds(content):
            return self.earlier[key]
        name = f"{key.field}-{key.partition}-{key.piece}-{key.content:016x}.{self.id}.arrow"
        return SavedFile.write(self.folder, name, content)

    def finish(self, saved: Saved) -> None:
        """Write the manifest, by which the new matrix takes the place of any earlier one."""
        files, sizes = saved.table.files, self.folder.sizes()
        for file in files.values():
            if sizes.get(file.name) != file.size:
                raise DataError(
                    f"The client does not find {file.name}, which belongs in {self.folder.url}. "
                    "Give a folder that the client and all workers share, and that no other save "
                    "is writing to."
                )
        record, arrays = manifest.dump(saved)
        blocks = saved.table.catalog.source.result.blocks
        for entry, block in zip(record["blocks"], blocks, strict=True):
            entry |= _entry(files[block.key])
        record["arrays"] = self._write("arrays", arrays)
        record["kept"] = None
        if saved.table.keep:
            empty = to_arrow(Block.of_frame(gpu.to_host(saved.table.keep.meta)))
            record["kept"] = self._write("kept", empty)
        record = json.loads(json.dumps(record, default=int))
        whole = {"version": manifest.VERSION, "crc32": _crc32(record), "matrix": record}
        (self.folder / MANIFEST).overwrite(json.dumps(whole).encode())
        self._remove([*self.present, *self._own_files()], but=record)

    def abandon(self) -> None:
        """Delete what this save has written, unless it has come as far as the manifest."""
        record = None
        if MANIFEST in self.folder.sizes():
            with contextlib.suppress(DamagedMatrix):
                record = _read_manifest(self.folder)
        self._remove(self._own_files(), but=record)

    def _write(self, stem: str, table: pa.Table) -> Record:
        return _entry(SavedFile.write(self.folder, f"{stem}.{self.id}.arrow", as_file(table)))

    def _own_files(self) -> list[str]:
        return [name for name in self.folder.sizes() if self.id in name]

    def _remove(self, names: Iterable[str], but: Record | None) -> None:
        entries = [*but["blocks"], but["arrays"], but["kept"]] if but else []
        for name in set(names) - {entry["file"] for entry in entries if entry}:
            if _OUR_FILE.fullmatch(name):
                (self.folder / name).remove()


@contextlib.contextmanager
def saving_to(folder: Location) -> Iterator[Draft]:
    """Yield a draft, and remove it if that fails. Raises if other files are in the way."""
    present = replaceable_files(folder)
    earlier = _listed_blocks(folder) if MANIFEST in present else {}
    with contextlib.ExitStack() as stack:
        # To rename a folder in a bucket would copy it. There, the manifest alone marks it as whole.
        if not (folder.is_in_bucket or folder.system.exists(folder.path)):
            folder = stack.enter_context(folder.new_folder())
        (folder / MANIFEST).try_writing()
        draft = Draft(folder, present, earlier)
        try:
            yield draft
        except BaseException:
            with contextlib.suppress(OSError, DataError):
                draft.abandon()
            raise


def replaceable_files(folder: Location) -> dict[str, int]:
    """Return the sizes of a folder's files, or raise if no matrix may be saved there."""
    if folder.system.isfile(folder.path) and not folder.system.isdir(folder.path):
        raise DataError(f"{folder.url} is a file, which would be lost. Give the name of a folder.")
    present = folder.sizes()
    if MANIFEST in present:
        with contextlib.suppress(DamagedMatrix):
            _read_manifest(folder)  # This refuses that of a newer release.
        return present
    others = sorted(name for name in present if not _OUR_FILE.fullmatch(name))
    if others:
        raise DataError(
            f"{folder.url} holds {others[0]}, and is not a saved matrix. Give a new or an empty "
            "folder."
        )
    return present


def _listed_blocks(folder: Location) -> dict[BlockKey, SavedFile]:
    """Return the files that a folder's manifest lists for its blocks, unless it is damaged."""
    try:
        entries = _read_manifest(folder)["blocks"]
        return {manifest.load_block(entry).key: _listed_file(folder, entry) for entry in entries}
    except DamagedMatrix:
        return {}


def _listed_file(folder: Location, entry: Record) -> SavedFile:
    if not re.fullmatch(_DATA_FILE, entry["file"]):
        raise DamagedMatrix.in_file(folder, MANIFEST, f"names the file {entry['file']!r}")
    return SavedFile(folder, entry["file"], entry["bytes"], entry["crc32"])


def _read_manifest(folder: Location) -> Record:
    content = (folder / MANIFEST).read()
    try:
        whole = json.loads(content)
        is_newer = whole["version"] > manifest.VERSION
        if not is_newer and whole["crc32"] == _crc32(whole["matrix"]):
            return whole["matrix"]
    except (ValueError, KeyError, TypeError):
        is_newer = False
    if is_newer:
        raise DataError(f"{folder.url} was saved by a newer dask_boost. Upgrade to use it.")
    raise DamagedMatrix.in_file(folder, MANIFEST, "is damaged")


def _crc32(record: Any) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _entry(file: SavedFile) -> Record:
    return {"file": file.name, "bytes": file.size, "crc32": file.crc32}
