"""What the two clients share: naming a failure, and trying again after a conflict."""

import json
import ssl
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tenacity

from node_agent.model.errors import AgentError, Stale
from node_agent.model.text import one_line

T = TypeVar("T")

CONFLICT_ATTEMPTS = 8


def network_cause(error: BaseException) -> str:
    """The same words each time. Libraries add object addresses, which would rewrite a condition."""
    chain = list(_chain(error))
    for each in reversed(chain):
        if isinstance(each, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted: {each.verify_message}"
        if isinstance(each, TimeoutError):
            return "it timed out"
        if isinstance(each, OSError) and each.strerror:
            return one_line(each.strerror)
    return one_line(str(chain[-1]), 200) or type(chain[-1]).__name__


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


class _Fields(dict[str, Any]):
    def __init__(self, foreign: Callable[[], AgentError], fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._foreign = foreign

    def __missing__(self, key: str) -> None:
        raise self._foreign()


def parse_reply(data: bytes, foreign: Callable[[], AgentError]) -> dict[str, Any]:
    """A JSON object. `foreign` makes the error if it is none, or lacks a field that is read.

    A wrong address often leads to some other server, which answers 200 to everything.
    """
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise foreign()
    return _Fields(foreign, document)


def retry_when_stale(attempt: Callable[[], T], reread: Callable[[], object]) -> T:
    for each in tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Stale),
        stop=tenacity.stop_after_attempt(CONFLICT_ATTEMPTS),
        wait=tenacity.wait_random_exponential(multiplier=0.01, max=0.5),
        reraise=True,
    ):
        with each:
            if each.retry_state.attempt_number > 1:
                reread()
            result = attempt()
    return result
