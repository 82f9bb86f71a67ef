"""Implements ``dask boost predict``."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from click import ClickException
from dask.delayed import Delayed
from distributed import Client
from xgboost.core import XGBoostError

from dask_boost._cli.cluster import Cluster
from dask_boost._cli.data import Roles, for_model
from dask_boost._files import Location
from dask_boost._internals import dask_servers
from dask_boost._model.classes import Classes
from dask_boost._prediction.request import Prediction, as_classifier, best_rounds


def predict(
    cluster: Cluster,
    say: Callable[[str], None],
    data: str,
    model: str,
    output: str,
    keep: Sequence[str],
    probabilities: bool,
    shap: bool,
    missing: float | None,
    device: str | None,
) -> None:
    """Write a Parquet file of predictions for each partition of ``data``, keeping row order."""
    booster, keep = load_model(model), list(dict.fromkeys(keep))
    classes = Classes.recorded_on(booster)
    if probabilities and not classes:
        raise ClickException(f"{model} has no class labels. Leave out --probabilities.")
    source = for_model(data, booster, Roles(), keep)
    options = {
        "output_margin": False,
        "iteration_range": best_rounds(booster),
        "strict_shape": False,
    }
    prediction = Prediction(booster, options, missing, True, device)
    explanation = replace(
        prediction, options=options | {"pred_contribs": True}, as_frame=True, keeps_partitions=True
    )
    prediction = as_classifier(prediction, labels=False) if classes else prediction
    target = Location.of(output)
    target.warn_if_inside(data)
    with target.new_folder() as folder, cluster.connect() as client:
        features = source.to_predict(client, missing)
        kept = source.columns(features)[keep] if keep else None
        parts = [replace(prediction, as_frame=True).lazily(client, features, None), kept]
        parts += [explanation.lazily(client, features, None)] if shap else []
        join = functools.partial(_output_frame, classes=classes, probabilities=probabilities)
        meta = join(*(part if part is None else dd.utils.make_meta(part) for part in parts))
        result = dd.map_partitions(join, *parts, meta=meta)
        digits = len(str(result.npartitions - 1))
        # Readers that sort the files by name then keep the order of the rows.
        files = (folder / f"part.{i:0{digits}}.parquet" for i in range(result.npartitions))
        writers = (dask.delayed(functools.partial(_write, file), pure=False) for file in files)
        _run_writes(client, list(map(operator.call, writers, result.to_delayed())))
    say(f"Wrote the predictions to {output}.")


def load_model(url: str) -> xgboost.Booster:
    """Return the model at a path or URL."""
    content = bytearray(Location.of(url).read())
    try:
        return xgboost.Booster(model_file=content)
    except (XGBoostError, ValueError):
        raise ClickException(
            f"{url} is not an XGBoost model, or was saved by a version of XGBoost later than "
            f"{xgboost.__version__}."
        ) from None


def _run_writes(client: Client, writes: list[Delayed]) -> None:
    """Compute the writes. If one fails, wait for those under way, which Dask cannot stop.

    They would otherwise add files to a bucket after the draft of the output has been removed.
    """
    futures = client.compute(writes)
    try:
        client.gather(futures)
    except Exception:
        keys = {future.key for future in futures}
        client.cancel(futures)
        while any(client.run(dask_servers.has_any_task, keys=keys, on_error="ignore").values()):
            time.sleep(0.05)
        raise


def _write(file: Location, frame: pd.DataFrame) -> None:
    """Write a frame as Parquet, without pandas' metadata, whose dtypes it cannot read back."""
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    with file.system.open(file.path, "wb") as stream:
        pq.write_table(table, stream)


def _output_frame(
    predicted: pd.DataFrame,
    kept: pd.DataFrame | None,
    shap: pd.DataFrame | None = None,
    *,
    classes: Classes | None,
    probabilities: bool,
) -> pd.DataFrame:
    """Return a partition of the output: the ``--keep`` columns, predictions and SHAP values."""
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
    shap = kept[[]] if shap is None else shap.add_prefix("shap_")
    taken = {*columns, *shap.columns} & set(kept.columns)
    if taken:
        raise ClickException(
            f"--keep has {taken.pop()!r}, which is the name of an output column. Leave it out."
        )
    return pd.concat([kept.assign(**columns), shap], axis=1)
