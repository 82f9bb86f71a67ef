"""Projected against measured peak memory, over many shapes of job. Each gets a fresh cluster."""

import argparse
import sys
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import wait
from harness import MIB, cluster, describe_machine, lazy_sparse, lazy_table, measure

import dask_boost


@dataclass
class Case:
    rows: int
    columns: int
    params: dict = field(default_factory=dict)
    limit: str = "1GiB"
    nan: float = 0
    rare: int = 0
    categories: int = 0
    classes: int = 0
    targets: int = 1
    eval_rows: int = 0
    weighted: bool = False
    persisted: bool = False
    parquet: bool = False
    raw: bool = False
    workers: int = 2
    threads: int = 1
    rounds: int = 3
    partition_bytes: float = 40e6
    sparse: dict | None = None
    """Arguments of ``lazy_sparse``."""
    queries: str | None = None
    """Sorted or scattered."""
    folds: int = 0


LOSSGUIDE = {"grow_policy": "lossguide", "max_depth": 0}
RANKING = {"objective": "rank:ndcg"}
CASES = {
    "small": Case(20_000, 20),
    "medium": Case(1_000_000, 50),
    "medium, 4 GiB": Case(3_000_000, 50, limit="4GiB"),
    "medium, 2 threads": Case(2_000_000, 50, workers=1, threads=2),
    "fills the allowance": Case(2_000_000, 200),
    "spills": Case(2_500_000, 200),
    "spills, depth 10": Case(12_000_000, 24, {"max_depth": 10}, limit="1.25GiB", nan=0.02),
    "spills, 60 rounds": Case(
        3_000_000, 24, {"max_depth": 9}, limit="0.75GiB", nan=0.02, rounds=60
    ),
    "tall": Case(12_000_000, 5),
    "tall, weighted": Case(8_000_000, 8, weighted=True),
    "tall, 2 GiB": Case(30_000_000, 4, limit="2GiB"),
    "too tall": Case(60_000_000, 4),
    "wide": Case(40_000, 2000),
    "wider, depth 3": Case(5000, 10_000, {"max_depth": 3}, limit="1.5GiB"),
    "too wide": Case(5000, 10_000),
    "NaN": Case(1_000_000, 50, nan=0.02),
    "NaN, spills": Case(1_000_000, 200, nan=0.02),
    "half NaN": Case(600_000, 100, nan=0.5),
    "one rare column": Case(800_000, 50, rare=1),
    "one rare column, spills": Case(1_000_000, 100, rare=1),
    "mostly empty columns": Case(200_000, 200, rare=190),
    "categorical": Case(2_000_000, 20, categories=50),
    "5,000 categories": Case(2_000_000, 20, categories=5000),
    "1,024 bins": Case(1_000_000, 50, {"max_bin": 1024}),
    "20 classes": Case(1_500_000, 20, classes=20, rounds=2),
    "20 classes, eval": Case(1_000_000, 20, classes=20, eval_rows=500_000, rounds=2),
    "5 targets": Case(2_000_000, 20, targets=5, rounds=2),
    "vector leaf": Case(1_000_000, 50, {"multi_strategy": "multi_output_tree"}, targets=5),
    "depth 8": Case(400_000, 200, {"max_depth": 8}),
    "depth 10": Case(400_000, 100, {"max_depth": 10}),
    "depth 12": Case(400_000, 50, {"max_depth": 12}),
    "depth 14, 2 GiB": Case(100_000, 200, {"max_depth": 14}, limit="2GiB"),
    "depth 16": Case(1_000_000, 20, {"max_depth": 16}),
    "depth 12, 100 rounds": Case(100_000, 8, {"max_depth": 12}, rounds=100),
    "lossguide": Case(500_000, 100, LOSSGUIDE | {"max_leaves": 255}),
    "lossguide, 2,000 leaves": Case(200_000, 100, LOSSGUIDE | {"max_leaves": 2000}),
    "eval set": Case(1_000_000, 50, eval_rows=1_000_000),
    "eval set, spills": Case(1_000_000, 100, nan=0.02, eval_rows=1_000_000),
    "quantile loss": Case(6_000_000, 8, {"objective": "reg:quantileerror", "quantile_alpha": 0.9}),
    "AUC": Case(4_000_000, 8, {"eval_metric": "auc"}, classes=2, eval_rows=4_000_000),
    "dart, subsample": Case(6_000_000, 8, {"booster": "dart", "rate_drop": 0.5, "subsample": 0.5}),
    "random forest": Case(2_000_000, 8, {"num_parallel_tree": 20, "subsample": 0.6}, rounds=1),
    "AUC, 5 classes": Case(1_500_000, 8, {"eval_metric": "auc"}, classes=5, eval_rows=2_000_000),
    "ranking": Case(4_000_000, 8, RANKING, queries="sorted", eval_rows=2_000_000),
    "ranking, scattered": Case(1_500_000, 200, RANKING, nan=0.02, queries="scattered"),
    "3 folds": Case(2_000_000, 20, folds=3),
    "5 folds, spills": Case(600_000, 100, nan=0.02, folds=5),
    "CSR, 3 folds": Case(400_000, 1000, limit="2GiB", sparse={"a_row": 20}, folds=3),
    "persisted": Case(5_000_000, 50, persisted=True),
    "Parquet": Case(2_000_000, 50, parquet=True),
    "Parquet, 2 threads": Case(2_000_000, 50, parquet=True, workers=1, threads=2),
    "200 MB partitions": Case(4_000_000, 50, partition_bytes=200e6),
    "DaskDMatrix": Case(600_000, 50, raw=True),
    "DaskDMatrix, spills": Case(3_000_000, 50, raw=True),
    "approx": Case(400_000, 50, {"tree_method": "approx"}, raw=True, rounds=2),
    "CSR": Case(1_000_000, 1000, sparse={"a_row": 20}),
    "CSR, 200,000 columns": Case(200_000, 200_000, limit="2GiB", sparse={"a_row": 40}),
    "CSR, few histograms": Case(200_000, 200_000, sparse={"a_row": 40}),
    "CSR, binary": Case(400_000, 10**6, limit="2GiB", sparse={"a_row": 30, "binary": True}),
    "CSR, uniform": Case(500_000, 3000, limit="2GiB", sparse={"a_row": 60, "zipf": False}),
    "CSR, spills": Case(2_000_000, 500, sparse={"a_row": 50}),
    "CSR, wide, spills": Case(2_000_000, 50_000, sparse={"a_row": 40, "binary": True}),
    "CSR, eval set": Case(600_000, 500, eval_rows=1_200_000, sparse={"a_row": 30}),
    "CSR, big partitions": Case(1_200_000, 500, sparse={"a_row": 30, "partition_rows": 300_000}),
    "CSR, DaskDMatrix": Case(400_000, 50_000, raw=True, sparse={"a_row": 20, "binary": True}),
}


def matrix(client, case, rows, folder):
    if case.sparse:
        X, y = lazy_sparse(rows, case.columns, **case.sparse)
    else:
        X, y = lazy_table(rows, case.columns, case.partition_bytes, nan=case.nan, rare=case.rare)
    weight = abs(y) if case.weighted else None
    qid = None
    if case.queries:
        numbers, y = da.arange(rows, chunks=10**6), y > 0
        qid = numbers // 20 if case.queries == "sorted" else numbers % (rows // 20)
    if case.classes:
        y = (abs(y) * 50).astype(int) % case.classes
    if case.targets > 1:
        y = y[:, None] * np.linspace(1, 2, case.targets, dtype=np.float32)
    if case.categories:
        X = dd.from_dask_array(X, columns=[f"x{i}" for i in range(case.columns)])
        X["x5"] = "kind " + ((X["x5"].abs() * 1e6).astype(int) % case.categories).astype(str)
    if case.parquet:
        frame = (
            dd.from_dask_array(X.astype(float)).rename(columns=str).assign(y=dd.from_dask_array(y))
        )
        frame.to_parquet(folder, compute_kwargs={"scheduler": "sync"})
        X, y = dd.read_parquet(folder).drop(columns="y"), dd.read_parquet(folder)["y"]
    if case.persisted:
        X, y = client.persist([X.map_blocks(np.copy), y.map_blocks(np.copy)])
        wait([X, y])
    kind = dask_boost.DaskDMatrix if case.raw else dask_boost.DaskQuantileDMatrix
    return kind(client, X, y, weight=weight, qid=qid)


def fit(client, case, params, dtrain, evals):
    if not case.folds:
        options = {"evals": evals, "verbose_eval": False}
        return dask_boost.train(client, params, dtrain, case.rounds, **options)["report"]
    options = {"nfold": case.folds, "return_details": True}
    return dask_boost.cv(client, params, dtrain, case.rounds, **options)["report"]


def run(case, verbose):
    params = dict(case.params)
    if case.classes:
        many = {"objective": "multi:softprob", "num_class": case.classes}
        params |= many if case.classes > 2 else {"objective": "binary:logistic"}
    with cluster(case.workers, case.threads, case.limit) as client, TemporaryDirectory() as folder:
        dtrain = matrix(client, case, case.rows, folder)
        evals = [(matrix(client, case, case.eval_rows, folder), "valid")] if case.eval_rows else []
        try:
            with measure(client) as measured:
                report = fit(client, case, params, dtrain, evals)
        except dask_boost.BudgetError as error:
            print(f"  refused after {measured.seconds:.1f} s: {error}")
            return {"storage": "refused", "measured": measured.peak // MIB}
    worker = min(report.plan.workers, key=lambda w: w.projected / measured.peaks[w.address])
    if verbose:
        for phase, peak in report.measured[worker.address].items():
            terms = {term: size // MIB for term, size in worker.phases[phase].items()}
            print(f"  {phase}: measured {peak // MIB}, projected {sum(terms.values())}: {terms}")
    return {
        "storage": worker.storage,
        "allowed": worker.allowed // MIB,
        "projected": worker.projected // MIB,
        "measured": measured.peaks[worker.address] // MIB,
        "ratio": round(worker.projected / measured.peaks[worker.address], 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="all of them, if none is named")
    parser.add_argument("--verbose", action="store_true", help="show each phase's terms")
    args = parser.parse_args()
    describe_machine()
    results = {}
    for name in args.cases or CASES:
        print(name, flush=True)
        results[name] = run(CASES[name], args.verbose)
    table = pd.DataFrame.from_dict(results, orient="index")
    print(table.to_string())
    ratios = table["ratio"].dropna()
    print(
        f"{len(ratios)} trained, in MiB. Projected >= measured: {(ratios >= 1).sum()}. "
        f"Projected <= 1.5 x measured: {(ratios <= 1.5).sum()}."
    )
    sys.exit(int((ratios < 1).any()))


if __name__ == "__main__":
    main()
