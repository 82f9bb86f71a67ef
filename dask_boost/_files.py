"""Reads and writes files at paths and fsspec URLs, so that outputs appear whole or not at all.

Object stores differ from disks in ways that fsspec does not hide. To make a folder may create a
bucket, listings are cached, and to move a folder copies it and expands any glob in its name.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_boost.errors import DataError, warn

_COPY_SECONDS = 600
_MODEL_SUFFIXES = (".json", ".ubj")


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


@dataclass(frozen=True)
class Location:
    """A path on a file system. A pickled one names the same server, as the same user."""

    system: fsspec.AbstractFileSystem
    path: str
    url: str
    """The user's text, for messages."""

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> Location:
        """Return the location of a path or URL, with nothing cached about it."""
        url = os.fspath(given)
        if not is_url(url):  # fsspec would take "::" for a chain of URLs.
            return cls(LocalFileSystem(), str(Path(url).expanduser().absolute()), url)
        system, path = fsspec.url_to_fs(url)
        system.invalidate_cache()
        return cls(system, path.rstrip("/") or path, url)

    @property
    def is_in_bucket(self) -> bool:
        """Whether this is on an object store, whose paths start with a bucket and not at a root."""
        return not (isinstance(self.system, LocalFileSystem) or self.path.startswith("/"))

    def warn_if_inside(self, table: str) -> None:
        """Warn if this would be read as a part of a table's folder."""
        rest = self.path.removeprefix(f"{Location.of(table).path}/")
        if rest != self.path and not rest.startswith((".", "_")):
            warn(f"{self.url} is inside {table}, which cannot be read again until it is moved.")

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    def make_folder(self) -> None:
        """Make this a folder. An object store needs none, and a missing bucket stays missing."""
        if not self.is_in_bucket:
            self.system.makedirs(self.path, exist_ok=True)
        elif self.system.isfile(self.path) and self.system.size(self.path):
            raise FileExistsError(f"{self.path} is a file")

    def sizes(self) -> dict[str, int]:
        """Return the size of each entry of this folder, by its name. It need not exist."""
        self.system.invalidate_cache()
        entries = self.system.ls(self.path, detail=True) if self.system.isdir(self.path) else []
        paths = {entry["name"].rstrip("/"): entry["size"] for entry in entries}
        paths.pop(self.path, None)  # The empty object that marks a folder in a bucket.
        return {posixpath.basename(path): size for path, size in paths.items()}

    def read(self) -> bytes:
        try:
            return self.system.cat_file(self.path)
        except OSError as error:
            raise DataError(f"{self.url} cannot be read: {error!r}. Check its name.") from error

    def check_replaceable(self, *, is_model: bool = True) -> None:
        """Raise ``DataError`` if writing here would replace data, or a model by something else."""
        if self.url.endswith("/") or self.system.isdir(self.path):
            raise DataError(f"{self.url} is a folder. Give the name of a file.")
        if not (self.system.exists(self.path) and self.system.size(self.path)):
            return
        start = self.system.cat_file(self.path, start=0, end=32)
        is_json = start.startswith(b"{") and not self.path.endswith((".jsonl", ".ndjson"))
        is_ours = is_json or (self.path.endswith(_MODEL_SUFFIXES) and not start.startswith(b"PAR1"))
        if not is_ours or (b"learner" in start and not is_model):
            what = "a model" if is_ours else "data"
            raise DataError(f"{self.url} holds {what}, which would be lost. Give another name.")

    def check_writable(self, *, is_model: bool = True) -> None:
        """Raise unless ``write`` would work, so that hours of work do not end in its failure."""
        self.check_replaceable(is_model=is_model)
        self.try_writing()

    def write(self, content: bytes) -> None:
        """Write a file, in place of any model or report."""
        self.check_replaceable()
        self.overwrite(content)

    def overwrite(self, content: bytes) -> None:
        """Write a file whole or not at all, in place of whatever has its name."""
        with self._explaining_failure():
            if self.is_in_bucket:  # An object appears only once it is complete.
                self.system.pipe_file(self.path, content)
                return
            draft = self._draft()
            try:
                with self.system.open(draft.path, "wb") as file:
                    file.write(content)
                    if isinstance(self.system, LocalFileSystem):
                        # Or else a crash of the host could empty the file after it is renamed.
                        file.flush()
                        os.fsync(file.fileno())
                self.system.mv(draft.path, self.path)
            finally:
                draft.remove()

    @contextlib.contextmanager
    def new_folder(self) -> Iterator[Location]:
        """Yield a hidden folder, whose files are moved to this one if the block succeeds."""
        self._check_absent()
        self.try_writing()
        draft = self._draft()
        draft.make_folder()
        try:
            yield draft
        except BaseException:
            draft.remove()
            raise
        try:
            self._check_absent()
            self._take_files_of(draft)
        except Exception as error:
            raise DataError(
                f"The output is complete, but is still in {draft.path}, as it could not be moved: "
                f"{error}"
            ) from error
        draft.remove()

    def _check_absent(self) -> None:
        self.system.invalidate_cache()
        if self.system.lexists(self.path):
            raise DataError(f"{self.url} exists already. Remove it, or give another name.")

    def _take_files_of(self, draft: Location) -> None:
        if not self.is_in_bucket:
            self.system.mv(draft.path, self.path, recursive=True)
            return
        files = self.system.find(draft.path)
        copies = [(self / posixpath.basename(file)).path for file in files]
        try:
            self.system.copy(files, copies)
            self._wait_for_sizes(copies, self.system.sizes(files))
        except BaseException:
            self.remove()
            raise

    def _wait_for_sizes(self, files: list[str], sizes: list[int]) -> None:
        """Wait until copies are complete. Azure finishes them after it has answered."""
        deadline = time.monotonic() + _COPY_SECONDS
        while True:
            self.system.invalidate_cache()
            if self.system.sizes(files) == sizes:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"Its copy was incomplete after {_COPY_SECONDS} s.")
            time.sleep(1)

    def _draft(self) -> Location:
        """Return a hidden name beside this one, in a folder that exists."""
        folder, name = posixpath.split(self.path)
        if not folder:
            raise DataError(f"{self.url} is a bucket. Give a name inside it.")
        parent = replace(self, path=folder)
        parent.make_folder()
        return parent / f".{name}.{uuid.uuid4().hex[:8]}.partial"

    def try_writing(self) -> None:
        """Raise ``DataError`` unless a file can be written beside this one."""
        with self._explaining_failure():
            draft = self._draft()
            self.system.pipe_file(draft.path, b"")
        draft.remove()

    def remove(self) -> None:
        """Delete whatever is here. A failure must neither hide an error nor spoil a success."""
        try:
            self.system.invalidate_cache()
            # Unlike rm_file, rm may take the brackets in a name for a pattern.
            if self.is_in_bucket or self.system.isfile(self.path):
                for file in self.system.find(self.path):
                    self.system.rm_file(file)
            elif self.system.exists(self.path):
                self.system.rm(self.path, recursive=True)
        except Exception as error:  # Each file system has errors of its own.
            warn(f"{self.path} is not needed, but could not be deleted: {error!r}")

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = "an existing bucket" if self.is_in_bucket else "a folder"
            raise DataError(
                f"{self.url} cannot be written: {error!r}. Give a name in {where} that you may "
                "write to."
            ) from error
