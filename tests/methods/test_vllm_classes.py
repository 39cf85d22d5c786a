"""The configs and methods on vLLM's own layers, with no engine around them."""

import pytest
import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, vocab_parallel_embedding

from quantplug import CheckpointError, OptionError, encode, quantize
from quantplug.methods import BitBLASConfig, FbgemmFp8Config, GPTQTorchConfig, HQQConfig
from tests.support import grouped_down_columns, make_weight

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


def load(layer, weight, *shard_id, format="gptq"):
    for name, tensor in ({"weight": weight} if torch.is_tensor(weight) else encode(weight, format)[0]).items():
        getattr(layer, name).weight_loader(getattr(layer, name), tensor, *shard_id)


def held_matrix(layer, columns):
    return layer.quant_method.apply(layer, torch.eye(columns)).T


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
    assert len(layer.quantplug.parts) == 1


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


@pytest.mark.parametrize("options", ['{"recipe": "int44"}', '{"recipee": "int4"}', "int4", "[]"])
def test_bad_options_for_quantizing_on_load(options):
    with pytest.raises(ValueError, match=r"recipe|JSON"):
        BitBLASConfig.from_config_dict_json(options)


@pytest.mark.parametrize("rank", range(2))
def test_hqq_of_both_axes_is_unpacked_before_it_is_cut(as_rank, rank):
    as_rank(rank, 2)
    parts = [grouped_down_columns(16, 96, period=2), make_weight(16, 96, 4, 32, "float")]
    fused = linear.MergedColumnParallelLinear(96, [16, 16], bias=False, quant_config=HQQConfig())
    for index, weight in enumerate(parts):
        load(fused, weight, index, format="hqq")
        by_columns = linear.RowParallelLinear(96, 16, bias=False, quant_config=HQQConfig())
        load(by_columns, weight, format="hqq")
        assert torch.equal(held_matrix(by_columns, 48), weight.dequantize(torch.float32).chunk(2, 1)[rank])
    assert torch.equal(held_matrix(fused, 96), torch.cat([w.dequantize(torch.float32).chunk(2)[rank] for w in parts]))


@pytest.mark.parametrize("rank", range(2))
def test_fp8_fused_and_row_parallel(as_rank, rank):
    as_rank(rank, 2)
    config, (gate, up) = FbgemmFp8Config(), (quantize(torch.randn(16, 96), "fp8") for _ in range(2))
    fused = linear.MergedColumnParallelLinear(96, [16, 16], bias=False, quant_config=config)
    by_columns = linear.RowParallelLinear(96, 16, bias=False, quant_config=config)
    for layer, weight, *shard_id in ((fused, gate, 0), (fused, up, 1), (by_columns, gate)):
        load(layer, weight, *shard_id, format="fbgemm_fp8")
    assert torch.equal(held_matrix(fused, 96), torch.cat([w.dequantize().chunk(2)[rank] for w in (gate, up)]))
    assert torch.equal(held_matrix(by_columns, 48), gate.dequantize().chunk(2, 1)[rank])


def test_surplus_rows_are_refused_among_several_ranks(as_rank):
    as_rank(0, 4)
    layer = linear.QKVParallelLinear(128, 8, 8, 2, bias=False, quant_config=GPTQTorchConfig())
    with pytest.raises(CheckpointError, match="32 rows"):
        load(layer, make_weight(32, 128, zero="symmetric"), "k")


def test_layer_with_no_v_proj(as_rank):
    config = GPTQTorchConfig()
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    layer = linear.QKVParallelLinear(128, 8, 2, 1, bias=False, quant_config=config, prefix="a.qkv_proj")
    q, k = (make_weight(rows, 128, zero="symmetric") for rows in (16, 8))
    for weight, shard_id in ((q, "q"), (k, "k"), (k, "v")):  # as vLLM does for models whose keys are their values
        load(layer, weight, shard_id)
    assert torch.equal(held_matrix(layer, 128), torch.cat([w.dequantize(torch.float32) for w in (q, k, k)]))


def test_skipped_part_of_a_fused_layer_stays_dense_on_load(as_rank):
    config = HQQConfig(skip_modules=["up"])
    config.packed_modules_mapping = {"gate_up": ["gate_proj", "up"]}
    layer = linear.MergedColumnParallelLinear(64, [8, 8], bias=False, quant_config=config, prefix="mlp.gate_up")
    dense = torch.randn(16, 64)
    for index, part in enumerate(dense.chunk(2)):
        load(layer, part, index)
    assert torch.equal(held_matrix(layer, 64)[8:], dense[8:]) and not torch.equal(held_matrix(layer, 64), dense)


@pytest.mark.parametrize("name", ["score", "classifier", "pooler.dense", "v_head", "model.layers.0.mlp.up_proj"])
def test_head_of_any_kind_stays_dense_on_load(as_rank, name):
    method = linear.ReplicatedLinear(64, 2, quant_config=HQQConfig(), prefix=name).quant_method
    assert isinstance(method, linear.UnquantizedLinearMethod) == ("mlp" not in name)


def test_gptq_torch_refuses_a_dense_model_and_another_format(tmp_path):
    with pytest.raises(OptionError, match="--quantization hqq"):
        GPTQTorchConfig().maybe_update_config(str(tmp_path))
    with pytest.raises(CheckpointError, match="does not serve bitblas"):
        GPTQTorchConfig.from_config(GPTQ | {"format": "bitblas"})


def test_a_repacked_layer_cannot_be_filled_again(as_rank):
    layer = linear.ReplicatedLinear(128, 8, bias=False, quant_config=GPTQTorchConfig())
    parameter = layer.qweight
    load(layer, make_weight(8, 128, zero="symmetric"))
    layer.quant_method.process_weights_after_loading(layer)
    with pytest.raises(RuntimeError, match="already repacked"):
        parameter.weight_loader(parameter, torch.zeros(16, 8, dtype=torch.int32))
