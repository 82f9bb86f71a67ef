"""Feeds the ``Scorer`` an eval set of a working set, chunk by chunk."""

from __future__ import annotations

import functools
import json
import queue

import numpy as np
import xgboost

from dask_boost._model.model_json import learner_config, without_rounds
from dask_boost._model.rounds import Rounds
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.boosting.auc import Curve, SortedScores, labels_of_output
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost._worker.boosting.scorer import ChunkScores, EvalScores, Scorer, mean_over_chunks
from dask_boost._worker.working_set.stream import Chunk, Stream

IdleBoosters = queue.SimpleQueue[xgboost.Booster]


def treeless_copies(booster: xgboost.Booster, threads: int) -> IdleBoosters:
    """Return a model for each thread, which has the booster's metrics and predicts any margins."""
    learner, treeless = learner_config(booster), without_rounds(booster, width=1)
    config, flag = json.loads(treeless.save_config()), "disable_default_eval_metric"
    config["learner"]["metrics"] = learner["metrics"]
    config["learner"]["learner_train_param"][flag] = learner["learner_train_param"][flag]
    copies = IdleBoosters()
    for _ in range(threads):
        copy = treeless.copy()
        copy.load_config(json.dumps(config))
        copies.put(copy)
    return copies


class ScoredStream:
    """An eval set that is too large to be a shard. Every rank must make the same calls."""

    def __init__(self, stream: Stream, metrics: Metrics, name: str, outputs: int) -> None:
        self.stream, self._outputs = stream, outputs
        self._scorer = Scorer(metrics, name)
        self._has_custom_metric = metrics.custom is not None

    def scores(self, boosters: IdleBoosters, trees: Rounds) -> EvalScores:
        """Add ``trees`` to the margins, and score those."""
        chunks = list(self.stream.map(functools.partial(self._score, boosters), trees=trees))
        reported = mean_over_chunks([(weight, chunk.reported) for weight, chunk in chunks])
        named = self._scorer.named_scores(reported, map(self._curve, range(self._outputs)))
        if not self._has_custom_metric:
            return EvalScores(named, {})
        predictions = [chunk.for_custom_metric for _, chunk in chunks]
        return EvalScores(named, self._scorer.custom_scores(predictions, self._whole_fields))

    def _score(self, boosters: IdleBoosters, chunk: Chunk) -> tuple[float, ChunkScores]:
        """Return a chunk's total weight and scores. What the curves need is stored beside it."""
        assert chunk.margins is not None
        fields = chunk.fields
        matrix = FieldsOnly(chunk.count, fields | {"base_margin": chunk.margins})
        booster = boosters.get()
        try:
            scores = self._scorer.score_chunk(booster, matrix)
        finally:
            boosters.put(booster)
        if scores.for_curves.size:
            for output, predictions in enumerate(scores.for_curves.reshape(chunk.count, -1).T):
                chunk[f"scores {output}"] = predictions.copy()
        weight = float(fields["weight"].sum(dtype=float)) if "weight" in fields else chunk.count
        return weight, scores._replace(for_curves=np.empty(0))

    def _curve(self, output: int) -> Curve:
        is_of_class = self.stream.widths["label"] < self._outputs

        def in_order(chunk: Chunk) -> SortedScores:
            labels, of_class = labels_of_output(chunk["label"], output, self._outputs)
            weights = chunk["weight"][:, 0] if "weight" in self.stream.widths else None
            return SortedScores(chunk[f"scores {output}"], labels, weights, of_class)

        return Curve(lambda: self.stream.map(in_order), is_of_class)

    @functools.cached_property
    def _whole_fields(self) -> xgboost.DMatrix:
        stream = self.stream
        parts = list(stream.map(lambda chunk: chunk.fields))
        names = stream.widths if parts else ()
        fields = {name: np.concatenate([part[name] for part in parts]) for name in names}
        return outside_communicator(lambda: FieldsOnly(stream.count, fields, stream.columns))
