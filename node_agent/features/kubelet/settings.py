"""The [kubelet] and [extender] groups."""

import os
import re

from oslo_config import cfg, types

from node_agent.conf.api import Listener
from node_agent.conf.group import Group, option
from node_agent.conf.settings import Settings
from node_agent.conf.types import ADDRESS, Parsed, Seconds
from node_agent.model.pci import PciAddress

USUAL_DIRECTORY = "/var/lib/kubelet/device-plugins"

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
# The kubelet refuses Kubernetes' own domain, and what a quota would be named.
_PREFIX = rf"(?!requests\.|[^/]*kubernetes\.io(/|$))(?=[^/]{{1,244}}(/|$)){_LABEL}(\.{_LABEL})*"
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


def _naming(text: str) -> tuple[str, str]:
    kind, _, name = map(str.strip, text.partition("="))
    if not (kind and re.fullmatch(f"{_PREFIX}/{_NAME}", name)):
        raise ValueError(f"{text!r} is not of the form 10de:2330=nvidia.com/h100")
    if re.fullmatch(r"nvidia\.com/gpu-(topo|.*-[0-9]+x)", name):
        raise ValueError(f"{name} belongs to another plugin")
    return kind.lower(), name


class KubeletOptions(Group, section="kubelet"):
    """Which device plugins are served, and where the kubelet is."""

    plugins: tuple[str, ...] = option(
        cfg.ListOpt,
        item_type=types.String(choices=("vfio", "topology", "fabric")),
        default=[],
        help="The device plugins to serve: any of vfio, topology and fabric. They need the "
        "extra [kubelet].",
    )
    directory: str | None = option(
        cfg.StrOpt,
        sample_default=USUAL_DIRECTORY,
        help="The kubelet's folder for device plugins. Under a sysroot it must be set.",
    )
    pod_resources_socket: str | None = option(
        cfg.StrOpt,
        sample_default="$directory/../pod-resources/kubelet.sock",
        help="Where the kubelet tells which pod has which device.",
    )
    interval: float = option(
        cfg.Opt,
        type=Seconds(600),
        default=2,
        mutable=True,
        help="Seconds between questions to that socket.",
    )
    vfio_gpus: tuple[PciAddress, ...] | None = option(
        cfg.ListOpt,
        item_type=ADDRESS,
        help="The cards, by PCI address, whose functions and mdevs the vfio plugin offers. By "
        "default, all that are on VFIO or have vGPUs.",
    )
    topology_gpus: tuple[PciAddress, ...] | None = option(
        cfg.ListOpt,
        item_type=ADDRESS,
        help="The cards of the topology plugin. By default, NVIDIA's that are neither on VFIO nor "
        "set up for vGPUs.",
    )
    resource_prefix: str = option(
        cfg.StrOpt,
        default="gpu.c5c3.io",
        regex=f"^{_PREFIX}$",
        help="The domain of the vfio plugin's resources.",
    )
    resource_names: tuple[tuple[str, str], ...] = option(
        cfg.ListOpt,
        item_type=Parsed(_naming),
        default=[],
        help="Other names for the vfio plugin's resources, by id, mdev type or vendor VFIO type, "
        "such as 10de:2330=nvidia.com/h100, nvidia-746=nvidia.com/a2-4q, 1155=nvidia.com/l40s-24q.",
    )
    fabric_mode: str = option(
        cfg.StrOpt,
        choices=[
            ("partition", "A resource for each size, whose unit is a partition."),
            ("gpu", "One resource, whose unit is a GPU. KubeVirt needs this."),
        ],
        default="partition",
        help="What the fabric plugin counts.",
    )
    annotate: bool | None = option(
        cfg.BoolOpt,
        sample_default="as [kubernetes] enabled",
        help="Write the topology plugin's annotations, with the credentials of [kubernetes].",
    )


class ExtenderOptions(Group, section="extender"):
    """Where the scheduler extender listens."""

    listen: str = option(
        cfg.Opt,
        type=Listener(),
        default="127.0.0.1:9416",
        help="HOST:PORT of `node-agent extender`. With the TLS options of [api], it needs a "
        "client certificate.",
    )


def directory(settings: Settings) -> str | None:
    """Return the plugins' folder. This machine's kubelet has nothing to do with a recording."""
    usual = None if settings.discovery.sysroot else USUAL_DIRECTORY
    path = settings.of(KubeletOptions).directory or usual
    return os.path.abspath(path) if path else None


def pod_resources_socket(settings: Settings) -> str | None:
    folder = directory(settings)
    beside = folder and os.path.join(os.path.dirname(folder), "pod-resources/kubelet.sock")
    return settings.of(KubeletOptions).pod_resources_socket or beside
