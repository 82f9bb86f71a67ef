"""The data, the task and the parameters of a command that trains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.config
import dask.dataframe as dd
import pandas as pd
import xgboost
from click import ClickException
from distributed import Client
from pandas.api import types

import dask_boost
from dask_boost._cli.conditions import Conditions
from dask_boost._cli.data import (
    Roles,
    check_has_label,
    for_model,
    selected,
    subset,
    with_all_features,
    with_features_of,
)
from dask_boost._cli.predict import load_model
from dask_boost._client.matrix import view_of
from dask_boost._client.params import as_dict, may_be_binned, settings_of
from dask_boost._model.classes import Classes
from dask_boost._model.model_json import first_rounds
from dask_boost._model.schema import Schema
from dask_boost._planning.working_set import WorkingSet, checked_working_set
from dask_boost._prediction.request import best_rounds

Say = Callable[[str], None]
"""A function that prints a line for the user, or does nothing under ``--quiet``."""
_MOST_NUMBERED_CLASSES = 20
"""A target of whole numbers is taken for classes if it has at most this many distinct values."""


class Job:
    """The data and parameters of a ``train``, ``cv`` or ``plan`` command.

    The constructor checks all that can be checked without a cluster. ``others`` are further columns
    that the command's own options name.
    """

    def __init__(
        self,
        data: str,
        target: str | None,
        task: str | None,
        drop: Sequence[str],
        categorical: Sequence[str],
        missing: float | None,
        params: Sequence[str],
        rounds: int,
        where: Sequence[str],
        weight: str | None,
        query: str | None,
        valid: str | None = None,
        valid_where: Sequence[str] = (),
        working_set: str | None = None,
        continue_from: str | None = None,
        others: Sequence[str] = (),
    ) -> None:
        self._working_set = _working_set(working_set)
        self._params = as_dict(map(_parameter, params))
        self._rounds, self._missing = rounds, missing
        if valid and valid_where:
            raise ClickException("Give --valid or --valid-where, not both.")
        self._where = Conditions("--where", where)
        self._valid_where = Conditions("--valid-where", valid_where)
        others = [*others, *self._where.columns, *self._valid_where.columns]
        roles, self._valid = Roles(target, weight, query), None
        self._model = _as_it_predicts(load_model(continue_from)) if continue_from else None
        if self._model:
            _check_same_columns(self._model, [*drop, *roles.columns], categorical)
            self._data = for_model(data, self._model, roles, others, drop)
            self._valid = for_model(valid, self._model, self._data.roles, ()) if valid else None
        else:
            self._data = with_all_features(data, roles, others, drop, categorical)
            self._valid = with_features_of(valid, self._data) if valid else None
        for labelled in filter(None, (self._data, self._valid)):
            check_has_label(labelled)
        inherited = settings_of(self._model) if self._model else {}
        self._objective = (inherited | self._params).get("objective")
        self._task = _checked_task(task, self._data.has_queries, self._objective)
        if self._task == "ranking" and not self._objective:
            self._params["objective"] = "rank:ndcg"

    def column(self, name: str, matrix: dask_boost.DaskDMatrix) -> dd.Series:
        """Return one of ``others``, for the matrix that ``arguments`` gave."""
        return self._data.columns(matrix)[name]

    def arguments(self, client: Client, say: Say) -> dict[str, Any]:
        """Return the keyword arguments that ``dask_boost.train`` and ``dask_boost.plan`` share."""
        binned = may_be_binned(self._params, self._model)
        dtrain = self._data.matrix(client, self._missing, binned=binned)
        dvalid = self._valid and self._valid.matrix(client, self._missing, binned=binned)
        if self._task is None:
            self._task, reason = self._inferred_task(dtrain)
            say(f"The task is {self._task}, as {reason}. --task chooses another.")
        if self._task == "classification":
            dtrain = self._data.with_classes(dtrain)
            dvalid = self._valid and dvalid and self._valid.with_classes(dvalid)
        elif view_of(dtrain, "DATA").table.has_classes:
            raise ClickException(
                f"The target was prepared as classes. For {self._task}, store it as numbers."
            )
        dtrain = selected(self._data, dtrain, self._where)
        if self._valid_where:
            is_valid = self._valid_where.mask(self._data.columns(dtrain))
            dvalid = subset(dtrain, is_valid, "--valid-where")
            dtrain = subset(dtrain, is_valid.eq(False), "The rest of --valid-where")
        return {
            "params": self._params,
            "dtrain": dtrain,
            "num_boost_round": self._rounds,
            "xgb_model": self._model,
            "working_set": self._working_set,
            "evals": [] if dvalid is None else [(dvalid, "valid")],
        }

    def _inferred_task(self, dtrain: dask_boost.DaskDMatrix) -> tuple[str, str]:
        """Return ``"classification"`` or ``"regression"``, and the reason as a clause."""
        objective = self._objective
        if self._model and Classes.recorded_on(self._model):
            return "classification", "the model has classes"
        if objective:
            is_classes = objective.startswith(("binary:", "multi:"))
            return "classification" if is_classes else "regression", f"the objective is {objective}"
        target = self._data.target(dtrain)
        return ("classification", "it was prepared so") if target is None else infer_task(target)


def _as_it_predicts(booster: xgboost.Booster) -> xgboost.Booster:
    """Return a model without the rounds after its best, which the commands do not predict with."""
    _, stop = best_rounds(booster)
    return first_rounds(booster, stop)


def _check_same_columns(
    booster: xgboost.Booster, unwanted: Sequence[str], categorical: Sequence[str]
) -> None:
    """Raise if the options ask for other features than a model that is continued has."""
    schema = Schema.from_booster(booster)
    for position, name in enumerate(schema.names or ()):
        if name in unwanted:
            raise ClickException(
                f"{name!r} is a feature of the model to continue, and stays one. To do without "
                "it, train a new model."
            )
        if name in categorical and position not in schema.categorical_positions:
            raise ClickException(
                f"The model to continue has no categories in {name!r}. Leave out --categorical, or "
                "train a new model."
            )


def _checked_task(task: str | None, has_queries: bool, objective: str | None) -> str | None:
    """Return the task as far as the options tell. Queries mean ranking, unless they say more."""
    if task == "ranking" and not has_queries:
        raise ClickException("Ranking needs each row's query. Give its column as --query.")
    is_ranking = has_queries and (objective or "rank:").startswith("rank:")
    return task or ("ranking" if is_ranking else None)


def _parameter(text: str) -> tuple[str, Any]:
    """Parse one ``--param NAME=VALUE``, reading the value as a Python literal if it is one."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ClickException(f"--param is {text!r}. Give NAME=VALUE, such as max_depth=8.")
    return name.strip(), dask.config.interpret_value(value.strip())


def _working_set(text: str | None) -> WorkingSet:
    try:
        return checked_working_set(None if text is None else dask.config.interpret_value(text))
    except ValueError as error:
        raise ClickException(str(error).replace("working_set", "--working-set")) from None


def infer_task(target: dd.Series) -> tuple[str, str]:
    """Return the task that a target's distinct values suggest, and the reason as a clause."""
    name = repr(target.name)
    found = dask.compute(*map(dask.delayed(_distinct), target.to_delayed()))
    values = _distinct(pd.concat(found))
    kind, is_few = types.infer_dtype(values), len(values) <= _MOST_NUMBERED_CLASSES
    if kind == "boolean":
        return "classification", f"{name} is true or false"
    if kind in ("string", "bytes"):
        if not is_few and pd.to_numeric(values, errors="coerce").notna().all():
            raise ClickException(
                f"{name} holds numbers as text. Store it as numbers, or if they are classes, give "
                "--task classification."
            )
        return "classification", f"{name} holds text"
    is_number = kind in ("integer", "floating", "mixed-integer-float", "decimal")
    if is_number and is_few and all(float(value).is_integer() for value in values):
        return "classification", f"{name} holds only {len(values)} whole numbers"
    return "regression", f"{name} holds quantities"


def _distinct(column: pd.Series) -> pd.Series:
    """Return a column's distinct values, but only enough to tell whether there are too many."""
    values = column.dropna().drop_duplicates().iloc[: _MOST_NUMBERED_CLASSES + 1]
    return pd.Series(values.tolist(), dtype=object)
