"""Three clients share one cluster at random, while its workers are killed and added.

Each client is a process that fits, cross-validates, predicts, and runs several fits on one matrix
at once. It is sometimes interrupted, closed or killed half way. No operation may hang, each that
finishes must give the undisturbed result, and in the end the cluster must hold nothing more than it
did at the start.
"""

import argparse
import collections
import contextlib
import gc
import logging
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import psutil
from distributed import Client
from harness import MIB, cluster, describe_machine, lazy_table, partition

import dask_boost
from dask_boost._internals import xgboost_native
from dask_boost._worker import process

WORKERS, MOST_WORKERS, ROWS, COLUMNS, ROUNDS = 3, 4, 60_000, 10, 20
HANG_SECONDS = 240
MOST_CREEP = 32 * MIB
HOLDOUT = partition(999, 1000, COLUMNS, nan=0.02)[:, :-1]
WORK = {"fit": 4, "cv": 1, "predict": 2, "at once": 3}
TROUBLE = {
    None: 12,
    "interrupt": 3,
    "close client": 1,
    "kill client": 0.5,
    "kill worker": 2,
    "add worker": 0.3,
}
SETTINGS = {
    # Left alone, Dask closes a Nanny whose worker is down again 15 s after an earlier loss.
    "distributed.deploy.lost-worker-timeout": "1h",
    "boost.progress": False,
}


class User:
    """What one client's process holds. Its matrices outlive its fits, whether or not they fail."""

    def __init__(self, address):
        self.client = Client(address)
        self.X, self.y = lazy_table(ROWS, COLUMNS, partition_bytes=3e5, nan=0.02)
        self.matrices = {
            storage: dask_boost.DaskQuantileDMatrix(self.client, self.X, self.y, storage=storage)
            for storage in ("memory", "disk")
        }

    def run(self, work, storage, model):
        """Return numbers that are the same whenever the work gives the right result."""
        dtrain, params = self.matrices[storage], {"colsample_bynode": 0.8}
        if work == "at once":
            return self.fit_at_once(dtrain, params), None
        if work == "cv":
            return dask_boost.cv(self.client, params, dtrain, 40, max_restarts=10).to_numpy(), None
        if work == "predict":
            return dask_boost.predict(self.client, model, self.X).compute(), None
        with dask.config.set({"boost.use-all-workers": True}):
            out = dask_boost.train(self.client, params, dtrain, ROUNDS, max_restarts=10)
        return out["booster"].inplace_predict(HOLDOUT), out["booster"]

    def fit_at_once(self, dtrain, params):
        """On the matrix, a subset, another label and a sample, with various numbers of workers."""

        def fit(matrix, options):
            out = dask_boost.train(self.client, params, matrix, ROUNDS, max_restarts=10, **options)
            return out["booster"].inplace_predict(HOLDOUT)

        with dtrain.subset(self.X[:, 5] > 0) as subset, dtrain.view(label=-self.y) as negated:
            matrices = [dtrain, subset, dtrain, negated, dtrain]
            options = [{}, {}, {"workers": 2}, {}, {"working_set": 0.3}]
            with ThreadPoolExecutor(len(matrices)) as pool:
                return np.array(list(pool.map(fit, matrices, options)))


def serve(address, pipe):
    """The main function of a client's process. Ctrl-C reaches it only while it works."""
    dask.config.set(SETTINGS)
    logging.disable(logging.ERROR)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    user = User(address)
    pipe.send("ready")
    while order := pipe.recv():
        *work, closes_after = order
        closing = threading.Timer(closes_after or 0, user.client.close if closes_after else int)
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                closing.start()
                outcome = user.run(*work)
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except BaseException as error:
            outcome = repr(error)
        if closes_after:
            closing.join()
            user = User(address)
        pipe.send(outcome)
    user.client.close()


class ClientProcess:
    def __init__(self, address):
        self.address = address
        self.start()

    def start(self):
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(self.address, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.answer()

    def answer(self):
        if not self.pipe.poll(HANG_SECONDS):
            print(f"HANG in process {self.process.pid}", flush=True)
            os._exit(1)
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            self.start()
            return "killed"

    def run(self, *order):
        self.pipe.send(order)
        return self.answer()


def operate(user, client, rng, expected, model):
    """Do one piece of work with one kind of trouble. Returns their names, and what came of it."""
    work, trouble = (rng.choices(list(odds), odds.values())[0] for odds in (WORK, TROUBLE))
    delay, storage = rng.uniform(0.01, 1.5), rng.choice(["memory", "disk"])
    user.pipe.send((work, storage, model, delay if trouble == "close client" else None))
    victim = rng.random()
    if trouble and not user.pipe.poll(delay):
        if trouble in ("interrupt", "kill client"):
            os.kill(user.process.pid, signal.SIGINT if trouble == "interrupt" else signal.SIGKILL)
        elif trouble == "kill worker":
            pids = sorted(n.process.pid for n in list(client.cluster.workers.values()) if n.pid)
            with contextlib.suppress(ProcessLookupError, IndexError):
                os.kill(pids[int(victim * len(pids))], signal.SIGKILL)
        elif trouble == "add worker":
            client.cluster.scale(MOST_WORKERS)
    outcome = user.answer()
    if isinstance(outcome, str):
        is_meant = trouble in ("interrupt", "close client", "kill client")
        return work, trouble, "ended" if is_meant else f"FAILED with {outcome}"
    is_right = np.allclose(outcome[0], expected[work], 1e-4, 1e-4)
    return work, trouble, "right" if is_right else "WRONG"


def held(dask_worker=None, dask_scheduler=None):
    """Return what a process holds of ours."""
    plugin = (dask_worker or dask_scheduler).plugins.get("dask-boost")
    found = [item for item in plugin.debug_state().items() if item[1]] if plugin else []
    found += [thread.name for thread in threading.enumerate() if "dask-boost" in thread.name]
    numbers = {number for number, _ in xgboost_native.xgboost_sockets()}
    found += [c.laddr for c in psutil.Process().net_connections("tcp") if c.fd in numbers]
    return found + (
        list(Path(dask_worker.local_directory).glob("dask-boost-*")) if dask_worker else []
    )


def leftovers(client):
    deadline = time.monotonic() + 30
    while True:
        found = [*client.run(held).values(), client.run_on_scheduler(held)]
        if not any(found) or time.monotonic() > deadline:
            return [item for own in found for item in own]
        time.sleep(0.5)


def resident():
    gc.collect()
    process.trim()
    return process.resident()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--operations", type=int, default=70, help="for each of the three clients")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    describe_machine()
    multiprocessing.set_forkserver_preload(["dask_boost", "harness"])
    dask.config.set(SETTINGS)
    with cluster(WORKERS, memory_limit="2GiB", all_workers=False) as client:
        first = ClientProcess(client.scheduler.address)
        model = first.run("fit", "memory", None, None)[1]
        expected = {work: first.run(work, "disk", model, None)[0] for work in WORK}
        first.pipe.send(None)
        assert not leftovers(client)
        before, start = max(client.run(resident).values()), time.monotonic()
        counts, longest = collections.Counter(), [0.0]

        def use_the_cluster(number):
            user, rng = (
                ClientProcess(client.scheduler.address),
                random.Random(f"{args.seed} {number}"),
            )
            for _ in range(args.operations):
                began = time.monotonic()
                work, trouble, outcome = operate(user, client, rng, expected, model)
                longest.append(time.monotonic() - began)
                counts[work, trouble or "none", outcome] += 1
            user.pipe.send(None)
            user.process.join()

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(use_the_cluster, range(3)))
        seconds = time.monotonic() - start
        client.wait_for_workers(len(client.cluster.workers))
        left, after = leftovers(client), max(client.run(resident).values())
    for key, count in sorted(counts.items()):
        print(f"{count:4}  {key[0]:8} {key[1]:13} {key[2]}")
    bad = sum(count for key, count in counts.items() if key[2] not in ("right", "ended"))
    print(
        f"{counts.total()} operations in {seconds:.0f} s, the longest {max(longest):.0f} s; {bad} "
        f"wrong or failed; left over: {left or 'nothing'}; the largest worker went from "
        f"{before / MIB:.0f} to {after / MIB:.0f} MiB"
    )
    raise SystemExit(bool(bad or left or after - before > MOST_CREEP))


if __name__ == "__main__":
    main()
