"""The names of torch's dtypes in csrc/numbers.cuh, and in PTX instructions."""

import torch

from quantplug.scheme import E8M0, FP8

CUDA_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "Bfloat",
    torch.float32: "float",
    torch.uint8: "u8",
    FP8: "E4M3",
    E8M0: "E8M0",
}
PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
