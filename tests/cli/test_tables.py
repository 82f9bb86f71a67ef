"""The files that other programs write, as the commands read them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from click import ClickException

from dask_boost._cli import tables

pytestmark = pytest.mark.in_process

FUEL = pa.array(["gas", "coal", None] * 50)
Y = pa.array([1.5, 6.5, 20.5] * 50)
DAYS = pa.array(np.array(["2011-05-01", "2016-08-01", "9999-12-31"] * 50, "datetime64[us]"))
FILES = {
    "unsigned dictionary": [FUEL.cast(pa.dictionary(pa.uint32(), pa.string()))],
    "bytes": [FUEL.cast(pa.binary())],
    "string_view": [FUEL.cast(pa.string_view())],
    "text and category": [FUEL, FUEL.dictionary_encode(), FUEL.cast(pa.large_string())],
    "null and category": [pa.nulls(0), FUEL.dictionary_encode()],
    "zones": [DAYS.cast(pa.timestamp("us", zone)) for zone in ("America/Lima", "UTC")],
}


@pytest.mark.parametrize("case", FILES)
def test_a_column_is_learnt_however_it_is_stored(command, tmp_path, case):
    (tmp_path / "t").mkdir()
    for number, column in enumerate(FILES[case]):
        pq.write_table(pa.table({"x": column, "y": Y[: len(column)]}), f"t/{number}.parquet")
    command("train t --target y --model m.json --rounds 1 -p eta=1 -p lambda=0")
    command("predict t --model m.json --output out --keep y --keep x")
    result = pq.read_table("out")
    assert result["prediction"].to_numpy() == pytest.approx(result["y"].to_numpy())


def test_classes_as_bytes_and_codes_as_categories(command, tmp_path):
    codes = ["01067", "80331", "20095"] * 50
    table = pa.table(
        {"zip": codes, "shop": [7, 8, 9] * 50, "y": FUEL.fill_null("oil").cast("binary")}
    )
    (tmp_path / "t/month=01").mkdir(parents=True)
    pq.write_table(table, "t/month=01/0.parquet")
    line = "train t --target y --model m.json --rounds 2"
    assert "'zip' holds text that looks like numbers" in command(line, fails=True)
    command(f"{line} --categorical zip --categorical shop")
    assert xgboost.Booster(model_file="m.json").feature_types == ["c", "c", "c"]
    command("predict t --model m.json --output out")
    assert pd.read_parquet("out").prediction[:3].tolist() == ["gas", "coal", "oil"]


def test_sparks_far_dates(tmp_path):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"x": DAYS}), tmp_path / "t", **options)
    assert pa.array(tables.read(str(tmp_path), []).compute(scheduler="sync").x) == DAYS


def test_a_range_counts_only_if_it_has_the_files_length(tmp_path):
    frame = pd.DataFrame({"x": np.arange(6.0), "city": list("ababab")}).rename_axis("id")
    frame.to_parquet(tmp_path / "whole")
    assert list(tables.read(f"{tmp_path}/whole", ["id"]).id.compute(scheduler="sync")) == [
        *range(6)
    ]
    frame.to_parquet(tmp_path / "split", partition_cols=["city"])
    with pytest.raises(ClickException, match="has no column 'id'"):
        tables.read(f"{tmp_path}/split", ["id"])


@pytest.mark.parametrize(
    ("log", "partition", "kind"),
    [
        ("_delta_log/0.json", "month=1", "Delta"),
        (".hoodie/hoodie.properties", "year=1/month=1", "Hudi"),
        ("metadata/v1.metadata.json", "data/month=1", "Iceberg"),
    ],
)
def test_no_part_of_a_table_with_a_log_is_read(tmp_path, log, partition, kind):
    for path in (log, f"{partition}/0.parquet"):
        (tmp_path / "t" / path).parent.mkdir(parents=True)
        pq.write_table(pa.table({"y": Y}), tmp_path / "t" / path)
    for path in ("", "t", f"t/{partition}", f"t/{partition}/*", f"t/{partition}/0.parquet"):
        with pytest.raises(ClickException, match=f"t is a table of {kind}"):
            tables.read(f"{tmp_path}/{path}", [])


def test_arrow_says_why_it_cannot_open_a_file(tmp_path):
    pq.write_table(pa.table({"y": Y}), file := tmp_path / "t")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ClickException, match=r"Arrow cannot open: .*footer") as caught:
        tables.read(str(file), [])
    assert "CSV" not in caught.value.message
