"""Writes output files and folders so that they appear whole or not at all."""

from __future__ import annotations

import contextlib
import posixpath
import uuid
from collections.abc import Callable, Iterator

import fsspec
from click import ClickException


@contextlib.contextmanager
def new_file(url: str) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that writes a file's content. The file appears if the block succeeds.

    The path is tested on entry, so that hours of work do not end at one that cannot be written.
    """
    system, path = fsspec.url_to_fs(url)
    if system.isdir(path):
        raise ClickException(f"{url} is a folder. Give the name of a file.")
    if system.exists(path) and system.cat_file(path, 0, 4) == b"PAR1":
        raise ClickException(f"{url} is a Parquet file, and would be lost. Give another name.")
    with _draft(system, path) as draft:
        system.touch(draft)
        yield lambda content: system.pipe_file(draft, content)
        system.mv(draft, path)


@contextlib.contextmanager
def new_folder(url: str) -> Iterator[str]:
    """Yield the URL of a temporary folder, which is renamed to ``url`` if the block succeeds."""
    system, path = fsspec.url_to_fs(url)
    if system.lexists(path):
        raise ClickException(f"{url} exists already. Remove it, or give another --output.")
    with _draft(system, path) as draft:
        system.mkdir(draft)
        yield system.unstrip_protocol(draft)
        system.mv(draft, path, recursive=True)


@contextlib.contextmanager
def _draft(system: fsspec.AbstractFileSystem, path: str) -> Iterator[str]:
    """Yield a hidden temporary path beside ``path``, and on exit delete whatever is still there."""
    folder, name = posixpath.split(path)
    system.makedirs(folder, exist_ok=True)
    draft = posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
    finally:
        if system.exists(draft):
            system.rm(draft, recursive=True)
