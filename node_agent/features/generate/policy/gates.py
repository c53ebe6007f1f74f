"""The admission policies that make CobaltCore's operator wait for the agent's conditions.

The operator retries a status write that is refused. Each policy denies only the write that would
make a condition true, since denying the state would make every later write fail.
"""

from collections.abc import Iterator

from node_agent.model.hypervisor import API_GROUPS, DECOMMISSIONED, EVICTABLE, ONBOARDED
from node_agent.model.plain_json import Json
from node_agent.model.text import slug

DEFAULT_SELECTOR = "node-agent.c5c3.io/gated=true"
LET_THROUGH = "node-agent.c5c3.io/let-through"

_VERSION = "admissionregistration.k8s.io/v1"
_HYPERVISORS, _EVICTIONS = "hypervisor", "eviction"


def documents(selector: Json) -> list[Json]:
    """Return each policy, followed by its binding."""
    onboarding = (
        f"({_becomes('TraitsUpdated')} && {_has('object', 'Onboarding')})"
        f" || {_becomes('Onboarding', 'False', 'Succeeded')}"
    )
    draining = _becomes("PreflightChecksSucceeded")
    gates = (
        _policy("onboarding", _HYPERVISORS, onboarding, ONBOARDED, "onboard"),
        _policy("eviction", _EVICTIONS, draining, EVICTABLE, "preflight"),
        _policy(
            "offboarding",
            _HYPERVISORS,
            _becomes("AgentPodsEvicted"),
            DECOMMISSIONED,
            "decommission --dry-run",
        ),
    )
    found = [
        each
        for gate in gates
        for each in (gate, _binding(gate, matchResources={"objectSelector": selector}))
    ]
    return [*found, *(each for group in API_GROUPS for each in _by_host(group, draining, selector))]


def _by_host(group: str, draining: str, selector: Json) -> Iterator[Json]:
    """Hold a selected Hypervisor's Evictions, since the operator copies only some labels."""
    policy = _policy(slug("eviction", group), _EVICTIONS, draining, EVICTABLE, "preflight")
    spec = policy["spec"]
    spec["paramKind"] = {"apiVersion": f"{group}/v1", "kind": "Hypervisor"}
    # Until the API server has listed the Hypervisors, failing would hold every host.
    spec["failurePolicy"] = "Ignore"
    spec["matchConstraints"]["resourceRules"][0]["apiGroups"] = [group]
    own = f"params.metadata.name == object.spec.hypervisor && !{_is_let_through('params')}"
    spec["matchConditions"].insert(0, {"name": "of-this-host", "expression": own})
    yield policy
    yield _binding(policy, paramRef={"selector": selector, "parameterNotFoundAction": "Allow"})


def _policy(name: str, kind: str, transition: str, condition: str, command: str) -> Json:
    found = f"object.?status.?conditions.orValue([]).filter(c, c.type == '{condition}')"
    said = "variables.found[0].reason + ': ' + variables.found[0].message.split('\\n')[0]"
    message = (
        f"'{kind.title()} ' + object.metadata.name + ' waits for {condition}=True. '"
        f" + variables.state + ' See `kubectl describe {kind} ' + object.metadata.name"
        f" + '`, or run `node-agent {command}` on the host. The annotation {LET_THROUGH} on"
        f" the {kind.title()} opens this gate.'"
    )
    state = (
        "size(variables.found) == 0 ? 'The node agent has not set it.' : 'It is '"
        f" + ({said}).find('^.{{0,600}}')"
    )
    rule = {
        "apiGroups": list(API_GROUPS),
        "apiVersions": ["*"],
        "operations": ["UPDATE"],
        "resources": [f"{kind}s/status"],
    }
    return {
        "apiVersion": _VERSION,
        "kind": "ValidatingAdmissionPolicy",
        "metadata": {"name": f"node-agent-gate-{name}"},
        "spec": {
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [
                {"name": "is-the-transition", "expression": transition},
                {"name": "not-let-through", "expression": f"!{_is_let_through('object')}"},
            ],
            "variables": [
                {"name": "found", "expression": found},
                {"name": "state", "expression": state},
            ],
            "validations": [
                {
                    "expression": "variables.found.exists(c, c.status == 'True')",
                    "message": f"It waits for {condition}=True. See `kubectl describe {kind}`.",
                    "messageExpression": message,
                    "reason": "Forbidden",
                }
            ],
        },
    }


def _binding(policy: Json, **spec: Json) -> Json:
    name = policy["metadata"]["name"]
    return {
        "apiVersion": _VERSION,
        "kind": "ValidatingAdmissionPolicyBinding",
        "metadata": {"name": name},
        "spec": {"policyName": name, "validationActions": ["Deny"], **spec},
    }


def _has(side: str, kind: str, status: str = "True", reason: str | None = None) -> str:
    tests = f"c.type == '{kind}' && c.status == '{status}'"
    tests += f" && c.reason == '{reason}'" if reason else ""
    return f"{side}.?status.?conditions.orValue([]).exists(c, {tests})"


def _becomes(kind: str, status: str = "True", reason: str | None = None) -> str:
    return f"({_has('object', kind, status, reason)} && !{_has('oldObject', kind, status, reason)})"


def _is_let_through(side: str) -> str:
    return f"{side}.metadata.?annotations[?'{LET_THROUGH}'].hasValue()"
