"""Renumbers the parameters that name columns, for a fit that shows XGBoost only some."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_boost.data.narrowing import Narrowing
from dask_boost.data.schema import Schema


def narrowed(params: Mapping[str, Any], narrowing: Narrowing) -> dict[str, Any]:
    params = dict(params)
    if narrowing.kept is None:
        return params
    renumbering = {"monotone_constraints": _monotone, "interaction_constraints": _groups}
    for name, renumber in renumbering.items():
        if len(params.get(name, "")):
            try:
                params[name] = renumber(params[name], narrowing)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{name} cannot be used: {error}") from error
    return params


def _monotone(given: Any, narrowing: Narrowing) -> str:
    if isinstance(given, str):
        given = [int(sign) for sign in given.strip("()[] ").split(",") if sign.strip()]
    if isinstance(given, Mapping):
        signs = dict(zip(_positions(given, narrowing.schema), given.values(), strict=True))
    elif len(given) > narrowing.schema.width:
        raise ValueError(f"it has {len(given)} entries for {narrowing.schema.width} columns.")
    else:
        signs = dict(enumerate(given))
    return f"({','.join(str(int(signs.get(p, 0))) for p in narrowing.columns.tolist())})"


def _groups(given: Any, narrowing: Narrowing) -> str:
    groups = json.loads(given) if isinstance(given, str) else given
    kept = (np.isin(narrowing.columns, _positions(group, narrowing.schema)) for group in groups)
    return json.dumps([np.flatnonzero(group).tolist() for group in kept if group.any()])


def _positions(columns: Any, schema: Schema) -> list[int]:
    named = {name: position for position, name in enumerate(schema.names or ())}
    positions = [named.get(c, -1) if isinstance(c, str) else int(c) for c in columns]
    for column, position in zip(columns, positions, strict=True):
        if not 0 <= position < schema.width:
            raise ValueError(f"the data has no column {column!r}.")
    return positions
