"""BitBLASConfig and BitBLASLinearMethod on vLLM's own layers, and as a custom server uses them."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from support import assert_right, fixture_names, make_weight, read_fixture
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.quantization import get_quantization_config

from quantplug import CheckpointError, decode, encode
from quantplug.methods import BitBLASConfig, BitBLASLinearMethod, register
from quantplug.methods.census import Census

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


@pytest.fixture
def engine():
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    with set_current_vllm_config(config):
        yield config


@pytest.fixture
def as_rank(monkeypatch, engine):
    def set_rank(rank, size):
        for module in (linear, parameter, vocab_parallel_embedding):
            monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: rank)
            monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: size)

    set_rank(0, 1)
    return set_rank


def load(layer, weight, *shard_id):
    for name, tensor in ({"weight": weight} if torch.is_tensor(weight) else encode(weight, "gptq")[0]).items():
        getattr(layer, name).weight_loader(getattr(layer, name), tensor, *shard_id)


def held_matrix(layer, columns):
    return layer.quant_method.apply(layer, torch.eye(columns)).T


def create(config, rows, columns, dtype):
    layer, method = torch.nn.Module(), BitBLASLinearMethod(config)
    method.create_weights(layer, columns, [rows], columns, rows, dtype, weight_loader=lambda p, w: p.data.copy_(w))
    return layer, method


def test_interface_of_vllm_0_15():
    config = BitBLASConfig(2, -1, True, True, "gptq", True)
    assert repr(config) == "BitBLASConfig(weight_bits=2, group_size=-1, desc_act=False, is_sym=True, quant_method=gptq)"
    assert (config.pack_factor, config.lm_head_quantized, config.zeros_mode) == (4, True, "quantized")
    assert (BitBLASConfig.get_name(), BitBLASConfig.get_min_capability()) == ("bitblas", 70)
    assert {torch.half, torch.bfloat16} <= set(BitBLASConfig.get_supported_act_dtypes())
    assert BitBLASConfig.get_config_filenames() == []
    read = pickle.loads(pickle.dumps(BitBLASConfig.from_config({"quant_method": "gptq", "bits": 8, "lm_head": True})))
    assert (read.weight_bits, read.group_size, read.is_sym, read.lm_head_quantized) == (8, -1, False, True)
    assert read.get_quant_method(torch.nn.LayerNorm(4), "norm") is None
    with pytest.raises(ValueError, match="1 to 8"):
        BitBLASConfig(weight_bits=16)


def test_registration_can_be_repeated():
    register()
    register()
    assert get_quantization_config("bitblas") is BitBLASConfig


@pytest.mark.parametrize(
    ("config", "flag", "claimed"),
    [
        (GPTQ | {"checkpoint_format": "bitblas"}, None, True),
        (GPTQ | {"checkpoint_format": "bitblas"}, "gptq", True),
        (GPTQ | {"is_bitblas_format": True}, None, True),
        (GPTQ | {"quant_method": "awq", "format": "bitblas"}, None, True),
        (GPTQ | {"checkpoint_format": "bitblas"}, "fp8", False),
        (GPTQ, "bitblas", True),
        (GPTQ, None, False),
        (GPTQ, "gptq", False),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "bitblas", False),
    ],
)
def test_claims_only_what_it_should(config, flag, claimed):
    assert BitBLASConfig.override_quantization_method(config, flag) == ("bitblas" if claimed else None)


@pytest.mark.parametrize("name", [name for name in fixture_names("bitblas") if "floatzeros" not in name])
def test_create_fill_apply(name):
    tensors, stored, _, expected = read_fixture(name)
    config = BitBLASConfig(stored["bits"], stored["group_size"], False, stored["sym"], "gptq", False)
    layer, method = create(config, *expected.shape, tensors["scales"].dtype)
    assert list(layer.state_dict()) == ["qweight", "scales", "zeros"]
    for key in ("qweight", "scales") if stored["sym"] else tensors.keys() - {"bias"}:
        getattr(layer, key.replace("qzeros", "zeros")).data.copy_(tensors[key])
    x, bias = (torch.randn(shape).to(layer.scales) for shape in ((3, 5, expected.shape[1]), len(expected)))
    for _ in range(2):
        assert_right(method.apply(layer, x, bias).cpu(), x.cpu(), decode(tensors, stored), bias.cpu())


def test_float16_file_through_a_custom_loader_into_bfloat16():
    tensors, stored, _, expected = read_fixture("bitblas/gen1_b4_g32_asym")
    layer, method = create(BitBLASConfig.from_config(stored), *expected.shape, torch.bfloat16)
    for name in ("qweight", "scales", "zeros"):
        getattr(layer, name).weight_loader(getattr(layer, name), tensors[name])
    held = method.apply(layer, torch.eye(expected.shape[1], dtype=torch.bfloat16)).T
    torch.testing.assert_close(held.float(), expected.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("forgotten", ["qweight", "scales", "zeros"])
def test_unfilled_tensor_is_refused(forgotten):
    layer, method = create(BitBLASConfig(), 16, 64, torch.float16)
    for name in {"qweight", "scales", "zeros"} - {forgotten}:
        getattr(layer, name).data.fill_(1)
    with pytest.raises(CheckpointError, match=f"fill {forgotten} before"):
        method.apply(layer, torch.ones(1, 64).half())


def test_asymmetric_zeros_in_a_symmetric_layer_are_refused():
    tensors, _, _, expected = read_fixture("bitblas/gen1_b4_g32_asym")
    layer, method = create(BitBLASConfig(4, 32, is_sym=True), *expected.shape, torch.float16)
    layer.load_state_dict({name: tensors[name] for name in ("qweight", "scales", "zeros")})
    with pytest.raises(CheckpointError, match="says symmetric"):
        method.process_weights_after_loading(layer)


def test_missing_bias_is_refused(as_rank):
    config = BitBLASConfig.from_config(GPTQ)
    config.census = Census(["fc.qweight"])
    layer = linear.ReplicatedLinear(128, 8, bias=True, quant_config=config, prefix="fc")
    load(layer, make_weight(8, 128, zero="symmetric"))
    with pytest.raises(CheckpointError, match=r"fc: .*bias"):
        layer.quant_method.process_weights_after_loading(layer)


def test_model_class_that_would_scramble_qkv_is_refused(as_rank, engine):
    model = SimpleNamespace(
        hf_text_config=SimpleNamespace(model_type="bloom"), using_transformers_backend=lambda: False
    )
    layer, engine.model_config = linear.ReplicatedLinear(8, 8), model
    with pytest.raises(CheckpointError, match="--model-impl transformers"):
        BitBLASConfig.from_config(GPTQ).get_quant_method(layer, "h.0.self_attention.query_key_value")


def test_side_file_with_a_byte_order_mark(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 3}', encoding="utf-8-sig")
    config = BitBLASConfig()
    config.maybe_update_config(str(tmp_path))
    assert (config.weight_bits, config.recipe) == (3, None)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_row_parallel_with_act_order(as_rank, ranks):
    weight, held = make_weight(24, 448, zero="symmetric", shuffled=True), []
    for rank in range(ranks):
        as_rank(rank, ranks)
        layer = linear.RowParallelLinear(448, 24, bias=False, quant_config=BitBLASConfig.from_config(GPTQ))
        load(layer, weight)
        held.append(held_matrix(layer, 448 // ranks))
    assert torch.equal(torch.cat(held, 1), weight.dequantize(torch.float32))


@pytest.mark.parametrize("rank", range(4))
def test_replicated_kv_heads_with_unlike_and_dense_parts(as_rank, rank):
    as_rank(rank, 4)
    config = BitBLASConfig.from_config(GPTQ | {"dynamic": {".*v_proj": {"bits": 8}}})
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    layer = linear.QKVParallelLinear(256, 6, 8, 2, bias=False, quant_config=config, prefix="attention.qkv_proj")
    q, k, v = make_weight(48, 256, zero="symmetric"), torch.randn(12, 256), make_weight(12, 256, 8, zero="symmetric")
    for weight, shard_id in ((v, "v"), (q, "q"), (k, "k")):
        load(layer, weight, shard_id)
    q, v = q.dequantize(torch.float32), v.dequantize(torch.float32)
    expected = torch.cat([q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]])
    assert torch.equal(held_matrix(layer, 256), expected)


def test_module_that_is_fused_on_disk(as_rank):
    as_rank(1, 2)
    layer = linear.MergedColumnParallelLinear(128, [12, 20], bias=False, quant_config=BitBLASConfig.from_config(GPTQ))
    weight = make_weight(32, 128, zero="symmetric")
    load(layer, weight)
    dense = weight.dequantize(torch.float32)
    assert torch.equal(held_matrix(layer, 128), torch.cat([dense[6:12], dense[22:]]))
    assert len(layer.quantplug_parts) == 1


@pytest.mark.parametrize(("vocabulary", "rank"), [(100, 0), (100, 1), (20, 1)])
def test_head_with_a_padded_vocabulary(as_rank, vocabulary, rank):
    as_rank(rank, 2)
    config = BitBLASConfig.from_config(GPTQ | {"lm_head": True})
    layer = vocab_parallel_embedding.ParallelLMHead(vocabulary, 128, quant_config=config, prefix="lm_head")
    weight = make_weight(vocabulary, 128, zero="symmetric")
    load(layer, weight)
    padded = weight.pad_rows(-vocabulary % 64).dequantize(torch.float32)
    assert torch.equal(held_matrix(layer, 128), padded.chunk(2)[rank])


def test_missing_part_and_wrong_sizes_are_named(as_rank):
    config = BitBLASConfig.from_config(GPTQ)
    config.packed_modules_mapping = {"gate_up": ["gate", "up"]}
    layer = linear.MergedColumnParallelLinear(128, [16, 16], bias=False, quant_config=config, prefix="mlp.gate_up")
    for shape, cause in (((24, 128), "24 rows"), ((8, 128), "8 rows"), ((16, 256), "128 inputs")):
        with pytest.raises(CheckpointError, match=f"mlp.up: .*{cause}"):
            load(layer, make_weight(*shape, zero="symmetric"), 1)
    load(layer, make_weight(16, 128, zero="symmetric"), 0)
    with pytest.raises(CheckpointError, match=r"mlp\.gate_up: .*rows from 16 on"):
        layer.quant_method.process_weights_after_loading(layer)


def test_tensors_outrank_the_config(as_rank):
    config = BitBLASConfig.from_config(GPTQ | {"dynamic": {"-:text": {}}})
    config.census = Census(["vision.weight", "text.qweight"])
    methods = [
        linear.ReplicatedLinear(8, 8, quant_config=config, prefix=name).quant_method for name in ("vision", "text")
    ]
    assert [type(method) for method in methods] == [linear.UnquantizedLinearMethod, BitBLASLinearMethod]


def test_recipe_changes_the_key_of_vllms_compile_cache(as_rank, engine):
    keys = set()
    for recipe in ("int4-g32", "int4-g32", "int8"):
        engine.additional_config.clear()
        config = BitBLASConfig.from_config_dict_json({"recipe": recipe})
        layer = linear.ReplicatedLinear(64, 8, bias=False, quant_config=config)
        load(layer, torch.randn(8, 64))
        layer.quant_method.process_weights_after_loading(layer)
        keys.add(engine.additional_config["quantplug"])
    assert len(keys) == 2


@pytest.mark.parametrize("options", ['{"recipe": "int44"}', '{"recipee": "int4"}', "int4", "[]"])
def test_bad_options_for_quantizing_on_load(options):
    with pytest.raises(CheckpointError, match=r"recipe|JSON"):
        BitBLASConfig.from_config_dict_json(options)
