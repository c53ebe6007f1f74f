"""The CRDs that the project ships, and the patch for the deployed one."""

from typing import Any

from node_agent.model import hypervisor as names
from node_agent.model.gpu import Health

Schema = dict[str, Any]

_OPEN: Schema = {"x-kubernetes-preserve-unknown-fields": True}


def hypervisor_crd() -> Schema:
    columns = [
        _column("GPUs", ".status.gpu.count", "integer"),
        *_count_columns(),
        _column("Models", ".status.gpu.models"),
        _column("Health", _condition(names.HEALTHY, "reason")),
        _column("Discovered", _condition(names.DISCOVERED, "status")),
        _column("Placement", _condition(names.PLACEMENT_SYNCED, "reason")),
        _column("Audit", _condition(names.AUDIT_PASSED, "reason")),
        _column("Ready", _condition("Ready", "status")),
        _column("Backend", ".status.gpu.libvirt.backend", wide=True),
        _column("Kernel", ".status.gpu.kernel", wide=True),
    ]
    spec = _object(
        customTraits=_strings("Custom traits of the root provider, sorted.")
        | {"x-kubernetes-list-type": "atomic"},
        aggregates=_strings(),
        allowedProjects=_strings(),
        version=_string(),
        maintenance=_string() | {"enum": ["", "manual", "auto", "ha", "termination"]},
        **{
            flag: _boolean()
            for flag in (
                *("reboot", "evacuateOnReboot", "lifecycleEnabled", "skipTests"),
                *("highAvailability", "createCertManagerCertificate", "installCertificate"),
            )
        },
    )
    status = _object(
        **_gpu_fields(),
        domainCapabilities=_object(
            arch=_string(),
            hypervisorType=_string(),
            supportedDevices=_strings("libvirt's devices, and vgpu and pci-passthrough."),
            supportedCpuModes=_strings(),
            supportedFeatures=_strings(),
        ),
        hypervisorId=_string("The UUID of the root provider."),
        serviceId=_string(),
        libVirtVersion=_string(),
        **{
            name: _typed("object", "Quantities of cpu and memory, for planning a drain.") | _OPEN
            for name in ("capacity", "effectiveCapacity", "allocation")
        },
        numInstances=_integer(),
        instances=_list(_object(id=_string(), name=_string(), active=_boolean())),
        conditions=_conditions(),
    )
    # No schema of this group is published, so other writers' fields cannot all be listed.
    return _definition("Hypervisor", "hv", spec | _OPEN, status | _OPEN, columns)


def eviction_crd() -> Schema:
    columns = [
        _column("Hypervisor", ".spec.hypervisor"),
        _column("Reason", ".spec.reason"),
        _column("State", _condition("Evicting", "reason")),
    ]
    immutable = [{"rule": "self == oldSelf", "message": "hypervisor cannot change"}]
    spec = _object(
        hypervisor=_string("The Hypervisor to drain.")
        | {"minLength": 1, "x-kubernetes-validations": immutable},
        reason=_string() | {"minLength": 1},
    ) | {"required": ["hypervisor", "reason"]}
    status = _object(
        hypervisorServiceId=_string(),
        outstandingRamMb=_integer() | {"format": "int64"},
        outstandingInstances=_strings(),
        conditions=_conditions(),
    )
    definition = _definition("Eviction", "evi", spec, status, columns)
    # This lets each agent watch only its own host's Evictions.
    definition["spec"]["versions"][0]["selectableFields"] = [{"jsonPath": ".spec.hypervisor"}]
    return definition


def deployed_patch() -> list[Schema]:
    """Return an idempotent JSON patch that adds the GPU fields to hypervisors.kvm.cloud.sap."""
    version = "/spec/versions/0"
    status = f"{version}/schema/openAPIV3Schema/properties/status/properties"
    return [
        {"op": "test", "path": f"{version}/name", "value": "v1"},
        *(
            {"op": "add", "path": f"{status}/{name}", "value": schema}
            for name, schema in _gpu_fields().items()
        ),
    ]


def missing_from(deployed: Schema) -> list[Schema]:
    """Return the patch for the deployed CRD as it is now, which is empty if it lacks nothing."""
    version = deployed["spec"]["versions"][0]
    fields = version["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"]
    is_current = all(fields.get(name) == schema for name, schema in _gpu_fields().items())
    patch = [] if is_current else deployed_patch()
    # A patch cannot add to a list only once, so `deployed_patch` leaves the columns out.
    columns = version.get("additionalPrinterColumns", [])
    paths = {each["jsonPath"] for each in columns}
    if more := [each for each in _count_columns("GPUs ") if each["jsonPath"] not in paths]:
        unchanged = {
            "path": "/metadata/resourceVersion",
            "value": deployed["metadata"]["resourceVersion"],
        }
        path = "/spec/versions/0/additionalPrinterColumns"
        patch += [
            {"op": "replace", **unchanged},
            {"op": "add", "path": path, "value": columns + more},
        ]
    return patch


def _count_columns(prefix: str = "") -> list[Schema]:
    names = ("Free", "Used", "Fenced")
    return [
        _column(prefix + each, f".status.gpu.counts.{each.lower()}", "integer") for each in names
    ]


def _gpu_fields() -> dict[str, Schema]:
    device = _object(
        pciAddress=_string("The physical function's address."),
        vendor=_string(),
        model=_string(),
        vendorId=_string(),
        productId=_string(),
        driver=_string("Left out when unbound."),
        numaNode=_integer("Left out when unknown."),
        iommuGroup=_integer("Left out without an IOMMU."),
        health=_string() | {"enum": [health.value for health in Health]},
        healthReason=_string("A stable code. Left out when Healthy."),
        healthMessage=_string("Left out when Healthy."),
        fenced=_typed("boolean", "Left out unless true. status.gpu.fences has the details."),
        mdevCapable=_boolean(),
        mdevTypes=_list(
            _object(
                name=_string(),
                description=_string(),
                maxInstances=_integer("For the whole card. Left out if the driver does not say."),
                availableInstances=_integer("How many more the card can create."),
            )
        ),
        vgpuTypes=_list(
            _object(name=_string(), description=_string()),
            "Types that NVIDIA's vendor VFIO framework can create now.",
        ),
    ) | {"required": ["pciAddress"]}
    return {
        "gpuDevices": _list(device, "The host's physical GPUs, by address.")
        | {"x-kubernetes-list-type": "atomic"},
        "gpu": _typed("object", "All else that the node agent knows. Absent means unknown.")
        | _OPEN
        | {"x-kubernetes-map-type": "atomic"},
    }


def _conditions() -> Schema:
    condition = _object(
        type=_string() | {"maxLength": 316},
        status=_string() | {"enum": ["True", "False", "Unknown"]},
        reason=_string() | {"minLength": 1, "maxLength": 1024},
        message=_string() | {"maxLength": 32768},
        lastTransitionTime=_string() | {"format": "date-time"},
        observedGeneration=_integer() | {"format": "int64", "minimum": 0},
    ) | {"required": ["type", "status", "reason", "message", "lastTransitionTime"]}
    return _list(condition) | {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }


def _definition(
    kind: str, short: str, spec: Schema, status: Schema, columns: list[Schema]
) -> Schema:
    singular = kind.lower()
    age = _column("Age", ".metadata.creationTimestamp", "date")
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{singular}s.{names.DOCUMENTED_GROUP}"},
        "spec": {
            "group": names.DOCUMENTED_GROUP,
            "scope": "Cluster",
            "names": {
                "kind": kind,
                "singular": singular,
                "plural": f"{singular}s",
                "shortNames": [short],
            },
            "versions": [
                {
                    "name": "v1",
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [*columns, age],
                    "schema": {"openAPIV3Schema": _object(spec=spec, status=status)},
                }
            ],
        },
    }


def _column(name: str, path: str, kind: str = "string", wide: bool = False) -> Schema:
    return {"name": name, "type": kind, "jsonPath": path, **({"priority": 1} if wide else {})}


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _typed(kind: str, description: str | None) -> Schema:
    return {"type": kind, **({"description": description} if description else {})}


def _string(description: str | None = None) -> Schema:
    return _typed("string", description)


def _integer(description: str | None = None) -> Schema:
    return _typed("integer", description)


def _boolean() -> Schema:
    return _typed("boolean", None)


def _list(items: Schema, description: str | None = None) -> Schema:
    return _typed("array", description) | {"items": items}


def _strings(description: str | None = None) -> Schema:
    return _list(_string(), description)


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}
