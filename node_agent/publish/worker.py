"""Runs one publisher on a thread of its own, always for the latest snapshot."""

import logging
import random
import threading
import time
from collections.abc import Callable

import tenacity

from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.publish.publisher import Publisher

LOG = logging.getLogger(__name__)

# The check for drift waits this long after a change, to keep out of the way of the next one.
_CHECK_DELAY = 1.0
_LONGEST_OUTAGE_BACKOFF = 20.0


class Worker:
    def __init__(
        self,
        publisher: Publisher,
        is_withdrawn: Callable[[], bool],
        interval: Callable[[], float],
        count_pass: Callable[[str, bool, float], None],
    ) -> None:
        self._publisher = publisher
        self._is_withdrawn = is_withdrawn
        self._interval = interval
        self._count_pass = count_pass
        self._wakeup = threading.Condition()
        self._snapshot: Snapshot | None = None
        self._changed = False
        self._check_at: float | None = None
        self._stopping = False
        self._last_verdict: Verdict | None = None
        self._thread = threading.Thread(target=self._run, name=publisher.name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, snapshot: Snapshot, resync: bool) -> None:
        with self._wakeup:
            self._changed |= snapshot != self._snapshot
            self._snapshot = snapshot
            if resync:
                self._check_at = time.monotonic()
            self._wakeup.notify()

    def nudge(self) -> None:
        """Something other than the snapshot has changed what should be published."""
        with self._wakeup:
            self._changed = True
            self._wakeup.notify()

    def check(self) -> None:
        """The server has changed, and should be read again."""
        with self._wakeup:
            self._check_at = time.monotonic()
            self._wakeup.notify()

    def stop(self, grace: float) -> None:
        """A pass that is cut short is safe: the next start completes it."""
        with self._wakeup:
            self._stopping = True
            self._wakeup.notify()
        if self._thread.is_alive():
            self._thread.join(grace)
        self._publisher.close()

    def _run(self) -> None:
        while self._wait_for_work():
            for attempt in tenacity.Retrying(wait=self._backoff, sleep=self._pause):
                with attempt:
                    self._attempt(after_failure=attempt.retry_state.attempt_number > 1)

    def _wait_for_work(self) -> bool:
        with self._wakeup:
            while not self._stopping:
                wait = None if self._check_at is None else self._check_at - time.monotonic()
                if self._snapshot and (self._changed or (wait is not None and wait <= 0)):
                    return True
                self._wakeup.wait(wait)
            return False

    def _attempt(self, after_failure: bool) -> None:
        with self._wakeup:
            snapshot, changed, self._changed = self._snapshot, self._changed, False
            now = time.monotonic()
            due = self._check_at is not None and self._check_at <= now
            # A change is written first, from what is known. A check that is due follows at once.
            check = after_failure or (due and not changed)
            if check:
                self._check_at = None
            elif self._check_at is None:
                self._check_at = now + _CHECK_DELAY
            if self._stopping or snapshot is None:
                return
        worked = False
        try:
            self._log(self._publish(snapshot, check))
            worked = True
            return
        except AgentError as error:
            failure = error
        except Exception as error:
            self._log(Verdict(False, "Unexpected", repr(error)), trace=True)
            raise
        finally:
            self._count_pass(self._publisher.name, worked, time.monotonic() - now)
        # Inside the except block, oslo.log would append the message a second time.
        self._log(Verdict.from_error(failure))
        if isinstance(failure, Unreachable) and failure.retry_after:
            with self._wakeup:  # Not even a new snapshot cuts this short.
                asked = failure.retry_after * random.uniform(1, 1.5)
                self._wakeup.wait_for(lambda: self._stopping, asked)
        raise failure

    def _publish(self, snapshot: Snapshot, check: bool) -> Verdict:
        if check:
            self._publisher.refresh()
        if self._is_withdrawn():
            self._publisher.withdraw()
            message = "Withdrawn. Nothing is published until `node-agent sync` or a restart."
            return Verdict(False, "Withdrawn", message)
        return self._publisher.publish(snapshot)

    def _log(self, verdict: Verdict, trace: bool = False) -> None:
        """Once when it begins and once when it ends, however long a fault lasts."""
        if verdict != self._last_verdict:
            level = logging.INFO if verdict.ok else logging.WARNING
            LOG.log(level, "%s: %s", self._publisher.name, verdict.message, exc_info=trace)
        self._last_verdict = verdict

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        """A server comes back by itself. A refusal, or a wrong password, waits for a person."""
        longest = self._interval()
        if state.outcome and isinstance(state.outcome.exception(), Unreachable):
            longest = min(longest, _LONGEST_OUTAGE_BACKOFF)
        return tenacity.wait_random_exponential(0.25, max=longest, min=0.05)(state)

    def _pause(self, seconds: float) -> None:
        """A new snapshot or a resync ends the pause early."""
        with self._wakeup:
            self._check_at = None
            self._wakeup.wait_for(
                lambda: self._stopping or self._changed or self._check_at is not None, seconds
            )
