"""The runner, on a clock that the test moves."""

import math
import threading

import pytest

from lab.stepping import Clock
from node_agent.agent.runner import DONE, Runner
from node_agent.model.errors import Refused


class Bench:
    def __init__(self):
        self.clock = Clock()
        self.clock.now = 0
        self.runner = Runner(self.clock, lambda: 60)
        self.runs, self.reports, self.outcome = [], [], lambda: DONE
        self.controller = self.runner.controller("test", self._run, self._report)

    def _run(self):
        self.runs.append(self.clock.now)
        return self.outcome()

    def _report(self, error, seconds):
        self.reports.append((error.reason, seconds))

    def run_until(self, end):
        while (due := self.runner.run_due()) <= end:
            self.clock.now = due
        self.clock.now = end


def refuse():
    raise Refused("Away", "It is away", "")


@pytest.fixture
def bench():
    return Bench()


def test_it_runs_only_for_new_inputs_and_when_it_has_asked_to(bench):
    for inputs in (1, 1, 2, 2):
        bench.controller.observe(inputs)
        bench.run_until(bench.clock.now + 100)
    assert (bench.runs, bench.runner.run_due()) == ([0, 200], math.inf)
    bench.outcome = lambda: 3600
    bench.controller.wake(after=50)
    bench.run_until(8000)
    assert bench.runs[2:] == [450, 4050, 7650]


def test_a_failing_controller_backs_off_up_to_the_limit_and_a_wake_does_not_hurry_it(bench):
    bench.outcome = refuse
    bench.controller.wake()
    bench.run_until(200)
    bench.controller.wake()
    bench.run_until(250)
    assert bench.runs == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 124, 184, 244]
    assert bench.reports[-1] == ("Away", 244)


def test_new_inputs_end_a_backoff_unless_the_run_has_made_them(bench):
    def change_and_refuse():
        bench.controller.observe(len(bench.runs))
        refuse()

    bench.outcome = change_and_refuse
    bench.controller.wake()
    bench.run_until(3)
    bench.outcome = lambda: DONE
    bench.controller.observe("news")
    bench.run_until(1000)
    assert bench.runs == [0, 0.25, 0.5, 1, 2, 3]


def test_a_bug_is_logged_and_tried_again(bench, caplog):
    bench.outcome = lambda: 1 / 0
    bench.controller.wake()
    bench.run_until(0.3)
    assert [reason for reason, _ in bench.reports] == ["Unexpected"] * 2
    assert "ZeroDivisionError" in caplog.text


def test_a_controller_that_hangs_holds_up_no_other(bench):
    hangs, has_run = threading.Event(), threading.Event()
    bench.runner.controller("hanging", lambda: hangs.wait(30) and DONE).wake()
    bench.outcome = has_run.set
    bench.controller.wake()
    bench.runner.start()
    assert has_run.wait(10)
    bench.runner.stop()
    hangs.set()
