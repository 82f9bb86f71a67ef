"""Defines the commands and options of ``dask boost``. ``dask_boost._cli`` implements them.

Every ``dask`` command imports this module through an entry point, so it stands outside the package
to avoid the package's heavy imports.
"""

from collections.abc import Callable
from typing import Any

import click

_Command = Callable[..., None]
_COUNT = click.IntRange(min=1)


def _options(*decorators: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    """Combine click decorators into one, so that several commands can share options."""

    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_cluster = _options(
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="Use the cluster at this address, instead of starting a local one.",
    ),
    click.option("--scheduler-file", metavar="FILE", help="Use the cluster that this file names."),
    click.option(
        "--workers",
        type=_COUNT,
        help="How many workers to train on. They are started, or on another cluster waited for.",
    ),
    click.option(
        "--memory-limit", metavar="SIZE", help="The memory of each local worker, such as 16GiB."
    ),
    click.option(
        "--quiet", is_flag=True, help="Write only warnings and errors, and a plan or scores."
    ),
)
_labelled = _options(
    click.argument("data"),
    click.option(
        "--target",
        metavar="COLUMN",
        help="The column to predict. A saved matrix has one of its own.",
    ),
    click.option("--weight", metavar="COLUMN", help="The column with each row's weight."),
    click.option("--query", metavar="COLUMN", help="The column with each row's query, to rank by."),
)
_saved_model = click.option(
    "--model", metavar="FILE", required=True, help="A model saved by train or by XGBoost."
)
_missing = click.option(
    "--missing",
    type=float,
    metavar="NUMBER",
    help="The value that stands for missing in the features, such as -999. A model remembers it.",
)
_where = click.option(
    "--where",
    metavar="CONDITION",
    multiple=True,
    help="Use only the rows that meet this, such as year=2026 or 'date>=2026-06-01'. Repeatable.",
)
_early_stopping = click.option(
    "--early-stopping",
    metavar="ROUNDS",
    type=_COUNT,
    help="Stop when the score on the validation rows has not improved for this many rounds.",
)
_checkpoint = click.option(
    "--checkpoint", metavar="DIR", help="Save progress here, and resume from it."
)
_features = _options(
    click.option(
        "--drop",
        metavar="COLUMN",
        multiple=True,
        help="Do not use this column as a feature. Repeatable.",
    ),
    click.option(
        "--categorical",
        metavar="COLUMN",
        multiple=True,
        help="Take this column's values as categories, though they look like numbers. Repeatable.",
    ),
    _missing,
)
_job = _options(
    _labelled,
    click.option(
        "--task",
        type=click.Choice(["regression", "classification", "ranking"]),
        help="The kind of model. By default it follows from the objective, --query or the target.",
    ),
    _features,
    click.option(
        "--param",
        "-p",
        "params",
        metavar="NAME=VALUE",
        multiple=True,
        help="An XGBoost parameter, such as max_depth=8. Repeatable.",
    ),
    click.option(
        "--rounds",
        type=_COUNT,
        default=100,
        show_default=True,
        help="The number of boosting rounds.",
    ),
    _where,
)
_one_model = _options(
    _job,
    click.option(
        "--continue-from",
        metavar="FILE",
        help="Add rounds to this model, which decides the features and the task.",
    ),
    click.option("--valid", metavar="DATA", help="Data to evaluate on after each round."),
    click.option(
        "--valid-where",
        metavar="CONDITION",
        multiple=True,
        help="Evaluate on the rows that meet this, and train on the rest. Repeatable.",
    ),
    click.option(
        "--working-set",
        metavar="SIZE",
        help="Boost on samples of the rows: a share such as 0.05, a number of rows, or auto.",
    ),
)


@click.group()
def boost() -> None:
    """Train XGBoost out of core.

    DATA is Parquet, as a file, a folder or a glob, or a Delta table or a saved matrix. It may be a
    URL.
    """


@boost.command()
@_labelled
@_features
@click.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="Keep this column for other commands to name, and not as a feature. Repeatable.",
)
@click.option("--output", metavar="DIR", required=True, help="Save the matrix to this folder.")
@_cluster
def prepare(**options: Any) -> None:
    """Read DATA once, and save it as a matrix that the other commands open quickly."""
    _run("prepare", options)


@boost.command()
@_one_model
@click.option(
    "--model",
    metavar="FILE",
    required=True,
    help="Save the model here: as JSON if the name ends in .json, and otherwise as UBJSON.",
)
@_early_stopping
@_checkpoint
@click.option("--report", metavar="FILE", help="Write memory, times and scores here, as JSON.")
@_cluster
def train(**options: Any) -> None:
    """Train a model on DATA."""
    _run("train", options)


@boost.command()
@_job
@click.option("--folds", type=click.IntRange(min=2), help="The number of folds.  [default: 5]")
@click.option("--groups", metavar="COLUMN", help="Keep rows with one value here in one fold.")
@click.option("--fold-column", metavar="COLUMN", help="Test on each value of this column in turn.")
@click.option("--stratified", is_flag=True, help="Give each fold an equal share of each class.")
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="The seed for dividing the rows."
)
@_early_stopping
@_checkpoint
@click.option("--output", metavar="FILE", help="Write every round's scores here, as JSON.")
@_cluster
def cv(**options: Any) -> None:
    """Cross-validate on DATA, and print the scores and the number of rounds."""
    _run("cv", options)


@boost.command()
@_one_model
@_cluster
def plan(**options: Any) -> None:
    """Show the memory and disk that training needs. Fails if it does not fit."""
    _run("plan", options)


@boost.command()
@click.argument("data")
@_saved_model
@click.option(
    "--output",
    metavar="DIR",
    required=True,
    help="Write the predictions to this new folder, as Parquet.",
)
@click.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="Copy this column from DATA to the output. Repeatable.",
)
@click.option(
    "--probabilities", is_flag=True, help="Add a column with the probability of each class."
)
@click.option("--shap", is_flag=True, help="Add a column with the SHAP value of each feature.")
@_missing
@click.option("--device", help="Where to predict, such as cpu or cuda.")
@_cluster
def predict(**options: Any) -> None:
    """Write a prediction for each row of DATA."""
    _run("predict", options)


@boost.command()
@_labelled
@_saved_model
@_where
@_missing
@click.option(
    "--by", metavar="COLUMN", multiple=True, help="Score each value of this column. Repeatable."
)
@click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    help="One of XGBoost's metrics, such as auc. By default that of the objective. Repeatable.",
)
@click.option("--output", metavar="FILE", help="Write the scores here too, as JSON.")
@_cluster
def evaluate(**options: Any) -> None:
    """Print a model's scores on DATA."""
    _run("evaluate", options)


@boost.command()
@_cluster
def check(**options: Any) -> None:
    """Check within a minute that a cluster is ready to train, and say what it lacks."""
    _run("check", options)


def _run(command: str, options: dict[str, Any]) -> None:
    from dask_boost._cli.main import run

    run(command, options)
