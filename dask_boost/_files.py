"""Reads and writes files at paths and fsspec URLs, so that outputs appear whole or not at all.

Object stores differ from disks in ways that fsspec does not hide. To make a folder may create a
bucket, listings are cached, and to move a folder copies it and expands any glob in its name.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_boost.errors import DataError, warn

_TABLE_STARTS = {b"PAR1": "Parquet", b"ARRO": "Arrow"}
_TABLE_SUFFIXES = {".csv": "CSV", ".tsv": "TSV", ".jsonl": "JSON Lines"}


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
        if not is_url(url := os.fspath(given)):  # fsspec would take "::" for a chain of URLs.
            return cls(LocalFileSystem(), str(Path(url).expanduser().absolute()), url)
        system, path = fsspec.url_to_fs(url)
        system.invalidate_cache()
        return cls(system, path.rstrip("/") or path, url)

    @property
    def is_in_bucket(self) -> bool:
        """Whether this is on an object store, whose paths start with a bucket and not at a root."""
        return not (isinstance(self.system, LocalFileSystem) or self.path.startswith("/"))

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    def make_folder(self) -> None:
        """Make this a folder. An object store needs none, and a missing bucket stays missing."""
        if not self.is_in_bucket:
            self.system.makedirs(self.path, exist_ok=True)

    def read(self) -> bytes:
        try:
            return self.system.cat_file(self.path)
        except OSError as error:
            raise DataError(f"{self.url} cannot be read: {error!r}. Check its name.") from error

    def check_holds_no_table(self) -> None:
        """Raise ``DataError`` if writing a file here would replace data."""
        if self.system.isdir(self.path):
            raise DataError(f"{self.url} is a folder. Give the name of a file.")
        if self.system.exists(self.path) and self.system.size(self.path):
            start = self.system.cat_file(self.path, start=0, end=4)
            suffix = posixpath.splitext(self.path)[1].lower()
            if kind := _TABLE_STARTS.get(start, _TABLE_SUFFIXES.get(suffix)):
                raise DataError(f"{self.url} holds {kind}, which would be lost. Give another name.")

    def check_writable(self) -> None:
        """Raise unless ``write`` would work, so that hours of work do not end in its failure."""
        self.check_holds_no_table()
        self._try_writing()

    def write(self, content: bytes) -> None:
        """Write a file, in place of any that is not a table."""
        self.check_holds_no_table()
        with self._explaining_failure():
            if self.is_in_bucket:  # An object appears only once it is complete.
                self.system.pipe_file(self.path, content)
                return
            draft = self._draft()
            try:
                self.system.pipe_file(draft.path, content)
                self.system.mv(draft.path, self.path)
            finally:
                draft._remove()

    @contextlib.contextmanager
    def new_folder(self) -> Iterator[Location]:
        """Yield a hidden folder, whose files are moved to this one if the block succeeds."""
        self._check_absent()
        self._try_writing()
        (draft := self._draft()).make_folder()
        try:
            yield draft
        except BaseException:
            draft._remove()
            raise
        try:
            self._check_absent()
            self._take_files_of(draft)
        except Exception as error:
            raise DataError(
                f"The output is complete, but is still in {draft.path}, as it could not be moved: "
                f"{error}"
            ) from error
        draft._remove()

    def _check_absent(self) -> None:
        self.system.invalidate_cache()
        if self.system.lexists(self.path):
            raise DataError(f"{self.url} exists already. Remove it, or give another name.")

    def _take_files_of(self, draft: Location) -> None:
        if not self.is_in_bucket:
            self.system.mv(draft.path, self.path, recursive=True)
            return
        files = self.system.find(draft.path)
        try:
            self.system.copy(files, [(self / posixpath.basename(file)).path for file in files])
        except BaseException:
            self._remove()
            raise

    def _draft(self) -> Location:
        """Return a hidden name beside this one, in a folder that exists."""
        folder, name = posixpath.split(self.path)
        if not folder:
            raise DataError(f"{self.url} is a bucket. Give a name inside it.")
        (parent := replace(self, path=folder)).make_folder()
        return parent / f".{name}.{uuid.uuid4().hex[:8]}.partial"

    def _try_writing(self) -> None:
        with self._explaining_failure():
            self.system.pipe_file((draft := self._draft()).path, b"")
        draft._remove()

    def _remove(self) -> None:
        """Delete whatever is here. A failure must neither hide an error nor spoil a success."""
        try:
            self.system.invalidate_cache()
            if self.is_in_bucket:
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
