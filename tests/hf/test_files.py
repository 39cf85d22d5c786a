"""Folders with stale, rival or hostile files, and models that would not load once saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from quantplug import CheckpointError, dequantize_model, load_model, quantize_model, save_model
from tests.commands import as_json, command, failure
from tests.hf.test_architectures import IDS, assert_loads_as, edit_config
from tests.support import DATA, SMOLLM, save_tiny_llama, tiny_llama, tiny_moe

CLEAR = "\x1b[2J"


@pytest.fixture
def source(tmp_path):
    return save_tiny_llama(tmp_path / "source")


def logits_of(folder):
    return load_model(folder, device="cpu")(IDS).logits


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()} | change
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def test_stale_side_file_does_not_reorder_the_codes(tmp_path):
    """The file was made in bfloat16 and cast to float16, which only the side file tells."""
    save_model(quantize_model(tiny_llama().bfloat16()), tmp_path, "bitblas")
    edit_tensors(
        tmp_path, {key: t.half() for key, t in load_file(tmp_path / "model.safetensors").items() if "scal" in key}
    )
    side = json.loads((tmp_path / "quantize_config.json").read_text()) | {"interleaved": False}
    (tmp_path / "quantize_config.json").write_text(json.dumps(side))
    edit_config(tmp_path, quantization_config={key: value for key, value in side.items() if key != "interleaved"})
    model = load_model(tmp_path, device="cpu")
    model.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, model)


def test_stale_side_file_does_not_contradict_what_is_saved_over_it(tmp_path):
    save_model(quantize_model(tiny_llama(), "int4-g64-sym", ["mlp", "lm_head"]), tmp_path, "gptq")
    model = quantize_model(dequantize_model(load_model(tmp_path, device="cpu")), "int4-g64")
    model.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, model)


def test_two_models_in_a_folder_are_refused_but_a_stale_index_is_not(source, tmp_path):
    tiny_llama().save_pretrained(source, max_shard_size="200KB")
    with pytest.raises(CheckpointError, match="holds two models"):
        load_model(source)
    assert "holds two models" in as_json("inspect", source, status=1)["faults"][0]
    (model := tiny_llama()).save_pretrained(source)
    assert (source / "model.safetensors.index.json").exists() and torch.equal(logits_of(source), model(IDS).logits)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("rival", ["consolidated.safetensors", "model.fp16.safetensors"])
def test_we_read_the_file_that_transformers_reads(rival, is_named, source, tmp_path):
    shutil.copy(save_tiny_llama(tmp_path / "other") / "model.safetensors", source / rival)
    edit_config(source, **{"transformers_weights": rival} if is_named else {})
    model = AutoModelForCausalLM.from_pretrained(source)
    assert torch.equal(logits_of(source), model(IDS).logits)
    command("quantize", source, tmp_path / "out", "--recipe", "int8", "--device", "cpu")
    assert_loads_as(tmp_path / "out", quantize_model(model, "int8"))


@pytest.mark.parametrize("name", ["a\0.safetensors", "../other/model.safetensors", "/model.safetensors"])
def test_weight_file_must_be_inside_the_folder(name, source, tmp_path):
    (source / "model.safetensors").unlink()
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    assert "no file inside its folder" in failure("quantize", source, tmp_path / "out")


def test_adapter_is_warned_of_and_copied_apart(source, tmp_path, caplog):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(load_model(source, device="cpu"), peft.LoraConfig()).save_pretrained(source)
    load_model(source, device="cpu")
    command("quantize", source, tmp_path / "out")
    assert "holds a PEFT adapter" in caplog.text and "is copied, as it is," in caplog.text
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "out/adapter" / name).read_bytes() == (source / name).read_bytes()
    adapted = peft.PeftModel.from_pretrained(load_model(tmp_path / "out", device="cpu"), tmp_path / "out/adapter")
    assert any("lora_A" in key for key in adapted.state_dict())
    assert not any("lora" in key for key in load_file(tmp_path / "out/model.safetensors"))


@pytest.mark.parametrize("writer", ["command", "save_model"])
def test_empty_folder_is_filled_and_not_replaced(writer, source, tmp_path, monkeypatch):
    """A mount point cannot be renamed, and holds lost+found."""
    (out := tmp_path / "out").mkdir()
    (out / "lost+found").mkdir()
    out.chmod(0o2770)
    before = out.stat()
    monkeypatch.chdir(out)
    if writer == "command":
        command("quantize", source, ".")
    else:
        save_model(load_model(source, recipe="int4-g64"), ".")
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not list(out.glob(".*")) and not as_json("inspect", ".")["faults"]


def test_out_that_is_a_symlink_loop(source, tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "out")
    assert "already exists" in failure("quantize", source, tmp_path / "out")


def test_other_files_are_copied(source, tmp_path):
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]
    files = {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": "{}",
        "2_Dense/model.safetensors": "weights",
        "preprocessor_config.json": "{}",
        "chat_template.jinja": "plain",
        **dict.fromkeys(("chat_template.json", "tekken.json", "license.txt", "MODEL_LICENCE", "Notice"), "{}"),
        "additional_chat_templates/tool_use.jinja": "tools",
    }
    for name, content in (files | {"checkpoint-9/config.json": "{}"}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    command("quantize", source, tmp_path / "out")
    save_model(load_model(source, recipe="int4-g64"), tmp_path / "saved")
    for folder in (tmp_path / "out", tmp_path / "saved"):
        assert {name: (folder / name).read_text() for name in files} == files and not (folder / "checkpoint-9").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, vocab_size=130), "but the model's config has [130, 128]"),
        (lambda folder: edit_tensors(folder, {"model.norm.weight": torch.ones(32)}), "model.norm.weight is [32]"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json"),
    ],
)
def test_source_that_would_not_load_is_not_quantized(damage, cause, source, tmp_path):
    damage(source)
    assert cause in failure("quantize", source, tmp_path / "out") and not (tmp_path / "out").exists()


def test_source_that_would_not_load_is_not_converted(tmp_path):
    source = shutil.copytree(DATA / "models/bitblas_b4_g64_sym", tmp_path / "source")
    edit_tensors(source, {"model.norm.weight": None})
    assert "model.norm.weight is missing" in failure("quantize", source, tmp_path / "out", "--format", "gptq")
    edit_config(source, model_type="with_its_own_code")  # which nothing here can judge
    assert as_json("quantize", source, tmp_path / "out", "--format", "gptq")["format"] == "gptq"


def test_skipped_experts_are_checked_too(tmp_path):
    tiny_moe().save_pretrained(tmp_path / "source")
    edit_tensors(tmp_path / "source", {"model.layers.1.mlp.experts.3.down_proj.weight": None})
    assert "down_proj is [3, 128, 64]" in failure(
        "quantize", tmp_path / "source", tmp_path / "out", "--skip", "experts"
    )


def test_float64_model_loads_in_float32(tmp_path):
    source = save_tiny_llama(tmp_path / "source", torch.float64)
    command("quantize", source, tmp_path / "out")
    assert load_model(tmp_path / "out").dtype == load_model(source, recipe="int8").dtype == torch.float32
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"


def test_nan_in_a_dense_tensor_is_named(source, tmp_path, caplog):
    edit_tensors(source, {"model.norm.weight": torch.tensor([1, torch.nan]).repeat(64)})
    command("quantize", source, tmp_path / "out")
    save_model(load_model(source, recipe="int8"), tmp_path / "saved")
    assert caplog.text.count("'model.norm.weight' holds NaN") == 2


@pytest.mark.parametrize("save", [save_model, PreTrainedModel.save_pretrained])
def test_model_that_would_not_load_is_not_saved(save, tmp_path):
    compiled, resized = quantize_model(tiny_llama()), quantize_model(tiny_llama())
    compiled.model = torch.compile(compiled.model)
    resized.lm_head = torch.nn.Linear(128, 3, bias=False)
    for model, cause in ((compiled, "model is wrapped by torch.compile"), (resized, r"lm_head.weight is \[3, 128\]")):
        with pytest.raises(CheckpointError, match=cause):
            save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_compiled_model_is_quantized_and_saved(tmp_path):
    model = tiny_llama()
    compiled = quantize_model(torch.compile(model))
    compiled.save_pretrained(tmp_path / "first")
    save_model(compiled, tmp_path / "second")
    assert_loads_as(tmp_path / "first", model)
    assert_loads_as(tmp_path / "second", model)


@pytest.mark.parametrize("name", ["someone/kernel", "flash_attention_2", {"": "someone/kernel"}])
def test_config_names_no_code_to_fetch(name, source, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "transformers.modeling_utils.lazy_import_flash_attention", lambda *each, **_: asked.append(each)
    )
    edit_config(source, attn_implementation=name)
    command("quantize", source, tmp_path / "out")
    assert load_model(source).config._attn_implementation == "sdpa" and not as_json("inspect", source)["notes"]
    assert not asked and "attn_implementation" not in (tmp_path / "out/config.json").read_text()


def test_hub_kernels_replace_no_forward_around_our_layers(source, monkeypatch):
    assert not load_model(source, recipe="int8").use_kernels
    monkeypatch.setattr("transformers.LlamaModel.kernel_layer_name", "FromTheHub", raising=False)
    model = AutoModelForCausalLM.from_pretrained(source, use_kernels=True)
    assert model.use_kernels and not quantize_model(model).use_kernels


def test_text_of_a_checkpoint_cannot_drive_the_terminal(source, tmp_path, caplog):
    edit_tensors(source, {f"{CLEAR}.weight": torch.ones(2, 2)})
    load_model(source)
    printed = [command("inspect", source)]
    edit_config(source, model_type=CLEAR)
    printed += [command("inspect", source), failure("quantize", source, tmp_path / "out")]
    assert all(r"\x1b[2J" in text and CLEAR not in text for text in [*printed, caplog.text])


def test_generated_text_cannot_drive_the_terminal(source, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.decode", lambda *_, **__: CLEAR)
    output = command("generate", source, "--max-new-tokens", 2, "--batch-size", 2)
    assert output.count(r"\x1b[2J") == 2 and CLEAR not in output


@pytest.mark.parametrize("change", [{"vocab_size": 4_000_000}, {"vocab_size": 10**12}, {"num_local_experts": 10**9}])
def test_sizes_are_checked_before_anything_is_allocated(change, tmp_path, monkeypatch):
    tiny_moe().save_pretrained(tmp_path)
    edit_config(tmp_path, **change)
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("allocated"))
    with pytest.raises(CheckpointError, match="but the model's config has"):
        load_model(tmp_path)


def test_byte_order_mark(source):
    expected, options = logits_of(source), ("generate", source, "--max-new-tokens", 2)
    tokens = as_json(*options)["tokens"]
    (source / "config.json").write_bytes((source / "config.json").read_text().encode("utf-8-sig"))
    assert torch.equal(logits_of(source), expected) and as_json(*options)["tokens"] == tokens


def test_tensor_of_e8m0_scales_is_read(source, tmp_path):
    edit_tensors(source, {"mtp.extra": torch.ones(4).to(torch.float8_e8m0fnu)})
    command("quantize", source, tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors")["mtp.extra"].float().tolist() == [1] * 4


def test_cached_model_needs_no_hub(monkeypatch):
    assert load_model(SMOLLM, device="auto", revision="main", token=False).name_or_path == SMOLLM
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    report = as_json("inspect", SMOLLM)
    assert report["layers"] and not report["faults"]
    with pytest.raises(CheckpointError, match="at revision 'absent' is not in the hub's cache"):
        load_model(SMOLLM, revision="absent")


@pytest.mark.parametrize(
    ("recipe", "format"), [("int4-g64-hqq", "hqq"), ("int3-g16", "gptq"), ("fp8", "compressed-tensors")]
)
def test_default_format_gives_way_to_one_that_holds_the_model(recipe, format, tmp_path):
    save_model(model := quantize_model(tiny_llama(), recipe), tmp_path)
    assert as_json("inspect", tmp_path)["format"] == format
    assert_loads_as(tmp_path, model)
