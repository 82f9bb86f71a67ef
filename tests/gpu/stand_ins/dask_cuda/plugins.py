import json
import tempfile
import warnings

import cupy
import xgboost
from distributed import WorkerPlugin


def _on_host(value):
    return value.get() if isinstance(value, cupy.ndarray) else value


def _taking_batches(kind):
    def make(iterator, cache_host_ratio=None, **options):
        def checked(input_data):
            def give(data, **more):
                is_paged = iterator.cache_prefix is not None
                assert isinstance(data, cupy.ndarray) or not is_paged, (
                    "a GPU cannot read these pages"
                )
                input_data(data=_on_host(data), **more)

            return next_batch(give)

        next_batch, iterator.next = iterator.next, checked
        assert cache_host_ratio == (1 if iterator.on_host else None)
        folder = None
        if iterator.on_host:
            folder = tempfile.TemporaryDirectory()
            iterator.cache_prefix, iterator.on_host = f"{folder.name}/page", False
        matrix = kind(iterator, **options)
        matrix.folder = folder
        del iterator.next  # A cycle would keep its files until the next collection.
        return matrix

    return lambda data, **options: (make if hasattr(data, "next") else kind)(data, **options)


def _report_the_given_device():
    """Have a booster's configuration show the device that it was given, as on a GPU it would."""

    def init(booster, params=None, *args, **options):
        real_init(booster, params, *args, **options)
        booster.given_device = dict(params or {}).get("device", booster.given_device)

    def set_param(booster, params, value=None):
        given = {params: value} if isinstance(params, str) else dict(params)
        booster.given_device = given.get("device", booster.given_device)
        real_set_param(booster, params, value)

    def save_config(booster):
        config = json.loads(real_save_config(booster))
        config["learner"]["generic_param"]["device"] = booster.given_device
        return json.dumps(config)

    xgboost.Booster.given_device = "cpu"
    real_init, xgboost.Booster.__init__ = xgboost.Booster.__init__, init
    real_set_param, xgboost.Booster.set_param = xgboost.Booster.set_param, set_param
    real_save_config, xgboost.Booster.save_config = xgboost.Booster.save_config, save_config


class Pretend(WorkerPlugin):
    """Without a GPU, XGBoost falls back to the CPU by itself. This only hides that."""

    def setup(self, worker):
        def inplace_predict(booster, data, base_margin=None, **options):
            assert base_margin is None or type(base_margin) is type(data) or hasattr(data, "nnz")
            assert booster.given_device != "cpu" or not isinstance(data, cupy.ndarray)
            result = predict(booster, _on_host(data), base_margin=_on_host(base_margin), **options)
            return cupy.asarray(result) if isinstance(data, cupy.ndarray) else result

        def init(matrix, data, *args, **options):
            dmatrix(matrix, _on_host(data), *args, **{n: _on_host(v) for n, v in options.items()})

        warnings.filterwarnings("ignore", ".*(No visible GPU|Device is changed)")
        _report_the_given_device()
        predict, xgboost.Booster.inplace_predict = xgboost.Booster.inplace_predict, inplace_predict
        dmatrix, xgboost.DMatrix.__init__ = xgboost.DMatrix.__init__, init
        xgboost.QuantileDMatrix = _taking_batches(xgboost.QuantileDMatrix)
        xgboost.ExtMemQuantileDMatrix = _taking_batches(xgboost.ExtMemQuantileDMatrix)
