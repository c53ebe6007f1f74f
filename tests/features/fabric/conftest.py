import io
import json
import shutil

import pytest

from lab import faults, guests
from lab.agent import Agent
from lab.fabric.boards import Hgx


class Bench:
    def __init__(self, cli, monkeypatch, host, folder, model="h200", ids=""):
        self.board = Hgx(host, folder / "board", model, ids)
        self.agent = Agent(folder / "agent", "hv", host.root, None, None)
        self.agent.configure(fabric=self.board.settings)
        self.agent.set_guests()
        self._cli, self._monkeypatch = cli, monkeypatch
        faults.boot(host)

    def __call__(self, *arguments):
        return self._cli("--config-file", self.agent.config, *arguments)

    def json(self, *arguments):
        done = self("fabric", *arguments, "--format", "json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    def refusal(self, *arguments, status=1):
        done = self("fabric", *arguments)
        assert done.status == status, done
        return done.err

    def partitions(self):
        return {each["partitionId"]: each for each in self.json("list")["partitions"]}

    def guest(self, name, partition, running=True):
        return guests.domain(name, *self.board.gpus(partition), running=running)

    def hook(self, operation, domain):
        self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(domain.encode())))
        done = self("fabric", "hook", "guest", operation, "begin", "-")
        assert done.out == ""
        return done

    def lose_state(self):
        shutil.rmtree(self.agent.state_path)


@pytest.fixture
def make(cli, monkeypatch, host, tmp_path):
    return lambda *arguments: Bench(cli, monkeypatch, host, tmp_path, *arguments)


@pytest.fixture
def bench(make):
    return make()
