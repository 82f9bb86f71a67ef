"""The boosting loop, which every rank runs for both ``train`` and ``cv``."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from xgboost.callback import TrainingCallback
from xgboost.core import XGBoostError

from dask_boost._collective.communicator import use_dask_interface_for_nccl
from dask_boost._fault_points import fault_point
from dask_boost._planning.devices import is_cuda
from dask_boost._protocol.events import Round, Warned
from dask_boost._protocol.leases import Interrupted
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import allreduce_max, outside_communicator
from dask_boost._worker.boosting.models import FoldModels, Models, SingleModel
from dask_boost._worker.boosting.snapshots import CallbackState
from dask_boost._worker.boosting.spec import BoostResult, RankSpec
from dask_boost._worker.device import configured
from dask_boost._worker.store import Shard


class _Stop(enum.IntEnum):
    """Why the rounds stop. Where the ranks differ, the highest value counts."""

    NONE = 0
    ON_REQUEST = 1
    CALLBACK = 2


def boost_task(attempt: WorkerAttempt, rank: RankSpec) -> BoostResult:
    """Train on this worker's shards. All ranks end with the same model, and rank 0 returns it."""
    with (
        _as_rank(attempt, rank),
        _blaming_lost_pages(attempt, rank),
        contextlib.ExitStack() as stack,
    ):
        if rank.working_set:
            stack.callback(attempt.store.free, rank.working_set.shard.matrix)
        models = (FoldModels if rank.boost.has_folds else SingleModel)(attempt, rank)
        for model in models.each.values():
            stack.callback(model.close)
        booster = next(iter(models.each.values())).booster
        state = outside_communicator(lambda: CallbackState(rank.boost.callbacks, booster))
        first_round = models.before_training()
        stop = _boost(attempt, rank, models, first_round)
        if stop is _Stop.ON_REQUEST:
            return BoostResult(is_unfinished=True)
        models.after_training()
        for model in models.each.values():
            model.check_device()
    if rank.number:
        return BoostResult()
    results = {number: model.result() for number, model in models.each.items()}
    changes = {}
    if attempt.memory.has_room(state.sending_bytes()):
        changes = state.changes()
    else:
        attempt.emit(Warned("The callbacks' state is too large to be sent back from the workers."))
    return BoostResult(results, stop is _Stop.CALLBACK, callbacks=changes)


def _boost(attempt: WorkerAttempt, rank: RankSpec, models: Models, first_round: int) -> _Stop:
    """Run the rounds. Returns what stopped them at the end of one, if anything did."""
    memory = attempt.memory
    is_first_rank, each = rank.number == 0, models.each.values()

    def stops(hook: str, epoch: int) -> _Stop:
        """Call a hook of the callbacks. If one rank is to stop, say on a timer, all ranks stop."""
        attempt.check()
        default, model = getattr(TrainingCallback, hook), models.for_callbacks()
        active = [c for c in rank.boost.callbacks if getattr(type(c), hook) is not default]
        ends_round, stop = hook == "after_iteration", _Stop.NONE
        if any(getattr(callback, hook)(model, epoch, models.history) for callback in active):
            stop = _Stop.CALLBACK
        elif ends_round and attempt.is_asked_to_stop and epoch + 1 < rank.boost.rounds:
            stop = _Stop.ON_REQUEST
        # XGBoost may report a failed exchange only at the next one. So one ends each round, and
        # no snapshot holds a tree or a metric that was made from half a sum.
        return _Stop(int(allreduce_max(stop))) if active or ends_round else stop

    for epoch in range(first_round, rank.boost.rounds):
        if stops("before_iteration", epoch):
            return _Stop.NONE
        _check_pages(attempt, rank)  # Reading a page that is cut short would kill the process.
        for model in each:
            if model.rounds == epoch:
                model.update(epoch)
        fault_point("boosting", epoch)
        _check_pages(attempt, rank)  # No tree that was made from a damaged page is kept.
        returned = sum(m.snapshots.most_model_bytes(m.rounds) for m in each if is_first_rank)
        memory.check_boosting(epoch + 1, rank.projected_without_model, returned)
        scores = models.evaluate(epoch)
        stop = stops("after_iteration", epoch)
        for model in each:
            model.apply_settings()
        if is_first_rank:
            # The round comes first, so that the client never has a snapshot of one it has missed.
            attempt.emit(Round(epoch, scores))
            # A callback's stop gets no snapshot. After resuming, it decides on that again.
            for model in each if stop is not _Stop.CALLBACK else ():
                snapshot = model.snapshot_if_due(memory.has_room, is_leaving=bool(stop))
                if snapshot:
                    attempt.emit(snapshot)
        if stop:
            return stop
    return _Stop.NONE


def _shards(attempt: WorkerAttempt, rank: RankSpec) -> list[Shard]:
    return attempt.store.shards({key.matrix for keys in rank.shards.values() for key in keys})


def _check_pages(attempt: WorkerAttempt, rank: RankSpec) -> None:
    if not all(shard.is_intact() for shard in _shards(attempt, rank)):
        raise attempt.store.disk.lost()


@contextlib.contextmanager
def _blaming_lost_pages(attempt: WorkerAttempt, rank: RankSpec) -> Iterator[None]:
    """Turn XGBoost's failure to read a shard's files into an interruption."""
    # For a DaskDMatrix, XGBoost writes further files while it trains, which are not sealed.
    folders = [shard.pages.path for shard in _shards(attempt, rank) if shard.pages]
    try:
        with attempt.store.disk.paging(folders):
            yield
    except XGBoostError:
        _check_pages(attempt, rank)
        raise


@contextlib.contextmanager
def _as_rank(attempt: WorkerAttempt, rank: RankSpec) -> Iterator[None]:
    """Apply the client's settings to this thread, and join it to the other ranks."""
    on_gpu = is_cuda(attempt.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(configured(attempt.settings.xgboost_config, attempt.device))
        stack.enter_context(attempt.reusing_buffers())
        if rank.communicator:
            if on_gpu and attempt.settings.tunes_process:
                use_dask_interface_for_nccl(attempt.worker.address)
            stack.enter_context(attempt.joined(rank.communicator, on_gpu=on_gpu))
        try:
            yield
        except Exception as error:
            if on_gpu and rank.communicator and not isinstance(error, Interrupted | XGBoostError):
                # The other ranks may keep this one in NCCL until its worker is closed.
                attempt.emit(Warned(f"The fit has failed on {attempt.title}: {error!r}"))
            raise
