"""Declares a group of options once, both for oslo.config and as typed, frozen settings."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, dataclass_transform

from oslo_config import cfg

from node_agent.conf.types import Seconds


def option(kind: Callable[..., cfg.Opt], **arguments: Any) -> Any:
    """Declare a field of a Group, whose value comes from the option of the same name."""
    return field(metadata={"make": functools.partial(kind, **arguments)})


def flag(help: str, **arguments: Any) -> Any:
    return option(cfg.BoolOpt, help=help, **arguments)


def text(help: str, **arguments: Any) -> Any:
    return option(cfg.StrOpt, help=help, **arguments)


def integer(help: str, **arguments: Any) -> Any:
    return option(cfg.IntOpt, help=help, **arguments)


def seconds(help: str, *, max: float, min: float = 0.1, **arguments: Any) -> Any:
    return option(cfg.Opt, help=help, type=Seconds(min=min, max=max), **arguments)


def items(help: str, **arguments: Any) -> Any:
    """Declare a comma-separated list, which is empty unless another default is given."""
    return option(cfg.ListOpt, help=help, **{"default": [], **arguments})


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Group:
    """The values of some options of one section. Each subclass becomes a frozen dataclass."""

    section: ClassVar[str]

    def __init_subclass__(cls, section: str) -> None:
        cls.section = section
        dataclass(frozen=True, repr=False)(cls)

    @classmethod
    def options(cls) -> list[cfg.Opt]:
        return [each.metadata["make"](each.name) for each in dataclasses.fields(cls)]
