"""The size of a working set, and the memory that is planned for it."""

from dataclasses import replace

import pytest

from dask_boost._planning.job import MatrixStats, ModelSpec
from dask_boost._planning.refusal import plan_or_refuse
from dask_boost._planning.working_set import rounds_per_draw, with_working_set
from tests.planning.test_planner import GIB, MIB, cluster, job, storages


def plan(whole, wanted, workers):
    return plan_or_refuse(with_working_set(whole, wanted, workers), workers)


def test_memory_does_not_grow_with_the_rows_or_the_eval_sets():
    def projected(rows):
        whole = job(rows, 10, evals=[MatrixStats(rows, 10, evaluated=True)])
        (worker,) = plan(whole, 10**6, cluster(GIB)).workers
        assert worker.fits
        assert worker.disk > 2 * 48 * rows
        return worker.projected

    assert projected(10**10) - projected(10**8) < MIB


def test_auto_takes_about_as_many_rows_as_train_in_ram():
    workers, whole = cluster(GIB, GIB), job(10**8, 20)
    largest = plan(whole, "auto", workers)
    assert storages(largest) == ["memory", "memory"]
    assert storages(plan(whole, int(1.3 * largest.working_set), workers)) == ["disk", "disk"]
    assert plan(whole, "auto", cluster(4 * GIB, 4 * GIB)).working_set > 4 * largest.working_set
    assert storages(plan(whole, "auto", cluster(4 * GIB, GIB))) == ["memory", "memory"]
    assert plan(job(largest.working_set, 20), "auto", workers).working_set is None


@pytest.mark.parametrize("wanted", ["auto", 10**5])
def test_the_kernel_is_planned_for_only_where_it_has_room(wanted):
    plain = job(10**8, 20)
    coded = plain.with_matrices(lambda matrix: replace(matrix, code_bytes=21))
    (worker,), (without,) = (plan(whole, wanted, cluster(GIB)).workers for whole in (coded, plain))
    assert worker._uses_kernel
    assert worker.phases["boosting"]["tree kernel"] > 100 * MIB
    assert worker.disk > without.disk + 15 * 10**8
    (small,) = plan(coded, wanted, cluster(600 * MIB)).workers
    assert small.fits
    assert not small._uses_kernel


def test_auto_streams_an_eval_set_that_is_all_that_does_not_fit():
    whole = job(10**6, 10, evals=[MatrixStats(10**9, 10, evaluated=True)])
    assert plan(whole, "auto", cluster(GIB)).fits


def test_a_refusal_names_the_working_set_only_if_it_would_help():
    def refusal(rows, width, wanted=None, **model):
        whole = job(rows, width, ModelSpec(may_sample=True, **model))
        return plan(whole, wanted, cluster(GIB)).refusal

    assert "working_set" in refusal(10**8, 10)
    assert "working_set" in refusal(10**8, 10, wanted=0.5)
    assert "working_set" not in refusal(10**6, 5000, max_depth=10)


@pytest.mark.parametrize(
    ("learning_rate", "share", "rounds"),
    [
        (0.3, 0.01, 10),
        (0.1, 0.1, 30),
        (0.3, 0.4, 40),
        (0.001, 0.1, 100),
        (0, 0.1, 100),
        (9, 0.1, 2),
    ],
)
def test_rounds_per_draw(learning_rate, share, rounds):
    """A change here changes the models, and what a checkpoint resumes to."""
    assert rounds_per_draw(learning_rate, share) == rounds
