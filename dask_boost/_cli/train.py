"""Implements ``dask boost train``, ``dask boost cv`` and ``dask boost plan``."""

from __future__ import annotations

import posixpath
from typing import Any, cast

import click
import pandas as pd

import dask_boost
from dask_boost._cli.cluster import Cluster
from dask_boost._cli.evaluate import as_json
from dask_boost._cli.job import Job, Say
from dask_boost._files import Location
from dask_boost._prediction.request import best_rounds

_DEFAULT_FOLDS = 5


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
    job = Job(**options)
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
        # Counted from the end, as the history lacks the rounds of a model that was continued.
        say(f"valid-{metric}: {values[last - booster.num_boosted_rounds()]:.5g}")
    say(f"Saved {model}, which predicts with {last + 1} rounds.")


def cv(
    cluster: Cluster,
    say: Say,
    folds: int | None,
    groups: str | None,
    fold_column: str | None,
    stratified: bool,
    seed: int,
    early_stopping: int | None,
    checkpoint: str | None,
    output: str | None,
    **options: Any,
) -> None:
    """Print the last round's scores, even under ``--quiet``, and save all rounds' to any output."""
    if fold_column and (folds or groups or stratified):
        raise click.ClickException(
            "--fold-column decides the folds. Leave out --folds, --groups and --stratified."
        )
    job = Job(**options, others=[name for name in (groups, fold_column) if name])
    file = Location.of(output) if output else None
    if file:
        file.check_writable(is_model=False)
        file.warn_if_inside(options["data"])
    with cluster.connect() as client:
        arguments = job.arguments(client, say)
        dtrain = arguments["dtrain"]
        found = dask_boost.cv(
            client,
            arguments["params"],
            dtrain,
            arguments["num_boost_round"],
            nfold=folds or _DEFAULT_FOLDS,
            stratified=stratified,
            seed=seed,
            early_stopping_rounds=early_stopping,
            checkpoint=checkpoint,
            workers=cluster.workers,
            groups=job.column(groups, dtrain) if groups else None,
            folds=job.column(fold_column, dtrain) if fold_column else None,
        )
    table = cast(pd.DataFrame, found)
    click.echo(f"rounds: {len(table)}")
    for name in (column.removesuffix("-mean") for column in table if column.endswith("-mean")):
        mean, deviation = table[[f"{name}-mean", f"{name}-std"]].iloc[-1]
        click.echo(f"{name}: {mean:.6g} +- {deviation:.2g}")
    if file:
        file.write(as_json(table.to_dict("list")))


def plan(cluster: Cluster, say: Say, **options: Any) -> None:
    """Print the plan, even under ``--quiet``, and fail with its refusal if the job does not fit."""
    job = Job(**options)
    with cluster.connect() as client:
        found = dask_boost.plan(client, **job.arguments(client, say), workers=cluster.workers)
    click.echo(repr(found).removesuffix(f"\n{found.refusal}"))
    if found.refusal:
        raise click.ClickException(found.refusal)
