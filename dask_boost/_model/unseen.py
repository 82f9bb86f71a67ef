"""Counts the values that are none of a model's categories, which is how drifted input shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dask_boost._model.schema import Schema

_LARGE_SHARE, _LEAST_ROWS = 0.1, 10
"""A column has drifted if both this share and this number of the rows are unseen in it."""
_EXAMPLES, _EXAMPLE_LENGTH = 3, 40


@dataclass
class _Column:
    known: tuple[str, ...]
    """Some of the model's categories."""
    rows: int = 0
    examples: Counter[str] = field(default_factory=Counter)
    """A few of the most frequent unseen values."""


@dataclass
class Unseen:
    """A tally of some rows, and of those among them whose category a model does not have."""

    rows: int = 0
    columns: dict[str, _Column] = field(default_factory=dict)
    """By how a message refers to each."""

    @classmethod
    def total(cls, parts: Iterable[Unseen]) -> Unseen:
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: Unseen) -> None:
        self.rows += other.rows
        for subject, column in other.columns.items():
            self._add(subject, column)

    def add_rows(self, rows: int) -> None:
        self.rows += rows

    def add_values(self, schema: Schema, position: int, counts: Mapping[str, int]) -> None:
        """Count values that the column at a position has in so many rows each."""
        known = schema.categories[position].names[:_EXAMPLES]
        self._add(schema.describe(position), _Column(known, sum(counts.values()), Counter(counts)))

    def warnings(self, which_rows: str) -> dict[str, str]:
        """Return a message for each column that has drifted. ``which_rows`` follows "of"."""
        least = max(_LEAST_ROWS, _LARGE_SHARE * self.rows)
        return {
            subject: (
                f"{subject} has categories that the model has not seen, in "
                f"{column.rows / self.rows:.0%} of {which_rows}. Examples are "
                f"{_listed(column.examples)}, where the model has {_listed(column.known)}. They "
                "count as missing. Spell them as in training, or train the model on such rows."
            )
            for subject, column in self.columns.items()
            if column.rows >= least
        }

    def _add(self, subject: str, more: _Column) -> None:
        column = self.columns.setdefault(subject, _Column(more.known))
        column.rows += more.rows
        column.examples = Counter(dict((column.examples + more.examples).most_common(_EXAMPLES)))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:_EXAMPLE_LENGTH]) for name in names) or "none"
