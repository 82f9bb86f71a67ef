"""The calls that read a matrix and train nothing: ``evaluate``, and finding a subset's rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import xgboost
from distributed import Client
from xgboost.core import XGBoostError

from dask_boost._blocks.queries import QID
from dask_boost._client.display.listeners import RoundPrinter
from dask_boost._client.params import Params, settings_of
from dask_boost._client.recovery import SnapshotChains
from dask_boost._client.request import DEFAULT_RESTARTS, reason_to_score_on_one_rank
from dask_boost._client.runner import Runner, read
from dask_boost._internals import xgboost_native
from dask_boost._model.classes import Classes
from dask_boost._model.model_json import is_linear, learner_config, without_rounds
from dask_boost._planning.devices import DeviceRequest
from dask_boost._planning.job import ModelSpec
from dask_boost._protocol.events import Title
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.score import SCORED, ScoreSpec, score
from dask_boost._steps.transfer import finish_with_blocks
from dask_boost._table.selection import Selection
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost.errors import DataError

T = TypeVar("T")

_NO_TRAINING = ModelSpec(max_bin=2, max_depth=1, rounds=0)
"""What the steps that read are planned for."""


def find_rows(client: Client, matrix: Selection, model: xgboost.Booster | None) -> None:
    """Read a matrix and any masks, so that its rows are known, and can be predicted by a model."""
    _run(
        client,
        matrix,
        model,
        _NO_TRAINING,
        lambda context: finish_with_blocks(context, None),
        "predict",
    )


def score_model(
    client: Client,
    model: xgboost.Booster,
    matrix: Selection,
    names: Sequence[str],
    custom: Callable[..., Any] | None,
    *,
    iteration_range: tuple[int, int] = (0, 0),
    output_margin: bool = False,
    settings: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Return a model's scores: the named ones or else its own, and those of a function.

    ``settings`` are any further parameters that the metrics read.
    """
    dataset, inherited = matrix.dataset, settings_of(model)
    if not dataset.fields.keys() & {"label", "label_lower_bound"}:
        raise DataError("The matrix has no label to compare the predictions with. Pass one to it.")
    (start, stop), rounds = iteration_range, model.num_boosted_rounds()
    if (start or stop) and not 0 <= start < (stop or rounds) <= rounds:
        raise ValueError(
            f"iteration_range is {iteration_range}. Give a start and a stop within the model's "
            f"{rounds} rounds, with at least one round between them."
        )
    values = {"eval_metric": list(names or inherited["eval_metric"])}
    params = Params(values, None, "cpu", inherited | {"eval_metric": []})
    by_query = frozenset({SCORED} if QID in dataset.fields else ())
    metrics = Metrics(params.metrics, by_query, custom, output_margin, params.metric_settings)
    scorer = without_rounds(model, width=1)
    for_ranks = metrics.for_ranks(_metric_parameters(model) | (settings or {}))
    outputs = _outputs(scorer, for_ranks)
    is_on_one_rank = reason_to_score_on_one_rank(params, [dataset]) is not None
    if classes := Classes.recorded_on(model):
        classes = None if classes.labels == tuple(range(len(classes.labels))) else classes
    label = dataset.fields.get("label")
    if classes and label and not label.is_numeric and not dataset.is_read:
        dataset.read_label_as_classes()

    def steps(context: FitContext) -> dict[str, float]:
        context.label_classes = classes
        column_map = context.encoding().column_map
        saved = bytes(column_map.narrow(model).save_raw())
        margins = MarginModel(saved, column_map, outputs, iteration_range)
        return score(context, ScoreSpec(margins, bytes(scorer.save_raw()), for_ranks, metrics))

    model_spec = replace(_NO_TRAINING, linear=is_linear(model), one_rank=is_on_one_rank)
    return _run(client, matrix, model, model_spec, steps, "evaluate")


def _run(
    client: Client,
    matrix: Selection,
    model: xgboost.Booster | None,
    model_spec: ModelSpec,
    step: Callable[[FitContext], T],
    name: str,
) -> T:
    """Read a matrix under a lease on its workers' CPUs, and run a step of the call ``name``."""

    def steps(context: FitContext) -> T:
        read(context)
        return step(context)

    runner = Runner(
        client,
        [matrix.dataset],
        DeviceRequest("cpu"),
        None,
        DEFAULT_RESTARTS,
        SnapshotChains(),
        RoundPrinter(False),
        Title(name),
    )
    return runner.run(lambda: FitContext(runner.session, matrix, [], model_spec, model), steps)


def _metric_parameters(model: xgboost.Booster) -> dict[str, Any]:
    """Return the parameters that a model's metrics may read, such as ``quantile_alpha``."""

    def values_in(part: dict[str, Any]) -> dict[str, Any]:
        sections = (own for own in part.values() if isinstance(own, dict))
        return {name: value for section in sections for name, value in section.items()}

    learner = learner_config(model)
    found = {n: own for metric in learner["metrics"] for n, own in values_in(metric).items()}
    # A ranking metric keeps its own cutoff in these, which is not for the other metrics.
    found = {name: value for name, value in found.items() if not name.startswith("lambdarank_")}
    return found | values_in(learner["objective"])


def _outputs(scorer: xgboost.Booster, params: dict[str, Any]) -> int:
    """Return the number of margins in a row, and raise if XGBoost does not know a metric."""
    with xgboost.config_context(verbosity=0):
        try:
            booster = xgboost.Booster(params, model_file=scorer)
            return booster.predict(xgboost.DMatrix(np.zeros((1, 1))), output_margin=True).size
        except XGBoostError as error:
            raise ValueError(f"metrics cannot be used: {xgboost_native.cause_in(error)}") from None
