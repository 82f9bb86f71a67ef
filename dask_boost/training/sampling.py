"""Makes a round's random draws the same whether or not the fit was resumed before it."""

from __future__ import annotations

import json

import xgboost

from dask_boost.data.model_json import tree_params

_SHARES = ("colsample", "subsample")


class Sampling:
    """From 3.3 on, XGBoost keeps its generator in the configuration, which snapshots hold.

    XGBoost 3.2 cannot save it, so there each round starts from a seed of its own.
    """

    def __init__(self, booster: xgboost.Booster) -> None:
        self._booster = booster
        self._renews_sampler = False
        config = json.loads(booster.save_config())
        if "rng_state" not in config["learner"]["generic_param"]:
            booster.set_param({"seed_per_iteration": True})
            shares = [v for name, v in tree_params(config).items() if name.startswith(_SHARES)]
            self._renews_sampler = any(float(share) < 1 for share in shares)

    def before_round(self) -> None:
        if self._renews_sampler:
            # This has the column sampler made anew, as in a resumed fit. Only then is it seeded,
            # with a draw that shifts those of the rows.
            self._booster.load_config(self._booster.save_config())
