"""Prints ``verbose_eval`` lines on the client, in XGBoost's format."""

from __future__ import annotations

from dask_boost.training.metrics import Scores


class RoundPrinter:
    def __init__(self, period: int | bool | None, shows_deviation: bool = False) -> None:
        self._period, self._shows_deviation = int(period or 0), shows_deviation
        self._latest = -1
        self._unprinted: str | None = None

    def add(self, number: int, scores: Scores) -> None:
        """A round that is redone after a recovery is not printed again."""
        if not (self._period and scores) or number <= self._latest:
            return
        items = [
            f"{name}-{metric}:{self._text(value)}"
            for name, metrics in scores.items()
            for metric, value in metrics.items()
        ]
        self._latest, self._unprinted = number, "\t".join([f"[{number}]", *items])
        if number % self._period == 0:
            self.finish()

    def finish(self) -> None:
        """The last round is printed whatever the period."""
        if self._unprinted:
            print(self._unprinted, flush=True)
        self._unprinted = None

    def _text(self, value: float | tuple[float, float]) -> str:
        numbers = value[: 1 + self._shows_deviation] if isinstance(value, tuple) else (value,)
        return "+".join(f"{number:.5f}" for number in numbers)
