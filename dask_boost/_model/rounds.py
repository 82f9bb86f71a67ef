"""A model that is held in pieces, because joining them takes time and memory.

Saving, loading or slicing a model makes a rank wait for the others. So a rank uses these classes
only ``outside_communicator``.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xgboost

from dask_boost._model.model_json import (
    Document,
    concatenate_models,
    is_linear,
    last_round_sizes,
    stored_categories,
    strip_metadata,
    with_settings_of,
)
from dask_boost._model.twins import Twins


@dataclass(frozen=True)
class Rounds:
    """Consecutive rounds of a model, as saved models that each have some of them."""

    pieces: tuple[bytes, ...] = ()
    sizes: tuple[int, ...] = ()
    """The number of rounds in each piece."""

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Rounds:
        return cls((bytes(booster.save_raw()),), (booster.num_boosted_rounds(),))

    @classmethod
    def from_pieces(cls, pieces: Sequence[bytes]) -> Rounds:
        """Return the rounds of saved models. Raises ``XGBoostError`` if one cannot be loaded."""
        return cls(tuple(pieces), tuple(_load(piece).num_boosted_rounds() for piece in pieces))

    def __add__(self, later: Rounds) -> Rounds:
        return Rounds(self.pieces + later.pieces, self.sizes + later.sizes)

    @property
    def count(self) -> int:
        return sum(self.sizes)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    def boosters(self, params: dict[str, Any] | None = None) -> Iterator[xgboost.Booster]:
        """Load one piece after another."""
        return (_load(piece, params) for piece in self.pieces)

    def since(self, start: int) -> Rounds:
        """Return the rounds from this number on."""
        later, first_round = Rounds(), 0
        for piece, size in zip(self.pieces, self.sizes, strict=True):
            if start <= first_round:
                later += Rounds((piece,), (size,))
            elif start < first_round + size:
                later += _bare(_load(piece)[start - first_round :])
            first_round += size
        return later

    def last_tree_sizes(self) -> list[int]:
        """Return the number of nodes in each tree of the last round."""
        return last_round_sizes(_load(self.pieces[-1]))

    def joined(self, categories: Document | None = None) -> xgboost.Booster:
        """Return all rounds as one model. ``categories`` replace those that it stores."""
        boosters = self.boosters()
        first = next(boosters)
        if len(self.pieces) == 1 and (not categories or is_linear(first)):
            return first
        return concatenate_models(first, boosters, categories)


@dataclass
class GrowingModel:
    """A booster in training, and the rounds before its own, which margins stand in for.

    The booster has the columns of the shards. All rounds that leave it are for encoded rows.
    """

    booster: xgboost.Booster
    twins: Twins | None = None
    earlier: Rounds = Rounds()

    @property
    def count(self) -> int:
        """The number of all its rounds."""
        return self.earlier.count + self.booster.num_boosted_rounds()

    def set_aside(self, first_rounds: xgboost.Booster) -> None:
        """Add to ``earlier`` the rounds that are about to leave the booster."""
        self.earlier += Rounds.from_booster(self._for_rows(first_rounds))

    def saved(self) -> Rounds:
        """Return all its rounds, with the names of the columns."""
        return self.earlier + Rounds.from_booster(self._for_rows(self.booster))

    def since(self, start: int) -> Rounds:
        """Return the trees of the rounds from this number on."""
        later = self.earlier.since(start)
        if start < self.count:
            later += _bare(self._for_rows(self.booster[max(0, start - self.earlier.count) :]))
        return later

    def joined(self) -> xgboost.Booster:
        """Return all rounds as one model, with the booster's settings and attributes."""
        latest = self._for_rows(self.booster)
        if not self.earlier.pieces:
            return latest
        boosters = itertools.chain(self.earlier.boosters(), [latest])
        whole = concatenate_models(next(boosters), boosters, stored_categories(latest))
        return with_settings_of(latest, whole)

    def part(self, rounds: Any) -> GrowingModel:
        """Return a slice of all rounds, which a callback may hand back to be trained on."""
        part = self.joined()[rounds]
        return GrowingModel(self.twins.for_shards(part) if self.twins else part, self.twins)

    def _for_rows(self, booster: xgboost.Booster) -> xgboost.Booster:
        return self.twins.for_rows(booster) if self.twins else booster


def _load(piece: bytes, params: dict[str, Any] | None = None) -> xgboost.Booster:
    return xgboost.Booster(params, model_file=bytearray(piece))


def _bare(part: xgboost.Booster) -> Rounds:
    strip_metadata(part)
    return Rounds.from_booster(part)
