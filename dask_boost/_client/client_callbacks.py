"""Runs ``client_callbacks`` on the caller's thread, while the fit runs on another.

The caller's thread matters to tools such as MLflow, which keep their run in it. The ranks do not
wait for the callbacks. So when one stops the fit, the ranks may be past that round, and the fit is
done again from the last snapshot before it.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import xgboost
from xgboost.callback import TrainingCallback

from dask_boost._client.runner import Runner
from dask_boost._protocol.events import Polled, Round
from dask_boost._protocol.leases import WorkersChange
from dask_boost._protocol.rpc import Call
from dask_boost._session import connection
from dask_boost._session.session import in_client_callback
from dask_boost._worker.boosting.metrics import History, record
from dask_boost._worker.plugin import BoostWorkerPlugin

T = TypeVar("T")

_WAIT_SECONDS = 0.02
_OWN = {"__class__", "__reduce_ex__", "_attributes", "_rounds", "_whole"}
_CHANGING = {"boost", "load_config", "load_model", "set_param", "update"}


class Overtaken(Exception):
    """A client callback has stopped or raised, at a round that the ranks may be past."""


class Progress:
    """What a client callback of ``cv`` is given as the model: its rounds and its attributes."""

    def __init__(self, rounds: int, whole: Callable[[int], xgboost.Booster]) -> None:
        self._rounds, self._whole = rounds, whole
        self._attributes: dict[str, str] = {}

    def num_boosted_rounds(self) -> int:
        return self._rounds

    def attributes(self) -> Any:
        return dict(self._attributes)

    def attr(self, key: str) -> str | None:
        return self._attributes.get(key)

    def set_attr(self, **attributes: Any) -> None:
        given = self._attributes | attributes
        self._attributes = {key: str(value) for key, value in given.items() if value is not None}

    best_iteration, best_score = xgboost.Booster.best_iteration, xgboost.Booster.best_score


class ModelSoFar(Progress, xgboost.Booster):
    """What a client callback of ``train`` is given as the model.

    For anything but its rounds and attributes, it puts the trees together from the snapshots.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in vars(Progress) or name in _OWN:
            return object.__getattribute__(self, name)
        if name in _CHANGING:
            raise NotImplementedError(
                f"A client callback cannot call {name}, because the workers may be rounds ahead of "
                "it. Give this callback in callbacks."
            )
        (booster := self._whole(self._rounds)).set_attr(**self._attributes)
        return getattr(booster, name)

    def __getitem__(self, rounds: Any) -> xgboost.Booster:
        return self._whole(self._rounds)[rounds]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.copy()),)

    def __del__(self) -> None:
        """Skip ``Booster.__del__``, as there is no handle to free."""


class ClientCallbacks:
    """The client callbacks of one fit, and the rounds that wait for them.

    ``scores_before`` gives the history of the first so many rounds, which a checkpoint has had.
    """

    def __init__(
        self,
        callbacks: Sequence[TrainingCallback],
        runner: Runner,
        model: Progress,
        scores_before: Callable[[int], History],
    ) -> None:
        self._callbacks, self._runner, self.model = callbacks, runner, model
        self._scores_before, self._first_rounds = scores_before, model.num_boosted_rounds()
        self._history: History = {}
        self._offered: list[Round] = []
        """The rounds so far, each once. The fit's thread appends, and the caller's reads."""
        self._called = self._shown = 0
        """How many of those the callbacks have had, and the listeners."""
        self._wake, self._is_over = threading.Event(), False
        self._deciding = threading.Lock()
        self.stop_at: int | None = None
        """The rounds that the fit is to end with, once a callback has stopped it or raised."""
        self.error: Exception | None = None
        self.is_redoing = False
        """Whether the fit is going to ``stop_at`` once more, which needs no callback."""

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    @property
    def rounds_passed(self) -> int:
        """The rounds that the callbacks have let pass."""
        return self._offered[0].number + self._called if self._offered else 0

    # On the caller's thread

    def serve(self, fit: Callable[[], T]) -> T:
        """Return the result of ``fit``, and meanwhile call the callbacks for each of its rounds."""
        if not self:
            return fit()
        for callback in self._callbacks:
            callback.before_training(self.model)
        running, cancelled = connection.start_thread(fit)
        running.add_done_callback(self._on_end)
        token = in_client_callback.set(True)
        try:
            while not running.done():
                self._wake.clear()
                if self._has_rounds_to_go:
                    self._call(self._offered[self._called])
                elif not running.done():
                    self._wake.wait(_WAIT_SECONDS)
                connection.check_not_cancelled()
        except BaseException:
            cancelled.set()
            concurrent.futures.wait([running])
            raise
        finally:
            in_client_callback.reset(token)
        return running.result()

    def wait_for(self, get: Callable[[], T | None]) -> T:
        """Return what ``get`` returns once that is not None. A callback may call this."""
        while (found := get()) is None:
            if self._is_over:
                raise Overtaken
            connection.check_not_cancelled()
            time.sleep(_WAIT_SECONDS)
        return found

    def after_training(self, model: Any) -> Any:
        """Call that hook with the finished model, and return the model that it leaves."""
        for callback in self._callbacks:
            given, model = model, callback.after_training(model)
            if not isinstance(given, xgboost.Booster):
                model = given
            elif not isinstance(model, xgboost.Booster):
                raise TypeError(f"{type(callback).__name__}.after_training must return the model.")
        return model

    def _call(self, event: Round) -> None:
        epoch, model, history = event.number, self.model, self._history
        try:
            model._rounds = self._first_rounds + epoch
            if any(own.before_iteration(model, epoch, history) for own in self._callbacks):
                self.stop_at = epoch
                return
            record(history, event.scores)
            model._rounds += 1
            stops = any(own.after_iteration(model, epoch, history) for own in self._callbacks)
        except Exception as error:
            self.error, stops = error, True
        # The fit's thread must never see the last round as passed without the stop.
        with self._deciding:
            self._called, self.stop_at = self._called + 1, epoch + 1 if stops else None

    def _on_end(self, running: object) -> None:
        self._is_over = True
        self._wake.set()

    # On the fit's thread

    def offer(self, event: Round) -> None:
        """Queue a finished round for the callbacks, unless a restart has only redone it."""
        if not self._offered and event.number:
            self._history.update(self._scores_before(event.number))
        if not self._offered or event.number > self._offered[-1].number:
            self._offered.append(event)
            self._wake.set()

    def take_passed(self) -> list[Round]:
        """Return the rounds that the callbacks have had since this was last called."""
        start, self._shown = self._shown, self._called
        return self._offered[start : self._shown]

    @contextlib.contextmanager
    def watching(self, first_rank: str) -> Iterator[None]:
        """While the ranks boost, stop them in good order if a callback asks for it."""
        session = self._runner.session
        others = session.meanwhile

        def meanwhile() -> None:
            others()
            if self._is_overtaken:
                stop = Call(BoostWorkerPlugin.stop_after_round, session.attempt_id)
                session.call_each({first_rank: stop})

        if self._is_overtaken:
            raise Overtaken
        session.meanwhile = meanwhile
        try:
            yield
        except WorkersChange:
            if self._is_overtaken:
                raise Overtaken from None
            raise
        finally:
            session.meanwhile = others

    def catch_up(self) -> None:
        """Wait until the callbacks have had all rounds so far. Raises if they ended before that."""
        while self._has_rounds_to_go:
            connection.check_not_cancelled()
            time.sleep(_WAIT_SECONDS)
            self._runner.emit(Polled())
        if self._is_overtaken and (self.error or self.stop_at != self._offered[-1].number + 1):
            raise Overtaken

    @property
    def _has_rounds_to_go(self) -> bool:
        with self._deciding:
            return self.stop_at is None and self._called < len(self._offered)

    @property
    def _is_overtaken(self) -> bool:
        return self.stop_at is not None and not self.is_redoing
