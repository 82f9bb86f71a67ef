"""Plain Python and NumPy data as JSON values, so that a checkpoint needs no pickle."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_DEFAULTS = {kind.__name__: kind for kind in (list, dict, set, int, float)}


def encode(value: Any) -> Any:
    """Raises ``TypeError`` for anything that would not come back as it is."""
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
