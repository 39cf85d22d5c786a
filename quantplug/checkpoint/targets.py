"""Decides which layers of a dense model get quantized. The caller says what role each module has."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from quantplug.errors import OptionError
from quantplug.formats import CheckpointConfig
from quantplug.module_names import ROUTERS, has_parts

_RANGE_OF_NUMBERS = re.compile(r"\[(?:[0-9]{2,}-[0-9]+|[0-9]-[0-9]{2,})\]")


class Role(Enum):
    """What a module does in the model."""

    LINEAR = auto()  # a linear layer, or a layer's experts
    HEAD = auto()
    EMBEDDING = auto()


@dataclass(frozen=True)
class Targets:
    """The layers of a dense model that are to be quantized."""

    skip: tuple[str, ...] = ()  # each entry is a run of whole parts of a module's name, or a glob for one
    head: bool = False
    embeddings: bool = False
    config: CheckpointConfig | None = None  # its rules may leave more layers dense

    @classmethod
    def of_config(cls, config: CheckpointConfig) -> Self:
        """Return the targets that a quantization config names."""
        return cls(head=config.quantized_head, config=config)

    def includes(self, module: str, role: Role = Role.LINEAR, all_modules: Collection[str] | None = None) -> bool:
        """Return whether this module is to be quantized.

        Pass `all_modules` where they are known. Without them, every layer called `gate` is taken for a router.
        """
        if (role is Role.HEAD and not self.head) or (role is Role.EMBEDDING and not self.embeddings):
            return False
        if is_in_router(module, all_modules) or any(has_parts(module, entry) for entry in self.skip):
            return False
        return self.config is None or self.config.settings_for(module) is not None

    def check_skip(self, layers: Collection[str]) -> None:
        """Refuse a `skip` entry that matches no layer. A misspelt one would quantize what should stay dense.

        Also refuse a range such as `[10-12]`, which as a glob matches 0, 1 and 2.
        """
        for entry in self.skip:
            if _RANGE_OF_NUMBERS.search(entry):
                raise OptionError(
                    f"in skip entry {entry!r}, brackets stand for one digit; write layers 10 to 12 as layers.1[0-2]"
                )
            if not any(has_parts(layer, entry) for layer in layers):
                raise OptionError(f"skip entry {entry!r} matches no linear layer, such as {list(layers)[-3:]}")


def is_in_router(module: str, all_modules: Collection[str] | None = None) -> bool:
    """Return whether the module is an MoE router, or lies inside one.

    Routers stay dense, because they are small and a small error changes their choice. With `all_modules`, a router
    needs a sibling called `experts`. Without, only the end of the module's name tells.
    """
    if all_modules is None:
        return module.endswith(ROUTERS)
    parts = module.split(".")
    for depth, part in enumerate(parts):
        sibling = ".".join([*parts[:depth], "experts"])
        if f".{part}" in ROUTERS and sibling in all_modules:
            return True
    return False
