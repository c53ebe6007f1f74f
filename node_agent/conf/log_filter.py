"""Keeps credentials out of the log at every level, and errors from being said twice."""

import logging
import traceback

from node_agent.model.text import without_credentials

# At the debug level these libraries log requests and answers, with the credentials in them.
# Their warnings only repeat the agent's own errors.
HTTP_LIBRARIES = (
    "keystoneauth",
    "keystoneauth1",
    "kubernetes",
    "oauthlib",
    "openstack",
    "requests_oauthlib",
    "urllib3",
)


class _Record(logging.LogRecord):
    """A record to which oslo.log does not append the exception that happens to be handled."""

    @property
    def error_summary(self) -> str:
        return str(vars(self).get("error_summary", "")) if self.exc_info else ""

    @error_summary.setter
    def error_summary(self, text: str) -> None:
        vars(self)["error_summary"] = text


def install() -> None:
    """Filter whatever the root logger's handlers write."""
    logging.setLogRecordFactory(_Record)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_filter)


def _filter(record: logging.LogRecord) -> bool:
    if record.name.partition(".")[0] in HTTP_LIBRARIES:
        return False
    try:
        text = record.getMessage()
    except (TypeError, ValueError):  # The handler reports a malformed record.
        return True
    if record.exc_info:
        text += "\n" + "".join(traceback.format_exception(*record.exc_info)).rstrip()
    if (safe := without_credentials(text)) != text:
        record.msg, record.args, record.exc_info, record.exc_text = safe, (), None, None
    return True
