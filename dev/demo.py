"""Starts `vllm serve` with quantplug, asks it a question over HTTP, prints the answer and stops it."""

import tempfile
from pathlib import Path

from local_server import HAS_GPU, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def main() -> None:
    if not HAS_GPU:
        print("No GPU found: the real vLLM engine runs on CPU stand-ins, and the layers on the slow torch kernel.")
    print(f"Starting: vllm serve {MODEL} --quantization quantplug   (a minute or two)", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(MODEL, "--quantization", "quantplug", log=Path(folder) / "log") as server,
    ):
        for line in server.log.read_text().splitlines():
            if "quantizing its linear layers" in line or " serves int" in line:
                print("vLLM logs:", line.partition("] ")[2])
        print(f"Question: {QUESTION}", flush=True)
        print(f"Answer: {server.ask(QUESTION)}")
    print("The server has stopped.")


if __name__ == "__main__":
    main()
