"""The [discovery] group."""

import re

from node_agent.conf.group import Group, integer, items, seconds, text
from node_agent.conf.types import Parsed
from node_agent.model.pci import PciId


def _model_trait(text: str) -> tuple[PciId, str]:
    pci_id, _, trait = text.partition("=")
    if not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", trait.strip()):
        raise ValueError(f"{text!r} is not of the form 10de:2684=CUSTOM_NVIDIA_RTX_4090")
    return PciId.parse(pci_id), trait.strip()


class DiscoveryOptions(Group, section="discovery"):
    """Which tree is scanned, how often, and what counts as a GPU."""

    sysroot: str | None = text(
        "A folder or a capture to use in place of / when reading sys/, proc/ and dev/. libvirt is "
        "then used only if [libvirt] uri is set."
    )
    interval: float = seconds(
        "Seconds between full resyncs, which also repair drift. The interval is jittered so that "
        "a fleet's hosts spread out. Events trigger a scan without waiting for it.",
        default=60,
        max=86400,
        mutable=True,
    )
    include: tuple[PciId, ...] = items(
        "vendor:product ids to treat as GPUs, whatever their PCI class. A VF is never a GPU.",
        item_type=Parsed(PciId.parse),
        mutable=True,
    )
    exclude: tuple[PciId, ...] = items(
        "vendor:product ids never to treat as GPUs, such as 8086:46a6. It overrides include.",
        item_type=Parsed(PciId.parse),
        mutable=True,
    )
    model_traits: tuple[tuple[PciId, str], ...] = items(
        "Model traits that add to or override the built-in table, such as "
        "10de:2684=CUSTOM_NVIDIA_RTX_4090. Use the same value on every host.",
        item_type=Parsed(_model_trait),
        mutable=True,
    )
    vgpu_grace: int = integer(
        "Seconds for which a card still counts as a vGPU card after its vGPU types disappear, as "
        "they do at boot until the driver has loaded and the VFs are enabled.",
        default=3600,
        min=0,
        mutable=True,
    )
