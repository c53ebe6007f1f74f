"""The fabric's API routes. While the feature is switched off, each one answers FabricOff."""

import re
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.routes import Arguments, ChangeArguments, route
from node_agent.documents import Document
from node_agent.features.fabric.documents import Activation, Deactivation, Partitions, Recovery
from node_agent.features.fabric.model import MAX_PARTITIONS, Strategy
from node_agent.features.fabric.settings import FabricOptions, switched_off
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

if TYPE_CHECKING:
    from node_agent.features.fabric.controller import FabricController

_PARTITIONS = "/v1/fabric/partitions"
_SLOT_SECONDS = 2.0
"""How long to wait for a request slot, as guests may start at once. A probe waits longer."""


class SizeArguments(ChangeArguments):
    """A request for any free partition of a size."""

    size: Annotated[int, Meta(ge=1, le=16)]
    strategy: Strategy | None = None


class PartitionArguments(ChangeArguments):
    """A request that names one partition."""

    partition: Annotated[
        str,
        Meta(extra_json_schema={"type": "integer", "minimum": 0, "maximum": MAX_PARTITIONS - 1}),
    ]

    @property
    def number(self) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", self.partition):
            cause = f"{one_line(self.partition, 40)!r} is not a partition id"
            raise BadInput("NoSuchPartition", cause, "See `node-agent fabric list`.")
        return int(self.partition)


class DeactivateArguments(PartitionArguments):
    """A request to deactivate a partition, by force if it has a holder."""

    force: Annotated[bool, Meta(description="Deactivate it even if it is in use.")] = False


class HookArguments(Arguments):
    """The operation and the guest's XML that libvirt passes to its hook."""

    operation: str
    xml: str


def controller(agent: Agent) -> "FabricController":
    if not agent.settings.of(FabricOptions).enabled:
        raise switched_off()
    from node_agent.features.fabric.controller import FabricController

    return agent.part(FabricController)


@route("GET", _PARTITIONS, _SLOT_SECONDS)
def partitions(agent: Agent, arguments: Arguments) -> Partitions:
    """List the NVSwitch partitions."""
    return controller(agent).partitions()


@route("POST", _PARTITIONS, _SLOT_SECONDS)
def activate(agent: Agent, arguments: SizeArguments) -> Activation:
    """Activate a free partition of the given size."""
    commands = controller(agent).commands
    if agent.settings.placement_login:  # A guest that is being built has only an allocation.
        agent.scanner.reread(allocations=True)
    return commands.activate(arguments.size, None, arguments.strategy)


@route("PUT", _PARTITIONS + "/{partition}", _SLOT_SECONDS)
def activate_named(agent: Agent, arguments: PartitionArguments) -> Activation:
    """Activate a partition by its id."""
    return controller(agent).commands.activate(None, arguments.number, None)


@route("DELETE", _PARTITIONS + "/{partition}", _SLOT_SECONDS)
def deactivate(agent: Agent, arguments: DeactivateArguments) -> Deactivation:
    """Deactivate a partition."""
    return controller(agent).commands.deactivate(arguments.number, arguments.force)


@route("POST", "/v1/fabric/recover", _SLOT_SECONDS)
def recover(agent: Agent, arguments: ChangeArguments) -> Recovery:
    """Send Fabric Manager the active list, and retry failed partitions."""
    return controller(agent).commands.recover()


@route("POST", "/v1/fabric/hook/{operation}", slot_seconds=0, raw_body="xml")
def hook(agent: Agent, arguments: HookArguments) -> Document:
    """Run libvirt's hook in the service, which is faster than starting a process."""
    controller(agent).run_hook(arguments.operation, arguments.xml)
    return Document()


ROUTES = (partitions, activate, activate_named, deactivate, recover, hook)
