"""The [discovery] group."""

import re

from oslo_config import cfg, types

from node_agent.conf.types import Seconds
from node_agent.model.pci import PciId

GROUP = "discovery"


class _Id(types.String):
    def __call__(self, value: object) -> str:
        return str(PciId.parse(str(value)))


class _ModelTrait(types.String):
    def __call__(self, value: object) -> str:
        pci_id, _, trait = str(value).partition("=")
        if not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", trait.strip()):
            raise ValueError(f"{value!r} is not of the form 10de:2684=CUSTOM_NVIDIA_RTX_4090")
        return f"{PciId.parse(pci_id)}={trait.strip()}"


OPTIONS = [
    cfg.StrOpt(
        "sysroot",
        help="A folder or a capture that stands for / when sys/, proc/ and dev/ are read. "
        "libvirt is then used only if [libvirt] uri is set.",
    ),
    cfg.Opt(
        "interval",
        type=Seconds(86400),
        default=60,
        mutable=True,
        help="Seconds between full resyncs, which also repair what others have changed. Each "
        "comes a little early, and the first at any time, so that a fleet spreads out. Events do "
        "not wait for it.",
    ),
    cfg.ListOpt(
        "include",
        item_type=_Id(),
        default=[],
        mutable=True,
        help="vendor:product ids that are GPUs, whatever their class. A VF never is one.",
    ),
    cfg.ListOpt(
        "exclude",
        item_type=_Id(),
        default=[],
        mutable=True,
        help="vendor:product ids that are not GPUs, such as 8086:46a6. It wins over include.",
    ),
    cfg.ListOpt(
        "model_traits",
        item_type=_ModelTrait(),
        default=[],
        mutable=True,
        help="Model traits for cards that the agent's table lacks, or in place of its names, "
        "such as 10de:2684=CUSTOM_NVIDIA_RTX_4090. Give every host the same.",
    ),
    cfg.IntOpt(
        "vgpu_grace",
        default=3600,
        min=0,
        mutable=True,
        help="Seconds for which a card still counts as a vGPU card after its types have gone, "
        "as they do until the driver has loaded and the VFs are on.",
    ),
]


def model_traits(conf: cfg.ConfigOpts) -> dict[PciId, str]:
    pairs = (entry.split("=") for entry in conf.discovery.model_traits)
    return {PciId.parse(pci_id): trait for pci_id, trait in pairs}
