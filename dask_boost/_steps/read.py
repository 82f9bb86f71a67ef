"""The first step of any call: after it, the rows and columns of its matrices are known."""

from __future__ import annotations

from collections.abc import Sequence

from dask_boost._input.row_column import RowColumn
from dask_boost._steps.context import FitContext
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.group_queries import group_queries
from dask_boost._steps.load import load, select_rows


def read(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Load the matrices and any further ``columns``, and find the rows of each subset."""
    load(context, columns)
    group_queries(context)
    select_rows(context, columns)


def read_to_train(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Do as ``read``, with any ``ref`` too, and check that a new model can use the columns."""
    read(context, columns)
    if context.ref and not context.known_shard_format():
        reference = context.for_reference()
        read(reference)
        find_cuts(reference)
        read(context, columns)  # The columns of `ref` may call for reading them otherwise.
    if not (context.model or context.resumed):
        context.columns_view.check_columns_once()
