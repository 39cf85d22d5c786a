"""What the user asks for in `--additional-config '{"quantplug": {...}}'`, and which of vLLM's flags we refuse."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from vllm import envs

from quantplug.errors import OptionError
from quantplug.quantizers.recipes import parse_recipe
from quantplug.scheme import Scheme, ZeroPoint

_HEADS = {"int8": Scheme(8, 128, ZeroPoint.SYMMETRIC)}
_VALUES: dict[str, tuple[Any, ...]] = {
    "activations": ("fp8",),
    "head": tuple(_HEADS),
    "fuse": (True, False),
    "quantize_drafter": (True, False),
}
_KEYS = (*_VALUES, "recipe")
_WHERE = "'quantplug' in --additional-config"


@dataclass(frozen=True)
class Options:
    """The options of docs/serve.md. None stands for one that was not given."""

    activations: str | None = None
    head: Scheme | None = None
    recipe: Scheme | None = None
    fuse: bool | None = None
    quantize_drafter: bool | None = None

    @classmethod
    def parse(cls, additional_config: Any) -> Self:
        """Read the options from vLLM's `additional_config`, and refuse an unknown key or value."""
        if not isinstance(additional_config, Mapping):
            raise OptionError("quantplug needs additional_config to be a dict, for its key in vLLM's compile cache")
        given = additional_config.get("quantplug", {})
        if not isinstance(given, Mapping) or given.keys() - _KEYS:
            raise OptionError(f"{_WHERE} takes an object with the keys {', '.join(_KEYS)}, not {given!r:.200}")
        given = {key: value for key, value in given.items() if value is not None}
        for key, valid in _VALUES.items():
            if key in given and given[key] not in valid:
                listed = " or ".join(str(value).lower() for value in valid)
                raise OptionError(f"{key!r} of {_WHERE} is {given[key]!r:.80}, but must be {listed}")
        return cls(
            activations=given.get("activations"),
            head=_HEADS[given["head"]] if "head" in given else None,
            recipe=parse_recipe(given["recipe"]) if "recipe" in given else None,
            fuse=bool(given["fuse"]) if "fuse" in given else None,
            quantize_drafter=bool(given["quantize_drafter"]) if "quantize_drafter" in given else None,
        )


def refuse_unsupported_flags(vllm_config: Any) -> None:
    """Raise an OptionError if the engine was given a flag that our layers cannot honour."""
    if vllm_config.model_config.quantization_config is not None:
        raise OptionError(
            f"--quantization-config is for vLLM's own methods; give quantplug a 'recipe' or 'activations' in {_WHERE}"
        )
    offload = vllm_config.offload_config
    if offload.prefetch.offload_group_size or (offload.uva.cpu_offload_gb and envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA):
        raise OptionError("quantplug offloads weights only by --cpu-offload-gb, with unified addressing")
    transfer = vllm_config.weight_transfer_config
    if transfer is not None and transfer.backend == "sparse_nccl":
        raise OptionError(
            "the weight transfer backend sparse_nccl changes single elements, but quantplug packs whole layers; "
            "use nccl or ipc"
        )
