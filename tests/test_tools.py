"""Optuna, MLflow and dask-ml, as their users call them."""

import dask.dataframe as dd
import numpy as np
import pytest
import xgboost
from sklearn.base import clone

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier
from tests.support import assert_close, coarse_frame, documented_code

pytestmark = pytest.mark.in_process

TABLE = coarse_frame(600)
FEATURES, LABELS = TABLE.drop(columns="y"), TABLE.y > 0


@pytest.fixture
def dtrain(client):
    with DaskQuantileDMatrix(
        client, dd.from_pandas(FEATURES, 2), dd.from_pandas(TABLE.y, 2)
    ) as own:
        yield own


@pytest.mark.parametrize("argument", ["client_callbacks", "callbacks"])
@pytest.mark.parametrize("function", ["train", "cv", "fit"])
def test_optuna_prunes(client, dtrain, argument, function):
    import optuna
    from optuna_integration import XGBoostPruningCallback

    def objective(trial):
        name = {"train": "valid", "cv": "test", "fit": "validation_0"}[function]
        options = {argument: [XGBoostPruningCallback(trial, f"{name}-rmse")]}
        if function == "train":
            dask_boost.train(client, {}, dtrain, 500, evals=[(dtrain, "valid")], **options)
        elif function == "cv":
            dask_boost.cv(client, {}, dtrain, 500, **options)
        else:
            model = dask_boost.DaskXGBRegressor(n_estimators=500, **options)
            clone(model).fit(FEATURES, TABLE.y, eval_set=[(FEATURES, TABLE.y)])
        return 0

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=3))
    study.optimize(objective, 1)
    (trial,) = study.trials
    assert (trial.state.name, list(trial.intermediate_values)) == ("PRUNED", [0, 1, 2, 3])


def test_a_callback_that_takes_a_trial_to_the_workers_gets_a_warning(client, dtrain):
    import optuna

    class Own(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            self.trial.report(0.5, epoch)

    own, study = Own(), optuna.create_study()
    own.trial = study.ask()
    dask_boost.train(client, {}, dtrain, 2, callbacks=[own])
    assert study.trials[0].intermediate_values == {0: 0.5, 1: 0.5}


@pytest.mark.faults
def test_mlflow_gets_live_metrics_and_models_that_load(client, dtrain, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri((tmp_path / "runs").as_uri())
    scope = {"client": client, "params": {"eta": 0.1}, "dtrain": dtrain, "dvalid": dtrain}
    exec(documented_code("callbacks.md", "mlflow"), scope)
    (run,) = mlflow.search_runs(output_format="list")
    logged = mlflow.MlflowClient().get_metric_history(run.info.run_id, "valid-rmse")
    scores = scope["out"]["history"]["valid"]["rmse"]
    assert {own.step: own.value for own in logged} == dict(enumerate(scores))
    served = mlflow.pyfunc.load_model(scope["logged"].model_uri).predict(FEATURES)
    assert_close(served, scope["out"]["booster"].inplace_predict(FEATURES))
    model = DaskXGBClassifier(n_estimators=2).fit(FEATURES, labels := np.where(LABELS, "a", "b"))
    with mlflow.start_run():
        logged = mlflow.xgboost.log_model(model, name="labels", pip_requirements=["dask-boost"])
    served = mlflow.pyfunc.load_model(logged.model_uri).predict(FEATURES)
    assert (served == model.predict(FEATURES)).all()
    assert (served == labels).mean() > 0.7


@pytest.mark.parametrize("name", ["GridSearchCV", "RandomizedSearchCV"])
def test_the_searches_of_dask_ml_on_a_dask_frame(client, name):
    from dask_ml import model_selection

    table = dd.from_pandas(FEATURES.assign(y=LABELS), 2)
    options = {"cv": 2, "scoring": "roc_auc", "scheduler": client}
    options |= {"n_iter": 2} if name == "RandomizedSearchCV" else {}
    model = DaskXGBClassifier(max_depth=2)
    search = getattr(model_selection, name)(model, {"n_estimators": [1, 8]}, **options)
    assert search.fit(table[list(FEATURES)], table.y).best_params_ == {"n_estimators": 8}
    assert (search.predict(table).compute() == LABELS).mean() > 0.8
