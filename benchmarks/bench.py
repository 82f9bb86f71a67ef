"""dask_boost beside xgboost.dask, lightgbm.dask and one process of XGBoost, against its targets."""

import argparse
import contextlib
import functools
from pathlib import Path

import cases
import pandas as pd
from harness import alternate, describe_machine

CASES = {
    "gaps": cases.gaps,
    "dense-2x1": functools.partial(cases.dense, 2, 1),
    "dense-1x2": functools.partial(cases.dense, 1, 2),
    "flights": cases.flights,
    "one-worker": cases.one_worker,
    "trials": cases.trials,
    "trials-at-once": cases.trials_at_once,
    "tiny-refit": cases.tiny_refit,
    "sparse": cases.sparse,
    "predict-10": functools.partial(cases.prediction, 10),
    "predict-1000": functools.partial(cases.prediction, 1000),
    "predict-500-trees": functools.partial(cases.prediction, 10, 3_000_000, 30, 500),
    "small": cases.small,
    "scaling": cases.scaling,
}
_DENSE = [
    ("seconds", "xgboost.dask", 0.75),
    ("MiB", "xgboost.dask", 0.7),
    ("seconds", "lightgbm.dask", 1),
    ("loss", "lightgbm.dask", 1.002),
    ("seconds", "one process", 1),
    ("to first round", "xgboost.dask", 0.5),
    ("ms a round", "one process", 1.1),
]
TARGETS = {
    "gaps": [("seconds", "xgboost.dask", 0.7), ("MiB", "xgboost.dask", 0.5)],
    "predict-500-trees": [("seconds", "xgboost.dask", 0.4)],
    "dense-2x1": _DENSE,
    "dense-1x2": _DENSE,
    "one-worker": [("seconds", "xgboost.dask", 0.5)],
    "trials": [("seconds", "xgboost.dask", 0.4)],
    "trials-at-once": [("seconds", "xgboost.dask", 0.4)],
    "tiny-refit": [("seconds", "xgboost.dask", 0.5)],
    "sparse": [("seconds", "xgboost.dask", 0.25), ("MiB", "xgboost.dask", 0.25)],
    "scaling": [],
}
"""A figure, a peer, and the most that ours may be of the peer's. By default, no slower."""
MOST_LOSS = 1.05
"""Over xgboost.dask's. Other bins give other trees, but speed must not come from a worse model."""
MOST_GROWTH = {"seconds": 11, "client and scheduler MiB": 1.1}


def verdicts(case, medians):
    if case == "scaling":
        for grown in medians.columns[1:]:
            for figure, most in MOST_GROWTH.items():
                yield case, figure, grown, medians[grown][figure] / medians.base[figure], most
    targets = TARGETS.get(case, [("seconds", "xgboost.dask", 1)])
    if "loss" in medians.index:
        targets = [*targets, ("loss", "xgboost.dask", MOST_LOSS)]
    for figure, peer, most in targets:
        yield case, figure, peer, medians.dask_boost[figure] / medians[peer][figure], most


def judged(rows):
    table = pd.DataFrame(rows, columns=["case", "figure", "peer", "ratio", "target"])
    return table.assign(met=table.ratio <= table.target)


def draw(table, path):
    from matplotlib.figure import Figure

    table = table[(table.peer == "xgboost.dask") & (table.figure == "seconds")][::-1]
    axes = Figure((7, 0.9 + 0.3 * len(table)), layout="constrained").subplots()
    bars = axes.barh(
        table.case, table.ratio, color=table.met.map({True: "#56b4e9", False: "#e69f00"})
    )
    axes.bar_label(bars, fmt="%.2f", label_type="center")
    axes.scatter(table.target, table.case, marker="|", s=300, color="black")
    axes.set_xlabel(
        "dask_boost's time over xgboost.dask's. A tick is the target; orange misses it."
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="a PNG file to draw the ratios in")
    parser.add_argument(
        "--flights", help="adds the case flights-3m, given that file from npm's vega-datasets"
    )
    args = parser.parse_args()
    if args.flights:
        CASES["flights-3m"] = functools.partial(cases.many_flights, args.flights)
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.chart and not (args.chart.suffix == ".png" and args.chart.parent.is_dir()):
        parser.error("--chart must be a .png file, in a folder that exists")
    if args.chart and set(args.cases) == {"scaling"}:
        parser.error("--chart compares with xgboost.dask, so it needs a case other than scaling")
    describe_machine()
    rows = []
    for case in args.cases or CASES:
        print(f"\n{case}")
        with contextlib.contextmanager(CASES[case])() as runs:
            medians = pd.DataFrame(alternate(runs, args.repeats))
        print(medians.round(4).to_string(na_rep=""), flush=True)
        rows += verdicts(case, medians)
        # All so far, so that a later case that fails loses nothing.
        print(f"\n{judged(rows).round(3).to_string(index=False)}", flush=True)
    if args.chart:
        draw(judged(rows), args.chart)


if __name__ == "__main__":
    main()
