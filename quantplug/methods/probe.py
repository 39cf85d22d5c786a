"""Run as a program, it loads plugins as vLLM does, and prints which of our names lead to our classes."""

import json
from contextlib import suppress

from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

from quantplug.methods import CONFIGS


def registered_names() -> dict[str, bool]:
    load_general_plugins()
    found = dict.fromkeys((config.get_name() for config in CONFIGS), False)
    for config in CONFIGS:
        with suppress(ValueError):  # an unknown name
            found[config.get_name()] = get_quantization_config(config.get_name()) is config
    return found


if __name__ == "__main__":
    print("\n" + json.dumps(registered_names()))
