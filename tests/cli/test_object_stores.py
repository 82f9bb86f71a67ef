"""The command line and the library on an S3 server, which moto runs on loopback."""

import contextlib
import json
import logging
import os
import pickle
import time
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import fsspec
import pandas as pd
import pytest
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier, DataError
from dask_boost._cli.predict import _run_writes
from dask_boost._files import Location
from tests.cli.conftest import TABLE
from tests.support import assert_close, assert_same_model, oracle, wait_until

FEATURES = TABLE.drop(columns="y")


@pytest.fixture(scope="module")
def server():
    """The options go to the workers inside the pickled file system."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    url = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
    options = {"endpoint_url": url, "key": "test", "secret": "test"}
    options["client_kwargs"] = {"region_name": "us-west-2"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", options)
        yield fsspec.filesystem("s3", use_listings_cache=False), options
    moto.stop()


@pytest.fixture
def s3(server):
    """A bucket with the table in two folders, and the markers that Hadoop and consoles write."""
    (system := server[0]).mkdir("bucket")
    for k in range(2):
        system.pipe_file(f"bucket/t/k={k}/0.parquet", TABLE[450 * k :][:450].to_parquet())
    for marker in ("t/", "t/k=0/", "t/k=1_$folder$", "t/k=1", "t/_SUCCESS"):
        system.call_s3("put_object", Bucket="bucket", Key=marker, Body=b"")
    yield system
    assert system.ls("") == ["bucket"]
    for item in system.call_s3("list_objects_v2", Bucket="bucket")["Contents"]:
        assert "partial" not in item["Key"]
        system.call_s3("delete_object", Bucket="bucket", Key=item["Key"])
    system.rmdir("bucket")


@pytest.mark.faults
def test_a_whole_batch_job(command, s3):
    line = "train s3://bucket/t --target y --drop k --model s3://bucket/m[1].json --checkpoint "
    line += "s3://bucket/run --valid s3://bucket/t/*/*.parquet --report s3://bucket/new/r.json"
    command(f"{line} --rounds 3")
    command(f"{line} --rounds 5")
    assert s3.ls("bucket/run")[-1] == "bucket/run/checkpoint-00000005.zip"
    scores = json.loads(s3.cat_file("bucket/new/r.json"))["history"]["valid"]["rmse"]
    model = "s3://bucket/t --model s3://bucket/m[1].json"
    command(f"predict {model} --output s3://bucket/out[1]/ --keep k")
    files = s3.find("bucket/out[1]")
    assert files == [f"bucket/out[1]/part.{i}.parquet" for i in range(2)]
    result = pd.concat(pd.read_parquet(s3.open(file)) for file in files)
    assert_close(result.prediction, oracle(FEATURES, TABLE.y).inplace_predict(FEATURES))
    assert result.k.tolist() == [0] * 450 + [1] * 450
    command(f"evaluate {model} --target y --output s3://bucket/scores.json")
    assert_close(json.loads(s3.cat_file("bucket/scores.json"))["rmse"], scores[-1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train table --target y --model s3://bucket/t/k=0/0.parquet", "would be lost"),
        ("train table --target y --model s3://bucket/t/k=0", "is a folder"),
        ("train table --target y --model s3://bukcet/m", "an existing bucket"),
        ("train table --target y --model s3://bukcet", "is a bucket"),
        ("train table --target y --model m --checkpoint s3://bukcet/run", "an existing bucket"),
        ("train table --target y --model m --checkpoint s3://bucket/t/k=0/0.parquet", "is a file"),
        ("train table --target y --model s3://bucket/new/", "is a folder"),
        ("train s3://bukcet/t --target y --model m", "does not exist"),
        ("predict table --model s3://bucket/none --output out", "cannot be read"),
        ("predict table --model m.json --output s3://bucket/t", "exists already"),
        ("predict table --model m.json --output s3://bukcet/out", "an existing bucket"),
        ("predict infinite --model m.json --output s3://bucket/out", "infinite"),
    ],
)
def test_an_error_leaves_the_store_as_it_was(command, s3, line, message):
    oracle(FEATURES, TABLE.y).save_model("m.json")
    os.mkdir("infinite")
    for i, value in enumerate([0.0, float("inf")]):
        TABLE.assign(a=value).to_parquet(f"infinite/{i}.parquet")
    before = s3.call_s3("list_objects_v2", Bucket="bucket")["Contents"]
    assert message in command(line, fails=True)
    assert s3.call_s3("list_objects_v2", Bucket="bucket")["Contents"] == before


def test_a_failure_waits_for_the_writes_under_way(client, tmp_path):
    started, written = tmp_path / "started", tmp_path / "written"

    def write():
        started.touch()
        time.sleep(0.3)
        written.touch()

    def fail():
        wait_until(started.exists)
        raise OSError("The disk is full.")

    writes = []
    for worker, function in zip(client.nthreads(), (write, fail), strict=True):
        with dask.annotate(workers=[worker]):
            writes.append(dask.delayed(function)())
    with pytest.raises(OSError, match="full"):
        _run_writes(client, writes)
    assert written.exists()


def test_an_output_that_cannot_be_moved_is_kept(s3, monkeypatch):
    def copy_only_one(sources, targets):
        s3.cp_file(sources[0], targets[0])
        raise OSError("The store is down.")

    def write():
        with output.new_folder() as draft:
            for name in "ab":
                (draft / name).write(b"rows")

    output = Location.of("s3://bucket/out")
    monkeypatch.setattr(output.system, "copy", copy_only_one)
    with pytest.raises(DataError, match=r"still in bucket/\.out.*The store is down"):
        write()
    assert not s3.exists("bucket/out")
    kept = s3.glob("bucket/.out*/*")
    assert len(kept) == 2
    s3.rm(kept)


def test_the_library_reads_and_writes_urls(client, s3, server):
    table = dd.read_parquet("s3://bucket/t/*/0.parquet", storage_options=server[1])
    X, labels = (
        table[list(FEATURES)],
        (table.y > 0).map({False: "no", True: "yes"}, meta=("y", str)),
    )
    model = DaskXGBClassifier(n_estimators=3).fit(X, labels)
    for url in ("s3://bucket/m.json", "s3://bucket/m.ubj"):
        model.save_model(url)
        (loaded := DaskXGBClassifier()).load_model(url)
        assert loaded.predict(FEATURES).tolist() == model.predict(FEATURES).tolist()
    assert "learner" in json.loads(s3.cat_file("bucket/m.json"))
    dtrain = DaskQuantileDMatrix(client, X, table.y > 0)
    out = dask_boost.train(client, {}, dtrain, 2, xgb_model="s3://bucket/m.ubj")
    expected = oracle(FEATURES, TABLE.y > 0, {"objective": "binary:logistic"})
    assert_same_model(out["booster"], expected, FEATURES)
    for url, message in [("bucket/t/k=0/0.parquet", "would be lost"), ("bukcet/m.ubj", "bucket")]:
        with pytest.raises(DataError, match=message):
            model.save_model(f"s3://{url}")


class Remote(MemoryFileSystem):
    """Parses URLs as FTP's file system does, and connects to nothing."""

    protocol = "remote"
    _strip_protocol = classmethod(FTPFileSystem._strip_protocol.__func__)
    _get_kwargs_from_urls = staticmethod(FTPFileSystem._get_kwargs_from_urls)


def test_the_workers_get_an_outputs_host_and_user():
    fsspec.register_implementation("remote", Remote)
    with Location.of("remote://me@127.0.0.1:2121/out").new_folder() as folder:
        sent = pickle.loads(pickle.dumps(folder / "part"))
    assert sent.system.storage_options == {"host": "127.0.0.1", "port": 2121, "username": "me"}


@pytest.mark.parametrize("is_finished_later", [True, False])
def test_a_draft_stays_until_its_copy_is_complete(s3, monkeypatch, is_finished_later):
    """Azure answers a request to copy before it has copied."""

    def start_copying(sources, targets):
        s3.pipe_file(targets[0], b"")
        clock = SimpleNamespace(
            monotonic=time.monotonic, sleep=lambda _: s3.cp_file(sources[0], targets[0])
        )
        monkeypatch.setattr("dask_boost._files.time", clock)

    output = Location.of("s3://bucket/out")
    monkeypatch.setattr(output.system, "copy", start_copying)
    monkeypatch.setattr("dask_boost._files._COPY_SECONDS", 60 if is_finished_later else 0)
    failure = pytest.raises(DataError, match="is still in")
    with contextlib.nullcontext() if is_finished_later else failure, output.new_folder() as draft:
        s3.pipe_file((draft / "part").path, b"rows")
    kept = (output if is_finished_later else draft) / "part"
    assert s3.cat_file(kept.path) == b"rows"
    s3.rm_file(kept.path)


@pytest.mark.faults
def test_a_saved_matrix(command, client, s3):
    url, new = "s3://bucket/saved[1]", dd.from_pandas(TABLE, npartitions=1)
    command(f"prepare s3://bucket/t --target y --drop k --output {url}")
    before = set(s3.find("bucket/saved[1]"))
    data = dask_boost.open_matrix(client, url)
    keep = new[["y"]].astype(data.kept.dtypes)
    data.append(new[list(FEATURES)], new.y, keep=keep).save(url)
    assert len(set(s3.find("bucket/saved[1]")) & before) == len(before) - 2
    booster = dask_boost.train(client, {}, dask_boost.open_matrix(client, url), 5)["booster"]
    twice = pd.concat([TABLE, TABLE])
    assert_same_model(booster, oracle(twice.drop(columns="y"), twice.y), FEATURES)
    with pytest.raises(DataError, match="is not a saved matrix"):
        data.save("s3://bucket/t")
