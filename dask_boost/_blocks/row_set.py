"""A set of a matrix's rows, held as one bit a row."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class RowSet:
    """Some of ``total`` consecutive rows. A row's *rank* is the number of these before it."""

    bits: np.ndarray
    total: int

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> RowSet:
        return cls(np.packbits(mask), len(mask))

    @cached_property
    def count(self) -> int:
        """The number of rows in the set."""
        return int(np.bitwise_count(self.bits).sum())

    @cached_property
    def digest(self) -> str:
        """A hash of the set. Checkpoints store it, so a change needs a new checkpoint version."""
        return f"{self.total}-{hashlib.sha256(self.bits).hexdigest()[:32]}"

    def mask(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return whether each of the rows from ``start`` up to ``stop`` is in the set."""
        stop = self.total if stop is None else stop
        whole_bytes = np.unpackbits(self.bits[start // 8 : -(-stop // 8)])
        return whole_bytes[start % 8 : start % 8 + stop - start].view(bool)

    def within(self, rows: range) -> RowSet:
        """Return the part of the set that lies in a range, with rows numbered from its start."""
        return RowSet.from_mask(self.mask(rows.start, rows.stop))

    def ranks(self, rows: np.ndarray) -> np.ndarray:
        """Return how many rows of the set come before each of these, which may be ``total``."""
        byte, bit = np.divmod(rows, 8)
        leading_bits = np.append(self.bits, np.uint8(0))[byte] >> (8 - bit)
        return self._before_each_byte()[byte] + np.bitwise_count(leading_bits)

    def rows_at(self, ranks: list[int]) -> list[int]:
        """Return the row that has each of these ranks, or ``total`` for the rank ``count``."""
        before, rows = self._before_each_byte(), []
        for rank in ranks:
            byte = int(before.searchsorted(rank, "right")) - 1
            in_byte = np.flatnonzero(np.unpackbits(self.bits[byte : byte + 1]))
            rows.append(
                8 * byte + int(in_byte[rank - before[byte]]) if len(in_byte) else self.total
            )
        return rows

    def _before_each_byte(self) -> np.ndarray:
        before = np.zeros(len(self.bits) + 1, np.int64)
        before[1:] = np.bitwise_count(self.bits)
        return np.cumsum(before, out=before)
