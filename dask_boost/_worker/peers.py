"""The one way in which a worker gets a block: from its own store, a peer, or else the source."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Worker
from distributed.protocol import to_serialize

from dask_boost._blocks.block import Block, BlockKey
from dask_boost._internals import dask_servers
from dask_boost._protocol import rpc
from dask_boost._protocol.leases import CallsFromWorkers, Interrupted, SpillLost, Unreachable
from dask_boost._worker.store import WorkerStore

T = TypeVar("T")

# These are not calls of `rpc`, because Dask's own serialisation sends arrays without a copy.
_SEND, _DISCARD = "dask_boost_blocks", "dask_boost_discard"
_ASKING_SECONDS = 0.5


def serve_blocks(worker: Worker, store: WorkerStore) -> None:
    """Have a worker answer the ``BlockFinder`` of any other."""

    async def send(
        matrix: str, keys: list[tuple[Any, ...]], select: bytes | None = None
    ) -> dict[str, Any]:
        def read() -> list[Block]:
            blocks = (store.block(matrix, BlockKey(*key)) for key in keys)
            return list(map(pickle.loads(select), blocks) if select else blocks)

        try:
            # Between workers of one process, Dask unwraps this only inside a dict or a list.
            return {"blocks": to_serialize(await asyncio.to_thread(read))}
        except SpillLost as error:
            return {"error": str(error)}

    async def discard(matrix: str, keys: list[tuple[Any, ...]]) -> dict[str, Any]:
        for held in store.held([matrix]).values():
            if not held.pinned_by:
                await asyncio.to_thread(held.blocks.discard, *(BlockKey(*key) for key in keys))
        return {}

    dask_servers.add_handler(worker, _SEND, send)
    dask_servers.add_handler(worker, _DISCARD, discard)


@dataclass(frozen=True)
class BlockFinder:
    """Gets blocks for one of a worker's threads.

    It waits for a peer until the scheduler has not heard from that for ``timeout`` seconds, or
    ``check_still_wanted`` raises.
    """

    worker: Worker
    store: WorkerStore
    timeout: float
    check_still_wanted: Callable[[], None] = lambda: None

    def get(
        self,
        matrix: str,
        keys: Sequence[BlockKey],
        peer: str | None = None,
        from_source: Callable[[BlockKey], Block] | None = None,
    ) -> list[Block]:
        """Return blocks that are here, or at ``peer``, or that ``from_source`` makes again.

        Raises ``Interrupted`` if none of those has them.
        """
        with contextlib.suppress(SpillLost):
            return [self.store.block(matrix, key) for key in keys]
        try:
            if peer is None:
                raise self.store.disk.lost()
            return self._ask(peer, _SEND, matrix, keys)["blocks"]
        except Interrupted:
            if from_source is None:
                raise
        if peer is None:
            return [from_source(key) for key in keys]
        return [self._moved(matrix, key) or from_source(key) for key in keys]

    def get_part(
        self, matrix: str, key: BlockKey, peer: str | None, select: Callable[[Block], Block]
    ) -> Block:
        """Return what ``select`` takes of a block. A peer sends only that."""
        try:
            return select(self.store.block(matrix, key))
        except SpillLost:
            if peer is None:
                raise
        return self._ask(peer, _SEND, matrix, [key], select=pickle.dumps(select))["blocks"][0]

    def ask_scheduler(self, call: rpc.Call[CallsFromWorkers, T]) -> T:
        asking = rpc.send_to_scheduler(self.worker, call, self.timeout)
        return rpc.wait_for(asking, self.worker, self.check_still_wanted).result()

    def discard_on(self, peer: str, matrix: str, keys: Sequence[BlockKey]) -> None:
        """Have a worker free blocks, once they are safely here and nobody else needs them."""
        if peer == self.worker.address:
            self.store[matrix].blocks.discard(*keys)
        else:
            self._ask(peer, _DISCARD, matrix, keys)

    def _moved(self, matrix: str, key: BlockKey) -> Block | None:
        """Return a block from wherever a fit or a retirement has moved it, if any worker has it."""
        for holder in self.ask_scheduler(rpc.Call(CallsFromWorkers.holders_of, matrix, key)):
            with contextlib.suppress(Interrupted):
                return self.get(matrix, [key], holder)[0]
        return None

    def _ask(
        self, peer: str, handler: str, matrix: str, keys: Sequence[BlockKey], **more: bytes
    ) -> Any:
        next_check = time.monotonic() + _ASKING_SECONDS

        def keep_waiting() -> None:
            # A frozen peer never answers, and Dask goes on trying to reach one that has left.
            nonlocal next_check
            self.check_still_wanted()
            if time.monotonic() >= next_check:
                self._check_is_heard_from(peer)
                next_check = time.monotonic() + _ASKING_SECONDS

        message = {"matrix": matrix, "keys": list(map(tuple, keys)), **more}
        asking = dask_servers.call_handler(self.worker, peer, handler, **message)
        try:
            reply = rpc.wait_for(asking, self.worker, keep_waiting)
        except OSError as error:
            cause = f"Worker {self.worker.name} cannot reach {peer}: {error}."
            raise Unreachable(cause, [self.worker.address, peer], is_lasting=False) from None
        if "error" in reply:
            raise SpillLost(reply["error"])
        return reply

    def _check_is_heard_from(self, peer: str) -> None:
        if not self.ask_scheduler(rpc.Call(CallsFromWorkers.is_heard_from, peer, self.timeout)):
            raise Interrupted(f"Worker {peer} does not answer.")
