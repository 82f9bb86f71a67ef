"""The step of ``append``: reads new rows, and puts a matrix's blocks before them."""

from __future__ import annotations

from dataclasses import replace

from dask_boost._blocks.block import FEATURES, KEEP
from dask_boost._input.convert import column_name
from dask_boost._input.keep import joined_meta, keep_field, stored_like
from dask_boost._input.source import Field
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import Needs, find_or_read_blocks
from dask_boost._steps.load import load
from dask_boost._steps.transfer import finish_with_blocks
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import DataError


def matched(earlier: Dataset, new: Table) -> Table:
    """Return the new rows with a matrix's columns in its order, or raise if they have others."""
    table = earlier.table
    for name in table.stored_fields.keys() ^ new.stored_fields.keys():
        has, remedy = ("has", "Give") if name in table.stored_fields else ("has no", "Leave out")
        kept = f" It keeps {list(table.keep.meta.columns)}." if name == KEEP and table.keep else ""
        raise DataError(f"The matrix {has} {name}. {remedy} that of the new rows.{kept}")
    fields = {}
    for name, field in {**table.fields, FEATURES: earlier.source}.items():
        ordered = new.fields[name]
        if name == FEATURES or (field.width > 1 and field.is_frame and ordered.is_frame):
            ordered = _in_order_of(field, ordered)
        if ordered.converter.width != field.converter.width:
            raise DataError(
                f"{name} has {ordered.converter.width} columns in the new rows, and "
                f"{field.converter.width} in the matrix. Give the same columns."
            )
        given = ordered.converter
        converter = replace(field.converter, columns=given.columns, fill=given.fill)
        fields[name] = replace(ordered, converter=converter, column_names=field.column_names)
    keep = None
    if table.keep and new.keep:
        keep = keep_field(stored_like(table.keep, _in_order_of(table.keep, new.keep)))
        joined_meta(table.keep, keep)
    return Table(fields, table.feature_types, keep)


def _in_order_of(earlier: Field, new: Field) -> Field:
    name = earlier.converter.field
    ours, theirs = (field.converter.columns for field in (earlier, new))
    if earlier.is_frame != new.is_frame or (ours is None) != (theirs is None):
        raise DataError(
            f"{name} is another kind of collection in the new rows than in the matrix. Give a "
            "DataFrame after a DataFrame, and an array after an array."
        )
    if ours is None or theirs is None:
        return new
    wanted, found = list(map(column_name, ours)), list(map(column_name, theirs))
    for column in sorted(set(wanted) ^ set(found)):
        has, lacks = ("matrix", "new rows") if column in wanted else ("new rows", "matrix")
        raise DataError(
            f"{name} has the column {column!r} in the {has}, and not in the {lacks}. Give the "
            "same columns."
        )
    if len(found) > len(wanted):
        new.check_columns()  # This names the column that is there twice.
    return replace(new.select([found.index(column) for column in wanted]), selected=None)


def append(context: FitContext, grown: Dataset) -> Table:
    """Read the rows of ``grown``, and return a table of those of ``context.train`` and then these.

    The workers hold it under the id of ``grown``. They share the earlier blocks, and copy none.
    """
    attempt, earlier = context.attempt, context.train.dataset
    load(context)
    find_or_read_blocks(attempt, Needs.unsaved(earlier))
    if not grown.is_read:
        grown.follow(earlier.table)
    load(replace(context, train=View(grown)))
    if grown.table.features.converter.lists != earlier.table.features.converter.lists:
        raise DataError(
            "Some column holds lists in the new rows, and not in the matrix. Make a new matrix."
        )
    table = earlier.table.followed_by(grown.table)
    try:
        _ = table.schema
    except DataError as error:
        raise DataError(f"The new rows do not go with those of the matrix. {error}") from None
    keys = earlier.table.catalog.source.block_keys()
    attempt.call_claimed_workers(
        Call(BoostWorkerPlugin.share_blocks, earlier.table.id, table.id, keys)
    )
    finish_with_blocks(context, None)  # Or else its blocks would stay in RAM when these spill.
    return table
