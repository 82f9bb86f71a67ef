"""A remedy that a refusal names is followed, and the job then trains. Text is planned for too."""

import re

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_boost
from dask_boost import BudgetError, DaskDMatrix, DaskQuantileDMatrix
from tests.steps.test_memory import (
    MIB,
    assert_learns,
    assert_within_the_plan,
    lazy,
    shared_client,  # noqa: F401
    train,
)

pytestmark = pytest.mark.faults


def refusal(function, *args, **options):
    with pytest.raises(BudgetError, match="What would work") as caught:
        function(*args, **options)
    return str(caught.value).partition("What would work")[2]


@pytest.mark.parametrize(
    ("rows", "nan"),
    [(100_000, False), (2_000_000, False), (2_000_000, True)],
)
def test_more_disk(client, rows, nan):
    data = lazy(rows, 20, nan=nan)
    with dask.config.set({"boost.disk.limit": "1 MB"}):
        (disk,) = re.findall(
            r"([\d.]+ \w+) of disk a worker", refusal(train, client, *data, storage="disk")
        )
    with dask.config.set({"boost.disk.limit": disk}):
        assert_learns(train(client, *data, storage="disk"))


def test_more_memory_or_more_workers(client, new_cluster):
    data = lazy(20_000_000, 3, chunk_rows=10**6)
    remedies = refusal(train, client, *data)
    (memory,), (count,) = (
        re.findall(rf"([\d.]+ ?\w*) {what}", remedies) for what in ("of memory", "such")
    )
    limit = next(iter(client.scheduler_info()["workers"].values()))["memory_limit"]
    for workers, memory_limit in [(2, memory), (int(count), limit)]:
        with new_cluster(n_workers=workers, memory_limit=memory_limit) as larger:
            assert_learns(train(larger, *data))


def test_another_storage_or_kind_of_matrix_or_fraction(client):
    data = lazy(2_500_000, 50)
    dtrain = DaskDMatrix(client, *data, storage="memory")
    remedies = refusal(dask_boost.train, client, {"max_depth": 2}, dtrain, 1)
    assert 'storage="auto"' in remedies
    with DaskDMatrix(client, *data) as dtrain:
        assert_learns(dask_boost.train(client, {"eta": 1, "max_depth": 2}, dtrain, 1))
    with dask.config.set({"boost.memory.fraction": 0.3}):
        assert "boost.memory.fraction at its default" in refusal(train, client, *lazy(10**6, 5))
    assert_learns(train(client, *lazy(10**6, 5)))


def texts(partitions, rows, length):
    """A frame with a distinct text in each row, made on the workers."""

    def make(number):
        values = np.random.default_rng(number).random(rows)
        notes = [f"n{number} {i} ".ljust(length, "x") for i in range(rows)]
        return pd.DataFrame({"a": values, "notes": notes, "y": values})

    frame = dd.from_map(make, range(partitions), meta=make(0)[:0])
    return frame[["a", "notes"]], frame["y"]


@pytest.mark.parametrize(
    ("partitions", "rows", "length"), [(40, 5000, 2000), (8, 5000, 2000), (40, 50_000, 8)]
)
def test_text_that_cannot_fit_is_refused_by_name(client, partitions, rows, length):
    features, labels = texts(partitions, rows, length)
    with pytest.raises(BudgetError, match=r"olumn 'notes'"):
        train(client, features, labels)
    assert_within_the_plan(train(client, features.drop(columns="notes"), labels))


@pytest.mark.parametrize(("partitions", "length"), [(2, 1200), (60, 8)])
def test_text_that_fits_is_within_the_plan(client, partitions, length):
    dtrain = DaskQuantileDMatrix(client, *texts(partitions, 5000, length))
    out = dask_boost.train(client, {"max_depth": 2}, dtrain, 3)
    assert out["report"].plan.workers[0].phases["boosting"]["category names"] > 100 * MIB
    assert_within_the_plan(out)
