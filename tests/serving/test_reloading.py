"""Reloading, weight transfer, and sleep and wake, on the real engine. On a GPU, the prompt replays a captured graph."""

import copy
import random
from functools import partial

import pytest
import torch
from local_server import HAS_GPU
from safetensors.torch import load_file

import quantplug
from quantplug import CheckpointError
from tests.checkpoints import change_tensors, in_layers, with_act_order, write_by_hqq_package, write_gptq
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of, sleep_then_wake
from tests.support import DATA, tiny_llama, writers_fixture

pytestmark = pytest.mark.engine

IDS = list(range(3, 200, 7))
LAYERWISE = {"imports": ["tests.serving.reloads_layerwise"]}
each_mode = pytest.mark.parametrize("mode", [{}, LAYERWISE], ids=["default mode", "layerwise"])
EAGER = {"enforce_eager": True}  # for tests that need no captured graph


def assert_serves(served, model):
    assert largest_gap(served, logits_of(model, IDS)) <= LOGPROB_TOLERANCE


def write_act_order(folder, model, **config):
    return write_gptq(folder, model, lambda _, dense: with_act_order(dense, "int4-g16"), **config)


def write_saved(folder, model, recipe, format):
    quantplug.save_model(quantplug.quantize_model(model.half(), recipe), folder, format)
    quantplug.dequantize_model(model).float()
    return folder


def without_g_idx(folder, model):
    def drop(tensors):
        for key in [key for key in tensors if key.endswith(".g_idx")]:
            del tensors[key]

    return change_tensors(write_gptq(folder, model, in_layers("int4-g32")), drop)


WRITERS = {
    "act-order": write_act_order,
    "no g_idx": without_g_idx,
    "hqq": partial(write_by_hqq_package, bits=4, group_size=64, axis=1),
    "fp8": partial(write_saved, recipe="fp8-weight-only", format="fbgemm_fp8"),
    "compressed-tensors": partial(write_saved, recipe="int4-g32-sym", format="compressed-tensors"),
}


def two_checkpoints(tmp_path, kind, **overrides):
    models = [tiny_llama(attention_bias=True, **overrides) for _ in range(2)]
    return models, [WRITERS[kind](tmp_path / name, model) for name, model in zip("ab", models, strict=True)]


def tensors_of(folder):
    return {key: tensor for file in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(file).items()}


def transfer(engine, folder, bucket=3, without=None):
    """Make the calls of vLLM's NCCL engine: a few tensors at a time, in any order, from buffers that are reused."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload
    from vllm.model_executor.model_loader.reload.direct import reloads_directly

    config = engine.llm_engine.vllm_config
    device = torch.device(config.device_config.device)
    tensors = [item for item in tensors_of(folder).items() if not (without and without in item[0])]
    random.Random(0).shuffle(tensors)

    def send(model):
        reuses_buffers = reloads_directly(model)  # the other mode keeps dense tensors until their layer is complete
        start_reload(model)
        for start in range(0, len(tensors), bucket):
            buffers = [(key, tensor.to(device, copy=True)) for key, tensor in tensors[start : start + bucket]]
            model.load_weights(buffers)
            for key, buffer in buffers:
                if reuses_buffers or not key.endswith((".weight", ".bias")):
                    buffer.flatten().view(torch.uint8).zero_()
        finish_reload(model, config.model_config, device)

    with set_current_vllm_config(config):
        engine.apply_model(send)


def forget_weights(engine):
    """Do to the parameters what a sleep at level 2 does."""
    engine.apply_model(lambda model: [parameter.data.zero_() is None for parameter in model.parameters()])


@each_mode
@pytest.mark.parametrize("kind", ["act-order", "hqq"])
def test_weights_reload_in_place(engines, kind, mode, tmp_path):
    models, (first, second) = two_checkpoints(tmp_path, kind)
    results = engines.run(first, IDS, [{}, {"reload": second}, {"reload": first}], **mode)
    assert_serves(results[1], models[1])
    assert results[0] == results[2] and "Linear: Failed to load" not in engines.log


def test_reload_reads_the_new_config(engines, tmp_path):
    """The two layouts store the same zero-points differently."""
    models = [tiny_llama() for _ in range(2)]
    first = write_act_order(tmp_path / "a", models[0], checkpoint_format="gptq")
    second = write_act_order(tmp_path / "b", models[1], checkpoint_format="gptq_v2")
    assert_serves(*engines.run(first, IDS, [{"reload": second}], **EAGER), models[1])


@each_mode
@pytest.mark.parametrize("kind", WRITERS)
def test_weight_transfer_in_buckets(engines, kind, mode, tmp_path):
    models, (first, second) = two_checkpoints(tmp_path, kind)
    steps = [{"first": partial(transfer, folder=second)}, {"first": partial(transfer, folder=first, bucket=1)}]
    options = mode | ({} if kind == "act-order" else EAGER)
    results = engines.run(first, IDS, steps, quantization="quantplug", **options)
    assert_serves(results[0], models[1])
    assert_serves(results[1], models[0])


@each_mode
def test_weight_transfer_after_a_dummy_start_with_no_headers(engines, mode, tmp_path):
    """Nothing then tells that no `g_idx` will come, so the layers are filled as the transfer ends."""
    model = tiny_llama()
    real = without_g_idx(tmp_path / "real", model)
    (empty := tmp_path / "empty").mkdir()
    (empty / "config.json").write_text((real / "config.json").read_text())
    steps = [{"first": partial(transfer, folder=real)}] * 2
    for served in engines.run(empty, IDS, steps, load_format="dummy", **mode | EAGER):
        assert_serves(served, model)


def test_weight_transfer_to_a_dense_model_with_a_tied_int8_head(engines, tmp_path):
    for name in "ab":
        tiny_llama(tie_word_embeddings=True).half().save_pretrained(tmp_path / name)
    options = {"quantization": "quantplug", "additional_config": {"quantplug": {"head": "int8"}}} | EAGER
    transferred = engines.run(tmp_path / "a", IDS, [{"first": partial(transfer, folder=tmp_path / "b")}], **options)
    assert transferred == engines.run(tmp_path / "b", IDS, **options)


def send_through_vllms_engine(engine, folder):
    engine.collective_rpc("init_weight_transfer_engine", args=({},))
    engine.collective_rpc("start_weight_update")
    for item in tensors_of(folder).items():
        engine.collective_rpc("update_weights", args=({"weights": [item]},))
    engine.collective_rpc("finish_weight_update")


def test_weight_transfer_through_vllms_own_engine(engines, tmp_path):
    import vllm

    if vllm.__version__.startswith("0.35."):
        pytest.skip("its backends all need a second process with a GPU")
    models, (first, second) = two_checkpoints(tmp_path, "act-order")
    steps = [{"first": partial(send_through_vllms_engine, folder=second)}]
    options = {"weight_transfer_config": {"backend": "inproc"}, "distributed_executor_backend": "uni"} | EAGER
    assert_serves(*engines.run(first, IDS, steps, **options), models[1])


def fail_to_transfer(engine, folder):
    with pytest.raises(CheckpointError, match=r"layers\.1\.self_attn\.qkv_proj: .*no weights for its rows"):
        transfer(engine, folder, without="layers.1.self_attn.k_proj")


@each_mode
def test_half_a_layer_is_refused_and_the_next_transfer_repairs_the_model(engines, mode, tmp_path):
    models, (first, second) = two_checkpoints(tmp_path, "act-order")
    steps = [{"first": partial(fail_to_transfer, folder=second)}, {"first": partial(transfer, folder=first)}]
    assert_serves(engines.run(first, IDS, steps, **mode | EAGER)[1], models[0])


def fail_to_reload(engine, folder, cause):
    with pytest.raises(CheckpointError, match=cause):
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def test_another_format_is_refused_before_anything_changes(engines, tmp_path):
    folder = write_act_order(tmp_path / "model", tiny_llama())
    step = {"first": partial(fail_to_reload, folder=DATA / "models/bitblas_b4_g64_sym", cause="another format")}
    before, after = engines.run(folder, IDS, [{}, step], **EAGER)
    assert before == after


def test_another_scheme_is_refused(engines, tmp_path):
    model = tiny_llama()
    first, second = (write_gptq(tmp_path / r, copy.deepcopy(model), in_layers(r)) for r in ("int4-g32", "int8-g32"))
    with pytest.raises(CheckpointError, match=r"differ from the old .*restart the engine"):
        engines.run(first, IDS, [{"reload": second}], **EAGER)


def plan_a_transfer(model):
    from vllm.model_executor.model_loader.reload import check_plannable

    with pytest.raises(RuntimeError, match="load plan: "):
        check_plannable(model)
    return True


def test_a_transfer_that_would_bypass_our_loaders_is_refused_when_it_is_asked_for(engines, tmp_path):
    folder = write_act_order(tmp_path / "model", tiny_llama())
    assert engines.run(folder, IDS, [{"ask": plan_a_transfer}], **EAGER) == [True]


def experts_fixture(name):
    """Return its folder, its token ids and the options that it needs."""
    if name.startswith("gptoss"):
        folder, ids, _ = writers_fixture(name)
        return folder, ids, {"dtype": "bfloat16"} if HAS_GPU else {}
    ids = load_file(DATA / "models" / f"{name}.expected.safetensors")["input_ids"].tolist()
    return DATA / "models" / name, ids, {}


@each_mode
@pytest.mark.parametrize("name", ["gptq_qwen3_moe_b4_g32_asym_actorder", "fp8_llama4_experts", "gptoss_mxfp4_moe"])
def test_experts_come_back_by_a_reload_and_by_a_transfer(engines, name, mode):
    folder, ids, options = experts_fixture(name)
    steps = [{}, {"first": forget_weights, "reload": folder}, {"first": partial(forget_and_transfer, folder=folder)}]
    results = engines.run(folder, ids, steps, quantization="quantplug", max_model_len=64, **options | mode | EAGER)
    assert results[0] == results[1] == results[2]


def forget_and_transfer(engine, folder):
    forget_weights(engine)
    transfer(engine, folder)


def checked_sleep(engine, level):
    """Sleep and wake, and check that a sleep frees every tensor that we made, the copy of the head included."""
    from vllm.device_allocator.cumem import CuMemAllocator

    def addresses(model):
        copies = [
            layer.quant_method._copy._host
            for layer in model.modules()
            if hasattr(getattr(layer, "quant_method", 0), "_copy")
        ]
        return [p.data_ptr() for module in (model, *copies) for p in module.parameters() if p.numel()]

    pooled = [(start, start + data.handle[1]) for start, data in CuMemAllocator.get_instance().pointer_to_data.items()]
    assert all(any(low <= address < high for low, high in pooled) for address in engine.apply_model(addresses)[0])
    sleep_then_wake(engine, level)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tied llama", "gptq_qwen3_moe_b4_g32_asym_actorder", "gptoss_mxfp4_moe"])
def test_sleep_at_both_levels_wakes_to_the_same_logprobs(engines, name, tmp_path):
    if name == "tied llama":
        folder = write_gptq(tmp_path / "model", tiny_llama(tie_word_embeddings=True), in_layers("int4-g32"))
        ids, options = IDS, {}
    else:
        folder, ids, options = experts_fixture(name)
    options |= {"quantization": "quantplug", "additional_config": {"quantplug": {"head": "int8"}}, "max_model_len": 64}
    steps = [{}, *({"first": partial(checked_sleep, level=level)} for level in (1, 2))]
    results = engines.run(folder, ids, steps, enable_sleep_mode=True, **options)
    assert results[0] == results[1] == results[2]
