"""Fits whose workers join, are retired, die or freeze at random. Each must give the same model.

The cluster uses TLS. All along, strays connect to the ports that a fit opens, and some of the
client's calls to the scheduler fail.
"""

import argparse
import collections
import contextlib
import faulthandler
import logging
import os
import signal
import socket
import threading
import time

import dask
import numpy as np
import psutil
import xgboost
from distributed import Client
from harness import cluster, describe_machine, lazy_table, partition
from xgboost.callback import LearningRateScheduler, TrainingCallback

import dask_boost
from dask_boost._protocol import rpc

WORKERS, ROWS, COLUMNS, ROUNDS = 3, 300_000, 20, 40
HANG_SECONDS = 180
HOLDOUT = partition(999, 10_000, COLUMNS, nan=0.02)[:, :-1]
MANNERS = {"SIGKILL": 0.35, "SIGSTOP": 0.1, "lifetime": 0.25, "scale down": 0.3}
"""The ways to lose a worker, and their chances. After ``lifetime`` its Nanny starts another."""


class SlowOnFewer(TrainingCallback):
    """Makes a further worker worth taking in, even on a machine that has no core for it."""

    def before_iteration(self, model, epoch, evals_log):
        time.sleep(0.4 * (xgboost.collective.get_world_size() < WORKERS))
        return False


def fit(client, storage, callbacks=()):
    X, y = lazy_table(ROWS, COLUMNS, partition_bytes=1e6, nan=0.02)
    edge = ROWS * 9 // 10
    with (
        dask_boost.DaskQuantileDMatrix(client, X[:edge], y[:edge], storage=storage) as dtrain,
        dask_boost.DaskQuantileDMatrix(client, X[edge:], y[edge:]) as dvalid,
    ):
        return dask_boost.train(
            client,
            {"colsample_bytree": 0.9, "colsample_bynode": 0.8},
            dtrain,
            ROUNDS,
            evals=[(dvalid, "valid")],
            early_stopping_rounds=10,
            callbacks=[LearningRateScheduler(lambda epoch: 0.5 * 0.98**epoch), *callbacks],
            verbose_eval=False,
            max_restarts=10,  # A stray may hit several attempts in a row.
        )


def is_same(out, expected):
    ours, theirs = (
        np.append(o["booster"].inplace_predict(HOLDOUT), o["history"]["valid"]["rmse"])
        for o in (out, expected)
    )
    same_stop = out["booster"].best_iteration == expected["booster"].best_iteration
    return same_stop and ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-4)


def close(dask_worker):
    dask_worker.loop.add_callback(dask_worker.close_gracefully, True)


def strike(client, address, pid, manner):
    with contextlib.suppress(OSError):  # The other strike may have been there first.
        if manner == "scale down":
            client.cluster.scale(WORKERS - 1)
        elif manner == "lifetime":
            client.run(close, workers=[address], on_error="ignore")
        else:
            os.kill(pid, getattr(signal, manner))


def fail_some_calls(rng, counts):
    """One call in ten fails, half of them after the scheduler has acted on them."""
    send = rpc.send

    async def unreliable(caller, address, call):
        fate = rng.random() if isinstance(caller, Client) else 1
        if fate >= 0.05:
            reply = await send(caller, address, call)
        if fate < 0.1:
            counts["failed call"] += 1
            raise OSError("The connection has failed.")
        return reply

    rpc.send = unreliable


@contextlib.contextmanager
def strays(pids, rng, counts):
    """Connect once to each port that these processes open, and say nothing or nonsense."""

    def listening():
        connections = psutil.net_connections("tcp")
        return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN and c.pid in pids}

    def knock():
        while not stopped.wait(0.05):
            for address in listening() - seen:
                seen.add(address)
                with contextlib.suppress(OSError):
                    stray = opened.enter_context(socket.create_connection(address, 1))
                    counts["stray"] += 1
                    stray.sendall(rng.bytes(rng.choice([0, 4, 300])))

    seen, stopped, thread = listening(), threading.Event(), threading.Thread(target=knock)
    with contextlib.ExitStack() as opened:
        thread.start()
        opened.callback(thread.join)
        opened.callback(stopped.set)
        yield


def resize(client, count):
    client.cluster.scale(count)
    while len(client.nthreads()) != count:
        time.sleep(0.05)


def disturbed_fit(client, rng, seconds, counts):
    is_growing = rng.random() < 0.4
    resize(client, WORKERS - is_growing)
    workers = sorted(client.run(os.getpid, on_error="ignore").items(), key=lambda item: item[1])
    count = rng.integers(1, 3) - is_growing
    manners = list(rng.choice(list(MANNERS), count, p=list(MANNERS.values())))
    victims = rng.choice(len(workers), len(manners), replace=False)
    # The first strike falls within the fit, and the second often within its recovery.
    times = np.cumsum(rng.uniform(0.02, 0.75 * seconds, len(manners)))
    timers = [
        threading.Timer(at, strike, (client, *workers[victim], manner))
        for at, victim, manner in zip(times, victims, manners, strict=True)
    ]
    if is_growing:
        manners.append("scale up")
        timers.append(threading.Timer(rng.uniform(0, seconds / 2), client.cluster.scale, [WORKERS]))
    for timer in timers:
        timer.start()
    with strays({pid for _, pid in workers}, rng.spawn(1)[0], counts):
        out = fit(client, str(rng.choice(["memory", "disk"])), [SlowOnFewer()] * is_growing)
    for timer in timers:
        timer.cancel()
        timer.join()
    for _, pid in workers:  # One that froze too late for the fit to notice.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
    return out, manners


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    describe_machine()
    logging.getLogger("dask_boost").setLevel(logging.ERROR)
    # Left alone, Dask closes a Nanny whose worker is down again 15 s after an earlier loss.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "1h", "boost.worker-timeout": "5s"})
    rng, counts, right, disturbed = np.random.default_rng(args.seed), collections.Counter(), 0, 0
    with cluster(WORKERS, tls=True) as client:
        fit(client, "memory")
        start = time.monotonic()
        expected = fit(client, "memory")
        seconds = time.monotonic() - start
        fail_some_calls(rng.spawn(1)[0], counts)
        for number in range(args.fits):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            out, manners = disturbed_fit(client, rng, seconds, counts)
            recoveries, same = out["report"].recoveries, is_same(out, expected)
            resizes = out["report"].resizes
            right, disturbed = right + same, disturbed + bool(recoveries or resizes)
            events = [f"restart while {recovery.phase}" for recovery in recoveries]
            events += ["retirement" if own.left else "join" for own in resizes]
            counts.update(events)
            times = (f"{own.seconds:.1f} s" for own in (*recoveries, *resizes))
            story = ", ".join(map(" ".join, zip(events, times, strict=True)))
            print(
                f"{number} {'right' if same else 'WRONG'} {'+'.join(manners)}: {story}", flush=True
            )
        faulthandler.cancel_dump_traceback_later()
    print(f"{right} of {args.fits} right; {disturbed} disturbed in time; {dict(counts)}")
    raise SystemExit(right != args.fits)


if __name__ == "__main__":
    main()
