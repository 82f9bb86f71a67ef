"""Deals rows into folds by their numbers alone, so that any worker can do it for its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dask_boost.data.arrays import mix

MOST_FOLDS = 100
_STEP = 2**18
_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Folds:
    count: int
    seed: int
    shuffle: bool
    stratified: bool

    def of(self, numbers: range, total: int, stratum: int = 0) -> np.ndarray:
        """The folds of some of ``total`` rows or queries. Folds differ in size by at most one."""
        size, larger = divmod(total, self.count)
        ends = np.cumsum(size + (np.arange(self.count) < larger), dtype=np.uint64)
        folds = np.empty(len(numbers), np.uint16)
        for start in range(0, len(numbers), _STEP):
            part = numbers[start : start + _STEP]
            places = np.arange(part.start, part.stop, dtype=np.uint64)
            if self.shuffle:
                places = self._shuffled(places, total, stratum)
            folds[start : start + _STEP] = ends.searchsorted(places, "right")
        # The larger folds would otherwise be the first ones in every stratum.
        return (folds + stratum % self.count) % self.count if self.shuffle else folds

    def _shuffled(self, numbers: np.ndarray, total: int, stratum: int) -> np.ndarray:
        """A Feistel network permutes a power of four. What lands past the end goes in again."""
        bits = np.uint64(max(1, ((total - 1).bit_length() + 1) // 2))
        mask = (np.uint64(1) << bits) - np.uint64(1)
        keys = np.random.SeedSequence([self.seed, stratum]).generate_state(_FEISTEL_ROUNDS, "u8")
        pending = np.arange(len(numbers))
        while len(pending):
            left, right = numbers[pending] >> bits, numbers[pending] & mask
            for key in keys:
                left, right = right, left ^ (mix(right + key) & mask)
            numbers[pending] = (left << bits) | right
            pending = pending[numbers[pending] >= total]
        return numbers
