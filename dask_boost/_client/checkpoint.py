"""A directory of checkpoints, which the client writes so that a fit can outlive it."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xgboost.callback import EarlyStopping

from dask_boost._client import checkpoint_format
from dask_boost._client.callback_copies import as_given
from dask_boost._client.checkpoint_format import LAYOUT, DamagedCheckpoint, Identity, Saved
from dask_boost._client.request import Request
from dask_boost._client.snapshots import Snapshots
from dask_boost._files import Location
from dask_boost._internals import xgboost_native
from dask_boost._planning.job import ModelSpec
from dask_boost._protocol.events import Notice
from dask_boost._steps.context import Fold, Resumed
from dask_boost.errors import DataError

logger = logging.getLogger(__name__)
_FINISHED = re.compile(r"checkpoint-(\d+)\.zip")
_UNFINISHED = re.compile(
    r"checkpoint-([0-9a-f]{32}|trial)\.partial|\.checkpoint-.+\.[0-9a-f]{8}\.partial"
)
"""What a client that was killed while writing leaves behind."""
_TIME_SHARE = 0.01
_LEAST_SECONDS = 1
_MOST_DIFFERENCES = 5
_WITHOUT_EFFECT = {"device", "max_cached_hist_node", "validate_parameters", "verbosity"}


class Checkpoints:
    """A directory that holds a fit's newest checkpoint, and the one before it to fall back on.

    Opening it raises if the checkpoint is from a fit with other parameters.
    """

    def __init__(self, request: Request) -> None:
        location = request.checkpoint
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise TypeError(f"checkpoint is {location!r}. Give the path or URL of a directory.")
        folder = self._folder = Location.of(location)
        self._location, self._files, self._directory = folder.url, folder.system, folder.path
        self._identity: Identity = {}
        self._newest: str | None = None
        self._saved_rounds = 0
        self._due = 0.0
        try:
            folder.make_folder()
            (folder / "checkpoint-trial.partial").overwrite(b"")
            self._remove(_UNFINISHED)
        except (OSError, DataError) as error:
            cause = error.__cause__ or error
            raise DataError(
                f"Checkpoints cannot be written to {self._location}: {cause!r}. Give a directory "
                "that the client can write to. A URL must name an existing bucket, and have no *, "
                "? or [."
            ) from error
        self.snapshots = self._resume(request.rounds)
        """The models that the checkpoint has, to which the fit goes on adding."""
        self._require("parameters", _parameter_identity(request))
        self._chosen = self._identity.setdefault("chosen", {})
        """What the fit has chosen by itself, and has to keep to when it resumes."""
        first = next(iter(self.snapshots.by_model.values()), None)
        # A checkpoint of version 1 records no such choice.
        as_version_1 = self._chosen.setdefault("as_version_1", first is not None)
        self.resumed = Resumed(first.state.attributes, as_version_1) if first else None
        self._has_matched_data = False

    @property
    def working_set(self) -> int | None:
        """The rows in each sample of the fit that wrote the checkpoint."""
        return self._chosen["working_set"]

    def record_working_set(self, rows: int | None) -> None:
        self._chosen["working_set"] = rows

    def match_data(
        self, request: Request, folds: Sequence[Fold], emit: Callable[[Notice], None]
    ) -> None:
        """Raise if the checkpoint is of other data, and otherwise say where the fit resumes."""
        if self._has_matched_data:
            return  # A recovery may read the same rows again in another order.
        self._require("data", _data_identity(request, folds))
        self._has_matched_data = True
        if self.snapshots.rounds:
            emit(Notice(f"Resuming from round {self.snapshots.rounds} of the checkpoint."))

    def save_if_due(self, snapshots: Snapshots) -> None:
        """Save, unless that would take more than 1% of the time or the last save is too recent."""
        if time.monotonic() >= self._due:
            self.save(snapshots)

    def save(self, snapshots: Snapshots) -> None:
        """Write a checkpoint if there are new rounds. A failure is only logged."""
        if snapshots.total_rounds <= self._saved_rounds:
            return
        start = time.monotonic()
        try:
            self._save(snapshots)
        except Exception as error:  # Each file system has errors of its own.
            logger.warning("No checkpoint could be written to %s: %s", self._location, repr(error))
        self._due = start + max(_LEAST_SECONDS, (time.monotonic() - start) / _TIME_SHARE)

    def _resume(self, rounds: int) -> Snapshots:
        """Return the rounds in the newest undamaged checkpoint, or none if there is no file."""
        damage = []
        for name in self._finished():
            path = self._path(name)
            try:
                saved = checkpoint_format.load(self._files.cat_file(path), path)
            except DamagedCheckpoint as error:
                damage.append(str(error))
                continue
            most = saved.snapshots.most_rounds
            if most > rounds:
                raise DataError(
                    f"The checkpoint in {self._location} has {most} rounds, and "
                    f"num_boost_round is {rounds}. Ask for at least as many, or give another "
                    "directory."
                )
            if damage:
                logger.warning("%s Falling back to %s.", " ".join(damage), name)
            self._identity, self._newest = saved.identity, name
            self._saved_rounds = saved.snapshots.total_rounds
            return saved.snapshots
        if damage:
            raise DataError(f"{' '.join(damage)} Delete it to train from the start.")
        return Snapshots()

    def _require(self, section: str, ours: dict[str, Any]) -> None:
        """Raise if the checkpoint has other values for a section. Later ones will record these."""
        layouts = {name: digest for name, digest in ours.items() if name.startswith(LAYOUT)}
        theirs = self._identity[section] = layouts | self._identity.get(section, ours)
        differences = []
        for name in dict.fromkeys([*ours, *theirs]):
            was, now = theirs.get(name, "unset"), ours.get(name, "unset")
            if was != now:
                how = "differs" if section == "data" else f"was {was}, and is now {now}"
                differences.append(f"{name} {how}")
        if differences:
            advice = (
                " The rows must come in the same order, which a merge or shuffle does not ensure; "
                "write its result to Parquet first."
            )
            raise DataError(
                f"The checkpoint in {self._location} is from a fit with other {section}: "
                f"{'; '.join(differences[:_MOST_DIFFERENCES])}. Give another directory, or delete "
                f"this one to start again.{advice if section == 'data' else ''}"
            )

    def _save(self, snapshots: Snapshots) -> None:
        name = f"checkpoint-{snapshots.total_rounds:08}.zip"
        (self._folder / name).overwrite(checkpoint_format.dump(Saved(self._identity, snapshots)))
        kept, self._newest, self._saved_rounds = (self._newest, name), name, snapshots.total_rounds
        self._remove(_FINISHED, *kept)

    def _remove(self, pattern: re.Pattern[str], *kept: str | None) -> None:
        for name in self._names():
            if pattern.fullmatch(name) and name not in kept:
                self._files.rm_file(self._path(name))

    def _finished(self) -> list[str]:
        """Return the names of the complete checkpoints, the newest first."""
        matches = filter(None, map(_FINISHED.fullmatch, self._names()))
        return [match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]

    def _names(self) -> list[str]:
        self._files.invalidate_cache(self._directory)
        found = self._files.find(self._directory, maxdepth=1)
        return [path.rpartition("/")[2] for path in found]

    def _path(self, name: str) -> str:
        return f"{self._directory.rstrip('/')}/{name}"


def _parameter_identity(request: Request) -> dict[str, Any]:
    """Return the settings that decide the model, which must match for a fit to resume.

    Of a function only the name counts, and of the callbacks only early stopping.
    """
    train, model = request.train.dataset, request.model
    weights = train.column_weights
    functions = {"obj": request.objective, "custom_metric": request.custom_metric}
    stoppers = [c for c in map(as_given, request.callbacks) if isinstance(c, EarlyStopping)]
    given = {
        **{n: value for n, value in request.params.values.items() if n not in _WITHOUT_EFFECT},
        **{n: getattr(f, "__name__", type(f).__name__) for n, f in functions.items() if f},
        "max_bin": int(request.params.values.get("max_bin", ModelSpec.max_bin)),
        "the matrix": "DaskQuantileDMatrix" if train.binned else "DaskDMatrix",
        "min_values_per_bin": train.min_values_per_bin,
        "feature_weights": None if weights is None else _digest(weights),
        "the function": "cv" if request.folds else None,
        "working_set": request.working_set,
        "evals": [name for _, name in request.evals] or None,
        "early stopping": list(map(_settings, stoppers)) or None,
        "xgb_model": model and hashlib.sha256(model.save_raw()).hexdigest()[:16],
    }
    return json.loads(_text({name: value for name, value in given.items() if value is not None}))


def _data_identity(request: Request, folds: Sequence[Fold]) -> dict[str, str]:
    """Return digests of the rows and columns of each matrix and of any folds, to match too."""
    roles = {"dtrain": request.train}
    roles |= {f"the eval set {name!r}": matrix for matrix, name in request.evals}
    ref = request.train.reference
    if ref is not None:
        roles["ref"] = ref
    identity = {}
    if folds:
        identity["the division into folds"] = _digest([side.key for fold in folds for side in fold])
    for role, matrix in roles.items():
        if matrix.rows:
            identity[f"the mask of {role}"] = matrix.rows.digest
        if matrix.columns:
            identity[f"the choice of columns of {role}"] = _digest(matrix.columns)
        for field, sums in matrix.checksums.items():
            identity[f"the {field} of {role}"] = _digest([sums.rows, sums.unordered, sums.ordered])
        schema = matrix.table.schema
        names = [[position, column.names] for position, column in schema.categories.items()]
        zeros = schema.missing_zeros.runs if schema.missing_zeros else []
        columns = [schema.width, schema.names, schema.types, names, zeros]
        identity[f"{LAYOUT} of {role}"] = _digest(columns)
    return identity


def _settings(stopper: EarlyStopping) -> dict[str, Any]:
    return {
        "rounds": stopper.rounds,
        "data_name": stopper.data,
        "metric_name": stopper.metric_name,
        "maximize": stopper.maximize,
        "min_delta": xgboost_native.min_delta(stopper),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()[:16]


def _text(value: Any) -> str:
    def simplified(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)

    return json.dumps(value, default=simplified)
