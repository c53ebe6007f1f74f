"""The `patch-crd` command, with which the chart adds the GPU fields to the operator's CRD."""

import contextlib

from node_agent.agent.changes import Changes
from node_agent.clients.failures import retry_when_stale
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.cmd.invocation import Invocation
from node_agent.features.generate.policy import crd
from node_agent.model.errors import Refused
from node_agent.model.hypervisor import DEPLOYED_GROUP
from node_agent.model.outcome import Change

_NAME = f"hypervisors.{DEPLOYED_GROUP}"
_PATH = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{_NAME}"
_JSON_PATCH = {"Content-Type": "application/json-patch+json"}


def patch_crd(call: Invocation) -> int:
    result = Changes.none(call.arguments.dry_run)

    def attempt() -> None:
        if (reply := api.request("GET", _PATH, allow=(404,))).status == 404:
            remedy = "Install CobaltCore's operator first, or use `node-agent generate crd`."
            raise Refused("CRDMissing", f"The cluster has no CRD {_NAME}", remedy)
        if patch := crd.missing_from(reply.body):
            if not result.dry_run:
                api.request("PATCH", _PATH, patch, _JSON_PATCH)
            result.changes.append(Change("kubernetes", "add the GPU fields to", _NAME))

    with contextlib.closing(KubernetesApi(call.settings.kubernetes)) as api:
        retry_when_stale(attempt, lambda: None)
    return call.report(result, nothing="Nothing to change.")
