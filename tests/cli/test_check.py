import os
import re
import signal
import time

import dask
import pytest
from click.testing import CliRunner

from dask_boost._cli import check
from dask_boost._worker import inspection
from dask_boost_cli import boost
from tests.recovery.faults import set_paused
from tests.support import free_port, wait_until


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
        r"ok +versions: \[client, scheduler, 0, 1\] dask_boost \d.*xgboost \d.*python 3",
        r"ok +workers: \[0, 1\] A fit gets 1 thread, and 0.95 GiB of its 1.27 GiB",
        r"ok +workers: \[.*\] It spills to /.* GiB free",
        r"ok +workers: .* XGBoost is built with .*NCCL",
        r"ok +network: .* It reaches the other workers \(1 tried",
        r"ok +CPU: A small fit on 2 workers gives the model",
        r"ok +GPU: ",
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
    assert re.search(r"FAILED  versions: \[[01]\] xgboost is 1.0. Install the client's 3", said)
    assert "warning CPU: Not checked" in said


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


def test_a_frozen_worker_is_named(output, client, monkeypatch):
    monkeypatch.setattr(check, "_ANSWER_SECONDS", 2)
    os.kill(pid := min(client.run(os.getpid).values()), signal.SIGSTOP)
    try:
        said = output(fails=True)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert re.search(
        r"ok +versions: \[client.*xgboost.*\nFAILED +versions: \[[01]\] It does not", said
    )


def test_a_paused_worker_and_a_cluster_whose_workers_have_left(output, client, monkeypatch):
    client.run(set_paused, True, workers=[worker := min(client.nthreads())])
    try:
        wait_until(lambda: check._known_workers(client)[worker]["status"] == "paused")
        assert "Dask has paused it for memory" in output(fails=True)
    finally:
        client.run(set_paused, False, workers=[worker])
    monkeypatch.setattr(check, "_known_workers", lambda client: {})
    assert "All workers have left" in output(fails=True)


def test_no_scheduler_and_too_few_workers(command, client, monkeypatch):
    waits = ("boost.wait-for-workers", "distributed.comm.timeouts.connect")
    monkeypatch.setattr(check, "_SETTINGS", dict.fromkeys(waits, "1s"))
    for line, remedy in [
        (f"tcp://127.0.0.1:{free_port()}", "that `dask scheduler` is running"),
        (f"{client.scheduler.address} --workers 3", "Start them with `dask worker`"),
    ]:
        result = CliRunner().invoke(boost, f"check --scheduler {line}".split())
        assert (result.exit_code, remedy in result.output) == (1, True)
