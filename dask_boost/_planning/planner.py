"""Chooses each worker's rows and storage so that the fit stays within what it is allowed.

The search has three levels, each of which takes the first candidate that fits: how much room is
kept for the model, how the rows are divided (``_Planner.spreads``), and how each worker holds its
rows (``_Planner._layouts``).
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from dask_boost._blocks.block import BLOCK_WORDS
from dask_boost._model.kernel.loading import KERNEL_BYTES
from dask_boost._planning import memory
from dask_boost._planning.budget import Budget, representative_workers
from dask_boost._planning.gpu_memory import GpuProjection
from dask_boost._planning.job import Job, Layout
from dask_boost._planning.memory import Projection, Terms
from dask_boost._planning.plan import Plan, WorkerPlan
from dask_boost._planning.resources import WorkerResources
from dask_boost._planning.spread import PARTS, row_ranges, shares, without_empty

_BATCH_WORDS = (BLOCK_WORDS, BLOCK_WORDS // 4)
"""The batch sizes to try for shards in RAM, in order of preference."""
_PAGE_WORDS = (2 * BLOCK_WORDS, *_BATCH_WORDS, *(n * BLOCK_WORDS for n in (4, 8, 16, 64)))
"""The page sizes to try for shards on disk, in order of preference.

Larger pages come last. They take more memory to hold, but a great many pages take more still.
"""
_ROOMY_PAGE_WORDS = tuple(n * BLOCK_WORDS for n in (16, 8, 4))
"""Large page sizes that are tried first on a worker with room, as fewer pages boost faster."""
_ROOMY_PAGE_SHARE = 1 / 16
"""A worker has room for such a page if it takes at most this share of the allowed memory."""
_GPU_BATCH_WORDS = tuple(n * BLOCK_WORDS for n in (16, 4, 1))
_GPU_PAGE_SHARES = (1 / 16, 1 / 64)
"""The sizes to try for pages that a GPU reads from RAM, as shares of its allowed memory."""
MOST_GPU_STEPS = 100
"""With these steps of ``with_more_gpu_memory``, any job fits on the GPUs."""
_MOST_PLACEMENTS = 8
"""The most steps in which shards move to a slower place. This keeps many folds quick to plan."""
_CHUNK_SHARE = 0.25
"""The share of the allowed memory within which a working set's passes use more threads."""
_MODEL_SHARE = 0.1
"""The share of the allowed memory that is kept for the model if its worst case does not fit.

In the worst case, every tree is full and training does not stop early.
"""


def make_plan(job: Job, cluster: Sequence[Budget]) -> Plan:
    """Return the first plan that fits, or else a refused one with rows divided by threads.

    The projection of GPU memory has not been measured, so a job is never refused for it. Where no
    plan is within it, this returns the one that comes closest. The refusal gives no reason, which
    ``plan_or_refuse`` adds.
    """
    found = _search(job, cluster)
    if found:
        return found[0].plan(found[1])
    if any(budget.worker.gpu for budget in cluster):
        cases = [with_more_gpu_memory(cluster, step) for step in range(1, MOST_GPU_STEPS + 1)]
        least = bisect_left(cases, True, hi=len(cases) - 1, key=lambda case: would_fit(job, case))
        found = _search(job, cases[least])
        plan = found[0].plan(found[1]) if found else _refused(job, cases[least])
        allowed = {budget.worker.address: budget.gpu_allowed for budget in cluster}
        workers = (replace(worker, gpu_allowed=allowed[worker.address]) for worker in plan.workers)
        return replace(plan, workers=tuple(workers))
    return _refused(job, cluster)


def _refused(job: Job, cluster: Sequence[Budget]) -> Plan:
    planner = _Planner(job, cluster, *representative_workers(cluster), whole_model=False)
    return replace(planner.plan(next(planner.spreads())), refusal="The job does not fit.")


def with_more_gpu_memory(cluster: Sequence[Budget], steps: int) -> list[Budget]:
    """Return the budgets with their GPU memory raised by a quarter so many times."""
    return [
        replace(budget, gpu_allowed=int(max(memory.MIB, budget.gpu_allowed) * 1.25**steps))
        if budget.worker.gpu
        else budget
        for budget in cluster
    ]


def would_fit(job: Job, cluster: Sequence[Budget]) -> bool:
    """Return whether any plan fits, without building it."""
    return _search(job, cluster) is not None


def _search(job: Job, cluster: Sequence[Budget]) -> tuple[_Planner, list[int]] | None:
    """Return the first planner and division of the rows under which the job fits, or None."""
    representatives, groups = representative_workers(cluster)
    for whole_model in (True, False):
        planner = _Planner(job, cluster, representatives, groups, whole_model)
        for parts in planner.spreads():
            if planner.all_fit(parts):
                return planner, parts
    return None


def reading_range(job: Job) -> tuple[int, int]:
    """Return the least and the most memory that loading the largest partition takes."""
    matrix = max(job.sources, key=lambda matrix: matrix.partition_bytes)
    size, is_frame = matrix.partition_bytes, matrix.is_frame
    most = memory.reading_bytes(size, size, is_frame)
    return most if matrix.converted_whole else size + memory.reading_bytes(0, size, is_frame), most


def keeps_shards_while_loading(job: Job, budget: Budget) -> bool:
    """Return whether a worker has room to load partitions beside an earlier fit's shards.

    If it has not, those shards are dropped and built again.
    """
    usage = budget.usage
    return usage.held + usage.shards + reading_range(job)[1] <= budget.allowed


def fits_among(job: Job, budget: Budget, ranks: int) -> bool:
    """Return whether the job would fit on ``ranks`` workers that all have this budget."""
    ranks = 1 if job.model_spec.one_rank else ranks
    planner = _Planner(job, [budget], [budget], [0], whole_model=False)
    return planner.fits(budget, -(-PARTS // ranks), ranks)


@dataclass(frozen=True)
class _Planner:
    """Tries divisions of the rows, and layouts on each worker, for one job on one cluster."""

    job: Job
    cluster: Sequence[Budget]
    representatives: Sequence[Budget]
    """One budget for each group of similar workers."""
    groups: Sequence[int]
    """Each worker's group, as an index into ``representatives``."""
    whole_model: bool
    """Whether to keep room for the largest possible model, and not just ``_MODEL_SHARE``."""

    def spreads(self) -> Iterator[list[int]]:
        """Yield divisions of the rows to try, best first, as each worker's number of parts.

        The first is by threads, the next is that of an earlier fit, and the last gives fewer rows
        to workers that lack the memory.
        """
        threads = [budget.worker.share for budget in self.cluster]
        # A rank needs rows; for a handful of them one worker is plenty.
        rows, least = min(train.rows for train in self.job.trained), 2
        if rows < least * sum(threads) or self.job.model_spec.one_rank:
            sizes = [(b.worker.nthread, b.worker.memory_limit) for b in self.cluster]
            largest = sizes.index(max(sizes))
            yield [PARTS if rank == largest else 0 for rank in range(len(sizes))]
            return
        yield shares(threads)
        # Free memory varies a little between fits, and rows that move must be binned again.
        earlier = [b.usage.layout.parts if b.usage.layout else 0 for b in self.cluster]
        if sum(earlier) == PARTS:
            yield earlier
        capacities = list(map(self._capacity, self.representatives))
        most = [capacities[g] if capacities[g] * rows >= least * PARTS else 0 for g in self.groups]
        if sum(most) >= PARTS:
            yield shares(threads, most)

    def all_fit(self, parts: Sequence[int]) -> bool:
        """Return whether every worker has a layout that fits its number of parts."""
        parts = self._without_empty(parts)
        ranks = sum(map(bool, parts))
        return all(
            self.fits(self.representatives[group], n, ranks)
            for group, n in self._distinct_shares(parts)
        )

    def plan(self, parts: Sequence[int]) -> Plan:
        """Build the plan for a division of the rows, with the best layout for each worker."""
        train, parts = self.job.train, self._without_empty(parts)
        ranks = [rank for rank in zip(self.cluster, self.groups, parts, strict=True) if rank[2]]
        chosen = {
            (group, n): (
                self.representatives[group],
                self._best_projection(self.representatives[group], n, len(ranks)),
            )
            for group, n in self._distinct_shares(parts)
        }
        # Ranks add up their histograms, so all must build the same ones.
        cached = min(self._cached_nodes(*choice) for choice in chosen.values())
        planned = {load: self._project(*choice, cached) for load, choice in chosen.items()}
        ranges = row_ranges(train.rows, [n for *_, n in ranks], train.query_starts)
        workers = [
            replace(planned[group, n], rows=len(rows), **_identity(budget.worker))
            for (budget, group, n), rows in zip(ranks, ranges, strict=True)
        ]
        sample = self.job.matrices[0].rows if self.job.streamed else None
        return Plan(tuple(workers), cached, working_set=sample)

    def _without_empty(self, parts: Sequence[int]) -> list[int]:
        train = self.job.matrices[0]
        return without_empty(train.rows, parts, train.query_starts)

    def _distinct_shares(self, parts: Sequence[int]) -> set[tuple[int, int]]:
        """Return the distinct pairs of group and number of parts. Each is planned only once."""
        return {(group, n) for group, n in zip(self.groups, parts, strict=True) if n}

    def fits(self, budget: Budget, parts: int, ranks: int) -> bool:
        """Return whether ``parts`` parts fit on a worker, with the smallest histogram cache."""
        return self._project(budget, self._best_projection(budget, parts, ranks), 1).fits

    def _capacity(self, budget: Budget) -> int:
        """Return the most parts that fit on a worker, in coarse steps that noise seldom crosses."""
        ranks = len(self.cluster)
        step = max(1, PARTS // (64 * ranks))
        steps = range(step, PARTS + step, step)
        return step * bisect_left(
            steps, True, key=lambda n: not self.fits(budget, n, min(ranks, 2))
        )

    def _best_projection(self, budget: Budget, parts: int, ranks: int) -> Projection:
        """Return the projection of the first layout that fits, or else of the closest miss."""
        misses = []
        for layout in self._layouts(budget, parts):
            kind = GpuProjection if budget.worker.gpu else Projection
            projection = kind(self.job, layout, budget.worker.nthread, ranks)
            worker = self._project(budget, projection, 1)
            if worker.fits:
                return projection
            excess = max(0, worker.gpu_projected - worker.gpu_allowed)
            misses.append((excess, max(worker.projected, worker.allowed), worker.disk, projection))
        return min(misses, key=lambda miss: miss[:3])[3]

    def _layouts(self, budget: Budget, parts: int) -> Iterator[Layout]:
        """Yield layouts to try: those that reuse existing shards, then from fastest to smallest."""
        usage = budget.usage
        if usage.layout and usage.layout.parts == parts and not self.job.streamed:
            if usage.has_all_shards:
                yield usage.layout
            yield from filter(usage.layout.has_shard_of, self._all_layouts(budget, parts))
        yield from self._all_layouts(budget, parts)

    def _all_layouts(self, budget: Budget, parts: int) -> Iterator[Layout]:
        # With storage="disk", blocks go to disk as they are loaded.
        forced = any(matrix.storage == "disk" for matrix in self.job.streamed or self.job.matrices)
        block_choices = [True] if forced or budget.usage.blocks_spilled else [False, True]
        if budget.usage.kept_blocks:  # To have those in RAM, the source must be read again.
            block_choices.reverse()
        for places in self._placements(on_gpu=budget.worker.gpu is not None):
            for batch_words, page_bytes in self._batch_and_page_sizes(budget, places):
                for blocks_on_disk in block_choices:
                    yield Layout(parts, places, batch_words, blocks_on_disk, page_bytes)

    def _placements(self, *, on_gpu: bool) -> Iterator[tuple[str, ...]]:
        """Yield choices of a place for each matrix, starting with all in their fastest place.

        The matrices then move to the next slower place a few at a time, the largest first.
        """
        matrices = self.job.matrices
        order = ["gpu", "memory", "disk"] if on_gpu else ["memory", "disk"]
        allowed = {"auto": order, "memory": order[:-1], "disk": order[-1:]}
        # XGBoost has no way to page raw values to a GPU that we could plan for.
        choices = [["gpu"] if on_gpu and not m.binned else allowed[m.storage] for m in matrices]
        places = [options[0] for options in choices]
        yield tuple(places)
        by_size = sorted(range(len(matrices)), key=lambda i: -matrices[i].rows)
        for place in order[1:]:
            movable = [i for i in by_size if place in choices[i][1:]]
            at_once = -(-len(movable) // _MOST_PLACEMENTS)
            for moved, i in enumerate(movable, 1):
                places[i] = place
                if moved % at_once == 0 or moved == len(movable):
                    yield tuple(places)

    def _batch_and_page_sizes(
        self, budget: Budget, places: tuple[str, ...]
    ) -> Iterable[tuple[int, int]]:
        """Return pairs to try of a batch size in words and a GPU page size in bytes."""
        if budget.worker.gpu:
            pages = [int(share * budget.gpu_allowed) for share in _GPU_PAGE_SHARES]
            return product(_GPU_BATCH_WORDS, pages if "memory" in places else [0])
        roomy = [n for n in _ROOMY_PAGE_WORDS if 4 * n <= _ROOMY_PAGE_SHARE * budget.allowed]
        return product(
            dict.fromkeys([*roomy, *_PAGE_WORDS]) if "disk" in places else _BATCH_WORDS, [0]
        )

    def _cached_nodes(self, budget: Budget, projection: Projection) -> int:
        """Return the ``max_cached_hist_node`` that a worker has room for, at most the user's."""
        # Told how many nodes a tree can have, XGBoost does not allocate ahead for more.
        wanted = self.job.model_spec.cached_nodes
        wanted = min(wanted, projection.histogram_nodes or wanted)
        if self._project(budget, projection, wanted).fits:
            return wanted
        if budget.worker.gpu:
            candidates = range(2, wanted + 1)
            return 1 + bisect_left(
                candidates, True, key=lambda n: not self._project(budget, projection, n).fits
            )
        boosting = self._project(budget, projection, 1).phases["boosting"]
        spare = budget.allowed - sum(boosting.values()) + boosting.get("Dask's data", 0)
        most = bisect_left(
            range(2, wanted + 1),
            True,
            # Half of what is spare is left for the model and for error.
            key=lambda nodes: (
                projection.boosting(nodes, 0)["histograms"] > boosting["histograms"] + spare / 2
            ),
        )
        return 1 + most

    def _project(self, budget: Budget, projection: Projection, cached_nodes: int) -> WorkerPlan:
        """Return one worker's plan for a projection, with all terms of all phases filled in."""
        worker, usage, layout = budget.worker, budget.usage, projection.layout
        base: Terms = {"already held": usage.held, "reserved": memory.RESERVED}
        room = budget.allowed - sum(base.values())
        blocks: Terms = {"blocks": 0 if layout.blocks_on_disk else projection.block_bytes}
        disk = projection.cache_bytes + projection.disk_headroom
        kept = projection.keepable_bytes
        is_too_much_memory = usage.disk_is_memory and kept > memory.KEPT_ON_TMPFS
        if is_too_much_memory or disk + kept > budget.disk_allowed:
            kept = 0
        disk += projection.block_bytes if layout.blocks_on_disk else 0
        model = projection.model_bytes(self.job.model_spec.rounds)
        if not self.whole_model:
            # Ranks check their size after each round, before any copy of the model is made.
            first_round = projection.model_bytes(1) // memory.MODEL_COPIES
            model = min(model, max(first_round, int(_MODEL_SHARE * budget.allowed)))
        threads = max(
            1,
            bisect_left(
                range(1, worker.nthread + 1),
                True,
                key=lambda n: sum(projection.summarising(n).values()) + blocks["blocks"] > room,
            ),
        )
        phases = {
            "loading": self._loading(budget, projection, room),
            "summarising": blocks | projection.summarising(threads),
            "binning": blocks | projection.binning(),
            "boosting": projection.boosting(cached_nodes, model),
        }
        pass_threads = (
            bisect_left(
                range(2, worker.nthread + 1),
                True,
                key=lambda n: sum(projection.passes(n).values()) > _CHUNK_SHARE * budget.allowed,
            )
            + 1
        )
        if self.job.streamed:
            phases["boosting"] |= blocks | projection.passes(pass_threads)
        if self.job.uses_kernel and not usage.has_kernel:
            phases["boosting"]["tree kernel"] = KERNEL_BYTES
        names = memory.NAME_COPIES * sum(self.job.category_bytes.values())
        for name in ("summarising", "binning", "boosting"):
            phases[name]["category names"] = names
        may_keep = kept > 0
        if usage.has_all_shards and layout is usage.layout:
            resting = {"shards": projection.shard_bytes}
            phases |= {name: dict(resting) for name in ("loading", "summarising", "binning")}
            disk, kept = projection.cache_bytes, usage.kept_blocks
        if usage.disk_is_memory:
            phases["binning"]["files on tmpfs"] = disk + kept
            phases["boosting"]["files on tmpfs"] = kept + (
                disk if self.job.streamed else projection.cache_bytes
            )
        left = {name: max(0, room - sum(terms.values())) for name, terms in phases.items()}
        for name, terms in phases.items():
            present = max(usage.spillable, usage.dask_data if name == "loading" else 0)
            terms["Dask's data"] = min(present, left[name])
        return WorkerPlan(
            **_identity(worker),
            rows=projection.rows(self.job.train),
            nthread=worker.nthread,
            storage=layout.places[0],
            allowed=budget.allowed,
            phases={name: _in_whole_bytes(base | terms) for name, terms in phases.items()},
            gpu_allowed=budget.gpu_allowed,
            gpu_phases={
                name: _in_whole_bytes(terms)
                for name, terms in projection.on_gpu(cached_nodes).items()
            },
            disk=disk,
            disk_allowed=budget.disk_allowed,
            _layout=layout,
            _sorting_threads=threads,
            _dask_bytes_to_spill=int(
                max(0, usage.spillable - min(left["binning"], left["boosting"]))
            ),
            kept_blocks=kept,
            _keeps_blocks=may_keep or kept > 0,
            _pass_threads=pass_threads,
            _uses_kernel=self.job.uses_kernel,
        )

    def _loading(self, budget: Budget, projection: Projection, room: float) -> Terms:
        """Return the terms of the loading phase.

        Loading adapts to the room there is, and needs no more than one partition to fit.
        """
        least, each = reading_range(self.job)
        reading = budget.worker.nthread * each
        # Dask decides where partitions are read, so a worker may get more than its share.
        staged = min(
            1.25 * projection.block_bytes, memory.STAGING_SHARE * budget.allowed - budget.usage.held
        )
        shards = budget.usage.shards if keeps_shards_while_loading(self.job, budget) else 0
        partitions = max(least, min(reading, room - shards))
        staged = max(0, min(staged, room - shards - partitions))
        return {"partitions": partitions, "blocks": staged, "earlier shards": shards}


def _identity(worker: WorkerResources) -> dict[str, Any]:
    """Return the fields of a ``WorkerPlan`` that differ between the workers of one group."""
    gpu = worker.gpu.uuid if worker.gpu else None
    return {"address": worker.address, "name": worker.name, "device": worker.device, "gpu": gpu}


def _in_whole_bytes(terms: Terms) -> dict[str, int]:
    """Round the terms down to integers, and drop those that are empty."""
    return {term: int(size) for term, size in terms.items() if size >= 1}
