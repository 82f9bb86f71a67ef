import json
import sys

import dask.dataframe as dd
import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from click import ClickException
from sklearn.metrics import roc_auc_score

import dask_boost
from dask_boost._cli import tables
from dask_boost._cli.conditions import Conditions
from tests.cli.conftest import TABLE, write
from tests.support import assert_close, assert_same_model, oracle

FEATURES = list("abcdef")
DATED = TABLE.assign(date=pd.Timestamp("2026-05-01") + pd.to_timedelta(TABLE.index // 10, "D"))


def load(path):
    return xgboost.Booster(model_file=path)


@pytest.mark.parametrize("data", ["dated", "prepared"])
def test_next_months_rows_continue_the_best_rounds(command, tmp_path, data):
    write(DATED.assign(f=DATED.f.mask(DATED.index % 4 == 0, -999)), tmp_path / "dated")
    if data == "prepared":
        command("prepare dated --target y --keep date --missing -999 --output prepared")
        error = command("train prepared --missing 0 --model m", fails=True)
        assert "not prepared with --missing 0" in error
    line = f"train {data} --target y -p max_depth=3 -p eta=1 --model m.json"
    options = "--where date<2026-07-01 --valid-where date>=2026-06-01 --early-stopping 2"
    command(f"{line} {options} --missing -999")
    first = load("m.json")
    assert first.best_iteration + 3 == first.num_boosted_rounds()
    rows, month = DATED[FEATURES].assign(f=DATED.f.mask(DATED.index % 4 == 0)), DATED.date.dt.month
    errors = (first[: first.best_iteration + 1].inplace_predict(rows) - DATED.y)[month == 6]
    assert_close(first.best_score, np.sqrt(np.mean(errors**2)))

    command(f"{line} --where date>=2026-07-01 --continue-from m.json --rounds 2")
    second, best = load("m.json"), first[: first.best_iteration + 1]
    july = xgboost.DMatrix(rows[month == 7], DATED.y[month == 7])
    expected = xgboost.train({"max_depth": 3, "eta": 1}, july, 2, xgb_model=best)
    assert_same_model(second, expected, rows[month == 7])
    assert second.attr("best_iteration") is None

    for stopping in ("", "--early-stopping 2"):
        options = f"--valid-where date>=2026-07-01 --continue-from m.json --rounds 9 {stopping}"
        printed = command(f"{line} {options}").partition("valid-rmse: ")[2].split()[0]
        scored = command(f"evaluate {data} --target y --model m.json --where date>=2026-07-01")
        assert_close(float(printed), float(scored.split()[-1]))


def test_a_classifier_is_cross_validated_continued_and_scored_by_group(command, tmp_path):
    shops = np.array(["north", "south", None])[TABLE.index % 3]
    table = TABLE.assign(y=np.where(TABLE.y + 2 * TABLE.c > 0, "yes", "no"), shop=shops)
    write(table, tmp_path / "shops")
    line = "shops --target y --drop shop -p eval_metric=auc --rounds 3"
    assert "test-auc: 0.9" in command(f"cv {line} --stratified --folds 2 --quiet")
    command(f"train {line} --model m")
    assert "the model has classes" in command(f"train {line} --continue-from m --model m")
    output = command("evaluate shops --target y --model m --metric auc --by shop --output s.json")
    table["p"] = load("m").inplace_predict(table[FEATURES])
    groups = table.groupby("shop", dropna=False)
    expected = [roc_auc_score(rows.y == "yes", rows.p) for _, rows in groups]
    saved = json.loads((tmp_path / "s.json").read_text())
    assert saved["by"] == {"shop": ["north", "south", None]}
    assert_close(saved["scores"]["auc"], expected)
    assert output.splitlines()[2].split() == ["north", f"{expected[0]:.6g}", "300", "300"]


@pytest.mark.parametrize("option", ["--groups", "--fold-column"])
def test_cv_gives_the_librarys_table(command, client, tmp_path, option):
    table = TABLE.assign(k=TABLE.index % 6)
    write(table, tmp_path / "keyed")
    line = f"cv keyed --target y {option} k --where k<5 --rounds 3 --output cv.json --seed 2"
    output = command(line)
    lazy = dd.from_pandas(table, 2)
    data = dask_boost.DaskQuantileDMatrix(client, lazy[FEATURES], lazy.y).subset(lazy.k < 5)
    folds = {"groups" if option == "--groups" else "folds": lazy.k}
    expected = dask_boost.cv(client, {}, data, 3, nfold=5, seed=2, **folds)
    assert_close(pd.read_json("cv.json"), expected)
    assert f"rounds: 3\ntrain-rmse: {expected.iloc[-1, 0]:.4g}"[:-1] in output


def test_a_delta_table_is_its_latest_version(command, tmp_path):
    table = TABLE.assign(part=np.array(["x y/z", "01", None])[TABLE.index % 3])
    deltalake.write_deltalake("delta", table[:600].drop(columns="f"), partition_by="part")
    deltalake.write_deltalake("delta", table[600:], mode="append", schema_mode="merge")
    deltalake.DeltaTable("delta").delete("a > 5")
    table = table.assign(f=table.f.where(table.index >= 600)).query("a <= 5")
    command("train delta --target y --drop part --model m --rounds 5")
    assert_same_model(load("m"), oracle(table[FEATURES], table.y), table[FEATURES])
    command("predict delta --model m --output out --keep y --keep part")
    found, expected = (rows.sort_values("y") for rows in (pd.read_parquet("out"), table))
    assert found.part.astype("string").tolist() == expected.part.astype("string").tolist()
    assert_close(found.prediction, load("m").inplace_predict(expected[FEATURES]))
    assert "the table's own folder" in command("plan delta/part=01 --target y", fails=True)


def test_a_delta_table_that_cannot_be_read_right_is_refused(tmp_path, monkeypatch):
    configuration = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, TABLE, configuration=configuration)
    with pytest.raises(ClickException, match=r"deletionVectors.* Export it"):
        tables.read(str(tmp_path), [])
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ClickException, match=r"Install dask-boost\[delta\]"):
        tables.read(str(tmp_path), [])


MOMENTS = pd.to_datetime(["2026-05-31 23:30", "2026-06-01 00:00", "2026-07-01 00:00", None])
COLUMNS = {
    "n": pd.array([9, 10, 11, None], "Int64"),
    "x": pd.arrays.ArrowExtensionArray(pa.array([0.5, 1, 2, np.nan])),
    "digits": ["09", "10", "100", None],
    "day": ["2026-05-31", "2026-06-01", "2026-07-01T00:00", ""],
    "local": MOMENTS.tz_localize("Asia/Tokyo"),
    "date": MOMENTS,
    "city": pd.Categorical(["Lima", "Oslo", "a=b", None]),
    "age<30": [True, False, True, False],
}


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        (["n>=10"], [1, 2]),
        (["n > 9", "n < 11"], [1]),
        (["n=9", "n==10", "city=Oslo"], [1]),
        (["n>9.5", "city!= Oslo"], [2]),
        (["n=9", "n=11", "x<=1"], [0]),
        (["n!=9", "n!=10"], [2]),
        (["x!=1"], [0, 2]),
        (["digits>9"], [1, 2]),
        (["digits=9"], []),
        (["day>=2026-06-01"], [1, 2]),
        (["date>=2026-06-01", "date<2026-07-01"], [1]),
        (["local<2026-06-01"], [0]),
        (["local>=2026-05-31T15:00Z"], [1, 2]),
        (["city<M"], [0]),
        (["city=a=b"], [2]),
        (["age<30=true"], [0, 2]),
    ],
    ids=str,
)
def test_conditions(given, rows):
    mask = Conditions("--where", given).mask(dd.from_pandas(pd.DataFrame(COLUMNS), 2))
    assert np.flatnonzero(mask.compute(scheduler="sync")).tolist() == rows


def test_a_misspelt_date_is_not_compared_as_text():
    mask = Conditions("--where", ["day<2026-6-1"]).mask(dd.from_pandas(pd.DataFrame(COLUMNS), 1))
    with pytest.raises(ClickException, match="Spell it as '2026-05-31' is spelt"):
        mask.compute(scheduler="sync")
