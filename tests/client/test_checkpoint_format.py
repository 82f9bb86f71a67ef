import json
import threading
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest

from dask_boost._client import checkpoint_format


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, -0.1, float("inf"), "é"],
        {"type": "tuple", 3: (1, [2]), (4, 5): {6}},
        OrderedDict(b=frozenset([1]), a=deque([1, 2], maxlen=3)),
        defaultdict(list, a=[np.float32(0.1), np.bool_(True)]),
        np.arange(6, dtype=np.int16).reshape(2, 3),
        np.empty((0, 2)),
    ],
    ids=repr,
)
def test_what_is_encoded_comes_back_as_it_was(value):
    assert repr(
        checkpoint_format.decode(json.loads(json.dumps(checkpoint_format.encode(value))))
    ) == repr(value)


@pytest.mark.parametrize(
    "value", [print, [threading.Lock()], Counter(), defaultdict(lambda: 1), np.array([None])]
)
def test_anything_else_is_refused(value):
    with pytest.raises(TypeError, match="not plain data"):
        checkpoint_format.encode(value)
