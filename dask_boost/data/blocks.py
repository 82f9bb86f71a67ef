"""Blocks: runs of rows in the one form that the rest of the package handles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

FEATURES = "data"
"""The field that holds the features. The others are named as ``DMatrix.set_info`` names them."""

BLOCK_VALUES = 2**22
"""Values in a full block (16 MiB): cheap to hold or send, large enough to hide overheads."""


class BlockKey(NamedTuple):
    field: str
    partition: int
    piece: int


@dataclass(frozen=True)
class Block:
    """Float32 rows, with NaN for missing. A categorical column holds positions in its labels."""

    values: np.ndarray
    labels: dict[int, list[str]] = field(default_factory=dict)

    def filled(self) -> np.ndarray:
        """How many rows have a value, for each column."""
        rows, width = self.values.shape
        missing = np.isnan(self.values)
        return rows - missing.sum(axis=0) if missing.any() else np.full(width, rows)


def rows_in(values: int, width: int) -> int:
    """How many rows of this width hold about so many values."""
    return max(1, values // max(1, width))


def even_slices(rows: int, most: int) -> list[tuple[int, int]]:
    """Cut rows into the fewest slices of at most ``most``, all of about one length."""
    count = -(-rows // most)
    return [(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def rebatch(arrays: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """The same rows in batches of ``rows``, the last one shorter."""
    pending: list[np.ndarray] = []
    wanted = rows
    for array in arrays:
        while len(array):
            pending.append(array[:wanted])
            array = array[wanted:]
            wanted -= len(pending[-1])
            if not wanted:
                yield _drain(pending)
                wanted = rows
    if pending:
        yield _drain(pending)


def _drain(pending: list[np.ndarray]) -> np.ndarray:
    joined = pending[0] if len(pending) == 1 else np.concatenate(pending)
    pending.clear()
    return joined
