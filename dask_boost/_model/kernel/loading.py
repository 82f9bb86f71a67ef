"""Loads the compiled loops into a process, for work that repays it."""

from __future__ import annotations

import importlib
import logging
import sys

logger = logging.getLogger(__name__)
KERNEL_BYTES = 120 * 2**20
"""What importing Numba and compiling add to a process, for good."""
_LEAST_TREE_ROWS = 2 * 10**8
"""XGBoost takes as long to add so many trees to rows as compiling does, which is 2 to 3 s."""
_COMPILED = "dask_boost._model.kernel.compiled"


def is_loaded() -> bool:
    return _COMPILED in sys.modules


def repays_loading(rows: float, trees: float) -> bool:
    """Whether it saves time to compile, in a process that is to add so many trees to its rows."""
    return rows * trees >= _LEAST_TREE_ROWS


def load() -> None:
    """Compile the loops, unless Numba does not work here. XGBoost then gives the same results."""
    try:
        import numba
    except ImportError as error:  # It refuses a NumPy that is newer than itself, for example.
        logger.warning("Trees are run by XGBoost, which is slower, as Numba fails: %s", repr(error))
        return
    if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        importlib.import_module(_COMPILED)
