"""Merges summaries in an order that the data alone decides.

Merging is not associative, so the order matters. Rows are cut into numbered windows, and windows
merge as the leaves of one binary tree, whichever worker happens to summarise them.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from dask_boost.binning.summary import Summary, merge


class Node(NamedTuple):
    """The summary of ``span`` windows from number ``first``; ``span`` is a power of two."""

    first: int
    span: int
    summary: Summary


def grow(nodes: Iterable[Node], size: int) -> list[Node]:
    """Merge consecutive nodes as far as the tree allows. At most 2 log2(n) remain."""
    forest: list[Node] = []
    for node in nodes:
        while forest and forest[-1].span == node.span and forest[-1].first % (2 * node.span) == 0:
            left = forest.pop()
            node = Node(left.first, 2 * left.span, merge(left.summary, node.summary, size))
        forest.append(node)
    return forest


def finish(nodes: Iterable[Node], size: int) -> Summary:
    """The summary of all windows, given nodes that cover them in order."""
    summaries = [node.summary for node in reversed(grow(nodes, size))]
    return reduce(lambda right, left: merge(left, right, size), summaries)
