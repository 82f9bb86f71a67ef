"""The blocks and shards that a worker holds for each matrix.

Any of it may be lost. A fit asks what the workers hold, and makes what is lacking.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xgboost

from dask_boost._blocks.block import Block, BlockKey
from dask_boost._config import Limits
from dask_boost._planning.memory import KEPT_ON_TMPFS, names_bytes
from dask_boost._protocol.leases import EndedIds, Interrupted, SpillLost
from dask_boost._worker import process
from dask_boost._worker.disk import Disk, DiskClaim, is_in_memory
from dask_boost.errors import BudgetError


class ShardKey(NamedTuple):
    """Identifies a shard on a worker."""

    matrix: str
    token: str
    """Names the rows, cuts and storage. Two shards with one token can replace each other."""


@dataclass(frozen=True)
class Shard:
    """A worker's rows of a matrix, a subset or a fold, as XGBoost holds them."""

    dmatrix: xgboost.DMatrix
    view: str
    """The key of the ``View`` that the rows are from."""
    sides: str | None
    """The ``sides_token`` of the view whose labels it has, or None while they are being set."""
    has_base_margin: bool
    model_margins: np.ndarray | None
    """What the model so far predicts from the raw rows, if the bins will not do."""
    memory_bytes: int
    """How much the process grew by when this was built."""
    pages: DiskClaim | None
    """The directory of XGBoost's files, if the shard is on disk."""
    device: str
    gpu_bytes: int

    @property
    def disk_bytes(self) -> int:
        return self.pages.nbytes if self.pages else 0

    def is_intact(self) -> bool:
        """Whether its files are as they were written."""
        return self.pages is None or self.pages.is_intact()


@dataclass
class WorkerMatrix:
    """What a worker holds of one matrix and its subsets."""

    blocks: BlockStore
    lasting: BlockStore
    """The blocks that never move, and are not freed for room: kept columns and a view's labels."""
    shards: dict[str, Shard] = field(default_factory=dict)
    """By token. The dict is replaced and never changed, as other threads may be reading it."""
    largest_partition: int = 0
    """The size in bytes of the largest partition that this worker has loaded."""
    pinned_by: str | None = None
    """The id of the attempt whose working set passes over the blocks. Other fits only copy them."""

    def pin(self, attempt_id: str | None) -> None:
        self.pinned_by = attempt_id

    def block_keys(self) -> set[BlockKey]:
        return self.blocks.keys() | self.lasting.keys()

    def get(self, key: BlockKey) -> Block:
        with contextlib.suppress(KeyError):
            return self.blocks.get(key)
        return self.lasting.get(key)

    def note_partition(self, nbytes: int) -> None:
        self.largest_partition = max(self.largest_partition, nbytes)

    def add_shard(self, token: str, shard: Shard) -> None:
        self.shards = self.shards | {token: shard}

    def keep_shards(self, is_wanted: Callable[[str, Shard], bool]) -> None:
        """Free the shards for whose token and value ``is_wanted`` is false."""
        self.shards = {
            token: shard for token, shard in self.shards.items() if is_wanted(token, shard)
        }


class WorkerStore:
    """All that a worker holds, by the id of the matrix."""

    def __init__(self, worker: str, default_directory: str) -> None:
        self.disk = Disk(worker, default_directory, self._drop_oldest_spare_blocks)
        self._matrices: dict[str, WorkerMatrix] = {}
        self._dropped = EndedIds()
        self._lock = threading.Lock()
        self._freeing = asyncio.Lock()

    def __getitem__(self, matrix: str) -> WorkerMatrix:
        """Return what is held of a matrix, which starts out empty. Any thread may call this."""
        with self._lock:
            if matrix in self._dropped:
                raise Interrupted("The matrix was closed while it was in use.")
            empty = WorkerMatrix(BlockStore(self.disk), BlockStore.on_disk(self.disk))
            return self._matrices.setdefault(matrix, empty)

    def held(self, matrices: Iterable[str] | None = None) -> dict[str, WorkerMatrix]:
        """Return the matrices that the worker has, among those named or among all."""
        with self._lock:
            ids = self._matrices if matrices is None else matrices
            return {matrix: self._matrices[matrix] for matrix in ids if matrix in self._matrices}

    def shards(self, matrices: Iterable[str] | None = None) -> list[Shard]:
        """Return the shards of the matrices that are named, or of all."""
        return [shard for held in self.held(matrices).values() for shard in held.shards.values()]

    def block(self, matrix: str, key: BlockKey) -> Block:
        """Return a block, or raise ``SpillLost`` if the worker does not have it any more."""
        with contextlib.suppress(KeyError):
            return self.held([matrix])[matrix].get(key)
        raise self.disk.lost()

    def shard(self, key: ShardKey) -> Shard:
        shard = self[key.matrix].shards.get(key.token)
        if shard is None:
            raise Interrupted("A subset was closed while it was in use.")
        return shard

    def spare_blocks(self) -> dict[str, BlockStore]:
        """Return the kept blocks that the running fit does not read, by matrix."""
        return {
            matrix: held.blocks
            for matrix, held in self.held().items()
            if held.blocks.is_kept and not held.blocks.is_in_use
        }

    def drop_damaged(self, matrices: Sequence[str]) -> None:
        """Forget the blocks and shards whose files are gone or changed, so they are made again."""
        for held in self.held(matrices).values():
            held.blocks.drop_damaged()
            held.lasting.drop_damaged()
            if not all(shard.is_intact() for shard in held.shards.values()):
                held.keep_shards(lambda _, shard: shard.is_intact())

    def _drop_oldest_spare_blocks(self) -> bool:
        spare = self.spare_blocks().values()
        if spare:
            min(spare, key=lambda blocks: blocks.last_used).clear()
        return bool(spare)

    def free(self, matrix: str) -> None:
        """Free at once what a task has stored for itself."""
        with self._lock:
            held = [self._matrices.pop(matrix, None)]
        _free(held)

    async def drop(self, matrices: Sequence[str]) -> None:
        """Free these matrices for good. What a task still adds to one is freed when it ends."""
        with self._lock:
            for matrix in matrices:
                self._dropped.add(matrix)
            held = [self._matrices.pop(matrix, None) for matrix in matrices]
        async with self._freeing:
            await asyncio.to_thread(_free, held)


def _free(held: list[WorkerMatrix | None]) -> None:
    # A cancelled task may still refer to a matrix, and must not keep all its blocks.
    for blocks in [b for matrix in held if matrix for b in (matrix.blocks, matrix.lasting)]:
        blocks.clear()
    held.clear()
    process.trim()


class CategoryNames:
    """The distinct names that a worker has met in one column, of which it keeps one copy each."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lock = threading.Lock()
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._names)

    def shared(self, names: Sequence[str]) -> list[str]:
        """Add these names, and return the copies that are kept."""
        with self._lock:
            new = {name: name for name in names if name not in self._names}
            self._names |= new
            self.nbytes += names_bytes(new)
            return [self._names[name] for name in names]


class BlockStore:
    """The blocks of one matrix on a worker, in RAM or in files. Several threads may use it.

    Once it has spilled, later blocks go to disk as well. When the shards are built the blocks are
    *kept*: they stay on disk for later fits, but only until something else needs the room.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._blocks: dict[BlockKey, Block | DiskClaim] = {}
        self._borrowed: set[BlockKey] = set()
        self._spilling = threading.Lock()
        self._removing = threading.Lock()
        self.category_names: dict[Hashable, CategoryNames] = {}
        """The names that the blocks have in each categorical column, by its label."""
        self.spilled = self.is_kept = False
        self.is_in_use = False
        """Whether the running attempt counts on these blocks, so that they must not go."""
        self.last_used = 0.0

    @classmethod
    def on_disk(cls, disk: Disk) -> BlockStore:
        """Return a store that holds a block in RAM only if the disk has no room for it."""
        store = cls(disk)
        store.spilled = store.is_kept = True
        return store

    def set_in_use(self, is_in_use: bool) -> None:
        self.is_in_use = is_in_use

    def keys(self) -> set[BlockKey]:
        return set(self._blocks)

    @property
    def memory_bytes(self) -> int:
        return sum(
            block.nbytes
            for key, block in list(self._blocks.items())
            if isinstance(block, Block) and key not in self._borrowed
        )

    @property
    def disk_bytes(self) -> int:
        return sum(
            held.nbytes for held in list(self._blocks.values()) if isinstance(held, DiskClaim)
        )

    def put(self, key: BlockKey, block: Block, limits: Limits, *, borrowed: bool = False) -> None:
        """Keep a block. A ``borrowed`` one is a view of a Dask result, and so costs no memory."""
        try:
            self._blocks[key] = self._write(block, limits) if self.spilled else block
        except BudgetError:
            if not self.is_kept:
                raise
            self._blocks[key] = block  # The others are on disk by choice, and not for lack of RAM.
        (self._borrowed.add if borrowed else self._borrowed.discard)(key)

    def get(self, key: BlockKey) -> Block:
        held = self._blocks[key]
        if isinstance(held, Block):
            return held
        with contextlib.suppress(OSError):
            if held.is_intact():
                with held.path.open("rb") as file:
                    return pickle.load(file)
        raise self._disk.lost()

    def share_with(self, other: BlockStore, keys: Set[BlockKey]) -> None:
        """Give another store those of some blocks that this one has, without copying them."""
        other._blocks |= {key: held for key, held in list(self._blocks.items()) if key in keys}
        other._borrowed |= self._borrowed & keys

    def discard(self, *keys: BlockKey) -> None:
        with self._removing:
            for key in keys:
                self._blocks.pop(key, None)

    def drop_damaged(self) -> None:
        """Forget the blocks whose files are gone or changed."""
        for key, held in list(self._blocks.items()):
            if isinstance(held, DiskClaim) and not held.is_intact():
                self.discard(key)

    def finish(self, keeps: bool, limits: Limits) -> None:
        """Keep the blocks for later fits, if that is asked for and the disk has room to spare."""
        self.is_in_use = True  # Or else writing them could make room by dropping them.
        with contextlib.suppress(BudgetError, SpillLost, OSError):
            if keeps and self._blocks and self.memory_bytes <= self._room_to_keep(limits):
                self.spill(limits, with_checksum=False)
                self.category_names, self.last_used = {}, time.monotonic()
                self.is_kept, self.is_in_use = True, False
                return
        self.clear()

    def take_over(self, blocks: Iterable[tuple[BlockKey, Block]], limits: Limits) -> None:
        """Keep the blocks of a worker that is leaving, as far as the disk has room to spare."""
        room, was_in_use, self.is_in_use = self._room_to_keep(limits), self.is_in_use, True
        if not self._blocks:
            self.spilled = self.is_kept = True
        try:
            for key, block in blocks:
                room -= block.nbytes
                if room < 0:
                    break
                self._blocks[key] = self._write(block, limits, with_checksum=False)
        finally:
            self.is_in_use, self.last_used = was_in_use, time.monotonic()
            if not self._blocks:
                self.clear()

    def spill(self, limits: Limits, *, with_checksum: bool = True) -> None:
        """Move every block to disk."""
        with self._spilling:
            self.spilled = True
            for key in list(self._blocks):
                block = self._blocks.get(key)
                if isinstance(block, Block):
                    claim = self._write(block, limits, with_checksum)
                    with self._removing:
                        if key in self._blocks:  # It may have been discarded meanwhile.
                            self._blocks[key] = claim

    def clear(self) -> None:
        self.discard(*self.keys())
        self.category_names = {}
        self._borrowed.clear()
        self.spilled = self.is_kept = False

    def _room_to_keep(self, limits: Limits) -> int:
        """Return the bytes that may be written just to keep blocks."""
        directory = self._disk.directory(limits)
        # Dask's own spilling, and other programs, need some of the disk too.
        room = shutil.disk_usage(directory).free // 2
        return min(room, KEPT_ON_TMPFS - self._disk.used) if is_in_memory(directory) else room

    def _write(self, block: Block, limits: Limits, with_checksum: bool = True) -> DiskClaim:
        claim = self._disk.claim(block.nbytes, limits)
        with self._disk.writing(limits):
            descriptor = os.open(claim.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(descriptor, "wb") as file:
                pickle.dump(block, file, protocol=5)
            claim.seal(with_checksum=with_checksum)
        return claim
