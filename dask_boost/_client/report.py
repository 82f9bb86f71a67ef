"""The report of a finished fit, which sets what was planned beside what was measured."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from dask.utils import format_bytes
from xgboost import Booster
from xgboost.callback import EarlyStopping, TrainingCallback

from dask_boost import _views
from dask_boost._planning.plan import Plan, WorkerPlan, worker_table, working_set_text
from dask_boost._protocol.events import Best, Draw, History, Outcome

_JSON_VERSION = 1
_MOST_NAMES = 5
_OUTCOME = ("rounds_asked", "rounds_done", "stopped_early", "best_iteration", "best_score")


@dataclass(frozen=True)
class Recovery:
    """One restart of a fit after an interruption, such as the loss of a worker."""

    cause: str
    """What interrupted the fit, as one or more sentences."""
    phase: str
    """The phase that was interrupted."""
    round: int
    """The round that the fit went on from."""
    seconds: float
    """The time from the end of the interrupted attempt to the end of the next round."""

    def __str__(self) -> str:
        return f"{self.cause} Went on from round {self.round} after {self.seconds:.1f} s."


@dataclass(frozen=True)
class Resize:
    """One change of a fit's workers that took no restart: some joined, or were retired."""

    round: int
    """The round that the fit went on from."""
    joined: tuple[str, ...]
    left: tuple[str, ...]
    """This and ``joined`` have the workers' names."""
    workers: int
    """How many workers the fit had afterwards."""
    seconds: float = 0
    """The time from the end of the attempt before the change to the end of the next round."""

    @property
    def cause(self) -> str:
        """A sentence that says who has come and gone."""
        if sorted(self.joined) == sorted(self.left):
            return f"The cluster replaced {_listed(self.left)}."
        changes = [(self.joined, "joined"), (self.left, "left")]
        text = " and ".join(f"{_listed(names)} {verb}" for names, verb in changes if names)
        return f"{text[0].upper()}{text[1:]}."

    @property
    def outcome(self) -> str:
        return f"from round {self.round} with {_views.counted(self.workers, 'worker')}"

    def __str__(self) -> str:
        return f"{self.cause} Went on {self.outcome} after {self.seconds:.1f} s."


def _listed(names: tuple[str, ...]) -> str:
    if len(names) > _MOST_NAMES:
        return f"{len(names):,} workers"
    return f"workers {', '.join(names)}" if len(names) > 1 else f"worker {names[0]}"


@dataclass(frozen=True, repr=False)
class Report:
    """The memory, time, restarts and scores of a finished fit.

    ``train`` returns one under the key ``"report"``. Print it for a table of each worker's allowed,
    projected and measured memory, or save it with ``to_json``.

    Attributes
    ----------
    rounds_asked, rounds_done, stopped_early : int, int, bool
        How far the fit went.
    best_iteration, best_score : int, float or None
        What early stopping chose.
    plan : Plan
        The plan that the fit followed, in its last attempt if it had several.
    measured : dict
        The peak resident bytes in that attempt, by the worker's address and the phase.
    seconds : dict
        The wall time of loading, summarising, binning and boosting.
    recoveries : tuple
        The cause, phase, round and duration of each restart.
    resizes : tuple
        The round and duration of each time that workers joined or were retired.
    history : dict
        The score after each round, by eval set and metric.
    draws : tuple
        The first round, the rows and the time of each sample of a working set.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> out = dask_boost.train(client, {}, dtrain, 10)
    >>> out["report"].rounds_done, out["report"].recoveries
    (10, ())
    """

    plan: Plan
    """The plan of the last attempt."""
    measured: dict[str, dict[str, int]]
    """The peak resident bytes of each worker's process in that attempt, by address and phase."""
    seconds: dict[str, float]
    """Wall time by phase, over all attempts. A phase that an earlier fit has done is absent."""
    recoveries: tuple[Recovery, ...]
    history: History
    draws: tuple[Draw, ...] = ()
    resizes: tuple[Resize, ...] = ()
    _outcome: Outcome | None = None
    """None in a report that an earlier release has pickled."""

    @property
    def rounds_asked(self) -> int | None:
        return self._outcome.asked if self._outcome else None

    @property
    def rounds_done(self) -> int | None:
        return self._outcome.done if self._outcome else None

    @property
    def stopped_early(self) -> bool | None:
        return self._outcome.stopped_early if self._outcome else None

    @property
    def best_iteration(self) -> int | None:
        return self._best.iteration if self._best else None

    @property
    def best_score(self) -> float | None:
        return self._best.score if self._best else None

    def __repr__(self) -> str:
        peaks = [self._peak(worker.address) for worker in self.plan.workers]
        table = worker_table(self.plan, measured=[format_bytes(n) if n else "" for n in peaks])
        times = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in self.seconds.items())
        changes: list[Resize | Recovery] = sorted(
            [*self.resizes, *self.recoveries], key=attrgetter("round")
        )
        lines = [table, self.plan.reason, times, self._drawn(), *map(str, changes), self._rounds()]
        return "\n".join(filter(None, lines))

    def _repr_html_(self) -> str:
        curves: dict[str, dict[str, dict[int, float]]] = {}
        for name, metrics in self.history.items():
            for metric, values in metrics.items():
                curves.setdefault(metric, {})[name] = dict(enumerate(values))
        return _views.render(
            "report",
            report=self,
            peak=self._peak,
            curves=curves,
            working_set=self._drawn(),
            rounds=self._rounds(),
            best=self._best,
        )

    def to_json(self) -> str:
        """Return the report as strict JSON, in which a score that is not finite is null."""
        history = {
            name: {
                metric: [float(value) if math.isfinite(value) else None for value in values]
                for metric, values in metrics.items()
            }
            for name, metrics in self.history.items()
        }
        record = {
            "version": _JSON_VERSION,
            "workers": [self._record(worker) for worker in self.plan.workers],
            "max_cached_hist_node": self.plan.max_cached_hist_node,
            "seconds": self.seconds,
            "recoveries": list(map(asdict, self.recoveries)),
            "history": history,
        }
        if self._outcome:
            record |= {name: getattr(self, name) for name in _OUTCOME}
            if not math.isfinite(self.best_score or 0):
                record["best_score"] = None
        if self.plan.working_set is not None:
            record |= {"working_set": self.plan.working_set, "draws": list(map(asdict, self.draws))}
        if self.resizes:
            record["resizes"] = list(map(asdict, self.resizes))
        return json.dumps(record, indent=2)

    @property
    def _best(self) -> Best | None:
        return self._outcome.best if self._outcome else None

    def _rounds(self) -> str:
        """Say how far the fit went, and how to use its best round if that is not the last."""
        text, best = str(self._outcome or ""), self._best
        is_best_used = self._outcome and self._outcome.is_best_used
        if best and not is_best_used and best.round + 1 != self.rounds_done:
            return f"{text} To predict with it, use iteration_range=(0, {best.iteration + 1})."
        return text

    def _drawn(self) -> str:
        if not self.draws:
            return working_set_text(self.plan)
        count, seconds = len(self.draws), sum(draw.seconds for draw in self.draws)
        times = "once" if count == 1 else f"{count:,} times"
        drawn = f"It was drawn {times}, in {seconds:.1f} s of the boosting."
        return f"{working_set_text(self.plan)} {drawn}"

    def _peak(self, worker: str) -> int | None:
        return max(self.measured.get(worker, {}).values(), default=None)

    def _record(self, worker: WorkerPlan) -> dict[str, Any]:
        return {name: value for name, value in vars(worker).items() if name[0] != "_"} | {
            "projected": worker.projected,
            "gpu_projected": worker.gpu_projected,
            "measured": self.measured.get(worker.address, {}),
        }


def best_round(
    callbacks: Sequence[TrainingCallback], model: Booster, history: History, earlier_rounds: int
) -> Best | None:
    """Return the round that an ``EarlyStopping`` has noted on a model, and the score it watched."""
    if not (model.attr("best_iteration") and history):
        return None
    number, found = model.best_iteration - earlier_rounds, None
    for stopper in (callback for callback in callbacks if isinstance(callback, EarlyStopping)):
        name = stopper.data or list(history)[-1]
        metric = stopper.metric_name or list(history[name])[-1]
        scores = history[name][metric]
        # Several may have written there in turn.
        if not found or model.best_score in np.ravel(scores[number : number + 1]):
            found = Best(model.best_iteration, number, model.best_score, name, metric)
    return found
