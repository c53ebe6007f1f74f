"""One more host, whose bare card becomes vGPUs in Placement, and does so again after a reboot."""

from pathlib import Path

from lab import hosts
from lab.cloud import Cloud
from lab.demo.show import heading, run
from lab.nvidia.driver import Driver

_NAME = "hv-bare"
_LAYOUT = "version: 1\nlayouts:\n  vdi:\n    - {model: A2, vgpu: A2-4Q}\n"


def demonstrate(cloud: Cloud, folder: Path) -> None:
    heading("A host with a bare A2 gets a layout. NVIDIA's driver and programs are stand-ins")
    print(_LAYOUT, end="")
    (folder / "layout.yaml").write_text(_LAYOUT)
    with Driver(hosts.empty_server(folder / _NAME)) as driver:
        driver.add("0000:17:00.0", "A2")
        agent = cloud.enrol(folder / f"{_NAME}-agent", _NAME, driver.host.root)
        agent.configure(layout={"file": folder / "layout.yaml", **driver.options})
        agent.set_guests()
        run(agent, "layout", "show")
        run(agent, "layout", "apply")
        found = cloud.placement.candidates(_NAME, "VGPU:1")
        print(f"\nPlacement's candidates for one vGPU: {', '.join(found)}")
        heading("It reboots, which takes away the VFs and the vGPUs")
        driver.reboot()
        run(agent, "layout", "apply", "--boot")
