"""A scheduler, workers and a client in one event loop, to test the order of messages quickly."""

import asyncio
import contextlib
import functools
from dataclasses import replace
from unittest import mock

import xgboost
from distributed import utils_test

from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import Claim, FitSettings, LeaseRequest
from dask_boost._scheduler.plugin import BoostSchedulerPlugin


def gen_cluster(workers=2, **options):
    """Dask's ``gen_cluster`` with our plugin. The workers are named 0, 1 and so on."""
    decorate = utils_test.gen_cluster(
        [("127.0.0.1", 1)] * workers,
        client=True,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        worker_kwargs={"dashboard_address": "127.0.0.1:0"},
        clean_kwargs={"threads": False, "instances": False},
        **options,
    )

    def decorator(test):
        @functools.wraps(test)
        async def with_plugin(client, *args, **fixtures):
            await client.register_plugin(BoostSchedulerPlugin())
            await test(client, *args, **fixtures)

        # Dask would kill the processes, and drop the settings, of the clusters that tests share.
        spare = {"check_process_leak": lambda check: contextlib.nullcontext(), "reset_config": int}
        return mock.patch.multiple(utils_test, **spare)(decorate(with_plugin))

    return decorator


async def call(client, method, *args):
    """Call the scheduler plugin as a fit does."""
    return (await rpc.send(client, None, rpc.Call(method, *args))).result()


def lease_request(client, fit_id, workers=None, matrices=None, timeout=60):
    """``workers`` and ``matrices`` are strings, in which each character is a name."""
    claim = Claim(workers and frozenset(workers), frozenset(matrices or [fit_id]))
    return LeaseRequest(
        client.id,
        fit_id,
        f"the user of {fit_id}",
        xgboost.__version__,
        claim,
        DeviceRequest(None),
        None,
        replace(FitSettings.from_config(), timeout=timeout),
    )


async def probe_workers(client, xgboost_version=xgboost.__version__):
    every = Claim(None, frozenset())
    return await call(client, BoostSchedulerPlugin.workers, every, xgboost_version, 60)


def plugin_of(server):
    return server.plugins["dask-boost"]


def leases(scheduler):
    """Whether each fit's lease is granted, in order of arrival."""
    return plugin_of(scheduler).debug_state()["leases"]


async def until(condition):
    """The test's own timeout ends a wait that fails."""
    while not condition():
        await asyncio.sleep(0.005)
