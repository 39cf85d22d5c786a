"""Quantizes with llm-compressor or auto-round, at their default steps. calibration.py runs this.

It needs no quantplug, so the peers can have an environment of their own. The result is saved as dense float32 weights
that hold the rounded values, so that its score does not depend on a reader of the peer's format.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def by_llm_compressor(model, tokenizer, samples, options):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": options.bits, "type": "int", "symmetric": options.symmetric}
    weights |= {"strategy": "group", "group_size": options.group_size}
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()}),
        recipe=GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=[head]),
        max_seq_length=samples.shape[1],
        num_calibration_samples=len(samples),
    )
    return model


def by_auto_round(model, tokenizer, samples, options):
    from auto_round import AutoRound

    scheme = {"bits": options.bits, "group_size": options.group_size, "sym": options.symmetric}
    data = {"dataset": list(samples.split(1)), "nsamples": len(samples), "seqlen": samples.shape[1]}
    # In float32, as the others are. Its own choice is bfloat16, which itself harms small models.
    rounder = AutoRound(
        model, tokenizer, **scheme, **data, device_map=options.device, amp=False, enable_torch_compile=False
    )
    return rounder.quantize()[0]


PEERS = {"llm-compressor": by_llm_compressor, "auto-round": by_auto_round}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=PEERS)
    for name, kind in {"model": str, "samples": str, "out": str, "device": str, "bits": int, "group_size": int}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--symmetric", action="store_true")
    options = parser.parse_args()
    model, result = (AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32) for _ in range(2))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rounded = PEERS[options.peer](model, tokenizer, torch.load(options.samples), options)
    for name, module in result.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not result.get_output_embeddings():
            module.weight.data = rounded.get_submodule(name).weight.detach().float().cpu().clone()
            if len(module.weight[0, : options.group_size].unique()) > 2**options.bits:
                raise SystemExit(f"{options.peer} did not round {name}")
    result.save_pretrained(options.out)


if __name__ == "__main__":
    main()
