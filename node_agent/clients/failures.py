"""Error handling that the Placement and Kubernetes clients share."""

import contextlib
import http.client
import ssl
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import tenacity

from node_agent.clients.large_answers import LargeAnswers
from node_agent.model.errors import AgentError, ConnectionClosed, Stale
from node_agent.model.text import one_line, without_secrets

T = TypeVar("T")

WARM_UP_SECONDS = 60.0
"""After an outage, a server may refuse for a while, until it has loaded its rights and its CRDs."""

CONFLICT_ATTEMPTS = 8
_CLOSED_CONNECTION_RETRIES = 2
_LARGE_BYTES = 1 << 20
_LARGE_ANSWERS = LargeAnswers()


def network_cause(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """Describe a network error in words that are the same each time.

    The libraries' messages include object addresses, so each retry would rewrite a condition.
    """
    chain = list(_chain(error))
    for each in reversed(chain):
        if isinstance(each, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted: {each.verify_message}"
        if isinstance(each, TimeoutError):
            return "it timed out"
        if isinstance(each, OSError) and each.strerror:
            return one_line(each.strerror)
    return one_line(without_secrets(str(chain[-1]), secrets), 200) or type(chain[-1]).__name__


def is_hang_up(error: BaseException) -> bool:
    """Whether the server closed a connection that was open."""
    kinds = (ssl.SSLEOFError, BrokenPipeError, ConnectionResetError, http.client.IncompleteRead)
    return any(isinstance(each, kinds) for each in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


class _Fields(dict[str, Any]):
    """A JSON object that raises the caller's error for a missing key."""

    def __init__(self, wrong_server: Callable[[], AgentError], fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._wrong_server = wrong_server

    def __missing__(self, key: str) -> None:
        self.clear()  # The error's traceback would keep the answer until a garbage collection.
        raise self._wrong_server()


def parse_reply(data: bytes, wrong_server: Callable[[], AgentError]) -> dict[str, Any]:
    """Parse a JSON object.

    Raise `wrong_server()` if it is not one, or when a missing field is read. A wrong address often
    leads to some other server, which answers 200 to everything.
    """
    try:
        with _LARGE_ANSWERS.turn() if len(data) > _LARGE_BYTES else contextlib.nullcontext():
            # The json module would first copy the text, at up to four times its size.
            document = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        del document
        raise wrong_server()
    return _Fields(wrong_server, document)


def retry_read(method: str, send: Callable[[], T]) -> T:
    """Send a request, and repeat it once if it only reads and has met a closed connection."""
    if method == "GET":
        with contextlib.suppress(ConnectionClosed):
            return send()
    return send()


def retry_when_stale(attempt: Callable[[], T], reread: Callable[[], object]) -> T:
    """Run `attempt`. After a conflict, call `reread` and retry, a bounded number of times.

    The same goes for a write that has met a closed connection, since it may have arrived.
    """
    closed_connections = 0

    def is_worth_retrying(error: BaseException) -> bool:
        nonlocal closed_connections
        if isinstance(error, ConnectionClosed):
            closed_connections += 1
            return closed_connections <= _CLOSED_CONNECTION_RETRIES
        return isinstance(error, Stale)

    for each in tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_worth_retrying),
        stop=tenacity.stop_after_attempt(CONFLICT_ATTEMPTS),
        wait=tenacity.wait_random_exponential(multiplier=0.01, max=0.5),
        reraise=True,
    ):
        with each:
            if each.retry_state.attempt_number > 1:
                reread()
            result = attempt()
    return result
