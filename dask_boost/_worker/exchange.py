"""Lets each rank send some arrays to each other rank, which XGBoost's communicator cannot do."""

from __future__ import annotations

from collections.abc import Sequence

from dask_boost._blocks.block import Block, BlockKey, Values
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import allreduce_max

Parcel = dict[str, Values]
"""Some arrays by name. All parcels of an exchange have the same names."""


def exchange(
    attempt: WorkerAttempt, ranks: Sequence[str], outgoing: Sequence[Parcel]
) -> list[Parcel]:
    """Send a parcel to each of the ranks, and return the one from each. All must call this.

    The parcels travel as blocks, on Dask's own connections.
    """
    if len(ranks) == 1:
        return list(outgoing)
    matrix, own = f"exchange-{attempt.id}", ranks.index(attempt.worker.address)
    store, names = attempt.store[matrix].blocks, list(outgoing[own])
    try:
        for receiver, parcel in enumerate(outgoing):
            for name in names:
                store.put(BlockKey(name, own, receiver), Block(parcel[name]), attempt.limits)
        allreduce_max(0)  # Waits until all parcels are ready.
        incoming = {}
        # Each starts with its own, so that not all ask the same rank at once.
        for sender in [*range(own, len(ranks)), *range(own)]:
            keys = [BlockKey(name, sender, own) for name in names]
            blocks = attempt.blocks.get(matrix, keys, ranks[sender])
            incoming[sender] = {n: block.values for n, block in zip(names, blocks, strict=True)}
        allreduce_max(0)  # Waits until all have been fetched.
    finally:
        attempt.store.free(matrix)
    return [incoming[sender] for sender in range(len(ranks))]
