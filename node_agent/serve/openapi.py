"""The OpenAPI document, made from the routes that are served."""

from node_agent import __version__
from node_agent.features.fabric.model import MOST_PARTITIONS, PartitionState
from node_agent.features.fleet.model import COLD, LIVE
from node_agent.model.finding import Severity
from node_agent.model.gpu import Health
from node_agent.model.lifecycle import Result
from node_agent.policy.describe import Json
from node_agent.serve.routes import ROUTES, Route

_TEXT, _FLAG, _COUNT = {"type": "string"}, {"type": "boolean"}, {"type": "integer"}
_MAYBE_TEXT = {"type": ["string", "null"]}
_ADDRESS = {
    "name": "address",
    "in": "path",
    "required": True,
    "description": "The PCI address of a card, or of one of its VFs.",
    "schema": _TEXT | {"pattern": r"^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[01][0-9a-fA-F]\.[0-7]$"},
    "example": "0000:17:00.0",
}
_PARTITION = {
    "name": "partition",
    "in": "path",
    "required": True,
    "schema": _COUNT | {"minimum": 0, "maximum": MOST_PARTITIONS - 1},
}
_FAILURES = {
    "400": "The request is malformed.",
    "404": "There is no such GPU, host or partition, or the fabric is switched off.",
    "409": "Refused, or without effect. Exit status 1 of the command.",
    "413": "The body is too large.",
    "503": "A server cannot be reached, or the agent is set up wrongly.",
}


def document() -> Json:
    paths: Json = {
        "/healthz": _probe("healthz", "Whether the agent is still looking at the host"),
        "/readyz": _probe("readyz", "Whether it has read the host, too"),
        "/metrics": _plain("metrics", "Prometheus metrics", {"text/plain": {"schema": _TEXT}}),
        "/openapi.json": _plain("openapi", "This document", _json({"type": "object"})),
    }
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "hypervisor-node-agent", "version": __version__},
        "paths": paths,
        "components": {"schemas": _schemas()},
    }


def _operation(route: Route) -> Json:
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.summary,
        "parameters": [p for p in (_ADDRESS, _PARTITION) if f"{{{p['name']}}}" in route.path],
        "responses": {
            "200": {"description": "Done.", "content": _json(_named(route.answer))},
            **{status: _failure(text) for status, text in _FAILURES.items()},
        },
    }
    if route.has_body:
        schema = {
            "type": "object",
            "properties": dict(route.options),
            "required": list(route.required),
            "additionalProperties": False,
        }
        operation["requestBody"] = {"required": bool(route.required), "content": _json(schema)}
    else:
        operation["parameters"] += (
            {"name": name, "in": "query", "schema": schema}
            for name, schema in route.options.items()
        )
    return operation


def _schemas() -> Json:
    failure = _object(reason=_TEXT | {"description": "A stable code."}, message=_TEXT)
    change = _object(system=_TEXT, action=_TEXT, subject=_TEXT, detail=_TEXT)
    changes = {
        "changes": _list(change),
        "dryRun": _FLAG,
        "warnings": _list(_TEXT),
        "errors": _list(failure),
    }
    device = _object(
        **dict.fromkeys(("pciAddress", "vendor", "model", "vendorId", "productId"), _TEXT),
        health=_one_of(*Health),
        mdevCapable=_FLAG,
        mdevTypes=_list(_object(name=_TEXT)),
        vgpuTypes=_list(_object(name=_TEXT)),
    )
    fence = _object(
        **dict.fromkeys(("pciAddress", "reason", "since", "until", "dependsOn"), _TEXT),
        sources=_list(_TEXT),
        enforced=_FLAG,
        effective=_FLAG,
    )
    finding = _object(
        code=_TEXT, severity=_one_of(*Severity), device=_MAYBE_TEXT, message=_TEXT, remedy=_TEXT
    )
    check = _object(name=_TEXT, device=_MAYBE_TEXT, result=_one_of(*Result), message=_TEXT)
    move = _object(
        id=_TEXT,
        name=_TEXT,
        running=_FLAG,
        strategy=_one_of(LIVE, COLD),
        destination=_MAYBE_TEXT,
        reasons=_list(_TEXT),
    )
    shortfall = _object(
        resource=_TEXT, needed=_COUNT, available=_COUNT, short=_COUNT, message=_TEXT
    )
    partition = _object(
        partitionId=_COUNT,
        size=_COUNT,
        modules=_list(_COUNT),
        gpus=_list(_TEXT),
        state=_one_of(*PartitionState),
        offered=_FLAG,
    )
    return {
        "Partitions": _object(partitions=_list(partition), warnings=_list(_TEXT)),
        "Activation": _object(**changes, partitionId=_COUNT, gpus=_list(_TEXT)),
        "Failure": failure,
        "Status": _object(status=_TEXT),
        "Inventory": _object(
            gpuDevices=_list(device), gpu={"type": "object"}, warnings=_list(_TEXT)
        ),
        "Findings": _object(findings=_list(finding)),
        "Fences": _object(fences=_list(fence)),
        "Changes": _object(**changes),
        "Order": _object(
            **changes, pciAddress=_TEXT, message=_TEXT, fence=fence | {"type": ["object", "null"]}
        ),
        "Onboarding": _object(
            passed=_FLAG, checks=_list(check), dryRun=_FLAG, warnings=_list(_TEXT)
        ),
        "Drain": _object(
            host=_TEXT,
            evictable=_FLAG,
            undecided=_FLAG,
            message=_TEXT,
            instances=_list(move),
            shortfalls=_list(shortfall),
            hostsLeftOut={"type": "object", "additionalProperties": _COUNT},
            notes=_list(_TEXT),
        ),
    }


def _probe(name: str, summary: str) -> Json:
    path = _plain(name, summary, _json(_named("Status")))
    path["get"]["responses"]["503"] = _failure("It is not.")
    return path


def _plain(name: str, summary: str, content: Json) -> Json:
    responses = {"200": {"description": "Done.", "content": content}}
    return {"get": {"operationId": name, "summary": summary, "responses": responses}}


def _failure(text: str) -> Json:
    return {"description": text, "content": _json(_named("Failure"))}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _named(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(**properties: Json) -> Json:
    """These are always there. A later release may add others."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _one_of(*values: str) -> Json:
    return _TEXT | {"enum": [str(value) for value in values]}
