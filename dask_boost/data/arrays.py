"""Operations on arrays that NumPy lacks."""

from __future__ import annotations

import numpy as np


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """True at the first element, and wherever any key differs from the one before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def as_indices(codes: np.ndarray) -> np.ndarray:
    """Codes held as floats. NaN becomes -1, which picks the last entry of a table."""
    return np.nan_to_num(codes, nan=-1).astype(np.intp)


def mix(numbers: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: close numbers give unrelated ones, and no two the same."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))
