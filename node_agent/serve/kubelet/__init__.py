"""The device plugins' side of the kubelet's gRPC interface."""

import node_agent.clients.kubelet  # noqa: F401  (It sets gRPC up, or says that it is missing.)
