"""Where the planner puts a job, given its own formulas for a GPU's memory.

Nothing here shows that XGBoost takes what the formulas say. Only a real GPU can.
"""

from dataclasses import replace

import numpy as np
import pytest

from dask_boost._planning.budget import budgets
from dask_boost._planning.job import GpuUsage, MatrixStats, ModelSpec, NnzProfile
from dask_boost._planning.refusal import plan_or_refuse
from dask_boost._planning.resources import Cuda, Gpu, WorkerResources
from tests.planning.test_planner import GIB, IDLE, job, storages


def cluster(*usages, ram=64 * GIB, threads=(1, 8)):
    workers = [
        WorkerResources(
            f"{i}", f"{i}", f"{i}", threads[i], ram, "cuda:0", Cuda((Gpu(f"GPU-{i}", "", "", ()),))
        )
        for i in range(len(usages))
    ]
    return budgets(workers, [replace(IDLE, gpu=usage) for usage in usages], 0.75)


ROOMY, SMALL = GpuUsage(80 * GIB), GpuUsage(8 * GIB)
LARGE = job(20 * 10**6, 1000)


def test_the_plan_goes_from_the_gpu_to_ram_and_then_to_disk():
    assert storages(plan_or_refuse(LARGE, cluster(ROOMY))) == ["gpu"]
    assert storages(plan_or_refuse(LARGE, cluster(replace(ROOMY, limit=8 * GIB)))) == ["memory"]
    assert storages(plan_or_refuse(LARGE, cluster(SMALL, ram=8 * GIB))) == ["disk"]
    assert storages(plan_or_refuse(job(1000, 5, storage="disk"), cluster(ROOMY))) == ["disk"]


def test_pages_in_ram_are_projected_against_the_worker():
    (resident,), (paged,) = (
        plan_or_refuse(LARGE, cluster(usage)).workers for usage in (ROOMY, SMALL)
    )
    assert resident.gpu_phases["boosting"]["bins"] == 20 * 10**9
    assert "bins" not in resident.phases["boosting"]
    assert paged.phases["boosting"]["bins"] == 20 * 10**9
    assert paged.gpu_projected <= paged.gpu_allowed == int(0.9 * SMALL.free)


def test_gpus_get_equal_rows_whatever_their_threads_and_the_plan_shows_them():
    plan = plan_or_refuse(LARGE, cluster(ROOMY, SMALL))
    assert [(w.rows, w.storage) for w in plan.workers] == [(10**7, "gpu"), (10**7, "memory")]
    assert "GPU-1" in repr(plan)


def test_the_largest_matrix_leaves_the_gpu_first():
    both = replace(LARGE, matrices=(*LARGE.matrices, MatrixStats(10**6, 1000, evaluated=True)))
    assert plan_or_refuse(both, cluster(SMALL)).workers[0]._layout.places == ("memory", "gpu")


def test_sparse_rows_are_projected_at_the_length_of_the_longest():
    nnz = NnzProfile.from_blocks([10**7], [10**8], 0, 10**8)
    for longest, storage in [(20, "gpu"), (1000, "memory")]:
        sparse = job(10**7, 2000, nnz=nnz, longest_row=longest, has_missing=True)
        assert storages(plan_or_refuse(replace(sparse, bins=10**5), cluster(SMALL))) == [storage]


def test_the_histogram_cache_shrinks_to_fit_the_projection():
    plan = plan_or_refuse(job(10**6, 100, ModelSpec(max_depth=14, rounds=2)), cluster(SMALL))
    assert plan.fits
    assert 1 < plan.max_cached_hist_node < 2**14 - 1


@pytest.mark.parametrize(
    ("usage", "remedy"),
    [
        (SMALL, "such workers"),
        (replace(ROOMY, limit=GIB), "a device_memory_limit above its 1.00 GiB"),
        (replace(SMALL, pool=70 * GIB), "an rmm_pool_size below its 70.00 GiB"),
        (replace(SMALL, results=70 * GIB), "releasing the 70.00 GiB"),
    ],
)
def test_too_little_gpu_memory_is_a_warning_with_the_cause_and_a_remedy(usage, remedy):
    plan = plan_or_refuse(job(3 * 10**8, 5), cluster(usage))
    (worker,) = plan.workers
    assert (plan.fits, worker.fits) == (True, False)
    assert worker.gpu_allowed == cluster(usage)[0].gpu_allowed
    for words in ("of GPU memory", "The largest term is per-row state", "all the same", remedy):
        assert words in repr(plan)


def test_a_refusal_is_for_the_hosts_memory_alone():
    refusal = plan_or_refuse(job(3 * 10**9, 5), cluster(SMALL, ram=GIB)).refusal
    assert ("of memory a worker" in refusal, "GPU" in refusal) == (True, False)


@pytest.mark.parametrize("seed", range(10))
def test_a_larger_gpu_is_never_planned_a_slower_storage(seed):
    rng, order = np.random.default_rng(seed), ["gpu", "memory", "disk", None]
    drawn = job(int(10 ** rng.uniform(5, 7.5)), int(10 ** rng.uniform(1, 3)), has_missing=seed % 2)
    plans = [
        plan_or_refuse(drawn, cluster(GpuUsage(n * GIB), ram=16 * GIB)) for n in (1, 4, 16, 64)
    ]
    places = [order.index(plan.workers[0].storage if plan.fits else None) for plan in plans]
    assert places == sorted(places, reverse=True)
    assert plans[-1].fits


def test_a_missing_value_costs_a_bit_unless_no_row_is_complete():
    """As in XGBoost's ``CalcNumSymbols``: 257 codes, or one for each of 400 * 256 bins."""
    for lacks_complete_rows, bits in [(False, 9), (True, 17)]:
        gaps = job(10**6, 400, has_missing=True, may_lack_complete_rows=lacks_complete_rows)
        (worker,) = plan_or_refuse(gaps, cluster(ROOMY)).workers
        assert worker.gpu_phases["boosting"]["bins"] == 10**6 * 400 * bits / 8
