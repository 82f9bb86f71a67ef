"""The ``DATA`` of a command, which is Parquet or a saved matrix, and the matrices made from it.

Both classes have the same attributes and methods. Making one checks all that can be checked without
a cluster.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.dataframe as dd
import numpy as np
import xgboost
from click import ClickException, MissingParameter
from distributed import Client

from dask_boost._cli import tables
from dask_boost._cli.conditions import Conditions
from dask_boost._client.matrix import DaskDMatrix, DaskQuantileDMatrix, matrix_of, view_of
from dask_boost._files import Location
from dask_boost._input.columns import is_categorical, is_text
from dask_boost._input.outline import Outline
from dask_boost._input.source import Field
from dask_boost._model.schema import Schema
from dask_boost._table.folder import is_saved_matrix, open_folder

_ROLES = ("label", "weight", "qid")
"""The field of a matrix that each of ``Roles`` becomes."""


@dataclass(frozen=True)
class Roles:
    """The columns of a table that are not features."""

    target: str | None = None
    weight: str | None = None
    query: str | None = None

    def __post_init__(self) -> None:
        if len(set(self.columns)) < len(self.columns):
            raise ClickException("--target, --weight and --query each need a column of their own.")

    @property
    def by_field(self) -> dict[str, str]:
        pairs = zip(_ROLES, (self.target, self.weight, self.query), strict=True)
        return {field: name for field, name in pairs if name is not None}

    @property
    def columns(self) -> list[str]:
        return list(self.by_field.values())


class ParquetData:
    """A table that the command reads."""

    def __init__(self, table: dd.DataFrame, roles: Roles, features: list[str]) -> None:
        self._table, self.roles, self.features = table, roles, features
        dtypes = table.dtypes.items()
        self.categorical = [n for n, dtype in dtypes if is_categorical(dtype) or is_text(dtype)]
        """The columns that other data must have as text too, even if they are folder names."""
        self.has_label, self.has_queries = roles.target is not None, roles.query is not None

    def matrix(
        self, client: Client, missing: float | None, *, binned: bool, keep: Sequence[str] = ()
    ) -> DaskDMatrix:
        fields: dict[str, Any] = {f: self._table[name] for f, name in self.roles.by_field.items()}
        fields |= {"keep": self._table[list(keep)]} if keep else {}
        kind = DaskQuantileDMatrix if binned else DaskDMatrix
        return kind(client, self._table[self.features], missing=missing, **fields)

    def to_predict(self, client: Client, missing: float | None) -> dd.DataFrame:
        return self._table[self.features]

    def columns(self, matrix: Any = None) -> dd.DataFrame:
        """Return the columns that options may name, for the rows of the matrix."""
        return self._table

    def target(self, matrix: DaskDMatrix) -> dd.Series | None:
        """Return the matrix's labels, or None if it has them as classes already."""
        return self._table[self.roles.target]

    def with_classes(self, matrix: DaskDMatrix) -> DaskDMatrix:
        """Return the matrix with its labels read as classes."""
        view_of(matrix, "DATA").read_label_as_classes()
        return matrix


class SavedData:
    """A saved matrix. Options may name its kept columns, and those that it was saved with."""

    def __init__(
        self, url: str, roles: Roles, others: Sequence[str] = (), unwanted: Collection[str] = ()
    ) -> None:
        self._url, self._saved = url, open_folder(Location.of(url))
        table = self._saved.table
        self._kept = list(table.keep.meta.columns) if table.keep else []
        saved_with = {field: _column_of(table.fields.get(field)) for field in _ROLES}
        self._replaced = {f: name for f, name in roles.by_field.items() if name != saved_with[f]}
        if "qid" in self._replaced:
            raise ClickException(f"{url} was not prepared with --query {roles.query}.")
        for name in [*self._replaced.values(), *others]:
            if name not in self._kept:
                raise ClickException(
                    f"{url} has not kept the column {name!r}, but only {self._kept}. Prepare it "
                    f"with --keep {name}."
                )
        self.roles = Roles(*(saved_with | roles.by_field).values())
        self._all_features = list(table.features.column_names or ())
        self.features = [name for name in self._all_features if name not in unwanted]
        if self._all_features and not self.features:
            raise _no_features(url)
        names = table.names or ()
        self.categorical = [names[p] for p in table.schema.categorical_positions if names]
        self.has_label = bool(roles.target or table.fields.keys() & {"label", "label_lower_bound"})
        self.has_queries = "qid" in table.fields

    def check_features(self, dropped: Sequence[str], categorical: Sequence[str]) -> None:
        """Raise unless the matrix agrees with ``--drop`` and ``--categorical``."""
        for name in set(dropped) - {*self._all_features, *self._kept}:
            raise ClickException(f"{self._url} has no column {name!r}.")
        for name in set(categorical) - {*self.categorical, *dropped}:
            raise ClickException(f"{self._url} was not prepared with --categorical {name}.")

    def matrix(self, client: Client, missing: float | None, *, binned: bool) -> DaskDMatrix:
        saved_with = self._saved.table.features.converter.missing
        if missing is not None and not np.array_equal(missing, saved_with, equal_nan=True):
            raise ClickException(f"{self._url} was not prepared with --missing {missing:g}.")
        whole = matrix_of(client, replace(self._saved, binned=binned))
        fields = {field: whole.kept[name] for field, name in self._replaced.items()}
        columns = None if self.features == self._all_features else self.features
        return whole.view(**fields, columns=columns) if fields or columns else whole

    def to_predict(self, client: Client, missing: float | None) -> DaskDMatrix:
        return self.matrix(client, missing, binned=False)

    def columns(self, matrix: Any) -> dd.DataFrame:
        return matrix.kept

    def target(self, matrix: DaskDMatrix) -> dd.Series | None:
        if view_of(matrix, "DATA").table.has_classes:
            return None
        if self.roles.target in self._kept:
            return matrix.kept[self.roles.target]
        return matrix._lazily("label")["label"]

    def with_classes(self, matrix: DaskDMatrix) -> DaskDMatrix:
        has_one_label = view_of(matrix, "DATA").table.side_widths.get("label") == 1
        target = self.target(matrix) if has_one_label else None
        if target is not None:
            matrix = matrix.view(label=target)
            view_of(matrix, "DATA").read_label_as_classes()
        return matrix


Data = ParquetData | SavedData


def with_all_features(
    url: str,
    roles: Roles,
    others: Sequence[str],
    dropped: Sequence[str],
    categorical: Sequence[str],
) -> Data:
    """Open data that has some ``others``, and whose further columns are all features."""
    unwanted = {*roles.columns, *others, *dropped}
    if is_saved_matrix(Location.of(url)):
        saved = SavedData(url, roles, others, unwanted)
        saved.check_features(dropped, categorical)
        return saved
    named = [*roles.columns, *others, *(name for name in categorical if name not in dropped)]
    table = tables.read(url, named, categorical, dropped=dropped, categorical=categorical)
    features = [name for name in table.columns if name not in unwanted]
    if not features:
        raise _no_features(url)
    return ParquetData(table, roles, features)


def with_features_of(url: str, training: Data) -> Data:
    """Open data to evaluate on while training on other data."""
    if is_saved_matrix(Location.of(url)):
        return SavedData(url, training.roles)
    needed = [*training.roles.columns, *training.features]
    table = tables.read(url, needed, training.categorical, others=False)
    return ParquetData(table, training.roles, training.features)


def for_model(
    url: str,
    booster: xgboost.Booster,
    roles: Roles,
    others: Sequence[str],
    dropped: Sequence[str] = (),
) -> Data:
    """Open data that has a model's columns, and some ``others``."""
    if is_saved_matrix(Location.of(url)):
        return SavedData(url, roles, others, dropped)
    schema, others = Schema.from_booster(booster), [*roles.columns, *others]
    names = schema.names or ()
    text = [names[position] for position in schema.categorical_positions if names]
    table = tables.read(url, others, text, features=names, others=not names, dropped=dropped)
    # A model without feature names matches columns by position, which the others would shift.
    return ParquetData(
        table, roles, [name for name in table.columns if names or name not in others]
    )


def check_has_label(data: Data) -> None:
    if not data.has_label:
        raise MissingParameter(param_type="option", param_hint="'--target'")


def selected(data: Data, matrix: DaskDMatrix, where: Conditions) -> DaskDMatrix:
    """Return the rows of a matrix that meet some conditions, which may be none."""
    return subset(matrix, where.mask(data.columns(matrix)), where.option) if where else matrix


def subset(matrix: DaskDMatrix, mask: dd.Series, option: str) -> DaskDMatrix:
    """Return ``matrix.subset(mask)``, whose errors name an option in place of the mask."""
    return matrix._with_view(view_of(matrix, "DATA").subset(mask, option))


def _column_of(field: Field | None) -> str | None:
    """Return the name of the one column that a field was made from, if it had one."""
    columns = Outline.of(field).columns if field else None
    return columns[0] if columns and len(columns) == 1 else None


def _no_features(url: str) -> ClickException:
    return ClickException(f"{url} has no columns left to learn from.")
