"""Holds what `quantize` says about other readers to a tiny model of every architecture in dev/architectures.py.

    python dev/readers.py [MODEL_TYPE ...]

Each file must load right in vLLM with quantplug, and in every reader that is promised. No reader may load it wrong.
"""

import json
import sys
import tempfile
from pathlib import Path

import architectures
import stock_loading
import torch
import transformers

from quantplug import CheckpointError, dequantize_model, load_model
from quantplug.tools.quantize import Job, quantize_checkpoint
from tests import children

FORMATS = ("gptq", "compressed-tensors")


def in_quantplug(folder, twin):
    model = architectures.load(folder, 0, 1, quantization="quantplug", dtype="bfloat16")
    return architectures.first_difference(architectures.held_weights(model), twin)


def in_stock_vllm(folder, twin):
    return architectures.first_difference(stock_loading.held_weights(folder, twin), twin)


@torch.no_grad()
def in_transformers(folder, _):
    """Compare weights and not logits, since some tiny models cannot run."""
    unpacks = "dequantize=True" in (folder / "README.md").read_text()
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if unpacks else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if not unpacks:
        model.hf_quantizer.compressor.decompress_model(model)
    expected = dequantize_model(load_model(folder, device="cpu"))
    return architectures.first_difference(model.state_dict(), dict(expected.named_parameters()))


def check(kind):
    """Return what went otherwise than promised."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            architectures.write_twins(kind, folder)
            twin = dict(architectures.load(folder / "dense", 0, 1, dtype="bfloat16").named_parameters())
        except Exception as error:
            return [f"not built: {error!r:.100}"]
        return [fault for format in FORMATS for fault in _faults(folder, format, twin)]


def _faults(folder, format, twin):
    out = folder / f"written-{format}"
    try:
        written = quantize_checkpoint(folder / "dense", out, Job("int8-g32-sym", format)).card.written
    except CheckpointError as error:
        yield f"{format} is refused: {error!s:.150}"
        return
    promised = " ".join(["quantplug", *written.readers])
    for reader, load in {"quantplug": in_quantplug, "stock": in_stock_vllm, "transformers": in_transformers}.items():
        if reader == "transformers" and format == "gptq":
            continue
        try:
            outcome = load(out, twin) or "right"
        except Exception as error:
            outcome = f"{error!r:.150}"
        if "WRONG" in outcome or (outcome == "right") != (reader in promised):
            yield f"{format} in {reader}, {'' if reader in promised else 'not '}promised: {outcome}"


def main():
    with tempfile.TemporaryDirectory() as logs:
        for kind in sys.argv[1:] or children.call(architectures.model_types, log=Path(logs, "log")):
            print(kind, json.dumps(children.call(check, kind, log=Path(logs, "log"))), flush=True)


if __name__ == "__main__":
    main()
