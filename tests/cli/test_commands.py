import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import dask
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import xgboost
from click import ClickException

from dask_boost._cli import tables
from dask_boost._cli.cluster import Cluster
from tests.cli.conftest import TABLE, write
from tests.support import assert_close, assert_same_model, oracle, running, wait_until

FEATURES = TABLE.drop(columns="y")
SPECIES = np.array(["ant", "bée", "$cat$"])[np.digitize(TABLE.y, [-3, 3])]
DASK = [sys.executable, "-m", "dask", "boost"]


def test_a_regression_is_that_of_xgboost(command, tmp_path):
    output = command(
        "train table --target y --drop id --model new/m.json --rounds 5 -p max_depth=3 -p eta=1e-1"
    )
    assert "The task is regression" in output
    expected = oracle(FEATURES, TABLE.y, {"max_depth": 3, "eta": 0.1}).inplace_predict(FEATURES)
    assert_close(xgboost.Booster(model_file="new/m.json").inplace_predict(FEATURES), expected)
    write(pd.read_parquet("table").iloc[:, ::-1], tmp_path / "many", files=12)
    command("predict many --model new/m.json --output out --keep id --keep a")
    result = pd.read_parquet("out")
    assert list(result) == ["id", "a", "prediction"]
    assert_close(result.prediction, expected)
    assert result.id.tolist() == [f"row {i}" for i in TABLE.index]


def test_a_working_set(command):
    job = "table --target y --drop id --rounds 3 --working-set"
    assert "up to 450 of the 900 rows" in command(f"plan {job} 0.5")
    assert "up to 300 of the 900 rows (33.3%). It was drawn once" in command(
        f"train {job} 300 --model m"
    )
    assert "working set" not in command(f"plan {job} auto")
    assert "--working-set is '5%'. Give a share" in command(f"plan {job} 5%", fails=True)


def test_text_labels_early_stopping_a_checkpoint_and_a_report(command):
    table = FEATURES.assign(species=SPECIES).set_axis(TABLE.index + 7).rename_axis("id")
    table[:600].to_parquet("train.pq")
    table[600:].to_parquet("valid.pq")
    line = "train train.pq --target species --model m --valid valid.pq --early-stopping 2"
    line += (
        " --checkpoint run --report r.json -p eta=1 -p eval_metric=merror -p eval_metric=mlogloss"
    )
    assert "classification, as 'species' holds text" in command(line)
    assert command(line, "--quiet") == ""
    classes, codes = np.unique(SPECIES, return_inverse=True)
    expected = xgboost.XGBClassifier(learning_rate=1, early_stopping_rounds=2).fit(
        FEATURES[:600], codes[:600], eval_set=[(FEATURES[600:], codes[600:])], verbose=False
    )
    with open("r.json") as file:
        scores = json.load(file)["history"]["valid"]
    assert list(scores) == ["merror", "mlogloss"]
    assert_close(scores["mlogloss"], expected.evals_result()["validation_0"]["mlogloss"])
    command("predict valid.pq --model m --output out --keep id --probabilities")
    result = pd.read_parquet("out")
    assert result.id.tolist() == table.index[600:].tolist()
    assert result.prediction.tolist() == classes[expected.predict(FEATURES[600:])].tolist()
    probabilities = result[[f"probability_{label}" for label in classes]]
    assert_close(probabilities, expected.predict_proba(FEATURES[600:]))


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        (TABLE.y > 0, "", [False, True]),
        ((TABLE.y > 0) * 4.0 + 3, "", [3, 7]),
        (pd.Categorical(SPECIES), "", sorted(set(SPECIES))),
        (TABLE.y.round().astype(int), "", None),
        ((TABLE.y > 0) * 1, "--task regression", None),
        ((TABLE.y > 0) * 2, "-p objective=count:poisson -p tree_method=approx", None),
    ],
)
def test_the_task(command, target, options, expected):
    FEATURES.assign(t=target).to_parquet("t.parquet")
    command(f"train t.parquet --target t --model m.ubj --rounds 1 {options}")
    record = xgboost.Booster(model_file="m.ubj").attr("dask_boost_classes")
    assert (record and json.loads(record)["labels"]) == expected


def test_globs_urls_and_folders_as_spark_writes_them(command, tmp_path):
    root = tmp_path / "day=1" / "hive"
    TABLE.assign(city=SPECIES).to_parquet(root, partition_cols=["city"], basename_template="p{i}")
    (root / "_SUCCESS").touch()
    (root / "_temporary").mkdir()
    (root / "_temporary" / "junk").write_text("junk")
    (tmp_path / "table" / "_SUCCESS").touch()
    for data in ("table/*", "table/?.parquet", f"file://{tmp_path}/table", root, f"{root}/*"):
        assert command(f"plan {data} --target y").count(" 450 ") == 2
    command(f"train {root} --target y --model memory://m.json --rounds 1")
    with fsspec.open("memory://m.json") as file:
        assert json.load(file)["learner"]["feature_names"] == [*FEATURES, "city"]


def test_files_that_differ_in_harmless_ways(command, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_PARTITION_VALUES", 700)
    ids = pd.array([None, *range(2**60, 2**60 + 899)], "Int64")
    table = TABLE.assign(id=ids, a=TABLE.a.where(TABLE.index >= 300, TABLE.a // 1))
    table.loc[:299, "b"] = np.nan
    (tmp_path / "t").mkdir()
    table[:300].astype({"a": int}).assign(b=None).to_parquet("t/1", row_group_size=50)
    table[300:].iloc[:, ::-1].set_index(["id", "y"]).to_parquet("t/2")
    table[:0].to_parquet("t/10")
    command("train t --target y --drop id --model m.json --rounds 5")
    command("predict t --model m.json --output out --keep id")
    assert len(list(tmp_path.glob("out/*"))) > 4
    result, features = pd.read_parquet("out", dtype_backend="pyarrow"), table[list(FEATURES)]
    assert result.id.tolist() == ids.tolist()
    assert_close(result.prediction, oracle(features, table.y).inplace_predict(features))


def test_columns_from_folders_and_categories_keep_their_meaning(command, tmp_path):
    table = TABLE.assign(
        kind=pd.Categorical(TABLE.b.astype(int)),
        tags=[[i] for i in TABLE.index],
        store=np.array(["1", "2", "A 7/"])[TABLE.index % 3],
        rate=TABLE.index % 2 / 2,
        code=np.where(TABLE.y > 0, "01", "02"),
    ).drop(columns="y")
    for (store, rate, code), rows in table.groupby(["store", "rate", "code"]):
        folder = tmp_path / f"t/store={quote(store, safe='')}/rate={rate}/code={code}/a=0"
        folder.mkdir(parents=True)
        rows.drop(columns=["store", "rate", "code"]).to_parquet(folder / "0.parquet")
    command("train t --target code --drop tags --model m.json --rounds 20 --valid t/store=[2]")
    booster = xgboost.Booster(model_file="m.json")
    kinds = dict(zip(booster.feature_names, booster.feature_types, strict=True))
    assert [kinds[name] for name in ("a", "kind", "store", "rate")] == ["float", "c", "c", "float"]
    command("predict t/store=[2] --model m.json --output out --keep tags --keep kind --keep code")
    result = pd.read_parquet("out")
    assert (result.prediction == result.code).mean() > 0.95
    assert result.kind.tolist() == table.kind[result.tags.str[0]].tolist()


def test_the_model_of_another_program_with_several_outputs(command):
    params = {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}
    booster = oracle(FEATURES, TABLE.y, params)
    booster.save_model("m.json")
    command("predict table --model m.json --output out")
    result = pd.read_parquet("out")
    assert list(result) == ["prediction_0", "prediction_1"]
    assert_close(result, booster.inplace_predict(FEATURES))


def test_weights_and_a_split_by_a_column(command):
    weights, is_valid = TABLE.index % 3 + 1, TABLE.index % 10 > 7
    table = TABLE.assign(w=weights, day=pd.to_datetime(TABLE.index % 10, unit="D").date)
    table.to_parquet("t.parquet")
    days = "day=1970-01-09 --valid-where day=1970-01-10"
    line = f"train t.parquet --target y --weight w --valid-where {days} --model m --rounds 5"
    command(f"{line} --report r.json")
    expected = oracle(FEATURES[~is_valid], TABLE.y[~is_valid], weight=weights[~is_valid])
    assert_same_model(xgboost.Booster(model_file="m"), expected, FEATURES[~is_valid])
    errors = (xgboost.Booster(model_file="m").inplace_predict(FEATURES) - TABLE.y)[is_valid]
    rmse = np.sqrt(np.average(errors**2, weights=weights[is_valid]))
    assert_close(json.loads(Path("r.json").read_text())["history"]["valid"]["rmse"][-1], rmse)
    line = (
        f"evaluate t.parquet --model m --target y --weight w --where {days.replace('valid-', '')}"
    )
    assert command(f"{line} --quiet --metric mae --metric rmse --output s.json").startswith("mae: ")
    assert_close(json.loads(Path("s.json").read_text())["rmse"], rmse)


def test_an_output_inside_the_data_gets_a_warning(command):
    oracle(FEATURES, TABLE.y).save_model("m.json")
    assert "Warning: table/out is inside table" in command(
        "predict table --model m.json --output table/out"
    )


def test_ranking(command):
    table = FEATURES.assign(grade=np.digitize(TABLE.y, [-3, 3]), q=TABLE.index // 10)
    table.assign(q=table.q.map("query {}".format)).to_parquet("t.parquet")
    command("train t.parquet --target grade --query q --model m --rounds 5")
    expected = oracle(FEATURES, table.grade, {"objective": "rank:ndcg"}, qid=table.q)
    assert_same_model(xgboost.Booster(model_file="m"), expected, FEATURES)
    said = command("evaluate t.parquet --model m --target grade --query q --metric ndcg@3 --quiet")
    expected.set_param("eval_metric", "ndcg@3")
    score = expected.eval(xgboost.DMatrix(FEATURES, table.grade, qid=table.q)).rpartition(":")[2]
    assert_close(float(said.removeprefix("ndcg@3: ")), float(score))


@pytest.mark.parametrize("target", ["y", "species"])
def test_shap_values_of_a_table_with_lists_and_dates(command, target):
    table = TABLE[["a", "y"]].assign(species=SPECIES, v=TABLE[["b", "f"]].to_numpy().tolist())
    table.assign(**{"t<": pd.to_datetime(TABLE.c * 4, unit="D")}).to_parquet("t.parquet")
    spare = ({"y", "species"} - {target}).pop()
    command(f"train t.parquet --target {target} --drop {spare} --model m --rounds 3")
    command("predict t.parquet --model m --output out --shap --keep y")
    rows = np.column_stack([TABLE.a, TABLE.b, TABLE.f, TABLE.c * 4 * 86_400])
    expected = xgboost.Booster(model_file="m").predict(
        xgboost.DMatrix(rows), pred_contribs=True, validate_features=False
    )
    result, prefix = pd.read_parquet("out"), "shap_" if target == "y" else "shap_$cat$_"
    assert list(result)[:7] == ["y", "prediction"] + [
        prefix + n for n in ("a", "v_0", "v_1", "t<", "bias")
    ]
    assert_close(result.iloc[:, 2:], expected.reshape(900, -1))
    said = command(f"evaluate t.parquet --model m --target {target} --quiet")
    assert said.startswith("rmse: " if target == "y" else "mlogloss: ")


def test_the_line_that_converts_a_csv_does(command):
    TABLE.to_csv("rows.csv", index=False)
    line = command("plan rows.csv --target y", fails=True).partition("with Dask's ")[2]
    exec(line, {"dd": dd, "files": "rows.csv", "folder": "converted"})
    assert command("plan converted --target y").count(" 450 ") == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train t.csv --target y", "t.csv is not Parquet.\nConvert it"),
        ("train . --target y", "is not Parquet"),
        ("train nowhere --target y", "nowhere has no files"),
        ("train table --target Y", "no column 'Y'"),
        ("train table --target y --drop ID", "no column 'ID'"),
        ("train uneven --target y", "has the column 'z'"),
        ("train table --target y --valid uneven/1.parquet", "no column 'id'"),
        ("train table --target y --early-stopping 3", "Give --valid"),
        ("train table --target y -p eta", "Give NAME=VALUE"),
        ("train table --target y -p eta=fast", "XGBoost: "),
        ("train table --target y -p objective=magic", "Unknown objective"),
        ("train table --target y -p device=tpu", "Choose 'cpu'"),
        ("train table --target y --task classification", "classes must be"),
        ("train odd.parquet --target y", "Column 'when'"),
        ("train odd.parquet --target text --drop when", "numbers as text"),
        ("train table --target y --report table", "is a folder"),
        ("train table --target y --report odd.parquet", "would be lost"),
        ("train delta --target y", "is a table of Delta"),
        ("train table --target y --scheduler-file none", "none has not appeared"),
        ("plan table --target y -p max_depth=20 -p num_parallel_tree=9999999", "What would work"),
        ("predict table --model t.csv --output out", "not an XGBoost model"),
        ("predict table --model m.json --output table", "exists already"),
        ("predict table --model m.json --output out --probabilities", "no class labels"),
        ("predict uneven --model m.json --output out --keep z", "has the column 'z'"),
        ("train table --target y --report t.csv", "would be lost"),
        ("train table --target y --report ./m.json", "name the same file"),
        ("train table --target y_1", "no column 'y_1'"),
        ("train table --target y --report t.csv.gz", "would be lost"),
        ("train table --target y --weight y", "a column of their own"),
        ("train table --target y --task ranking", "Give its column as --query"),
        ("train table --target y --valid-where a", "Give COLUMN=VALUE"),
        ("train table --target y --valid-where a=many", "the column 'a' holds float"),
        ("train table --target y --valid-where a=99 --drop id", "--valid-where selects no rows"),
        ("train table --target y --where id>5", "has the text 'row 0', which cannot be compared"),
        ("train table --target y --continue-from m.json --drop a", "'a' is a feature of the model"),
        ("train table --target a --continue-from m.json", "'a' is a feature of the model"),
        ("train table --target y --continue-from m.json --categorical a", "no categories in 'a'"),
        ("cv table --target y --fold-column a --folds 3", "decides the folds"),
        ("evaluate table --model m.json --target y --by shop", "no column 'shop'"),
        ("evaluate table --model m.json --target y --metric magic", "magic"),
        (
            "evaluate table --model m.json --target y --output m.json",
            "holds a model, which would be lost",
        ),
        ("evaluate table --model none.json --target y", "none.json cannot be read"),
        ("predict infinite --model m.json --output out", "infinite"),
    ],
)
def test_an_error_is_brief_and_leaves_all_as_it_was(command, tmp_path, line, message):
    TABLE.to_csv("t.csv")
    TABLE.to_csv("t.csv.gz")
    (tmp_path / "delta" / "_delta_log").mkdir(parents=True)
    TABLE.assign(when=[{"day": 1}] * 900, text=TABLE.y.astype(str)).to_parquet("odd.parquet")
    write(TABLE, tmp_path / "uneven", files=1)
    TABLE.assign(z=1).to_parquet("uneven/1.parquet")
    write(TABLE.assign(a=TABLE.a.where(TABLE.index < 899, np.inf)), tmp_path / "infinite")
    oracle(FEATURES, TABLE.y).save_model("m.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with dask.config.set({"distributed.comm.timeouts.connect": 1 if "none" in line else 30}):
        error = command(line + " --model m.json" * line.startswith("train"), fails=True)
    assert message in error
    assert len(error.splitlines()) <= 2
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    assert not (tmp_path / "out").exists()


@pytest.mark.faults
def test_on_a_local_cluster_an_error_is_all_that_is_written(tmp_path):
    TABLE.assign(a=np.inf).to_parquet(tmp_path / "t.parquet")
    line = "train t.parquet --target y --model m.json --workers 2 --quiet"
    result = subprocess.run([*DASK, *line.split()], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.faults
@pytest.mark.parametrize("ending", ["SIGTERM", pytest.param("Ctrl-C", marks=pytest.mark.faults)])
def test_a_job_that_is_ended_leaves_only_its_checkpoint(client, tmp_path, ending):
    def with_ctrl_c():  # A shell has the jobs in its background ignore it.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    TABLE.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    line = "train t.parquet --target y --model m.json --rounds 99999 -p max_depth=1 --quiet"
    line += " --checkpoint run" + " --scheduler-file scheduler.json" * (ending == "SIGTERM")
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "preexec_fn": with_ctrl_c}
    with running([*DASK, *line.split()], **options) as process:
        wait_until(lambda: list(tmp_path.glob("run/*.zip")), seconds=60)
        os.killpg(process.pid, signal.SIGTERM if ending == "SIGTERM" else signal.SIGINT)
        said = process.communicate()[1].strip()
    assert (process.returncode, said) == ((143, "") if ending == "SIGTERM" else (1, "Aborted!"))
    assert {path.name for path in tmp_path.iterdir()} == {"run", "scheduler.json", "t.parquet"}


def test_a_local_worker_that_could_only_pause_is_refused():
    with pytest.raises(ClickException, match="Raise --memory-limit"):
        Cluster(None, None, None, "300MB")._start()


def test_other_dask_commands_do_not_import_the_package():
    code = "import sys, dask_boost_cli; sys.exit(any(m in sys.modules for m in ('numpy', 'dask')))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
