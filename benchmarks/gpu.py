"""Time and GPU memory on a LocalCUDACluster: beside xgboost.dask, and beyond the GPUs' limit."""

import argparse
import contextlib
import functools
import threading
import time

import cupy
import pandas as pd
import pynvml
import xgboost.dask
from dask.utils import parse_bytes
from dask_cuda import LocalCUDACluster
from distributed import Client, wait
from harness import MIB, alternate, describe_machine, lazy_table, warm_up

import dask_boost

COLUMNS = 200


@contextlib.contextmanager
def cuda_cluster(**options):
    with (
        LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(warm_up)
        yield client


def used_bytes():
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return max(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)


def timed_fit(library, client, X, y, rounds):
    """Also how much the fullest GPU grew by, which is ours only if nothing else uses it."""
    samples, done = [used_bytes()], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(used_bytes())

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    dtrain = library.DaskQuantileDMatrix(client, X, y)
    out = library.train(client, {"device": "cuda"}, dtrain, rounds)
    seconds = time.perf_counter() - start
    done.set()
    if library is dask_boost:
        print(out["report"])
    return {"seconds": seconds, "GPU MiB": (max(samples) - samples[0]) / MIB}


def resident(library, args):
    with cuda_cluster() as client:
        table = lazy_table(args.rows * len(client.nthreads()), COLUMNS)
        X, y = client.persist([part.map_blocks(cupy.asarray) for part in table])
        wait([X, y])
        return timed_fit(library, client, X, y, args.rounds)


def paged(args):
    """A bin takes a byte, so the bins alone are four times the limit, and the floats sixteen."""
    with cuda_cluster(device_memory_limit=args.limit) as client:
        rows = 4 * args.limit // (5 * COLUMNS) * len(client.nthreads())
        return timed_fit(dask_boost, client, *lazy_table(rows, 5 * COLUMNS), args.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["resident", "paged"])
    parser.add_argument("--rows", type=int, default=5_000_000, help="for each GPU, if resident")
    parser.add_argument("--limit", type=parse_bytes, default="2GiB", help="of a GPU, if paged")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    print(f"{pynvml.nvmlDeviceGetCount()} of {card}")
    if args.case == "paged":
        print(paged(args))
        return
    runs = {m.__name__: functools.partial(resident, m, args) for m in (dask_boost, xgboost.dask)}
    medians = pd.DataFrame(alternate(runs, args.repeats))
    print(medians.assign(ratio=medians["dask_boost"] / medians["xgboost.dask"]).round(3))


if __name__ == "__main__":
    main()
