"""Small generated checkpoints, each with the dense float32 model that it stands for."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from quantplug import quantize
from quantplug.formats import describe, format_of
from quantplug.packing import pack
from tests.support import tiny_llama


def six_head_llama(**overrides):
    """Its sizes divide by 2 and by 3, and at 2 ranks and more, each rank has a copy of its one KV head."""
    sizes = {"hidden_size": 384, "intermediate_size": 768, "num_attention_heads": 6, "num_key_value_heads": 1}
    return tiny_llama(**sizes | {"initializer_range": 0.05} | overrides)


def in_layers(recipe):
    """Return a quantizer for `write_gptq` that leaves the embedding and the head dense."""
    return lambda name, dense: quantize(dense, recipe) if "layers" in name else None


def change_tensors(folder, change):
    """Let a function change the tensors of a checkpoint with one weight file, in place."""
    (file,) = folder.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    return folder


def with_act_order(dense, recipe):
    order = torch.randperm(dense.shape[1])
    weight = quantize(dense[:, order], recipe)
    codes = pack(weight.unpack_codes()[:, order.argsort()], weight.scheme.bits)
    return replace(weight, codes=codes, column_group=weight.column_groups()[order.argsort()])


def write_gptq(folder, model, quantizer, **config_changes):
    """`quantizer(name, dense)` gives a QuantWeight, or None for dense. The model becomes what the file means."""
    tensors, weights, dense = model.half().state_dict(), {}, []
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    model.float()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and f"{name}.weight" in tensors:
            is_embedding = isinstance(module, torch.nn.Embedding)  # stored as the layer that maps one-hot tokens
            if weight := quantizer(name, module.weight.T if is_embedding else module.weight):
                weights[name], meant = weight, weight.dequantize(torch.float32)
                module.weight.data = meant.T if is_embedding else meant
                del tensors[f"{name}.weight"]
            elif "layers" in name:
                dense.append(name)
    config = describe(weights, "gptq", dense) | config_changes
    for name, weight in weights.items():
        tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in format_of(config).encode(weight).items()}
    return _write(folder, model, tensors, config)


def write_by_hqq_package(folder, model, bits, group_size, axis):
    """In two shards that cut through a layer. The model becomes what the file means."""
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    tensors, settings = model.half().state_dict(), BaseQuantizeConfig(bits, group_size, axis=axis)
    for name, module in model.float().named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            layer = HQQLinear(module, settings, del_orig=False, compute_dtype=torch.float16, device="cpu")
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in layer.state_dict().items()}
            module.weight.data = layer.dequantize().float()
            del tensors[f"{name}.weight"]
    config = {"quant_method": "hqq", "quant_config": settings, "skip_modules": ["lm_head"]}
    return _write(folder, model, tensors, config, shards=2)


def write_quantized_twin(dense, folder, weights, **config_changes):
    """The checkpoint in `dense` as a GPTQ file, with `weights` in the place of those modules."""
    tensors = load_file(dense / "model.safetensors")
    config, stored = json.loads((dense / "config.json").read_text()), describe(weights, "gptq") | config_changes
    for name, weight in weights.items():
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in format_of(stored).encode(weight).items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
    return folder


def write_lora(folder, model, rank=8, targets=None):
    """An adapter in PEFT's layout for all the layers' projections, or for `targets`. It is added to the model."""
    tensors = {}
    matrices = {name: module.weight.data for name, module in model.named_modules() if name.endswith("_proj")}
    for name, module in model.named_modules():
        for expert in range(len(module.down_proj)) if name.endswith(".experts") else ():
            own = *module.gate_up_proj.data[expert].chunk(2), module.down_proj.data[expert]
            matrices |= {f"{name}.{expert}.{leaf}_proj": w for leaf, w in zip(("gate", "up", "down"), own, strict=True)}
    for name, matrix in matrices.items():
        if name.endswith(tuple(targets or [""])):
            down, up = ((torch.randn(shape) * 0.05).half() for shape in ((rank, matrix.shape[1]), (len(matrix), rank)))
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            matrix += up.float() @ down.float()
    targets = sorted({name.split(".")[-3] for name in tensors})
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def _write(folder, model, tensors, quantization_config, shards=1):
    folder.mkdir()
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
