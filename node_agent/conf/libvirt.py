"""The [libvirt] group."""

from node_agent.conf.group import Group, flag, items, seconds, text


class LibvirtOptions(Group, section="libvirt"):
    """How to reach libvirt."""

    enabled: bool = flag(
        "Read libvirt. Set it to false only on a node that has no libvirt, and so no guests.",
        default=True,
    )
    uri: str | None = text(
        "libvirt's address, such as qemu:///system, ch:///system or "
        "qemu+tcp://127.0.0.1/system. By default, whichever of the first two answers.",
        regex=r"^([a-z][a-z0-9+]*:.*)?$",
    )
    definition_folders: tuple[str, ...] = items(
        "More folders with the guests' definitions, which `layout apply --boot` reads before "
        "libvirt has started. Those of QEMU, Cloud Hypervisor and kolla-ansible are always read."
    )
    timeout: float = seconds(
        "Seconds that one read of libvirt may take before libvirt counts as unreachable.",
        default=10,
        max=600,
    )
