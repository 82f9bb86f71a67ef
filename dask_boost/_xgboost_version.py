"""What differs between the supported versions of XGBoost, by the version that changed it.

Each name is true from that version on. When support for an earlier one ends, search for its names.
"""

from __future__ import annotations

import xgboost
from packaging.version import Version

_INSTALLED = Version(xgboost.__version__).release[:2]

HAS_WORKER_PORT = _INSTALLED >= (3, 3)
SEEDS_BY_OWN_ROUNDS = _INSTALLED >= (3, 3)
"""Before, ``seed_per_iteration`` went by the number that is given to ``update``."""
EXPLAINS_DART_ON_GPUS = _INSTALLED >= (3, 3)
SHARES_VECTOR_LEAVES_AMONG_GPUS = _INSTALLED >= (3, 3)

CONSTRAINS_VECTOR_LEAVES_ON_GPUS = _INSTALLED >= (3, 4)
"""The same goes for splitting them on categories."""
SAVES_UNSIGNED_CATEGORIES = _INSTALLED >= (3, 4)
HAS_EXACT_QUANTILE_LEAVES = _INSTALLED >= (3, 4)
"""Before, a leaf of quantile or absolute error was the mean of the ranks' own quantiles."""

HAS_EXACT_QUANTILE_INTERCEPT = _INSTALLED >= (3, 5)
FITS_QUANTILES_WITH_AN_EMPTY_RANK = _INSTALLED >= (3, 5)
FORGETS_PREDICTIONS_WITH_MARGINS = _INSTALLED >= (3, 5)
"""It predicts a matrix that has a base margin with all trees again in each round."""
