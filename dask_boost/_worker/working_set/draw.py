"""Draws a sample from the rows of all ranks, and gives each rank its share of it as a shard.

This is priority sampling (Duffield, Lund and Thorup, 2007). A row's *priority* is its importance
divided by a random number between 0 and 1. The rows whose priority reaches a *threshold* are drawn,
so each has the chance ``min(1, importance / threshold)``. The ranks find the threshold from a
histogram of all priorities, so a sample never has more rows than planned.

A pass over the rows cannot know the threshold before its end. It sets aside the rows above a guess,
and is repeated if the guess turns out too high. The guess affects only the time, never the sample.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from xgboost import collective

from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES, Block, BlockKey, Span, Values, mix, rebatch
from dask_boost._fault_points import fault_point
from dask_boost._model.rounds import Rounds
from dask_boost._planning.memory import MOST_CANDIDATES
from dask_boost._planning.spread import row_ranges
from dask_boost._worker.binning import ShardBuilder, ShardSpec
from dask_boost._worker.boosting.allreduce import allreduce_max, allreduce_sum, outside_communicator
from dask_boost._worker.boosting.fields_only import set_fields
from dask_boost._worker.rows import Piece
from dask_boost._worker.store import Shard
from dask_boost._worker.working_set.importance import Gradients, Scales
from dask_boost._worker.working_set.spec import WorkingSetSpec
from dask_boost._worker.working_set.stream import Chunk, Stream

_DROPPED_BITS = 15
_BINS = 2**16
"""A priority's bin is the leading bits of its float32, so 256 bins span a factor of two."""
_GUESS_BELOW = 64
"""The guess is so many bins below the last threshold, which sets aside about a fifth more rows."""
_TABLE = "table"
"""A row's fields, margins, importance and priority, side by side."""
_PRIORITY = -1
_CANDIDATES = {FEATURES: "candidates", _TABLE: "candidates' table"}


@dataclass(frozen=True)
class Sample:
    """A rank's share of a sample."""

    shard: Shard
    factors: np.ndarray
    """The inverse of each row's chance."""
    total_rows: int
    """The rows in the sample, over all ranks."""
    certain_rows: int
    """Those of them whose chance was 1."""


@dataclass(frozen=True)
class _Pass:
    """What a pass over the rows of all ranks has found."""

    scales: Scales
    threshold: int
    """The lowest bin from which on there are at most as many rows as the sample may have."""
    is_complete: bool
    """Whether every rank has set aside all its rows above the guess."""
    chunks: list[int]
    """The chunks that this rank has set aside rows of."""
    own_rows: int
    """This rank's rows from the threshold on."""


class Drawer:
    """Draws one sample after another from the training rows. Every rank must make the same calls.

    ``intercept`` is a row's margins before the first round, unless it has a ``base_margin``.
    """

    def __init__(
        self, spec: WorkingSetSpec, stream: Stream, gradients: Gradients, intercept: np.ndarray
    ) -> None:
        self._spec, self._stream, self._scratch = spec, stream, stream.scratch
        self._gradients, self._intercept = gradients, intercept
        self._builder = ShardBuilder(stream.attempt, spec.binning)
        self._scales, self._guess = Scales(), _BINS
        """No row reaches this first guess, so the first pass only counts, and reads no features."""
        self._most_candidates = 0.0

    def draw(self, number: int, trees: Rounds) -> Sample:
        """Add ``trees`` to the margins, and return the sample of this number."""
        found = self._pass(number, trees)
        if found.scales != self._scales:  # The priorities were not the right ones.
            self._scales = found.scales
            found = self._pass(number)
        if found.threshold < self._guess or not found.is_complete:
            self._guess, self._most_candidates = found.threshold, np.inf
            found = self._pass(number)
        fault_point("drawing")
        share = self._spec.rows * self._own_part / sum(self._spec.parts.values())
        self._guess = max(1, found.threshold - _GUESS_BELOW)
        self._most_candidates = MOST_CANDIDATES * max(share, found.own_rows)
        threshold = np.uint32(found.threshold << _DROPPED_BITS).view(np.float32)
        self._keep_drawn(found.chunks, threshold)
        # This rank may have far more than its share of the rows, until its peers have read them.
        self._scratch.make_room(self._spec.boosting_bytes)
        sample = self._binned(self._share_out(found.own_rows), threshold)
        # `_binned` has waited for the ranks that read these.
        self._scratch.discard(FEATURES, _TABLE)
        return sample

    @property
    def _own_part(self) -> int:
        return list(self._spec.parts.values())[collective.get_rank()]

    def _pass(self, number: int, trees: Rounds | None = None) -> _Pass:
        """Count the priorities of all rows, and set aside those rows that reach the guess."""
        self._scratch.discard(*_CANDIDATES.values())
        totals, counts, chunks = np.zeros(3), np.zeros(_BINS, np.int64), []
        candidates = 0
        key = np.random.SeedSequence([self._spec.seed % 2**64, number]).generate_state(1, "u8")

        def visit(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
            margins = chunk.margins
            if margins is None:
                margins = np.tile(self._intercept, (chunk.count, 1))
            sizes = self._gradients.sizes(margins, chunk.fields)
            with np.errstate(over="ignore"):
                importance = np.fmin(self._scales.importance(sizes), np.float32(1e20))
            priorities = importance / _random(key, chunk)
            bins = priorities.view(np.int32) >> _DROPPED_BITS
            chosen = np.flatnonzero(bins >= self._guess)
            if len(chosen) and candidates <= self._most_candidates:
                columns = [
                    *chunk.fields.values(),
                    margins,
                    importance[:, None],
                    priorities[:, None],
                ]
                table = np.hstack([column.take(chosen, axis=0) for column in columns])
                self._scratch[_CANDIDATES[_TABLE], chunk.number] = table
                self._scratch[_CANDIDATES[FEATURES], chunk.number] = chunk.take(chosen)
                chunks.append(chunk.number)
            return sizes.totals(), np.bincount(bins, minlength=_BINS)

        for chunk_totals, chunk_counts in self._stream.map(
            visit, reads=self._guess < _BINS, trees=trees
        ):
            totals += chunk_totals
            counts += chunk_counts
            candidates += chunk_counts[self._guess :].sum()
        from_each_bin = allreduce_sum(counts)[::-1].cumsum()[::-1]
        # The first bin has the rows without weight, which are never drawn.
        threshold = max(1, int(np.count_nonzero(from_each_bin > self._spec.rows)))
        return _Pass(
            Scales.from_totals(*allreduce_sum(totals)),
            threshold,
            not allreduce_max(candidates > self._most_candidates),
            sorted(chunks),
            int(counts[threshold:].sum()),
        )

    def _keep_drawn(self, chunks: Sequence[int], threshold: np.float32) -> None:
        """Turn the candidates that reach the threshold into blocks of ``block_rows`` rows."""

        def drawn(field: str) -> Iterator[Values]:
            for number in chunks:
                chosen = np.flatnonzero(
                    self._scratch[_CANDIDATES[_TABLE], number][:, _PRIORITY] >= threshold
                )
                yield Block(self._scratch.pop(_CANDIDATES[field], number)).take(chosen).values

        for field in (FEATURES, _TABLE):
            for number, values in enumerate(
                rebatch(drawn(field), sys.maxsize, self._spec.block_rows)
            ):
                self._scratch[field, number] = values

    def _share_out(self, own_rows: int) -> dict[str, list[Piece]]:
        """Return where this rank's share of the sample is. The rows may all come from one rank."""
        rank, size = collective.get_rank(), self._spec.block_rows
        counts = allreduce_max(own_rows * (np.arange(len(self._spec.parts)) == rank)).tolist()
        share = row_ranges(sum(counts), list(self._spec.parts.values()))[rank]
        pieces: dict[str, list[Piece]] = {FEATURES: [], _TABLE: []}
        for holder, (address, end) in enumerate(
            zip(self._spec.parts, accumulate(counts), strict=True)
        ):
            first = end - counts[holder]
            start, stop = max(share.start, first) - first, min(share.stop, end) - first
            for number in range(start // size, -(-stop // size)) if start < stop else ():
                within = max(0, start - number * size), min(size, stop - number * size)
                for field in pieces:
                    span = Span(BlockKey(field, number, holder), *within)
                    pieces[field].append(Piece(span, None, None if holder == rank else address))
        return pieces

    def _binned(self, pieces: dict[str, list[Piece]], threshold: np.float32) -> Sample:
        spec, attempt, widths = self._spec, self._stream.attempt, self._stream.widths
        edges = list(accumulate([*widths.values(), len(self._intercept), 1]))
        like = self._stream.chunks[0]
        rows = replace(
            like,
            matrix=spec.shard.matrix,
            count=sum(piece.span.stop - piece.span.start for piece in pieces[FEATURES]),
            pieces=pieces,
            widths={FEATURES: like.widths[FEATURES], _TABLE: edges[-1] + 1},
            encoder=None,
        )
        shard_spec = ShardSpec(
            key=spec.shard,
            view=spec.shard.token,
            sides="",
            rows=replace(rows, pieces={FEATURES: pieces[FEATURES]}),
            binned=True,
            has_extra_bins=False,
            place=spec.binning.layout.places[0],
            feature_weights=spec.feature_weights,
        )

        def build() -> tuple[Shard, np.ndarray]:
            with gpu.using(attempt.device):
                shard = self._builder.build(shard_spec)
                *fields, margins, importance, _ = np.hsplit(rows.whole(attempt, _TABLE), edges)
                set_fields(shard.dmatrix, dict(zip(widths, fields, strict=True)))
            shard = replace(
                shard, has_base_margin="base_margin" in widths, model_margins=margins.copy()
            )
            return shard, np.maximum(1, threshold / importance[:, 0])

        shard, factors = outside_communicator(build)
        total, certain = allreduce_sum([len(factors), np.count_nonzero(factors == 1)])
        return Sample(shard, factors, int(total), int(certain))


def _random(key: np.ndarray, chunk: Chunk) -> np.ndarray:
    """Return a number above 0 and up to 1 for each row, from a key and the row's number alone."""
    rows = np.arange(chunk.first_row, chunk.first_row + chunk.count, dtype=np.uint64)
    return (mix(rows + key).astype(np.uint32).astype(np.float32) + 1) / np.float32(2**32)
