"""Tunes with Optuna on data that is binned once, and prunes the trials that fall behind."""

import dask.array as da
import optuna
from distributed import Client
from optuna_integration import XGBoostPruningCallback

import dask_boost

TRIALS = 10


def sample(client, rows, seed):
    rng = da.random.default_rng(seed)
    X = rng.standard_normal((rows, 10), chunks=(rows // 4, 10))
    y = X[:, 0] * X[:, 1] + da.sin(2 * X[:, 2]) + rng.standard_normal(rows, chunks=rows // 4) > 0
    return dask_boost.DaskQuantileDMatrix(client, X, y)


def main():
    def objective(trial):
        params = {
            "objective": "binary:logistic",
            "eval_metric": "auc",
            "max_depth": trial.suggest_int("max_depth", 1, 6),
            "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.5, log=True),
        }
        out = dask_boost.train(
            client,
            params,
            dtrain,
            40,
            evals=[(dvalid, "valid")],
            client_callbacks=[XGBoostPruningCallback(trial, "valid-auc")],
            verbose_eval=False,
        )
        return out["history"]["valid"]["auc"][-1]

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=5),
    )
    with (
        Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client,
        sample(client, 40_000, seed=0) as dtrain,
        sample(client, 10_000, seed=1) as dvalid,
    ):
        study.optimize(objective, TRIALS, n_jobs=2)  # Each trial takes one of the two workers.
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"Best AUC {study.best_value:.3f}, with {study.best_params}")
    print(f"Pruned {len(pruned)} of {TRIALS} trials.")


if __name__ == "__main__":
    main()
