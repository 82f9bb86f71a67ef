"""The two compiled loops. Importing this loads Numba and compiles them, which ``loading`` decides.

Rows are held as one-byte *codes*, in tiles of ``TILE_ROWS`` rows that lie column by column. A split
then compares bytes, which the processor does for 32 rows or more at once.

The innermost loops run over a whole tile and have no branch, as only such loops are vectorised. The
casts keep Numba from widening bytes to 64 bits, and from checking for negative indices.
"""

from __future__ import annotations

import numba
import numpy as np
from numba import float32, int32, uint8, uint32, void

from dask_boost._model.kernel.codes import MISSING, TILE_ROWS
from dask_boost._model.kernel.layout import (
    BITS,
    COLUMN,
    DEPTH,
    HIGH_BYTE,
    LEFT,
    LIMIT,
    MOST_TOP_LEVELS,
    OUTPUT,
    ROOT,
    SHIFT,
    TOP_LEVELS,
)

_ANY_ROWS = numba.types.Array(float32, 2, "A", readonly=True)
_TILES = uint8[:, :, ::1]


@numba.njit(void(_ANY_ROWS, int32[::1], int32[::1], float32[:, ::1], _TILES), nogil=True)
def find_codes(
    rows: np.ndarray, sources: np.ndarray, steps: np.ndarray, edges: np.ndarray, tiles: np.ndarray
) -> None:
    """Set each numeric code to the number of its column's ``edges`` that the value reaches."""
    values, probes = np.empty(TILE_ROWS, np.float32), np.empty(TILE_ROWS, np.float32)
    codes = np.empty(TILE_ROWS, np.uint32)
    for tile in range(len(tiles)):
        first = tile * TILE_ROWS
        count = min(TILE_ROWS, len(rows) - first)
        for column in range(len(sources)):
            source = sources[column]
            for row in range(count):
                values[row], codes[row] = rows[first + row, source], 0
            # All rows take each step of a binary search together, so that none waits for a load.
            for remaining in range(steps[column] - 1, -1, -1):
                half = np.uint32(1 << remaining)
                for row in range(count):
                    probes[row] = edges[column, np.uint32(codes[row] + half - 1)]
                for row in range(count):
                    codes[row] += half if values[row] >= probes[row] else np.uint32(0)
            for row in range(count):
                tiles[tile, column, row] = MISSING if np.isnan(values[row]) else codes[row]


@numba.njit(
    void(_TILES, int32[:, ::1], uint32[:, ::1], float32[::1], uint8[::1], float32[:, ::1]),
    nogil=True,
)
def add_trees(
    tiles: np.ndarray,
    trees: np.ndarray,
    nodes: np.ndarray,
    leaf_values: np.ndarray,
    right_bits: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Add the trees of a ``Forest`` to some margins, which have a row for each output."""
    places, next_places = np.empty(TILE_ROWS, np.uint8), np.empty(TILE_ROWS, np.uint8)
    level_nodes = np.empty(2**MOST_TOP_LEVELS, np.uint32)
    level_values = np.empty(2**MOST_TOP_LEVELS, np.float32)
    row_nodes = np.empty(TILE_ROWS, np.uint32)
    for tile in range(len(tiles)):
        for tree in range(len(trees)):
            # In the top levels, every node is tested on all rows. A row's place is the number of
            # its node within a full level, and picks the one result that counts.
            level_nodes[0] = trees[tree, ROOT]
            for row in range(TILE_ROWS):
                next_places[row] = 0
            for level in range(trees[tree, TOP_LEVELS]):
                for row in range(TILE_ROWS):
                    places[row] = next_places[row]
                    next_places[row] += next_places[row]
                # Going backwards lets the next level's nodes overwrite those that are done.
                for number in range((1 << level) - 1, -1, -1):
                    node, place = level_nodes[number], np.uint8(number)
                    left, column = nodes[node, LEFT], nodes[node, COLUMN]
                    level_nodes[2 * number], level_nodes[2 * number + 1] = left, left + 1
                    if left == node:  # The rows of a leaf all go left, and so stay in it.
                        level_nodes[2 * number + 1] = node
                        continue
                    shift, limit = np.uint8(nodes[node, SHIFT]), np.uint8(nodes[node, LIMIT])
                    for row in range(TILE_ROWS):
                        goes_right = np.uint8(tiles[tile, column, row] + shift) > limit
                        next_places[row] |= np.uint8(places[row] == place) & np.uint8(goes_right)

            tile_margins = margins[trees[tree, OUTPUT], tile * TILE_ROWS :]
            if trees[tree, TOP_LEVELS] == trees[tree, DEPTH]:
                for number in range(1 << trees[tree, DEPTH]):
                    level_values[number] = leaf_values[level_nodes[number]]
                for row in range(TILE_ROWS):
                    tile_margins[row] += level_values[next_places[row]]
                continue

            # Further down, each row looks its code up among the bits of its own node.
            for row in range(TILE_ROWS):
                row_nodes[row] = level_nodes[next_places[row]]
            for _ in range(trees[tree, TOP_LEVELS], trees[tree, DEPTH]):
                for row in range(TILE_ROWS):
                    node = row_nodes[row]
                    low = tiles[tile, nodes[node, COLUMN], row]
                    high = tiles[tile, nodes[node, HIGH_BYTE], row]
                    bit = np.uint32(nodes[node, BITS] + low + 256 * high)
                    step = (right_bits[np.uint32(bit >> 3)] >> (bit & 7)) & 1
                    row_nodes[row] = nodes[node, LEFT] + step
            for row in range(TILE_ROWS):
                tile_margins[row] += leaf_values[row_nodes[row]]
