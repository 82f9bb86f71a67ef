"""The columns a model is trained on, and how other data is brought into line with them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xgboost

from dask_boost.data.blocks import Block
from dask_boost.data.categories import Categories
from dask_boost.errors import DataError

CATEGORICAL = "c"
RECORD_ATTRIBUTE = "dask_boost"
RECORD_VERSION = 1


@dataclass(frozen=True)
class Schema:
    width: int
    names: tuple[str, ...] | None = None
    types: tuple[str, ...] | None = None
    categories: dict[int, Categories] = field(default_factory=dict)

    @classmethod
    def of(cls, booster: xgboost.Booster) -> Schema:
        names, types = booster.feature_names, booster.feature_types
        return cls(
            booster.num_features(),
            tuple(names) if names else None,
            tuple(types) if types else None,
            _recorded_categories(booster),
        )

    def record_on(self, booster: xgboost.Booster) -> None:
        """Keep the labels in an attribute: XGBoost 3.2 garbles non-ASCII ones in its own copy."""
        if self.categories:
            columns = [
                {"column": position, "labels": column.labels, "integer": column.integer}
                for position, column in self.categories.items()
            ]
            record = {"version": RECORD_VERSION, "categories": columns}
            booster.set_attr(**{RECORD_ATTRIBUTE: json.dumps(record)})

    def continued_on(self, data: Schema) -> Schema:
        """A model's columns for further training. The data fills in what the model lacks."""
        positions = self.positions_in(data.names, data.width) or range(self.width)
        types = self.types or (data.types and tuple(data.types[p] for p in positions))
        categories = self.categories or {
            ours: data.categories[p]
            for ours, p in enumerate(positions)
            if p in data.categories and ours in self.categorical_positions
        }
        return Schema(self.width, self.names or data.names, types, categories)

    @property
    def categorical_positions(self) -> list[int]:
        return [position for position, kind in enumerate(self.types or ()) if kind == CATEGORICAL]

    def describe(self, position: int) -> str:
        return f"Column {self.names[position]!r}" if self.names else f"Column {position}"

    def positions_in(self, names: Sequence[str] | None, width: int) -> list[int] | None:
        """Where our columns are among another table's, or None if they are in place."""
        if names is None or self.names is None:
            if width != self.width:
                raise DataError(
                    f"The data has {width} columns, but the model has {self.width} features. "
                    "Pass the columns it is trained on, in the same order."
                )
            return None
        if tuple(names) == self.names:
            return None
        found = {name: position for position, name in enumerate(names)}
        if absent := [name for name in self.names if name not in found]:
            raise DataError(
                f"The data lacks {len(absent)} of the columns the model is trained on: "
                f"{', '.join(map(repr, absent[:10]))}. Add or rename them, or predict by "
                "position with validate_features=False."
            )
        return [found[name] for name in self.names]

    def for_xgboost(self, values: np.ndarray) -> dict[str, Any]:
        """Arguments that hand encoded rows to XGBoost, with the labels its model should keep."""
        data: np.ndarray | pd.DataFrame = values
        if labelled := [p for p in self.categorical_positions if p in self.categories]:
            data = frame = pd.DataFrame(values, copy=False)
            for position in labelled:
                frame[position] = self.categories[position].as_pandas(values[:, position])
        return {
            "data": data,
            "feature_names": self.names and list(self.names),
            "feature_types": self.types and list(self.types),
        }


@dataclass(frozen=True)
class Encoder:
    """Gives one table's blocks the column order and category codes of a schema."""

    schema: Schema
    positions: list[int] | None = None
    from_frame: bool = False
    """An array can only hold a category as its code. In a frame a number is ambiguous."""

    def encode(self, block: Block) -> np.ndarray:
        values, labels = block.values, block.labels
        if self.positions is not None:
            values = values[:, self.positions]
            labels = {ours: labels[p] for ours, p in enumerate(self.positions) if p in labels}
        elif labels:
            values = values.copy(order="K")
        for position, used in labels.items():
            if position in self.schema.categories:
                categories = self.schema.categories[position]
                values[:, position] = categories.recode(values[:, position], used)
            elif used:
                raise self._mismatch(position, "text or categories", "numbers")
        if self.from_frame:
            for position in self.schema.categories.keys() - labels.keys():
                if not np.isnan(values[:, position]).all():
                    raise self._mismatch(position, "numbers", "categories")
        return values

    def _mismatch(self, position: int, found: str, expected: str) -> DataError:
        return DataError(
            f"{self.schema.describe(position)} holds {found}, but the model is trained on "
            f"{expected} there. Give it the dtype it has in training, with `astype`."
        )


def _recorded_categories(booster: xgboost.Booster) -> dict[int, Categories]:
    if (text := booster.attr(RECORD_ATTRIBUTE)) is not None:
        record = json.loads(text)
        if record["version"] > RECORD_VERSION:
            raise DataError("The model was written by a newer dask_boost. Upgrade to read it.")
        return {
            column["column"]: Categories(tuple(column["labels"]), column["integer"])
            for column in record["categories"]
        }
    if CATEGORICAL not in (booster.feature_types or ()):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    if stored.empty():
        return {}
    return {
        position: Categories.declared(pd.Index(labels.to_pylist()))
        for position, (_, labels) in enumerate(stored.to_arrow())
        if labels is not None
    }
