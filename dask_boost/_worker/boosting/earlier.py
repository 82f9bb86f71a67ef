"""The rounds of a model that margins stand in for, and that have left the booster in training."""

from __future__ import annotations

from dataclasses import dataclass, field

import xgboost

from dask_boost._model.model_json import join_rounds, strip_metadata


@dataclass
class EarlierRounds:
    """Saved models of consecutive rounds, which are joined only when the whole one is needed.

    Call the methods outside the communicator.
    """

    pieces: list[bytes] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """The first round of each piece."""
    rounds: int = 0

    def add(self, model: xgboost.Booster) -> None:
        self.pieces.append(bytes(model.save_raw()))
        self.starts.append(self.rounds)
        self.rounds += model.num_boosted_rounds()

    def clear(self) -> None:
        self.pieces, self.starts, self.rounds = [], [], 0

    def saved_since(self, start: int, growing: xgboost.Booster | None = None) -> list[bytes]:
        """Return saved models of the rounds from ``start`` on, followed by those of ``growing``."""
        saved = []
        for i, (piece, first) in enumerate(zip(self.pieces, self.starts, strict=True)):
            stop = self.starts[i + 1] if i + 1 < len(self.starts) else self.rounds
            if start <= first:
                saved.append(piece)
            elif start < stop:
                saved.append(_saved(xgboost.Booster(model_file=bytearray(piece)), start - first))
        if growing is not None and start < self.rounds + growing.num_boosted_rounds():
            saved.append(_saved(growing, max(0, start - self.rounds)))
        return saved

    def joined(self, growing: xgboost.Booster) -> xgboost.Booster:
        """Return these rounds and those of ``growing`` as one model, with that one's settings."""
        models = (xgboost.Booster(model_file=bytearray(piece)) for piece in self.pieces)
        return join_rounds(models, growing) if self.pieces else growing


def _saved(model: xgboost.Booster, start: int) -> bytes:
    part = model[start:]
    strip_metadata(part)
    return bytes(part.save_raw())
