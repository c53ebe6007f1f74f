"""The API's routes and their options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from node_agent.features.fabric.model import Strategy
from node_agent.policy.describe import Json
from node_agent.policy.health.annotation import REASON_LIMIT
from node_agent.serve.handlers import Arguments, Handlers


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Callable[[Handlers, Arguments], Json]
    summary: str
    answer: str
    """The name of its schema."""
    options: Mapping[str, Json] = field(default_factory=dict)
    """JSON schemas. They are in the query of a DELETE, and else in the body."""
    required: tuple[str, ...] = ()

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT")


_DRY_RUN = {"dryRun": {"type": "boolean", "description": "Change nothing."}}
_REASON = {"reason": {"type": "string", "minLength": 1, "maxLength": REASON_LIMIT}}
_FORCE = {"force": {"type": "boolean", "description": "Release others' reservations too."}}
_HOST = {
    "host": {"type": "string", "minLength": 1, "maxLength": 253, "description": "Another host."}
}
_SIZE: dict[str, Json] = {
    "size": {"type": "integer", "minimum": 1, "maximum": 16},
    "strategy": {"type": "string", "enum": list(map(str, Strategy))},
}
_EVEN_IN_USE = {"force": {"type": "boolean", "description": "Even if it is in use."}}
_PARTITIONS = "/v1/fabric/partitions"

ROUTES = (
    Route("GET", "/v1/gpus", Handlers.gpus, "List the GPUs", "Inventory"),
    Route(
        "DELETE",
        "/v1/gpus/{address}",
        Handlers.forget,
        "Forget a GPU that was removed",
        "Order",
        _DRY_RUN,
    ),
    Route("GET", "/v1/findings", Handlers.findings, "Audit the host", "Findings"),
    Route("GET", "/v1/fences", Handlers.fences, "List the fences", "Fences"),
    Route(
        "PUT",
        "/v1/fences/{address}",
        Handlers.fence,
        "Fence a GPU",
        "Order",
        _REASON | _DRY_RUN,
        ("reason",),
    ),
    Route(
        "DELETE",
        "/v1/fences/{address}",
        Handlers.unfence,
        "Unfence a GPU",
        "Order",
        _FORCE | _DRY_RUN,
    ),
    Route(
        "POST", "/v1/onboard", Handlers.onboard, "Run the onboarding checks", "Onboarding", _DRY_RUN
    ),
    Route("POST", "/v1/preflight", Handlers.preflight, "Plan an eviction", "Drain", _HOST),
    Route(
        "POST",
        "/v1/decommission",
        Handlers.decommission,
        "Decommission the host",
        "Changes",
        _DRY_RUN,
    ),
    Route("GET", _PARTITIONS, Handlers.partitions, "List the NVSwitch partitions", "Partitions"),
    Route(
        "POST",
        _PARTITIONS,
        Handlers.activate,
        "Activate a free partition of a size",
        "Activation",
        _SIZE | _DRY_RUN,
        ("size",),
    ),
    Route(
        "PUT",
        _PARTITIONS + "/{partition}",
        Handlers.activate_named,
        "Activate this partition",
        "Activation",
        _DRY_RUN,
    ),
    Route(
        "DELETE",
        _PARTITIONS + "/{partition}",
        Handlers.deactivate,
        "Deactivate a partition",
        "Changes",
        _EVEN_IN_USE | _DRY_RUN,
    ),
    Route(
        "POST",
        "/v1/fabric/recover",
        Handlers.recover,
        "Send the active list, and retry what has failed",
        "Changes",
        _DRY_RUN,
    ),
)
