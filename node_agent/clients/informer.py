"""Caches Kubernetes objects by list and watch, surviving restarts and expired resource versions."""

import logging
import random
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

from node_agent.clients.failures import WARM_UP_SECONDS
from node_agent.clients.kubernetes import METADATA_LIST, METADATA_ONLY, KubernetesApi
from node_agent.model.errors import AgentError, BadInput, Unreachable
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_WATCH_SECONDS = (300, 600)
_FIRST_PAUSE, _OUTAGE_PAUSE, _REFUSAL_PAUSE = 0.5, 20.0, 300.0


class Informer(Generic[T]):
    """A cache of `reduce(object)` by name. It omits objects for which `reduce` returns None."""

    def __init__(
        self,
        api: KubernetesApi,
        path: Callable[[], str],
        selectors: tuple[str | None, ...],
        reduce: Callable[[dict[str, Any]], T | None],
        on_change: Callable[[], None],
        metadata_only: bool = False,
    ) -> None:
        """`selectors` are field selectors. The first that the server accepts is used."""
        self.objects: dict[str, T] | None = None
        self._api = api
        self._path = path
        self._selectors = selectors
        self._reduce = reduce
        self._on_change = on_change
        self._metadata_only = metadata_only
        self._selection: dict[str, str] = {}
        self._position: tuple[str, str] | None = None
        """The path that was listed, and the resourceVersion that has been reached."""

    def start(self, name: str) -> None:
        spawn(name, self._run)

    def _run(self) -> None:
        pause, last_problem = _FIRST_PAUSE, None
        warm_at = 0.0
        while True:
            began, longest, problem = time.monotonic(), _OUTAGE_PAUSE, None
            try:
                self._watch()
            except Unreachable as error:  # The publisher reports an outage.
                time.sleep(error.retry_after)
                warm_at = time.monotonic() + WARM_UP_SECONDS
            except AgentError as error:
                self._position = None
                if time.monotonic() >= warm_at:
                    longest = _REFUSAL_PAUSE
                problem = str(error) if isinstance(error, BadInput) else None
            except Exception as error:
                self._position, problem = None, repr(error)
            if problem and problem != last_problem:
                LOG.warning("A Kubernetes watch failed, so changes may be missed: %s", problem)
            last_problem = problem
            lasted = time.monotonic() - began > _OUTAGE_PAUSE
            pause = _FIRST_PAUSE if lasted else min(2 * pause, longest)
            time.sleep(random.uniform(0.1, 1) * pause)

    def _watch(self) -> None:
        path = self._path()
        if self._position is None or self._position[0] != path:
            self._position = path, self._list(path)
        seconds = random.randint(*_WATCH_SECONDS)
        query = self._selection | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._position[1],
            "timeoutSeconds": str(seconds),
        }
        headers = METADATA_ONLY if self._metadata_only else None
        for event in self._api.stream(f"{path}?{urlencode(query)}", seconds, headers):
            if event["type"] == "ERROR":  # The version has expired, or etcd was replaced.
                self._position = None
                return
            metadata = event["object"]["metadata"]
            self._position = path, metadata["resourceVersion"]
            if event["type"] != "BOOKMARK":
                objects = dict(self.objects or {})
                objects.pop(metadata["name"], None)
                added = [] if event["type"] == "DELETED" else [event["object"]]
                self._keep(objects | self._reduced(added))

    def _list(self, path: str) -> str:
        for selector in self._selectors[:-1]:
            query = urlencode({"fieldSelector": selector, "limit": 1})
            if self._api.request("GET", f"{path}?{query}", allow=(400,)).status != 400:
                break
        else:
            selector = self._selectors[-1]
        self._selection = {"fieldSelector": selector} if selector else {}
        objects: dict[str, T] = {}
        headers = METADATA_LIST if self._metadata_only else None
        for page in self._api.pages(path, self._selection, headers):
            objects |= self._reduced(page["items"])
        self._keep(objects)
        return str(page["metadata"]["resourceVersion"])

    def _reduced(self, documents: list[dict[str, Any]]) -> dict[str, T]:
        reduced = {each["metadata"]["name"]: self._reduce(each) for each in documents}
        return {name: value for name, value in reduced.items() if value is not None}

    def _keep(self, objects: dict[str, T]) -> None:
        changed, self.objects = objects != self.objects, objects
        if changed:
            self._on_change()
