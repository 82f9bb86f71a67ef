"""The same script, run again after its client or its scheduler has died."""

import sys
from pathlib import Path

import pytest
from distributed import Client

import dask_boost
from dask_boost import DaskQuantileDMatrix, TrainingError
from tests.recovery.faults import Paced
from tests.support import (
    Tally,
    assert_same_model,
    chunked,
    coarse_data,
    free_port,
    in_background,
    oracle,
    running,
    wait_until,
    wait_until_clean,
)

X, Y = coarse_data()
ROUNDS = 60


def script(client, directory, pace=0.1):
    def objective(predicted, dtrain):
        Tally(directory / f"rounds at {pace}").add(dtrain.num_row())
        return predicted - dtrain.get_label(), predicted * 0 + 1

    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
    options = {"obj": objective, "callbacks": [Paced(pace)], "checkpoint": directory / "run"}
    return dask_boost.train(client, {"base_score": 0}, dtrain, ROUNDS, **options)["booster"]


def wait_for_progress(directory):
    wait_until(lambda: any(directory.glob("run/*.zip")), seconds=60)
    return max(int(path.stem.partition("-")[2]) for path in directory.glob("run/*.zip"))


def assert_resumes(client, directory, saved):
    assert_same_model(script(client, directory, 0), oracle(X, Y, {"base_score": 0}, ROUNDS), X)
    assert 0 < len(Tally(directory / "rounds at 0").items()) <= 2 * (ROUNDS - saved)


@pytest.mark.faults
def test_the_client_is_killed(client, tmp_path):
    command = [sys.executable, "-m", __name__, client.scheduler.address, tmp_path]
    with running(command, cwd=Path(__file__).parents[2]):
        saved = wait_for_progress(tmp_path)
    wait_until_clean(client)
    assert_resumes(client, tmp_path, saved)


@pytest.mark.faults
def test_the_scheduler_is_killed(client, tmp_path):
    address, dask = f"127.0.0.1:{free_port()}", [sys.executable, "-m", "dask"]
    options = ["--dashboard-address", "127.0.0.1:0", "--no-dashboard", "--host"]
    with (
        running([*dask, "scheduler", *options, address]) as scheduler,
        running([*dask, "worker", address, "--nworkers", 2, *options, "127.0.0.1"]) as workers,
        Client(address, set_as_default=False, timeout=20) as doomed,
    ):
        doomed.wait_for_workers(2)
        fitting = in_background(script, doomed, tmp_path)
        saved = wait_for_progress(tmp_path)
        scheduler.kill()
        with pytest.raises(TrainingError, match="connection to the scheduler") as caught:
            fitting.result()
        workers.wait(60)
    assert caught.value.booster.num_boosted_rounds() >= saved
    assert_resumes(client, tmp_path, caught.value.booster.num_boosted_rounds())


if __name__ == "__main__":
    script(Client(sys.argv[1]), Path(sys.argv[2]))
