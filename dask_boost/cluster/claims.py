"""What a fit needs to itself, and so which fits may run side by side."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    workers: frozenset[str] | None
    """Names, which outlast a worker's restart as addresses do not. None is all."""
    matrices: frozenset[str]
    gpus: frozenset[str] = frozenset()
    """Those that it may be given, which workers can have in common."""

    def covers(self, name: object) -> bool:
        return self.workers is None or str(name) in self.workers

    def conflicts_with(self, other: Claim) -> bool:
        if self.workers is None or other.workers is None:
            return True
        return bool(
            self.workers & other.workers or self.matrices & other.matrices or self.gpus & other.gpus
        )
