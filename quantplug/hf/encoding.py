"""A quantized transformers model as the tensors and the config of a checkpoint."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantplug import formats
from quantplug.checkpoint.stored_layer import StoredLayer, dense_modules
from quantplug.errors import CheckpointError
from quantplug.hf.experts import is_llama4
from quantplug.hf.modules import output_head, tied_pair, token_embedding, untie_config
from quantplug.hf.naming import Naming
from quantplug.layers import PackedModule, QuantEmbedding, QuantExperts
from quantplug.weight import QuantWeight


def encode_model(model: Any, format: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors have the model's own names, which `save_pretrained` turns into those that the config uses."""
    tensors: dict[str, Tensor] = {}
    weights: dict[str, list[QuantWeight]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name.endswith(".base_layer"):
            raise CheckpointError(f"{name} is under an adapter; save the adapter alone, or unload it first")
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

    tables = [own[0] for name, own in weights.items() if isinstance(model.get_submodule(name), QuantEmbedding)]
    schemes = [weight.scheme for own in weights.values() for weight in own]
    format = format or formats.usual_format(schemes, any(table.row_group is None for table in tables))
    naming, dense = Naming(model), dense_modules({key: tensor.shape for key, tensor in tensors.items()})
    stored_names, layers = naming.stored_names([*weights, *dense]), {}
    outlines: dict[str, QuantWeight] = {}
    for name, own in weights.items():
        layers[name], module = StoredLayer(name), model.get_submodule(name)
        if isinstance(module, QuantExperts):
            projections = naming.expert_projections(stored_names[name])
            layers[name] = StoredLayer(name, module.num_experts, projections, is_llama4(module))
        outlines |= replace(layers[name], name=stored_names[name]).outlines(format, own)
    config = formats.describe(outlines, format, [stored_names[name] for name in dense])
    fmt = formats.format_of(config)
    for name, layer in layers.items():
        tensors |= layer.encode(fmt, weights.pop(name))
    return tensors, config


def _canonical(name: str, module: PackedModule) -> list[QuantWeight]:
    weights = module.all_weights()
    quantized = [weight.to("cpu") for weight in weights if isinstance(weight, QuantWeight)]
    if not isinstance(module, QuantExperts) and (len(weights), len(quantized)) != (1, 1):
        raise CheckpointError(f"{name}: a checkpoint holds one quantized weight a layer, not unlike parts")
    return quantized


def _are_equal(*weights: QuantWeight) -> bool:
    first, second = (weight.tensors() for weight in weights)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
