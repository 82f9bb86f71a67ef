"""Keeps a worker within its memory while blocks arrive, before any plan knows their sizes."""

from __future__ import annotations

from dask.utils import format_bytes

from dask_boost import _internals
from dask_boost._blocks.block import Block, BlockKey
from dask_boost._config import Limits
from dask_boost._planning.memory import STAGING_SHARE
from dask_boost._protocol.events import Spilled
from dask_boost._worker import process
from dask_boost._worker.disk import is_in_memory
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import BudgetError


class Stager:
    """Stores one matrix's blocks, in RAM until the process reaches ``share`` of its allowance."""

    def __init__(self, matrix: str, limits: Limits, share: float) -> None:
        self.plugin = BoostWorkerPlugin.of()
        self.holding = self.plugin.holding(matrix)
        self.allowed = int(self.plugin.resources.memory_limit * limits.memory_fraction)
        self._limits = limits
        self._ceiling = share * self.allowed

    def store(self, key: BlockKey, block: Block, *, borrowed: bool = False) -> None:
        if not (self.holding.blocks.spilled or borrowed) and process.resident() > self._ceiling:
            self._spill_blocks()
            self.make_room(0)
        self.holding.blocks.put(key, block, self._limits, borrowed=borrowed)

    def working_room(self) -> int:
        """What the tasks that read and convert may take between them."""
        return min(int((1 - STAGING_SHARE) * self.allowed), -self._excess(0))

    def make_room(self, nbytes: int) -> None:
        """Move what can move to disk, if so many more bytes would not fit."""
        if self._excess(nbytes) <= 0:
            return
        refusal = self._spill_blocks()
        if (excess := self._excess(nbytes)) > 0 and _internals.spillable_bytes(self.plugin.worker):
            self.plugin.run_on_loop(self.plugin.spill_dask_data(excess))
        if refusal and self._excess(0) > 0:
            raise BudgetError(
                f"Worker {self.plugin.worker.name} has reached the {format_bytes(self.allowed)} of "
                f"memory it is allowed, and cannot spill. {refusal}"
            )

    def _excess(self, nbytes: int) -> int:
        return process.resident() + nbytes - self.allowed

    def _spill_blocks(self) -> str | None:
        """Returns why it could not, which is no error while the blocks still fit in RAM."""
        directory = self.plugin.disk.directory(self._limits)
        if is_in_memory(directory):
            return f"{directory} is on tmpfs, which is memory. Set boost.disk.directory to a disk."
        stores = [holding.blocks for holding in list(self.plugin.holdings.values())]
        try:
            self.plugin.disk.check(1 + sum(store.memory_bytes for store in stores), self._limits)
        except BudgetError as error:
            return str(error)
        if not self.holding.blocks.spilled:
            self.plugin.tell(Spilled(str(self.plugin.worker.name)))
        for store in stores:
            if store.keys() or store is self.holding.blocks:
                store.spill(self._limits)
        return None
