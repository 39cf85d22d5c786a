"""Which layers of a dense model get quantized. A front end says what each module is; the rule is here."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from quantplug.errors import CheckpointError
from quantplug.formats import CheckpointConfig
from quantplug.module_names import ROUTERS, has_parts


class Role(Enum):
    LINEAR = auto()  # or experts
    HEAD = auto()
    EMBEDDING = auto()


@dataclass(frozen=True)
class Targets:
    skip: tuple[str, ...] = ()  # runs of whole name parts
    head: bool = False
    embeddings: bool = False
    config: CheckpointConfig | None = None  # which may leave more layers dense

    @classmethod
    def of_config(cls, config: CheckpointConfig) -> Self:
        return cls(head=config.quantized_head, config=config)

    def includes(self, module: str, role: Role = Role.LINEAR, all_modules: Collection[str] | None = None) -> bool:
        """Give `all_modules` where they are known, so that not every layer called `gate` passes for a router."""
        if not {Role.LINEAR: True, Role.HEAD: self.head, Role.EMBEDDING: self.embeddings}[role]:
            return False
        if is_in_router(module, all_modules) or any(has_parts(module, entry) for entry in self.skip):
            return False
        return self.config is None or self.config.settings_for(module) is not None

    def check_skip(self, layers: Collection[str]) -> None:
        """A misspelt entry would quantize what was meant to stay dense."""
        for entry in self.skip:
            if not any(has_parts(layer, entry) for layer in layers):
                raise CheckpointError(f"skip entry {entry!r} matches no linear layer, such as {list(layers)[-3:]}")


def is_in_router(module: str, all_modules: Collection[str] | None = None) -> bool:
    """Routers stay dense: they are small, and a small error changes their choice."""
    if all_modules is None:
        return module.endswith(ROUTERS)
    parts = module.split(".")
    return any(
        f".{part}" in ROUTERS and ".".join([*parts[:at], "experts"]) in all_modules for at, part in enumerate(parts)
    )
