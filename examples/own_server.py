"""A small inference server on the imported configs, with no vLLM engine. For GPTQ and BitBLAS checkpoints.

python examples/own_server.py FOLDER [PORT]
curl 127.0.0.1:8000 -d '{"prompt": "The capital of France is", "max_tokens": 8}'
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from quantplug.methods import BitBLASConfig, GPTQTorchConfig


class PackedLinear(torch.nn.Module):
    def __init__(self, method, dense, tensors):
        super().__init__()
        rows, columns = dense.weight.shape
        self.method, self.bias = method, dense.bias
        method.create_weights(self, columns, [rows], columns, rows, dense.weight.dtype)
        for name, parameter in list(self.named_parameters()):
            if name != "bias" and name in tensors:
                parameter.weight_loader(parameter, tensors[name])
        method.process_weights_after_loading(self)

    def forward(self, x):
        return self.method.apply(self, x, self.bias)


def load(folder):
    config = AutoConfig.from_pretrained(folder)
    stored = config.__dict__.pop("quantization_config")
    quant_config = (BitBLASConfig if stored.get("checkpoint_format") == "bitblas" else GPTQTorchConfig).from_config(
        stored
    )
    tensors = {key: value for shard in folder.glob("*.safetensors") for key, value in load_file(shard).items()}
    model = AutoModelForCausalLM.from_config(config)  # a server for large models would start on the meta device
    model.load_state_dict(tensors, strict=False)
    for name, module in list(model.named_modules()):
        if f"{name}.qweight" in tensors:
            own = {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
            model.set_submodule(name, PackedLinear(quant_config.linear_method(), module, own))
    return model.eval()


def serve(folder, port):
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                ids = tokenizer(request["prompt"], return_tensors="pt").input_ids.to(model.device)
                output = model.generate(ids, max_new_tokens=request.get("max_tokens", 32), do_sample=False)
            except (ValueError, KeyError, TypeError) as error:
                return self.send_error(400, explain=repr(error))
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(json.dumps({"text": tokenizer.decode(output[0, ids.shape[1] :])}).encode())

    return HTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 8000).serve_forever()
