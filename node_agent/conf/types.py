"""Option types that several groups use."""

import math
from collections.abc import Callable
from typing import Any

from oslo_config import types

from node_agent.model.pci import PciAddress


class Seconds(types.Float):
    """A number of seconds. Unlike a plain Float, it may be neither empty nor NaN."""

    def __call__(self, value: Any) -> float:
        seconds = super().__call__(value)
        if seconds is None or math.isnan(seconds):
            raise ValueError("Should be a number of seconds")
        return seconds


class Parsed(types.String):
    """A string that a function parses into its value, or rejects with ValueError."""

    def __init__(self, parse: Callable[[str], Any]) -> None:
        super().__init__()
        self._parse = parse

    def __call__(self, value: object) -> Any:
        return self._parse(str(value))


ADDRESS = Parsed(PciAddress.parse_typed)
