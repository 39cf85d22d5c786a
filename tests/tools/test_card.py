"""The model card of a result."""

import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from quantplug import load_model, quantize_model, save_model
from tests.commands import as_json, command, failure
from tests.support import save_tiny_llama

TEXT = Path(__file__).parents[2] / "LICENSE"
SOURCE_CARD = "---\nlicense: apache-2.0\nbase_model: maker/base\nmodel-index: []\n---\n\n# The dense model\n"


@pytest.fixture
def source(tmp_path):
    folder = save_tiny_llama(tmp_path / "source", max_position_embeddings=64)
    (folder / "README.md").write_text(SOURCE_CARD)
    return folder


@pytest.mark.parametrize("writer", ["command", "save_model"])
def test_it_states_the_source_the_licence_the_recipe_and_the_command(writer, source, tmp_path):
    out = tmp_path / "tiny-4bit"
    if writer == "command":
        options = "--skip", "o_proj", "--calibration", TEXT, "--seed", 7, "--samples", 2, "--sample-length", 8
        command("quantize", source, out, "--recipe", "int4-g32-sym", *options, "--device", "cpu")
    else:
        model = load_model(source, device="cpu")
        quantize_model(model, "int4-g32-sym", ["o_proj"], calibration=TEXT, seed=7, samples=2, sample_length=8)
        save_model(model, out)
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {"license": "apache-2.0", "tags": ["quantplug", "gptq"]}
    for fact in (
        "**Source:** `source`",
        "**Recipe:** `int4-g32-sym`, skipping `o_proj`.",
        "**Calibration:** `LICENSE`, 2 samples, 8 tokens a sample, seed 7.",
        "**Opens in:** quantplug; stock vLLM.",
        "    vllm serve ./tiny-4bit --quantization quantplug",
    ):
        assert fact in card.text
    assert str(tmp_path) not in card.content and (out / "SOURCE_README.md").read_text() == SOURCE_CARD


def test_a_result_of_a_result_keeps_the_original_card(source, tmp_path):
    command("quantize", source, tmp_path / "first")
    command("quantize", tmp_path / "first", tmp_path / "second", "--format", "bitblas")
    assert (tmp_path / "second/SOURCE_README.md").read_text() == SOURCE_CARD
    assert "keep their values" in (tmp_path / "second/README.md").read_text()


def test_it_has_the_divergence_that_eval_measures(source, tmp_path):
    measured = as_json("quantize", source, tmp_path / "out", "--eval", TEXT, "--device", "cpu")["divergence"]
    options = "--text", TEXT, "--reference", source, "--max-tokens", measured["tokens"], "--device", "cpu"
    expected = as_json("eval", tmp_path / "out", *options)["results"][-1]["kl_divergence"]
    assert measured["kl_divergence"] == expected > 0
    assert f"{expected:.4f} ± {measured['standard_error']:.4f} nats" in (tmp_path / "out/README.md").read_text()
    assert "absent.txt" in failure("quantize", source, tmp_path / "other", "--eval", "absent.txt")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("name", ["<img src=x>", "a`b``[c](d)", "it's; $(date) *x*", "a\n# b", "--help"])
def test_names_stay_text(name, tmp_path):
    source = save_tiny_llama(tmp_path / f"from {name}")
    (source / "README.md").write_text("---\nlicense: '[x](y) <b>'\n---\n")
    command("quantize", source, tmp_path / name)
    tokens = MarkdownIt().parse(ModelCard.load(tmp_path / name / "README.md").text)
    inline = [child for token in tokens for child in token.children or ()]
    shown = name.replace("\n", "\\n")
    assert {shown, f"from {shown}", "[x](y) <b>"} <= {each.content for each in inline if each.type == "code_inline"}
    assert not [each for each in (*tokens, *inline) if re.match("html|image|em_", each.type)]
    assert [each.attrs["href"] for each in inline if each.type == "link_open"] == ["SOURCE_README.md"]
    (block,) = (token for token in tokens if token.type == "code_block")
    assert shlex.split(block.content) == ["vllm", "serve", f"./{shown}", "--quantization", "quantplug"]
