"""Keeps a worker within its memory while a fit or a prediction runs on it.

The plan projects what a job will take, and this checks what it does take. The two terms are:

- *allowed*: ``boost.memory.fraction`` of the worker's limit. Work is planned to stay below this.
- *ceiling*: halfway from there to the limit. Work that was projected wrongly stops here, which is
  still short of where a Nanny kills the worker.
"""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from dask.utils import format_bytes
from distributed import Worker

from dask_boost._blocks.block import Block, BlockKey
from dask_boost._config import Limits
from dask_boost._internals import dask_servers
from dask_boost._model.kernel import loading
from dask_boost._planning.job import Usage
from dask_boost._planning.memory import (
    BUILT_IN_METRICS,
    MODEL_COPIES,
    NAME_COPIES,
    SIMILAR_LIMITS,
    STAGING_SHARE,
    custom_metric_bytes,
    scoring_bytes,
)
from dask_boost._protocol.events import Event, Spilled
from dask_boost._worker import process
from dask_boost._worker.disk import is_in_memory, remove_abandoned
from dask_boost._worker.store import BlockStore, WorkerMatrix, WorkerStore
from dask_boost.errors import BudgetError

_UNSPILLING_SHARE = 0.1


class NoRoomToLoad(BudgetError):
    """A worker with this memory limit cannot load a partition, but a larger one may."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


class WorkerMemory:
    """A worker's memory under one client's limits. It spills to make room, or raises.

    The methods block, so they must not be called on the event loop.
    """

    def __init__(
        self,
        worker: Worker,
        store: WorkerStore,
        limit: int,
        limits: Limits,
        emit: Callable[[Event], None],
    ) -> None:
        self._worker, self._store, self._limits, self._emit = worker, store, limits, emit
        self._limit = limit
        self._allowed = int(limit * limits.memory_fraction)
        self._ceiling = (self._allowed + limit) // 2

    def usage(self, matrices: Sequence[str]) -> Usage:
        """Measure the worker's memory and disk for the planner of a fit on these matrices."""
        process.trim()
        ours = self._store.held(matrices).values()
        shards = self._store.shards(matrices)
        memory = sum(h.blocks.memory_bytes for h in ours) + sum(s.memory_bytes for s in shards)
        files = sum(h.blocks.disk_bytes for h in ours) + sum(s.disk_bytes for s in shards)
        files += sum(
            b.disk_bytes for m, b in self._store.spare_blocks().items() if m not in matrices
        )
        spillable = dask_servers.spillable_bytes(self._worker)
        directory = self._store.disk.directory(self._limits)
        remove_abandoned(directory)
        in_memory = is_in_memory(directory)
        disk_limit = self._limits.disk_limit
        disk_limit = Usage.disk_allowance if disk_limit is None else disk_limit
        other_files = self._store.disk.used - files
        return Usage(
            held=max(0, process.resident() - memory - spillable)
            + (other_files if in_memory else 0),
            spillable=spillable,
            shards=sum(shard.memory_bytes for shard in shards),
            dask_data=spillable + dask_servers.spilled_bytes(self._worker),
            disk_free=shutil.disk_usage(directory).free,
            own_files=files,
            disk_allowance=max(0, disk_limit - other_files),
            file_system=directory.stat().st_dev,
            disk_is_memory=in_memory,
            blocks_spilled=any(h.blocks.spilled and not h.blocks.is_kept for h in ours),
            kept_blocks=sum(h.blocks.disk_bytes for h in ours if h.blocks.is_kept),
            has_kernel=loading.is_loaded(),
        )

    def loading_room(self) -> int:
        """Return the bytes that the tasks which read and convert partitions may take together."""
        return min(int((1 - STAGING_SHARE) * self._allowed), self._allowed - process.resident())

    def keep(
        self, blocks: BlockStore, key: BlockKey, block: Block, share: float, borrowed: bool = False
    ) -> None:
        """Put a block into a store, which spills once the process has ``share`` of its allowance.

        Blocks arrive before any plan knows their sizes, so this goes by the measured size alone.
        """
        if not (blocks.spilled or borrowed) and process.resident() > share * self._allowed:
            self._spill_blocks(blocks)
            self.make_room(0, blocks)
        blocks.put(key, block, self._limits, borrowed=borrowed)

    def keep_for_good(self, held: WorkerMatrix, key: BlockKey, block: Block) -> None:
        """Put a block among the lasting ones, which go to disk at once as few fits read them."""
        held.lasting.put(key, block, self._limits)
        self.make_room(0, held.blocks)

    def make_room(self, nbytes: int, blocks: BlockStore) -> None:
        """Spill blocks, and then Dask's results, if ``nbytes`` more would exceed the allowance.

        ``blocks`` is the store that the caller is about to add to.
        """
        if process.resident() + nbytes <= self._allowed:
            return
        obstacle = self._spill_blocks(blocks)
        self._spill_dask_data(process.resident() + nbytes - self._allowed)
        if obstacle and process.resident() > self._allowed:
            raise BudgetError(
                f"Worker {self._worker.name} has reached the {format_bytes(self._allowed)} of "
                f"memory it is allowed, and cannot spill. {obstacle}"
            )

    def check_whole_read(self, partition: int, size: int, needed: int, step: str | None) -> None:
        """Raise unless a partition of Parquet fits, which ``step`` keeps from being batched."""
        if not self.has_room(needed):
            raise NoRoomToLoad(
                f"Partition {partition} has {format_bytes(size)} as a frame, and reading it takes "
                f"{format_bytes(needed)}. Worker {self._worker.name} is allowed "
                f"{format_bytes(self._allowed)} in all. It cannot be read in batches because of "
                f"the step {step!r}, which may need all rows at once. Do without that step, write "
                "the files with a smaller row_group_size and read them with split_row_groups=True, "
                "or give the workers more memory.",
                self._limit,
            )

    def check_not_smaller(self, least_limit: int) -> None:
        """Raise if this worker has far less memory than those that are known to have room."""
        if SIMILAR_LIMITS * self._limit < least_limit:
            raise NoRoomToLoad(f"Worker {self._worker.name} may lack room to load.", self._limit)

    @contextlib.contextmanager
    def scratch_file(self, nbytes: int) -> Iterator[Path]:
        """Give the path for a temporary file, which counts against the limits of the disk."""
        claim = self._store.disk.claim(nbytes, self._limits)
        with self._store.disk.writing(self._limits):
            yield claim.path

    def check_category_names(self, columns: Mapping[Hashable, tuple[int, int]]) -> None:
        """Raise unless a fit could hold the category names that have been found so far.

        ``columns`` has the number and the size of the names, by the label of their column.
        """
        needed = NAME_COPIES * sum(nbytes for _, nbytes in columns.values())
        if needed > self._allowed:
            column, (count, nbytes) = max(columns.items(), key=lambda item: item[1][1])
            raise BudgetError(
                f"Column {column!r} has at least {count:,} distinct values, of "
                f"{format_bytes(nbytes)} in all. Text is read as categories, and training with "
                f"their names would take over {format_bytes(needed)} on worker "
                f"{self._worker.name}, which is allowed {format_bytes(self._allowed)}. Drop the "
                "column, or turn it into numbers, for example by hashing."
            )

    def check_summaries(self, nbytes: int) -> None:
        """Raise unless summaries of this size can be merged, which holds them twice more.

        The plan cannot know their size, as it depends on how many distinct values there are.
        """
        if nbytes <= self._allowed // 10:
            return
        self._spill_dask_data(process.resident() + 2 * nbytes - self._allowed)
        if process.resident() + 2 * nbytes > self._allowed:
            raise BudgetError(
                f"The columns have so many distinct values that summarising them takes over "
                f"{format_bytes(nbytes)} on worker {self._worker.name}, which is allowed "
                f"{format_bytes(self._allowed)}. Their histograms would take more. Give the "
                "workers more memory, round the values, or use fewer columns."
            )

    def check_boosting(
        self, rounds: int, projected_without_model: int, most_model_bytes: float
    ) -> None:
        """Raise unless there is room to go on after so many rounds, and to return the model.

        What the process has grown beyond its projection is taken to be the model, but only up to
        ``most_model_bytes``, as other tasks grow it too. That is 0 on a rank that returns none.
        """

        def copies_of_model() -> int:
            if not most_model_bytes:
                return 0
            others = projected_without_model + dask_servers.spillable_bytes(self._worker)
            return (MODEL_COPIES - 1) * int(
                min(max(0, process.resident() - others), most_model_bytes)
            )

        if not self._stays_below_ceiling(copies_of_model):
            raise BudgetError(
                f"Worker {self._worker.name} has grown to {format_bytes(process.resident())} after "
                f"{rounds} rounds, too near its limit of {format_bytes(self._limit)} to go on and "
                "return the model. The model, a callback or other work takes more than was "
                "planned. Train fewer or shallower trees, or give the workers more memory."
            )

    def check_scoring(
        self, rows: int, gathered: int, outputs: int, side_values: int, copies: int
    ) -> int:
        """Return the memory that ``evaluate`` needs for so many rows, or raise if it is not there.

        ``gathered`` is the number of rows that a custom metric is given.
        """
        for_function = sum(custom_metric_bytes(gathered, outputs, side_values))
        needed = scoring_bytes(rows, outputs, side_values, copies) + for_function
        if not self.has_room(needed):
            instead = f"use {BUILT_IN_METRICS}" if gathered else "add workers"
            raise BudgetError(
                f"Scoring {gathered or rows:,} rows takes {format_bytes(needed)}, and worker "
                f"{self._worker.name} has {format_bytes(process.resident())} of its "
                f"{format_bytes(self._limit)} in use. Evaluate smaller subsets, close other "
                f"matrices, or {instead}."
            )
        return needed

    def check_permuting(self, rows: int, needed: int) -> None:
        """Raise unless there is room for the least that permuting one feature takes."""
        if not self.has_room(needed):
            raise BudgetError(
                f"Permuting a feature of {rows:,} rows takes {format_bytes(needed)}, and worker "
                f"{self._worker.name} has {format_bytes(process.resident())} of its "
                f"{format_bytes(self._limit)} in use. Use a subset, permute fewer columns "
                "together, or add workers."
            )

    def spare_bytes(self) -> int:
        """Return by how much the process may still grow within its allowance."""
        process.trim()
        return self._allowed - process.resident()

    def has_room(self, nbytes: int) -> bool:
        """Whether the process may grow by so much for a moment."""
        return self._stays_below_ceiling(lambda: nbytes)

    def load_kernel(self, beside: int) -> None:
        """Load the tree kernel, unless the process would then lack room for so many more bytes."""
        if process.resident() + loading.KERNEL_BYTES + beside <= self._allowed:
            loading.load()

    def prediction_room(self) -> int:
        """Return the bytes that the tasks which read and predict partitions may take together."""
        return self._allowed // 2

    def check_prediction(self, rows: int, result_bytes: int) -> None:
        """Raise if the result for one partition is too large to hold."""
        if result_bytes > self.prediction_room():
            raise BudgetError(
                f"Predicting a partition of {rows:,} rows gives {format_bytes(result_bytes)}, over "
                f"half of the {format_bytes(self._allowed)} that worker {self._worker.name} is "
                "allowed. Use smaller partitions."
            )

    def make_room_to_predict(self, nbytes: int) -> None:
        """Spill Dask's results, such as earlier predictions, if ``nbytes`` more would not fit.

        Some room is kept on top, as Dask brings results back from disk before we are asked.
        """
        most = (1 - _UNSPILLING_SHARE) * self._allowed - nbytes
        if process.resident() > most:
            process.trim()
        # Spilling a result that a running task uses frees nothing, so measure again each time.
        while process.resident() > most and dask_servers.spillable_bytes(self._worker):
            before = dask_servers.spillable_bytes(self._worker)
            self._spill_dask_data(int(process.resident() - most) + 1)
            if dask_servers.spillable_bytes(self._worker) >= before:
                return  # Dask cannot spill, or results arrive as fast.

    def _stays_below_ceiling(self, still_needed: Callable[[], int]) -> bool:
        """Whether that many more bytes fit, if need be after Dask's results have been spilled."""
        excess = process.resident() + still_needed() - self._ceiling
        if excess <= 0:
            return True
        self._spill_dask_data(excess)
        return process.resident() + still_needed() <= self._ceiling

    def _spill_dask_data(self, nbytes: int) -> None:
        if nbytes > 0:
            spilling = spill_dask_data(self._worker, nbytes)
            asyncio.run_coroutine_threadsafe(
                spilling, dask_servers.event_loop(self._worker)
            ).result()

    def _spill_blocks(self, blocks: BlockStore) -> str | None:
        """Move all matrices' blocks to disk. If that cannot be done, return the reason."""
        disk = self._store.disk
        directory = disk.directory(self._limits)
        if is_in_memory(directory):
            return f"{directory} is on tmpfs, which is memory. Set boost.disk.directory to a disk."
        stores = [held.blocks for held in self._store.held().values()]
        try:
            disk.check(1 + sum(store.memory_bytes for store in stores), self._limits)
        except BudgetError as error:
            return str(error)
        if not blocks.spilled:
            self._emit(Spilled(str(self._worker.name)))
        for store in stores:
            if store.keys() or store is blocks:
                store.spill(self._limits)
        return None


async def spill_dask_data(worker: Worker, nbytes: int) -> None:
    """Move about so many bytes of Dask's own results to disk. This runs on the event loop.

    Dask would do it too, but only once the process is already too large.
    """
    while nbytes > 0 and (spilled := dask_servers.spill_one(worker)) >= 0:
        nbytes -= spilled
        await asyncio.sleep(0)
    await asyncio.to_thread(process.trim)
