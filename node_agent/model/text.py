"""Outside text, made safe for a log line, a terminal or a condition."""


def one_line(text: str, limit: int = 500) -> str:
    joined = " ".join(text.split())
    if not joined.isprintable():
        joined = "".join(char if char.isprintable() else "?" for char in joined)
    return joined if len(joined) <= limit else joined[: limit - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
