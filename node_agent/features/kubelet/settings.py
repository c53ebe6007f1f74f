"""The [kubelet] group."""

import os
import re

from oslo_config import cfg, types

from node_agent.conf.types import Address, Seconds
from node_agent.features.kubelet.model import (
    PLUGINS,
    TOPOLOGY,
    TOPOLOGY_RESOURCE,
    VFIO,
    KubeletRules,
)
from node_agent.model.pci import PciAddress

GROUP = "kubelet"
USUAL_DIRECTORY = "/var/lib/kubelet/device-plugins"

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
# The kubelet refuses Kubernetes' own domain, and what a quota would be named.
_PREFIX = rf"(?!requests\.|[^/]*kubernetes\.io(/|$))(?=[^/]{{1,244}}(/|$)){_LABEL}(\.{_LABEL})*"
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


class _Naming(types.String):
    def __call__(self, value: object) -> str:
        kind, _, name = map(str.strip, str(value).partition("="))
        if not (kind and re.fullmatch(f"{_PREFIX}/{_NAME}", name)):
            raise ValueError(f"{value!r} is not of the form 10de:2330=nvidia.com/h100")
        if name == TOPOLOGY_RESOURCE or re.fullmatch(r"nvidia\.com/gpu-.*-[0-9]+x", name):
            raise ValueError(f"{name} belongs to another plugin")
        return f"{kind}={name}"


OPTIONS = [
    cfg.ListOpt(
        "plugins",
        item_type=types.String(choices=PLUGINS),
        default=[],
        help="The device plugins to serve: any of vfio, topology and fabric. They need the "
        "extra [kubelet].",
    ),
    cfg.StrOpt(
        "directory",
        sample_default=USUAL_DIRECTORY,
        help="The kubelet's folder for device plugins. Under a sysroot it must be set.",
    ),
    cfg.StrOpt(
        "pod_resources_socket",
        sample_default="$directory/../pod-resources/kubelet.sock",
        help="Where the kubelet tells which pod has which device.",
    ),
    cfg.Opt(
        "interval",
        type=Seconds(600),
        default=2,
        mutable=True,
        help="Seconds between questions to that socket.",
    ),
    cfg.ListOpt(
        "vfio_gpus",
        item_type=Address(),
        help="The cards, by PCI address, whose functions and mdevs the vfio plugin offers. By "
        "default, all that are on VFIO or have vGPUs.",
    ),
    cfg.ListOpt(
        "topology_gpus",
        item_type=Address(),
        help="The cards of the topology plugin. By default, NVIDIA's that are neither on VFIO nor "
        "set up for vGPUs.",
    ),
    cfg.StrOpt(
        "resource_prefix",
        default="gpu.c5c3.io",
        regex=f"^{_PREFIX}$",
        help="The domain of the vfio plugin's resources.",
    ),
    cfg.ListOpt(
        "resource_names",
        item_type=_Naming(),
        default=[],
        help="Other names for the vfio plugin's resources, by id, mdev type or vendor VFIO type, "
        "such as 10de:2330=nvidia.com/h100, nvidia-746=nvidia.com/a2-4q, 1155=nvidia.com/l40s-24q.",
    ),
    cfg.StrOpt(
        "fabric_mode",
        choices=[
            ("partition", "A resource for each size, whose unit is a partition."),
            ("gpu", "One resource, whose unit is a GPU. KubeVirt needs this."),
        ],
        default="partition",
        help="What the fabric plugin counts.",
    ),
    cfg.BoolOpt(
        "annotate",
        sample_default="as [kubernetes] enabled",
        help="Write the topology plugin's annotations, with the credentials of [kubernetes].",
    ),
]


def rules(conf: cfg.ConfigOpts) -> KubeletRules:
    options = conf.kubelet
    limits = {VFIO: options.vfio_gpus, TOPOLOGY: options.topology_gpus}
    return KubeletRules(
        plugins=frozenset(options.plugins),
        prefix=options.resource_prefix,
        names={k.lower(): name for k, name in (each.split("=") for each in options.resource_names)},
        gpus={k: frozenset(map(PciAddress.parse, v)) for k, v in limits.items() if v is not None},
        per_gpu=options.fabric_mode == "gpu",
    )


def directory(conf: cfg.ConfigOpts) -> str | None:
    """This machine's kubelet has nothing to do with another machine's recording."""
    usual = None if conf.discovery.sysroot else USUAL_DIRECTORY
    return os.path.abspath(path) if (path := conf.kubelet.directory or usual) else None


def pod_resources_socket(conf: cfg.ConfigOpts) -> str | None:
    if not conf.kubelet.plugins:
        return None
    folder = directory(conf)
    beside = folder and os.path.join(os.path.dirname(folder), "pod-resources/kubelet.sock")
    return conf.kubelet.pod_resources_socket or beside


def annotates(conf: cfg.ConfigOpts) -> bool:
    wanted = conf.kubernetes.enabled if conf.kubelet.annotate is None else conf.kubelet.annotate
    return bool(wanted) and TOPOLOGY in conf.kubelet.plugins
