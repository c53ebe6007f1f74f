"""Refuses YAML that would take too much time, memory or stack, before anything is built from it."""

import yaml

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_MAX_DEPTH = 50
_CHARACTERS_PER_VALUE = 32


class TooMuchError(ValueError):
    """The text is beyond a limit. The message does not quote it."""

    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line
        """The line, from 0, in which the limit was passed."""


def count_values(text: str, limit: int, so_far: int = 0) -> int:
    """Return how many values the text adds up to, with those `so_far`, or raise TooMuchError.

    An alias counts as all that it repeats, and a long text as several values.
    """
    count = so_far
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, LOADER):
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            count += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = limit  # An alias inside its own anchor never ends.
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        line = event.start_mark.line if event.start_mark else 0
        if count > limit:
            raise TooMuchError(f"it has more than {limit:,} values with its aliases expanded", line)
        if len(opened) > _MAX_DEPTH:
            raise TooMuchError(f"it is nested more than {_MAX_DEPTH} deep", line)
    return count
