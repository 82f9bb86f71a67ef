"""``dask boost prepare``, and the other commands on what it has saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dask_boost
from tests.cli.conftest import TABLE, write
from tests.support import chunked, coarse_data

ORDERS = TABLE.assign(
    id=2**60 + TABLE.index,
    fold=TABLE.index % 3,
    late=TABLE.y > 0,
    size=np.where(TABLE.a > 0, "big", "small"),
    w=TABLE.index % 2 + 1,
)


def only(*names):
    return " ".join(
        f"--drop {name}" for name in ("id", "fold", "y", "late", "size", "w") if name not in names
    )


@pytest.mark.parametrize(("prepared", "target"), [("y", "y"), ("size", "size"), ("y", "late")])
def test_every_command_gives_what_it_does_on_parquet(command, tmp_path, prepared, target):
    write(ORDERS, tmp_path / "orders")
    kept = ("id", "fold", "late", "w")
    line = f"prepare orders --output saved --target {prepared} {only(prepared, *kept)}"
    assert "Saved 900 rows" in command(line, *(f"--keep={name}" for name in kept))
    results = []
    for data, columns in (("orders", only(target, "fold", "w")), ("saved", "")):
        named = "" if (data, target) == ("saved", prepared) else f"--target {target}"
        options = f"{named} --weight w --valid-where fold=0 --drop b {columns} --rounds 3"
        command(f"train {data} {options} --model {data}.json")
        model = f"{data} --model orders.json"
        scores = command(f"evaluate {model} {named} --where fold=1")
        command(f"predict {model} --output {data}.out --keep id --shap")
        results.append((Path(f"{data}.json").read_text(), scores, pd.read_parquet(f"{data}.out")))
        shutil.rmtree("orders", ignore_errors=True)
    assert results[0][:2] == results[1][:2]
    pd.testing.assert_frame_equal(results[0][2], results[1][2])


def test_a_saved_matrix_beside_parquet(command):
    command("prepare table --output saved --target y --drop id")
    assert " 450 " in command("plan saved")
    scores = [
        command(
            f"train {data} --target y {drop} --valid {valid} --model m --rounds 2"
        ).splitlines()[-2]
        for data, drop, valid in (("saved", "", "table"), ("table", "--drop id", "saved"))
    ]
    assert scores[0] == scores[1]
    assert scores[0].startswith("valid-rmse")
    for options, message in {
        "--target id": "has not kept the column 'id'",
        "--drop nope": "has no column 'nope'",
        "--categorical a": "was not prepared with --categorical a",
        "--query a": "was not prepared with --query a",
    }.items():
        assert message in command(f"plan saved {options}", fails=True)
    assert "is not a saved matrix" in command("prepare table --output table", fails=True)
    assert "Missing option '--target'" in command("plan table", fails=2)


def test_a_matrix_that_the_library_has_saved(command, client):
    X, y = coarse_data(600)
    dask_boost.DaskQuantileDMatrix(client, chunked(X), chunked(np.where(y > 0, 7, 3))).save("saved")
    assert "holds only 2 whole numbers" in command("train saved --model m.json --rounds 2")
    assert (
        "[3, 7]"
        in json.loads(Path("m.json").read_text())["learner"]["attributes"]["dask_boost_classes"]
    )
    command("predict saved --model m.json --output out")
    assert (pd.read_parquet("out").prediction == np.where(y > 0, 7, 3)).mean() > 0.8
