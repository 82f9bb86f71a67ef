"""The line that a matrix shows of itself."""

from __future__ import annotations

from dask_boost._table.view import View


def summary_of(view: View) -> str:
    """Describe a matrix's shape and state in one line, without computing anything."""
    dataset = view.dataset
    if dataset.closed:
        return f"{dataset.source.width:,} columns, closed"
    table, held = view.table, dataset.held
    rows = view.known_count
    shape = f"{rows:,} rows" if rows else "uncounted rows"
    kind = "sparse columns" if table.is_read and table.is_sparse else "columns"
    if view.closed:
        state = "closed"
    elif held:
        state = "on the workers" if held.has_shards else "read"
    else:
        state = "not read"
    parts = [
        f"subset of {shape}" if view.is_subset else shape,
        f"{table.width:,} {kind}",
        *(f"with {name}" for name in table.side_widths),
        *([f"{table.keep.width:,} kept"] if table.keep else []),
        state,
    ]
    return ", ".join(parts)
