"""Brings the workers' shards into line with a plan, keeping those that already are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dask_boost.cluster.lease import Lease
from dask_boost.config import Limits, xgboost_config
from dask_boost.data.folds import Folds
from dask_boost.matrix import folding, shards
from dask_boost.matrix.dataset import Binning, Built, Dataset
from dask_boost.matrix.gathering import gather, planned_ranges
from dask_boost.matrix.rows import Rows
from dask_boost.planning.plan import Plan


@dataclass(frozen=True)
class _Wanted:
    dataset: Dataset
    rows: range
    place: str
    token: str
    """Equal for two shards if one can stand in for the other."""


class Builder:
    """``datasets`` starts with the training matrix."""

    def __init__(
        self,
        lease: Lease,
        datasets: Sequence[Dataset],
        binning: Binning,
        plan: Plan,
        limits: Limits,
        folds: Folds | None,
    ) -> None:
        self._lease, self._binning, self._plan, self._limits = lease, binning, plan, limits
        self._datasets, self._folds = datasets, folds
        self._ids = [dataset.state.id for dataset in datasets]
        self._wanted = self._find_wanted()
        held = lease.ask("shard_tokens", self._ids)
        # XGBoost sketches raw shards together, once, and folds take a count of all labels.
        all_or_none = folds or not datasets[0].binned
        if all_or_none and any(w[0].token not in held[a] for a, w in self._wanted.items()):
            held = {worker: tokens[1:] for worker, tokens in held.items()}
        self._lacking = {
            worker: [shard for shard in wanted if shard.token not in held[worker]]
            for worker, wanted in self._wanted.items()
        }

    @property
    def has_work(self) -> bool:
        return any(self._lacking.values())

    def fetch_blocks(self) -> None:
        # Shards that are to be replaced go first: the plan has no room for both.
        tokens = {
            worker: [shard.token for shard in wanted if shard not in self._lacking[worker]]
            for worker, wanted in self._wanted.items()
        }
        addresses = [worker.address for worker in self._lease.workers]
        self._lease.ask_each({w: ("keep_shards", self._ids, tokens.get(w, [])) for w in addresses})
        ranges: dict[Dataset, dict[str, range]] = {}
        for worker, lacking in self._lacking.items():
            for shard in lacking:
                ranges.setdefault(shard.dataset, {})[worker] = shard.rows
        gather(self._lease, self._plan, ranges, self._limits)

    def bin(self) -> None:
        form, train = self._binning.form, self._datasets[0]
        cuts = self._binning.cuts if train.binned else None
        weights = train.column_weights
        if weights is not None:
            weights = weights[train.encoder(form.narrowing).sources]
        foldings, jobs = {}, {}
        if self._folds:
            rows = {
                a: Rows.of(self._lease.id, train, w[0].rows, form) for a, w in self._wanted.items()
            }
            foldings = folding.foldings(self._lease, self._folds, train, rows)
        for worker in self._plan.workers:
            specs = [
                shards.ShardSpec(
                    shard.token,
                    Rows.of(self._lease.id, shard.dataset, shard.rows, form),
                    shard.dataset.is_binned_with(train, form),
                    shard.place,
                    weights if shard.dataset is train else None,
                    foldings.get(worker.address),
                )
                for shard in self._lacking[worker.address]
            ]
            if specs:
                jobs[worker.address] = shards.Build(
                    worker.nthread,
                    worker.device,
                    worker._layout,
                    self._limits,
                    form.narrowing,
                    cuts,
                    specs,
                    xgboost_config(),
                )
        count = sum(len(shard.rows) for lacking in self._lacking.values() for shard in lacking)
        with self._lease.step("binning", count * (self._folds.count if self._folds else 1), "rows"):
            self._lease.run("binning", shards.build, jobs)
        self._lease.ask_all("drop_blocks", self._ids)

    def remember(self) -> None:
        """Let the next plan prefer what is now built."""
        self._datasets[0].state.built = {
            w.address: Built(w._layout, [shard.token for shard in self._wanted[w.address]])
            for w in self._plan.workers
        }
        self._datasets[0].state.plan = self._plan
        for dataset in self._datasets:
            dataset.state.has_shards = True

    def _find_wanted(self) -> dict[str, list[_Wanted]]:
        workers = self._plan.workers
        wanted: dict[str, list[_Wanted]] = {worker.address: [] for worker in workers}
        for i, dataset in enumerate(self._datasets):
            role = f"{self._binning.token} {self._ids[i]} {not i} {self._folds}"
            ranges = planned_ranges(self._plan, dataset)
            for worker in workers:
                rows, place = ranges[worker.address], worker._layout.places[i]
                pages = worker._layout.batch_words if place == "disk" else place
                token = f"{role} {rows} {pages} {worker.device}"
                wanted[worker.address].append(_Wanted(dataset, rows, place, token))
        return wanted
