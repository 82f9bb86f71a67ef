"""Gives XGBoost the columns that it trains best on, and renumbers models to match.

Even an empty column costs XGBoost time and memory: in every histogram, and in every row that it
predicts. So a wide table's empty columns are left out. Gaps cost it too, and ``twins`` hides those.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xgboost

from dask_boost._blocks.block import Values
from dask_boost._model.model_json import (
    NO_CATEGORIES,
    NO_CONSTRAINTS,
    Document,
    edit_right_categories,
    from_document,
    is_split,
    model_document,
    tree_model,
    tree_params,
    with_other_columns,
)
from dask_boost._model.schema import Schema
from dask_boost._model.twins import Twins
from dask_boost.errors import DataError


@dataclass(frozen=True, eq=False)
class ColumnMap:
    """Maps the columns of a schema to the subset of them that XGBoost sees.

    A *position* is a column's number in the schema. A *column* is its number as XGBoost sees it.
    """

    schema: Schema
    kept: np.ndarray | None = None
    """The positions that XGBoost sees, increasing. None leaves columns and model as they are."""
    twins: Twins | None = None
    """How the shards hide the gaps in those columns. Only the shards, and a booster while it trains
    on them, have the twins. All other rows and models have the columns of ``kept``."""

    @classmethod
    def keeping(cls, schema: Schema, *positions: Any) -> ColumnMap:
        """Return a map that keeps the given sequences of positions, and all categorical columns.

        If that is nothing it keeps position 0, because XGBoost needs at least one column.
        """
        parts = (*positions, schema.categorical_positions, list(schema.categories))
        kept = np.unique(np.concatenate([np.asarray(part, np.int32) for part in parts]))
        return cls(schema, kept if len(kept) else np.zeros(1, np.int32))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ColumnMap)
            and (self.schema, self.twins) == (other.schema, other.twins)
            and np.array_equal(self.kept, other.kept)  # type: ignore[arg-type]
        )

    @cached_property
    def columns(self) -> np.ndarray:
        """The position of each column that XGBoost sees."""
        return np.arange(self.schema.width) if self.kept is None else self.kept

    @property
    def width(self) -> int:
        """The number of columns that XGBoost sees."""
        return self.schema.width if self.kept is None else len(self.kept)

    @cached_property
    def shard_positions(self) -> np.ndarray:
        """The position of each column of a shard. Twins have the same."""
        return self.columns[self.twins.sources] if self.twins else self.columns

    @cached_property
    def of_shards(self) -> ColumnMap:
        """A map whose columns are those of a shard, in which twins are unrelated."""
        if not self.twins:
            return self
        schema = self.schema.select(self.shard_positions.tolist())
        return ColumnMap(replace(schema, names=None))

    def column_of(self, position: int) -> int:
        """Return XGBoost's column number for a position, which must be one that is kept."""
        return int(np.searchsorted(self.columns, position))

    @property
    def categorical_columns(self) -> list[int]:
        """XGBoost's column numbers for the categorical columns."""
        return list(map(self.column_of, self.schema.categorical_positions))

    @cached_property
    def types(self) -> list[str] | None:
        """The ``feature_types`` of the columns that XGBoost sees, or None if it needs none."""
        types = self.schema.types
        # XGBoost copies the list in every round, and only categorical columns need it.
        if types is None or not (self.kept is None or self.schema.categorical_positions):
            return None
        return [types[position] for position in self.columns]

    def for_xgboost(self, values: Values) -> dict[str, Any]:
        """Return the ``DMatrix`` keyword arguments that pass encoded rows to XGBoost."""
        if self.twins:
            of_bare_codes = replace(self.of_shards.schema, categories={})
            return of_bare_codes.for_xgboost(self.twins.filled(values))
        if self.kept is None:
            return self.schema.for_xgboost(values)
        return {"data": values, "feature_types": self.types}

    def narrow(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return a full-width model renumbered to the kept columns. ``widen`` is the reverse."""
        if self.kept is None:
            return booster
        return _renumbered(booster, self.width, self._columns_of, NO_CATEGORIES)

    def for_shards(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return a narrow model with the columns of the shards, for it to train on them."""
        return self.twins.for_shards(booster) if self.twins else booster

    def with_new_categories(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return a full-width model that has all of the schema's categories.

        To its trees, those that it lacked were missing values. They still go where those do.
        """
        known, wanted = Schema.from_booster(booster).categories, self.schema.categories
        added = {
            position: range(len(categories.names), len(wanted[position].names))
            for position, categories in known.items()
            if len(wanted[position].names) > len(categories.names)
        }
        if not added:
            return booster
        document = model_document(booster)
        model = tree_model(document)
        if "trees" in model:
            model["cats"] = self.stored_categories
        for tree in model.get("trees", ()):
            _send_with_missing(tree, added)
        result = from_document(document, like=booster)
        self.schema.record_on(result)
        return result

    def used_by(self, booster: xgboost.Booster) -> tuple[ColumnMap, xgboost.Booster]:
        """Return a map of only the columns that a narrow model splits on, and the model for it."""
        used = ColumnMap.keeping(self.schema, self.columns[split_positions(booster)])
        return used, _renumbered(
            booster,
            used.width,
            lambda columns: used._columns_of(self.columns[columns]),
            NO_CATEGORIES,
        )

    def _columns_of(self, positions: np.ndarray) -> np.ndarray:
        columns = self.columns.searchsorted(positions.astype(np.int32)).clip(max=self.width - 1)
        if (self.columns[columns] != positions).any():
            raise DataError(
                "A callback returned a model that splits on columns which are empty in the "
                "training data. Pass that model as xgb_model."
            )
        return columns

    def widen(self, booster: xgboost.Booster, constraints: Mapping[str, Any]) -> xgboost.Booster:
        """Return the model as if XGBoost had seen all the columns, with ``constraints`` on them."""
        if self.kept is None:
            return booster
        wide = _renumbered(booster, self.schema.width, self.kept.take, self.stored_categories)
        wide.feature_names = self.schema.feature_names
        wide.feature_types = self.schema.types and list(self.schema.types)
        with xgboost.config_context(verbosity=0):  # It would warn that some are unused.
            wide = xgboost.Booster(dict(constraints), model_file=wide)
            wide.num_features()  # Makes XGBoost apply the constraints now.
        return wide

    @cached_property
    def stored_categories(self) -> Document:
        """The schema's category names, in the form that XGBoost stores in a model's JSON.

        XGBoost takes category names only from frames, so this trains a model on a frame of one row
        and copies them from it.
        """
        if not self.schema.categories:
            return NO_CATEGORIES
        row = self.schema.for_xgboost(np.zeros((1, self.schema.width), np.float32))
        matrix = xgboost.DMatrix(**row, label=[0], enable_categorical=True, nthread=1)
        # Not with `xgboost.train`, of which MLflow's autologging would make a run.
        booster = xgboost.Booster({"nthread": 1}, [matrix])
        booster.update(matrix, 0)
        return tree_model(model_document(booster))["cats"]


def first_round_on_one_column(booster: xgboost.Booster) -> xgboost.Booster:
    """Return a tiny model with a tree model's settings, whose splits are all on column 0."""
    first = booster[:1] if booster.num_boosted_rounds() else booster
    return _renumbered(first, 1, np.zeros_like, NO_CATEGORIES)


def thresholds(booster: xgboost.Booster) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and the value of each split in a model's trees, as two arrays."""
    trees = tree_model(model_document(booster)).get("trees", ())

    def of_splits(name: str, dtype: type) -> np.ndarray:
        parts = [np.array(tree[name], dtype)[is_split(tree)] for tree in trees]
        return np.concatenate([np.empty(0, dtype), *parts])

    return of_splits("split_indices", int), of_splits("split_conditions", np.float32)


def split_positions(booster: xgboost.Booster) -> np.ndarray:
    """Return the distinct columns that a model's trees split on, in increasing order."""
    return np.unique(thresholds(booster)[0])


def constraints_in(booster: xgboost.Booster) -> dict[str, str]:
    """Return the monotone and interaction constraints that are set on a model, by parameter."""
    params = tree_params(json.loads(booster.save_config()))
    return {
        name: params[name]
        for name, unset in NO_CONSTRAINTS.items()
        if params.get(name, unset) != unset
    }


def _renumbered(
    booster: xgboost.Booster,
    width: int,
    renumber: Callable[[np.ndarray], np.ndarray],
    categories: Document,
) -> xgboost.Booster:
    """Do as ``with_other_columns``, passing the columns of the splits through ``renumber``."""

    def edit(tree: Document) -> None:
        columns, splits = np.array(tree["split_indices"]), is_split(tree)
        columns[splits] = renumber(columns[splits])
        tree["split_indices"] = columns.tolist()

    return with_other_columns(booster, width, edit, categories)


def _send_with_missing(tree: Document, codes: Mapping[int, range]) -> None:
    """Have each column's ``codes`` take the default branch."""

    def edit(node: int, right: list[int]) -> list[int]:
        added = () if tree["default_left"][node] else codes.get(tree["split_indices"][node], ())
        return sorted({*right, *added})

    edit_right_categories(tree, edit)
