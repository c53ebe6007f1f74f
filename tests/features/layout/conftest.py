import contextlib
import json
from pathlib import Path

import pytest

from lab.agent import Agent, in_process
from lab.nvidia import nvml
from lab.nvidia.driver import Driver
from lab.played_nova import PlayedNova
from lab.restart_command import RestartCommand
from node_agent.agent import fencing
from node_agent.agent.routes import Arguments
from node_agent.policy import leases

GPU = "0000:17:00.0"
PLACE = leases.path("default") + "/node-agent.nova-restart.0"
WHOLE_T4 = "CUSTOM_PCI_10DE_1EB8"


class Site:
    """A host with NVIDIA's stand-ins, and an agent that runs in this process."""

    def __init__(self, agent, driver, cli):
        self.agent, self.driver, self._cli = agent, driver, cli
        self.file = Path(agent.config).with_name("layout.yaml")
        agent.configure(layout={"file": self.file, **driver.options})
        agent.configure(lifecycle={"device_timeout": 3})
        agent.set_guests()
        self.want()

    def want(self, *entries):
        self.file.write_text(f"version: 1\nlayouts:\n  main: [{', '.join(entries)}]\n")

    def run(self, *arguments):
        self.driver.settle()
        done = self._cli("--config-file", self.agent.config, *arguments)
        self.driver.settle()
        return done

    def json(self, *arguments, status=0):
        done = self.run(*arguments, "--format", "json")
        assert done.status == status, done.err
        return json.loads(done.out)

    def apply(self, *entries, status=0, flags=()):
        if entries:
            self.want(*entries)
        self.result = self.json("layout", "apply", *flags, status=status)
        return [each["action"] for each in self.result["changes"]]

    @property
    def errors(self):
        return " ".join(each["message"] for each in self.result["errors"])

    def cards(self):
        shown = json.loads(self.run("layout", "show", "--format", "json").out)
        return {each["pciAddress"]: each for each in shown["cards"]}

    def states(self):
        return {address: each["state"] for address, each in self.cards().items()}

    def fences(self):
        with contextlib.closing(in_process(self.agent.config)) as agent:
            found = fencing.fences.run(agent, Arguments()).fences
        return {each.pci_address: each.reason for each in found if "layout" in each.sources}

    def mdevs(self):
        folder = self.driver.host.root / "sys/bus/mdev/devices"
        return {each.name: each.resolve().parent.name for each in folder.glob("*")}


class NovaHost:
    """A host with Nova's root provider, on which `report` does what a start of Nova does."""

    def __init__(self, site, placement, name, folder):
        self.site, self.placement, self.name = site, placement, name
        self.folder = folder / "nova.conf.d"
        self.conf = self.folder / "gpu.conf"
        self.folder.mkdir()
        (self.folder / "00-nova.conf").write_text(f"[DEFAULT]\nlog_file = {folder}/nova.log\n")
        self.log = folder / "nova.log"
        self.was_open = []
        """Whether a build could have been scheduled, at each restart."""
        self._nova = PlayedNova(placement, name, site.driver.host, self.conf)
        self.is_open, self.on_sale = self._nova.is_open, self._nova.on_sale
        site.agent.configure(placement={"owner": "nova"}, nova={"config_files": self.folder})

    def report(self):
        self.was_open.append(self.is_open())
        self._nova.start()

    def by_hand(self):
        """Do what the manual tells a site that restarts Nova itself."""
        assert self.site.run("generate", "nova-conf", "--output", self.conf).status == 0
        self.report()
        self.site.json("sync")

    def problems(self):
        found = json.loads(self.site.run("doctor", "--format", "json").out)["findings"]
        # The test driver of libvirt lists none of these cards.
        found = [f for f in found if f["severity"] != "info" and f["code"] != "LIBVIRT_DIFFERS"]
        return [(finding["code"], finding["device"]) for finding in found]

    def message(self, card=GPU):
        return self.site.cards()[card]["message"]


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("mig"):
        real = pytest.param("real-nvidia-smi", marks=pytest.mark.slow)
        metafunc.parametrize("driver", ["stand-in", real], indirect=True)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return nvml.build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(host, request):
    is_real = getattr(request, "param", None) == "real-nvidia-smi"
    with Driver(host, request.getfixturevalue("nvml_library") if is_real else None) as running:
        yield running


@pytest.fixture
def site(driver, cli, tmp_path):
    return Site(Agent(tmp_path / "agent", "hv", driver.host.root, None, None), driver, cli)


@pytest.fixture
def in_cloud(cloud, driver, cli, name, tmp_path):
    return Site(cloud.enrol(tmp_path / "agent", name, driver.host.root), driver, cli)


@pytest.fixture
def nova_host(in_cloud, placement, name, tmp_path):
    return NovaHost(in_cloud, placement, name, tmp_path)


@pytest.fixture
def command(nova_host, kubernetes):
    """The agent restarts Nova, with a T4 that is passed through at first."""
    site = nova_host.site
    with RestartCommand(nova_host.report) as running:
        options = {"managed_file": nova_host.conf, "restart_command": running.line}
        site.agent.configure(nova=options | {"restart_timeout": 60, "max_restarts": 1})
        site.driver.add(GPU, "T4")
        site.apply("{passthrough: true}")
        assert (running.count, nova_host.on_sale()) == (1, {WHOLE_T4})
        yield running
    if kubernetes.answers(PLACE):
        kubernetes.call("DELETE", PLACE)
