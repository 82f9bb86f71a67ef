"""The planner's choices, given its own projections.

That the projections hold on real workers is checked in ``tests/steps/test_memory.py``.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from dask.utils import parse_bytes

from dask_boost._planning.budget import budgets, representative_workers
from dask_boost._planning.job import Job, MatrixStats, ModelSpec, Usage
from dask_boost._planning.refusal import plan_or_refuse
from dask_boost._planning.resources import WorkerResources

MIB, GIB = 2**20, 2**30
IDLE = Usage(held=240 * MIB)


def cluster(*limits, threads=None, usage=IDLE):
    workers = [
        WorkerResources(
            f"tcp://host{i}", str(i), f"host{i}", threads[i] if threads else 1, int(limit)
        )
        for i, limit in enumerate(limits)
    ]
    return budgets(workers, [usage] * len(workers), 0.75)


def job(rows, width, model_spec=None, evals=(), **matrix):
    model_spec = model_spec or ModelSpec()
    return Job(
        (MatrixStats(rows, width, **matrix), *evals),
        model_spec,
        width * model_spec.max_bin,
        model_spec.max_bin,
    )


def storages(plan):
    assert plan.fits, plan.refusal
    return [worker.storage for worker in plan.workers]


def test_each_worker_uses_memory_if_it_can():
    assert storages(plan_or_refuse(job(10**6, 50), cluster(GIB, GIB))) == ["memory", "memory"]
    assert storages(plan_or_refuse(job(10**7, 100), cluster(8 * GIB, GIB))) == ["memory", "disk"]
    assert storages(plan_or_refuse(job(1000, 5, storage="disk"), cluster(GIB))) == ["disk"]


def test_missing_values_and_sparse_columns_make_the_cache_larger():
    def disk(**matrix):
        (worker,) = plan_or_refuse(job(4 * 10**6, 400, **matrix), cluster(GIB)).workers
        return worker.disk / (16 * 10**8) - 4  # Bytes a value, without the raw blocks.

    assert 2 < disk() < 3
    assert 5 < disk(has_missing=True) < 6
    assert 13 < disk(has_missing=True, has_sparse_column=True) < 14


def test_a_great_many_pages_are_made_larger():
    def page(rows):
        (worker,) = plan_or_refuse(job(rows, 500, ModelSpec(max_depth=8)), cluster(2 * GIB)).workers
        assert worker.fits
        return worker._layout.batch_words

    assert page(8 * 10**6) > page(10**6)


def test_a_roomy_worker_has_larger_pages():
    plan = plan_or_refuse(job(10**6, 100, storage="disk"), cluster(GIB, 16 * GIB))
    assert [worker._layout.batch_words for worker in plan.workers] == [2**23, 2**26]


def test_rows_follow_threads_until_memory_stops_them():
    small = plan_or_refuse(job(9000, 5), cluster(GIB, GIB, threads=[2, 1]))
    assert [worker.rows for worker in small.workers] == pytest.approx([6000, 3000], abs=1)
    large = plan_or_refuse(job(50 * 10**6, 5), cluster(8 * GIB, GIB))
    assert large.fits
    assert 5 * 10**6 < large.workers[1].rows < 12 * 10**6


def test_a_worker_with_no_room_is_left_out():
    plan = plan_or_refuse(job(10**6, 50), cluster(GIB, 300 * MIB))
    assert [(worker.name, worker.rows) for worker in plan.workers] == [("0", 10**6)]


def test_the_histogram_cache_shrinks_to_fit():
    deep = job(10**6, 50, ModelSpec(max_depth=14, rounds=3))
    assert plan_or_refuse(deep, cluster(16 * GIB)).max_cached_hist_node == 2**14 - 1
    tight = plan_or_refuse(deep, cluster(16 * GIB, GIB))
    assert tight.fits
    assert 512 <= tight.max_cached_hist_node < 2000


def test_a_round_count_left_to_early_stopping_is_not_refused():
    assert plan_or_refuse(
        job(10**6, 20, ModelSpec(max_depth=10, rounds=100_000)), cluster(GIB)
    ).fits


def test_min_child_weight_bounds_deep_trees():
    deep = ModelSpec(max_depth=0, lossguide=True, rounds=3)
    assert not plan_or_refuse(job(6 * 10**6, 2, deep), cluster(GIB)).fits
    assert plan_or_refuse(
        job(6 * 10**6, 2, replace(deep, least_leaf_rows=10_000)), cluster(GIB)
    ).fits


def test_an_earlier_layout_is_kept_while_it_fits():
    crowded = plan_or_refuse(job(4 * 10**6, 50), cluster(GIB, usage=Usage(held=500 * MIB)))
    assert storages(crowded) == ["disk"]
    assert storages(plan_or_refuse(job(4 * 10**6, 50), cluster(2 * GIB))) == ["memory"]
    earlier = replace(IDLE, layout=crowded.workers[0]._layout)
    assert storages(plan_or_refuse(job(4 * 10**6, 50), cluster(2 * GIB, usage=earlier))) == ["disk"]


def test_built_shards_need_no_room_to_be_built_again():
    first = plan_or_refuse(job(10**7, 100), cluster(2 * GIB)).workers[0]
    usage = replace(IDLE, layout=first._layout, disk_allowance=first.disk // 2)
    assert not plan_or_refuse(job(10**7, 100), cluster(2 * GIB, usage=usage)).fits
    assert plan_or_refuse(
        job(10**7, 100), cluster(2 * GIB, usage=replace(usage, has_all_shards=True))
    ).fits


def test_dasks_own_data_makes_way():
    plan = plan_or_refuse(
        job(2 * 10**6, 50), cluster(GIB, usage=replace(IDLE, spillable=400 * MIB))
    )
    assert storages(plan) == ["memory"]
    assert 0 < plan.workers[0]._dask_bytes_to_spill < 400 * MIB


def test_workers_on_one_file_system_share_its_free_space():
    workers = [WorkerResources(f"tcp://host:{i}", str(i), "host", 1, GIB) for i in range(2)]
    shared = budgets(workers, [replace(IDLE, disk_free=10 * GIB)] * 2, 0.75)
    assert [budget.disk_allowed for budget in shared] == [5 * GIB] * 2


@pytest.mark.parametrize(
    ("refused", "usage", "message"),
    [
        (job(300 * 10**6, 5), IDLE, r"Worker 0 .* allowed 768.00 MiB .* per-row state.* \d+ such"),
        (
            job(10**6, 500, ModelSpec(max_depth=12, matrix_has_max_bin=True)),
            IDLE,
            r"max_bin=\d+ on a new matrix",
        ),
        (job(10**5, 5, ModelSpec(parallel_trees=10**6)), IDLE, r"num_parallel_tree=\d+"),
        (job(10**6, 500, ModelSpec(max_depth=12)), IDLE, r"histograms.*max_depth=\d;.*max_bin=\d+"),
        (job(10**7, 100, storage="memory"), IDLE, 'is bins.*storage="auto"'),
        (job(10**7, 100), replace(IDLE, disk_free=GIB), "of disk .* allowed 1.00 GiB"),
        (job(10**7, 100), replace(IDLE, disk_allowance=GIB), "boost.disk.limit"),
        (job(10**7, 100), replace(IDLE, disk_is_memory=True), "tmpfs"),
        (job(10**8, 500), replace(IDLE, disk_free=GIB), r"\d\.\d+ GiB of memory a worker and \d+"),
        (
            job(10**7, 5, ModelSpec(custom_metric=True), evaluated=True),
            IDLE,
            "largest term is custom metric.*XGBoost's own metrics",
        ),
        (job(10**7, 50, partition_bytes=GIB), IDLE, "smaller partitions"),
        (job(10**6, 50), Usage(held=760 * MIB), "already held.*freeing"),
    ],
)
def test_refusals_name_the_cause_and_a_remedy(refused, usage, message):
    plan = plan_or_refuse(refused, cluster(GIB, GIB, usage=usage))
    assert not plan.fits
    assert re.search(message, plan.refusal), plan.refusal
    assert plan.refusal in repr(plan)


def random_job(rng):
    model_spec = ModelSpec(
        max_depth=int(rng.integers(2, 15)),
        outputs=int(rng.choice([1, 1, 20])),
        rounds=int(10 ** rng.uniform(0, 4)),
    )
    rows, width = int(10 ** rng.uniform(3, 8.5)), int(10 ** rng.uniform(0, 3))
    evals = [MatrixStats(rows // 4, width, evaluated=True)] * int(rng.integers(2))
    return job(rows, width, model_spec, evals, has_missing=bool(rng.integers(2)))


@pytest.mark.parametrize("seed", range(33))
def test_a_plan_covers_all_rows_and_the_planner_accepts_its_own_remedies(seed):
    rng = np.random.default_rng(seed)
    wanted, limits = random_job(rng), [int(rng.choice([1, 2, 8])) * GIB] * int(rng.integers(1, 4))
    plan = plan_or_refuse(wanted, cluster(*limits))
    assert sum(worker.rows for worker in plan.workers) == wanted.matrices[0].rows
    assert plan.fits == all(worker.projected <= worker.allowed for worker in plan.workers)
    if plan.fits:
        return
    memory = re.search(r"([\d.]+ \w+) of memory a worker", plan.refusal)
    assert plan_or_refuse(wanted, cluster(*[parse_bytes(memory[1])] * len(limits))).fits
    if count := re.search(r"(\d+) such workers", plan.refusal):
        assert plan_or_refuse(wanted, cluster(*limits[:1] * int(count[1]))).fits
    if depth := re.search(r"max_depth=(\d+)", plan.refusal):
        shallower = replace(wanted, model_spec=replace(wanted.model_spec, max_depth=int(depth[1])))
        assert plan_or_refuse(shallower, cluster(*limits)).fits


def test_a_thousand_workers_are_planned_as_a_few_kinds_and_none_too_hopefully():
    workers = [budget.worker for budget in cluster(*[2 * GIB, 8 * GIB] * 500)]
    usages = [Usage(held=240 * MIB + 1000 * i) for i in range(1000)]
    described = budgets(workers, usages, 0.75)
    assert len(representative_workers(described)[0]) <= 4
    plan = plan_or_refuse(job(10**10, 50), described)
    assert storages(plan) == ["disk", "memory"] * 500
    assert [worker.address for worker in plan.workers] == [worker.address for worker in workers]
    assert sum(worker.rows for worker in plan.workers) == 10**10
    for worker, usage in zip(plan.workers, usages, strict=True):
        assert 0 <= worker.phases["boosting"]["already held"] - usage.held < worker.allowed / 100


def test_fewer_rounds_are_suggested_where_they_would_do():
    def plan_for(rounds, held):
        small = job(10**5, 5, ModelSpec(rounds=rounds))
        return plan_or_refuse(small, cluster(2**30, usage=replace(IDLE, held=held)))

    plans = ((held, plan_for(10**5, held)) for held in range(400 * 2**20, 2**30, 2**24))
    held, refused = next((held, plan) for held, plan in plans if not plan.fits)
    rounds = int(re.search(r"([\d,]+) rounds", refused.refusal)[1].replace(",", ""))
    assert plan_for(rounds, held).fits
