"""The agent's gRPC calls to the kubelet."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from node_agent.clients.sockets import short_path
from node_agent.features.kubelet.client.messages import MESSAGES
from node_agent.features.kubelet.model import PodDevices, PodReading
from node_agent.model.errors import Unreachable
from node_agent.model.text import one_line

REGISTRY = "kubelet.sock"
MAX_REPLY_BYTES = 2 << 20
MOST_ASSIGNMENTS = 4096
"""An assignment is the devices of one resource that one container has."""
_TIMEOUT_SECONDS = 10.0
_CHANNEL_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    # Otherwise a new channel would inherit the last one's backoff.
    ("grpc.use_local_subchannel_pool", 1),
)


def register(directory: str, endpoint: str, resource: str, options: Mapping[str, bool]) -> None:
    """Register an endpoint. It must be served already: the kubelet calls it before it answers."""
    request = MESSAGES["RegisterRequest"](
        version="v1beta1", endpoint=endpoint, resource_name=resource, options=options
    )
    _call(os.path.join(directory, REGISTRY), "/v1beta1.Registration/Register", request, "Empty")


def read_pods(path: str) -> PodReading:
    before = socket_identity(path)
    reply = _call(
        path, "/v1.PodResourcesLister/List", MESSAGES["Empty"](), "ListPodResourcesResponse"
    )
    held: dict[tuple[str, str, str, str], set[str]] = {}
    for pod in reply.pods:
        for container in pod.containers:
            for each in container.devices:  # A resource is listed once for each NUMA node.
                key = pod.namespace, pod.name, container.name, each.resource_name
                held.setdefault(key, set()).update(each.ids)
                if len(held) > MOST_ASSIGNMENTS:
                    cause = f"it lists more than {MOST_ASSIGNMENTS:,} assignments of devices"
                    raise _unreachable(path, cause)
    if socket_identity(path) != before:
        raise _unreachable(path, "it has just restarted")
    return PodReading(
        tuple(sorted(PodDevices(*k, tuple(sorted(v))) for k, v in held.items())), before
    )


def socket_identity(socket: str) -> str | None:
    """Return a value that changes whenever the socket is recreated, or None if it is missing."""
    try:
        status = os.stat(socket)
    except OSError:
        return None
    return f"{status.st_ino}-{status.st_mtime_ns}"


@contextlib.contextmanager
def channel(path: str) -> Iterator[grpc.Channel]:
    with (
        short_path(path) as short,
        grpc.insecure_channel(f"unix:{short}", _CHANNEL_OPTIONS) as opened,
    ):
        yield opened


def _call(path: str, method: str, request: Any, reply: str) -> Any:
    try:
        os.stat(path)
        with channel(path) as opened:
            call = opened.unary_unary(
                method, type(request).SerializeToString, MESSAGES[reply].FromString
            )
            return call(request, timeout=_TIMEOUT_SECONDS)
    except OSError as error:
        raise _unreachable(path, error.strerror or "") from None
    except grpc.RpcError as error:
        # For these codes the details come from gRPC itself, and differ each time.
        silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        cause = "no answer" if silent else one_line(error.details() or "")
        if "larger than max" in cause:
            cause = f"its answer exceeds {MAX_REPLY_BYTES >> 20} MiB"
        raise _unreachable(path, cause) from None


def _unreachable(path: str, cause: str) -> Unreachable:
    remedy = "Check that it runs, and the paths in [kubelet]."
    return Unreachable(
        "KubeletUnreachable", f"The kubelet at {path} cannot be used ({cause})", remedy
    )
