"""Manages a worker's spill files.

They are private to the user, count against ``boost.disk.limit``, and are deleted when the objects
that own them are garbage collected.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import socket
import tempfile
import threading
import uuid
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from dask.utils import format_bytes
from xgboost.core import XGBoostError

from dask_boost._config import Limits
from dask_boost._protocol.leases import SpillLost
from dask_boost.errors import BudgetError, DaskBoostError

DISK_REMEDY = "Point boost.disk.directory at a larger disk, raise boost.disk.limit, or add workers."
_FULL = (errno.ENOSPC, errno.EDQUOT)
_KEEP_SIZE = 1
"""Linux's ``FALLOC_FL_KEEP_SIZE``."""


class _Folder:
    """A private temporary directory, which is deleted when this object is collected.

    It is locked meanwhile, so that other processes can tell it from that of a killed worker. Dask's
    ``WorkSpace`` does likewise, but leaves its lock files behind, and where locks do not reach
    across hosts it would delete the folder of a live worker.
    """

    def __init__(self, base: Path) -> None:
        remove_abandoned(base)
        self.path = Path(tempfile.mkdtemp(prefix=_prefix(), dir=base))
        descriptor = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        weakref.finalize(self, os.close, descriptor)
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def remove_abandoned(base: Path) -> None:
    """Delete the folders under ``base`` that killed workers of this host left behind."""
    for folder in base.glob(f"{_prefix()}????????"):
        _remove_if_abandoned(folder)


def _prefix() -> str:
    # Locks need not reach across hosts, so each host looks only at its own folders.
    return f"dask-boost-{socket.gethostname()}-"


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            # An empty folder may belong to a worker that is about to lock it.
            if any(folder.iterdir()):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)


class _Seal(NamedTuple):
    """What a file was like when it was complete."""

    size: int
    modified: int
    checksum: int | None

    @classmethod
    def from_file(cls, path: Path, *, with_checksum: bool = True) -> _Seal:
        checksum, status = 0, path.stat()
        if not with_checksum:
            return cls(status.st_size, status.st_mtime_ns, None)
        with path.open("rb") as file:
            while chunk := file.read(2**16):
                checksum = zlib.crc32(chunk, checksum)
        return cls(status.st_size, status.st_mtime_ns, checksum)


class DiskClaim:
    """A reserved path for one file or directory, and the bytes that it counts against the limit.

    Whatever is at ``path`` is deleted when the claim is garbage collected.
    """

    def __init__(self, folder: _Folder, nbytes: int) -> None:
        self.path = folder.path / uuid.uuid4().hex
        self.nbytes = nbytes
        self._seals: dict[Path, _Seal] = {}
        weakref.finalize(self, _remove, self.path, folder)

    def files(self) -> list[Path]:
        return [self.path] if self.path.is_file() else list(self.path.iterdir())

    def seal(self, *, with_checksum: bool = True) -> None:
        """Record the files that have been written, which must not change from now on.

        Without a checksum this is quicker, but a file that is only touched counts as changed.
        """
        self._seals = {p: _Seal.from_file(p, with_checksum=with_checksum) for p in self.files()}

    def reserve(self, nbytes: int) -> None:
        """Have the file system set aside so many bytes past each file's end, and free any others.

        A write there then succeeds whatever else fills the disk. Not every file system can do it.
        """
        libc = ctypes.CDLL(None, use_errno=True)
        for path in self.files() if hasattr(libc, "fallocate") else ():
            with path.open("r+b") as file:
                size = file.truncate(file.seek(0, os.SEEK_END))
                span = ctypes.c_int64(size), ctypes.c_int64(nbytes)
                has_failed = nbytes and libc.fallocate(file.fileno(), _KEEP_SIZE, *span)
                code = ctypes.get_errno()
                if has_failed and code in _FULL:
                    raise OSError(code, os.strerror(code))

    def is_intact(self) -> bool:
        """Whether the sealed files are unchanged. One is read only if its time has changed."""
        try:
            for path, seal in list(self._seals.items()):
                status = path.stat()
                if (status.st_size, status.st_mtime_ns) != seal[:2]:
                    now = _Seal.from_file(path)  # It may only have been touched.
                    if (now.size, now.checksum) != (seal.size, seal.checksum):
                        return False
                    self._seals[path] = now
        except OSError:
            return False
        return True


def _remove(path: Path, folder: _Folder) -> None:
    # Taking the folder as an argument keeps it alive until its last claim has gone.
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Disk:
    """One worker's spill space, which hands out paths and keeps their total within the limits.

    ``free_some`` frees some files that no fit needs, and returns whether there were any.
    """

    def __init__(
        self, worker: str, default_directory: str, free_some: Callable[[], bool] = lambda: False
    ) -> None:
        self._worker = worker
        self._default_directory = default_directory
        self._free_some = free_some
        self._folders: weakref.WeakValueDictionary[Path, _Folder] = weakref.WeakValueDictionary()
        self._claims: weakref.WeakSet[DiskClaim] = weakref.WeakSet()
        self._claiming = threading.Lock()
        self._counting = threading.Lock()
        """Guards ``_claims``. The event loop takes it, so it is never held during I/O."""

    @property
    def used(self) -> int:
        """The total bytes of the claims that are alive."""
        with self._counting:
            claims = list(self._claims)
        return sum(claim.nbytes for claim in claims)

    def directory(self, limits: Limits) -> Path:
        """Return the directory to spill under, creating it if needed.

        It is ``boost.disk.directory``, expanded on this worker, or else the worker's default.
        """
        path = Path(os.path.expandvars(limits.disk_directory or self._default_directory))
        path = path.expanduser()
        if "$" in str(path) and limits.disk_directory:
            raise DaskBoostError(
                f"boost.disk.directory is {path}, with a variable that worker {self._worker} "
                "does not have. Set the variable there, or give a plain path."
            )
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DaskBoostError(
                f"Worker {self._worker} cannot use {path} for spilling: {error.strerror}. "
                "Set boost.disk.directory to a directory it can write to."
            ) from error
        return path.resolve()

    def claim(self, nbytes: int, limits: Limits) -> DiskClaim:
        """Reserve a new path for ``nbytes`` bytes, or raise ``BudgetError`` if there is no room."""
        base = self.directory(limits)
        with self._claiming:
            self.check(nbytes, limits)
            folder = self._folders.get(base)
            if folder is None or not folder.path.is_dir():
                with self.writing(limits):
                    folder = self._folders[base] = _Folder(base)
            claim = DiskClaim(folder, nbytes)
            with self._counting:
                self._claims.add(claim)
        return claim

    def check(self, nbytes: int, limits: Limits) -> None:
        """Make room for ``nbytes`` more bytes, or raise ``BudgetError``."""
        while shortage := self._shortage(nbytes, nbytes, limits):
            if not self._free_some():
                raise shortage

    def make_room(self, own_bytes: int, shared_bytes: int, limits: Limits) -> None:
        """Free what can be freed, until so much more fits the limit and the file system."""
        while self._shortage(own_bytes, shared_bytes, limits) and self._free_some():
            pass

    def _shortage(self, own_bytes: int, shared_bytes: int, limits: Limits) -> BudgetError | None:
        if limits.disk_limit is not None and self.used + own_bytes > limits.disk_limit:
            return BudgetError(
                f"Worker {self._worker} needs at least {format_bytes(self.used + own_bytes)} of "
                f"disk, and boost.disk.limit allows {format_bytes(limits.disk_limit)}. "
                + DISK_REMEDY
            )
        is_full = shared_bytes > shutil.disk_usage(self.directory(limits)).free
        return self._full(limits) if is_full else None

    @contextlib.contextmanager
    def writing(self, limits: Limits) -> Iterator[None]:
        """Turn a full disk or an exceeded quota inside the block into a ``BudgetError``.

        ``check`` is not enough: others may fill the disk after it, and it cannot see quotas.
        If the folder has been deleted, this raises ``SpillLost``.
        """
        try:
            yield
        except FileNotFoundError:
            raise self.lost() from None
        except OSError as error:
            if error.errno in _FULL:
                raise self._full(limits) from error
            raise

    @contextlib.contextmanager
    def paging(self, folders: Collection[Path]) -> Iterator[None]:
        """Turn XGBoost's failure to open a page in one of these folders into ``SpillLost``."""
        try:
            yield
        except XGBoostError as error:
            if any(str(folder) in str(error) for folder in folders):
                raise self.lost() from None
            raise

    def lost(self) -> SpillLost:
        """Return the error to raise on finding a file gone or changed."""
        return SpillLost(f"Spill files of worker {self._worker} were deleted or damaged.")

    def _full(self, limits: Limits) -> BudgetError:
        return BudgetError(
            f"The disk of worker {self._worker} ({self.directory(limits)}) is full after "
            f"{format_bytes(self.used)} of spill files. {DISK_REMEDY}"
        )


def mount_of(directory: Path) -> tuple[str, str]:
    """Return the device and the kind of the file system that holds a directory."""
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (nearest.device, nearest.fstype) if nearest else ("", "unknown")


def is_in_memory(directory: Path) -> bool:
    """Return whether files in this directory take up RAM, as on tmpfs."""
    return mount_of(directory)[1] in ("tmpfs", "ramfs", "devtmpfs")
