"""libvirt's hook by way of the running service, which saves it the start of a process."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import falcon

from node_agent.features.fabric import hook
from node_agent.features.fabric.controller import FabricController
from node_agent.serve.arguments import MAX_BODY_BYTES


class HookRoute:
    PATH = "/v1/fabric/hook/{operation}"

    def __init__(
        self, keeper: FabricController, seat: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._keeper = keeper
        self._seat = seat

    def on_post(self, request: falcon.Request, reply: falcon.Response, operation: str) -> None:
        if operation not in hook.STEPS:
            raise falcon.HTTPNotFound
        guest = hook.parse(request.stream.read(MAX_BODY_BYTES))
        with self._seat():
            self._keeper.run_hook(operation, guest)
        reply.media = {"status": "ok"}
