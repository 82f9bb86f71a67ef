"""Implements ``dask boost prepare``."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from click import ClickException

from dask_boost._cli.cluster import Cluster
from dask_boost._cli.data import ParquetData, Roles, with_all_features
from dask_boost._files import Location
from dask_boost._input.columns import is_categorical, may_hold_lists
from dask_boost._table.folder import replaceable_files


def prepare(
    cluster: Cluster,
    say: Callable[[str], None],
    data: str,
    output: str,
    target: str | None,
    weight: str | None,
    query: str | None,
    keep: Sequence[str],
    drop: Sequence[str],
    categorical: Sequence[str],
    missing: float | None,
) -> None:
    """Read Parquet once, and save it as a matrix."""
    source = with_all_features(data, Roles(target, weight, query), keep, drop, categorical)
    if not isinstance(source, ParquetData):
        raise ClickException(f"{data} is prepared already. Give it to the other commands as it is.")
    folder = Location.of(output)
    replaceable_files(folder)
    folder.warn_if_inside(data)
    # From the kept target, `train` tells the task and reads any classes exactly.
    kept = list(dict.fromkeys([*keep, *source.roles.columns]))
    with cluster.connect() as client:
        matrix = source.matrix(client, missing, binned=True, keep=kept)
        dtype = source.columns()[target].dtype if target else None
        if target and (is_categorical(dtype) or may_hold_lists(dtype)):
            matrix = source.with_classes(matrix)
        matrix.save(output)
        say(f"Saved {matrix.num_row():,} rows of {matrix.num_col():,} features to {output}.")
