"""Runs the controllers: it gives each a thread, wake-ups, backoff and the time."""

import logging
import math
import threading
from collections.abc import Callable
from typing import Protocol

from node_agent.model.errors import AgentError
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

Requeue = float | None
"""What a controller's function returns: the seconds after which to run it again, or DONE."""
DONE: Requeue = None

ErrorReport = Callable[[AgentError, float], None]
"""It is told of each error, and of the seconds for which the controller has been failing."""

_FIRST_BACKOFF = 0.25


class Clock(Protocol):
    """The time, as the `time` module gives it. A test passes a clock that it moves itself."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class Runner:
    """Runs each controller when it is due. One that hangs holds up no other."""

    def __init__(self, clock: Clock, longest_backoff: Callable[[], float]) -> None:
        self.clock = clock
        self.longest_backoff = longest_backoff
        self.changed = threading.Condition()
        """It guards every controller's times, and is notified when one of them changes."""
        self.has_threads = False
        self._controllers: dict[str, Controller] = {}

    @property
    def is_calling(self) -> bool:
        """Whether this thread is inside any controller's function."""
        with self.changed:
            return any(controller.is_calling for controller in self._controllers.values())

    def controller(
        self, name: str, reconcile: Callable[[], Requeue], report: ErrorReport | None = None
    ) -> "Controller":
        """Return the controller of this name, which is made at the first call.

        `reconcile` may raise an AgentError. It is then run again, ever more seldom. Without
        `report`, each new error is logged once.
        """
        with self.changed:
            if name not in self._controllers:
                self._controllers[name] = Controller(self, name, reconcile, report)
            return self._controllers[name]

    def start(self) -> None:
        """Run the controllers in the background from now on."""
        with self.changed:
            self.has_threads = True
            for controller in self._controllers.values():
                controller.ensure_thread()

    def stop(self) -> None:
        """Begin no further run. Whatever is cut short is completed after the next start."""
        with self.changed:
            self.has_threads = False
            self.changed.notify_all()

    def run_due(self) -> float:
        """Run what is due on this thread, in place of `start`. Return when the next run is due."""
        while self._controllers:
            first = min(self._controllers.values(), key=lambda controller: controller.next_run)
            if first.next_run > self.clock.monotonic():
                return first.next_run
            first.run_once()
        return math.inf


class Controller:
    """One function that the runner calls. It has a thread only while a run is due or under way."""

    def __init__(
        self,
        runner: Runner,
        name: str,
        reconcile: Callable[[], Requeue],
        report: ErrorReport | None,
    ) -> None:
        self._runner = runner
        self._name = name
        self._reconcile = reconcile
        self._report = report or self._log_once
        self._due = math.inf
        self._inputs: object = None
        self._has_thread = False
        self._running_on: int | None = None
        self._failing_since: float | None = None
        self._backoff_ends = -math.inf
        self._last_logged: str | None = None

    @property
    def next_run(self) -> float:
        return max(self._due, self._backoff_ends)

    @property
    def is_calling(self) -> bool:
        """Whether this thread is inside the controller's function."""
        return self._running_on == threading.get_ident()

    def wake(self, after: float = 0) -> None:
        """Have it run in so many seconds at the latest, or when its backoff ends."""
        with self._runner.changed:
            self._due = min(self._due, self._runner.clock.monotonic() + after)
            self.ensure_thread()
            self._runner.changed.notify_all()

    def observe(self, inputs: object) -> None:
        """Have it run at once if these inputs differ from the last, even during a backoff."""
        with self._runner.changed:
            if inputs == self._inputs:
                return
            self._inputs = inputs
            # What a failing run changes itself must not shorten its own backoff.
            if self._running_on is None:
                self._failing_since = None
                self._backoff_ends = -math.inf
            self.wake()

    def ensure_thread(self) -> None:
        """Start the thread if a run is due. The caller holds the runner's condition."""
        if self._runner.has_threads and self._due < math.inf and not self._has_thread:
            self._has_thread = True
            spawn(self._name, self._run_while_due)

    def run_once(self) -> None:
        with self._runner.changed:
            self._due = math.inf
            self._running_on = threading.get_ident()
        requeue, failure = self._call()
        with self._runner.changed:
            self._running_on = None
            if failure is None:
                self._failing_since = None
                self._last_logged = None
            else:
                failing_for = self._back_off()
        if failure:
            self._report(failure, failing_for)
        elif requeue is not None:
            self.wake(requeue)

    def _call(self) -> tuple[Requeue, AgentError | None]:
        try:
            return self._reconcile(), None
        except AgentError as error:
            return DONE, error.with_traceback(None)
        except Exception as error:
            LOG.exception("%s: it has failed unexpectedly", self._name)
            return DONE, AgentError("Unexpected", repr(error), "")

    def _back_off(self) -> float:
        """Wait for as long again as it has been failing. Return how long that is."""
        now = self._runner.clock.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        failing_for = now - self._failing_since
        pause = min(max(failing_for, _FIRST_BACKOFF), self._runner.longest_backoff())
        self._backoff_ends = now + pause
        self._due = now
        return failing_for

    def _run_while_due(self) -> None:
        while self._wait_until_due():
            self.run_once()

    def _wait_until_due(self) -> bool:
        """Return False, and give up the thread, once no run is due at any time."""
        runner = self._runner
        with runner.changed:
            while runner.has_threads and self.next_run < math.inf:
                seconds = self.next_run - runner.clock.monotonic()
                if seconds <= 0:
                    return True
                runner.changed.wait(seconds)
            self._has_thread = False
            return False

    def _log_once(self, error: AgentError, _: float) -> None:
        if str(error) != self._last_logged:
            LOG.warning("%s: %s", self._name, error)
        self._last_logged = str(error)
