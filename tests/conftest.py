import contextlib
import gc
import itertools
import json
import logging
from types import SimpleNamespace

import hypothesis
import pytest

import lab.agent
from lab import faults, hosts, paths
from lab.agent import settings_of
from lab.cloud import running_cloud
from lab.inifile import write_ini
from lab.launcher import Launcher
from lab.servers.exporter import Exporter
from lab.servers.kubernetes import CRDS
from lab.servers.libvirtd import Libvirtd
from lab.servers.placement import OldPlacement
from lab.servers.proxy import Proxy
from lab.sysfs import Sysfs
from lab.waiting import until
from node_agent.agent.builder import SnapshotBuilder
from node_agent.agent.sources import Sources
from node_agent.model.hypervisor import DEPLOYED_GROUP
from node_agent.model.pci import PciAddress
from node_agent.policy.health import manual
from node_agent.service import main
from node_agent.state.store import DiskStore

_numbers = itertools.count(1)
_SERVERS = {"cloud", "own_cloud", "cluster", "old_placement", "libvirtd"}
_END_TO_END = paths.PROJECT / "tests/agent/test_service.py"
"""The one file of the quick tests that runs the service against real servers."""

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        needs_server = not _SERVERS.isdisjoint(item.fixturenames) and item.path != _END_TO_END
        if needs_server or item.path.is_relative_to(paths.PROJECT / "tests/system"):
            item.add_marker("slow")
        if "started_nova" in item.fixturenames:  # It takes a minute to start, so one worker has it.
            item.add_marker(pytest.mark.xdist_group("nova"))
    gc.freeze()  # Else each full collection goes through every test and every library.


@pytest.fixture(scope="session", autouse=True)
def quick_commands():
    with Launcher() as lab.agent.launcher:
        yield


@pytest.fixture
def real_program(monkeypatch):
    """For a test that looks at the program's start or its memory, which a fork would distort."""
    monkeypatch.setattr(lab.agent, "launcher", None)


@pytest.fixture
def shared():
    """Recordings of real servers and deployed schemas, which are not the project's to ship."""
    if not paths.SHARED.is_dir():
        pytest.skip(f"{paths.SHARED} is absent, and with it the recordings of real servers")
    return paths.SHARED


@pytest.fixture
def host(tmp_path):
    return hosts.empty_server(tmp_path / "host")


@pytest.fixture
def mixed(tmp_path):
    return hosts.mixed_server(tmp_path / "mixed")


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    """Real servers, shared by the whole run. One that is missing is a failure."""
    with running_cloud(tmp_path_factory.mktemp("cloud")) as running:
        yield running


@pytest.fixture
def own_cloud(tmp_path):
    """Servers that have no other test's hosts, for a test that asks about the whole fleet."""
    with running_cloud(tmp_path / "cloud") as running:
        yield running


@pytest.fixture(scope="session")
def old_placement(tmp_path_factory):
    with OldPlacement(tmp_path_factory.mktemp("old-placement")) as running:
        yield running


@pytest.fixture(scope="session")
def libvirtd():
    with Libvirtd() as running:
        yield running


@pytest.fixture
def kubernetes(cloud):
    return cloud.kubernetes


@pytest.fixture
def placement(cloud):
    return cloud.placement


@pytest.fixture
def name():
    return f"hv{next(_numbers)}"


@pytest.fixture
def agent(cloud, mixed, name, tmp_path):
    """For the mixed host, and owning its tree."""
    return cloud.enrol(tmp_path / "agent", name, mixed.root)


@pytest.fixture
def beside_nova(agent):
    agent.configure(placement={"owner": "nova"})
    return agent


@pytest.fixture
def proxy(agent, placement):
    with Proxy(placement) as running:
        agent.configure(placement={"endpoint": running.url})
        yield running


@pytest.fixture
def deployed(shared, kubernetes, name):
    """The unpatched kvm.cloud.sap CRD beside the project's own, with this host in it."""
    kubernetes.install((shared / "schemas/kvm.cloud.sap_hypervisors.yaml").read_text())
    kubernetes.create_hypervisor(name, DEPLOYED_GROUP)
    yield kubernetes.path(name, DEPLOYED_GROUP)
    kubernetes.call("DELETE", f"{CRDS}/hypervisors.{DEPLOYED_GROUP}")
    until(lambda: not kubernetes.answers(f"{CRDS}/hypervisors.{DEPLOYED_GROUP}"))
    until(lambda: not kubernetes.answers(f"/openapi/v3/apis/{DEPLOYED_GROUP}/v1"))


@pytest.fixture
def remove_for_good(agent, mixed):
    def remove(*addresses):
        for address in addresses:
            mixed.remove(address)
        return [agent.json("forget", address) for address in addresses][-1]

    return remove


@pytest.fixture
def exporter():
    with Exporter() as running:
        yield running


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


class Scans:
    """The agent's scans of a built host, each as after a restart, on a clock of the test's."""

    def __init__(self, host, folder):
        self.now = 1_800_000_000.0
        self.store = DiskStore(folder / "state", str(host.root))
        self._host = host
        self._config = folder / "scans.conf"
        self.configure()

    def configure(self, **health):
        write_ini(self._config, {"health": health})
        self.settings = settings_of(self._config, self._host.root)

    def __call__(self, after=0, annotation=None, change=None, read=None):
        self.now += after
        builder = SnapshotBuilder(lambda: self.settings, clock=lambda: self.now)
        self.health = builder.build(
            builder.record(self.store, lambda _: (read or self.read)(), annotation, change)
        ).health
        return self

    def read(self):
        with contextlib.closing(Sources(lambda: self.settings, (), keeps_copies=False)) as sources:
            return sources.read(sources.scrape())

    def clear_faults(self, address):
        def change(state, _):
            card = state.history.card(PciAddress.parse(address))
            return manual.clear_faults(state.history, card.address, card.faults)

        return self(change=change)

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
def scan(mixed, tmp_path):
    faults.boot(mixed)
    return Scans(mixed, tmp_path)()
