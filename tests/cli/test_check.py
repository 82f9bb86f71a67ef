import re
import time

import dask
import pytest
from click.testing import CliRunner

from dask_boost._cli import check
from dask_boost._worker import inspection
from dask_boost_cli import boost
from tests.support import free_port


@pytest.fixture
def output(command, client):
    def run(fails):
        result = CliRunner().invoke(boost, ["check", "--scheduler", client.scheduler.address])
        assert result.exit_code == fails, result.output
        return result.output

    return run


def test_a_cluster_that_is_ready(output, client):
    said = output(fails=False)
    for line in (
        r"ok +versions: \[client, scheduler, .*\] dask_boost \d.*xgboost \d.*python 3",
        r"ok +workers: \[0, 1\] A fit gets 1 of its 1 threads, and 0.95 GiB of its 1.27 GiB",
        r"ok +workers: \[.*\] It spills to /.* GiB free",
        r"ok +workers: .* XGBoost is built with .*NCCL",
        r"ok +network: .* It reaches all 1 ",
        r"ok +CPU: A small fit on 2 workers gives the model",
        r"The cluster is ready",
    ):
        assert re.search(f"^{line}", said, re.MULTILINE), said


@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ({"boost.disk.directory": "/proc/none"}, "FAILED +workers: .*Set boost.disk.directory"),
        ({"boost.memory.fraction": 0.1}, "FAILED +workers: .*no room. Raise --memory-limit"),
    ],
)
def test_a_worker_that_cannot_train(output, setting, line):
    with dask.config.set(setting):
        assert re.search(line, output(fails=True))


def test_a_spill_folder_in_memory(output, tmp_path):
    with dask.config.set({"boost.disk.directory": "/dev/shm"}):
        assert re.search(r"warning workers: .*takes up memory\. Set", output(fails=False))


def test_a_worker_with_another_xgboost(output, client, tmp_path):
    def set_path(change):
        import sys

        sys.path.insert(0, str(tmp_path)) if change else sys.path.remove(str(tmp_path))

    (folder := tmp_path / "xgboost_cpu-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: xgboost-cpu\nVersion: 1.0\n")
    client.run(set_path, True, workers=[worker := min(client.nthreads())])
    try:
        said = output(fails=True)
    finally:
        client.run(set_path, False, workers=[worker])
    assert f"FAILED  versions: [{worker}] xgboost is 1.0. Install the client's 3." in said


def test_a_worker_that_cannot_reach_another(output, monkeypatch):
    async def with_a_closed_port(peers, seconds, dask_worker):
        from dask_boost._worker.inspection import unreachable

        return await unreachable({dask_worker.address: [closed]}, 0.3, dask_worker)

    closed = f"tcp://127.0.0.1:{free_port()}"
    monkeypatch.setattr(inspection, "unreachable", with_a_closed_port)
    assert f"It cannot reach {closed}. Allow TCP" in output(fails=True)


def test_a_wrong_model_and_a_check_that_takes_too_long(output, monkeypatch):
    def waits(client):
        while True:
            check.connection.check_not_cancelled()
            time.sleep(0.01)

    train = check.xgboost.train
    monkeypatch.setattr(check.xgboost, "train", lambda params, rows, _: train(params, rows, 1))
    assert re.search("FAILED +CPU: Its predictions on 2 workers are off", output(fails=True))
    monkeypatch.setattr(check, "_CHECKS", {"CPU": waits})
    monkeypatch.setattr(check, "_STEP_SECONDS", 0.1)
    assert "FAILED  CPU: It took too long" in output(fails=True)
