"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import contextlib
import posixpath
import uuid
from collections.abc import Callable, Iterator

import fsspec
from click import ClickException


@contextlib.contextmanager
def new_file(url: str) -> Iterator[Callable[[bytes], None]]:
    """It is tried at once, so that hours of work do not end at a path that cannot be written."""
    system, path = fsspec.url_to_fs(url)
    if system.isdir(path):
        raise ClickException(f"{url} is a folder. Give the name of a file.")
    if system.exists(path) and system.cat_file(path, 0, 4) == b"PAR1":
        raise ClickException(f"{url} is Parquet, and would be lost. Give another name.")
    with _draft(system, path) as draft:
        system.touch(draft)
        yield lambda content: system.pipe_file(draft, content)
        system.mv(draft, path)


@contextlib.contextmanager
def new_folder(url: str) -> Iterator[str]:
    """Yields the URL to write to."""
    system, path = fsspec.url_to_fs(url)
    if system.lexists(path):
        raise ClickException(f"{url} exists already. Remove it, or give another --output.")
    with _draft(system, path) as draft:
        system.mkdir(draft)
        yield system.unstrip_protocol(draft)
        system.mv(draft, path, recursive=True)


@contextlib.contextmanager
def _draft(system: fsspec.AbstractFileSystem, path: str) -> Iterator[str]:
    folder, name = posixpath.split(path)
    system.makedirs(folder, exist_ok=True)
    draft = posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
    finally:
        if system.exists(draft):
            system.rm(draft, recursive=True)
