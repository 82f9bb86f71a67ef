"""Parquet that is read in batches gives what Dask gives when it reads whole partitions."""

import contextlib
import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_boost._cli import tables
from dask_boost._cli.conditions import Conditions
from dask_boost._input.batches import ParquetSubgraph
from dask_boost._input.graph import inlined_subgraphs, partition_graph
from dask_boost._input.source import Field

ROWS = 1000
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.random(ROWS),
        "count": pd.array([*range(ROWS - 1), None], "Int64"),
        "city": RNG.choice(["Oslo", "Lima", None], ROWS),
        "kind": pd.Categorical(RNG.choice(list("abc"), ROWS), list("cba")),
        "day": pd.date_range("2020", periods=ROWS, tz="Europe/Oslo"),
        "year": np.arange(ROWS) % 2,
        "y": RNG.random(ROWS),
    }
)
WRITERS = {
    "pandas": lambda path: TABLE.to_parquet(path),
    "row groups": lambda path: TABLE.to_parquet(path, row_group_size=333),
    "named range": lambda path: TABLE.set_axis(pd.RangeIndex(-99, 901, name="id")).to_parquet(path),
    "range": lambda path: TABLE.set_axis(pd.RangeIndex(7, 2007, 2)).to_parquet(path),
    "stored index": lambda path: TABLE.set_index(RNG.permutation(ROWS)).to_parquet(path),
    "folders": lambda path: TABLE.to_parquet(path, partition_cols=["year"]),
    "files": lambda path: dd.from_pandas(TABLE, 9).to_parquet(path, write_index=False),
    "no metadata": lambda path: pq.write_table(pa.table(TABLE).replace_schema_metadata(), path),
}
STEPS = {
    "columns": lambda df: (df.drop(columns="y"), df.y),
    "arrays": lambda df: (df[["x"]].values, df.y.values),
    "row by row": lambda df: (
        df[df.x > 0.3].assign(z=lambda kept: kept.x * 2, month=lambda kept: kept.day.dt.month),
        (df[df.x > 0.3].y.fillna(0) > 0.5).astype(int),
    ),
}


def fillna(partition):
    return partition.fillna(partition.mean())


def subgraphs(*collections):
    graph, keys = partition_graph([Field.from_collection("data", c) for c in collections])
    return inlined_subgraphs(graph, list(zip(*keys, strict=True)))


def assert_batches_add_up(collections, reader_bytes, tmp_path):
    names = itertools.count()

    def scratch(nbytes):
        return contextlib.nullcontext(tmp_path / f"scratch-{next(names)}")

    for subgraph in subgraphs(*collections):
        parquet = ParquetSubgraph(subgraph, [])
        assert parquet.obstacle is None
        batches = [
            parts for parts, _ in parquet.batches(parquet.nbytes // 5, reader_bytes, scratch)
        ]
        assert len(batches) >= 5
        for parts, whole in zip(zip(*batches, strict=True), subgraph.run([])[0], strict=True):
            if isinstance(whole, np.ndarray):
                np.testing.assert_array_equal(np.concatenate(parts), whole)
                continue
            joined = pd.concat([pd.DataFrame(part).astype(object) for part in parts])
            expected = pd.DataFrame(whole).astype(object)
            pd.testing.assert_frame_equal(joined, expected, check_index_type=False)
    return next(names)


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"named range"}))  # Dask fails on that.
def test_dasks_reader(tmp_path, writer, steps):
    WRITERS[writer](path := tmp_path / "table.parquet")
    assert_batches_add_up(STEPS[steps](dd.read_parquet(path)), 2**30, tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_the_commands_reader_with_few_columns_at_a_time(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "table.parquet")
    df = tables.read(str(path), ["y", *["id"] * (writer == "named range")])
    mask = Conditions("--where", ["city=Oslo", "year=1", "year<9"]).mask(df)
    assert assert_batches_add_up((df.drop(columns="y"), df.y, mask), 5000, tmp_path) > 0


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda df: df.map_partitions(pd.DataFrame.rank), "rank"),
        (lambda df: df.map_partitions(fillna), "fillna"),
        (lambda df: df - df.mean(), "chunk"),
        (lambda df: df.to_dask_array(lengths=[ROWS])[:900], "getitem"),
        (lambda df: df.to_dask_array(lengths=[ROWS])[::-1, 0], "getitem"),
        (lambda df: df.astype({"x": str}), "astype"),
        (lambda df: dd.to_datetime(df.x), "operation"),
        (lambda df: df.assign(z=dd.from_pandas(TABLE.x, 1)), "assign"),
    ],
)
def test_a_step_that_needs_all_rows_is_an_obstacle(tmp_path, step, name):
    TABLE[["x", "y"]].to_parquet(path := tmp_path / "table.parquet")
    (subgraph,) = subgraphs(step(dd.read_parquet(path)))
    assert ParquetSubgraph(subgraph, []).obstacle == name


@pytest.mark.parametrize("writer", ["pandas", "folders", "stored index"])
def test_filters(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "table.parquet")
    df = dd.read_parquet(path, filters=[("year", "==", 1), ("x", "<", 0.5)])
    assert_batches_add_up([df[["y", "city"]]], 2**30, tmp_path)


@pytest.mark.parametrize("take", [lambda df: df, lambda df: df.values])
def test_what_arrows_file_system_reads_has_a_size_but_no_batches(tmp_path, take):
    TABLE.to_parquet(path := tmp_path / "table.parquet")
    (subgraph,) = subgraphs(take(dd.read_parquet(path, filesystem="arrow")[["x"]]))
    parquet = ParquetSubgraph(subgraph, [])
    assert parquet.nbytes >= 8 * ROWS
    assert "Arrow's file system" in parquet.obstacle


def test_repeated_text_counts_at_its_length(tmp_path):
    pd.DataFrame({"agent": ["x" * 700] * 60_000}).to_parquet(path := tmp_path / "table.parquet")
    (subgraph,) = subgraphs(dd.read_parquet(path))
    assert ParquetSubgraph(subgraph, []).nbytes == pytest.approx(700 * 60_000, rel=0.02)


def test_the_footer_tells_the_size_of_the_columns_that_are_read(tmp_path):
    pd.DataFrame(np.zeros((10_000, 8)), columns=list("abcdefgh")).to_parquet(tmp_path / "t.parquet")
    (subgraph,) = subgraphs(dd.read_parquet(tmp_path / "t.parquet")[["a", "b"]])
    assert ParquetSubgraph(subgraph, []).nbytes == 2 * 8 * 10_000
