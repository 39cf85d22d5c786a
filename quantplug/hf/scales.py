"""Carry a source's static scales, for activations and for the KV cache, into a result."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor

from quantplug.hf.contents import Contents
from quantplug.module_names import CACHE_SCALES
from quantplug.scheme import MXFP4, NVFP4, Scheme
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_CACHE_KEY = re.compile(r"(?P<attention>.+?)\.((?P<old>[qkv])_proj\.(output|[qkv])|(?P<sides>[qkv]|kv))_scale")
_CACHE_ZEROS = tuple(f".{side}_zero_point" for side in "qkv")  # An FP8 cache has only zeros there.


@dataclass
class KeptScales:
    """The static scales that a result holds, and what its config must say of them."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Layers of these schemes go on rounding their activations to the weights' own code.
    schemes: list[Scheme] = field(default_factory=list)
    cache_strategy: str | None = None  # If there is one, the result asks for a KV cache in FP8.
    losses: list[str] = field(default_factory=list)

    def warn_of_losses(self) -> None:
        """Warn of all that the source had and that the result cannot hold."""
        for loss in self.losses:
            logger.warning("The result cannot hold %s", loss)


def keep_scales(contents: Contents, outlines: dict[str, QuantWeight], is_described: bool) -> KeptScales:
    """Return what a result keeps. `is_described` tells whether its config can describe activations and the cache."""
    cache = {key: scale for key, scale in contents.scales.items() if key.endswith(CACHE_SCALES)}
    kept = KeptScales(_with_usual_names(cache))
    if contents.source_format is None:
        return kept
    source = contents.source_format.config
    if source.fp8_cache and is_described:
        kept.cache_strategy = "attn_head" if any(scale.numel() > 1 for scale in cache.values()) else "tensor"
    elif source.fp8_cache:
        kept.losses.append("the request for an FP8 KV cache. It has the scales, which --kv-cache-dtype fp8 uses")

    modules: defaultdict[Scheme, list[str]] = defaultdict(list)
    for name, outline in outlines.items():
        modules[outline.scheme].append(name)
    unused = {key for key in contents.scales if key not in cache and not key.endswith(_CACHE_ZEROS)}
    for scheme, names in modules.items():
        tensors = _input_scales(contents, scheme, names) if is_described else None
        if tensors is not None:
            kept.schemes.append(scheme)
            kept.tensors |= tensors
            unused -= {f"{name}.input_{leaf}" for name in names for leaf in ("scale", "global_scale", "zero_point")}
        elif contents.is_converted and scheme in source.matched_activations:
            kept.losses.append(f"the rounding of activations beside {scheme}, so other readers keep 16 bits there")
    if unused:
        kept.losses.append(f"{len(unused)} static scales of activations, such as {min(unused)}")
    return kept


def _with_usual_names(cache: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the scales of a KV cache under their usual names, such as `self_attn.k_scale`."""
    renamed: dict[str, Tensor] = {}
    for key, scale in cache.items():
        match = _CACHE_KEY.fullmatch(key)
        keys = [f"{match['attention']}.{side}_scale" for side in match["old"] or match["sides"]] if match else [key]
        renamed |= {each: scale.reshape(scale.shape or 1).clone() for each in keys}
    return renamed


def _input_scales(contents: Contents, scheme: Scheme, names: list[str]) -> dict[str, Tensor] | None:
    """Return the tensors with which all layers of a scheme round activations as the source's did, or None."""
    assert contents.source_format is not None
    is_matched = scheme in contents.source_format.config.matched_activations
    if scheme == MXFP4 or scheme.block_rows > 1:  # Their activations have no static scale.
        return {} if is_matched and contents.is_converted else None
    stated = {contents.source_format.scheme_for(name) for name in names}
    was_fp8 = all(each and each.fp8 for each in stated)
    is_static_fp8 = was_fp8 and scheme.fp8 and scheme.activations and not scheme.group_size
    if not (is_static_fp8 or (scheme == NVFP4 and is_matched)):
        return None
    leaf = "input_scale" if is_static_fp8 else "input_global_scale"
    tensors = {}
    for name in names:
        scale = contents.scales.get(f"{name}.{leaf}")
        if scale is None and f"{name}.input_scale" in contents.scales:  # ModelOpt multiplies by its global scale.
            scale = contents.scales[f"{name}.input_scale"].float().reciprocal()
        if scale is None or scale.numel() != 1:
            return None
        tensors[f"{name}.{leaf}"] = scale.reshape(1)
    return tensors
