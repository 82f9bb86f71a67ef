import random
import threading
from types import SimpleNamespace

import numpy as np
import xgboost
from xgboost.callback import TrainingCallback

from dask_boost._worker.boosting.snapshots import CallbackState


class Objective:
    scale = 1


class Stateful(TrainingCallback):
    def __init__(self):
        self.rates, self.seen, self.objective = {"eta": 1}, [], Objective()
        self.space, self.sums, self.rng = SimpleNamespace(n=0), np.zeros(2), random.Random(0)
        self.initial = self.current = [0]
        self.holdout, self.lock = np.zeros(10**6), threading.Lock()

    def step(self):
        self.rates["eta"] = self.objective.scale = self.space.n = self.sums[0] = 2
        self.seen.append(self.rng.random())
        self.current = [1]


def test_what_others_share_is_refilled_and_what_was_replaced_is_not():
    booster, first, second = xgboost.Booster(), Stateful(), Stateful()
    state = CallbackState([first], booster)
    first.step()
    first.model = booster
    changes = state.changes()
    assert not changes["Stateful 1"].keys() & {"initial", "holdout", "lock", "model"}

    shared = SimpleNamespace(**vars(second))
    CallbackState([TrainingCallback(), second], booster).restore(changes)
    assert shared.rates["eta"] == shared.objective.scale == shared.space.n == shared.sums[0] == 2
    assert shared.seen == first.seen
    assert (second.initial, second.current) == ([0], [1])
    assert second.rng.random() == first.rng.random()
