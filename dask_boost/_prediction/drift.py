"""Brings the warnings of lazy predictions from the workers to the client that asked for them.

No call of ours is waiting when such a task runs, so they travel as Dask's own events. Dask's
``warn`` would show the examples of values to every client of the cluster.
"""

from __future__ import annotations

import uuid
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

from distributed import Client, get_worker

from dask_boost._model.unseen import Unseen

_listening: weakref.WeakSet[Client] = weakref.WeakSet()


@dataclass(frozen=True)
class DriftReporter:
    """What the tasks of one prediction tell their client through."""

    topic: str
    prediction: str

    @classmethod
    def for_client(cls, client: Client) -> DriftReporter:
        topic, shown = f"dask-boost-drift-{client.id}", set()

        def show(event: tuple[float, Any]) -> None:
            _, message = event
            key = message["prediction"], message["column"]
            if key not in shown:
                shown.add(key)
                warnings.warn(message["text"], stacklevel=1)

        if client not in _listening:
            _listening.add(client)
            client.subscribe_topic(topic, show)
        return cls(topic, uuid.uuid4().hex)

    def report(self, unseen: Unseen) -> None:
        """Tell of the columns that have drifted in a partition. This runs on a worker."""
        for column, text in unseen.warnings(f"a partition's {unseen.rows:,} rows").items():
            message = {"prediction": self.prediction, "column": column, "text": text}
            get_worker().log_event(self.topic, message)
