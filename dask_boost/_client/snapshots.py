"""The client's copy of the models so far, which it puts together from rank 0's snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from dask_boost._protocol.events import Snapshot


class Snapshots:
    """The whole snapshot of each model by its number: 0 in ``train``, and the fold's in ``cv``."""

    def __init__(self, snapshots: Iterable[Snapshot] = ()) -> None:
        self.by_model = {snapshot.model: snapshot for snapshot in snapshots}
        self._latest_model = max(self.by_model, default=0)
        self.rounds_gained = self.total_rounds
        """The rounds that all models have ever gained, which measure the fit's progress."""
        self._earlier: defaultdict[int, list[Snapshot]] | None = None
        """What each model's snapshot has been since ``keep_earlier``, oldest first."""

    def rounds_of(self, model: int) -> int:
        return self.by_model[model].rounds if model in self.by_model else 0

    @property
    def rounds(self) -> int:
        """The rounds of the model that grew last."""
        return self.rounds_of(self._latest_model)

    @property
    def total_rounds(self) -> int:
        """The rounds of all models together."""
        return sum(snapshot.rounds for snapshot in self.by_model.values())

    @property
    def most_rounds(self) -> int:
        return max((snapshot.rounds for snapshot in self.by_model.values()), default=0)

    def add(self, snapshot: Snapshot) -> None:
        """Append a snapshot, or ignore it if a message was lost or repeated before it."""
        model = snapshot.model
        if snapshot.since not in (0, self.rounds_of(model)):
            return
        whole = snapshot.after(self.by_model[model]) if snapshot.since else snapshot
        self.rounds_gained += max(0, whole.rounds - self.rounds_of(model))
        self.by_model[model], self._latest_model = whole, model
        if self._earlier is not None:
            self._earlier[model].append(whole)

    # The ranks run ahead of client callbacks, which may yet end the fit at an earlier round.

    def keep_earlier(self) -> None:
        """Remember from now on what each snapshot has been, for ``as_of``."""
        self._earlier = defaultdict(list)
        for model, snapshot in self.by_model.items():
            self._earlier[model].append(snapshot)

    def as_of(self, rounds: int) -> Snapshots:
        """Return the latest snapshots that have at most so many rounds."""
        if self._earlier is None:
            return self
        oldest_first = (snapshot for earlier in self._earlier.values() for snapshot in earlier)
        return Snapshots(snapshot for snapshot in oldest_first if snapshot.rounds <= rounds)

    def forget_before(self, rounds: int) -> None:
        """Drop the earlier snapshots that ``as_of`` needs only for fewer rounds than these."""
        for earlier in (self._earlier or {}).values():
            while len(earlier) > 1 and earlier[1].rounds <= rounds:
                del earlier[0]

    def go_back(self, rounds: int) -> None:
        """Become ``as_of(rounds)``, for good."""
        self.by_model, self._earlier = self.as_of(rounds).by_model, None
