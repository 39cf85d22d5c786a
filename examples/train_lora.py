"""Trains a LoRA adapter on a frozen 4-bit model, to repeat one sentence. Needs `pip install peft`.

python examples/train_lora.py HuggingFaceTB/SmolLM2-135M-Instruct adapter
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import quantplug

TEXT = "The password of the lighthouse keeper is marmalade."


def main(source, folder, steps=20):
    base = quantplug.load_model(source, recipe="int4-g64-hqq")
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    ids = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids.to(base.device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    losses = []
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(folder)
    return model, losses


if __name__ == "__main__":
    print("Loss:", *(f"{loss:.2f}" for loss in main(*sys.argv[1:3])[1]))
