"""dask-jobqueue: with jobs as local processes, and with a real Slurm."""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import pytest
import xgboost
from dask_jobqueue import SLURMCluster
from dask_jobqueue.local import LocalCluster
from distributed import Client
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import DaskQuantileDMatrix
from tests.recovery.faults import NO_REPLACEMENT, Trap
from tests.support import (
    Tally,
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    counted,
    free_port,
    in_background,
    oracle,
    running,
    wait_until,
    wait_until_clean,
)

pytestmark = pytest.mark.faults

ROOT = Path(__file__).parents[2]
X, Y = coarse_data()
JOB = {
    "cores": 1,
    "processes": 1,
    "memory": "1GiB",
    "interface": "lo",
    "scheduler_options": {"dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--no-dashboard"],
}


def outlives_a_job(cluster, tmp_path, end_job):
    cluster.scale(jobs=2)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=90)
        dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
        trap = Trap(client, tmp_path, "boosting")
        job = cluster.workers[trap.run(lambda dask_worker: dask_worker.name)]

        def end(trap):
            end_job(job.job_id, trap)
            trap.wait_until_gone()

        with dask.config.set(NO_REPLACEMENT):
            out = trap.train(end, {}, dtrain, 12)
        assert len(out["report"].recoveries) == len(out["report"].plan.workers) == 1
        assert_same_model(out["booster"], oracle(X, Y, rounds=12), X)
        dtrain.close()
        wait_until_clean(client)


def test_local_jobs(tmp_path, monkeypatch):
    def end_job(job_id, trap):
        os.kill(int(job_id), signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.kill(trap.pid, signal.SIGKILL)

    monkeypatch.chdir(ROOT)
    with LocalCluster(local_directory=tmp_path, **JOB) as cluster:
        outlives_a_job(cluster, tmp_path, end_job)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """One node on loopback, with no authentication: for tests only."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs Debian's slurmctld, slurmd and slurm-client")
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    (tmp_path / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser={user}
        SlurmdUser={user}
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
        PartitionName=main Nodes=ALL Default=YES
    """)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)

    def says(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    with running(["slurmctld", "-D"]), running(["slurmd", "-D"]):
        wait_until(lambda: says("sinfo", "-h", "-o", "%t") == "idle", seconds=60)
        try:
            yield
        finally:
            says("scancel", "--partition=main")
            wait_until(lambda: not says("squeue", "-h"), seconds=60)


def test_slurm_cancels_a_job(slurm, tmp_path):
    with SLURMCluster(local_directory=tmp_path, **JOB) as cluster:
        outlives_a_job(
            cluster, tmp_path, lambda job, _: subprocess.run(["scancel", job], check=True)
        )


class SlowWhileThere(TrainingCallback):
    """Makes the rounds last for as long as a file exists, and tallies those of rank 0."""

    def __init__(self, rounds, pace):
        self.rounds, self.pace = rounds, pace

    def before_iteration(self, model, epoch, evals_log):
        if xgboost.collective.get_rank() == 0:
            self.rounds.add(epoch)
        time.sleep(0.3 * self.pace.exists())


def test_slurm_jobs_start_late_and_end_just_before_their_wall_time(slurm, tmp_path):
    reads, rounds, pace = Tally(tmp_path / "reads"), Tally(tmp_path / "rounds"), tmp_path / "slow"
    pace.touch()
    job = JOB | {"walltime": "00:01:00"}
    job["worker_extra_args"] = [*JOB["worker_extra_args"], "--lifetime", "35s"]
    with (
        SLURMCluster(local_directory=tmp_path, **job) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.scale(jobs=1)
        dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y))
        params, callbacks = {"eta": 0.02, "max_depth": 3}, [SlowWhileThere(rounds, pace)]
        fitting = in_background(
            dask_boost.train, client, params, dtrain, 400, callbacks=callbacks, max_restarts=0
        )
        wait_until(lambda: len(rounds.items()) > 15, seconds=60)
        (first,) = client.nthreads()
        # The second job must outlast the fit's wait for a successor to the first.
        cluster.new_spec["options"].update(
            walltime="00:10:00", worker_extra_args=JOB["worker_extra_args"]
        )
        cluster.scale(jobs=2)
        wait_until(lambda: first not in client.nthreads(), seconds=60)
        pace.unlink()
        out = fitting.result()
    changes = [(resize.joined, resize.left) for resize in out["report"].resizes]
    assert changes == [(("SLURMCluster-1",), ()), ((), ("SLURMCluster-0",))]
    assert len(reads.items()) == 5
    assert sorted(map(int, rounds.items())) == list(range(400))
    assert_same_model(out["booster"], oracle(X, Y, params, 400), X)


def test_the_example_batch_script(slurm, tmp_path, monkeypatch):
    dd.from_pandas(coarse_frame(), 4).to_parquet(tmp_path / "table")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__INTERFACE", "lo")
    options = "table y run --jobs 2 --cores 1 --memory 1GiB --rounds 20"
    done = subprocess.run(["sbatch", "--wait", "examples/slurm.sbatch", *options.split()])
    assert done.returncode == 0, [path.read_text() for path in tmp_path.glob("*.out")]
    model = xgboost.Booster(model_file=tmp_path / "run" / "model.ubj")
    assert_same_model(model, oracle(X, Y, rounds=20), X)

    shutil.rmtree(tmp_path / "table")
    again = ["sbatch", "--wait", "examples/slurm.sbatch", *options.split(), "--rounds", "25"]
    assert subprocess.run(again).returncode == 0
    model = xgboost.Booster(model_file=tmp_path / "run" / "model.ubj")
    assert_same_model(model, oracle(X, Y, rounds=25), X)
    assert list((tmp_path / "run" / "checkpoints").glob("*00020.zip"))
