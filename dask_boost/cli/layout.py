"""Which files a path, a folder or a glob stands for, and the columns that their folders name."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Collection
from glob import has_magic
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from click import ClickException
from dask.utils import natural_sort_key

_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = "-?(0|[1-9][0-9]{0,17})"
"""With a leading zero it is a code, such as a postal one."""
_NUMBERS = {pa.int64(): _WHOLE, pa.float64(): rf"{_WHOLE}(\.[0-9]+)?([eE][-+]?[0-9]+)?"}


def files_in(system: fsspec.AbstractFileSystem, path: str) -> dict[str, list[str]]:
    """Those that are not hidden, in order, each with the folders between it and ``path``."""
    if system.isfile(path):
        return {path: []}
    base, roots = path, [path]
    if not system.exists(path):
        base = "/".join(itertools.takewhile(lambda name: not has_magic(name), path.split("/")))
        roots = system.glob(path)
    for log, kind in _LOGS.items():
        if system.exists(f"{base}/{log}"):
            raise ClickException(
                f"{base} is a {kind} table, whose files may hold rows that it has since replaced. "
                "Export it to plain Parquet."
            )
    files = sorted((file for root in roots for file in system.find(root)), key=natural_sort_key)
    names = {file: posixpath.relpath(file, base).split("/") for file in files}
    return {
        file: own[:-1]
        for file, own in names.items()
        if not any(name[0] in "._" and "=" not in name for name in own)
    }


def folder_columns(folders: list[list[str]], text: Collection[str]) -> dict[str, pa.Array]:
    """A value for each file. Those of a column are numbers if all are, unless it is in ``text``."""
    split = ((folder.partition("=") for folder in own) for own in folders)
    pairs = [{unquote(k): unquote(v) for k, equals, v in own if equals} for own in split]
    columns = {}
    for name in dict.fromkeys(itertools.chain(*pairs)):
        values = [None if own.get(name, _NULL) == _NULL else own[name] for own in pairs]
        kinds = (
            kind
            for kind, pattern in _NUMBERS.items()
            if name not in text and all(v is None or re.fullmatch(pattern, v) for v in values)
        )
        columns[name] = pa.array(values, pa.string()).cast(next(kinds, pa.string()))
    return columns
