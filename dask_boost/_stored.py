"""How a ``Report`` is pickled, alone or as part of a result or an estimator.

Users keep such pickles, so they hold only versioned plain data. They name ``load_report`` in this
module, which must therefore never move.
"""

from __future__ import annotations

import copyreg
import sys
import types
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from dask_boost._client import report as report_module
from dask_boost._client.report import Recovery, Report, Resize
from dask_boost._planning import job, plan
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._protocol.events import Best, Draw, Outcome
from dask_boost.errors import DataError

_VERSION = 1
_MOVED = {
    "dask_boost.planning.job": job,
    "dask_boost.planning.plan": plan,
    "dask_boost.training.report": report_module,
}
"""The modules that 0.1.0's pickles name. Those of 0.2.0 name ``_client.report``, ``_planning.job``,
``_planning.plan`` and ``_protocol.events``, which have to be added if their classes move."""
_FOR_TRAINING_ONLY: dict[str, Any] = {
    "_layout": None,
    "_sorting_threads": 0,
    "_dask_bytes_to_spill": 0,
}


def register() -> None:
    """Have ``pickle`` write reports as plain data, and find the modules that old pickles name."""
    copyreg.pickle(Report, _reduce_report)
    for name, module in _MOVED.items():
        package = name.rpartition(".")[0]
        sys.modules.setdefault(package, types.ModuleType(package))
        sys.modules[name] = module


def load_report(record: dict[str, Any]) -> Report:
    """Return the report that was pickled as this record."""
    if record["version"] > _VERSION:
        raise DataError("This report was pickled by a later dask_boost. Upgrade to open it.")
    workers = tuple(WorkerPlan(**worker, **_FOR_TRAINING_ONLY) for worker in record["workers"])
    outcome = None
    if record["outcome"]:
        best = record["outcome"]["best"]
        outcome = Outcome(**record["outcome"] | {"best": best and Best(**best)})
    return Report(
        Plan(
            workers,
            record["max_cached_hist_node"],
            working_set=record["working_set"],
            reason=record.get("reason"),
            _warning=record["warning"],
        ),
        record["measured"],
        record["seconds"],
        tuple(Recovery(**recovery) for recovery in record["recoveries"]),
        record["history"],
        tuple(Draw(**draw) for draw in record["draws"]),
        tuple(Resize(**resize) for resize in record["resizes"]),
        outcome,
    )


def _reduce_report(report: Report) -> tuple[Callable[..., Report], tuple[dict[str, Any]]]:
    public = [field.name for field in fields(WorkerPlan) if not field.name.startswith("_")]
    record = {
        "version": _VERSION,
        "workers": [
            {name: getattr(worker, name) for name in public} for worker in report.plan.workers
        ],
        "max_cached_hist_node": report.plan.max_cached_hist_node,
        "working_set": report.plan.working_set,
        "reason": report.plan.reason,
        "warning": report.plan._warning,
        "measured": report.measured,
        "seconds": report.seconds,
        "recoveries": list(map(asdict, report.recoveries)),
        "history": report.history,
        "draws": list(map(asdict, report.draws)),
        "resizes": list(map(asdict, report.resizes)),
        "outcome": report._outcome and asdict(report._outcome),
    }
    return load_report, (record,)
