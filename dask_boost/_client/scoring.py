"""The client's part of ``evaluate``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost
from distributed import Client
from xgboost.core import XGBoostError

from dask_boost._blocks.queries import QID
from dask_boost._client.params import Params, settings_of
from dask_boost._client.reading import NO_TRAINING
from dask_boost._client.request import reason_to_score_on_one_rank
from dask_boost._client.runner import Runner
from dask_boost._internals import xgboost_native
from dask_boost._model.classes import Classes
from dask_boost._model.model_json import is_linear, learner_config, without_rounds
from dask_boost._planning.devices import DeviceRequest
from dask_boost._protocol.events import Title
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.choose import demand_to_read
from dask_boost._steps.context import FitContext, GivenModel
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.read import read
from dask_boost._steps.score import SCORED, ScoreSpec, score
from dask_boost._table.view import View
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost.errors import DataError


def score_model(
    client: Client,
    model: xgboost.Booster,
    matrix: View,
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
    if not matrix.table.fields.keys() & {"label", "label_lower_bound"}:
        raise DataError("The matrix has no label to compare the predictions with. Pass one to it.")
    (start, stop), rounds = iteration_range, model.num_boosted_rounds()
    if (start or stop) and not 0 <= start < (stop or rounds) <= rounds:
        raise ValueError(
            f"iteration_range is {iteration_range}. Give a start and a stop within the model's "
            f"{rounds} rounds, with at least one round between them."
        )
    values = {"eval_metric": list(names or inherited["eval_metric"])}
    params = Params(values, None, "cpu", inherited | {"eval_metric": []})
    by_query = frozenset({SCORED} if QID in dataset.table.fields else ())
    metrics = Metrics(params.metrics, by_query, custom, output_margin, params.metric_settings)
    treeless = without_rounds(model, width=1)
    for_ranks = metrics.for_ranks(_metric_parameters(model) | (settings or {}))
    outputs = _outputs(treeless, for_ranks)
    is_on_one_rank = reason_to_score_on_one_rank(params, [matrix]) is not None
    classes = Classes.recorded_on(model)
    if classes and classes.labels == tuple(range(len(classes.labels))):
        classes = None
    label = matrix.table.fields.get("label")
    if classes and label and not label.is_numeric:
        matrix.read_label_as_classes()

    model_spec = replace(NO_TRAINING, linear=is_linear(model), one_rank=is_on_one_rank)

    def steps(attempt: FitAttempt) -> dict[str, float]:
        context = FitContext(
            attempt, matrix, [], model_spec, GivenModel(model), label_classes=classes
        )
        read(context)
        column_map = context.encoding().column_map
        saved = bytes(column_map.narrow(model).save_raw())
        margins = MarginModel(saved, column_map, outputs, iteration_range)
        return score(context, ScoreSpec(margins, bytes(treeless.save_raw()), for_ranks, metrics))

    device, demand = DeviceRequest("cpu"), demand_to_read([matrix])
    return Runner(client, [dataset], Title("evaluate"), device, demand=demand).run(steps)


def _metric_parameters(model: xgboost.Booster) -> dict[str, Any]:
    """Return the parameters that a model's metrics may read, such as ``quantile_alpha``."""

    def values_in(part: dict[str, Any]) -> dict[str, Any]:
        sections = (section for section in part.values() if isinstance(section, dict))
        return {name: value for section in sections for name, value in section.items()}

    learner = learner_config(model)
    found = {n: value for metric in learner["metrics"] for n, value in values_in(metric).items()}
    # A ranking metric keeps its own cutoff in these, which is not for the other metrics.
    found = {name: value for name, value in found.items() if not name.startswith("lambdarank_")}
    return found | values_in(learner["objective"])


def _outputs(treeless: xgboost.Booster, params: dict[str, Any]) -> int:
    """Return the number of margins in a row, and raise if XGBoost does not know a metric."""
    with xgboost.config_context(verbosity=0):
        try:
            booster = xgboost.Booster(params, model_file=treeless)
            return booster.predict(xgboost.DMatrix(np.zeros((1, 1))), output_margin=True).size
        except XGBoostError as error:
            raise ValueError(f"metrics cannot be used: {xgboost_native.cause_in(error)}") from None
