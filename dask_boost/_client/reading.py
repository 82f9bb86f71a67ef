"""The calls that work on a matrix's rows and train nothing: reading, saving and appending."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import xgboost
from distributed import Client

from dask_boost._client.runner import Runner
from dask_boost._files import Location
from dask_boost._planning.devices import DeviceRequest
from dask_boost._planning.job import ModelSpec
from dask_boost._protocol.events import Title
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.append import append, matched
from dask_boost._steps.choose import demand_to_read
from dask_boost._steps.context import FitContext, GivenModel
from dask_boost._steps.find_blocks import Needs, find_or_read_blocks
from dask_boost._steps.read import read
from dask_boost._steps.save import save
from dask_boost._steps.transfer import finish_with_blocks
from dask_boost._table.dataset import Dataset
from dask_boost._table.folder import saving_to
from dask_boost._table.lazy import LazyRows
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost.errors import DataError

T = TypeVar("T")

NO_TRAINING = ModelSpec(max_bin=2, max_depth=1, rounds=0)
"""What the steps that read are planned for."""


def find_rows(client: Client, matrix: View, fields: Sequence[str] = ()) -> None:
    """Read a matrix and any masks if need be, so that its rows are known.

    The blocks of these ``fields`` are then to be had without the source.
    """
    if not (matrix.is_known and (not fields or LazyRows(client, matrix, fields).are_complete)):
        _run(client, matrix, "read", lambda c: _read(replace(c, reads_features=False), fields))


def read_to_predict(
    client: Client, matrix: View, model: xgboost.Booster | None, fields: Sequence[str]
) -> None:
    """Read a matrix so that a model can predict it, and see to it that these fields are held."""

    def steps(context: FitContext) -> View:
        _read(replace(context, model=GivenModel(model) if model else None), fields)
        if not fields:
            finish_with_blocks(context, None)
        return matrix

    _run(client, matrix, "predict", steps)


def save_matrix(client: Client, matrix: View, path: str | os.PathLike[str]) -> None:
    """Save a whole matrix. Any blocks that it loses from now on are read from the files."""
    dataset, folder = matrix.dataset, folder_at(path)
    if dataset.ref:
        raise DataError("The matrix has the cuts of its ref, which would be lost. Leave ref unset.")
    max_bin = dataset.max_bin or (dataset.summaries or ModelSpec).max_bin
    model_spec = replace(NO_TRAINING, max_bin=max_bin)
    with saving_to(folder) as draft:
        saved = _run(
            client, matrix, "save", lambda c: save(replace(c, model_spec=model_spec), draft)
        )
    # Another thread's fit may have had to read the matrix again since.
    if dataset.is_read and dataset.table.id == saved.id:
        files = {key: replace(file, folder=folder) for key, file in saved.files.items()}
        dataset.use(replace(dataset.table, files=files))


def append_rows(client: Client, matrix: View, new_rows: Table) -> Dataset:
    """Return the state of a matrix that has the rows of a whole matrix, and then new ones."""
    grown = Dataset.like(matrix.dataset, matched(matrix.dataset, new_rows))

    def steps(context: FitContext) -> Dataset:
        grown.use_without_source(append(context, grown))
        grown.number_rows(context.session)
        return grown

    try:
        return _run(client, matrix, "append", steps)
    except BaseException:
        grown.free(wait=False)
        raise


def folder_at(path: str | os.PathLike[str]) -> Location:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"path is {path!r}. Give the path or URL of a folder.")
    return Location.of(path)


def _read(context: FitContext, fields: Sequence[str]) -> View:
    matrix = context.train
    read(context)
    names = [name for name in fields if name in matrix.dataset.table.stored_fields]
    if names:
        find_or_read_blocks(context.attempt, Needs.unsaved(matrix.dataset, names))
    return matrix


def _run(client: Client, matrix: View, title: str, steps: Callable[[FitContext], T]) -> T:
    def in_context(attempt: FitAttempt) -> T:
        return steps(FitContext(attempt, matrix, [], NO_TRAINING))

    device = DeviceRequest("cpu")
    demand = replace(demand_to_read([matrix]), most=None)  # There may be new rows or files.
    return Runner(client, [matrix.dataset], Title(title), device, demand=demand).run(in_context)
