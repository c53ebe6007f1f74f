"""Text that is fit and safe for a log line, a terminal or a condition."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime

# Hiding a shorter secret would garble ordinary words, and so give it away.
_SHORTEST_SECRET = 6


def without_credentials(text: str) -> str:
    """Remove the `user:password@` of every address in the text."""
    if "@" not in text:
        return text
    return re.sub(r"(?<=://)[^\s/]\S*", lambda found: found[0].rpartition("@")[2], text)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Hide these secrets in outside text, whether it has them plain or escaped."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            for form in (json.dumps(secret)[1:-1], repr(secret)[1:-1], secret):
                text = text.replace(form, "***")
    return text


def one_line(text: str, limit: int = 500) -> str:
    """Return printable text of limited length, with no credentials in its addresses."""
    # Only the start is split, since a list of a long text's words takes much memory.
    joined = without_credentials(" ".join(text.split(maxsplit=limit)[:limit]))
    if not joined.isprintable():
        joined = "".join(char if char.isprintable() else "?" for char in joined)
    return joined if len(joined) <= limit else joined[: limit - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(items: Iterable[object], limit: int = 4, separator: str = ", ") -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return separator.join(words[:limit]) + more


def nearest(name: str, names: Iterable[str]) -> str | None:
    """Return a sentence with the names that are most like a wrong one, if any is."""
    import difflib

    close = difflib.get_close_matches(name[:300], list(names), cutoff=0.5)
    return f"The nearest names are {', '.join(close)}." if close else None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def slug(*words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")


def sentence(text: str) -> str:
    """Return the text with one full stop at its end, whether or not it had one."""
    return text.rstrip(".") + "."
