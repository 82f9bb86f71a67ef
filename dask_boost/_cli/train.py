"""Implements ``dask boost train`` and ``dask boost plan``."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import click
import dask
import dask.config
import dask.dataframe as dd
import pandas as pd
from click import ClickException
from distributed import Client
from pandas.api import types

import dask_boost
from dask_boost._cli import tables
from dask_boost._cli.cluster import Cluster
from dask_boost._cli.data import (
    Roles,
    check_has_label,
    subset,
    with_all_features,
    with_features_of,
)
from dask_boost._client.matrix import view_of
from dask_boost._client.params import as_dict, needing_raw_values
from dask_boost._files import Location
from dask_boost._planning.working_set import WorkingSet, checked_working_set
from dask_boost._prediction.request import best_rounds

Say = Callable[[str], None]
"""A function that prints a line for the user, or does nothing under ``--quiet``."""
_MOST_NUMBERED_CLASSES = 20
"""A target of whole numbers is taken for classes if it has at most this many distinct values."""


class _Job:
    """The data and parameters of a ``train`` or ``plan`` command.

    The constructor checks all that can be checked without a cluster.
    """

    def __init__(
        self,
        data: str,
        target: str | None,
        task: str | None,
        drop: Sequence[str],
        categorical: Sequence[str],
        params: Sequence[str],
        rounds: int,
        valid: str | None,
        valid_where: Sequence[str],
        weight: str | None,
        query: str | None,
        working_set: str | None,
    ) -> None:
        self._working_set = _working_set(working_set)
        self._params = as_dict(map(_parameter, params))
        self._rounds, self._valid_where = rounds, valid_where
        if valid and valid_where:
            raise ClickException("Give --valid or --valid-where, not both.")
        split = [tables.split_condition("--valid-where", condition)[0] for condition in valid_where]
        self._data = with_all_features(data, Roles(target, weight, query), split, drop, categorical)
        self._valid = None if valid is None else with_features_of(valid, self._data)
        for labelled in filter(None, (self._data, self._valid)):
            check_has_label(labelled)
        self._task = _checked_task(task, self._data.has_queries, self._params.get("objective"))
        if self._task == "ranking":
            self._params.setdefault("objective", "rank:ndcg")

    def arguments(self, client: Client, say: Say) -> dict[str, Any]:
        """Return the keyword arguments that ``dask_boost.train`` and ``dask_boost.plan`` share."""
        binned = not needing_raw_values(self._params)
        dtrain = self._data.matrix(client, binned=binned)
        dvalid = self._valid and self._valid.matrix(client, binned=binned)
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
        if self._valid_where:
            is_valid = tables.matching(
                self._data.columns(dtrain), "--valid-where", self._valid_where
            )
            dvalid = subset(dtrain, is_valid, "--valid-where")
            dtrain = subset(dtrain, is_valid.eq(False), "The rest of --valid-where")
        return {
            "params": self._params,
            "dtrain": dtrain,
            "num_boost_round": self._rounds,
            "working_set": self._working_set,
            "evals": [] if dvalid is None else [(dvalid, "valid")],
        }

    def _inferred_task(self, dtrain: dask_boost.DaskDMatrix) -> tuple[str, str]:
        """Return ``"classification"`` or ``"regression"``, and the reason as a clause."""
        objective = self._params.get("objective")
        if objective:
            is_classes = objective.startswith(("binary:", "multi:"))
            return "classification" if is_classes else "regression", f"the objective is {objective}"
        target = self._data.target(dtrain)
        return ("classification", "it was prepared so") if target is None else infer_task(target)


def train(
    cluster: Cluster,
    say: Say,
    model: str,
    early_stopping: int | None,
    checkpoint: str | None,
    report: str | None,
    **options: Any,
) -> None:
    """Train a model, save it and any report, and print a summary."""
    if early_stopping and not (options["valid"] or options["valid_where"]):
        raise click.ClickException(
            "--early-stopping needs data to evaluate on. Give --valid or --valid-where."
        )
    model_file, report_file = Location.of(model), Location.of(report) if report else None
    if report_file and posixpath.normpath(report_file.path) == posixpath.normpath(model_file.path):
        raise click.ClickException("--report and --model name the same file. Give each its own.")
    job = _Job(**options)
    for file in filter(None, (report_file, model_file)):
        file.check_writable(is_model=file is model_file)
        file.warn_if_inside(options["data"])
    with cluster.connect() as client:
        out = dask_boost.train(
            client,
            **job.arguments(client, say),
            early_stopping_rounds=early_stopping,
            checkpoint=checkpoint,
            workers=cluster.workers,
            verbose_eval=False,
        )
        booster = out["booster"]
        model_file.write(bytes(booster.save_raw("json" if model.endswith(".json") else "ubj")))
        if report_file:
            report_file.write(out["report"].to_json().encode())
    last = (best_rounds(booster)[1] or booster.num_boosted_rounds()) - 1
    say(repr(out["report"]).partition(" To predict with it")[0])  # The command does so by itself.
    for metric, values in out["history"].get("valid", {}).items():
        say(f"valid-{metric}: {values[last]:.5g}")
    say(f"Saved {model}, which predicts with {last + 1} rounds.")


def plan(cluster: Cluster, say: Say, **options: Any) -> None:
    """Print the plan, even under ``--quiet``, and fail with its refusal if the job does not fit."""
    job = _Job(**options)
    with cluster.connect() as client:
        found = dask_boost.plan(client, **job.arguments(client, say), workers=cluster.workers)
    click.echo(repr(found).removesuffix(f"\n{found.refusal}"))
    if found.refusal:
        raise click.ClickException(found.refusal)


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
        raise click.ClickException(f"--param is {text!r}. Give NAME=VALUE, such as max_depth=8.")
    return name.strip(), dask.config.interpret_value(value.strip())


def _working_set(text: str | None) -> WorkingSet:
    try:
        return checked_working_set(None if text is None else dask.config.interpret_value(text))
    except ValueError as error:
        raise click.ClickException(str(error).replace("working_set", "--working-set")) from None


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
