"""Implements ``dask boost evaluate``."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence

import click

import dask_boost
from dask_boost._cli import tables
from dask_boost._cli.cluster import Cluster
from dask_boost._cli.data import Roles, check_has_label, for_model, subset
from dask_boost._cli.predict import load_model
from dask_boost._files import Location
from dask_boost._prediction.request import best_rounds


def evaluate(
    cluster: Cluster,
    say: Callable[[str], None],
    data: str,
    model: str,
    target: str | None,
    weight: str | None,
    query: str | None,
    where: Sequence[str],
    metrics: Sequence[str],
    output: str | None,
) -> None:
    """Print a model's scores on ``data``, even under ``--quiet``, and save them to any output."""
    booster, roles = load_model(model), Roles(target, weight, query)
    others = [tables.split_condition("--where", condition)[0] for condition in where]
    source = for_model(data, booster, roles, others)
    check_has_label(source)
    file = Location.of(output) if output else None
    if file:
        file.check_writable(is_model=False)
        file.warn_if_inside(data)
    with cluster.connect() as client:
        matrix = source.matrix(client, binned=False)
        if where:
            matrix = subset(
                matrix, tables.matching(source.columns(matrix), "--where", where), "--where"
            )
        scores = dask_boost.evaluate(
            client, booster, matrix, metrics=metrics, iteration_range=best_rounds(booster)
        )
    for name, score in scores.items():
        click.echo(f"{name}: {score:.6g}")
    if file:
        finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        file.write(json.dumps(finite, indent=2).encode())
