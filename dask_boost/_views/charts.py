"""Lays out learning curves for a template to draw as SVG, which displays without JavaScript."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

Curve = Mapping[int, float]
"""A metric's value by round."""
Curves = Mapping[str, Mapping[str, Curve]]
"""Curves by metric, and then by eval set."""
_MOST_POINTS = 300


@dataclass(frozen=True)
class Line:
    """One eval set's curve, scaled for drawing."""

    name: str
    points: list[tuple[float, float]]
    """The coordinates, from 0 to 1 on both axes."""
    latest: float
    """The metric's value in the last round, unscaled."""


@dataclass(frozen=True)
class Chart:
    """The lines of one metric, and the ticks of both axes as (position from 0 to 1, label)."""

    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    mark: tuple[float, float] | None
    """The coordinates of the best round, if it is on this chart."""

    @property
    def label_length(self) -> int:
        """The characters of the longest label on the vertical axis."""
        return max(len(label) for _, label in self.y_ticks)


def thinned(curve: Curve, best: int | None = None) -> dict[int, float]:
    """Return about ``_MOST_POINTS`` evenly spaced points of a curve, with its last and its best."""
    rounds = list(curve)
    kept = {*rounds[:: 1 + len(rounds) // _MOST_POINTS], *rounds[-1:], best}
    return {n: value for n, value in curve.items() if n in kept}


def chart(curves: Mapping[str, Curve], best_of: str = "", best: int | None = None) -> Chart:
    """Lay out one metric's curves on shared axes, leaving out values that are not finite.

    The round ``best`` is marked on the curve that is named ``best_of``.
    """
    finite = {
        name: [(n, value) for n, value in thinned(curve, best).items() if math.isfinite(value)]
        for name, curve in curves.items()
    }
    points = [point for curve in finite.values() for point in curve]
    x, y = _Axis([n for n, _ in points], least_step=1), _Axis([value for _, value in points])
    lines = [
        Line(name, [(x.at(n), y.at(value)) for n, value in finite[name]], curve[max(curve)])
        for name, curve in curves.items()
    ]
    marks = [(x.at(n), y.at(value)) for n, value in finite.get(best_of, ()) if n == best]
    return Chart(lines, x.ticks, y.ticks, marks[0] if marks else None)


class _Axis:
    """An axis that covers some values, with about five ticks at round numbers."""

    def __init__(self, values: list[float], least_step: float = 0) -> None:
        low, high = min(values, default=0), max(values, default=1)
        span = max(high - low, abs(high) * 1e-4) or 1
        power = 10 ** math.floor(math.log10(span / 5))
        step = max(least_step, next(n * power for n in (1, 2, 5, 10) if 5 * n * power >= span))
        first = math.floor(low / step)
        last = max(first + 1, math.ceil(high / step))
        self._low, self._span = first * step, (last - first) * step
        self.ticks = [(self.at(i * step), f"{i * step:.6g}") for i in range(first, last + 1)]

    def at(self, value: float) -> float:
        """Return a value's position on the axis, from 0 to 1."""
        return (value - self._low) / self._span
