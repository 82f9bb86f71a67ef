"""The scheduler's records of a fit and of its latest attempt, and the queue of fits."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from dask.utils import format_time
from distributed.scheduler import WorkerState

from dask_boost._protocol.events import Batch, Event, Snapshot
from dask_boost._protocol.leases import (
    Claim,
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
    available: frozenset[str] = frozenset()
    """The workers that it could choose from. Any other has arrived since."""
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


@dataclass
class Lease:
    """The scheduler's record of a fit, from when it queues for workers until it releases them."""

    request: LeaseRequest
    has_whole_claim: bool = False
    """False until the GPUs of the claimed workers are known."""
    since: float = field(default_factory=time.monotonic)
    granted: asyncio.Event = field(default_factory=asyncio.Event)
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
        return self.request.claim

    @property
    def timeout(self) -> float:
        return self.request.settings.timeout

    @property
    def ranks(self) -> list[str] | None:
        return self.attempt.ranks

    def lose(self, worker: WorkerState, reason: LossReason) -> None:
        """Record a lost worker for the client's next poll, if the attempt depends on it."""
        attempt, address = self.attempt, worker.address
        if reason is LossReason.PAUSED:
            self.stalled.add(address)
        if reason is LossReason.PAUSED or address in (attempt.ranks or attempt.workers):
            attempt.lost[address] = LostWorker(address, str(worker.name), reason)


class LeaseQueue(dict[str, Lease]):
    """The leases by their fit's id, in order of arrival. None overtakes, so none waits for ever."""

    @property
    def granted(self) -> list[Lease]:
        return [lease for lease in self.values() if lease.granted.is_set()]

    def grant(self) -> list[Lease]:
        """Grant each waiting lease that none is in the way of, and return those."""
        granted = []
        for lease in self.values():
            is_waiting = lease.has_whole_claim and not lease.granted.is_set()
            if is_waiting and not self._in_the_way_of(lease):
                lease.granted.set()
                granted.append(lease)
        return granted

    def reason_to_wait(self, lease: Lease) -> str:
        others = self._in_the_way_of(lease)
        if not others:
            return "The fit is waiting for its workers to import dask_boost."
        first = others[0]
        more = f", and for {len(others) - 1} more in the queue" if others[1:] else ""
        return (
            f"The fit is waiting for {lease.claim.conflict_with(first.claim)}, which a fit of "
            f"{first.request.user} asked for {format_time(time.monotonic() - first.since)} "
            f"ago{more}."
        )

    def _in_the_way_of(self, lease: Lease) -> list[Lease]:
        """Return the conflicting leases that are granted or came earlier, the granted first."""
        earlier = itertools.takewhile(lambda other: other is not lease, self.values())
        others = [*self.granted, *(other for other in earlier if not other.granted.is_set())]
        return [other for other in others if lease.claim.conflict_with(other.claim)]
