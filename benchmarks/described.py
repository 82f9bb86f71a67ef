"""The client's and the plugin's own work, on a large cluster that is only described.

It goes up to the first round. The workers' answers are made up, and no task is submitted, so Dask's
scheduling and the merging of summaries are not in it.
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import pickle
import time
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import dask.array as da
import numpy as np
import xgboost
from distributed import Status
from harness import describe_machine

import dask_boost
from dask_boost._binning import summary
from dask_boost._binning.summary import summarise
from dask_boost._blocks.block import BlockKey
from dask_boost._blocks.checksum import Checksum
from dask_boost._client.garbage import rare_full_collections
from dask_boost._input.catalog import BlockInfo, LoadResult
from dask_boost._input.row_order import RowOrder
from dask_boost._input.source import Field
from dask_boost._planning.devices import DeviceRequest
from dask_boost._planning.job import ModelSpec, Usage
from dask_boost._planning.resources import Probe
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import Claim
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session.attempt import FitAttempt, Terms
from dask_boost._session.session import FitSession
from dask_boost._steps import load, plan
from dask_boost._steps.choose import choose_workers
from dask_boost._steps.context import FitContext
from dask_boost._steps.cuts import find_cuts
from dask_boost._steps.shards import build_shards
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import Table
from dask_boost._table.view import View

ROWS, COLUMNS, CORES = 80_000, 50, 16
EVERY_WORKER = Claim(None, frozenset())
WIDTHS = {"data": COLUMNS, "label": 1}


class Worker:
    """Stands for the scheduler's record of a worker, the connection to it, and its plugin."""

    status, last_seen = Status.running, 0

    def __init__(self, number, memory):
        self.name, self.address, self.memory_limit = number, f"tcp://node{number}:1", memory
        self.host, self.blocks = f"node{number}", set()

    async def run(self, function):
        return {"status": "OK"}

    async def dask_boost(self, version, request):
        call = pickle.loads(request)
        answer = getattr(self, call.method.__name__)(*call.args)
        return {"version": version, "reply": pickle.dumps((answer, None))}

    def probe(self):
        names = (self.address, str(self.name), self.host)
        return Probe(
            *names,
            CORES,
            CORES,
            frozenset(range(CORES)),
            "",
            self.memory_limit,
            2**40,
            xgboost.__version__,
        )

    def usage(self, *_):
        return Usage(held=300 * 2**20 + 4096 * self.name, disk_free=2**40)

    def block_keys(self, matrices):
        return {matrices[0]: self.blocks}

    use_blocks = block_keys

    def shard_tokens(self, matrices):
        return {}

    def end_attempt(self, *_):
        return {}, []

    def set_resources(self, *_):
        pass

    begin_attempt = drop_shards = drop_kept_blocks = finish_with_blocks = set_resources


class DescribedSession(FitSession):
    def __init__(self, workers, partitions):
        client = SimpleNamespace(id="client", status="closed")
        super().__init__(client, EVERY_WORKER, DeviceRequest(None), None, id)
        self.loop, self.plugin = asyncio.new_event_loop(), BoostSchedulerPlugin()
        self.cluster, self.partitions, self.seconds = {}, partitions, Counter()
        self.scheduler = SimpleNamespace(
            workers=self.cluster,
            clients={"client"},
            handlers={},
            rpc=self.cluster.get,
            retire_workers=None,
            adaptive_target=None,
            remove_plugin=None,
            extensions={},
        )

        async def join_one_by_one():
            await self.plugin.start(self.scheduler)
            await self.plugin.workers(EVERY_WORKER, xgboost.__version__, 60)
            for worker in workers:
                self.cluster[worker.address] = worker
                self.plugin.add_worker(self.scheduler, worker.address)
                for _ in range(20):
                    await asyncio.sleep(0)
            await self.plugin.workers(EVERY_WORKER, xgboost.__version__, 60)

        with self.timed("plugin: workers join"):
            self.loop.run_until_complete(join_one_by_one())

    @contextlib.contextmanager
    def timed(self, part):
        start = time.process_time()
        yield
        self.seconds[part] += time.process_time() - start

    def timing(self, module, function, part):
        return patch.object(module, function, self.timed(part)(getattr(module, function)))

    def call(self, call):
        caller = SimpleNamespace(scheduler=SimpleNamespace(**self.scheduler.handlers))
        with self.timed("plugin: the fit"):
            return self.loop.run_until_complete(rpc.send(caller, None, call)).result()


class DescribedAttempt(FitAttempt):
    def compute(self, graph, keys, places, workers):
        """At worst Dask deals partitions out in turn, and nearly every block has to move."""
        session = self.session
        with session.timed("making up answers"):
            workers, blocks = list(session.cluster.values()), []
            for i in range(session.partitions):
                for name, width in WIDTHS.items():
                    key, size = BlockKey(name, i, 0), ROWS * width
                    workers[i % len(workers)].blocks.add(key)
                    blocks.append(BlockInfo(key, ROWS, size, size, 0, 1, width, Checksum(ROWS)))
        orders = dict.fromkeys(WIDTHS, RowOrder.from_index((session.partitions * ROWS,), None))
        result = LoadResult(blocks, orders=orders, largest_partition=4 * ROWS * COLUMNS)
        spec = graph[next(iter(places))].args[1]
        return [{spec.targets[0].result_id: result}]

    def run(self, phase, function, specs, combine=None):
        if phase == "summarising":
            values = np.random.default_rng(0).random((5000, COLUMNS), np.float32)
            return [([summary.Node(0, 1, summarise(values, None, 1024))], np.zeros(COLUMNS))]
        cluster = self.session.cluster
        with self.session.timed("making up answers"):
            for address, spec in specs.items() if phase == "loading" else ():
                for pull in spec.pulls:
                    cluster[address].blocks.update(pull.keys)
                    cluster[pull.peer].blocks.difference_update(pull.moved)
        return []


def run(workers, partitions, memory):
    session = DescribedSession([Worker(i, memory) for i in range(workers)], partitions)
    X = da.zeros((partitions * ROWS, COLUMNS), dtype=np.float32, chunks=(ROWS, -1))
    fields = {
        "data": Field.from_collection("data", X),
        "label": Field.from_collection("label", da.ones(len(X), chunks=ROWS)),
    }
    session.matrix = Dataset(session.client, Table(fields), fields["data"], "auto", binned=True)
    attempt = DescribedAttempt(session, Terms())
    gc.collect()  # What the run before has left.
    start = time.process_time()
    with (
        session.timing(load, "partition_graph", "Dask makes its graph"),
        session.timing(plan, "plan_or_refuse", "planner"),
        session.timing(plan, "make_plan", "planner"),
        attempt.running(),
        rare_full_collections(partitions),
    ):
        try:
            context = FitContext(attempt, View(session.matrix), [], ModelSpec())
            load.load(context)
            shard_format = find_cuts(context)
            attempt.adopt(choose_workers(context, attempt.possible_ranks))
            found = plan.plan_and_make_room(context, predicts_margins=False)
            build_shards(context, found, shard_format, {})
            outcome = f"{len(found.workers):,} ranks in {found.workers[0].storage}"
        except dask_boost.BudgetError:
            outcome = "refused"
    session.release()
    others = session.seconds.total() - session.seconds["plugin: workers join"]
    session.seconds["the client's other work"] = time.process_time() - start - others
    del session.seconds["making up answers"]
    session.loop.run_until_complete(session.plugin.close())
    times = ", ".join(f"{part} {seconds:.1f} s" for part, seconds in session.seconds.items())
    print(f"{memory / 2**30:g} GiB a worker, {outcome}: {times}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--partitions", type=int, default=100_000)
    args = parser.parse_args()
    logging.getLogger("dask_boost").setLevel(logging.ERROR)  # There is no dashboard.
    describe_machine()
    for gibibytes in (64, 1.75, 0.75):
        run(args.workers, args.partitions, int(gibibytes * 2**30))


if __name__ == "__main__":
    main()
