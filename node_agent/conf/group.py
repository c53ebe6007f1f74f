"""Declares a group of options once: for oslo.config, and as typed, frozen settings."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, dataclass_transform

from oslo_config import cfg


def option(kind: Callable[..., cfg.Opt], **arguments: Any) -> Any:
    """Declare a field of a Group. It is the option of the same name, made by `kind`."""
    return field(metadata={"make": functools.partial(kind, **arguments)})


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Group:
    """The values of some options of one section. Each subclass becomes a frozen dataclass."""

    section: ClassVar[str]

    def __init_subclass__(cls, section: str) -> None:
        cls.section = section
        dataclass(frozen=True, eq=False, repr=False)(cls)

    @classmethod
    def options(cls) -> list[cfg.Opt]:
        return [each.metadata["make"](each.name) for each in dataclasses.fields(cls)]
