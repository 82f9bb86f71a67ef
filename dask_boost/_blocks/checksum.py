"""Checksums of rows, which do not depend on how the rows are partitioned.

Checkpoints store them, so changing how they are computed needs a new checkpoint version.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np

from dask_boost._blocks.block import Block, Values, as_indices, mix, sparse_slices

_MODULUS = 2**64
_STEP = 2**16
"""Rows are hashed in steps of about this many, which keeps the temporaries small."""


@dataclass(frozen=True)
class Checksum:
    rows: int = 0
    unordered: int = 0
    ordered: int = 0

    @classmethod
    def from_hashes(cls, hashes: np.ndarray) -> Checksum:
        ordered = hashes @ np.arange(len(hashes), dtype=np.uint64)
        return cls(len(hashes), int(hashes.sum()), int(ordered))

    @classmethod
    def from_block(cls, block: Block) -> Checksum:
        if block.is_sparse:
            slices, hash_rows = sparse_slices(block.values, 4 * _STEP), _sparse_rows
        else:
            slices, hash_rows = [(i, i + _STEP) for i in range(0, block.rows, _STEP)], _dense_rows
        category_names = {
            position: _label_bits(names) for position, names in block.category_names.items()
        }
        # Unmixed, changes in two rows could cancel.
        parts = (mix(hash_rows(block.values[start:stop], category_names)) for start, stop in slices)
        return sum(map(cls.from_hashes, parts), cls())

    def __add__(self, later: Checksum) -> Checksum:
        return Checksum(
            self.rows + later.rows,
            (self.unordered + later.unordered) % _MODULUS,
            (self.ordered + later.ordered + self.rows * later.unordered) % _MODULUS,
        )

    def has_rows_of(self, other: Checksum) -> bool:
        """In any order."""
        return (self.rows, self.unordered) == (other.rows, other.unordered)


def _dense_rows(values: Values, category_names: dict[int, np.ndarray]) -> np.ndarray:
    factors = _factors(np.arange(values.shape[1]))
    numeric = factors.copy()
    numeric[list(category_names)] = 0
    hashes = np.einsum("ij,j->i", values.view(np.uint32), numeric)
    for position, bits in category_names.items():
        hashes += bits[as_indices(values[:, position])] * factors[position]
    return hashes


def _sparse_rows(values: Values, category_names: dict[int, np.ndarray]) -> np.ndarray:
    # A stored zero may be a value where an absent one is missing.
    terms = values.data.view(np.uint32) + np.uint64(1)
    for position, bits in category_names.items():
        own = values.indices == position
        terms[own] = bits[as_indices(values.data[own])]
    totals = np.append(np.uint64(0), np.cumsum(terms * _factors(values.indices)))
    return np.diff(totals[values.indptr])


def _label_bits(category_names: list[str]) -> np.ndarray:
    """A code means something only within its block, so the label counts in its place."""
    encoded = (label.encode(errors="surrogatepass") for label in category_names)
    return np.array([*(1 + zlib.crc32(label) for label in encoded), 0], np.uint64)


def _factors(positions: np.ndarray) -> np.ndarray:
    return mix(positions.astype(np.uint64) + np.uint64(1)) | np.uint64(1)
