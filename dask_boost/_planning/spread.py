"""Divides rows among ranks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

PARTS = 2**20
"""The number of parts that the rows are divided into.

Shares are whole numbers of parts, so that equal shares always give equal rows.
"""


def shares(threads: Sequence[int], most: Sequence[int] | None = None) -> list[int]:
    """Divide ``PARTS`` among the ranks in proportion to their threads.

    ``most`` caps each rank's parts. What one rank has no room for goes to the others.
    """
    most = most or [PARTS] * len(threads)
    result = [0] * len(threads)
    parts, threads_left = PARTS, sum(threads)
    for i in sorted(range(len(threads)), key=lambda i: most[i] / threads[i]):
        result[i] = min(most[i], -(-parts * threads[i] // threads_left))
        parts -= result[i]
        threads_left -= threads[i]
    return result


def row_ranges(
    rows: int, parts: Sequence[int], query_starts: np.ndarray | None = None
) -> list[range]:
    """Return each rank's range of rows, in proportion to its parts.

    The ranges are consecutive, cover all rows and split no query. The first with parts has rows.
    """
    edges = [-(-rows * edge // sum(parts)) for edge in accumulate(parts, initial=0)]
    if query_starts is not None:
        edges = query_starts[query_starts.searchsorted(edges)].tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


def without_empty(rows: int, parts: Sequence[int], query_starts: np.ndarray | None) -> list[int]:
    """Return ``parts`` with 0 for each rank that would get no rows.

    That happens when a share lies within one query. It goes to the rank that has the query.
    """
    result, owner = list(parts), next(rank for rank, part in enumerate(parts) if part)
    for rank, share in enumerate(row_ranges(rows, parts, query_starts) if rows else ()):
        if share:
            owner = rank
        elif rank != owner:
            result[owner], result[rank] = result[owner] + result[rank], 0
    return result
