"""Have the formats' own writers make the FP8, mixture-of-experts, rotated and EoRA models in tests/data. Needs no GPU.

Run it in an environment of its own, with torch 2.14.1 or 2.16.0, transformers 5.27.1, accelerate 1.16.0,
GPTQModel 7.7.0 and fbgemm-gpu-genai 1.9.0:

    python dev/write_model_fixtures.py tests/data

For FP8, transformers' device check is stubbed out, FBGEMM's compiled libraries are not loaded, and its PyTorch
fallback stands in for the CUDA row quantizer. GPTQModel runs unchanged, but its rotation's call of `.cuda()` does
nothing.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MARGIN = 0.25  # in router logits: far more than 16-bit rounding moves them


def write_dense(config, folder, dtype):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.8, 1.2)
            continue
        # Only Llama 4's experts are [in, out].
        rows = weight.mT if "feed_forward.experts" in name else weight
        rows.normal_(std=1 if "embed_tokens" in name else rows.shape[-1] ** -0.5)
        if "lm_head" in name:
            rows *= 2
        elif "_proj" in name:
            # Rows differ up to eightfold, so that a scale on the wrong axis shows.
            rows *= 2 ** torch.empty(*rows.shape[:-1], 1).uniform_(-2, 1)
        if ".experts." in name and "down_proj" in name:
            rows *= 2
    model.to(dtype).save_pretrained(folder)


def write_fp8(dense, folder, skipped):
    # Left empty, because the real packages load CUDA libraries.
    for name in ("fbgemm_gpu", "fbgemm_gpu.experimental.gen_ai"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import quantize_fp8_row

    with (
        mock.patch("transformers.quantizers.quantizer_fbgemm_fp8.FbgemmFp8HfQuantizer.validate_environment"),
        mock.patch("transformers.integrations.fbgemm_fp8.get_quantize_fp8_per_row", return_value=quantize_fp8_row),
    ):
        config = transformers.FbgemmFp8Config(modules_to_not_convert=skipped)
        model = AutoModelForCausalLM.from_pretrained(
            dense, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
        )
    model.save_pretrained(folder)

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale")]:
        scale, name = tensors.pop(name), name.removesuffix("_scale")
        # This scale is [expert, out, 1], while its weight is [expert, in, out].
        tensors[name] = tensors[name].float() * (scale.mT if name.endswith("experts.down_proj") else scale)
    return tensors


def quantize_by_gptqmodel(dense, folder, eora_rank=None, **options):
    """Returns the model, as GPTQModel loads it again."""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores its default is too few for its own loader
    # Imported late, because it patches transformers.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.adapter.adapter import Lora

    # GPTQModel wants a tokenizer even for calibration data that is already ids.
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(256)}, unk_token="t3"))
    special = {"pad_token": "t0", "bos_token": "t1", "eos_token": "t2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(dense)

    adapter = eora_rank and Lora(path=str(folder / "eora"), rank=eora_rank)
    config = QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, adapter=adapter, **options)
    model = GPTQModel.load(str(dense), config, dtype=torch.float16)
    samples = torch.randint(3, 256, (32, 128), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(folder))

    adapter = eora_rank and Lora(path=str(folder / "eora"), rank=eora_rank)
    # Left to choose the dtype, it rounds the scales to bfloat16.
    return GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16, adapter=adapter)


def write_gptq(dense, folder):
    loaded = quantize_by_gptqmodel(dense, folder, sym=False, desc_act=True)
    tensors = load_file(folder / "model.safetensors")
    for name, module in loaded.model.named_modules():
        if f"{name}.qweight" in tensors:
            tensors[f"{name}.weight"] = module.dequantize_weight().T.contiguous()
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                del tensors[f"{name}.{part}"]
    return tensors


def expected(twin):
    """Draw the input token by token, refusing any token on which a router is nearly tied."""
    margins = []

    def record(router, _, output):
        logits = output[1] if twin.config.model_type == "llama4_text" else output[0]
        top = logits[-1].topk(router.top_k + 1).values
        margins.append(top[-2] - top[-1])

    for name, module in twin.named_modules():
        if name.endswith((".router", ".gate")):
            module.register_forward_hook(record)
    generator = torch.Generator().manual_seed(0)
    ids = torch.empty(0, dtype=torch.int64)
    while len(ids) < 24:
        margins.clear()
        longer = torch.cat([ids, torch.randint(3, 256, (1,), generator=generator)])
        logits = twin(longer[None]).logits[0]
        if all(margin > MARGIN for margin in margins):
            ids = longer
    return {"input_ids": ids, "logits": logits}


def write(target, config, dtype, writer, *args):
    with tempfile.TemporaryDirectory() as scratch:
        dense, saved = Path(scratch, "dense"), Path(scratch, "saved")
        write_dense(config, dense, dtype)
        save_file(writer(dense, saved, *args), dense / "model.safetensors", {"format": "pt"})
        twin, report = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32, output_loading_info=True)
        assert not any(report.values()), report
        target.mkdir(parents=True, exist_ok=True)
        save_file(expected(twin), f"{target}.expected.safetensors")
        for name in ("config.json", "quantize_config.json", "model.safetensors"):
            if (saved / name).exists():
                shutil.copyfile(saved / name, target / name)
        assert not any(scratch in path.read_text() for path in target.glob("*.json"))


def write_with_own_logits(target, **options):
    """Here GPTQModel does more than multiply by the weights, so the logits are its own, in float16."""
    config = transformers.LlamaConfig(
        **SHAPE | {"num_hidden_layers": 1, "num_key_value_heads": 2}, intermediate_size=192
    )
    ids = torch.randint(3, 256, (24,), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as scratch:
        dense, saved = Path(scratch, "dense"), Path(scratch, "saved")
        write_dense(config, dense, torch.float16)
        logits = quantize_by_gptqmodel(dense, saved, **options).model(ids[None]).logits[0].float()
        unused = shutil.ignore_patterns("tokenizer*", "generation_config.json", "*.csv", "README.md")
        shutil.copytree(saved, target, ignore=unused, dirs_exist_ok=True)
        for path in target.rglob("*.json"):
            path.write_text(path.read_text().replace(f"{scratch}/", ""))
    save_file({"input_ids": ids, "logits": logits}, f"{target}.expected.safetensors")


def write_transforms(folder):
    from gptqmodel.quantization.rotation.hadamard_utils import matmul_hadU

    with mock.patch("torch.Tensor.cuda", lambda tensor: tensor):
        write_with_own_logits(folder / "rotated", rotation="hadamard", desc_act=True)
    write_with_own_logits(folder / "eora", eora_rank=8)
    orders = 12, 20, 40, 28, 36, 52, 60, 108, 140, 156, 172, 512, 28 * 256
    inputs = {order: torch.randn(order, generator=torch.Generator().manual_seed(order)) for order in orders}
    pairs = {str(order): torch.stack([x, matmul_hadU(x)]) for order, x in inputs.items()}
    save_file(pairs, folder / "hadamard.safetensors")


@torch.no_grad()
def main(data):
    root = data / "models"
    llama = transformers.LlamaConfig(**SHAPE, intermediate_size=256)
    write(root / "fp8_llama", llama, torch.bfloat16, write_fp8, None)

    # Square experts, on which a missing transpose raises no error.
    llama4 = transformers.Llama4TextConfig(
        **SHAPE,
        intermediate_size=128,
        intermediate_size_mlp=256,
        num_local_experts=4,
        num_experts_per_tok=1,
        interleave_moe_layer_step=1,
        attention_chunk_size=256,
        attn_temperature_tuning=False,  # vLLM turns it off for short contexts
    )
    routers = [f"model.layers.{layer}.feed_forward.router" for layer in range(2)]
    write(root / "fp8_llama4_experts", llama4, torch.bfloat16, write_fp8, ["lm_head", *routers])

    qwen = transformers.Qwen3MoeConfig(
        **SHAPE,
        intermediate_size=256,
        moe_intermediate_size=64,
        num_experts=6,
        num_experts_per_tok=2,
        norm_topk_prob=True,
    )
    write(root / "gptq_qwen3_moe_b4_g32_asym_actorder", qwen, torch.float16, write_gptq)
    write_transforms(data / "gptqmodel")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
