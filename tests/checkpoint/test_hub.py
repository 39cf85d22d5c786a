"""Models on the hub: revisions, tokens, the cache, what is downloaded, and what a failure says."""

import copy
import errno
import json
import logging
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import load_file

import quantplug.hf
from quantplug import CheckpointError, OptionError, load_model, quantize_model, save_model
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import INDEX_FILE, fetch_model
from quantplug.logs import log_once
from quantplug.tools.tune import layer_shapes
from tests.commands import as_json, command, failure
from tests.hub import running_hub
from tests.support import DATA, assert_same_weights, save_tiny_llama

NAME = "maker/tiny"
TOKEN = "made-up-token"
GPTQ = DATA / "models/gptq_v1_b3_g32_asym_actorder"
SIDE_FILE = "quantize_config.json"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    log_once.cache_clear()
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def source(hub, tmp_path):
    hub.publish(NAME, folder := save_tiny_llama(tmp_path / "main"))
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 500)
    return tmp_path / "text"


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def add_files(folder, *names, content=b"{}"):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def downloaded_weights(hub):
    return {name for name in hub.downloaded if name.endswith((".safetensors", ".bin"))}


def our_warnings(caplog):
    ours = (record for record in caplog.records if record.name.startswith("quantplug"))
    return "\n".join(record.getMessage() for record in ours if record.levelno >= logging.WARNING)


def test_every_command_reads_only_its_revision(hub, tmp_path, text):
    add_files(tmp_path / "main", "README.md")  # as where each variant of a model has a branch
    hub.publish(NAME, tmp_path / "main")
    hub.publish(NAME, folder := save_tiny_llama(tmp_path / "branch"), "variant")
    remote = NAME, "--revision", "variant"

    report = as_json("inspect", *remote)
    assert report["layers"] == as_json("inspect", folder)["layers"] and not downloaded_weights(hub)
    assert layer_shapes(ModelFiles(NAME, "variant"), None, 1, True) == layer_shapes(folder, None, 1, True)
    assert "has no revision 'absent'" in failure("tune", NAME, "--revision", "absent")

    generated = as_json("generate", *remote, "--max-new-tokens", 3)
    assert generated["texts"] == as_json("generate", folder, "--max-new-tokens", 3)["texts"]
    assert "--revision=variant" in generated["command"]

    compared = "--text", text, "--reference", NAME, "--reference-revision", "variant", "--recipe", "int8-g32"
    reference, dense, quantized = as_json("eval", *remote, *compared)["results"]
    assert reference["perplexity"] == dense["perplexity"] and dense["kl_divergence"] == 0 < quantized["kl_divergence"]

    for model, out in ((remote, tmp_path / "a"), ([folder], tmp_path / "b")):
        command("quantize", *model, out, "--recipe", "int4-g32")
    written = [{path.name: path.read_bytes() for path in (tmp_path / out).iterdir()} for out in "ab"]
    cards = [files.pop("README.md").decode() for files in written]
    assert written[0] == written[1] and f"base_model: {NAME}" in cards[0] and "base_model" not in cards[1]


def test_revision_of_no_hub_name_is_refused(source, text):
    assert "is a folder" in failure("inspect", source, "--revision", "variant")
    assert "needs --reference" in failure("eval", NAME, "--text", text, "--reference-revision", "variant")


def test_token_and_revision_reach_calibration_and_saving_but_no_file(hub, source, tmp_path, text, caplog):
    caplog.set_level(logging.DEBUG, "quantplug")
    branch = save_tiny_llama(tmp_path / "branch")
    add_files(branch, "LICENSE", "chat_template.jinja", content=b"of the branch")
    hub.publish(NAME, branch, "variant")
    hub.token = TOKEN
    model = copy.deepcopy(load_model(NAME, device="cpu", revision="variant", token=TOKEN))
    shutil.rmtree(tmp_path / "cache")
    quantize_model(model, "int4-g32", calibration=text)  # Text is refused if there is no tokenizer.
    shutil.rmtree(tmp_path / "cache")
    save_model(model, out := tmp_path / "out")
    assert (out / "LICENSE").read_text() == (out / "chat_template.jinja").read_text() == "of the branch"

    pickled = pickle.dumps(model)
    shown = repr(vars(model)) + repr(ModelFiles(NAME, token=TOKEN)) + caplog.text
    for content in (pickled, shown.encode(), *(path.read_bytes() for path in out.iterdir())):
        assert TOKEN.encode() not in content
    shutil.rmtree(tmp_path / "cache")
    save_model(pickle.loads(pickled), tmp_path / "again")
    assert "if it is private, log in" in our_warnings(caplog)


def test_commands_use_the_login(hub, source, monkeypatch):
    hub.token = TOKEN
    assert "if it is private, log in" in failure("inspect", NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert as_json("inspect", NAME)["layers"]


def test_malformed_token_is_refused_unquoted(source):
    with pytest.raises(OptionError, match="line break") as refusal:
        load_model(NAME, token=TOKEN + "\n")
    assert TOKEN not in str(refusal.value)


@pytest.mark.parametrize("shard_size", ["1GB", "500KB"])
def test_only_weights_that_are_read_are_downloaded(hub, tmp_path, shard_size):
    hub.publish(NAME, folder := save_tiny_llama(tmp_path / "main", shard_size=shard_size))
    read = {path.name for path in folder.glob("*.safetensors")}
    unread = ["checkpoint-500/model.safetensors", "checkpoint-500/config.json", "original/tokenizer.model"]
    unread += ["consolidated.safetensors", "model.fp16.safetensors", "pytorch_model.bin"]
    add_files(folder, *unread)
    command("quantize", NAME, tmp_path / "out", "--recipe", "int4-g32")
    assert downloaded_weights(hub) == read and not hub.downloaded & set(unread)


@pytest.mark.parametrize("name", ["consolidated.safetensors", "weights/[a].safetensors"])
def test_weights_under_another_name_are_downloaded(hub, source, name):
    expected = load_model(source, device="cpu")
    (source / "weights").mkdir()
    keys = list(load_file(source / "model.safetensors"))
    (source / "model.safetensors").rename(source / name)
    if "/" in name:
        (source / INDEX_FILE).write_text(json.dumps({"weight_map": dict.fromkeys(keys, name)}))
    assert not as_json("inspect", NAME)["faults"]
    torch.testing.assert_close(load_model(NAME, device="cpu").state_dict(), expected.state_dict())
    assert downloaded_weights(hub) == {name}


def test_folders_of_an_embedding_model_are_copied(hub, source, tmp_path):
    add_files(source, "2_Dense/model.safetensors", "runs/log.json")
    (source / "modules.json").write_text('[{"path": "2_Dense"}]')
    command("quantize", NAME, tmp_path / "out", "--recipe", "int4-g32")
    assert (tmp_path / "out/2_Dense/model.safetensors").exists() and "runs/log.json" not in hub.downloaded


@pytest.mark.parametrize("has_list_of_files", [True, False])
def test_partly_cached_model_serves_offline(hub, source, tmp_path, go_offline, has_list_of_files, caplog):
    add_files(source, "trainer_state.json", "LICENSE")
    cached = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    if has_list_of_files:
        snapshot_download(NAME, allow_patterns=cached)
    for name in cached:
        folder = Path(hf_hub_download(NAME, name)).parent
    go_offline()
    requests = hub.requests
    assert as_json("inspect", NAME, "--revision", folder.name)["layers"]
    options = "--max-new-tokens", 3, "--temperature", 0
    assert as_json("generate", NAME, *options)["texts"] == as_json("generate", source, *options)["texts"]
    command("quantize", NAME, tmp_path / "out", "--recipe", "int4-g32")
    assert hub.requests == requests
    for name in ("LICENSE", "generation_config.json"):
        assert (name in our_warnings(caplog)) == has_list_of_files


@pytest.mark.parametrize("uncached", ["config.json", SIDE_FILE, "model.safetensors", "tokenizer_config.json"])
def test_needed_file_that_is_not_cached_is_named_offline(hub, go_offline, uncached):
    snapshot_download(hub.publish(NAME, GPTQ), ignore_patterns=[uncached])
    go_offline()
    message = failure("generate", NAME)
    assert uncached in message and "HF_HUB_OFFLINE" in message


def test_gated_model_says_to_log_in(hub, source):
    hub.token = TOKEN
    hub.is_gated = True
    message = failure("inspect", NAME)
    assert "is gated" in message and "log in" in message and "neither" not in message
    assert load_model(NAME, device="cpu", token=TOKEN).name_or_path == NAME


@pytest.mark.parametrize(("file", "status"), [("model.safetensors", 503), ("tokenizer.json", 429), ("vocab.txt", 500)])
def test_error_of_the_hub_is_named(hub, source, file, status):
    add_files(source, "vocab.txt")
    hub.statuses[file] = status
    message = failure("generate", NAME)
    assert f"cannot download {NAME}" in message and str(status) in message and file in message


def test_file_that_cannot_be_had_costs_a_saved_model_only_that_file(hub, source, tmp_path, caplog):
    add_files(source, "LICENSE")
    hub.statuses["LICENSE"] = 503
    save_model(load_model(NAME, device="cpu", recipe="int4-g32"), tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists() and "LICENSE" in our_warnings(caplog)


def test_broken_download_is_named_and_not_kept(hub, source):
    hub.cut_short.add("model.safetensors")
    with pytest.raises(CheckpointError, match=r"cannot download .* size"):
        fetch_model(ModelFiles(NAME))
    hub.cut_short.clear()
    fetched = fetch_model(ModelFiles(NAME)) / "model.safetensors"
    assert fetched.read_bytes() == (source / "model.safetensors").read_bytes()


def test_full_disk_is_named(source, monkeypatch):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    with pytest.raises(CheckpointError, match=r"^cannot download .* No space left"):
        load_model(NAME)


def test_from_pretrained_warns_if_the_side_file_cannot_be_had(hub, caplog):
    from transformers import AutoModelForCausalLM

    hub.publish(NAME, GPTQ)
    quantplug.hf.register()
    try:
        hub.statuses[SIDE_FILE] = 429
        AutoModelForCausalLM.from_pretrained(NAME)
        assert f"without {SIDE_FILE}" in our_warnings(caplog)
        hub.statuses.clear()
        assert_same_weights(AutoModelForCausalLM.from_pretrained(NAME), load_model(GPTQ, device="cpu"))
    finally:
        quantplug.hf.unregister()
    assert SIDE_FILE in hub.downloaded


@pytest.mark.parametrize("status", [429, 503])
def test_vllm_does_not_take_an_error_for_an_absent_side_file(hub, source, status):
    pytest.importorskip("vllm")
    from quantplug.serving.config import QuantplugConfig
    from quantplug.serving.loader import _read_format

    hub.publish(NAME, GPTQ, "variant")
    embedded = json.loads((GPTQ / "config.json").read_text())["quantization_config"]
    hub.statuses[SIDE_FILE] = status
    with pytest.raises(CheckpointError, match=f"(?s)cannot download {NAME}.*{status}.*{SIDE_FILE}"):
        QuantplugConfig.from_config(embedded).maybe_update_config(NAME, revision="variant")
    with pytest.raises(CheckpointError, match=f"(?s)cannot download {NAME}.*{status}.*{SIDE_FILE}"):
        _read_format(NAME, "variant")
    hub.statuses.clear()
    assert _read_format(NAME, "variant").name == "gptq" and SIDE_FILE in hub.downloaded
    assert _read_format(NAME, None) is None


@pytest.mark.parametrize("has_list_of_files", [True, False])
def test_vllm_asks_the_cache_first(hub, source, has_list_of_files):
    pytest.importorskip("vllm")
    from quantplug.serving.files import config_reader

    read = config_reader(NAME, None)
    if has_list_of_files:
        snapshot_download(NAME)
    else:
        assert read("config.json") and read(SIDE_FILE) is None
    requests = hub.requests
    assert read(SIDE_FILE) is None and read("config.json") == (source / "config.json").read_bytes()
    assert hub.requests == requests
