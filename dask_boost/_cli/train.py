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
from dask_boost._cli.matrices import Roles, subset
from dask_boost._client.matrix import view_of
from dask_boost._client.params import as_dict, needing_raw_values
from dask_boost._files import Location
from dask_boost._input.columns import is_categorical, is_text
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
        target: str,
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
        self._roles, self._rounds = Roles(target, weight, query), rounds
        self._task = _checked_task(task, query, self._params.get("objective"))
        if self._task == "ranking":
            self._params.setdefault("objective", "rank:ndcg")
        if valid and valid_where:
            raise ClickException("Give --valid or --valid-where, not both.")
        split = [tables.split_condition("--valid-where", condition)[0] for condition in valid_where]
        named = [*self._roles.columns, *split, *(name for name in categorical if name not in drop)]
        table = tables.read(data, named, categorical, dropped=drop, categorical=categorical)
        self._table = table
        self._features = [n for n in table.columns if n not in (*self._roles.columns, *split)]
        if not self._features:
            raise click.ClickException(f"{data} has no columns left to learn from.")
        self._is_valid = tables.matching(table, "--valid-where", valid_where) if split else None
        text = [n for n, dtype in table.dtypes.items() if is_categorical(dtype) or is_text(dtype)]
        needed = [*self._roles.columns, *self._features]
        self._valid = None if valid is None else tables.read(valid, needed, text, others=False)

    def arguments(self, client: Client, say: Say) -> dict[str, Any]:
        """Return the keyword arguments that ``dask_boost.train`` and ``dask_boost.plan`` share."""
        if self._task is None:
            self._task, reason = infer_task(
                self._table[self._roles.target], self._params.get("objective")
            )
            say(f"The task is {self._task}, as {reason}. --task chooses another.")
        dtrain = self._matrix(client, self._table)
        dvalid = None if self._valid is None else self._matrix(client, self._valid)
        if self._is_valid is not None:
            dvalid = subset(dtrain, self._is_valid, "--valid-where")
            dtrain = subset(dtrain, self._is_valid.eq(False), "The rest of --valid-where")
        return {
            "params": self._params,
            "dtrain": dtrain,
            "num_boost_round": self._rounds,
            "working_set": self._working_set,
            "evals": [] if dvalid is None else [(dvalid, "valid")],
        }

    def _matrix(self, client: Client, table: dd.DataFrame) -> dask_boost.DaskDMatrix:
        is_raw = needing_raw_values(self._params)
        kind = dask_boost.DaskDMatrix if is_raw else dask_boost.DaskQuantileDMatrix
        matrix = kind(client, table[self._features], **self._roles.arguments(table))
        if self._task == "classification":
            view_of(matrix, "DATA").dataset.read_label_as_classes()
        return matrix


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
        found = dask_boost.plan(client, **job.arguments(client, say))
    click.echo(repr(found).removesuffix(f"\n{found.refusal}"))
    if found.refusal:
        raise click.ClickException(found.refusal)


def _checked_task(task: str | None, query: str | None, objective: str | None) -> str | None:
    """Return the task as far as the options tell. Queries mean ranking, unless they say more."""
    if task == "ranking" and not query:
        raise ClickException("Ranking needs each row's query. Give its column as --query.")
    is_ranking = query and (objective or "rank:").startswith("rank:")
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


def infer_task(target: dd.Series, objective: str | None) -> tuple[str, str]:
    """Return ``"classification"`` or ``"regression"``, and the reason as a clause for the user.

    The objective decides if there is one. Otherwise this reads the target's distinct values.
    """
    if objective:
        is_classes = objective.startswith(("binary:", "multi:"))
        return "classification" if is_classes else "regression", f"the objective is {objective}"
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
