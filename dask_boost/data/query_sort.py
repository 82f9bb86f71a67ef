"""Sorts rows by their query's hash, with a few blocks in memory however many there are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np
import scipy.sparse

from dask_boost.data.arrays import as_indices
from dask_boost.data.blocks import BLOCK_WORDS, Block, Values
from dask_boost.data.column_set import ColumnSet
from dask_boost.data.queries import QID, hashes_in

Bundle = dict[str, Block]
"""The same rows of every field."""
_FAN_OUT = 16


class Shelf(Protocol):
    """Where bundles wait, on disk if need be."""

    def put(self, bundle: Bundle) -> int: ...

    def take(self, number: int) -> Bundle: ...


@dataclass(frozen=True)
class Parcel:
    """A bundle on a shelf."""

    number: int
    words: int
    lowest: int
    highest: int


def deal(shelf: Shelf, bundles: Iterable[Bundle], edges: Sequence[int]) -> list[list[Parcel]]:
    """A pile for the hashes below the first edge, and one from each edge on. Rows keep order."""
    piles: list[list[Parcel]] = [[] for _ in range(len(edges) + 1)]
    for bundle in joined(bundles):
        hashes = hashes_in(bundle[QID].values)
        targets = np.array(edges, np.uint64).searchsorted(hashes, "right")
        order = np.argsort(targets, kind="stable")
        ends = targets[order].searchsorted(np.arange(len(piles) + 1))
        for pile, (start, stop) in zip(piles, pairwise(ends), strict=True):
            if len(rows := order[start:stop]):
                part, own = _take(bundle, rows), hashes[rows]
                pile.append(Parcel(shelf.put(part), _words(part), int(own.min()), int(own.max())))
    return piles


def in_order(shelf: Shelf, pile: Sequence[Parcel]) -> Iterator[Bundle]:
    """The rows of a query keep their order, as XGBoost breaks ties by it."""
    if not pile:
        return
    bundles = (shelf.take(parcel.number) for parcel in pile)
    lowest, highest = min(p.lowest for p in pile), max(p.highest for p in pile)
    if lowest == highest:
        yield from bundles
    elif sum(parcel.words for parcel in pile) <= BLOCK_WORDS:
        whole = _concatenate(list(bundles))
        yield _take(whole, np.argsort(hashes_in(whole[QID].values), kind="stable"))
    else:
        edges = [highest - (highest - lowest) * i // _FAN_OUT for i in reversed(range(_FAN_OUT))]
        for smaller in deal(shelf, bundles, edges):
            yield from in_order(shelf, smaller)


def joined(bundles: Iterable[Bundle]) -> Iterator[Bundle]:
    """The same rows, with small bundles put together up to the size of a block."""
    waiting: list[Bundle] = []
    words = 0
    for bundle in bundles:
        if waiting and words + _words(bundle) > BLOCK_WORDS:
            whole, waiting, words = _concatenate(waiting), [], 0
            yield whole
            del whole
        waiting.append(bundle)
        words += _words(bundle)
    if waiting:
        yield _concatenate(waiting)


def _words(bundle: Bundle) -> int:
    return sum(block.nbytes for block in bundle.values()) // 4


def _take(bundle: Bundle, rows: np.ndarray) -> Bundle:
    return {name: replace(block, values=block.values[rows]) for name, block in bundle.items()}


def _concatenate(bundles: Sequence[Bundle]) -> Bundle:
    if len(bundles) == 1:
        return bundles[0]
    return {name: _stacked([bundle[name] for bundle in bundles]) for name in bundles[0]}


def _stacked(blocks: Sequence[Block]) -> Block:
    is_sparse = any(block.is_sparse for block in blocks)
    if is_sparse:
        values = scipy.sparse.vstack([_all_stored(block.values) for block in blocks], "csr")
    else:
        values = np.concatenate([block.values for block in blocks])
    codes: dict[int, dict[str, int]] = {}
    stop = 0
    for block in blocks:
        start, stop = stop, stop + block.rows
        for position, labels in block.labels.items():
            known = codes.setdefault(position, {})
            table = np.array([*(known.setdefault(text, len(known)) for text in labels), np.nan])
            if is_sparse:
                entries = slice(values.indptr[start], values.indptr[stop])
                data, own = values.data[entries], values.indices[entries] == position
            else:
                data, own = values[start:stop, position], slice(None)
            data[own] = table[as_indices(data[own])]
    return Block(
        values,
        {position: list(known) for position, known in codes.items()},
        ColumnSet.union(block.sparse_columns for block in blocks),
        ColumnSet.union(block.absent_zeros for block in blocks),
    )


def _all_stored(values: Values) -> Values:
    """Beside sparse rows, an entry that a dense row left out would change its meaning."""
    if scipy.sparse.issparse(values):
        return values
    rows, width = values.shape
    columns = np.tile(np.arange(width, dtype=np.int32), rows)
    starts = np.arange(rows + 1, dtype=np.int32) * width
    return scipy.sparse.csr_array((values.ravel(), columns, starts), values.shape)
