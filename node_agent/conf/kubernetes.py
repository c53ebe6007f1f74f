"""The [kubernetes] group."""

from node_agent.conf.group import Group, flag, seconds, text
from node_agent.model.hypervisor import API_GROUPS


class KubernetesOptions(Group, section="kubernetes"):
    """How to reach the Hypervisor object."""

    enabled: bool = flag("Publish to the Hypervisor object.", default=True)
    kubeconfig: str | None = text("A kubeconfig file. By default, the pod's service account.")
    api_group: str | None = text(
        "The Hypervisor's API group. By default whichever is served, and kvm.cloud.sap "
        "if both are.",
        choices=[None, *API_GROUPS],
    )
    timeout: float = seconds("Timeout of one API request, in seconds.", default=5, max=600)
    lease_namespace: str = text(
        "The namespace of the agents' heartbeat Leases. It must be the same for the whole fleet.",
        default="default",
        regex=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$",
    )
