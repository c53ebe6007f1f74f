"""How long `doctor` takes with nova.conf, libvirt and both servers to read."""

import sys
from collections.abc import Iterator
from pathlib import Path

from lab import agent, guests, paths
from lab.bench.report import Figure, ms
from lab.bench.rescan import reference_host
from lab.bench.startup import in_turns
from lab.cloud import running_cloud
from lab.sysfs import Sysfs


def measure(folder: Path) -> Iterator[Figure]:
    name, root = reference_host(folder)
    nova_conf = folder / "nova.conf"
    generated = agent.output("generate", "nova-conf", "--sysroot", root, "--vgpu", "all=A2-4Q")
    nova_conf.write_text(generated + '[pci]\ndevice_spec = {"vendor_id": "8086"}\n')
    uri = guests.driver_uri(folder / "node.xml", guests.node_devices(Sysfs(root)))
    with running_cloud(folder) as cloud:
        host = cloud.enrol(folder / "agent", "bench", root)
        host.configure(nova={"config_files": nova_conf}, libvirt={"uri": uri})
        host.json("sync")
        if skipped := [each for each in host.findings() if each["code"].endswith("NOT_CHECKED")]:
            raise RuntimeError(f"doctor left something out: {skipped}")
        doctor = [str(paths.NODE_AGENT), "--config-file", str(host.config), "doctor"]
        libraries = "import kubernetes, libvirt, openstack, oslo_config.cfg, oslo_log.log"
        seconds, bare = in_turns(doctor, [sys.executable, "-c", libraries])
        baseline = f"{ms(bare)} to import its libraries"
    yield Figure(f"doctor on {name}, start to exit", ms(seconds), baseline, "< 1 s", seconds < 1)
