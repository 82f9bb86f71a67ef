"""The client's record of what fits have made of a table, and left on the workers for the next."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from dask.tokenize import tokenize

from dask_boost._binning.cuts import NO_THRESHOLDS, Cuts, Thresholds
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap
from dask_boost._planning.job import Layout


@dataclass(frozen=True)
class FeatureEncoding:
    """How the rows of all of a fit's matrices are handed to XGBoost."""

    column_map: ColumnMap
    is_sparse: bool
    classes: Classes | None
    on_gpu: bool
    as_version_1: bool = False


@dataclass(frozen=True)
class ShardFormat:
    """A training matrix's encoding and cuts, which its eval sets take too."""

    encoding: FeatureEncoding
    cuts: Cuts | None
    """None if XGBoost finds its own, and the planner does not need them."""
    cuts_for: Callable[[Thresholds], Cuts] | None = None
    """Draws the cuts for a model that a fit continues. It is set only if thin bins are merged,
    because no bin may then be merged across one of the model's splits."""
    drawn_for: Thresholds = NO_THRESHOLDS
    """The splits that ``cuts`` was drawn for."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    _suited: dict[str, bool] = field(default_factory=dict)
    """The answers of ``suits``, as drawing the cuts of wide data takes seconds."""

    def suits(self, thresholds: Thresholds) -> bool:
        """Whether a model with these splits would get the same cuts."""
        same_splits = all(map(np.array_equal, thresholds, self.drawn_for))
        if same_splits or self.cuts is None or self.cuts_for is None:
            return True
        token = tokenize(thresholds)
        if token not in self._suited:
            self._suited[token] = self.cuts.has_edges_of(self.cuts_for(thresholds))
        return self._suited[token]


@dataclass(frozen=True)
class ShardRecord:
    """The shards that one worker built for a fit."""

    layout: Layout
    views: list[str]
    """The keys of the rows that were trained on, and then those of the eval sets."""
    tokens: set[str]


@dataclass
class Cache:
    """What the workers hold under one id, from when loading begins until the matrix is freed."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    owner: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    """This copy's id as an owner of the workers' data. None in a pickled copy until a fit."""
    shard_format: ShardFormat | None = None
    built: dict[str, ShardRecord] = field(default_factory=dict)
    """How each worker held its rows when this was last trained on."""
    has_shards: bool = False
    has_checked_columns: bool = False
    binning_seconds: float = 0
    """The longest that building the shards has taken."""

    def record_layout(self, built: dict[str, ShardRecord]) -> None:
        """Have later plans prefer this layout, so that they keep whatever gets built of it."""
        self.built = built

    def record_shards(self, binning_seconds: float) -> None:
        """Note that the workers have shards. Building only some of them is quicker than all."""
        self.has_shards, self.binning_seconds = True, max(self.binning_seconds, binning_seconds)
