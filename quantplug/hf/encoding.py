"""Turn a quantized transformers model into the contents of a checkpoint."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import OptimizedModule
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from quantplug.checkpoint.writer import warn_unless_finite
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.hf.configs import build_empty_model
from quantplug.hf.contents import Contents, PlannedLayer, PlannedTensors
from quantplug.hf.experts import bias_rows
from quantplug.hf.left_out import source_with_more
from quantplug.hf.modules import check_shapes, output_head, tied_pair, token_embedding
from quantplug.hf.naming import Naming
from quantplug.hf.plan import Planner
from quantplug.hf.readers import formats_to_try
from quantplug.hf.request import requests_of
from quantplug.hf.result import Encoder, in_first_fit
from quantplug.hf.source import Source
from quantplug.hf.spelling import Spelling
from quantplug.hf.ties import stays_tied, untie_config
from quantplug.hf.validate import find_dense_faults, raise_first_fault
from quantplug.layers import PackedModule, QuantExperts
from quantplug.layers.parts import Weight
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


def plan_model(model: Any, source: Source | None) -> Contents:
    """Return the contents of a checkpoint of the model, with the parts of `source` that the model lacks."""
    contents = _plan_left_out_parts(model, source)
    _add_model(contents, model, source.checkpoint.entries if source else ())
    return contents


def encode_model(model: Any, format: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the quantization config for `save_pretrained`, in `format` or else in the usual one.

    The tensors are named as in the model. `save_pretrained` then gives them the checkpoint's names, which the config
    already uses.
    """
    contents = _parts_for_save_pretrained(model)
    other_tensors = {key: tensor for each in contents.tensors for key, tensor in each.make_tensors().items()}
    dense = _add_model(contents, model, source_keys=())
    for key, tensor in dense.items():
        warn_unless_finite(key, tensor)

    def encode(encoder: Encoder) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = dense | other_tensors | encoder.scales.tensors
        for layer in contents.layers:
            named_as_in_model = replace(layer.stored, name=layer.module_name or layer.stored.name)
            tensors |= encoder.layer_tensors(replace(layer, stored=named_as_in_model))
        encoder.format.check_keys(tensors)
        encoder.scales.warn_of_losses()
        return tensors, encoder.config

    # This file is not for stock vLLM but for `from_pretrained`, where `register` takes each recipe's usual format.
    return in_first_fit(contents, [format] if format else formats_to_try(contents, prefers=lambda _: False), encode)


def _plan_left_out_parts(model: Any, source: Source | None) -> Contents:
    if source is None:
        source_format = getattr(getattr(model, "hf_quantizer", None), "source_format", None)
        return Contents(model_config={}, source_format=source_format, is_converted=True)
    return Planner(source, model.device).plan_left_out_parts(requests_of(model))


def _parts_for_save_pretrained(model: Any) -> Contents:
    """Return the parts of the model's source that it lacks, if `save_pretrained` can store them. Warn if it cannot.

    That method writes the config of the model's own class, and may rename any tensor.
    """
    try:
        source = source_with_more(model)
    except CheckpointError as error:
        logger.warning("The model is saved alone: %s", str(error).rpartition(". ")[0])
        return _plan_left_out_parts(model, None)
    if source is not None:
        keys = [*source.left_out_keys, *source.scale_keys]
        keeps_names = Spelling(model).stored_names(keys) == {key: key for key in keys}
        if not keeps_names or type(model).__name__ not in source.architectures:
            logger.warning("save_pretrained leaves out the source's %s and its like; save_model keeps them", keys[0])
            source = None
    return _plan_left_out_parts(model, source)


def _add_model(contents: Contents, model: Any, source_keys: Iterable[str]) -> dict[str, Tensor]:
    """Add the model's layers and dense tensors to the contents. Return those tensors too, by the model's names.

    The names in the contents get the prefixes of `source_keys`.
    """
    tensors, weights = _collect_tensors(model)
    _settle_tie(model, weights)
    with with_layer_name("the saved model would not load"):
        _check_fit(model, tensors, weights)
    unsaved = model._keys_to_ignore_on_save or ()
    tensors = {key: tensor for key, tensor in tensors.items() if key not in unsaved}
    tensors = remove_tied_weights_from_state_dict(tensors, model)

    naming = Naming(model)
    spelling = Spelling(model, source_keys)
    layers = []
    for name, stored_name in spelling.stored_names(weights).items():
        module = model.get_submodule(name)
        layout = naming.layout(module, stored_name)
        layers.append(PlannedLayer(layout, weights[name], partial(list, weights[name]), bias_rows(module), name))
    outlines = spelling.stored_tensors({key: tensor.to("meta") for key, tensor in tensors.items()})
    contents.config = contents.config or model.config
    contents.model_class = type(model)
    contents.layers[:0] = layers
    contents.tensors.insert(0, PlannedTensors(outlines, partial(spelling.stored_tensors, tensors)))
    return tensors


def _collect_tensors(model: Any) -> tuple[dict[str, Tensor], dict[str, list[Weight]]]:
    """Return the model's dense tensors by key, and the weights of its packed modules by module name.

    Refuse a module that is under an adapter or wrapped by torch.compile.
    """
    tensors: dict[str, Tensor] = {}
    weights: dict[str, list[Weight]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name.endswith(".base_layer"):
            raise CheckpointError(f"{name} is under an adapter; save the adapter alone, or unload it first")
        if isinstance(module, OptimizedModule):
            raise CheckpointError(
                f"{name} is wrapped by torch.compile, which renames its tensors; "
                "put its _orig_mod in its place, and use the module's own compile()"
            )
        if isinstance(module, PackedModule):
            weights[name] = _canonical_weights(name, module)
            if not isinstance(module, QuantExperts):  # Their biases are stored with their weights.
                tensors |= {f"{name}.{leaf}": bias.detach() for leaf, bias in module.named_parameters()}
        else:
            # `state_dict` would include the children, and so copy every packed weight once more.
            module._save_to_state_dict(tensors, prefix=f"{name}." if name else "", keep_vars=False)
    return tensors, weights


def _canonical_weights(name: str, module: PackedModule) -> list[Weight]:
    """Return a packed module's weights on the CPU, or raise if no checkpoint could hold them as one layer."""
    weights = [weight.to("cpu") for weight in module.all_weights()]
    is_one_quantized_weight = len(weights) == 1 and type(weights[0]) is QuantWeight
    if not (is_one_quantized_weight or isinstance(module, QuantExperts)):
        raise CheckpointError(f"{name}: a checkpoint holds one quantized weight a layer, not unlike parts")
    return weights


def _settle_tie(model: Any, weights: dict[str, list[Weight]]) -> None:
    """Drop a tied head from `weights` if it still equals the embedding, or untie the config if they have parted."""
    tied = tied_pair(model)
    if tied and tied[1] in weights:
        embedding, head = tied
        is_one_matrix = embedding in weights and _are_equal(weights[embedding][0], weights[head][0])
        if stays_tied(tied, weights, is_one_matrix):
            del weights[head]
        else:
            untie_config(model.config)
    elif output_head(model) is not None and isinstance(token_embedding(model), PackedModule):
        # The embedding may have been quantized through a part of the model, where the head could not be seen.
        untie_config(model.config)


def _are_equal(first: Any, second: Any) -> bool:
    """Return whether two quantized weights hold the same tensors."""
    left = first.tensors()
    right = second.tensors()
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def _check_fit(model: Any, tensors: Mapping[str, Tensor], weights: Mapping[str, Sequence[Weight]]) -> None:
    """Raise unless the tensors fit the model that the config describes. Layers may have been resized or replaced."""
    try:
        empty_model = build_empty_model(model.config, type(model))
    except CheckpointError:  # The class is the caller's, and its constructor takes further arguments.
        return
    naming = Naming(empty_model)
    for name, layer_weights in weights.items():
        with with_layer_name(name):
            if not naming.can_hold(name):
                raise CheckpointError(f"it is quantized, but is no plain linear layer of {type(model).__name__}")
            check_shapes(empty_model.get_submodule(name), [weight.shape for weight in layer_weights])
    dense = {key: tensor.to("meta") for key, tensor in tensors.items()}
    raise_first_fault(find_dense_faults(empty_model, naming, dense, weights))
