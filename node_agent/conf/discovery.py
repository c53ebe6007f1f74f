"""The [discovery] group."""

import re

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import Parsed, Seconds
from node_agent.model.pci import PciId


def _model_trait(text: str) -> tuple[PciId, str]:
    pci_id, _, trait = text.partition("=")
    if not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", trait.strip()):
        raise ValueError(f"{text!r} is not of the form 10de:2684=CUSTOM_NVIDIA_RTX_4090")
    return PciId.parse(pci_id), trait.strip()


class DiscoveryOptions(Group, section="discovery"):
    """Which tree is scanned, how often, and what counts as a GPU."""

    sysroot: str | None = option(
        cfg.StrOpt,
        help="A folder or a capture that stands for / when sys/, proc/ and dev/ are read. "
        "libvirt is then used only if [libvirt] uri is set.",
    )
    interval: float = option(
        cfg.Opt,
        type=Seconds(86400),
        default=60,
        mutable=True,
        help="Seconds between full resyncs, which also repair what others have changed. Each "
        "comes a little early, and the first at any time, so that a fleet spreads out. Events do "
        "not wait for it.",
    )
    include: tuple[PciId, ...] = option(
        cfg.ListOpt,
        item_type=Parsed(PciId.parse),
        default=[],
        mutable=True,
        help="vendor:product ids that are GPUs, whatever their class. A VF never is one.",
    )
    exclude: tuple[PciId, ...] = option(
        cfg.ListOpt,
        item_type=Parsed(PciId.parse),
        default=[],
        mutable=True,
        help="vendor:product ids that are not GPUs, such as 8086:46a6. It wins over include.",
    )
    model_traits: tuple[tuple[PciId, str], ...] = option(
        cfg.ListOpt,
        item_type=Parsed(_model_trait),
        default=[],
        mutable=True,
        help="Model traits for cards that the agent's table lacks, or in place of its names, "
        "such as 10de:2684=CUSTOM_NVIDIA_RTX_4090. Give every host the same.",
    )
    vgpu_grace: int = option(
        cfg.IntOpt,
        default=3600,
        min=0,
        mutable=True,
        help="Seconds for which a card still counts as a vGPU card after its types have gone, "
        "as they do until the driver has loaded and the VFs are on.",
    )
