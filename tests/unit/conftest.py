import json
import logging
from types import SimpleNamespace

import pytest

from lab import faults
from lab.inifile import write_ini
from lab.sysfs import Sysfs
from node_agent.agent import survey
from node_agent.agent.builder import SnapshotBuilder
from node_agent.cmd.main import main
from node_agent.conf import loader
from node_agent.model.pci import PciAddress
from node_agent.policy.health import manual
from node_agent.state.store import DiskStore


@pytest.fixture
def cli(capsys):
    """The real entry point, in this process."""

    def run(*arguments):
        root = logging.getLogger()
        handlers, root.handlers = root.handlers, []
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        finally:
            root.handlers = handlers
            logging.captureWarnings(False)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def discover(cli, tmp_path):
    def run(sysroot, config=""):
        (tmp_path / "discover.conf").write_text(config)
        done = cli(
            *("--config-file", tmp_path / "discover.conf", "discover", "--format", "json"),
            *("--sysroot", sysroot.root if isinstance(sysroot, Sysfs) else sysroot),
        )
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


class Looks:
    """The agent's looks at a built host, each as after a restart, on a clock of the test's."""

    def __init__(self, host, folder):
        self.now = 1_800_000_000.0
        self.store = DiskStore(folder / "state", str(host.root))
        self._host = host
        self._config = folder / "looks.conf"
        self.configure()

    def configure(self, **health):
        write_ini(self._config, {"health": health})
        self.conf = loader.load(loader.Sources([str(self._config)], sysroot=str(self._host.root)))

    def __call__(self, after=0, annotation=None, order=None):
        self.now += after
        builder = SnapshotBuilder(self.conf, self.store, clock=lambda: self.now)
        self.health = builder.decide(survey.reader(self.conf), annotation, order).health
        return self

    def unfence(self, address):
        def order(state, _):
            card = state.history.card(PciAddress.parse(address))
            return manual.unfence(state.history, card, card.faults)

        return self(order=order)

    @property
    def faults(self):
        return {
            str(address): f"{gpu.health} {gpu.reason}"
            for address, gpu in self.health.gpus.items()
            if gpu.health != "Healthy"
        }

    @property
    def fenced(self):
        return {str(address) for address in self.health.fenced}


@pytest.fixture
def look(mixed, tmp_path):
    faults.boot(mixed)
    return Looks(mixed, tmp_path)()
