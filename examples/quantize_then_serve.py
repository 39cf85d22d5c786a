"""Quantizes a model, saves it, and asks it a question in vLLM.

python examples/quantize_then_serve.py HuggingFaceTB/SmolLM2-135M-Instruct smollm-4bit
"""

import sys

from vllm import LLM, SamplingParams

import quantplug


def main(source, folder, **engine_options):
    quantplug.save_model(quantplug.load_model(source, device="cpu", recipe="int4-g64"), folder, format="bitblas")
    llm = LLM(str(folder), **engine_options)  # the checkpoint's config calls for quantplug, so no flag is needed
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=12))
    return output.outputs[0].text


if __name__ == "__main__":
    print(main(*sys.argv[1:3]))
