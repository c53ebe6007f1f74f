"""The [kubernetes] group."""

from oslo_config import cfg

from node_agent.conf.types import Seconds
from node_agent.model.hypervisor import API_GROUPS

GROUP = "kubernetes"
OPTIONS = [
    cfg.BoolOpt("enabled", default=True, help="Publish to the Hypervisor object."),
    cfg.StrOpt("kubeconfig", help="A kubeconfig file. By default, the pod's service account."),
    cfg.StrOpt(
        "api_group",
        choices=[None, *API_GROUPS],
        help="The Hypervisor's API group. By default whichever is served, and kvm.cloud.sap "
        "if both are.",
    ),
    cfg.Opt(
        "timeout",
        type=Seconds(600),
        default=5,
        help="Seconds to wait for the API server's answer to one request.",
    ),
]
