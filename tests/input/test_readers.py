"""One table gives one model and one prediction, whichever reader has brought it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import xgboost

from dask_boost import DaskXGBRegressor
from tests.support import assert_close

ROWS = 600
EPOCH = pd.Timestamp(0, tz="UTC")
pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("error:.*[Cc]olumn:UserWarning")]


def table(seed, has_blanks):
    """Returns an Arrow table, the numbers and categories that it stands for, and labels."""
    rng = np.random.default_rng(seed)

    def draw(count):
        return rng.integers(0, count, ROWS)

    days, minutes, waits = 19_000 + draw(40), 28_000_000 + 60 * draw(40), 1500 * draw(90)
    columns = {
        "flag": (draw(2), pa.bool_()),
        "count": (draw(30), rng.choice([pa.int8(), pa.uint16(), pa.int64()])),
        "price": (draw(200) / 4, rng.choice([pa.float32(), pa.float64(), pa.decimal128(8, 2)])),
        "day": (days.astype("i4"), pa.date32()),
        "when": (minutes * 60, pa.timestamp("s", rng.choice([None, "UTC", "Asia/Tokyo"]))),
        "wait": (waits, pa.duration("s")),
        "size<10": (np.array(["S", "M", "L"])[draw(3)], pa.string()),
    }
    arrays, clean = {}, {}
    for name, (values, kind) in columns.items():
        is_blank = (rng.random(ROWS) < 0.1 * has_blanks) & (name != "size<10")
        arrays[name] = pa.array(values, mask=is_blank).cast(kind)
        clean[name] = pd.Series(values * 86_400 if name == "day" else values).mask(is_blank)
    arrays["city"] = clean["city"] = np.repeat(["Lima", "Oslo", "Pune"], ROWS // 3)
    clean = pd.DataFrame(clean).astype({"size<10": "category", "city": "category"})
    ranks = clean.apply(lambda c: c.cat.codes if c.dtype == "category" else c).rank(pct=True)
    return pa.table(arrays), clean, np.sin(5 * ranks.fillna(2)).sum(axis=1).to_numpy()


@pytest.fixture(scope="module", params=[(0, True), (1, False)], ids=["blanks", "full"])
def files(request, tmp_path_factory):
    folder, (arrow, clean, y) = tmp_path_factory.mktemp("readers"), table(*request.param)
    pq.write_table(arrow, folder / "t.parquet", row_group_size=250)
    pq.write_to_dataset(arrow, folder / "hive", ["city"], use_threads=False)
    arrow.to_pandas(integer_object_nulls=True).to_csv(folder / "t.csv", index=False)
    nameless = clean.set_axis(list("abcdefgh"), axis=1)
    model = xgboost.XGBRegressor(n_estimators=8, enable_categorical=True).fit(nameless, y)
    return folder, y, model.predict(nameless)


READERS = {
    "pandas csv": lambda f: pd.read_csv(f / "t.csv"),
    "pandas csv with dates": lambda f: pd.read_csv(f / "t.csv", parse_dates=["day", "when"]),
    "pandas csv nullable": lambda f: pd.read_csv(f / "t.csv", dtype_backend="numpy_nullable"),
    "pandas parquet": lambda f: pd.read_parquet(f / "t.parquet"),
    "pandas parquet arrow": lambda f: pd.read_parquet(f / "t.parquet", dtype_backend="pyarrow"),
    "pandas hive": lambda f: pd.read_parquet(f / "hive"),
    "dask from pandas": lambda f: dd.from_pandas(pd.read_parquet(f / "t.parquet"), 7),
    "dask csv": lambda f: dd.read_csv(f / "t.csv", blocksize=9000),
    "dask csv arrow": lambda f: dd.read_csv(f / "t.csv", dtype_backend="pyarrow"),
    "dask parquet": lambda f: dd.read_parquet(f / "t.parquet", split_row_groups=True),
    "dask hive": lambda f: dd.read_parquet(f / "hive"),
    "arrow csv": lambda f: pyarrow.csv.read_csv(f / "t.csv"),
    "arrow parquet": lambda f: pq.read_table(f / "t.parquet"),
    "arrow hive": lambda f: pq.read_table(f / "hive"),
    "polars csv": lambda f: pl.read_csv(f / "t.csv"),
    "polars parquet": lambda f: pl.read_parquet(f / "t.parquet"),
    "polars hive": lambda f: pl.read_parquet(f / "hive", hive_partitioning=True),
}


@pytest.mark.parametrize("trained_on", READERS)
def test_any_reader_trains_the_same_model_which_predicts_from_any(client, files, trained_on):
    folder, y, expected = files
    model = DaskXGBRegressor(n_estimators=8).fit(READERS[trained_on](folder), y)
    # Each lazy reader is tried with some of the models, because it takes a round trip.
    lazy = [name for name in READERS if name.startswith("dask")]
    chosen = lazy[list(READERS).index(trained_on) % len(lazy)]
    for name in READERS.keys() - set(lazy) | {chosen}:
        assert_close(np.asarray(model.predict(READERS[name](folder))), expected)


@pytest.mark.parametrize(
    "days",
    [20_260_101 + np.arange(12), np.arange(12), pd.date_range("2026", periods=12).date],
    ids=["large", "from 0", "dates"],
)
def test_a_folders_name_predicts_alike_as_a_category_and_as_a_value(client, tmp_path, days):
    frame = pd.DataFrame({"x": np.arange(600) % 7, "day": days.repeat(50)})
    frame.to_parquet(tmp_path, partition_cols=["day"])
    readings = [pd.read_parquet(tmp_path), pl.read_parquet(tmp_path, hive_partitioning=True)]
    for reading in readings:
        model = DaskXGBRegressor(n_estimators=3).fit(reading, np.arange(600) // 50 % 3 * 9.0)
        one, *others = (
            np.asarray(model.predict(own)) for own in [*readings, dd.read_parquet(tmp_path)]
        )
        assert one.std() > 2
        for other in others:
            assert_close(np.sort(one), np.sort(other))
