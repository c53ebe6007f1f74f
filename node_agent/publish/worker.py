"""Runs one publisher, on the caller's thread or, in the service, on a background thread."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from node_agent.clients.failures import WARM_UP_SECONDS
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.outcome import Verdict
from node_agent.model.reasons import Reason
from node_agent.publish.publisher import Publisher
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)
T = TypeVar("T")

# The check for drift waits this long after a change, so that it does not delay the next change.
_CHECK_DELAY = 1.0
_LONGEST_OUTAGE_BACKOFF = 15.0
_LOCK_SECONDS = 12.0


class Worker:
    """Lets one pass of a publisher run at a time, and repeats a failed one with backoff."""

    def __init__(
        self,
        publisher: Publisher,
        background_pass: Callable[[Publisher], Verdict],
        interval: Callable[[], float],
        changes_made: Callable[[], int],
        recheck_in: Callable[[], float | None] = lambda: None,
    ) -> None:
        """`recheck_in` says how soon to read the server for a change that sends no event."""
        self._recheck_in = recheck_in
        self._changes_made = changes_made
        self._shared_passes = 0
        self._last_shared: tuple[int, Verdict] | None = None
        self._publisher = publisher
        self._background_pass = background_pass
        self._interval = interval
        self._lock = threading.Lock()
        self._waiting: set[int] = set()
        self._outage: Unreachable | None = None
        self._outages = 0
        self._warm_at = 0.0
        self._wakeup = threading.Condition()
        self._changed = False
        self._preparation: Callable[[], None] | None = None
        self._is_passing = False
        self._held_until = 0.0
        self._check_at: float | None = None
        self._start_ends_at = math.inf
        """The first pass reads the server. Until this time, only a write needs another read."""
        self._stopping = False
        self._last_verdict: Verdict | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether a command or the service's stop waits for the running pass to end."""
        return self._stopping or bool(self._waiting)

    def call(self, step: Callable[[], T]) -> T:
        """Run a step of the publisher on this thread, once no other pass is running."""
        # Holding the earlier error here would chain each traceback to the one before, for ever.
        earlier = self._outages
        self._acquire()
        try:
            if self._outage and self._outages != earlier:
                raise self._outage  # The pass that this one waited for has just timed out.
            return step()
        except Unreachable as error:
            self._outages += error is not self._outage
            self._outage = error
            raise
        finally:
            self._lock.release()

    def call_shared(self, step: Callable[[], Verdict]) -> Verdict:
        """Make a pass, unless another caller's has begun since this call, and has succeeded.

        So any number of requests at once wait for two passes at most.
        """
        begun = self._shared_passes

        def unless_made() -> Verdict:
            if not (self._last_shared and self._last_shared[0] > begun):
                self._shared_passes += 1
                self._last_shared = self._shared_passes, step()
            return self._last_shared[1]

        return self.call(unless_made)

    def start(self, count_pass: Callable[[str, bool, float], None]) -> None:
        self._thread = spawn(self._publisher.name, lambda: self._run(count_pass))

    def nudge(self) -> None:
        """Request a new pass, because the desired state has changed."""
        with self._wakeup:
            self._changed = True
            self._wakeup.notify_all()

    def prepare(self, step: Callable[[], None]) -> None:
        """Make a read for a pass that is about to be requested, unless a pass begins first."""
        with self._wakeup:
            self._preparation = step
            self._wakeup.notify_all()

    def hold(self, seconds: float) -> None:
        """Begin no background pass for so long. With 0, an earlier hold ends."""
        with self._wakeup:
            self._held_until = time.monotonic() + seconds
            self._wakeup.notify_all()

    def wait_for_pass(self, seconds: float) -> None:
        """Wait, for so long at most, until the requested pass has been tried."""
        with self._wakeup:
            self._wakeup.wait_for(lambda: not (self._changed or self._is_passing), seconds)

    def check(self) -> None:
        """Request a new read of the server, because it may have drifted."""
        with self._wakeup:
            self._check_at = time.monotonic()
            self._wakeup.notify_all()

    def stop(self, grace: float) -> None:
        """Stop within `grace` seconds. The next start completes a pass that is cut short."""
        with self._wakeup:
            self._stopping = True
            self._wakeup.notify_all()
        if self._thread:
            self._thread.join(grace)
        self._publisher.close()

    def _acquire(self) -> None:
        made = self._changes_made()
        self._waiting.add(threading.get_ident())
        try:
            while not self._lock.acquire(timeout=_LOCK_SECONDS):
                if made != (made := self._changes_made()):
                    continue  # A long pass that gets on is no outage.
                name = self._publisher.name
                cause = f"An earlier pass of the {name} publisher is still waiting for its server"
                raise Unreachable("PublisherBusy", cause, "Check the server, and try again.")
        finally:
            self._waiting.remove(threading.get_ident())

    def _run(self, count_pass: Callable[[str, bool, float], None]) -> None:
        while self._wait_for_work():
            if self._make_preparation():
                continue
            for attempt in tenacity.Retrying(wait=self._backoff, sleep=self._pause):
                with attempt:
                    self._attempt(attempt.retry_state.attempt_number > 1, count_pass)

    def _wait_for_work(self) -> bool:
        with self._wakeup:
            while not self._stopping:
                wait = None if self._check_at is None else self._check_at - time.monotonic()
                if self._changed or self._preparation or (wait is not None and wait <= 0):
                    return True
                self._wakeup.wait(wait)
            return False

    def _make_preparation(self) -> bool:
        """Make the read that `prepare` has asked for, and return whether there was one."""
        with self._wakeup:
            step = self._preparation
            self._preparation = None
        if step:
            try:
                self.call(step)
            except AgentError:
                pass  # The pass reads again, and reports the failure.
            except Exception:
                LOG.exception("%s: Reading ahead failed unexpectedly", self._publisher.name)
        return step is not None

    def _attempt(self, after_failure: bool, count_pass: Callable[[str, bool, float], None]) -> None:
        with self._wakeup:
            self._wait_while_held()
            changed, self._changed = self._changed, False
            self._preparation = None
            now = time.monotonic()
            due = self._check_at is not None and self._check_at <= now
            # Write a change first, from the cached state. A check that is due follows at once.
            check = after_failure or (due and not changed)
            is_starting = now < self._start_ends_at
            if check:
                self._check_at = None
            elif self._check_at is None and not is_starting:
                self._check_at = now + _CHECK_DELAY
            if self._stopping:
                return
            self._is_passing = True

        def step() -> Verdict:
            if check:
                self._publisher.refresh()
                with self._wakeup:  # What it has read may be a request for a fence.
                    self._wait_while_held()
            return self._background_pass(self._publisher)

        worked, made = False, self._changes_made()
        try:
            verdict = self.call(step)
            self._log(verdict)
            if is_starting and self._changes_made() != made:
                self._check_within(_CHECK_DELAY)
            self._check_within(self._recheck_in())
            worked = True
            return
        except AgentError as error:
            failure = error
        except Exception as error:
            self._log(Verdict(False, "Unexpected", repr(error)), trace=True)
            raise
        finally:
            self._start_ends_at = min(self._start_ends_at, time.monotonic() + _CHECK_DELAY)
            count_pass(self._publisher.name, worked, time.monotonic() - now)
            with self._wakeup:
                self._is_passing = False
                self._wakeup.notify_all()
        self._log(Verdict.from_error(failure))
        if isinstance(failure, Unreachable) and failure.retry_after:
            with self._wakeup:  # Not even a new snapshot cuts this short.
                asked = failure.retry_after * random.uniform(1, 1.5)
                self._wakeup.wait_for(lambda: self._stopping, asked)
        raise failure

    def _wait_while_held(self) -> None:
        """The caller holds the condition. A hold that is renewed meanwhile makes it no longer."""
        left = self._held_until - time.monotonic()
        self._wakeup.wait_for(lambda: self._held_until <= time.monotonic(), max(left, 0))

    def _check_within(self, seconds: float | None) -> None:
        with self._wakeup:
            if seconds is not None and self._check_at is None:
                self._check_at = time.monotonic() + seconds

    def _log(self, verdict: Verdict, trace: bool = False) -> None:
        """Log a fault once when it begins and once when it ends, however long it lasts."""
        if verdict != self._last_verdict:
            is_expected = verdict.ok or verdict.reason == Reason.WAITING_FOR_NOVA
            level = logging.INFO if is_expected else logging.WARNING
            LOG.log(level, "%s: %s", self._publisher.name, verdict.message, exc_info=trace)
        self._last_verdict = verdict

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        """Return the retry delay. It is short for an outage, and long if a person must act."""
        longest = self._interval()
        if state.outcome and isinstance(state.outcome.exception(), Unreachable):
            self._warm_at = time.monotonic() + WARM_UP_SECONDS
        if time.monotonic() < self._warm_at:
            longest = min(longest, _LONGEST_OUTAGE_BACKOFF)
        return tenacity.wait_random_exponential(0.25, max=longest, min=0.05)(state)

    def _pause(self, seconds: float) -> None:
        """Wait before the next attempt. A new snapshot or a resync ends the pause early."""
        with self._wakeup:
            self._check_at = None
            self._wakeup.wait_for(
                lambda: self._stopping or self._changed or self._check_at is not None, seconds
            )
