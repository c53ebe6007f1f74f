"""Each takes any bytes, and may raise only what its caller in the agent handles."""

import contextlib
import functools
import gzip
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lab import faults, fleets, guests, hosts, paths
from lab.agent import settings_of
from node_agent.agent.builder import SnapshotBuilder
from node_agent.documents import to_json
from node_agent.features.fabric import board_files, fmpm_documents, state
from node_agent.features.fabric.model import Board, FabricView
from node_agent.features.fabric.policy import report as fabric_report
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fleet import explain, preflight, reader
from node_agent.features.fleet.policy import counts
from node_agent.features.fleet.policy.request import Flavor
from node_agent.features.fleet.policy.rollout import planner as rollout_planner
from node_agent.features.fleet.status import describe_mobility
from node_agent.features.koordinator import policy
from node_agent.features.kubelet.policy import scoring
from node_agent.features.layout import layout_file
from node_agent.host import dcgm, kernel_messages, topo_matrix
from node_agent.host.archive import load_archive
from node_agent.host.functions import read_functions
from node_agent.host.libvirt import documents
from node_agent.host.nova.source import NovaSource
from node_agent.host.scan import scan
from node_agent.host.sysroot import Sysroot, open_sysroot
from node_agent.host.vendor import document as vendor_document
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.vendor import VendorReading
from node_agent.objects import list_file
from node_agent.policy import describe, leases
from node_agent.policy.classify import GpuRules
from node_agent.policy.health import annotation
from node_agent.state.record import State
from node_agent.state.store import DiskStore, MemoryStore, Store

_CARD = "0000:17:00.0"
_ATTRIBUTES = (
    *("class", "vendor", "numa_node", "sriov_totalvfs", "sriov_vf_device", "config"),
    *("current_link_width", "aer_dev_fatal", "nvidia/creatable_vgpu_types"),
    *(
        f"mdev_supported_types/nvidia-230/{n}"
        for n in ("name", "description", "available_instances")
    ),
)


@dataclass(frozen=True)
class Target:
    run: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]


class _Bench:
    """A small host, and a place for the input."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="node-agent-fuzz-")
        self.folder = Path(self._scratch.name)
        self.sysfs = hosts.empty_server(self.folder / "host")
        hosts.add_t4(self.sysfs, _CARD)
        hosts.add_a2(self.sysfs, "0000:3b:00.0", vfs=2)
        faults.count_errors(self.sysfs, _CARD)
        self.sysfs.add_vendor_vfio(_CARD, hosts.L40S_TYPES)
        self.sysfs.write(_CARD, sriov_totalvfs=0, sriov_vf_device="1eb8", current_link_width=8)
        self.root = open_sysroot(str(self.sysfs.root))
        self.hardware = scan(self.root, GpuRules())
        self.functions = read_functions(self.root, self.hardware)
        self.settings = settings_of(self.file(b""))

    def file(self, data: bytes, name: str = "input") -> str:
        (self.folder / name).write_bytes(data)
        return str(self.folder / name)

    def evaluate(self, host: Host, store: Store | None = None) -> None:
        builder = SnapshotBuilder(lambda: self.settings)
        snapshot = builder.build(builder.record(store or MemoryStore(State("/")), lambda _: host))
        documents = [
            [*describe.gpu_devices(host, snapshot.health).values()],
            describe.details(snapshot),
            describe_mobility(self.settings, snapshot),
            policy.wanted(snapshot, [], "").devices,
        ]
        json.dumps(to_json(documents), allow_nan=False)


_bench = functools.cache(_Bench)


def _own_configuration(data: bytes) -> None:
    with contextlib.suppress(AgentError):
        settings_of(_bench().file(data))


def _nova_configuration(data: bytes) -> None:
    bench = _bench()
    nova = NovaSource().read([bench.file(data)])
    bench.evaluate(Host(bench.hardware, nova=nova, functions=bench.functions))


def _evaluate_sysroot(root: Sysroot) -> None:
    _bench().evaluate(Host(scan(root, GpuRules())))


def _sysfs(data: bytes) -> None:
    path = _bench().sysfs.path(_CARD) / _ATTRIBUTES[sum(data[:1]) % len(_ATTRIBUTES)]
    before = path.read_bytes()
    try:
        path.write_bytes(data[1:])
        _evaluate_sysroot(_bench().root)
    finally:
        path.write_bytes(before)


def _capture(data: bytes) -> None:
    with contextlib.suppress(AgentError):
        _evaluate_sysroot(load_archive(_bench().file(data)))


def _libvirt(data: bytes) -> None:
    text = data.decode(errors="replace")
    parsers = (
        *(lambda xml: documents.parse_guest([xml], True), documents.parse_node_device),
        *(documents.parse_cells, documents.parse_host_kind, documents.parse_domain_capabilities),
    )
    for parse in parsers:
        with contextlib.suppress(ValueError):
            parse(text)


_FLAVOR = Flavor({"resources:VGPU": "1", "pci_passthrough:alias": "a:1", "hw:numa_nodes": "1"})


def _fleet(data: bytes) -> None:
    with contextlib.suppress(AgentError):
        objects = list_file.read(_bench().file(data))
        fleet = reader.parse(objects, reader.everyone, lambda each: leases.has_expired(each, 0))
        json.dumps(counts.count(fleet.hosts.values()))
        json.dumps(to_json(explain.explain(_FLAVOR, fleet)))
        json.dumps(to_json(rollout_planner.plan(fleet.hosts, fleet.hosts.values(), None)))
        json.dumps(to_json(preflight.document(preflight.plan(["s"], fleet))))


def _vendor_file(data: bytes) -> None:
    try:
        devices = vendor_document.parse("input", data)
    except ValueError:
        return
    _bench().evaluate(Host(_bench().hardware, vendor=VendorReading(devices)))


def _nvlink(data: bytes) -> None:
    _bench().evaluate(Host(_bench().hardware, saved_links=topo_matrix.read(_bench().file(data))))


def _state(data: bytes) -> None:
    bench = _bench()
    bench.file(data, "state.json")
    with contextlib.suppress(AgentError):
        bench.evaluate(Host(bench.hardware), DiskStore(str(bench.folder), "/").copy_for_dry_run())


def _dcgm(data: bytes) -> None:
    with contextlib.suppress(dcgm.UselessPageError):
        dcgm.parse(data.decode(errors="replace"), 0, _bench().root)


def _layout(data: bytes) -> None:
    with contextlib.suppress(AgentError):
        layout_file.parse("layout.yaml", data)


def _fmpm(data: bytes) -> None:
    for parse in (fmpm_documents.parse_listing, fmpm_documents.parse_failed):
        with contextlib.suppress(ValueError):
            parse(data.decode(errors="replace"))


def _fabric_state(data: bytes) -> None:
    for name in (state.LEDGER_FILE, state.BOARD_FILE):
        _bench().file(data, name)
    files = state.FabricFiles(str(_bench().folder))
    with contextlib.suppress(AgentError):
        view = FabricView(files.board() or Board(), files.ledger().claims, None)
        json.dumps(to_json(fabric_report.partitions(view, Facts({}))))


def _seeds(*texts: str) -> Callable[[], list[bytes]]:
    return lambda: [text.encode() for text in texts]


def _fleet_seed() -> list[bytes]:
    card = fleets.vgpu_card({"a": 2, "b": 1}, layouts=[{"types": [t], "room": 2} for t in "ab"])
    instances = [fleets.guest("g", "a"), fleets.guest("h", "whole")]
    items = [
        fleets.hypervisor("s", guests=instances),
        fleets.hypervisor("d", [card, fleets.whole_card()], capacity=(4, 4096)),
    ]
    return [json.dumps({"items": items}, separators=(",", ":")).encode()]


TARGETS = {
    "configuration": Target(
        _own_configuration,
        _seeds(
            "[health]\nmax_fenced = 50%\nignored_xids = 1,2\ndcgm_url = http://h:1/m\n"
            "[api]\nlisten = [::1]:9\n[lifecycle]\nexpected_numa_nodes = 17:00.0=1\n"
            "[discovery]\ninterval = 5\nmodel_traits = 10de:2684=CUSTOM_X\nsysroot = $state_path\n"
        ),
    ),
    "nova": Target(
        _nova_configuration,
        _seeds(
            '[pci]\nreport_in_placement = true\ndevice_spec = [{"address": "*:3b:00.*", "traits": '
            '"a,b", "managed": "no"}, {"address": {"bus": "1[0-9]"}, "vendor_id": "10de"}]\n'
            'alias = {"name": "a", "vendor_id": "10de", "product_id": "1eb8"}\n[devices]\n'
            "enabled_mdev_types = nvidia-230,x\n[mdev_x]\ndevice_addresses = 0000:3b:00.4\n"
            "max_instances = 2\nmdev_class = CUSTOM_X\n"
        ),
    ),
    "sysfs": Target(
        _sysfs,
        lambda: [
            bytes([index]) + (_bench().sysfs.path(_CARD) / name).read_bytes()
            for index, name in enumerate(_ATTRIBUTES)
        ],
    ),
    "capture": Target(
        _capture,
        lambda: [
            raw := (paths.TEST_DATA / "capture-v1.tar.gz").read_bytes(),
            gzip.decompress(raw)[:8192],
        ],
    ),
    "libvirt": Target(
        _libvirt,
        lambda: _seeds(
            guests.domain("g", _CARD, hosts.MDEV), *guests.node_devices(_bench().sysfs)[-5:]
        )(),
    ),
    "kernel-log": Target(
        lambda data: kernel_messages.parse(data.decode(errors="replace"), 0, 1.0),
        _seeds(
            "4,1,2,-;NVRM: Xid (PCI:0000:17:00): 149, NETIR Fatal XC0",
            "[1.0] pcieport 0000:16:02.0: AER: Uncorrected (Fatal) error received: 0000:17:00.0",
            "<4>[    1.000000] pcieport 0000:16:02.0: DPC: containment event, status:0x000d",
            "4,1,2,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30",
            "4,1,2,-;amdgpu 0000:17:00.0: amdgpu: {1}2 new uncorrectable hardware errors",
        ),
    ),
    "dcgm": Target(
        _dcgm,
        _seeds('DCGM_FI_DEV_GPU_TEMP{UUID="a\\"",pci_bus_id="00000000:17:00.0"} 3e1 1700000000000'),
    ),
    "annotation": Target(
        lambda data: annotation.parse(data.decode(errors="replace")), _seeds('{"17:00.0": ["x"]}')
    ),
    "vendor-file": Target(
        _vendor_file, lambda: [(paths.TEST_DATA / "vendor-file.json").read_bytes()]
    ),
    "nvlink": Target(_nvlink, _seeds("\t\x1b[4mGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n")),
    "fmpm": Target(
        _fmpm,
        _seeds(
            '{"numPartitions": 1, "partitionInfo": [{"partitionId": 1, "isActive": 0, '
            '"numGpus": 1, "gpuInfo": [{"physicalId": 1, "pciBusId": "00000000:07:00.0"}]}]}',
            '{"numGpus": 1, "gpuInfo": [{"pciBusId": ""}], "numSwitches": 0, "switchInfo": []}',
        ),
    ),
    "module-ids": Target(
        lambda data: board_files.read_modules(_bench().file(data)),
        _seeds(
            '{"0000:53:00.0": 7, "64:00.0": "5"}',
            '<nvidia_smi_log><gpu id="00000000:53:00.0"><gpu_module_id>4</gpu_module_id>'
            "<pci><pci_device_id>233010DE</pci_device_id></pci></gpu></nvidia_smi_log>",
        ),
    ),
    "fabric-state": Target(
        _fabric_state, lambda: list(map(Path.read_bytes, paths.TEST_DATA.glob("fabric*")))
    ),
    "node-annotation": Target(
        lambda data: scoring.scores({"n": scoring.parse(data.decode(errors="replace"))}, 2),
        _seeds('{"version": 1, "free": ["a", "b"], "bestScores": [0, 50], "singleLoss": [50, 50]}'),
    ),
    "layout": Target(
        _layout,
        _seeds(
            "version: 1\nlayouts:\n  a:\n  - &e {id: 10de:25b6, vgpu: {A2-4Q: 2}, vfs: 16}\n"
            "  - {<<: *e, address: [17:00.0], mig: {1c.2g.10gb: 2}}\n",
            "version: v1\nmig-configs:\n  a:\n  - {device-filter: '0x233010DE', devices: [0], "
            "mig-enabled: true, mig-devices: {1g.5gb+me: 1}}\n",
        ),
    ),
    "fleet": Target(_fleet, _fleet_seed),
    "state": Target(
        _state, lambda: [path.read_bytes() for path in sorted(paths.TEST_DATA.glob("state-*"))]
    ),
}
