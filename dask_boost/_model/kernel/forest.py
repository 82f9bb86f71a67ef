"""A model's trees as the tables that the compiled loop reads."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from dask_boost._model.kernel import layout
from dask_boost._model.kernel.codes import MISSING, TILE_ROWS, Codebook
from dask_boost._model.kernel.layout import BITS, COLUMN, HIGH_BYTE, LEFT, LIMIT, SHIFT
from dask_boost._model.kernel.splits import Splits

_CODES = MISSING + 1
_MOST_BITS = 2**28


@dataclass(frozen=True)
class Forest:
    """Trees whose splits are on the codes of a codebook. ``layout`` describes the two tables."""

    codebook: Codebook
    trees: np.ndarray
    nodes: np.ndarray
    leaf_values: np.ndarray
    right_bits: np.ndarray
    """Whether each code goes right: for every shift and limit, then for each split by category."""

    @classmethod
    def from_splits(cls, splits: Splits, codebook: Codebook) -> Forest | None:
        """Return the trees for these codes, or None if the codes do not tell what they ask."""
        nodes = np.zeros((len(splits.lefts), layout.NODE_FIELDS), np.uint32)
        # Every node starts out as a leaf, which has a limit that no code exceeds.
        nodes[:, LEFT], nodes[:, LIMIT] = splits.lefts, MISSING
        nodes[:, COLUMN] = nodes[:, HIGH_BYTE] = codebook.zero_column
        for source, numbers in splits.numeric_nodes.items():
            found = codebook.locate(source, splits.values[numbers])
            if found is None:
                return None
            nodes[numbers, COLUMN], limits = found
            shifts = splits.default_left[numbers] * (source not in codebook.complete)
            nodes[numbers, SHIFT], nodes[numbers, LIMIT] = shifts, limits + shifts
        nodes[:, BITS] = _CODES * (_CODES * nodes[:, SHIFT] + nodes[:, LIMIT])

        bits = [_bits_of_numeric_splits()]
        start = 8 * len(bits[0])
        for node, rights in splits.rights.items():
            source = int(splits.columns[node])
            if rights.max(initial=0) >= codebook.categories.get(source, 0) or start > _MOST_BITS:
                return None
            goes_right = np.zeros(codebook.categories[source] + 2, bool)
            goes_right[rights], goes_right[-1] = True, not splits.default_left[node]
            low_byte = codebook.low_bytes[source]
            nodes[node, [COLUMN, HIGH_BYTE, BITS]] = low_byte, low_byte + 1, start
            bits.append(np.packbits(goes_right, bitorder="little"))
            start += 8 * len(bits[-1])

        trees = np.empty((len(splits.roots), layout.TREE_FIELDS), np.int32)
        trees[:, layout.ROOT], trees[:, layout.OUTPUT] = splits.roots, splits.outputs
        trees[:, layout.TOP_LEVELS], trees[:, layout.DEPTH] = splits.levels()
        return cls(codebook, trees, nodes, splits.values, np.concatenate(bits))

    def beats_xgboost(self, width: int) -> bool:
        """Whether to find a row's codes and add the trees is quicker than XGBoost's predictor.

        The constants are nanoseconds. It loses with few trees on many columns, and with trees that
        have a few very long branches, which it makes all rows wait for.
        """
        top_levels, depths = self.trees[:, layout.TOP_LEVELS], self.trees[:, layout.DEPTH]
        sizes = np.diff(self.trees[:, layout.ROOT], append=len(self.nodes))
        ours = (
            4.5 * self.codebook.width + (1 + 2**top_levels / 32 + 2.5 * (depths - top_levels)).sum()
        )
        return bool(ours < 1.5 * width + (2 + 2 * np.log2(sizes)).sum())

    def add_to(self, margins: np.ndarray, tiles: np.ndarray) -> None:
        """Add the trees to a row of margins for each of the rows that have these codes."""
        from dask_boost._model.kernel.compiled import add_trees

        by_output = np.zeros((margins.shape[1], len(tiles) * TILE_ROWS), np.float32)
        by_output[:, : len(margins)] = margins.T
        add_trees(tiles, self.trees, self.nodes, self.leaf_values, self.right_bits, by_output)
        margins[:] = by_output[:, : len(margins)].T


@functools.cache
def _bits_of_numeric_splits() -> np.ndarray:
    shifts, limits, codes = np.ogrid[:2, :_CODES, :_CODES]
    return np.packbits((codes + shifts) % _CODES > limits, bitorder="little")
