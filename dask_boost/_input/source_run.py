"""A record of how some fields were computed, so that a lost partition can be computed alike."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from dask.task_spec import GraphNode
from dask.typing import Key

from dask_boost._blocks.block import BlockKey
from dask_boost._input.source import Field
from dask_boost.errors import DataError


@dataclass(frozen=True, eq=False)
class SourceRun:
    """One run of a graph. Its fields go by the names that the keys of their blocks have."""

    graph: dict[Key, GraphNode]
    fields: Mapping[str, Field]
    keys: Mapping[str, list[Key]]
    """The keys in ``graph`` of each field's partitions."""
    largest_whole: int
    """The size above which Parquet is read in batches."""
    first_partition: int = 0
    """The number that its first partition has in the keys of blocks. Appended rows count on."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def has_made(self, block: BlockKey) -> bool:
        return 0 <= self.partition_of(block) < len(self.keys.get(block.field, ()))

    def partition_of(self, block: BlockKey) -> int:
        """Return the number of a block's partition in its collection."""
        return block.partition - self.first_partition


class SourceChanged(DataError):
    """A partition was computed a second time, and came out differently."""

    @classmethod
    def in_field(cls, field: str) -> SourceChanged:
        return cls(
            f"Some of {field} had to be computed again, and came out differently. Seed what is "
            "random in it or write it to Parquet, and make a new matrix. A matrix that is saved is "
            "never computed again."
        )
