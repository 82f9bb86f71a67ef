"""The scheduler's records of a fit and of its latest attempt."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed.scheduler import WorkerState

from dask_boost._protocol.events import Batch, Event, Snapshot
from dask_boost._protocol.leases import (
    Claim,
    Demand,
    Interrupted,
    LeaseRequest,
    LossReason,
    LostWorker,
)


@dataclass
class Meeting:
    """A point at which the ranks wait for each other, and exchange a value."""

    values: dict[int, Any] = field(default_factory=dict)
    """By rank."""
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Attempt:
    """The scheduler's record of one attempt of a fit."""

    id: str = ""
    workers: dict[str, WorkerState] = field(default_factory=dict)
    claim: Claim = field(default_factory=lambda: Claim.of_all([]))
    """Those workers, and their GPUs."""
    available: frozenset[str] = frozenset()
    """The workers that it has or has passed over. Any other that is free has arrived since."""
    ranks: list[str] | None = None
    """The workers that boost, once they are chosen. Losing another then no longer matters."""
    lost: dict[str, LostWorker] = field(default_factory=dict)
    events: list[Event | Snapshot] = field(default_factory=list)
    """What the workers have sent since the client last polled."""
    received: Counter[str] = field(default_factory=Counter)
    """How many events each worker has sent."""
    peaks: dict[str, dict[str, int]] = field(default_factory=dict)
    meetings: defaultdict[str, Meeting] = field(default_factory=lambda: defaultdict(Meeting))
    """By the stage at which the ranks wait for each other."""
    ended: bool = False
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it has ended on its workers too, and their last events have come."""

    def add(self, batch: Batch) -> None:
        """Keep events for the next poll. Snapshots merge, as each repeats the whole history."""
        new_events = batch.events[self.received[batch.worker] - batch.start :]
        self.received[batch.worker] += len(new_events)
        for event in new_events:
            if isinstance(event, Snapshot):
                waiting = [other for other in self.events if isinstance(other, Snapshot)]
                for earlier in [other for other in waiting if other.model == event.model]:
                    self.events.remove(earlier)
                    event = event.after(earlier)
            self.events.append(event)

    async def meet(self, stage: str, rank: int, value: Any) -> list[Any]:
        """Return the values of all ranks, once each has given its own at this stage."""
        meeting, count = self.meetings[stage], len(self.ranks or ())
        meeting.values[rank] = value
        if len(meeting.values) == count or self.ended:
            meeting.is_over.set()
        await meeting.is_over.wait()
        if len(meeting.values) != count:
            raise Interrupted("The attempt has ended while a rank was waiting for the others.")
        return [meeting.values[number] for number in range(count)]

    def end(self) -> None:
        self.ended = True
        for meeting in self.meetings.values():
            meeting.is_over.set()


@dataclass(eq=False)
class Lease:
    """The scheduler's record of a fit, from when it queues for workers until it releases them."""

    request: LeaseRequest
    demand: Demand = field(default_factory=Demand)
    is_probed: bool = False
    """False until the workers that the fit may use are known."""
    held: Claim | None = None
    """What the fit has to itself, or None while it waits."""
    reserved: Claim | None = None
    """What is kept free for it while it waits."""
    since: float = field(default_factory=time.monotonic)
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    latest_ranks: Sequence[str] = ()
    """The workers that it has last boosted on."""
    watchdog: asyncio.Task[None] | None = None
    attempt: Attempt = field(default_factory=Attempt)
    stalled: set[str] = field(default_factory=set)
    """Workers that the fit leaves out for as long as they stay paused."""
    unreachable: set[str] = field(default_factory=set)
    """Workers that the fit leaves out for good, as they cannot connect to its others."""
    calls: int = 0
    """The number of the client's latest call."""
    reply: asyncio.Task[Any] | None = None
    """The result of that call, in case it does not reach the client."""

    @property
    def claim(self) -> Claim:
        """What the fit may use."""
        return self.request.claim

    @property
    def timeout(self) -> float:
        return self.request.settings.timeout

    @property
    def ranks(self) -> list[str] | None:
        return self.attempt.ranks

    def holds(self, name: object) -> bool:
        """Whether the fit has the worker of this name to itself."""
        return self.held is not None and self.held.covers(name)

    def ask_for(self, demand: Demand) -> None:
        """Give up what is held, and wait for other workers from the same place in the queue."""
        self.demand, self.held = demand, None
        self.granted.clear()

    def grant(self, claim: Claim) -> None:
        self.held = claim
        self.granted.set()

    def set_aside(self, claim: Claim | None) -> None:
        self.reserved = claim

    def lose(self, worker: WorkerState, reason: LossReason) -> None:
        """Record a lost worker for the client's next poll, if the attempt depends on it."""
        attempt, address = self.attempt, worker.address
        if reason is LossReason.PAUSED:
            self.stalled.add(address)
        if reason is LossReason.PAUSED or address in (attempt.ranks or attempt.workers):
            attempt.lost[address] = LostWorker(address, str(worker.name), reason)
