"""Fresh clusters whose workers are measured from outside, and data for them. Linux only."""

import contextlib
import importlib
import logging
import platform
import re
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import scipy.sparse
import xgboost
from distributed import Client, LocalCluster

MIB = 2**20


def describe_machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{dask.system.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, "
        f"Python {platform.python_version()}, XGBoost {xgboost.__version__}, "
        f"Dask {dask.__version__}"
    )


def warm_up():
    """Imports are paid once in a worker's life, so no library is charged for them."""
    for module in ("dask_boost", "xgboost.dask"):
        importlib.import_module(module)


@contextlib.contextmanager
def cluster(workers=2, threads=1, memory_limit="auto", tls=False, all_workers=True):
    """Most benchmarks are about several ranks, which a small fit would not choose to have."""
    with (
        dask.config.set({"boost.use-all-workers": all_workers}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
            security=tls or None,
            protocol="tls" if tls else None,
        ) as local,
        Client(local) as client,
    ):
        client.run(warm_up)
        yield client


@dataclass
class Measurement:
    seconds: float = 0
    cpu_seconds: float = 0
    peaks: dict = field(default_factory=dict)
    """The kernel's high-water mark of each worker's resident set, in bytes."""

    @property
    def peak(self):
        return max(self.peaks.values())


@contextlib.contextmanager
def measure(client):
    """Raises if a worker process died meanwhile."""
    workers = {
        w: psutil.Process(pid) for w, pid in client.run(lambda: psutil.Process().pid).items()
    }

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in workers.values())

    for process in workers.values():
        reset_peak(process.pid)
    result, cpu, start = Measurement(), cpu_seconds(), time.perf_counter()
    try:
        yield result
    finally:
        result.seconds = time.perf_counter() - start
        result.cpu_seconds = cpu_seconds() - cpu
        for address, process in workers.items():
            result.peaks[address] = peak_of(process.pid)


def reset_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_of(pid)


def peak_of(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def alternate(runs, repeats):
    """Take turns at some functions that return dicts of figures. Returns each one's medians."""
    figures = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            figures[name].append(run())
            print(f"  {name}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures[name][-1].items()))
    return {
        name: {key: statistics.median(run[key] for run in results) for key in results[0]}
        for name, results in figures.items()
    }


def partition(seed, rows, columns, nan=0.0, rare=0):
    """Normal features and then a label. ``rare`` columns are 95% missing."""
    rng = np.random.default_rng(seed)
    table = rng.standard_normal((rows, columns + 1), np.float32)
    X = table[:, :-1]
    table[:, -1] += 2 * np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + np.abs(X[:, 3])
    if nan:
        X[rng.random(X.shape, np.float32) < nan] = np.nan
    if rare:
        X[:, -rare:][rng.random((rows, rare), np.float32) < 0.95] = np.nan
    return table


TEXT = {"region": 12, "product": 200, "channel": 3}
"""The categorical columns of ``with_gaps``, and their numbers of categories."""


def with_gaps(seed, rows):
    """A frame of 60 features and ``y``. Ten have gaps that tell of it, and one is 95% empty."""
    table, rng = partition(seed, rows, 60 - len(TEXT)), np.random.default_rng([seed, 1])
    y, effects = table[:, -1].copy(), np.random.default_rng(0)
    frame = pd.DataFrame(table[:, :-1]).add_prefix("x")
    for name, count in TEXT.items():
        codes = rng.integers(0, count, rows)
        y += effects.normal(0, 0.5, count)[codes]
        frame[name] = pd.Categorical.from_codes(codes, [f"{name} {i}" for i in range(count)])
    shares = {f"x{6 * i}": 0.02 + 0.04 * i for i in range(8)} | {"region": 0.1, "product": 0.2}
    for name, share in (shares | {"x55": 0.95}).items():
        gaps = rng.random(rows) < share
        frame[name] = frame[name].mask(gaps)
        y += effects.normal(0, 0.5) * gaps
    return frame.assign(y=y)


def lazy_table(rows, columns, partition_bytes=40e6, **options):
    """Features and labels that exist only a partition at a time."""
    chunks = da.core.normalize_chunks((int(partition_bytes / 4 / columns), -1), (rows, columns + 1))

    def make(block_id):
        return partition(block_id[0], chunks[0][block_id[0]], columns, **options)

    table = da.map_blocks(make, chunks=chunks, meta=np.empty((0, 0), np.float32))
    return table[:, :-1], table[:, -1]


TASKS = {
    "rare": {"objective": "binary:logistic"},
    "balanced": {"objective": "binary:logistic"},
    "regression": {"objective": "reg:squarederror"},
    "outliers": {"objective": "reg:squarederror"},
    "intricate-rare": {"objective": "binary:logistic"},
    "intricate-balanced": {"objective": "binary:logistic"},
    "intricate-regression": {"objective": "reg:squarederror"},
}
"""Kinds of labels. Trees learn the first four within 200 rounds, and the others far more slowly."""


def task_partition(task, seed, rows, columns):
    """Normal features and then a label, which has ever weaker effects for more rows to uncover."""
    rng, is_intricate = np.random.default_rng(seed), task.startswith("intricate")
    table = rng.standard_normal((columns + 1, rows), np.float32)
    X, y = table[:-1], table[-1]
    signal = 0 if is_intricate else np.sin(2 * X[0]) + X[1] * X[2] / 2
    for i in range(min(columns, 24)):
        a, b, c = X[i], X[(3 * i + 1) % columns], X[(5 * i + 2) % columns]
        if is_intricate:
            effect = np.sin(a + b) * np.tanh(1 + c)
        else:
            effect = ((a > i % 3 - 1) & (b < 0.5)) * np.tanh(2 * c)
        signal += np.float32((-1) ** i / np.sqrt(i + 1)) * effect
    if task.endswith("regression"):
        y[:] = signal + y / (2 if is_intricate else 1)
    elif task == "outliers":
        y[:] = signal + rng.standard_t(3, rows)
    else:
        threshold = {"rare": 5.25, "intricate-rare": 8.1}.get(task, 0)  # For 1% of positives.
        y[:] = (3 if is_intricate else 1) * signal + rng.logistic(size=rows) > threshold
    return np.ascontiguousarray(table.T)


def lazy_task(task, rows, columns, partition_bytes=40e6):
    """As ``lazy_table``, with the rows of ``task_partition``."""
    chunks = da.core.normalize_chunks((int(partition_bytes / 4 / columns), -1), (rows, columns + 1))

    def make(block_id):
        return task_partition(task, block_id[0], chunks[0][block_id[0]], columns)

    table = da.map_blocks(make, chunks=chunks, meta=np.empty((0, 0), np.float32))
    return table[:, :-1], table[:, -1]


def sparse_partition(seed, rows, columns, a_row, zipf=True, binary=False):
    """CSR features and a label that a few hundred of the first columns decide."""
    rng = np.random.default_rng(seed)
    odds = 1 / np.arange(1, columns + 1) if zipf else np.ones(columns)
    indices = np.searchsorted(odds.cumsum() / odds.sum(), rng.random(rows * a_row))
    values = rng.lognormal(0, 0.5, rows * a_row).astype(np.float32)
    starts = np.arange(0, rows * a_row + 1, a_row, dtype=np.int32)
    X = scipy.sparse.csr_matrix((values, indices.astype(np.int32), starts), (rows, columns))
    X.sum_duplicates()
    if binary:
        X.data[:] = 1
    effects = np.where(np.arange(columns) < 300, np.random.default_rng(0).normal(size=columns), 0)
    score = X.log1p() @ effects
    return X, (score + rng.logistic(size=rows) > np.median(score)).astype(np.float32)


def lazy_sparse(rows, columns, a_row, partition_rows=25_000, **options):
    """As ``lazy_table``, in CSR blocks."""
    features, labels = [], []
    for seed, length in enumerate(da.core.normalize_chunks(partition_rows, (rows,))[0]):
        X, y = dask.delayed(sparse_partition, nout=2)(seed, length, columns, a_row, **options)
        meta = scipy.sparse.csr_matrix((0, 0), dtype=np.float32)
        features.append(da.from_delayed(X, (length, columns), meta=meta))
        labels.append(da.from_delayed(y, (length,), np.float32))
    return da.concatenate(features), da.concatenate(labels)
