"""The [kubelet] and [extender] groups."""

import os
import re

from oslo_config import types

from node_agent.conf.api import listener
from node_agent.conf.group import Group, flag, items, seconds, text
from node_agent.conf.settings import Settings
from node_agent.conf.types import ADDRESS, Parsed
from node_agent.model.pci import PciAddress

USUAL_DIRECTORY = "/var/lib/kubelet/device-plugins"

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
# The kubelet rejects names in Kubernetes' own domain, and those with the quota prefix "requests.".
_PREFIX = rf"(?!requests\.|[^/]*kubernetes\.io(/|$))(?=[^/]{{1,244}}(/|$)){_LABEL}(\.{_LABEL})*"
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


def _resource_name(text: str) -> tuple[str, str]:
    kind, _, name = map(str.strip, text.partition("="))
    if not (kind and re.fullmatch(f"{_PREFIX}/{_NAME}", name)):
        raise ValueError(f"{text!r} is not of the form 10de:2330=nvidia.com/h100")
    if re.fullmatch(r"nvidia\.com/gpu-(topo|.*-[0-9]+x)", name):
        raise ValueError(f"{name} belongs to another plugin")
    return kind.lower(), name


class KubeletOptions(Group, section="kubelet"):
    """Which device plugins are served, and where the kubelet is."""

    plugins: tuple[str, ...] = items(
        "The device plugins to serve: any of vfio, topology and fabric. They need the "
        "extra [kubelet].",
        item_type=types.String(choices=("vfio", "topology", "fabric")),
    )
    directory: str | None = text(
        "The kubelet's folder for device plugins. Under a sysroot it must be set.",
        sample_default=USUAL_DIRECTORY,
    )
    pod_resources_socket: str | None = text(
        "The kubelet's pod-resources socket, which tells which pod has which device.",
        sample_default="$directory/../pod-resources/kubelet.sock",
    )
    interval: float = seconds(
        "Seconds between polls of the pod-resources socket.", default=2, max=600, mutable=True
    )
    vfio_gpus: tuple[PciAddress, ...] | None = items(
        "The cards, by PCI address, whose functions and mdevs the vfio plugin offers. By default, "
        "all that are bound to VFIO or have vGPUs.",
        default=None,
        item_type=ADDRESS,
    )
    topology_gpus: tuple[PciAddress, ...] | None = items(
        "The cards, by PCI address, that the topology plugin offers. By default, NVIDIA cards "
        "that are neither bound to VFIO nor set up for vGPUs.",
        default=None,
        item_type=ADDRESS,
    )
    resource_prefix: str = text(
        "The domain of the vfio plugin's resources.", default="gpu.c5c3.io", regex=f"^{_PREFIX}$"
    )
    resource_names: tuple[tuple[str, str], ...] = items(
        "Other names for the vfio plugin's resources, by id, mdev type or vendor VFIO type, "
        "such as 10de:2330=nvidia.com/h100, nvidia-746=nvidia.com/a2-4q, 1155=nvidia.com/l40s-24q.",
        item_type=Parsed(_resource_name),
    )
    fabric_mode: str = text(
        "The unit of the fabric plugin's resources.",
        default="partition",
        choices=[
            ("partition", "A resource for each size, whose unit is a partition."),
            ("gpu", "One resource, whose unit is a GPU. KubeVirt needs this."),
        ],
    )
    annotate: bool | None = flag(
        "Write the topology plugin's annotations, with the credentials of [kubernetes].",
        sample_default="as [kubernetes] enabled",
    )


class ExtenderOptions(Group, section="extender"):
    """Where the scheduler extender listens."""

    listen: str = listener(
        "HOST:PORT on which `node-agent extender` listens. If the TLS options in [api] are set, "
        "clients need a certificate.",
        default="127.0.0.1:9416",
    )


def directory(settings: Settings) -> str | None:
    """Return the device plugins' folder. Under a sysroot, the real kubelet's is not the default."""
    usual = None if settings.discovery.sysroot else USUAL_DIRECTORY
    path = settings.of(KubeletOptions).directory or usual
    return os.path.abspath(path) if path else None


def pod_resources_socket(settings: Settings) -> str | None:
    folder = directory(settings)
    beside = folder and os.path.join(os.path.dirname(folder), "pod-resources/kubelet.sock")
    return settings.of(KubeletOptions).pod_resources_socket or beside
