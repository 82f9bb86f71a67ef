"""Converts what the client knows of a saved matrix to and from JSON and a table of arrays.

``docs/saved-matrices.md`` describes the format. Every key is spelt out here, so that renaming
something in the code cannot change what is stored. A change needs a new ``VERSION``.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_boost._binning.summary import Summary
from dask_boost._blocks.block import FEATURES, BlockKey
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import Queries
from dask_boost._input.catalog import BlockInfo, ColumnStats, LoadResult
from dask_boost._input.convert import column_name
from dask_boost._input.kinds import ColumnKinds, Contents
from dask_boost._input.moments import Moments
from dask_boost._input.outline import Outline
from dask_boost._model.categories import Categories
from dask_boost._table.cache import FeatureEncoding, Summaries
from dask_boost._table.table import Table

VERSION = 1
Record = dict[str, Any]
_OUTLINE = (
    *("container", "width", "columns", "dtypes", "names", "lists", "categorical", "missing"),
    *("enable_categorical", "as_classes"),
)
_MEASURES = ("rows", "words", "stored", "rare", "emptiest", "longest_row", "has_complete_row")


@dataclass(frozen=True)
class Saved:
    """All of a matrix that does not depend on the cluster."""

    table: Table
    summaries: Summaries | None
    feature_weights: np.ndarray | None
    binned: bool
    max_bin: int | None
    min_values_per_bin: int | None


def dump(saved: Saved) -> tuple[Record, pa.Table]:
    """Return a matrix's record, and its long arrays. ``blocks`` is in the catalog's order."""
    table, summaries = saved.table, saved.summaries
    result = table.catalog.source.result
    stats, queries = result.column_stats, result.queries
    arrays = {
        "filled": stats.filled,
        "well_filled": stats.well_filled,
        "with_gaps": stats.with_gaps,
    }
    if saved.feature_weights is not None:
        arrays["feature_weights"] = saved.feature_weights
    if queries:
        arrays |= {"query_hashes": queries.hashes, "query_sizes": queries.sizes}
    if summaries:
        arrays |= {
            "summary_offsets": summaries.summary.offsets,
            "summary_values": summaries.summary.values,
            "summary_weights": summaries.summary.weights,
            "value_counts": summaries.counts,
            "least_shares": summaries.least_shares,
        }
    outlines = {name: Outline.of(field) for name, field in table.fields.items()}
    record = {
        "rows": table.catalog.rows,
        "binned": saved.binned,
        "max_bin": saved.max_bin,
        "min_values_per_bin": saved.min_values_per_bin,
        "feature_types": table.feature_types,
        "fields": {name: _attributes(outline, _OUTLINE) for name, outline in outlines.items()},
        "is_shuffled": table.catalog.order.lineage.is_shuffled,
        "has_scattered_queries": bool(queries and queries.is_scattered),
        "classes": sorted(result.classes),
        "sparse_columns": stats.sparse_columns.edges,
        "absent_zeros": stats.absent_zeros.edges,
        "numeric": sorted(result.kinds.numeric),
        "contents": [_dump_contents(*item) for item in result.kinds.contents.items()],
        "summaries": summaries
        and {"max_bin": summaries.max_bin, "encoding": _digest(summaries.encoding)},
        "blocks": list(map(_dump_block, result.blocks)),
    }
    lists = {name: pa.LargeListArray.from_arrays([0, len(a)], a) for name, a in arrays.items()}
    return record, pa.table(lists)


def load(record: Record, long_arrays: pa.Table, kept_columns: pd.DataFrame | None) -> Saved:
    """Return the matrix that ``dump`` has described. Its table has no ``files`` yet."""
    arrays = {name: np.array(long_arrays[name][0].values) for name in long_arrays.column_names}
    blocks = list(map(load_block, record["blocks"]))
    queries = None
    if "query_hashes" in arrays:
        is_scattered = record["has_scattered_queries"]
        queries = Queries(arrays["query_hashes"], arrays["query_sizes"], is_scattered)
    result = LoadResult(
        blocks,
        ColumnKinds(dict(map(_load_contents, record["contents"])), frozenset(record["numeric"])),
        largest_partition=4 * max(b.words for b in blocks if b.key.field == FEATURES),
        column_stats=ColumnStats(
            ColumnSet(tuple(record["sparse_columns"])),
            ColumnSet(tuple(record["absent_zeros"])),
            arrays["filled"],
            arrays["well_filled"],
            arrays["with_gaps"],
        ),
        classes=frozenset(record["classes"]),
        queries=queries,
    )
    table = Table.from_outlines(
        {name: Outline(**outline) for name, outline in record["fields"].items()},
        record["feature_types"] and tuple(record["feature_types"]),
        kept_columns,
        result,
        is_shuffled=record["is_shuffled"],
    )
    saved = Saved(
        table,
        None,
        arrays.get("feature_weights"),
        record["binned"],
        record["max_bin"],
        record["min_values_per_bin"],
    )
    return replace(saved, summaries=_load_summaries(record["summaries"], arrays, table))


def _load_summaries(
    record: Record | None, arrays: Mapping[str, np.ndarray], table: Table
) -> Summaries | None:
    encoding = FeatureEncoding.of_schema(table)
    # A later release may read some column otherwise, and must then summarise again.
    if record is None or record["encoding"] != _digest(encoding):
        return None
    summary = Summary(*(arrays[f"summary_{name}"] for name in ("offsets", "values", "weights")))
    return Summaries(
        encoding, record["max_bin"], summary, arrays["value_counts"], arrays["least_shares"]
    )


def _digest(encoding: FeatureEncoding) -> str:
    """Return a hash of all that decides which numbers XGBoost is given."""
    schema = encoding.column_map.schema
    parts = [
        encoding.column_map.columns.tolist(),
        sorted((position, known.names) for position, known in schema.categories.items()),
        schema.missing_zeros.edges if schema.missing_zeros else [],
        sorted(schema.times.items()),
        sorted(schema.origins.items()),
    ]
    return hashlib.sha256(json.dumps(parts, default=int).encode()).hexdigest()[:32]


def _attributes(owner: object, names: tuple[str, ...]) -> Record:
    return {name: getattr(owner, name) for name in names}


def _dump_block(block: BlockInfo) -> Record:
    place = {"field": block.key.field, "partition": block.key.partition, "piece": block.key.piece}
    checksum = [f"{part:016x}" for part in (block.checksum.unordered, block.checksum.ordered)]
    return place | _attributes(block, _MEASURES) | {"checksum": checksum}


def load_block(record: Record) -> BlockInfo:
    unordered, ordered = (int(part, 16) for part in record["checksum"])
    return BlockInfo(
        BlockKey(record["field"], record["partition"], record["piece"], unordered ^ ordered),
        checksum=Checksum(record["rows"], unordered, ordered),
        **{name: record[name] for name in _MEASURES},
    )


def _dump_contents(position: int, contents: Contents) -> Record:
    categories = contents.categories
    return {
        "position": position,
        "label": column_name(contents.label),
        "categories": categories and _attributes(categories, ("names", "integer", "dtype")),
        "times": sorted(contents.times),
        "dates": contents.moments.seconds.tolist(),
    } | _attributes(contents, ("is_declared", "is_sample", "values", "distinct"))


def _load_contents(record: Record) -> tuple[int, Contents]:
    known = record["categories"]
    return record["position"], Contents(
        record["label"],
        known and Categories(tuple(known["names"]), known["integer"], known["dtype"]),
        record["is_declared"],
        record["is_sample"],
        frozenset(record["times"]),
        Moments(np.array(record["dates"], float)),
        record["values"],
        record["distinct"],
    )
