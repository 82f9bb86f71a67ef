"""HTML for notebooks and the dashboard. Templates escape all that they are given."""

from __future__ import annotations

import functools
from typing import Any

import jinja2
from dask.utils import format_bytes, format_time

from dask_boost._views import charts

MOST_WORKERS = 200
"""A table lists no more."""


def render(template: str, **values: Any) -> str:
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
    environment.globals |= {"chart": charts.chart, "MOST_WORKERS": MOST_WORKERS}
    return environment
