"""Plays what nova-compute reports to Placement when it starts, without the minute that it takes."""

import configparser
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lab.servers.placement import Placement
from lab.sysfs import Sysfs


class PlayedNova:
    """It makes the host's root provider at once, and the GPUs' providers at each `start`."""

    def __init__(self, placement: Placement, name: str, host: Sysfs, gpu_conf: Path) -> None:
        self._placement = placement
        self._name = name
        self._devices = host.root / "sys/bus/pci/devices"
        self._gpu_conf = gpu_conf
        placement.create(name)
        memory = {"total": 1000, "max_unit": 1000, "allocation_ratio": 1.5}
        placement.put(name, "inventories", {"VCPU": {"total": 8}, "MEMORY_MB": memory})

    def start(self) -> None:
        text = self._gpu_conf.read_text() if self._gpu_conf.exists() else ""
        self._report_mdevs(text)
        self._report_pci_devices(text)

    def is_open(self) -> bool:
        """Whether a build could be scheduled on the host."""
        return bool(self._placement.candidates(self._name, "MEMORY_MB:1"))

    def on_sale(self) -> set[str]:
        """The classes of which a flavor could get a device."""
        kinds = {kind for stock in self._placement.totals(self._name).values() for kind in stock}
        kinds -= {"VCPU", "MEMORY_MB"}
        return {kind for kind in kinds if self._placement.candidates(self._name, f"{kind}:1")}

    def _report_mdevs(self, text: str) -> None:
        options = configparser.ConfigParser(strict=False)
        options.read_string(text)
        for section in (s for s in options.values() if s.name.startswith("mdev_")):
            for parent in section["device_addresses"].split(","):
                kind = self._devices / parent / "mdev_supported_types" / section.name[5:]
                total = len([*kind.glob("devices/*")])
                total += sum(int(file.read_text()) for file in kind.glob("available_instances"))
                if kind.exists():
                    provider = "pci_" + re.sub(r"\W", "_", parent)
                    self._set(provider, section.get("mdev_class", "VGPU"), total)

    def _report_pci_devices(self, text: str) -> None:
        matched = Counter[tuple[str, str]]()
        for spec in map(json.loads, re.findall("device_spec = (.*)", text)):
            address = spec["address"]
            bus = address["bus"] if isinstance(address, dict) else address[5:7]
            default = f"CUSTOM_PCI_{spec['vendor_id']}_{spec['product_id']}".upper()
            matched[f"0000:{bus.upper()}:00.0", spec.get("resource_class", default)] += 1
        for provider in self._placement.totals(self._name):
            if provider.startswith("0000") and provider not in dict(matched.keys()):
                self._set(provider, "", 0)
        traits = ["COMPUTE_MANAGED_PCI_DEVICE", *["HW_PCI_ONE_TIME_USE"] * ("one_time_use" in text)]
        for (provider, kind), total in matched.items():
            self._set(provider, kind, total, traits)

    def _set(self, suffix: str, kind: str, total: int, traits: Iterable[str] = ()) -> None:
        placement, provider = self._placement, f"{self._name}_{suffix}"
        if not placement.find(provider):
            if total:
                placement.create(provider, self._name, traits, **{kind: total})
        elif not total:
            placement.call("DELETE", placement.path(provider))
        elif placement.totals(self._name).get(suffix) != {kind: total}:
            if kind != "VGPU":
                placement.call("PUT", f"/resource_classes/{kind}")
            placement.put(provider, "inventories", {kind: {"total": total}})
