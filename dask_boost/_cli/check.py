"""Implements ``dask boost check``. Each check yields findings, which are printed as they come."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import platform
import posixpath
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import click
import dask
import dask.array as da
import numpy as np
import xgboost
from dask.utils import format_bytes
from distributed import Client
from distributed.exceptions import WorkerStartTimeoutError

import dask_boost
from dask_boost import _config
from dask_boost._cli.cluster import Cluster
from dask_boost._config import Limits
from dask_boost._planning.memory import MIB, RESERVED
from dask_boost._planning.resources import WorkerResources
from dask_boost._prediction.request import cluster_workers
from dask_boost._session import connection
from dask_boost._views import counted
from dask_boost._worker import inspection

OK, WARNING, FAILED = "ok", "warning", "FAILED"
_TOTAL_SECONDS, _STEP_SECONDS, _ANSWER_SECONDS = 45, 20, 5
_SETTINGS = {
    "boost.progress": False,
    "boost.wait-for-workers": "10s",
    "distributed.comm.timeouts.connect": "10s",
}
_TOO_LONG = (
    "It took too long. Look at the dashboard for workers whose threads are all busy, and run this "
    "again when the cluster is idle."
)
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
    deadline, is_ready = time.monotonic() + _TOTAL_SECONDS, True
    say(f"dask_boost {dask_boost.__version__} on {platform.platform()}")
    with dask.config.set(_SETTINGS), contextlib.ExitStack() as stack:
        for topic, (level, text) in _all_findings(cluster, stack, deadline):
            (say if level == OK else click.echo)(f"{level:8}{topic}: {text}")
            is_ready &= level != FAILED
    if not is_ready:
        raise click.ClickException("The cluster is not ready. See the lines that say FAILED.")
    say("The cluster is ready.")


def _all_findings(
    cluster: Cluster, stack: contextlib.ExitStack, deadline: float
) -> Iterator[tuple[str, Finding]]:
    """Connect, and yield each topic's findings. After a failure, the rest would fail too."""
    try:
        client = stack.enter_context(cluster.connect())
    except WorkerStartTimeoutError:
        yield "cluster", Finding(FAILED, "It has too few workers. Start them with `dask worker`.")
        return
    except OSError as error:
        remedy = "Check the address, and that `dask scheduler` is running there."
        yield "cluster", Finding(FAILED, f"{error}. {remedy}")
        return
    has_failed = False
    for topic, find in _CHECKS.items():
        seconds = deadline - time.monotonic()
        if has_failed or seconds <= 0:
            reason = "what has failed above" if has_failed else "lack of time"
            yield topic, Finding(WARNING if has_failed else FAILED, f"Not checked, for {reason}.")
            continue
        # CUDA and NCCL may take long to start.
        for finding in _findings(
            find, client, seconds if topic == "GPU" else min(seconds, _STEP_SECONDS)
        ):
            yield topic, finding
            has_failed |= finding.level == FAILED


def _findings(
    find: Callable[[Client], Iterable[Finding]], client: Client, seconds: float
) -> list[Finding]:
    """Run a check for at most so many seconds. Its error becomes a finding."""
    found: list[Finding] = []
    running, cancelled = connection.start_thread(lambda: found.extend(find(client)))
    if not concurrent.futures.wait([running], seconds).done:
        cancelled.set()
        return [*found, Finding(FAILED, _TOO_LONG)]
    error = running.exception()
    if error:
        found.append(Finding(FAILED, " ".join(str(error).split()) or repr(error)))
    return found


def _known_workers(client: Client) -> dict[str, dict[str, Any]]:
    """Return what the scheduler knows of each worker, by address, in the order of their names."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return dict(sorted(workers.items(), key=lambda item: str(item[1]["name"])))


def _grouped(findings: Mapping[str, Iterable[Finding]]) -> Iterator[Finding]:
    """Yield each distinct finding once, with the names of the workers that have it."""
    having = defaultdict(list)
    for name, of_worker in findings.items():
        for finding in of_worker:
            having[finding].append(name)
    for (level, text), names in having.items():
        more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
        yield Finding(level, f"[{', '.join(names[:_MOST_NAMES])}{more}] {text}")


def _versions(client: Client) -> Iterator[Finding]:
    def installed(names: tuple[str, ...]) -> dict[str, str | None]:
        """Dask sends this function's code, so it runs where dask_boost is missing."""
        import importlib.metadata
        import platform
        import re

        # A package's builds have names such as xgboost-cpu and cupy-cuda13x.
        versions = {
            re.sub(r"-(cpu|cu(da)?\d+x?)$", "", str(package.name)).replace(
                "-", "_"
            ): package.version
            for package in reversed(list(importlib.metadata.distributions()))
        }
        return {name: versions.get(name) for name in names} | {"python": platform.python_version()}

    names = (*_MUST_MATCH, *_SHOULD_MATCH, *_FOR_GPUS)
    ours = installed(names)

    async def ask(address: str) -> dict[str, str | None] | None:
        with contextlib.suppress(OSError):
            asking = client.run(installed, names, workers=[address])
            return (await asyncio.wait_for(asking, _ANSWER_SECONDS)).get(address)
        return None

    async def ask_all() -> list[Any]:
        return await asyncio.gather(*map(ask, workers))

    workers = _known_workers(client)
    places = {"client": ours, "scheduler": client.run_on_scheduler(installed, names)}
    places |= zip(
        (f"{info['name']}" for info in workers.values()), client.sync(ask_all), strict=True
    )

    def compared(theirs: Mapping[str, str | None] | None) -> Iterator[Finding]:
        if theirs is None:
            yield Finding(FAILED, "It does not answer. Look at its log, and restart it.")
            return
        yield Finding(
            OK, ", ".join(f"{name} {version}" for name, version in theirs.items() if version)
        )
        for name in (*_MUST_MATCH, *_SHOULD_MATCH):
            if theirs[name] != ours[name]:
                yield Finding(
                    FAILED if name in _MUST_MATCH and ours[name] else WARNING,
                    f"{name} is {theirs[name] or 'missing'}. Install the client's {ours[name]}.",
                )

    return _grouped({place: compared(versions) for place, versions in places.items()})


def _workers(client: Client) -> Iterator[Finding]:
    limits, known = Limits.from_config(), _known_workers(client)
    usable = {worker.address: worker for worker in cluster_workers(client)}
    inspections = client.run(inspection.inspect, limits, on_error="return")

    def described(address: str) -> Iterator[Finding]:
        found = inspections.get(address)
        if known[address]["status"] == "paused":
            yield Finding(
                FAILED, "Dask has paused it for memory. Free what it holds, or restart it."
            )
        elif address not in usable or found is None:
            yield Finding(FAILED, "It is leaving, or does not answer. Look at its log.")
        elif isinstance(found, OSError):
            yield Finding(FAILED, f"It cannot spill: {found}. Set boost.disk.directory.")
        elif isinstance(found, Exception):
            yield Finding(FAILED, str(found))
        else:
            yield from _threads_and_memory(
                usable[address], known[address]["nthreads"], found, limits
            )
            yield from _disk(found, limits)
            yield from _gpus(usable[address], found)

    if not known:
        yield Finding(FAILED, "All workers have left. Look at their logs.")
    yield from _grouped({str(info["name"]): described(address) for address, info in known.items()})


def _threads_and_memory(
    worker: WorkerResources, threads: int, found: inspection.Inspection, limits: Limits
) -> Iterator[Finding]:
    allowed = int(limits.memory_fraction * worker.memory_limit)
    yield Finding(
        OK,
        f"A fit gets {counted(worker.nthread, 'thread')}, and "
        f"{format_bytes(allowed)} of its {format_bytes(worker.memory_limit)} of memory.",
    )
    if worker.nthread < threads:
        yield Finding(WARNING, f"Its host lacks the cores for {threads} threads. Lower --nthreads.")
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
    if not cuda.obstacle:
        yield Finding(OK, f"It sees {', '.join(gpu.name for gpu in cuda.gpus)}. {build}")
    elif cuda.is_dedicated or found.has_nvidia_driver:
        level = FAILED if cuda.is_dedicated else WARNING
        yield Finding(level, f"It trains only on CPUs, because {cuda.obstacle}. {build}")
    else:
        yield Finding(OK, f"Its host has no NVIDIA driver. {build}")


def _network(client: Client) -> Iterator[Finding]:
    names = {worker.address: worker.name for worker in cluster_workers(client)}
    addresses, count = list(names), min(_MOST_PEERS, len(names) - 1)
    peers = {address: (2 * addresses)[i + 1 : i + 1 + count] for i, address in enumerate(addresses)}
    silent = client.run(inspection.unreachable, peers, _ANSWER_SECONDS, workers=addresses)

    def described(others: list[str]) -> Finding:
        if not others:
            return Finding(OK, f"It reaches the other workers ({count} tried).")
        return Finding(
            FAILED,
            f"It cannot reach {', '.join(others[:_MOST_NAMES])}. Allow TCP between the workers, or "
            "start them with another --interface.",
        )

    return _grouped(
        {names[address]: [described(others)] for address, others in silent.items() if count}
    )


def _fit(device: str, client: Client) -> Iterator[Finding]:
    """Train on every worker that has a device, and compare with XGBoost in this process."""
    workers = [
        worker for worker in cluster_workers(client) if device == "cpu" or not worker.cuda.obstacle
    ]
    if not workers:
        yield Finding(
            FAILED if device == "cpu" else OK, "Not checked, as no worker has a usable one."
        )
        return
    # With so few distinct values, any bins give the same trees.
    rng = np.random.default_rng(0)
    X = rng.integers(0, 16, (2000 + 4 * sum(worker.nthread for worker in workers), 4)).astype(
        np.float32
    )
    y, params = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=len(X)), {"max_depth": 3}
    features, labels = da.from_array(X, (1000, -1)), da.from_array(y, 1000)
    with (
        _config.temporarily({"boost.use-all-workers": True}),
        dask_boost.DaskQuantileDMatrix(client, features, labels) as dtrain,
    ):
        out = dask_boost.train(client, params | {"device": device}, dtrain, 3)
    expected = xgboost.train(params | {"nthread": 1}, xgboost.DMatrix(X, y), 3).inplace_predict(X)
    error = abs(out["booster"].inplace_predict(X) - expected).max()
    ranks = out["report"].plan.workers
    for recovery in out["report"].recoveries:
        yield Finding(FAILED, f"{recovery.cause} Look at the workers' logs.")
    where = counted(len(ranks), "worker")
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
