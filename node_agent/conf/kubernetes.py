"""The [kubernetes] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import Seconds
from node_agent.model.hypervisor import API_GROUPS


class KubernetesOptions(Group, section="kubernetes"):
    """How to reach the Hypervisor object."""

    enabled: bool = option(cfg.BoolOpt, default=True, help="Publish to the Hypervisor object.")
    kubeconfig: str | None = option(
        cfg.StrOpt, help="A kubeconfig file. By default, the pod's service account."
    )
    api_group: str | None = option(
        cfg.StrOpt,
        choices=[None, *API_GROUPS],
        help="The Hypervisor's API group. By default whichever is served, and kvm.cloud.sap "
        "if both are.",
    )
    timeout: float = option(
        cfg.Opt,
        type=Seconds(600),
        default=5,
        help="Seconds to wait for the API server's answer to one request.",
    )
