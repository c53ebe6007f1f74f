"""The kubelet's gRPC interfaces. They need the extra [kubelet]."""

import os

from node_agent.model.errors import BadInput

# gRPC reads these once, on import. Its log adds nothing to the agent's errors, and a child that
# runs fmpm needs no fork support.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

try:
    import google.protobuf  # noqa: F401
    import grpc  # noqa: F401
except ImportError as error:
    raise BadInput(
        "KubeletExtraMissing",
        f"[kubelet] plugins is set, and {error.name} is not installed",
        "Install hypervisor-node-agent with its extra [kubelet].",
    ) from None
