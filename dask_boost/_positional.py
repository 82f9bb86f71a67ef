"""Accepts keyword-only arguments by position, with a warning, as ``xgboost.dask`` still does."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dask_boost.errors import warn

P = ParamSpec("P")
T = TypeVar("T")


def also_by_position(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function to take keyword-only arguments by position, with a ``FutureWarning``."""
    parameters = inspect.signature(function).parameters.values()
    positional = sum(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)
    keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        named = dict(zip(keywords, args[positional:], strict=False))
        if named:
            warn(f"Pass {', '.join(named)} by keyword.", FutureWarning)
        rest = args[:positional] + args[positional + len(named) :]
        return function(*rest, **named, **options)  # type: ignore[arg-type]

    return call
