import traceback

import pytest

from dask_boost import DaskBoostError
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin as Plugin
from dask_boost._worker.plugin import BoostWorkerPlugin
from tests.one_loop import call, gen_cluster, probe_workers


def functions_in(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@gen_cluster(workers=0)
async def test_an_error_brings_its_traceback_from_the_scheduler(c, s):
    with pytest.raises(ValueError, match="no worker of that name") as caught:
        await call(c, Plugin.worker_names, ["typo"])
    assert functions_in(caught.value)[-1] == "worker_names"


@gen_cluster(workers=1)
async def test_an_error_brings_its_traceback_from_a_worker(c, s, a):
    await probe_workers(c)
    replies = await call(c, Plugin.call_each, {a.address: Call(BoostWorkerPlugin.usage, "old", [])})
    with pytest.raises(DaskBoostError, match="no longer holds") as caught:
        replies[a.address].result()
    assert functions_in(caught.value)[-2:] == ["usage", "current_attempt"]


@gen_cluster(workers=0)
async def test_a_scheduler_that_lacks_the_handler(c, s):
    del s.handlers["dask_boost"]
    with pytest.raises(DaskBoostError, match="scheduler has lost dask_boost's plugin"):
        await probe_workers(c)
