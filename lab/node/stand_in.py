"""Calls a device plugin as a kubelet would, and makes the calls that a real one never does."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import grpc

from lab.waiting import until
from node_agent.clients.sockets import short_path
from node_agent.features.kubelet.client import calls
from node_agent.features.kubelet.client.messages import MESSAGES


class Plugin:
    def __init__(self, channel: grpc.Channel, on_list: Callable[[], None]) -> None:
        self.devices: dict[str, Any] = {}
        self.lists = 0
        self._channel = channel
        self._on_list = on_list
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def healthy(self) -> set[str]:
        return {name for name, each in self.devices.items() if each.health == "Healthy"}

    def allocate(self, *ids: str) -> tuple[dict[str, str], list[str]]:
        """A container's environment and device nodes."""
        (response,) = self._call(
            "Allocate", "IdsByContainer", "AllocateResponse", {"ids": ids}
        ).containers
        return {e.name: e.value for e in response.environment}, [
            e.host_path for e in response.devices
        ]

    def prefer(self, size: int, *required: str, among: Iterable[str] | None = None) -> list[str]:
        wish = {"available": among or self.healthy, "must_include": required, "size": size}
        reply = self._call(
            "GetPreferredAllocation", "PreferredAllocationRequest", "IdsByContainer", wish
        )
        return sorted(reply.containers[0].ids)

    def before_start(self, *ids: str) -> None:
        request = MESSAGES["Ids"](ids=ids).SerializeToString()
        self._channel.unary_unary("/v1beta1.DevicePlugin/PreStartContainer")(request, timeout=30)

    def options(self) -> Any:
        call = self._channel.unary_unary(
            "/v1beta1.DevicePlugin/GetDevicePluginOptions",
            bytes,
            MESSAGES["DevicePluginOptions"].FromString,
        )
        return call(b"", timeout=30)

    def _call(self, method: str, request: str, reply: str, container: object) -> Any:
        call = self._channel.unary_unary(
            f"/v1beta1.DevicePlugin/{method}",
            MESSAGES[request].SerializeToString,
            MESSAGES[reply].FromString,
        )
        return call(MESSAGES[request](containers=[container]), timeout=30)

    def _watch(self) -> None:
        call = self._channel.unary_stream(
            "/v1beta1.DevicePlugin/ListAndWatch", bytes, MESSAGES["ListAndWatchResponse"].FromString
        )
        with contextlib.suppress(grpc.RpcError):
            for reply in call(b""):
                self.devices = {each.id: each for each in reply.devices}
                self._on_list()
                self.lists += 1


class StandInKubelet:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "device-plugins"
        self._sockets = self._folder / calls.REGISTRY, folder / "pod-resources/kubelet.sock"
        self.settings = {"directory": self._folder, "interval": 0.1}
        """For the agent's [kubelet] group."""
        self.pods: dict[str, tuple[str, list[str]]] = {}
        """Each one's resource and devices."""
        self.checkpoint = self._folder / "kubelet_internal_checkpoint"
        self.init_containers: dict[str, tuple[str, list[str]]] | None = None
        """Like `pods`, but never listed. Unless it is None, the kubelet keeps a checkpoint."""
        self._writing = threading.Lock()
        self.plugins: dict[str, Plugin] = {}
        self._running = contextlib.ExitStack()

    def plugin(self, resource: str) -> Plugin:
        until(lambda: resource in self.plugins and self.plugins[resource].lists)
        return self.plugins[resource]

    def write_checkpoint(self) -> None:
        """A kubelet does this after an Allocate and for each list of devices, not as a pod ends."""
        if self.init_containers is None:
            return
        with self._writing:
            entries = [
                {
                    "PodUID": f"uid-of-{name}",
                    "ContainerName": container,
                    "ResourceName": resource,
                    "DeviceIDs": {"-1": ids},
                }
                for container, pods in (("init", self.init_containers), ("c", self.pods))
                for name, (resource, ids) in list(pods.items())
            ]
            draft = self._folder / ".draft"
            draft.write_text(json.dumps({"Data": {"PodDeviceEntries": entries or None}}))
            draft.replace(self.checkpoint)

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()

    def __enter__(self) -> Self:
        self.plugins = {}
        for socket in self._folder.glob("*.sock"):
            socket.unlink()
        methods: dict[str, tuple[str, Callable[..., bytes]]] = {
            "v1beta1.Registration": ("Register", self._register),
            "v1.PodResourcesLister": ("List", self._list),
        }
        handlers = [
            grpc.method_handlers_generic_handler(
                service, {name: grpc.unary_unary_rpc_method_handler(work)}
            )
            for service, (name, work) in methods.items()
        ]
        server = grpc.server(ThreadPoolExecutor(4), handlers)
        for socket in self._sockets:
            socket.parent.mkdir(parents=True, exist_ok=True)
            server.add_insecure_port(f"unix:{self._running.enter_context(short_path(str(socket)))}")
        server.start()
        self._running.callback(lambda: server.stop(None).wait())
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def _register(self, raw: bytes, _: object) -> bytes:
        request = MESSAGES["RegisterRequest"].FromString(raw)
        channel = self._running.enter_context(calls.channel(str(self._folder / request.endpoint)))
        self.plugins[request.resource_name] = Plugin(channel, self.write_checkpoint)
        return b""

    def _list(self, *_: object) -> bytes:
        pods = [
            {
                "namespace": "default",
                "name": name,
                "containers": [{"name": "c", "devices": [{"resource_name": resource, "ids": ids}]}],
            }
            for name, (resource, ids) in list(self.pods.items())
        ]
        return bytes(MESSAGES["ListPodResourcesResponse"](pods=pods).SerializeToString())
