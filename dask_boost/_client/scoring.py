"""The client's part of ``evaluate``, ``thresholds`` and ``permutation_importance``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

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
from dask_boost._steps.scoring.ranks import SCORED, ScoreSpec
from dask_boost._table.view import View
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost.errors import DataError

T = TypeVar("T")


@dataclass(frozen=True)
class Scoring:
    """A model, the rows to judge it on, and the metrics to judge it by."""

    model: xgboost.Booster
    matrix: View
    names: Sequence[str] = ()
    """XGBoost's metrics, or none for the model's own."""
    custom: Callable[..., Any] | None = None
    iteration_range: tuple[int, int] = (0, 0)
    output_margin: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """Any further parameters that the metrics read."""

    def __post_init__(self) -> None:
        if not self.matrix.table.fields.keys() & {"label", "label_lower_bound"}:
            raise DataError(
                "The matrix has no label to compare the predictions with. Pass one to it."
            )
        (start, stop), rounds = self.iteration_range, self.model.num_boosted_rounds()
        if (start or stop) and not 0 <= start < (stop or rounds) <= rounds:
            raise ValueError(
                f"iteration_range is {self.iteration_range}. Give a start and a stop within the "
                f"model's {rounds} rounds, with at least one round between them."
            )

    def run(
        self,
        client: Client,
        title: str,
        step: Callable[[FitContext, ScoreSpec], T],
        passes: int = 1,
    ) -> T:
        """Read the matrix, and return what a step finds in about so many passes over its rows."""
        model, matrix, inherited = self.model, self.matrix, settings_of(self.model)
        values = {"eval_metric": list(self.names or inherited["eval_metric"])}
        params = Params(values, None, "cpu", inherited | {"eval_metric": []})
        by_query = frozenset({SCORED} if QID in matrix.table.fields else ())
        metrics = Metrics(
            params.metrics, by_query, self.custom, self.output_margin, params.metric_settings
        )
        treeless = without_rounds(model, width=1)
        for_ranks = metrics.for_ranks(_metric_parameters(model) | self.settings)
        outputs, classes = _outputs(treeless, for_ranks), self.label_classes()
        is_on_one_rank = reason_to_score_on_one_rank(params, [matrix]) is not None
        model_spec = replace(NO_TRAINING, linear=is_linear(model), one_rank=is_on_one_rank)
        given = GivenModel(model)

        def steps(attempt: FitAttempt) -> T:
            context = FitContext(attempt, matrix, [], model_spec, given, label_classes=classes)
            read(context)
            column_map = context.encoding().column_map
            saved = bytes(column_map.narrow(model).save_raw())
            margins = MarginModel(saved, column_map, outputs, self.iteration_range)
            return step(context, ScoreSpec(margins, bytes(treeless.save_raw()), for_ranks, metrics))

        device, demand = DeviceRequest("cpu"), demand_to_read([matrix], passes)
        return Runner(client, [matrix.dataset], Title(title), device, demand=demand).run(steps)

    def label_classes(self) -> Classes | None:
        """Return the classes to number the labels by, and have text read as those."""
        classes = Classes.recorded_on(self.model)
        if not classes or classes.labels == tuple(range(len(classes.labels))):
            return None
        label = self.matrix.table.fields.get("label")
        if label and not label.is_numeric:
            self.matrix.read_label_as_classes()
        return classes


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
