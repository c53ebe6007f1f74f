"""An operation, defined once for the HTTP API, its OpenAPI document and the command line."""

import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.documents import Document

A = TypeVar("A", bound="Arguments")
R = TypeVar("R", bound=Document)

FROM_COMMAND = "Node-Agent-Command"
"""A request with this header gets a failed operation's result exactly as the command prints it."""


class Arguments(Document, forbid_unknown_fields=True):
    """An operation's arguments. A misspelt one is refused, and never ignored."""


class ChangeArguments(Arguments, kw_only=True):
    """The arguments of an operation that changes something."""

    dry_run: Annotated[bool, Meta(description="Change nothing.")] = False


@dataclass(frozen=True)
class Route(Generic[A, R]):
    """An operation and its place in the API. A {name} in the path is one of its arguments."""

    method: str
    path: str
    run: Callable[[Agent, A], R]
    """Its annotations give the schemas, and its docstring's first line the summary."""
    slot_seconds: float | None = None
    """If it may wait for a lock: how long a request waits for one of the few slots for those."""
    raw_body: str | None = None
    """The argument that takes the request's body as text. Such a route is no public API."""

    @property
    def arguments(self) -> type[A]:
        return typing.cast(type[A], self.run.__annotations__["arguments"])

    @property
    def result(self) -> type[R]:
        return typing.cast(type[R], self.run.__annotations__["return"])

    @property
    def path_fields(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)

    @property
    def has_body(self) -> bool:
        """Whether its arguments go in a JSON body. Otherwise they go in the query."""
        return self.method in ("POST", "PUT")


def route(
    method: str, path: str, slot_seconds: float | None = None, raw_body: str | None = None
) -> Callable[[Callable[[Agent, A], R]], Route[A, R]]:
    """Make a Route of a function of `agent` and `arguments`."""
    return lambda run: Route(method, path, run, slot_seconds, raw_body)
