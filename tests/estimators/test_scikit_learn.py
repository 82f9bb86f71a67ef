import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags

import dask_boost
from dask_boost import DaskXGBClassifier, DaskXGBRegressor
from tests.support import assert_close, chunked, coarse_data, documented_code

pytestmark = pytest.mark.in_process

X, Y = coarse_data(200)
LABELS = np.where(Y > 0, "yes", "no")
ESTIMATORS = [getattr(dask_boost, name) for name in dask_boost.__all__ if "XGB" in name]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_parameters_clones_and_tags(shared_client, kind):
    given = {"storage": "disk", "checkpoint": "run", "max_restarts": 1, "subsample": 0.5, "rho": 2}
    model = kind(**given)
    model.client = shared_client
    copy = clone(model).set_params(max_depth=2)
    assert copy.get_params() == model.get_params() | given | {"max_depth": 2}
    assert copy.get_xgb_params().keys() & given.keys() == {"subsample", "rho"}
    assert copy.client is shared_client
    assert is_classifier(model) == ("Classifier" in kind.__name__)
    assert is_regressor(model) == ("Regressor" in kind.__name__)
    assert get_tags(model).input_tags.sparse
    assert kind.__name__ in repr(model)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_grid_search_over_a_pipeline(client):
    def search(model, y):
        pipeline = make_pipeline(StandardScaler(), model)
        grid = {f"{pipeline.steps[-1][0]}__max_depth": [1, 3]}
        return GridSearchCV(pipeline, grid, scoring="roc_auc", cv=2, error_score="raise").fit(X, y)

    ours = search(DaskXGBClassifier(n_estimators=3), LABELS)
    theirs = search(xgboost.XGBClassifier(n_estimators=3), Y > 0)
    assert_close(*(own.cv_results_["mean_test_score"] for own in (ours, theirs)))
    assert ((ours.predict(X) == "yes") == theirs.predict(X)).all()
    assert "DaskXGBClassifier" in ours._repr_html_()


def test_scorers_and_a_search_on_dask_arrays(client):
    lazy, y = chunked(X, 70), chunked((Y > 0).astype(int), 70)
    model = DaskXGBClassifier(n_estimators=3).fit(lazy, y)
    for scorer in map(get_scorer, ["roc_auc", "accuracy", "neg_log_loss"]):
        assert_close(scorer(model, lazy, y), scorer(model, X, Y > 0))
    search = GridSearchCV(DaskXGBRegressor(), {"n_estimators": [1, 5]}, cv=2, error_score="raise")
    assert search.fit(lazy, chunked(Y, 70)).best_params_ == {"n_estimators": 5}


def test_a_subclass_and_a_model_saved_by_xgboost(tmp_path):
    class Own(DaskXGBClassifier):
        def __init__(self, *, note="", **kwargs):
            super().__init__(**kwargs)
            self.note = note

    theirs = xgboost.XGBClassifier(n_estimators=3).fit(X, np.digitize(Y, [-3, 3]))
    theirs.save_model(tmp_path / "model.ubj")
    ours = clone(Own(note="kept"))
    ours.load_model(tmp_path / "model.ubj")
    assert ours.note == "kept"
    assert ours.predict(X).tolist() == theirs.predict(X).tolist()
    with pytest.raises(TypeError, match="different type"):
        DaskXGBRegressor().load_model(tmp_path / "model.ubj")


def test_cross_validation_and_calibration_on_frames(client):
    frame = pd.DataFrame(X).add_prefix("x")
    ours, theirs = DaskXGBClassifier(n_estimators=3), xgboost.XGBClassifier(n_estimators=3)
    assert_close(*(cross_val_score(own, frame, Y > 0, cv=2) for own in (ours, theirs)))
    assert_close(
        *(
            CalibratedClassifierCV(own, cv=2).fit(frame, Y > 0).predict_proba(frame)
            for own in (ours, theirs)
        )
    )
    lazy = dd.from_pandas(frame.assign(y=Y > 0), 2)
    scope = {"model": ours.fit(lazy[list(frame)], lazy.y), "held_out": lazy, "table": lazy}
    exec(documented_code("estimators.md", "FrozenEstimator"), scope)
    expected = scope["calibrated"].predict_proba(frame)[:, 1]
    assert_close(scope["table"].p.compute(), expected)
