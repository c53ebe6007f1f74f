"""Option types that several groups use."""

import math
from typing import Any

from oslo_config import types

from node_agent.model.pci import PciAddress


class Seconds(types.Float):
    def __init__(self, longest: float, shortest: float = 0.1) -> None:
        super().__init__(min=shortest, max=longest)

    def __call__(self, value: Any) -> float:
        seconds = super().__call__(value)
        if seconds is None or math.isnan(seconds):
            raise ValueError("Should be a number of seconds")
        return seconds


class Address(types.String):
    def __call__(self, value: object) -> str:
        return str(PciAddress.parse_typed(str(value)))
