"""Loads a tiny model of every decoder architecture that both vLLM and transformers have, with quantplug and without.

    python dev/architectures.py [MODEL_TYPE ...]

A GPTQ file, a block-FP8 file, and a dense model quantized as it loads, must leave each rank with the weights that stock
vLLM gives it from the dense twin: on one rank, and on each of two simulated ones. Or they must be refused by name.
"""

import copy
import json
import re
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parent.parent))

from quantplug import CheckpointError, OptionError, encode, quantize
from quantplug.layers.stacks import restore_expert
from quantplug.module_names import unfused_projections
from tests import children
from tests.checkpoints import change_tensors, write_quantized_twin
from tests.scaled_files import block_fp8, deepseek_fp4, deepseek_fp8

FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
RANKS = ((0, 1), (0, 2), (1, 2))
TOLERANCE = 0.02  # 8 bits cost a quarter of that, and a misplaced row far more
SIZES = {
    128: "hidden_size n_embd d_model word_embed_proj_dim embedding_size vocab_size_per_layer_input",
    256: "vocab_size unpadded_vocab_size intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp "
    "dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm max_position_embeddings n_positions",
    64: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size expert_intermediate_size q_lora_rank kv_lora_rank",
    32: "head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size "
    "hidden_size_per_layer_input index_head_dim time_step_rank mamba_dt_rank",
    8: "mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads index_n_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "num_nextn_predict_layers num_kv_shared_layers pad_token_id",
}
LATENT_ATTENTION = {"num_key_value_heads": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64}  # its kernels take no other
LATENT_ATTENTION |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
EXCEPTIONS = {
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "falcon": {"new_decoder_architecture": True, "ffn_hidden_size": 512},
    "gemma4_text": {"enable_moe_block": True, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "deepseek_v4": {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "num_key_value_heads": 1}
    | {"o_groups": 2, "o_lora_rank": 128, "topk_method": "noaux_tc"},
    **{kind: {"topk_method": "noaux_tc"} for kind in ("deepseek_v32", "glm_moe_dsa", "sarvam_mla")},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"block_dim": 128, "conv_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
# By model type, where transformers saves a tensor under another name than published files have, which vLLM reads.
PUBLISHED_NAMES = {
    "deepseek_v4": {"^model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"},
    "hy_v4": {r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", "hc_pre.hc_head": "hc_head"}
    | {r"(mlp|shared_experts)\.linear_gate": r"\1.gate_proj"},
}
CUDA_ALIASES = {"GlmMoeDsaForCausalLM": "DeepseekV32ForCausalLM"}


def model_types():
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import ModelRegistry

    known = ModelRegistry.get_supported_archs()
    kinds = {name: kind for kind, name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()) if name in known}
    by_text_part = {AutoConfig.for_model(kind).get_text_config().model_type for kind in kinds.values()}
    return sorted(by_text_part & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys())


def use_cuda_class(architecture):
    """Make vLLM build the class that it picks on CUDA, where it has another one for a CPU."""
    from vllm import ModelRegistry

    entry = ModelRegistry.models.get(architecture)
    package = getattr(entry, "module_name", "")
    if package.startswith("vllm.models.") and package.count(".") == 2:
        cuda_module = f"{package}.nvidia.{'mtp' if architecture.endswith('MTP') else 'model'}"
        class_name = CUDA_ALIASES.get(entry.class_name, entry.class_name)
        with suppress(ModuleNotFoundError, AttributeError):  # it has no class of its own for CUDA
            ModelRegistry.register_model(architecture, getattr(import_module(cuda_module), class_name))


def tiny_model(kind, routes_to_all=False):
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = AutoConfig.for_model(kind).get_text_config()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in vars(usual)}
    sizes |= LATENT_ATTENTION if "kv_lora_rank" in sizes else {}
    sizes |= dict.fromkeys(sizes.keys() & {"num_experts_per_tok", "moe_topk", "moe_k"}, 4) if routes_to_all else {}
    model = AutoModelForCausalLM.from_config(type(usual)(**sizes | EXCEPTIONS.get(kind, {}), architectures=None))
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.07 if parameter.dim() > 1 else 0.2) + (parameter.dim() == 1)
    return model.eval()


def write_twins(kind, folder, routes_to_all=False, stored_as="gptq"):
    """Write a model in `folder / stored_as`, and its dense twin. All linear layers are quantized, routers too."""
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in tiny_model(kind).parameters()) > 5e7:
            raise ValueError("it does not become tiny")
    tiny_model(kind, routes_to_all).save_pretrained(dense := folder / "dense")
    tensors = load_file(dense / "model.safetensors")
    for old, new in PUBLISHED_NAMES.get(kind, {}).items():
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    WRITERS[stored_as](kind, tensors, dense, folder / stored_as)


def _flip(kind, matrix):
    """Transpose a weight of GPT-2, whose Conv1D layers are stored as linear ones once they are quantized."""
    return (matrix.T if kind == "gpt2" else matrix).contiguous()


def _is_linear_weight(key, tensor):
    is_matrix = key.endswith(".weight") and tensor.dim() == 2 and tensor.shape[1] % 32 == 0
    return is_matrix and not re.search(r"embed|\bw[tp]e\b", key.replace("embed_out", ""))


def _write_gptq(kind, tensors, dense, folder):
    """Write the tensors as a GPTQ file in `folder`, and what that file means in `dense`."""
    weights = {}
    experts = {}
    for key, tensor in tensors.items():
        if _is_linear_weight(key, tensor):
            weights[key.removesuffix(".weight")] = weight = quantize(_flip(kind, tensor), "int4-g32")
            tensors[key] = _flip(kind, weight.dequantize(torch.float32))
        elif kind == "llama4_text" and tensor.dim() == 3:
            experts[key] = _split_llama4_stack(key, tensor)
    save_file(tensors, dense / "model.safetensors")
    write_quantized_twin(dense, folder, weights)

    def replace_stacks(stored):
        for stack, modules in experts.items():
            del stored[stack]
            stored |= modules

    change_tensors(folder, replace_stacks)


def _split_llama4_stack(key, stack):
    """Return a GPTQ module for each expert's projection, as GPTQModel stores them. The stack becomes what they mean."""
    layer, _, projection = key.rpartition(".")
    names = unfused_projections([projection])
    tensors = {}
    for expert, fused in enumerate(stack.mT):
        for name, matrix in zip(names, fused.chunk(len(names)), strict=True):
            weight = quantize(matrix.contiguous(), "int4-g32")
            matrix.copy_(weight.dequantize(torch.float32))
            tensors |= {f"{layer}.{expert}.{name}.{leaf}": each for leaf, each in encode(weight, "gptq")[0].items()}
    return tensors


def _write_fp8(kind, tensors, dense, folder):
    """Write the tensors in `folder` with random FP8 layers and stacks of experts, and what they mean in `dense`."""
    stored = dict(tensors)
    for key, tensor in tensors.items():
        if _is_linear_weight(key, tensor):
            writer = block_fp8
            if kind == "deepseek_v4":  # it has a layout of its own
                writer = deepseek_fp4 if ".experts." in key else deepseek_fp8
            layer, meant = writer(_flip(kind, tensor).shape)
            tensors[key] = _flip(kind, meant)
            stored |= {key.removesuffix("weight") + name: each for name, each in layer.items()}
        elif tensor.dim() == 3 and re.search("experts|moe", key):
            layers, meant = zip(*(block_fp8(matrix.shape) for matrix in tensor), strict=True)
            tensors[key] = torch.stack(meant)
            stored[key] = torch.stack([layer["weight"] for layer in layers])
            stored[f"{key}_scale_inv"] = torch.stack([layer["weight_scale_inv"] for layer in layers])
    save_file(tensors, dense / "model.safetensors")
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    config = json.loads((dense / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_CONFIG}))


WRITERS = {"gptq": _write_gptq, "fp8": _write_fp8}


@contextmanager
def without_sparse_attention(text_config):
    """Let vLLM build sparse attention, for which it has no backend on a CPU. No weight depends on the backend."""
    from vllm.platforms.cpu import CpuPlatform

    choose = CpuPlatform.get_attn_backend_cls

    def choose_dense(selected_backend, attn_selector_config, **others):
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False), **others)

    with ExitStack() as patches:
        if hasattr(text_config, "index_topk"):
            patches.enter_context(mock.patch.object(CpuPlatform, "get_attn_backend_cls", staticmethod(choose_dense)))
            patches.enter_context(mock.patch("vllm.v1.attention.backends.mla.cpu_mla.CPUMLAImpl.is_sparse", True))
        if text_config.model_type == "deepseek_v4":  # its attention asks which GPU this is
            hopper = mock.Mock(**{"get_device_capability.return_value.major": 9})
            patches.enter_context(mock.patch("vllm.models.deepseek_v4.nvidia.ops.o_proj.current_platform", hopper))
        yield


@contextmanager
def without_dense_kernels():
    """Let vLLM build and load dense experts, though it has no kernel for them here."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized

    with (
        mock.patch.object(unquantized, "select_unquantized_moe_backend", lambda **_: (None, None)),
        mock.patch.object(unquantized.UnquantizedFusedMoEMethod, "process_weights_after_loading"),
    ):
        yield


def load(folder, rank, ranks, **options):
    """Return the model as that rank holds it. vLLM's post-processing is left out: its kernels may be absent."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    use_cuda_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    usual = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32", "max_model_len": 64}
    usual |= {"compilation_config": {"custom_ops": ["none"]}, "enable_prefix_caching": False}
    config = EngineArgs(str(folder), tensor_parallel_size=ranks, **usual | options).create_engine_config()
    if not distributed.model_parallel_is_initialized():
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
    for name in ("_TP", "_EP"):
        if group := copy.copy(getattr(parallel_state, name)):
            group.world_size, group.rank_in_group = ranks, rank
            setattr(parallel_state, name, group)
    sparse_attention = without_sparse_attention(config.model_config.hf_text_config)
    dtype = set_default_torch_dtype(config.model_config.dtype)
    with set_current_vllm_config(config), torch.no_grad(), without_dense_kernels(), sparse_attention, dtype:
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():  # so that what no file fills compares equal
            parameter.data.zero_()
        loader.load_weights(model, config.model_config)
    return model


def is_quantized(layer):
    return bool(getattr(vars(layer).get("quantplug"), "parts", None))


def held_weights(model):
    """Under the names of the dense model's parameters."""
    found = dict(model.named_parameters(remove_duplicate=False))
    for name, layer in model.named_modules(remove_duplicate=False):
        if not is_quantized(layer):
            continue
        parts = layer.quantplug.parts
        if not hasattr(layer, "moe_config"):
            found[f"{name}.weight"] = torch.cat([part.dequantize(layer) for part in parts])
            continue
        experts = [restore_expert(layer, parts, expert) for expert in range(layer.local_num_experts)]
        experts = [[w if torch.is_tensor(w) else w.dequantize(torch.float32) for w in each] for each in experts]
        found[f"{name}.w13_weight"] = torch.stack([torch.cat(each[:-1]) for each in experts])
        found[f"{name}.w2_weight"] = torch.stack([each[-1] for each in experts])
        if layer.quantplug.is_interleaved:  # vLLM's rows of gate and up alternate, and ours are in halves
            for key in found.keys() & {f"{name}.w13_weight", f"{name}.w13_bias"}:
                found[key] = torch.stack(found[key].chunk(2, 1), 2).flatten(1, 2)
    return found


def compare(model, twin):
    """None if they hold the same."""
    if not any(map(is_quantized, model.modules())):
        return "nothing is quantized"
    return first_difference(held_weights(model), dict(twin.named_parameters()))


def first_difference(held, twin):
    for name, expected in twin.items():
        if name not in held or held[name].shape != expected.shape:
            return f"WRONG: {name} is absent or has another shape"
        is_equal = torch.equal(held[name].float(), expected.float())  # attention sinks are padded with infinities
        if not (is_equal or (held[name] - expected).norm() <= TOLERANCE * expected.nan_to_num(0, 0, 0).norm()):
            return f"WRONG: {name}"
    return None


def check(kind, stored_as="gptq"):
    """Return "served", or what happened instead: for the file, and beside GPTQ also for quantizing on load."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            write_twins(kind, folder, stored_as=stored_as)
            twins = {RANKS[0]: load(folder / "dense", *RANKS[0])}
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return [f"not built: {type(error).__name__}: {error!s:.150}"]
        try:
            twins |= {place: load(folder / "dense", *place) for place in RANKS[1:]}
        except Exception as error:
            print(f"Stock vLLM fails on two ranks: {error!r}")
        outcomes = [_outcome(folder / stored_as, twins, {})]
        if stored_as == "gptq":
            on_load = {"additional_config": {"quantplug": {"recipe": "int8-g32"}}}
            outcomes.append(_outcome(folder / "dense", twins, on_load))
        return outcomes


def _outcome(folder, twins, options):
    try:
        faults = (compare(load(folder, *place, quantization="quantplug", **options), twins[place]) for place in twins)
        return next(filter(None, faults), "served" if len(twins) > 1 else "served on one rank")
    except (CheckpointError, OptionError) as error:
        return f"refused: {error}"
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return f"CRASHED: {error!r:.200}"


def main():
    logs = Path(tempfile.mkdtemp(prefix="architectures-"))
    counts = {stored_as: Counter() for stored_as in WRITERS}
    for kind, stored_as in product(sys.argv[1:] or children.call(model_types, log=logs / "all"), WRITERS):
        outcomes = dict.fromkeys(children.call(check, kind, stored_as, log=logs / f"{kind}-{stored_as}"))
        counts[stored_as].update(outcome.partition(":")[0] for outcome in outcomes)
        print(f"{kind}, {stored_as}:", " | ".join(" ".join(outcome.split()) for outcome in outcomes), flush=True)
    for stored_as, count in counts.items():
        print(f"{stored_as}: {dict(count)}")
    print(f"The logs are in {logs}")
    sys.exit(any(count["WRONG"] or count["CRASHED"] for count in counts.values()))


if __name__ == "__main__":
    main()
