"""Implements ``dask boost predict``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import dask
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from click import ClickException
from xgboost.core import XGBoostError

from dask_boost._cli import outputs, tables
from dask_boost._cli.cluster import Cluster
from dask_boost._model.classes import Classes
from dask_boost._model.schema import Schema
from dask_boost._prediction.request import Prediction, as_classifier, best_rounds


def predict(
    cluster: Cluster,
    say: Callable[[str], None],
    data: str,
    model: str,
    output: str,
    keep: Sequence[str],
    probabilities: bool,
    device: str | None,
) -> None:
    """Write a Parquet file of predictions for each partition of ``data``, keeping row order."""
    booster, keep = _load(model), list(dict.fromkeys(keep))
    classes = Classes.recorded_on(booster)
    if probabilities and not classes:
        raise ClickException(f"{model} has no class labels. Leave out --probabilities.")
    names, schema = booster.feature_names or (), Schema.from_booster(booster)
    text = [names[position] for position in schema.categorical_positions if names]
    table = tables.read(data, [*keep, *names], text)
    options = {
        "output_margin": False,
        "iteration_range": best_rounds(booster),
        "strict_shape": False,
    }
    prediction = Prediction(booster, options, None, True, device)
    prediction = as_classifier(prediction, labels=False) if classes else prediction
    # A model without feature names matches columns by position, which kept columns would shift.
    features = table if booster.feature_names else table.drop(columns=keep)
    with outputs.new_folder(output) as folder, cluster.connect() as client:
        parts = [prediction.lazily(client, features, None), *([table[keep]] if keep else [])]
        join = functools.partial(_output_frame, classes=classes, probabilities=probabilities)
        result = dd.map_partitions(join, *parts, meta=join(*map(dd.utils.make_meta, parts)))
        digits = len(str(result.npartitions - 1))
        # Readers that sort the files by name then keep the order of the rows.
        urls = (f"{folder}/part.{i:0{digits}}.parquet" for i in range(result.npartitions))
        dask.compute(*map(dask.delayed(_write), result.to_delayed(), urls))
    say(f"Wrote the predictions to {output}.")


def _load(url: str) -> xgboost.Booster:
    with fsspec.open(url) as file:
        content = bytearray(file.read())
    try:
        return xgboost.Booster(model_file=content)
    except (XGBoostError, ValueError):
        raise ClickException(
            f"{url} is not an XGBoost model, or was saved by a version of XGBoost later than "
            f"{xgboost.__version__}."
        ) from None


def _write(frame: pd.DataFrame, url: str) -> None:
    """Write a frame as Parquet, without pandas' metadata, whose dtypes it cannot read back."""
    system, path = fsspec.url_to_fs(url)
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    pq.write_table(table, path, filesystem=system)


def _output_frame(
    predicted: pd.DataFrame,
    kept: pd.DataFrame | None = None,
    *,
    classes: Classes | None,
    probabilities: bool,
) -> pd.DataFrame:
    """Return one partition of the output: the ``--keep`` columns, followed by the predictions."""
    kept = pd.DataFrame(index=predicted.index) if kept is None else kept
    values = predicted.to_numpy()
    if classes:
        labels = classes.array[values.argmax(axis=1)]
        columns = {"prediction": pd.array(labels, "string") if labels.dtype == object else labels}
        if probabilities:
            columns |= {f"probability_{c}": values[:, i] for i, c in enumerate(classes.labels)}
    elif values.ndim == 1:
        columns = {"prediction": values}
    else:
        columns = {f"prediction_{i}": column for i, column in enumerate(np.transpose(values))}
    if taken := columns.keys() & set(kept.columns):
        raise ClickException(
            f"--keep has {taken.pop()!r}, which is the name of an output column. Leave it out."
        )
    return kept.assign(**columns)
