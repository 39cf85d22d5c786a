"""Turn a quantized transformers model into the tensors and the quantization config of a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import OptimizedModule

from quantplug import formats
from quantplug.checkpoint.stored_layer import StoredLayer, dense_modules
from quantplug.checkpoint.writer import warn_unless_finite
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.hf.experts import has_biases, is_llama4
from quantplug.hf.modules import check_shapes, output_head, tied_pair, token_embedding
from quantplug.hf.naming import Naming
from quantplug.hf.replace import untie_config
from quantplug.hf.source import build_empty_model
from quantplug.hf.validate import find_dense_faults, raise_first_fault
from quantplug.layers import PackedModule, QuantEmbedding, QuantExperts
from quantplug.layers.parts import Weight
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight


def encode_model(model: Any, format: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a checkpoint's tensors and quantization config, in `format` or else in one that suits the schemes.

    The tensors are named as in the model. `save_pretrained` then gives them the checkpoint's names, which the config
    already uses.
    """
    tensors, weights = _collect_tensors(model)
    _settle_tie(model, weights)
    with with_layer_name("the saved model would not load"):
        _check_fit(model, tensors, weights)
    for key, tensor in tensors.items():
        warn_unless_finite(key, tensor)

    layers, config = _describe_layers(model, tensors, weights, format or _usual_format(model, weights))
    fmt = formats.format_of(config)
    for name, layer in layers.items():
        tensors |= layer.encode(fmt, weights.pop(name))  # Popping frees each weight once it is encoded.
    fmt.check_keys(tensors)
    return tensors, config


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
        if embedding in weights and _are_equal(weights[embedding][0], weights[head][0]):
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


def _usual_format(model: Any, weights: Mapping[str, Sequence[Weight]]) -> str:
    """Return the name of the default format for these weights."""
    schemes: set[Scheme] = set()
    has_per_token_embedding_scales = False
    for name, layer_weights in weights.items():
        quantized = [weight for weight in layer_weights if isinstance(weight, QuantWeight)]
        schemes.update(weight.scheme for weight in quantized)
        if isinstance(model.get_submodule(name), QuantEmbedding) and quantized[0].row_group is None:
            has_per_token_embedding_scales = True
    has_expert_biases = any(has_biases(model.get_submodule(name)) for name in weights)
    return formats.usual_format(schemes, has_per_token_embedding_scales, has_expert_biases)


def _describe_layers(
    model: Any, tensors: Mapping[str, Tensor], weights: Mapping[str, Sequence[Weight]], format: str
) -> tuple[dict[str, StoredLayer], dict[str, Any]]:
    """Return how each packed module is stored, under the model's name for it, and the quantization config."""
    naming = Naming(model)
    dense_names = dense_modules({key: tensor.shape for key, tensor in tensors.items()})
    stored_names = naming.stored_names([*weights, *dense_names])
    stored_dense_names = [stored_names[name] for name in dense_names]

    layers = {}
    outlines: dict[str, QuantWeight] = {}
    for name, layer_weights in weights.items():
        module = model.get_submodule(name)
        if isinstance(module, QuantExperts):
            projections = naming.expert_projections(stored_names[name])[0 if module.has_gate else 1 :]
            is_fused = is_llama4(module) or has_biases(module)
            layers[name] = StoredLayer(name, module.num_experts, projections, is_fused, has_biases(module))
        else:
            layers[name] = StoredLayer(name)
        renamed = replace(layers[name], name=stored_names[name])
        outlines |= renamed.outlines(format, layer_weights)
        stored_dense_names += [matrix for matrix in renamed.matrix_names if matrix not in outlines]
    return layers, formats.describe(outlines, format, stored_dense_names)
