"""The task that computes one partition on a worker and stores it as blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_boost.cluster import allocators
from dask_boost.cluster.staging import Stager
from dask_boost.cluster.threads import parallel_map
from dask_boost.config import Limits
from dask_boost.data import gpu
from dask_boost.data.blocks import FEATURES, Block, BlockKey
from dask_boost.data.catalog import BlockInfo, Receipt
from dask_boost.data.categories import ColumnKinds
from dask_boost.data.convert import Converter, is_view_of
from dask_boost.data.graph import Recipe
from dask_boost.data.occupancy import Occupancy
from dask_boost.data.queries import QID, Queries
from dask_boost.data.row_order import RowOrder
from dask_boost.planning import memory

Receipts = dict[str, Receipt]
"""By matrix."""


@dataclass(frozen=True)
class Target:
    """One field of one matrix."""

    matrix: str
    converter: Converter
    to_disk: bool
    check_order: bool


@dataclass(frozen=True)
class Intake:
    """What the tasks for some fields have in common."""

    targets: tuple[Target, ...]
    limits: Limits
    partition_bytes: int
    """0 if that is unknown."""
    from_frames: bool
    may_be_sparse: bool


def take_in(intake: Intake, index: int, recipe: Recipe, *inputs: Any) -> Receipts:
    stagers = [
        Stager(target.matrix, intake.limits, 0 if target.to_disk else memory.STAGING_SHARE)
        for target in intake.targets
    ]
    stager, holding = stagers[0], stagers[0].holding

    def known_size() -> int:
        return max(holding.largest_partition, intake.partition_bytes)

    def needed() -> int:
        size = known_size() or memory.UNKNOWN_PARTITION
        # A sparse partition is converted whole, which takes as much as computing one.
        whole = recipe.tasks or intake.may_be_sparse
        return memory.reading_bytes(size if whole else 0, size, intake.from_frames)

    with stager.agent.threads.one(lambda: stager.working_room() // needed()):
        if known_size():
            stager.make_room(needed())
        partitions, size = recipe.run(inputs)
        holding.largest_partition = max(holding.largest_partition, size)
        receipts = [
            {target.matrix: _store(own, target, index, partition, key in recipe.persisted)}
            for own, target, key, partition in zip(
                stagers, intake.targets, recipe.outputs, partitions, strict=True
            )
        ]
        del partitions
        if size > memory.MIB:
            allocators.trim()
    stager.agent.advance("loading", 1)
    return {m: replace(receipt, largest_partition=size) for m, receipt in join(receipts).items()}


def join(parts: Sequence[Receipts]) -> Receipts:
    matrices = {matrix for part in parts for matrix in part}
    return {m: Receipt.join(*(part[m] for part in parts if m in part)) for m in matrices}


def _store(stager: Stager, target: Target, index: int, partition: Any, persisted: bool) -> Receipt:
    converter, where = target.converter, f"partition {index}"
    # Blocks wait in host memory, which can spill and leaves the GPU's to XGBoost.
    persisted, partition = persisted and not gpu.holds(partition), gpu.to_host(partition)
    table = converter.table(partition, where)
    makers = converter.pieces(table, where)

    def store_piece(piece: int) -> tuple[Receipt, dict[int, list[str]], Occupancy]:
        block = makers[piece]()
        is_view = is_view_of(block, table)
        if is_view and not persisted:
            # A view would keep all of its partition alive.
            block = Block(block.values.copy(order="K"), block.labels)
        columns, counts = block.filled()
        info = BlockInfo.of(BlockKey(converter.field, index, piece), block, counts)
        stager.store(info.key, block, borrowed=is_view and persisted)
        receipt = Receipt(
            [info],
            classes=frozenset(block.labels[0] if converter.as_classes else ()),
            queries=Queries.of(block.values) if converter.field == QID else None,
        )
        return receipt, block.labels, Occupancy.of(block, columns, counts)

    most = stager.working_room() // (2 * memory.CONVERSION_BYTES)
    with stager.agent.threads.widen(min(len(makers), most)) as threads:
        pieces = list(parallel_map(store_piece, range(len(makers)), threads))
    orders = {converter.field: RowOrder.of(partition)} if target.check_order else {}
    receipt = Receipt.join(Receipt(orders=orders), *(own for own, *_ in pieces))
    if converter.field != FEATURES:
        return receipt
    return replace(
        receipt,
        kinds=ColumnKinds.of(table, [(labels, found.filled) for _, labels, found in pieces]),
        occupancy=Occupancy.union([found for *_, found in pieces]),
    )
