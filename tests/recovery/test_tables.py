"""Kept columns, views and saved matrices when workers are lost."""

import os
import signal

import dask
import dask.dataframe as dd
import numpy as np
import pytest

import dask_boost
from dask_boost import DataError, open_matrix
from tests.recovery.faults import Trap, in_rank_order, kill, kill_all, refill
from tests.support import Tally, assert_close, in_background, wait_until
from tests.table.orders import (
    FEATURES,
    KEPT,
    TABLE,
    assert_trained_on,
    encoded,
    in_order_of,
    lazy,
    matrix,
    merged,
    orders,
    train,
)


def in_any_order(tally):
    """As an SQL query gives its rows."""

    def read(start):
        tally.add(start)
        return TABLE[start : start + 500].sample(frac=1).reset_index(drop=True)

    return dd.from_map(read, [0, 500, 1000], meta=TABLE[:0])


def lose_a_worker(client):
    address, pid = next(iter(client.run(os.getpid).items()))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: address not in client.nthreads())
    refill(client, 2)


@pytest.mark.parametrize("is_opened", [False, True])
def test_lost_workers_read_from_the_folder(mortal, tmp_path, is_opened):
    tally = Tally(tmp_path)
    data = matrix(mortal, in_any_order(tally))
    data.save(tmp_path / "matrix")
    data = open_matrix(mortal, tmp_path / "matrix") if is_opened else data
    kept, rows = data.kept, in_order_of(data)
    view = data.view(label=kept.clicked).subset(kept.month > 2)
    out = Trap(mortal, tmp_path, "binning").train(kill_all, {}, view, 5)
    assert out["report"].recoveries
    assert_trained_on(out, rows[rows.month > 2], "clicked")
    assert kept.id.compute().tolist() == rows.id.tolist()
    assert len(tally.items()) == 3


def test_views_follow_rows_that_come_back_in_another_order(mortal, tmp_path):
    data = matrix(mortal, in_any_order(Tally(tmp_path)))
    kept = data.kept
    computed, past = kept.compute(), data.subset(kept.month <= 9)
    view = past.view(label=past.kept.clicked).subset(past.kept.month > 2)
    out = Trap(mortal, tmp_path, "binning").train(kill, {}, view, 5)
    rows = in_order_of(data)
    assert rows.id.tolist() != computed.id.tolist()
    assert_trained_on(out, rows[rows.month.between(3, 9)], "clicked")

    predicted = dask_boost.predict(mortal, out, data, as_frame=True)
    assert_close(
        data.kept.assign(p=predicted).p.compute(), out["booster"].inplace_predict(encoded(rows))
    )
    assert computed.assign(p=predicted.compute()).p.isna().all()
    with pytest.raises(DataError, match="Take its kept columns and predictions anew"):
        kept.compute()


def test_a_worker_is_lost_between_calls(mortal):
    later = orders(400, seed=1)
    table, new = merged(lazy(), "p2p"), lazy(later)
    grown = matrix(mortal, table).append(new[FEATURES], new.y, keep=new[KEPT])
    kept, rows = grown.kept, in_order_of(grown, TABLE.merge(later, "outer"))
    view = grown.view(weight=kept.w)
    train(mortal, view)
    lose_a_worker(mortal)
    assert kept.id.compute().tolist() == rows.id.tolist()
    assert_trained_on(train(mortal, view), rows, weight=rows.w)


def test_a_retired_worker_hands_over_the_kept_columns(mortal, tmp_path):
    tally = Tally(tmp_path)
    data = matrix(mortal, in_any_order(tally))
    kept, rows = data.kept, in_order_of(data)
    view = data.view(label=kept.clicked)
    train(mortal, view)
    mortal.retire_workers(in_rank_order(mortal)[:1])
    assert kept.id.compute().tolist() == rows.id.tolist()
    assert_trained_on(train(mortal, view), rows, "clicked")
    assert len(tally.items()) == 3


def test_a_worker_is_lost_while_it_saves(mortal, tmp_path):
    data, folder = matrix(mortal, lazy()), tmp_path / "saves" / "matrix"
    trap = Trap(mortal, tmp_path, "saving")
    with dask.config.set({"boost.progress": False}):
        saving = in_background(data.save, folder)
        trap.wait_until_held()
        assert not folder.exists()
        kill(trap)
        saving.result()
    assert (len(os.listdir(folder)), os.listdir(folder.parent)) == (12, ["matrix"])
    opened = open_matrix(mortal, folder)
    assert_trained_on(train(mortal, opened), TABLE)
    np.testing.assert_array_equal(opened.kept.id.compute(), TABLE.id)
