"""Seeded permutations of row numbers, of which any part can be computed without the rest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_boost._blocks.block import mix

_FEISTEL_ROUNDS = 6


def permuted(rows: range, total: int, seeds: Sequence[int]) -> np.ndarray:
    """Return where a permutation of ``range(total)`` puts some rows, as uint64.

    A Feistel network permutes a power of four, and what lands past the end goes in again. The folds
    of ``cv`` come from this, so a change would keep their checkpoints from resuming.
    """
    numbers = np.arange(rows.start, rows.stop, dtype=np.uint64)
    bits = np.uint64(max(1, ((total - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = np.random.SeedSequence(seeds).generate_state(_FEISTEL_ROUNDS, "u8")
    pending = np.arange(len(numbers))
    while len(pending):
        left, right = numbers[pending] >> bits, numbers[pending] & mask
        for key in keys:
            left, right = right, left ^ (mix(right + key) & mask)
        numbers[pending] = (left << bits) | right
        pending = pending[numbers[pending] >= total]
    return numbers
