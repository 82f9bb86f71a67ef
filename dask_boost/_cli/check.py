"""Implements ``dask boost check``. Each check yields findings, which are printed as they come."""

from __future__ import annotations

import concurrent.futures
import functools
import platform
import posixpath
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import click
import dask
import dask.array as da
import numpy as np
import xgboost
from dask.utils import format_bytes
from distributed import Client

import dask_boost
from dask_boost._cli.cluster import Cluster
from dask_boost._client import connection
from dask_boost._config import Limits
from dask_boost._planning.memory import MIB, RESERVED
from dask_boost._planning.resources import WorkerResources
from dask_boost._prediction.request import cluster_workers
from dask_boost._worker import inspection

OK, WARNING, FAILED = "ok", "warning", "FAILED"
_TOTAL_SECONDS, _STEP_SECONDS, _PEER_SECONDS = 50, 20, 5
_SETTINGS = {
    "boost.progress": False,
    "boost.wait-for-workers": "10s",
    "boost.worker-timeout": "10s",
    "distributed.comm.timeouts.connect": "10s",
}
_MUST_MATCH = ("dask_boost", "xgboost", "dask", "distributed")
_SHOULD_MATCH = ("python", "numpy", "pandas", "pyarrow", "scipy")
_FOR_GPUS = ("cupy", "dask_cuda", "cudf")
_NETWORK_DISKS = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "fuse")
_LEAST_ROOM, _LEAST_DISK = 64 * MIB, 1024 * MIB
_MOST_PEERS, _MOST_NAMES = 16, 4


class Finding(NamedTuple):
    level: str
    text: str


def check(cluster: Cluster, say: Callable[[str], None]) -> None:
    """Print what the cluster has and lacks, and fail if it is not ready to train."""
    deadline, failures = time.monotonic() + _TOTAL_SECONDS, 0
    say(f"dask_boost {dask_boost.__version__} on {platform.platform()}")
    with dask.config.set(_SETTINGS), cluster.connect() as client:
        for topic, find in _CHECKS.items():
            seconds = min(_STEP_SECONDS, deadline - time.monotonic())
            for level, text in _findings(find, client, seconds):
                (say if level == OK else click.echo)(f"{level:8}{topic}: {text}")
                failures += level == FAILED
            if failures and find is _versions:
                break  # The other checks need dask_boost everywhere.
    if failures:
        raise click.ClickException("The cluster is not ready. See the lines that say FAILED.")
    say("The cluster is ready.")


def _findings(
    find: Callable[[Client], Iterable[Finding]], client: Client, seconds: float
) -> list[Finding]:
    """Run a check for at most so many seconds. Its error becomes a finding."""
    found: list[Finding] = []
    running, cancelled = connection.start_thread(lambda: found.extend(find(client)))
    if not concurrent.futures.wait([running], max(0, seconds)).done:
        cancelled.set()
        text = "It took too long. Try again when no other fit is running and no worker is frozen."
        return [*found, Finding(FAILED, text)]
    if error := running.exception():
        found.append(Finding(FAILED, " ".join(str(error).split()) or repr(error)))
    return found


def _grouped(findings: Mapping[str, Iterable[Finding]]) -> Iterator[Finding]:
    """Yield each distinct finding once, with the names of the workers that have it."""
    having = defaultdict(list)
    for name, own in findings.items():
        for finding in own:
            having[finding].append(name)
    for (level, text), names in having.items():
        more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
        yield Finding(level, f"[{', '.join(names[:_MOST_NAMES])}{more}] {text}")


def _versions(client: Client) -> Iterator[Finding]:
    def installed(names: tuple[str, ...]) -> dict[str, str | None]:
        """Dask sends this function's code, so it runs where dask_boost is missing."""
        import importlib.metadata
        import platform
        import re

        # A package's builds have names such as xgboost-cpu and cupy-cuda13x.
        versions = {
            re.sub(r"-(cpu|cu(da)?\d+x?)$", "", str(own.name)).replace("-", "_"): own.version
            for own in reversed(list(importlib.metadata.distributions()))
        }
        return {name: versions.get(name) for name in names} | {"python": platform.python_version()}

    names = (*_MUST_MATCH, *_SHOULD_MATCH, *_FOR_GPUS)
    ours = installed(names)
    places = {"client": ours, "scheduler": client.run_on_scheduler(installed, names)}
    places |= client.run(installed, names)

    def compared(theirs: Mapping[str, str | None]) -> Iterator[Finding]:
        yield Finding(OK, ", ".join(f"{name} {own}" for name, own in theirs.items() if own))
        for name in (*_MUST_MATCH, *_SHOULD_MATCH):
            if theirs[name] != ours[name]:
                yield Finding(
                    FAILED if name in _MUST_MATCH and ours[name] else WARNING,
                    f"{name} is {theirs[name] or 'missing'}. Install the client's {ours[name]}.",
                )

    return _grouped({place: compared(own) for place, own in places.items()})


def _workers(client: Client) -> Iterator[Finding]:
    limits, threads = Limits.from_config(), client.nthreads()
    inspections = client.run(inspection.inspect, limits, on_error="return")

    def described(worker: WorkerResources) -> Iterator[Finding]:
        if isinstance(found := inspections[worker.address], Exception):
            yield Finding(FAILED, f"{found} Check the spill folder, boost.disk.directory.")
            return
        yield from _threads_and_memory(worker, threads[worker.address], found, limits)
        yield from _disk(found, limits)
        yield from _gpus(worker, found)

    return _grouped({worker.name: described(worker) for worker in cluster_workers(client)})


def _threads_and_memory(
    worker: WorkerResources, threads: int, found: inspection.Inspection, limits: Limits
) -> Iterator[Finding]:
    allowed = int(limits.memory_fraction * worker.memory_limit)
    yield Finding(
        OK,
        f"A fit gets {worker.nthread} of its {threads} threads, and {format_bytes(allowed)} of its "
        f"{format_bytes(worker.memory_limit)} of memory.",
    )
    if worker.nthread < threads:
        yield Finding(WARNING, "Its host has fewer cores than threads. Lower --nthreads.")
    if allowed - found.resident - RESERVED < _LEAST_ROOM:
        yield Finding(
            FAILED,
            f"It takes {format_bytes(found.resident)} already, which leaves a fit no room. Raise "
            "--memory-limit, or free what it holds.",
        )


def _disk(found: inspection.Inspection, limits: Limits) -> Iterator[Finding]:
    # Each worker has a folder of its own inside the one that the user has chosen.
    folder = found.folder if limits.disk_directory else posixpath.dirname(found.folder)
    kind = f"{found.file_system}{', rotational' * found.spins}"
    yield Finding(OK, f"It spills to {folder} ({kind}), with {found.free / 2**30:.0f} GiB free.")
    problems = {
        "takes up memory": found.is_in_memory,
        "is on the network, and so is slow": found.file_system.startswith(_NETWORK_DISKS),
        "is nearly full": found.free < _LEAST_DISK,
    }
    for problem in filter(problems.get, problems):
        yield Finding(WARNING, f"That folder {problem}. Set boost.disk.directory to a local disk.")


def _gpus(worker: WorkerResources, found: inspection.Inspection) -> Iterator[Finding]:
    cuda, build = worker.cuda, f"XGBoost is built with {found.build}."
    if cuda.obstacle:
        level = FAILED if cuda.is_dedicated else WARNING if cuda.gpus else OK
        yield Finding(level, f"It trains only on CPUs, because {cuda.obstacle}. {build}")
    else:
        yield Finding(OK, f"It sees {', '.join(own.name for own in cuda.gpus)}. {build}")


def _network(client: Client) -> Iterator[Finding]:
    addresses = [worker.address for worker in cluster_workers(client)]
    count = min(_MOST_PEERS, len(addresses) - 1)
    peers = {own: (2 * addresses)[i + 1 : i + 1 + count] for i, own in enumerate(addresses)}
    silent = client.run(inspection.unreachable, peers, _PEER_SECONDS, workers=addresses)

    def described(others: list[str]) -> Finding:
        if not others:
            return Finding(OK, f"It reaches all {count} of the other workers that it has tried.")
        return Finding(
            FAILED,
            f"It cannot reach {', '.join(others[:_MOST_NAMES])}. Allow TCP between the workers, or "
            "start them with another --interface.",
        )

    return _grouped({address: [described(others)] for address, others in silent.items() if count})


def _fit(device: str, client: Client) -> Iterator[Finding]:
    """Train on every worker that has a device, and compare with XGBoost in this process."""
    workers = [own for own in cluster_workers(client) if device == "cpu" or not own.cuda.obstacle]
    if not workers:
        return
    # With so few distinct values, any bins give the same trees.
    rng = np.random.default_rng(0)
    X = rng.integers(0, 16, (2000 + 4 * sum(own.nthread for own in workers), 4)).astype(np.float32)
    y, params = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=len(X)), {"max_depth": 3}
    features, labels = da.from_array(X, (1000, -1)), da.from_array(y, 1000)
    with dask_boost.DaskQuantileDMatrix(client, features, labels) as dtrain:
        out = dask_boost.train(client, params | {"device": device}, dtrain, 3, max_restarts=0)
    expected = xgboost.train(params | {"nthread": 1}, xgboost.DMatrix(X, y), 3).inplace_predict(X)
    error, ranks = (
        abs(out["booster"].inplace_predict(X) - expected).max(),
        out["report"].plan.workers,
    )
    where = f"{len(ranks)} worker{'s' * (len(ranks) > 1)}"
    if not error < 1e-3 * y.std():
        text = (
            f"Its predictions on {where} are off by up to {error:.3g}. Please report this output."
        )
        yield Finding(FAILED, text)
        return
    yield Finding(OK, f"A small fit on {where} gives the model of XGBoost on the client's CPU.")
    if device == "cuda":
        nccl = "NCCL has joined the GPUs" if ranks[1:] else "NCCL is not needed for one GPU"
        yield Finding(OK, f"CuPy has compiled a kernel with NVRTC, and {nccl}.")


_CHECKS: dict[str, Callable[[Client], Iterable[Finding]]] = {
    "versions": _versions,
    "workers": _workers,
    "network": _network,
    "CPU": functools.partial(_fit, "cpu"),
    "GPU": functools.partial(_fit, "cuda"),
}
