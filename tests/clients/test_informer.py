import threading
import time
from types import SimpleNamespace

import pytest

from node_agent.clients import informer
from node_agent.model.errors import BadInput, Unreachable


def test_a_refusal_is_retried_as_soon_as_an_outage_while_the_server_warms_up(monkeypatch):
    outage_ends, asked_at = 100, []
    clock = SimpleNamespace(now=1.0)
    own_thread = threading.current_thread()

    def sleep(seconds):
        if threading.current_thread() is own_thread:
            clock.now += seconds
        else:  # Another test's informer is still running.
            time.sleep(seconds)

    def pages(*_):
        asked_at.append(clock.now)
        if clock.now > 2000:
            raise KeyboardInterrupt
        raise (Unreachable if clock.now < outage_ends else BadInput)("Refused", "No", "")

    fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(informer, "time", fake_time)
    monkeypatch.setattr(informer, "random", SimpleNamespace(uniform=max))
    monkeypatch.setattr(informer, "spawn", lambda _, run: run())
    watch = informer.Informer(SimpleNamespace(pages=pages), str, (None,), dict, lambda: None)
    with pytest.raises(KeyboardInterrupt):
        watch.start("test")
    first, second, third = [each for each in asked_at if each >= outage_ends][:3]
    assert (second - first, third - second) == (20, 20)
    assert asked_at[-1] - asked_at[-2] == 300
