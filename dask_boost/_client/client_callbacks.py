"""Runs ``client_callbacks`` on the caller's thread, while the fit runs on another.

The caller's thread matters to tools such as MLflow, which keep their run in it. The ranks do not
wait for the callbacks. So when one stops the fit, the ranks may be past that round, and the fit is
done again from the last snapshot before it.
"""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import xgboost

from dask_boost._client.request import Request
from dask_boost._model.views import CHANGING_METHODS, BoosterView, FoldsView
from dask_boost._protocol.events import History, Polled, Round
from dask_boost._session import connection
from dask_boost._session.session import calling_fit
from dask_boost._worker.boosting.metrics import record
from dask_boost.errors import TrainingError

P = ParamSpec("P")
T = TypeVar("T")

_WAIT_SECONDS = 0.02


class _ModelOnClient:
    """What a ``BoosterView`` shows a client callback: the model as of the round that it is given.

    ``model_so_far`` gives the model after so many rounds of the fit, once the client has them.
    """

    def __init__(
        self,
        request: Request,
        model_so_far: Callable[[int], xgboost.Booster | None],
        fit_is_over: threading.Event,
    ) -> None:
        self._request, self._model_so_far, self._fit_is_over = request, model_so_far, fit_is_over
        self.booster = xgboost.Booster()
        """It has no trees, and only keeps the attributes."""
        self._rounds, self._earlier_rounds = 0, request.earlier_rounds

    def move_to(self, rounds: int) -> None:
        self._rounds = rounds

    def count_rounds(self) -> int:
        return self._earlier_rounds + self._rounds

    def whole(self) -> xgboost.Booster:
        if self._request.folds or not (self._request.params.only_adds_trees and self._rounds):
            raise NotImplementedError(
                "A client callback cannot use the model's trees before the first round, in cv, or "
                "with dart, gblinear or process_type='update'. Use them once the fit has ended, or "
                "give this callback in callbacks."
            )
        while (booster := self._model_so_far(self._rounds)) is None:
            if self._fit_is_over.wait(_WAIT_SECONDS):
                raise TrainingError("The fit has ended before this round's trees arrived.")
            connection.check_not_cancelled()
        booster.set_attr(**self.booster.attributes())
        return booster

    def part(self, rounds: Any) -> xgboost.Booster:
        return self.whole()[rounds]

    def check_change(self, name: str) -> None:
        if name in {*CHANGING_METHODS, "set_param"}:
            raise NotImplementedError(
                f"A client callback cannot call {name}, because the workers may be rounds ahead of "
                "it. Give this callback in callbacks."
            )


class ClientCallbacks:
    """The client callbacks of one fit, and the rounds that wait for them.

    ``scores_so_far`` gives the history of the first so many rounds, which a checkpoint has had.
    """

    def __init__(
        self,
        request: Request,
        model_so_far: Callable[[int], xgboost.Booster | None],
        scores_so_far: Callable[[int], History],
    ) -> None:
        self._callbacks, self._scores_so_far = request.client_callbacks, scores_so_far
        self._wake, self._fit_is_over = threading.Event(), threading.Event()
        self._viewed = _ModelOnClient(request, model_so_far, self._fit_is_over)
        view = BoosterView(self._viewed)
        self.model = FoldsView([view], view.num_boosted_rounds) if request.folds else view
        self._history: History = {}
        self._offered: list[Round] = []
        """The rounds so far, each once. The fit's thread appends, and the caller's reads."""
        self._called = self._shown = 0
        """How many of those the callbacks have had, and the listeners."""
        self._deciding = threading.Lock()
        self.stop_at: int | None = None
        """The rounds that the fit is to end with, once a callback has stopped it or raised."""
        self._error: Exception | None = None
        self.is_redoing = False
        """Whether the fit is going to ``stop_at`` once more, which needs no callback."""

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def attributes(self) -> dict[str, str | None]:
        """Return the attributes that the callbacks have set on the model."""
        return self._viewed.booster.attributes() if self else {}

    # On the caller's thread

    def serve(self, fit_id: str, fit: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
        """Run ``fit`` on another thread, and meanwhile call the callbacks for each round."""
        if not self:
            return fit(*args, **options)
        for callback in self._callbacks:
            callback.before_training(self.model)
        running, cancelled = connection.start_thread(functools.partial(fit, *args, **options))
        running.add_done_callback(self._on_end)
        token = calling_fit.set(fit_id)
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
            calling_fit.reset(token)
        return running.result()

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
        epoch, callbacks = event.number, self._callbacks
        arguments = self.model, epoch, self._history
        try:
            self._viewed.move_to(epoch)
            if any(callback.before_iteration(*arguments) for callback in callbacks):
                self.stop_at = epoch
                return
            record(self._history, event.scores)
            self._viewed.move_to(epoch + 1)
            stops = any(callback.after_iteration(*arguments) for callback in callbacks)
        except Exception as error:
            self._error, stops = error, True
        # The fit's thread must never see the last round as passed without the stop.
        with self._deciding:
            self._called += 1
            self.stop_at = epoch + 1 if stops else None

    def _on_end(self, running: object) -> None:
        self._fit_is_over.set()
        self._wake.set()

    # On the fit's thread

    def offer(self, event: Round) -> None:
        """Queue a finished round for the callbacks, unless a restart has only redone it."""
        if not self._offered and event.number:
            self._history.update(self._scores_so_far(event.number))
        if not self._offered or event.number > self._offered[-1].number:
            self._offered.append(event)
            self._wake.set()

    @property
    def rounds_passed(self) -> int:
        """The rounds that the callbacks have let pass."""
        return self._offered[0].number + self._called if self._offered else 0

    def take_passed(self) -> list[Round]:
        """Return the rounds that the callbacks have had since this was last called."""
        start, self._shown = self._shown, self._called
        return self._offered[start : self._shown]

    def catch_up(self, emit: Callable[[Polled], None]) -> None:
        """Wait until the callbacks have had all rounds so far, or have stopped at one."""
        while self._has_rounds_to_go:
            connection.check_not_cancelled()
            time.sleep(_WAIT_SECONDS)
            emit(Polled())

    @property
    def has_new_stop(self) -> bool:
        """Whether a callback has stopped or raised, and the fit has yet to ``take_stop``."""
        return self.stop_at is not None and not self.is_redoing

    def take_stop(self, *, ranks_have_finished: bool) -> int | None:
        """Return ``stop_at`` if the fit has to go back to it, but only once. Raises any error."""
        if not self.has_new_stop:
            return None
        if self._error:
            raise self._error
        if ranks_have_finished and self.stop_at == self._offered[-1].number + 1:
            return None  # The ranks have ended at that very round.
        self.is_redoing = True
        return self.stop_at

    @property
    def _has_rounds_to_go(self) -> bool:
        with self._deciding:
            return self.stop_at is None and self._called < len(self._offered)
