"""The configs and methods on vLLM's own layers, with no engine around them."""

import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.utils import WeightsMapper

from quantplug import CheckpointError, encode, quantize
from quantplug.methods import BitBLASConfig, BitBLASLinearMethod, FbgemmFp8Config, GPTQTorchConfig, HQQConfig
from tests.support import DATA, grouped_down_columns, make_weight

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


def index_tensors(config, keys):
    config.index.read(dict.fromkeys(keys, torch.float16), config.format)


def held_matrix(layer, columns):
    return layer.quant_method.apply(layer, torch.eye(columns)).T


def test_missing_bias_is_refused(as_rank):
    config = BitBLASConfig.from_config(GPTQ)
    index_tensors(config, ["fc.qweight"])
    layer = linear.ReplicatedLinear(128, 8, bias=True, quant_config=config, prefix="fc")
    load(layer, make_weight(8, 128, zero="symmetric"))
    with pytest.raises(CheckpointError, match=r"fc: .*bias"):
        layer.quant_method.process_weights_after_loading(layer)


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
    index_tensors(config, ["vision.weight", "text.qweight"])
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
        keys.add(engine.additional_config["quantplug_digest"])
    assert len(keys) == 2


@pytest.mark.parametrize("options", ['{"recipe": "int44"}', '{"recipee": "int4"}', "int4", "[]"])
def test_bad_options_for_quantizing_on_load(options):
    with pytest.raises(CheckpointError, match=r"recipe|JSON"):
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
    index_tensors(config, ["a.q_proj.qweight", "a.k_proj.qweight"])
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


@pytest.mark.parametrize(
    "kind", [vocab_parallel_embedding.ParallelLMHead, vocab_parallel_embedding.VocabParallelEmbedding]
)
def test_drafter_keeps_its_own_quantized_head_and_embedding(as_rank, kind):
    should_share = pytest.importorskip("vllm.v1.worker.gpu.spec_decode.eagle.utils")._should_share
    index_tensors(config := HQQConfig(), ["embed_tokens.W_q"])
    layers = [kind(64, 128, quant_config=config, prefix="embed_tokens") for _ in range(2)]
    for layer in layers:
        load(layer, make_weight(64, 128, 4, 32, "float"), format="hqq")
        layer.quant_method.process_weights_after_loading(layer)
    assert not should_share(SimpleNamespace(has_own=True), "has_own", *layers) and layers[0].weight.shape[1] == 128


@pytest.mark.parametrize("name", ["score", "classifier", "pooler.dense", "v_head", "model.layers.0.mlp.up_proj"])
def test_head_of_any_kind_stays_dense_on_load(as_rank, name):
    method = linear.ReplicatedLinear(64, 2, quant_config=HQQConfig(), prefix=name).quant_method
    assert isinstance(method, linear.UnquantizedLinearMethod) == ("mlp" not in name)


def test_part_of_a_multimodal_model_gets_the_compile_key_too(as_rank, engine):
    with set_current_vllm_config(inner := VllmConfig(device_config=DeviceConfig("cpu"))):
        layer = linear.ReplicatedLinear(64, 8, bias=False, quant_config=HQQConfig())
    load(layer, torch.randn(8, 64))
    layer.quant_method.process_weights_after_loading(layer)
    assert inner.additional_config["quantplug_digest"] == engine.additional_config["quantplug_digest"]


def test_sharded_state_is_refused_by_name(as_rank, engine):
    engine.load_config.load_format = "sharded_state"
    with pytest.raises(CheckpointError, match="--load-format sharded_state"):
        linear.ReplicatedLinear(128, 8, quant_config=GPTQTorchConfig())


class TestReload:
    @pytest.fixture(autouse=True)
    def loaded(self, as_rank, engine):
        engine.load_config.load_format = "dummy"
        config = GPTQTorchConfig.from_config(GPTQ | {"desc_act": True})
        config.in_engine = True
        self.layer = linear.MergedColumnParallelLinear(256, [16, 16], bias=False, quant_config=config, prefix="fc")
        reload.record_metadata_for_reloading(self.layer)
        self.layer.quant_method.process_weights_after_loading(self.layer)
        self.addresses = [parameter.data_ptr() for parameter in self.layer.parameters()]
        reload.initialize_layerwise_reload(self.layer)

    def test_over_dummy_weights_as_soon_as_the_layer_is_complete(self):
        weight = make_weight(32, 256, zero="symmetric", shuffled=True)
        load(self.layer, weight.slice_rows(16, 32), 1)
        load(self.layer, weight.slice_rows(0, 16), 0)
        assert [parameter.data_ptr() for parameter in self.layer.parameters()] == self.addresses
        assert torch.equal(held_matrix(self.layer, 256), weight.dequantize(torch.float32))

    def test_missing_part_is_refused(self):
        load(self.layer, make_weight(16, 256, zero="symmetric", shuffled=True), 0)
        with pytest.raises(CheckpointError, match="rows from 16 on"):
            reload.finalize_layerwise_reload(self.layer, None)

    def test_another_form_is_refused(self):
        with pytest.raises(CheckpointError, match="restart the engine"):
            load(self.layer, torch.randn(32, 256))


@pytest.mark.parametrize(
    "damage", [lambda shard: shard.write_bytes(shard.read_bytes()[:-100]), lambda shard: shard.unlink()]
)
def test_bad_shard_is_named_before_any_layer_is_built(damage, tmp_path):
    folder = shutil.copytree(DATA / "models/hqq_b4_g64_axis1", tmp_path / "model")
    save_file({"b": torch.ones(1)}, folder / "other.safetensors")
    index = {"weight_map": {"a": "model.safetensors", "b": "other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    damage(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model\.safetensors .*download it again"):
        GPTQTorchConfig.from_config(GPTQ).maybe_update_config(str(folder))


def test_fp8_weight_with_no_scale_is_refused(tmp_path):
    save_file({"mlp.gate.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"mlp\.gate\.weight_scale is missing"):
        FbgemmFp8Config.from_config({"quant_method": "fbgemm_fp8"}).maybe_update_config(str(tmp_path))


def test_reload_of_another_format_is_refused():
    config = GPTQTorchConfig.from_config(GPTQ)
    config.maybe_update_config(str(DATA / "models/gptq_v1_b3_g32_asym_actorder"))
    with pytest.raises(CheckpointError, match="another format"):
        config.follow(str(DATA / "models/bitblas_b4_g64_sym"))


def test_reload_goes_by_the_new_checkpoint_s_tensors(tmp_path):
    for folder, leaves in ((tmp_path / "old", ("qweight", "bias")), (tmp_path / "new", ("qweight",))):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"quantization_config": GPTQ}))
        save_file({f"stored.fc.{leaf}": torch.ones(1) for leaf in leaves}, folder / "model.safetensors")
    config = GPTQTorchConfig.from_config(GPTQ)
    config.maybe_update_config(str(tmp_path / "old"))
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"stored.": "model."}))
    config = pickle.loads(pickle.dumps(config))
    assert not config.index.lacks_bias("model.fc")
    config.follow(str(tmp_path / "new"))
    assert config.index.lacks_bias("model.fc") and config.index.checkpoint_name("model.fc") == "stored.fc"


def test_gptq_torch_refuses_a_dense_model_and_another_format(tmp_path):
    with pytest.raises(CheckpointError, match="--quantization hqq"):
        GPTQTorchConfig().maybe_update_config(str(tmp_path))
    with pytest.raises(CheckpointError, match="does not serve bitblas"):
        GPTQTorchConfig.from_config(GPTQ | {"format": "bitblas"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation": "fp8"}, "the keys activations, head, fuse, recipe"),
        ("fp8", "takes an object"),
        ({"activations": "int8"}, "'activations' .* must be fp8"),
        ({"head": ["int8"]}, "'head' .* must be int8"),
        ({"fuse": "no"}, "must be true or false"),
        ({"recipe": "int44"}, "unknown recipe"),
    ],
)
def test_bad_options_list_the_valid_ones(as_rank, engine, options, cause):
    engine.additional_config["quantplug"] = options
    with pytest.raises(CheckpointError, match=cause):
        linear.ReplicatedLinear(8, 8, quant_config=HQQConfig())
