"""Prints ``verbose_eval`` lines on the client, in XGBoost's format."""

from __future__ import annotations

from typing import Any


class RoundPrinter:
    def __init__(self, period: int) -> None:
        self._period = period
        self._unprinted: str | None = None

    def __call__(self, event: dict[str, Any]) -> None:
        if not self._period:
            return
        scores = [
            f"{name}-{metric}:{value:.5f}"
            for name, metrics in event["scores"].items()
            for metric, value in metrics.items()
        ]
        self._unprinted = "\t".join([f"[{event['round']}]", *scores])
        if event["round"] % self._period == 0:
            self.finish()

    def finish(self) -> None:
        """The last round is printed whatever the period."""
        if self._unprinted:
            print(self._unprinted, flush=True)
        self._unprinted = None
