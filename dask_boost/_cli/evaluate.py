"""Implements ``dask boost evaluate``."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import click
import pandas as pd

import dask_boost
from dask_boost._cli.cluster import Cluster
from dask_boost._cli.conditions import Conditions
from dask_boost._cli.data import Roles, check_has_label, for_model, selected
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
    missing: float | None,
    metrics: Sequence[str],
    by: Sequence[str],
    output: str | None,
) -> None:
    """Print a model's scores on ``data``, even under ``--quiet``, and save them to any output."""
    booster, roles = load_model(model), Roles(target, weight, query)
    conditions, by = Conditions("--where", where), list(dict.fromkeys(by))
    source = for_model(data, booster, roles, [*conditions.columns, *by])
    check_has_label(source)
    file = Location.of(output) if output else None
    if file:
        file.check_writable(is_model=False)
        file.warn_if_inside(data)
    with cluster.connect() as client:
        matrix = source.matrix(client, missing, binned=False)
        scores = dask_boost.evaluate(
            client,
            booster,
            selected(source, matrix, conditions),
            metrics=metrics,
            iteration_range=best_rounds(booster),
            by=source.columns(matrix)[by] if by else None,
        )
    if by:
        click.echo(scores.to_string(float_format="{:.6g}".format, sparsify=False))
        scores = {
            "by": {name: _listed(scores.index.get_level_values(name)) for name in by},
            "scores": scores.to_dict("list"),
        }
    else:
        for name, score in scores.items():
            click.echo(f"{name}: {score:.6g}")
    if file:
        file.write(as_json(scores))


def _listed(values: pd.Index) -> list[Any]:
    return [None if pd.isna(value) else value for value in values.tolist()]


def as_json(content: Any) -> bytes:
    """Return valid JSON, which has null for a number that is not finite, and dates as text."""
    plain = json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2).encode()
