"""The command line's grammar. A command's code is imported only when it runs."""

import argparse
from collections.abc import Callable
from typing import Any

from node_agent import __version__
from node_agent.features.fabric.model import Strategy

CLUSTER_FILES = ("crd", "crd-patch", "alerts")
HOST_FILES = ("hook", "kubevirt")
NOVA_FILES = ("nova-conf", "provider-config", "flavors")

_EPILOG = (
    "Exit status: 0 done; 1 a check failed or an action was refused; 2 bad input or "
    "configuration; 3 a service could not be reached."
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="node-agent",
        description="Finds this hypervisor's GPUs, and keeps the Kubernetes Hypervisor object "
        "and Placement true to them.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    _add_common(parser, "early_")
    add = _commands(parser, "COMMAND")
    add("discover", "list the GPUs", "cmd.discover.discover")
    capture = add("capture", "save this host for --sysroot", "cmd.discover.capture")
    capture.add_argument("target", metavar="OUT.tar.gz")
    add("run", "run the service", "cmd.publish.run", publishes=True)
    add("sync", "make one pass of the service", "cmd.publish.sync", publishes=True)
    withdraw = add(
        "withdraw",
        "take back the agent's traits and status",
        "cmd.publish.withdraw",
        publishes=True,
    )
    withdraw.add_argument(
        "--providers",
        action="store_true",
        help="also delete the providers that the agent created, unless they have allocations",
    )
    add("doctor", "compare the hardware, libvirt, nova.conf and Placement", "cmd.doctor.doctor")
    _add_fencing(add)
    _add_lifecycle(add)
    _add_topology(
        add("topology", "show the links between GPUs, and pick the best", "cmd.topology.topology")
    )
    vfio = add(
        "vfio",
        "move a GPU's IOMMU group to VFIO or back, or print its XML",
        "features.vfio.commands.vfio",
    )
    vfio.add_argument("action", choices=("bind", "restore", "hostdev"))
    vfio.add_argument("address", metavar="ADDRESS", help="the GPU's PCI address")
    _add_dry_run(vfio)
    _add_fabric(_commands(add("fabric", "manage NVSwitch partitions", "", "middle_"), "ACTION"))
    extender = add("extender", "run the scheduler extender", "features.kubelet.commands.extender")
    extender.add_argument("--listen", metavar="HOST:PORT", help="in place of [extender] listen")
    _add_generate(
        add(
            "generate",
            "print a file for the cluster, Nova, libvirt or KubeVirt",
            "features.generate.commands.generate",
        )
    )
    return parser


def parse(argv: list[str] | None) -> argparse.Namespace:
    """The common options may stand before the command or after it."""
    arguments = build_parser().parse_args(argv)
    given = vars(arguments)
    for prefix in ("middle_", "early_"):
        for name in ("config_file", "config_dir"):
            given[name] = given.get(prefix + name, []) + given[name]
        for name in ("format", "sysroot", "debug", "log_file"):
            if given[name] is None:
                given[name] = given.get(prefix + name)
    return arguments


def _commands(parser: argparse.ArgumentParser, metavar: str) -> Callable[..., Any]:
    commands = parser.add_subparsers(metavar=metavar, required=True)

    def add(
        name: str, summary: str, handler: str, prefix: str = "", publishes: bool = False
    ) -> Any:
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=_EPILOG, allow_abbrev=False
        )
        command.set_defaults(handler=f"node_agent.{handler}", publishes=publishes)
        _add_common(command, prefix)
        if publishes:
            _add_dry_run(command)
        return command

    return add


def _add_dry_run(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--dry-run", action="store_true", help="say what would be done; change nothing"
    )


def _add_fabric(add: Callable[..., Any]) -> None:
    add("list", "list the partitions", "features.fabric.commands.partitions")
    activate = add("activate", "activate a free partition", "features.fabric.commands.activate")
    which = activate.add_mutually_exclusive_group(required=True)
    which.add_argument("--size", metavar="N", type=int, help="one of this many GPUs")
    which.add_argument("--partition", metavar="ID", type=int, help="this one")
    activate.add_argument(
        "--strategy", choices=list(map(str, Strategy)), help="in place of [fabric] strategy"
    )
    deactivate = add("deactivate", "deactivate a partition", "features.fabric.commands.deactivate")
    deactivate.add_argument("id", metavar="ID", type=int)
    deactivate.add_argument("--force", action="store_true", help="even if it is in use")
    recover = add(
        "recover",
        "send the active list after a restart, and retry what failed",
        "features.fabric.commands.recover",
    )
    for command in (activate, deactivate, recover):
        _add_dry_run(command)
    hook = add(
        "hook",
        "for libvirt, with a guest's XML on standard input",
        "features.fabric.commands.libvirt_hook",
    )
    hook.add_argument("guest", metavar="GUEST")
    hook.add_argument("operation", metavar="OPERATION")
    hook.add_argument("rest", metavar="DETAIL", nargs="*")


def _add_fencing(add: Callable[..., Any]) -> None:
    fence = add("fence", "take a GPU out of scheduling", "cmd.fencing.fence", publishes=True)
    unfence = add(
        "unfence", "put a GPU back, and clear its faults", "cmd.fencing.unfence", publishes=True
    )
    forget = add(
        "forget", "stop listing a GPU that was removed", "cmd.fencing.forget", publishes=True
    )
    for command in (fence, unfence, forget):
        command.add_argument("address", metavar="ADDRESS", help="its PCI address")
    fence.add_argument("--reason", metavar="TEXT", required=True, help="for whoever finds it")
    unfence.add_argument(
        "--force",
        action="store_true",
        help="also release what others have reserved, or what awaits cleaning after one use",
    )


def _add_lifecycle(add: Callable[..., Any]) -> None:
    add(
        "onboard",
        "check that this host is fit to join",
        "features.lifecycle.commands.onboard",
        publishes=True,
    )
    preflight = add("preflight", "plan a host's eviction", "features.fleet.commands.preflight")
    preflight.add_argument("--host", metavar="NAME", type=_not_empty, help="another than this one")
    add(
        "decommission",
        "release vGPUs, traits and providers",
        "features.lifecycle.commands.decommission",
        publishes=True,
    )
    fleet = add(
        "fleet", "count the GPUs that are free, used and fenced", "features.fleet.commands.fleet"
    )
    for command in (preflight, fleet):
        command.add_argument(
            "--fleet",
            metavar="FILE",
            type=_not_empty,
            help="the output of `kubectl get hypervisors -o json`, in place of the cluster",
        )


def _add_topology(command: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"metavar": "ADDRESS,...", "action": "append", "default": []}
    command.add_argument("--pick", metavar="N", type=int, help="choose this many free GPUs")
    command.add_argument("--busy", help="GPUs that are taken, beside the guests'", **several)
    command.add_argument("--include", help="GPUs that the choice must have", **several)
    command.add_argument(
        "--nvlink", metavar="FILE", type=_not_empty, help="saved `nvidia-smi topo -m`"
    )
    command.add_argument("--svg", metavar="OUT", type=_not_empty, help="also draw it in this file")


def _add_generate(command: argparse.ArgumentParser) -> None:
    command.add_argument("what", choices=CLUSTER_FILES + HOST_FILES + NOVA_FILES)
    command.add_argument(
        "--passthrough",
        metavar="ADDRESS",
        action="append",
        default=[],
        help="pass this card through, or `all`; an Intel or AMD card's VFs if they are on",
    )
    command.add_argument(
        "--vgpu",
        metavar="ADDRESS=TYPE",
        action="append",
        default=[],
        help="offer this card, or `all` that can, as vGPUs of a type, by its id or name",
    )
    command.add_argument(
        "--partitions",
        metavar="SIZES",
        type=_not_empty,
        help="lay the NVSwitch board out as fixed partitions, such as 4+2+1+1",
    )
    command.add_argument(
        "--partition",
        metavar="ID|ADDRESS,...",
        action="append",
        default=[],
        help="one fixed partition, by its id or its GPUs",
    )
    command.add_argument(
        "--mixed-fleet",
        action="store_true",
        help="other hosts have other models or types: use numbered groups and a class per type",
    )
    command.add_argument(
        "--live-migration",
        action=argparse.BooleanOptionalAction,
        help="configure it even where versions are unknown, or leave it out",
    )


def _add_common(parser: argparse.ArgumentParser, prefix: str) -> None:
    def add(flag: str, **settings: Any) -> None:
        parser.add_argument(flag, dest=prefix + flag[2:].replace("-", "_"), **settings)

    repeated = {"action": "append", "default": [], "type": _not_empty}
    add("--config-file", metavar="FILE", help="a configuration file; later ones win", **repeated)
    add("--config-dir", metavar="DIR", help="a folder of *.conf, read after the files", **repeated)
    add("--format", choices=("table", "json", "yaml"), help="table (the default) is for people")
    add("--sysroot", metavar="DIR|TARBALL", type=_not_empty, help="read this in place of /")
    add("--debug", action="store_true", default=None, help="log more")
    add("--log-file", metavar="FILE", help="where the service logs; else standard error")


def _not_empty(text: str) -> str:
    """An unset shell variable must not turn a replay into the live machine."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text
