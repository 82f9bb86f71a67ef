"""Implements ``dask boost evaluate``."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence

import click

import dask_boost
from dask_boost._cli import tables
from dask_boost._cli.cluster import Cluster
from dask_boost._cli.matrices import Roles, subset
from dask_boost._cli.predict import load_model, read_for
from dask_boost._files import Location
from dask_boost._prediction.request import best_rounds


def evaluate(
    cluster: Cluster,
    say: Callable[[str], None],
    data: str,
    model: str,
    target: str,
    weight: str | None,
    query: str | None,
    where: Sequence[str],
    metrics: Sequence[str],
    output: str | None,
) -> None:
    """Print a model's scores on ``data``, even under ``--quiet``, and save them to any output."""
    booster, roles = load_model(model), Roles(target, weight, query)
    others = [
        *roles.columns,
        *(tables.split_condition("--where", condition)[0] for condition in where),
    ]
    table, features = read_for(booster, data, others)
    mask = tables.matching(table, "--where", where) if where else None
    file = Location.of(output) if output else None
    if file:
        file.check_writable(is_model=False)
        file.warn_if_inside(data)
    with cluster.connect() as client:
        matrix = dask_boost.DaskDMatrix(client, features, **roles.arguments(table))
        matrix = matrix if mask is None else subset(matrix, mask, "--where")
        scores = dask_boost.evaluate(
            client, booster, matrix, metrics=metrics, iteration_range=best_rounds(booster)
        )
    for name, score in scores.items():
        click.echo(f"{name}: {score:.6g}")
    if file:
        finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        file.write(json.dumps(finite, indent=2).encode())
