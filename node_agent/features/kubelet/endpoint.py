"""Serves one resource on a socket of its own, as the kubelet requires."""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from node_agent.clients.sockets import short_path
from node_agent.features.kubelet.allocator import DeviceAllocator
from node_agent.features.kubelet.client import calls
from node_agent.features.kubelet.client.messages import MESSAGES
from node_agent.features.kubelet.model import FABRIC, ContainerAllocation, Unit
from node_agent.model.errors import AgentError, BadInput, Refused, Unreachable

LOG = logging.getLogger(__name__)

_THREADS = 8
_CODES = {
    BadInput: grpc.StatusCode.INVALID_ARGUMENT,
    Refused: grpc.StatusCode.FAILED_PRECONDITION,
    Unreachable: grpc.StatusCode.UNAVAILABLE,
}


class Endpoint:
    """The gRPC server of the device plugin API for one resource."""

    def __init__(
        self,
        resource: str,
        directory: str,
        allocator: DeviceAllocator,
        on_hang_up: Callable[[], None],
    ) -> None:
        self.resource = resource
        # The kubelet's own limit on a socket's path applies, and a resource's name can be long.
        digest = hashlib.sha256(resource.encode()).hexdigest()[:8]
        self.name = f"node-agent-{resource.partition('/')[2][:24]}-{digest}.sock"
        self.options = {
            "get_preferred_allocation_available": True,
            "pre_start_required": allocator.resource(resource).plugin == FABRIC,
        }
        self.watchers = 0
        self._path = os.path.join(directory, self.name)
        self._allocator = allocator
        self._on_hang_up = on_hang_up
        self._changed = threading.Condition()
        self._repeats = 0
        self._running = contextlib.ExitStack()
        self._socket: str | None = None

    @property
    def is_served(self) -> bool:
        """Whether its socket is still in place. A starting kubelet deletes the plugins' sockets."""
        return self._socket is not None and calls.socket_identity(self._path) == self._socket

    def start(self) -> None:
        self.stop()
        try:
            short = self._running.enter_context(short_path(self._path))
            threads = ThreadPoolExecutor(_THREADS, "kubelet")
            self._running.callback(threads.shutdown, wait=False)
            server = grpc.server(threads, [self._handlers()])
            server.add_insecure_port(f"unix:{short}")
            os.chmod(self._path, 0o600)
        except (OSError, RuntimeError) as error:
            cause = f"Cannot serve {self._path}: {getattr(error, 'strerror', 'binding it failed')}"
            remedy = (
                "Check [kubelet] directory, and that the agent may write there. "
                "If the folder was recreated, as after a reset of the node, restart the service."
            )
            raise Unreachable("KubeletUnreachable", cause, remedy) from None
        server.start()
        self._running.callback(lambda: server.stop(None).wait())
        self._socket = calls.socket_identity(self._path)

    def stop(self) -> None:
        self._socket = None
        self._running.close()

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def send_again(self) -> None:
        """Send the list of devices though it has not changed."""
        with self._changed:
            self._repeats += 1
            self._changed.notify_all()

    def _handlers(self) -> grpc.GenericRpcHandler:
        def unary(work: Callable[[Any], Any], request: str, reply: str) -> Any:
            def answer(message: Any, context: grpc.ServicerContext) -> Any:
                with self._as_grpc_errors(context):
                    return MESSAGES[reply](**work(message))

            return grpc.unary_unary_rpc_method_handler(answer, *_codecs(request, reply))

        methods = {
            "GetDevicePluginOptions": unary(lambda _: self.options, "Empty", "DevicePluginOptions"),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(
                self._list_and_watch, *_codecs("Empty", "ListAndWatchResponse")
            ),
            "GetPreferredAllocation": unary(
                self._prefer, "PreferredAllocationRequest", "IdsByContainer"
            ),
            "Allocate": unary(self._allocate, "IdsByContainer", "AllocateResponse"),
            "PreStartContainer": unary(self._prepare, "Ids", "Empty"),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    def _list_and_watch(self, _: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        def current() -> list[dict[str, Any]]:
            return list(map(_device, self._allocator.resource(self.resource).units.values()))

        sent = None
        context.add_callback(self.notify)
        with self._changed:
            self.watchers += 1
        try:
            while context.is_active():
                with self._changed:
                    if (due := (current(), self._repeats)) == sent and context.is_active():
                        self._changed.wait()
                if due != sent:
                    sent = due
                    yield MESSAGES["ListAndWatchResponse"](devices=due[0])
        finally:
            with self._changed:
                self.watchers -= 1
            self._on_hang_up()

    def _prefer(self, request: Any) -> dict[str, Any]:
        return {
            "containers": [
                {"ids": self._allocator.prefer(self.resource, w.available, w.must_include, w.size)}
                for w in request.containers
            ]
        }

    def _allocate(self, request: Any) -> dict[str, Any]:
        allocations = self._allocator.allocate(
            self.resource, [each.ids for each in request.containers]
        )
        return {"containers": list(map(_allocation, allocations))}

    def _prepare(self, request: Any) -> dict[str, Any]:
        self._allocator.prepare(self.resource, request.ids)
        return {}

    @contextlib.contextmanager
    def _as_grpc_errors(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
            return
        except AgentError as error:
            message = str(error)
            code = next((c for k, c in _CODES.items() if isinstance(error, k)), _CODES[Refused])
        except Exception:
            LOG.exception("A request for %s failed unexpectedly", self.resource)
            code, message = grpc.StatusCode.INTERNAL, "See the agent's log."
        LOG.warning("kubelet: refused a request for %s. %s", self.resource, message)
        context.abort(code, message)


def _codecs(request: str, reply: str) -> tuple[Any, Any]:
    return MESSAGES[request].FromString, MESSAGES[reply].SerializeToString


def _device(unit: Unit) -> dict[str, Any]:
    device: dict[str, Any] = {"id": unit.id, "health": "Unhealthy" if unit.problem else "Healthy"}
    if unit.numa_nodes:
        device["topology"] = {"nodes": [{"id": node} for node in unit.numa_nodes]}
    return device


def _allocation(allocation: ContainerAllocation) -> dict[str, Any]:
    return {
        "environment": [{"name": name, "value": v} for name, v in allocation.environment.items()],
        "devices": [
            {"container_path": path, "host_path": path, "permissions": "mrw"}
            for path in allocation.nodes
        ],
    }
