"""A quantized transformers model as the tensors and the config of a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantplug import formats
from quantplug.checkpoint.stored_layer import StoredLayer, dense_modules
from quantplug.checkpoint.writer import warn_unless_finite
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.hf.experts import has_biases, is_llama4
from quantplug.hf.modules import check_shapes, output_head, tied_pair, token_embedding, untie_config
from quantplug.hf.naming import Naming
from quantplug.hf.source import skeleton_of
from quantplug.hf.validate import find_dense_faults, refuse_faults
from quantplug.layers import PackedModule, QuantEmbedding, QuantExperts
from quantplug.layers.parts import Weight
from quantplug.weight import QuantWeight


def encode_model(model: Any, format: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors have the model's own names, which `save_pretrained` turns into those that the config uses."""
    tensors: dict[str, Tensor] = {}
    weights: dict[str, list[Weight]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name.endswith(".base_layer"):
            raise CheckpointError(f"{name} is under an adapter; save the adapter alone, or unload it first")
        if name.endswith("._orig_mod"):
            raise CheckpointError(
                f"{name.rpartition('.')[0]} is wrapped by torch.compile, which renames its tensors; "
                "put its _orig_mod in its place, and use the module's own compile()"
            )
        if isinstance(module, PackedModule):
            weights[name] = _canonical(name, module)
            tensors |= {f"{name}.{leaf}": bias.detach() for leaf, bias in module.named_parameters()}
        else:
            module._save_to_state_dict(tensors, f"{name}." if name else "", False)
    if (tied := tied_pair(model)) and tied[1] in weights:
        if tied[0] in weights and _are_equal(*weights[tied[0]], *weights[tied[1]]):
            del weights[tied[1]]
        else:
            untie_config(model.config)
    elif output_head(model) is not None and isinstance(token_embedding(model), PackedModule):
        untie_config(model.config)  # the embedding may have been quantized through a part, out of the head's sight
    with with_layer_name("the saved model would not load"):
        _check_fit(model, tensors, weights)
    for key, tensor in tensors.items():
        warn_unless_finite(key, tensor)

    quantized = {name: [weight for weight in own if isinstance(weight, QuantWeight)] for name, own in weights.items()}
    tables = [own[0] for name, own in quantized.items() if isinstance(model.get_submodule(name), QuantEmbedding)]
    schemes = {weight.scheme for own in quantized.values() for weight in own}
    expert_biases = any(has_biases(model.get_submodule(name)) for name in weights)
    format = format or formats.usual_format(schemes, any(table.row_group is None for table in tables), expert_biases)
    del quantized, tables  # so that each weight is freed once it is encoded
    naming, dense = Naming(model), dense_modules({key: tensor.shape for key, tensor in tensors.items()})
    stored_names, layers = naming.stored_names([*weights, *dense]), {}
    outlines: dict[str, QuantWeight] = {}
    dense = [stored_names[name] for name in dense]
    for name, own in weights.items():
        layers[name], module = StoredLayer(name), model.get_submodule(name)
        if isinstance(module, QuantExperts):
            projections = naming.expert_projections(stored_names[name])
            is_fused = is_llama4(module) or has_biases(module)
            layers[name] = StoredLayer(name, module.num_experts, projections, is_fused, has_biases(module))
        stored = replace(layers[name], name=stored_names[name])
        outlines |= stored.outlines(format, own)
        dense += [matrix for matrix in stored.matrix_names if matrix not in outlines]
    config = formats.describe(outlines, format, dense)
    fmt = formats.format_of(config)
    for name, layer in layers.items():
        tensors |= layer.encode(fmt, weights.pop(name))
    fmt.check_keys(tensors)
    return tensors, config


def _check_fit(model: Any, tensors: Mapping[str, Tensor], weights: Mapping[str, Sequence[Weight]]) -> None:
    """Layers may have been resized or replaced since the model was built from its config."""
    try:
        skeleton = skeleton_of(model.config, type(model))
    except CheckpointError:  # a class of the caller's, which takes further arguments
        return
    naming = Naming(skeleton)
    for name, own in weights.items():
        with with_layer_name(name):
            if not naming.can_hold(name):
                raise CheckpointError(f"it is quantized, but is no plain linear layer of {type(model).__name__}")
            check_shapes(skeleton.get_submodule(name), [weight.shape for weight in own])
    dense = {key: tensor.to("meta") for key, tensor in tensors.items()}
    refuse_faults(find_dense_faults(skeleton, naming, dense, weights))


def _canonical(name: str, module: PackedModule) -> list[Weight]:
    weights = [weight.to("cpu") for weight in module.all_weights()]
    if not isinstance(module, QuantExperts) and [type(weight) for weight in weights] != [QuantWeight]:
        raise CheckpointError(f"{name}: a checkpoint holds one quantized weight a layer, not unlike parts")
    return weights


def _are_equal(*weights: Any) -> bool:
    first, second = (weight.tensors() for weight in weights)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
