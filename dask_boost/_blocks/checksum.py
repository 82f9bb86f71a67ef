"""Checksums of rows, which do not depend on how the rows are partitioned.

Checkpoints store them, so changing how they are computed needs a new checkpoint version.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_boost._blocks.block import Block, Values, as_indices, mix, sparse_slices

_MODULUS = 2**64
_STEP = 2**16
"""Rows are hashed in steps of about this many, which keeps the temporaries small."""


@dataclass(frozen=True)
class Checksum:
    """A checksum of consecutive rows. ``a + b`` covers the rows of ``a``, then those of ``b``."""

    rows: int = 0
    unordered: int = 0
    """The sum of the rows' hashes, which is the same in any order of the rows."""
    ordered: int = 0
    """The sum of each row's hash times its row number, which changes with the order."""

    @classmethod
    def from_hashes(cls, hashes: np.ndarray) -> Checksum:
        """Return the checksum of some rows, given a uint64 hash of each."""
        ordered = hashes @ np.arange(len(hashes), dtype=np.uint64)
        return cls(len(hashes), int(hashes.sum()), int(ordered))

    @classmethod
    def from_block(cls, block: Block) -> Checksum:
        """Return the checksum of a block's rows. Categories count by name, not by code."""
        if block.frame is not None:
            return cls.from_hashes(mix(_hash_frame_rows(block.frame)))
        if block.is_sparse:
            slices = sparse_slices(block.values, 4 * _STEP)
            hash_rows = _hash_sparse_rows
        else:
            slices = [(i, i + _STEP) for i in range(0, block.rows, _STEP)]
            hash_rows = _hash_dense_rows
        name_hashes = {
            position: _name_hashes(names) for position, names in block.category_names.items()
        }
        # A row's hash is linear in its values. Without `mix`, changes in two rows could cancel.
        parts = (mix(hash_rows(block.values[start:stop], name_hashes)) for start, stop in slices)
        return sum(map(cls.from_hashes, parts), cls())

    def __add__(self, later: Checksum) -> Checksum:
        return Checksum(
            self.rows + later.rows,
            (self.unordered + later.unordered) % _MODULUS,
            (self.ordered + later.ordered + self.rows * later.unordered) % _MODULUS,
        )

    def has_rows_of(self, other: Checksum) -> bool:
        """Return whether both checksums are of the same rows, in any order."""
        return (self.rows, self.unordered) == (other.rows, other.unordered)


def _hash_frame_rows(frame: pd.DataFrame) -> np.ndarray:
    hashes = np.zeros(len(frame), np.uint64)
    factors = _column_factors(np.arange(frame.shape[1]))
    for factor, (_, column) in zip(factors, frame.items(), strict=True):
        plain = column if _pandas_can_hash(column.dtype) else pd.Series(map(repr, column.tolist()))
        # To categorize first would be slower for ids.
        hashes += (
            pd.util.hash_pandas_object(plain, index=False, categorize=False).to_numpy() * factor
        )
    return hashes


def _pandas_can_hash(dtype: Any) -> bool:
    """It cannot hash lists or dicts, and pandas 2 takes a gap in an Arrow dictionary for a name."""
    if isinstance(dtype, pd.ArrowDtype):
        arrow_type = dtype.pyarrow_dtype
        return not (pa.types.is_nested(arrow_type) or pa.types.is_dictionary(arrow_type))
    return not pd.api.types.is_object_dtype(dtype)


def _hash_dense_rows(values: Values, name_hashes: dict[int, np.ndarray]) -> np.ndarray:
    factors = _column_factors(np.arange(values.shape[1]))
    numeric = factors.copy()
    numeric[list(name_hashes)] = 0
    hashes = np.einsum("ij,j->i", values.view(np.uint32), numeric)
    for position, code_hashes in name_hashes.items():
        hashes += code_hashes[as_indices(values[:, position])] * factors[position]
    return hashes


def _hash_sparse_rows(values: Values, name_hashes: dict[int, np.ndarray]) -> np.ndarray:
    # Adding one makes a stored zero, which may be a value, differ from an absent entry.
    terms = values.data.view(np.uint32) + np.uint64(1)
    for position, code_hashes in name_hashes.items():
        in_column = values.indices == position
        terms[in_column] = code_hashes[as_indices(values.data[in_column])]
    totals = np.append(np.uint64(0), np.cumsum(terms * _column_factors(values.indices)))
    return np.diff(totals[values.indptr])


def _name_hashes(category_names: list[str]) -> np.ndarray:
    """Return a hash of each category name, followed by 0 for a missing value.

    Names are hashed in place of codes because a code means something only within its block.
    """
    encoded = (name.encode(errors="surrogatepass") for name in category_names)
    return np.array([*(1 + zlib.crc32(name) for name in encoded), 0], np.uint64)


def _column_factors(positions: np.ndarray) -> np.ndarray:
    """Return a pseudo-random odd multiplier for each position."""
    return mix(positions.astype(np.uint64) + np.uint64(1)) | np.uint64(1)
