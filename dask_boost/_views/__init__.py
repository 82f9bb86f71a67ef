"""Renders HTML for notebooks and the dashboard. The templates escape every value they are given."""

from __future__ import annotations

import functools
from datetime import UTC, datetime
from typing import Any

import jinja2
from dask.utils import format_bytes, format_time

from dask_boost._views import charts

MOST_WORKERS = 200
"""The most workers that an HTML table lists."""


def counted(number: int, noun: str) -> str:
    """Return words such as "1 worker" or "1,200 workers"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def render(template: str, **values: Any) -> str:
    """Return the HTML of ``templates/<template>.html``, filled in with ``values``."""
    return _environment().get_template(f"{template}.html").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"bytes": format_bytes, "time": format_time, "count": "{:,}".format}
    environment.filters["utc"] = lambda seconds: datetime.fromtimestamp(int(seconds), UTC)
    environment.globals |= {"chart": charts.chart, "MOST_WORKERS": MOST_WORKERS}
    return environment
