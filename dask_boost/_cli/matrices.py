"""Makes matrices from the columns that a command's options name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
from click import ClickException

from dask_boost._client.matrix import DaskDMatrix, view_of


@dataclass(frozen=True)
class Roles:
    """The columns of a table that are not features."""

    target: str
    weight: str | None
    query: str | None

    def __post_init__(self) -> None:
        if len(set(self.columns)) < len(self.columns):
            raise ClickException("--target, --weight and --query each need a column of their own.")

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.target, self.weight, self.query) if name is not None]

    def arguments(self, table: dd.DataFrame) -> dict[str, Any]:
        """Return these columns as the keyword arguments of a matrix."""
        names = {"label": self.target, "weight": self.weight, "qid": self.query}
        return {argument: table[name] for argument, name in names.items() if name is not None}


def subset(matrix: DaskDMatrix, mask: dd.Series, option: str) -> DaskDMatrix:
    """Return ``matrix.subset(mask)``, whose errors name an option in place of the mask."""
    return matrix._with_rows(view_of(matrix, "DATA").subset(mask, option))
