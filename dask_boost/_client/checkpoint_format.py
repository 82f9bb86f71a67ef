"""Converts one checkpoint to and from bytes.

A checkpoint is a ZIP archive, which gives each member a CRC. ``state.json`` has the state of each
model (one, or in ``cv`` one for each fold) and its callbacks. ``pieces.bin`` has XGBoost models of
consecutive rounds, end to end. Version 1 has a single model, whose state is at the top level.
Before version 3, text was read by other rules, so those digests of the columns are dropped.
"""

from __future__ import annotations

import io
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from xgboost.core import XGBoostError

from dask_boost._client.snapshots import Snapshots
from dask_boost._internals.xgboost_native import cause_in
from dask_boost._model.rounds import Rounds
from dask_boost._protocol.events import Snapshot, TrainingState
from dask_boost.errors import DataError

VERSION = 3
LAYOUT = "the column layout"
"""How the entries of ``Identity`` begin that digest the columns of a matrix."""
Identity = dict[str, dict[str, Any]]
"""What a fit must share with a checkpoint in order to resume from it, by section and name."""
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_DEFAULTS = {kind.__name__: kind for kind in (list, dict, set, int, float)}


class DamagedCheckpoint(Exception):
    """A checkpoint file is truncated or cannot be parsed."""


@dataclass(frozen=True)
class Saved:
    """The content of a checkpoint: which fit it belongs to, and how far that fit has come."""

    identity: Identity
    snapshots: Snapshots


def dump(saved: Saved) -> bytes:
    """Return a checkpoint as the bytes of a ZIP archive. There must be at least one snapshot."""
    snapshots = saved.snapshots.by_model.values()
    record = {
        "version": VERSION,
        "xgboost": xgboost.__version__,
        "identity": saved.identity,
        "models": list(map(_model_record, snapshots)),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("state.json", json.dumps(record))
        with archive.open("pieces.bin", "w", force_zip64=True) as file:
            file.writelines(piece for snapshot in snapshots for piece in snapshot.trees.pieces)
    return buffer.getvalue()


def _model_record(snapshot: Snapshot) -> dict[str, Any]:
    state = snapshot.state
    return {
        "number": snapshot.model,
        "rounds": state.rounds,
        "attributes": state.attributes,
        "config": state.config,
        "history": _encode_or_skip(snapshot.history(), "the history"),
        "callbacks": {
            name: _encode_or_skip(
                {key: pickle.loads(v) for key, v in values.items()}, f"callback {name}"
            )
            for name, values in state.callbacks.items()
        },
        "pieces": list(map(len, snapshot.trees.pieces)),
    }


def load(content: bytes, name: str) -> Saved:
    """Parse the bytes of a checkpoint. ``name`` identifies the file in errors.

    Raises ``DamagedCheckpoint`` if they cannot be read, and ``DataError`` if the format is a newer
    one, or this XGBoost cannot load the trees.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            record = json.loads(archive.read("state.json"))
            is_newer = record["version"] > VERSION
            if not is_newer:
                return _from_record(record, archive.read("pieces.bin"))
    except XGBoostError as error:
        raise DataError(
            f"XGBoost {xgboost.__version__} cannot load the trees of the checkpoint in {name}: "
            f"{cause_in(error)} Resume with the version that wrote it, or give another directory."
        ) from None
    except Exception as error:  # A damaged archive can fail in a dozen ways.
        raise DamagedCheckpoint(f"{name} is truncated or damaged ({error}).") from error
    raise DataError(f"{name} was written by a newer dask_boost. Upgrade to resume from it.")


def _from_record(record: dict[str, Any], pieces: bytes) -> Saved:
    snapshots, file = [], io.BytesIO(pieces)
    models: list[dict[str, Any]] = record["models"] if record["version"] > 1 else [record]
    for model in models:
        state = TrainingState(
            model["rounds"],
            model["attributes"],
            # XGBoost reads only its own version's configuration.
            model["config"] if record["xgboost"] == xgboost.__version__ else "",
            pickle.dumps({key: decode(value) for key, value in model["history"].items()}),
            {
                name: {key: pickle.dumps(decode(value)) for key, value in values.items()}
                for name, values in model["callbacks"].items()
            },
        )
        with xgboost.config_context(verbosity=0):
            trees = Rounds.from_pieces(list(map(file.read, model["pieces"])))
        snapshots.append(Snapshot(0, trees, state, model.get("number", 0)))
    identity = record["identity"]
    if record["version"] < 3 and "data" in identity:
        identity["data"] = {n: digest for n, digest in identity["data"].items() if LAYOUT not in n}
    return Saved(identity, Snapshots(snapshots))


def _encode_or_skip(values: dict[str, Any], owner: str) -> dict[str, Any]:
    """Encode each value for JSON, and leave out with a warning those that cannot be encoded."""
    encoded = {}
    for key, value in values.items():
        try:
            encoded[key] = encode(value)
        except (TypeError, RecursionError) as error:
            warnings.warn(
                f"The checkpoint leaves out {key!r} of {owner}, because {error}. A fit that "
                "resumes from the checkpoint will not have this value restored.",
                stacklevel=1,
            )
    return encoded


def encode(value: Any) -> Any:
    """Return a value in a form that JSON can store, and that ``decode`` restores with its type.

    Raises ``TypeError`` for anything that would not come back as it is.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(encode, value))
    if kind in _SEQUENCES.values():
        return {"type": kind.__name__, "items": encode(list(value))}
    if kind is deque:
        return {"type": "deque", "items": encode(list(value)), "maxlen": value.maxlen}
    if kind in _MAPPINGS.values():
        return {"type": kind.__name__, "items": encode(list(map(list, value.items())))}
    if kind is defaultdict and value.default_factory in _DEFAULTS.values():
        default = value.default_factory.__name__
        return encode(dict(value)) | {"type": "defaultdict", "default": default}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufU":
        return {
            "type": "ndarray" if kind is np.ndarray else "scalar",
            "items": encode(value.ravel().tolist()),
            "dtype": value.dtype.str,
            "shape": list(value.shape),
        }
    raise TypeError(f"a {kind.__name__} is not plain data")


def decode(value: Any) -> Any:
    """Restore a value from the form that ``encode`` gave it."""
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    kind, items = value["type"], decode(value["items"])
    if kind == "deque":
        return deque(items, value["maxlen"])
    if kind == "defaultdict":
        return defaultdict(_DEFAULTS[value["default"]], items)
    if kind in ("ndarray", "scalar"):
        array = np.array(items, value["dtype"]).reshape(value["shape"])
        return array if kind == "ndarray" else array[()]
    return (_SEQUENCES | _MAPPINGS)[kind](items)
