"""Runs a command as a batch job needs it: with brief errors, and cleaning up when it is ended."""

from __future__ import annotations

import re
import signal
import sys
import warnings
from dataclasses import fields
from typing import Any

import click
import dask
from xgboost.core import XGBoostError

from dask_boost._cli.check import check
from dask_boost._cli.cluster import Cluster
from dask_boost._cli.evaluate import evaluate
from dask_boost._cli.predict import predict
from dask_boost._cli.prepare import prepare
from dask_boost._cli.train import cv, plan, train
from dask_boost.errors import DaskBoostError

_COMMANDS: dict[str, Any] = {
    "check": check,
    "cv": cv,
    "evaluate": evaluate,
    "plan": plan,
    "predict": predict,
    "prepare": prepare,
    "train": train,
}


def run(command: str, options: dict[str, Any]) -> None:
    """Run the named command with the options that click parsed.

    Every exception becomes a one-line ``ClickException``, and SIGTERM unwinds the stack so that
    partial outputs are removed.
    """
    cluster = Cluster(**{field.name: options.pop(field.name) for field in fields(Cluster)})
    quiet = options.pop("quiet")
    # A batch system sends this at the end of a job's time.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)
    try:
        with dask.config.set({"boost.progress": False} if quiet else {}):
            _COMMANDS[command](cluster, _ignore if quiet else click.echo, **options)
    except click.ClickException:
        raise
    except Exception as error:
        raise click.ClickException(_one_line_message(error)) from None


def _ignore(text: str) -> None:
    pass


def _one_line_message(error: Exception) -> str:
    """Return an error's message as one line, without XGBoost's timestamp and stack trace."""
    if isinstance(error, XGBoostError):
        message = re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error)).strip()
        return f"XGBoost: {message.splitlines()[0]}"
    text = " ".join(str(error).split())
    return text if isinstance(error, DaskBoostError) else f"{type(error).__name__}: {text}"
