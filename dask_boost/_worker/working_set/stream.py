"""Passes over a rank's rows chunk by chunk, with their labels and margins kept beside them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

import numpy as np
import xgboost

from dask_boost._blocks.block import FEATURES, Block, BlockKey, Values
from dask_boost._model.kernel import loading
from dask_boost._model.kernel.codes import TILE_ROWS
from dask_boost._model.predicting import Trees
from dask_boost._model.rounds import Rounds
from dask_boost._worker import process
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.rows import Rows
from dask_boost._worker.threads import parallel_map
from dask_boost._worker.working_set.spec import WorkingSetSpec

T = TypeVar("T")
Fields = dict[str, np.ndarray]
"""Labels, weights and so on, by their names in ``DMatrix.set_info``, each as rows by columns."""
_MARGINS, _CODES = "margins", "codes"


class Scratch:
    """The arrays that a fit writes for itself. They are in RAM or on disk, as the blocks are."""

    def __init__(self, attempt: WorkerAttempt, spec: WorkingSetSpec, rank: int) -> None:
        self._store, self._memory = attempt.store, attempt.memory
        self._id, self._rank = spec.shard.matrix, rank
        self._blocks = attempt.store[self._id].blocks
        if spec.binning.layout.blocks_on_disk:
            self._blocks.spill(attempt.limits)

    def __setitem__(self, name_and_number: tuple[str, int], values: Values) -> None:
        key = BlockKey(*name_and_number, self._rank)
        self._memory.keep(self._blocks, key, Block(values), share=1)

    def __getitem__(self, name_and_number: tuple[str, int]) -> Values:
        return self._store.block(self._id, BlockKey(*name_and_number, self._rank)).values

    def pop(self, name: str, number: int) -> Values:
        values = self[name, number]
        self._blocks.discard(BlockKey(name, number, self._rank))
        return values

    def make_room(self, nbytes: int) -> None:
        """Move the arrays and the blocks to disk, if so much more would not fit beside them."""
        self._memory.make_room(nbytes, self._blocks)

    def discard(self, *names: str) -> None:
        """Free all the arrays that have one of these names."""
        keys = self._blocks.keys()
        self._blocks.discard(*(key for key in keys if key.field in names))


class Stream:
    """A rank's rows of one matrix. Nothing that it holds in RAM grows with them, but the chunks."""

    def __init__(
        self, attempt: WorkerAttempt, spec: WorkingSetSpec, scratch: Scratch, number: int
    ) -> None:
        self.attempt, self.scratch, self.number = attempt, scratch, number
        self.chunks = spec.streams[number].chunks
        *self.first_rows, stop = accumulate(
            (rows.count for rows in self.chunks), initial=spec.streams[number].first_row
        )
        self.count = stop - self.first_rows[0]
        self.widths = {
            name: width for name, width in self.chunks[0].widths.items() if name != FEATURES
        }
        """The number of columns in each of the ``Fields``."""
        self.columns = self.chunks[0].widths[FEATURES]
        codebook = spec.streams[number].codebook
        if codebook:
            loading.load()
        self.codebook = codebook if loading.is_loaded() else None
        self.coded: set[int] = set()
        """The chunks whose codes have been stored."""
        self.rounds = 0
        """How many of the model's rounds the stored margins have."""
        self._threads = min(spec.threads, len(self.chunks))
        self._threads_each = max(1, attempt.nthread // self._threads)
        # A block of labels may be for many chunks, and would be read again for each in every pass.
        list(self.map(Chunk.copy_fields))

    def map(
        self, function: Callable[[Chunk], T], *, reads: bool = False, trees: Rounds | None = None
    ) -> Iterator[T]:
        """Yield a function's result for each chunk, in order. It runs outside the communicator.

        ``trees`` are the rounds that follow ``rounds``, and are first added to the margins.
        ``reads`` says that the function is likely to need the features.
        """
        # One thread more than may compute is started, which reads the next chunk meanwhile.
        computing = threading.Semaphore(self._threads)
        trees = trees or Rounds()
        loaded = outside_communicator(lambda: self._load(trees)) if trees.pieces else []

        def visit(number: int) -> T:
            self.attempt.check()
            chunk = Chunk(self, number)
            if reads or loaded:
                chunk.prefetch(needs_rows=not all(piece.reads_codes for piece in loaded))
            with (
                computing,
                process.openmp_threads(self._threads_each),
                xgboost.config_context(verbosity=0),
            ):
                chunk.add_to_margins(loaded)
                return function(chunk)

        numbers = [number for number, rows in enumerate(self.chunks) if rows.count]
        yield from parallel_map(visit, numbers, self._threads + 1)
        self.rounds += trees.count

    def _load(self, trees: Rounds) -> list[Trees]:
        boosters = trees.boosters({"nthread": self._threads_each})
        return [Trees(booster, codebook=self.codebook) for booster in boosters]


class Chunk:
    """One chunk of a stream, during one pass."""

    def __init__(self, stream: Stream, number: int) -> None:
        self._stream, self.number = stream, number
        self._rows: Rows = stream.chunks[number]
        self.first_row, self.count = stream.first_rows[number], self._rows.count
        self._features: Values | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        """Return an array that an earlier pass has stored for this chunk."""
        return self._stream.scratch[f"{self._stream.number} {name}", self.number]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self._stream.scratch[f"{self._stream.number} {name}", self.number] = values

    def read(self) -> Values:
        """Return the encoded features."""
        if self._features is None:
            self._features = self._rows.whole(self._stream.attempt, FEATURES)
        return self._features

    def prefetch(self, *, needs_rows: bool) -> None:
        """Read the features, or their codes if those are there and will do."""
        if self.number in self._stream.coded and not needs_rows:
            _ = self._tiles
        else:
            self.read()

    def take(self, numbers: np.ndarray) -> Values:
        """Return the features of some rows, or values that fall into the same bins."""
        codebook = self._stream.codebook
        if codebook:
            return codebook.rows(self._tiles, numbers)
        return Block(self.read()).take(numbers).values

    @cached_property
    def _tiles(self) -> np.ndarray:
        """The codes of the features, which the first pass that needs them finds and stores."""
        stream = self._stream
        assert stream.codebook is not None
        if self.number in stream.coded:
            return self[_CODES].view(np.uint8).reshape(-1, stream.codebook.width, TILE_ROWS)
        tiles = stream.codebook.tiles(self.read())
        self[_CODES] = tiles.reshape(len(tiles), -1).view(np.float32)  # A block's only dtype.
        stream.coded.add(self.number)
        return tiles

    def copy_fields(self) -> None:
        for name in self._stream.widths:
            self[name] = self._rows.whole(self._stream.attempt, name).copy()

    @cached_property
    def fields(self) -> Fields:
        return {name: self[name] for name in self._stream.widths}

    @cached_property
    def margins(self) -> np.ndarray | None:
        """A row of margins for each row, or None if they are still the model's intercept."""
        return self[_MARGINS] if self._stream.rounds else self.fields.get("base_margin")

    def add_to_margins(self, pieces: Sequence[Trees]) -> None:
        for trees in pieces:
            if trees.reads_codes:
                self.margins = trees.added_to_codes(self.margins, self._tiles, self.count)
            else:
                self.margins = trees.added_to(self.margins, self.read())
        if pieces and self.margins is not None:
            self[_MARGINS] = self.margins
