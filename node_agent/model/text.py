"""Text that is fit and safe for a log line, a terminal or a condition."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime


def one_line(text: str, limit: int = 500) -> str:
    joined = " ".join(text.split())
    if not joined.isprintable():
        joined = "".join(char if char.isprintable() else "?" for char in joined)
    return joined if len(joined) <= limit else joined[: limit - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(items: Iterable[object], limit: int = 4, separator: str = ", ") -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return separator.join(words[:limit]) + more


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def slug(*words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")
