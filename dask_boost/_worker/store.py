"""Where a worker keeps the blocks of one data set: in RAM, or in files."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dask_boost._blocks.block import Block, BlockKey, Span
from dask_boost._config import Limits
from dask_boost._worker.disk import Disk, DiskClaim


class BlockStore:
    """Safe to use from several threads. Once it has spilled, later blocks go to disk as well."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._blocks: dict[BlockKey, Block | DiskClaim] = {}
        self._borrowed: set[BlockKey] = set()
        self._spilling = threading.Lock()
        self.spilled = False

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
        """A borrowed block is a view of a result that Dask holds, so it costs no memory."""
        self._blocks[key] = self._write(block, limits) if self.spilled else block
        (self._borrowed.add if borrowed else self._borrowed.discard)(key)

    def get(self, key: BlockKey) -> Block:
        held = self._blocks[key]
        if isinstance(held, Block):
            return held
        with held.path.open("rb") as file:
            return pickle.load(file)

    def read(self, spans: Iterable[Span]) -> Iterator[Block]:
        for span in spans:
            yield self.get(span.key).slice(span.start, span.stop)

    def discard(self, key: BlockKey) -> None:
        self._blocks.pop(key, None)

    def spill(self, limits: Limits) -> None:
        with self._spilling:
            self.spilled = True
            for key in list(self._blocks):
                if isinstance(block := self._blocks.get(key), Block):
                    self._blocks[key] = self._write(block, limits)

    def clear(self) -> None:
        self._blocks.clear()
        self._borrowed.clear()
        self.spilled = False

    def _write(self, block: Block, limits: Limits) -> DiskClaim:
        claim = self._disk.claim(block.nbytes, limits)
        with self._disk.writing(limits):
            descriptor = os.open(claim.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(descriptor, "wb") as file:
                pickle.dump(block, file, protocol=5)
        return claim


@dataclass(frozen=True)
class Shard:
    """A worker's rows of a matrix, as XGBoost holds them."""

    token: str
    dmatrices: list[Any]
    """One, or for each fold one to train on and one to test."""
    memory_bytes: int
    """How much the process grew by when this was built."""
    disk_bytes: int
    device: str
    gpu_bytes: int


@dataclass
class WorkerMatrix:
    blocks: BlockStore
    shard: Shard | None = None
    largest_partition: int = 0
