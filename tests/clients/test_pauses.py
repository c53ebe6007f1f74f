"""Which answers make the next routine request wait, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from node_agent.clients import pace


@pytest.mark.parametrize(
    ("answers", "pause"),
    [
        pytest.param([0.9, 0.9], 0, id="quick answers"),
        pytest.param([2.5], 0, id="one that needed a token"),
        pytest.param([2.5, 0.1, 2.5], 0, id="a token now and then"),
        pytest.param([1.5, 1.5], 30, id="two slow answers in a row"),
        pytest.param([3.5], 30, id="one that no token explains"),
        pytest.param([5], 60, id="a first request that times out"),
        pytest.param([5, 0.1], 0, id="the queue has gone"),
    ],
)
def test_the_longest_pause_follows_the_last_answers(monkeypatch, answers, pause):
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(pace, "time", clock)
    monkeypatch.setattr(pace.random, "random", lambda: 1.0)
    paced = pace.Pace(lambda: 300)
    for seconds in answers:
        with paced.request():
            clock.sleep(seconds)
    with paced.giving_way(unless=lambda: False):
        assert clock.monotonic() - sum(answers) == pytest.approx(pause)
