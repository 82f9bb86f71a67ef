"""Sets of column numbers, stored as ranges so that they stay small for very wide tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class ColumnSet:
    """An immutable set of column numbers, stored as runs of consecutive ones."""

    edges: tuple[int, ...] = ()
    """The start and stop of each run of columns, in order."""

    @classmethod
    def first(cls, width: int) -> ColumnSet:
        """Return the set of the first ``width`` columns."""
        return cls((0, width))

    @classmethod
    def from_positions(cls, positions: Iterable[int]) -> ColumnSet:
        """Return the set of the given column numbers, in any order."""
        starts = np.fromiter(positions, np.int64)
        return cls(tuple(np.setxor1d(starts, starts + 1).tolist()))

    @classmethod
    def union(cls, parts: Iterable[ColumnSet]) -> ColumnSet:
        """Return the set of the columns that are in any of ``parts``."""
        result = cls()
        for part in set(parts):
            result = result._combine(part, np.logical_or)
        return result

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The ``(start, stop)`` of each run. ``stop`` itself is not in the set."""
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))

    @property
    def positions(self) -> np.ndarray:
        """Every column number in the set, in increasing order."""
        return np.concatenate([np.empty(0, int), *(np.arange(*run) for run in self.runs)])

    def holds(self, columns: ArrayLike) -> np.ndarray:
        """Return a mask of which of ``columns`` are in the set."""
        return np.searchsorted(np.array(self.edges, np.int64), columns, "right") % 2 == 1

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __sub__(self, other: ColumnSet) -> ColumnSet:
        return self._combine(other, lambda ours, theirs: ours & ~theirs)

    def _combine(self, other: ColumnSet, rule: Callable[..., np.ndarray]) -> ColumnSet:
        """Return the columns for which ``rule(is in self, is in other)`` is true."""
        edges = np.unique(np.array(self.edges + other.edges, np.int64))
        inside = rule(self.holds(edges), other.holds(edges))
        return ColumnSet(tuple(edges[np.diff(inside, prepend=False)].tolist()))
