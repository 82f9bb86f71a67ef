"""The options of ``dask boost``.

Every ``dask`` command imports this, through an entry point, so it stands outside the package and
its heavy imports.
"""

from collections.abc import Callable
from typing import Any

import click

_Command = Callable[..., None]
_COUNT = click.IntRange(min=1)


def _options(*decorators: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_cluster = _options(
    click.option("--scheduler", metavar="ADDRESS", help="Use this cluster, not a local one."),
    click.option("--scheduler-file", metavar="FILE", help="Use the cluster that this file names."),
    click.option("--workers", type=_COUNT, help="How many to start locally, or to wait for."),
    click.option("--memory-limit", metavar="SIZE", help="Of each local worker, such as 16GiB."),
    click.option("--quiet", is_flag=True, help="Write only warnings and errors, and the plan."),
)
_job = _options(
    click.argument("data"),
    click.option("--target", metavar="COLUMN", required=True, help="The column to predict."),
    click.option(
        "--task",
        type=click.Choice(["regression", "classification"]),
        help="By default it follows from the objective, or else from the target.",
    ),
    click.option("--drop", metavar="COLUMN", multiple=True, help="Leave this out. Repeatable."),
    click.option(
        "--param",
        "-p",
        "params",
        metavar="NAME=VALUE",
        multiple=True,
        help="A parameter of XGBoost. Repeatable.",
    ),
    click.option("--rounds", type=_COUNT, default=100, show_default=True, help="Of boosting."),
    click.option("--valid", metavar="DATA", help="Parquet to evaluate on after each round."),
)


@click.group()
def boost() -> None:
    """Train XGBoost on Parquet, out of core. DATA is a file, a folder, a glob or a URL."""


@boost.command()
@_job
@click.option("--model", metavar="FILE", required=True, help="JSON if named .json, else UBJSON.")
@click.option(
    "--early-stopping",
    metavar="ROUNDS",
    type=_COUNT,
    help="Stop when so many rounds have not improved on --valid.",
)
@click.option("--checkpoint", metavar="DIR", help="Keep progress here, and resume from it.")
@click.option("--report", metavar="FILE", help="Write memory, times and scores here, as JSON.")
@_cluster
def train(**options: Any) -> None:
    """Train a model on DATA."""
    _run("train", options)


@boost.command()
@_job
@_cluster
def plan(**options: Any) -> None:
    """Show what training would take on each worker. Fails if it does not fit."""
    _run("plan", options)


@boost.command()
@click.argument("data")
@click.option("--model", metavar="FILE", required=True, help="As saved by train or by XGBoost.")
@click.option("--output", metavar="DIR", required=True, help="A new folder, for Parquet files.")
@click.option("--keep", metavar="COLUMN", multiple=True, help="Copy this from DATA. Repeatable.")
@click.option("--probabilities", is_flag=True, help="Add a column for each class.")
@click.option("--device", help="Where to predict, such as cpu or cuda.")
@_cluster
def predict(**options: Any) -> None:
    """Write a prediction for each row of DATA."""
    _run("predict", options)


def _run(command: str, options: dict[str, Any]) -> None:
    from dask_boost._cli.main import run

    run(command, options)
