"""The choice among torch's attention kernels."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel


def attention_for_a_growing_cache() -> AbstractContextManager[object]:
    """Leaves out cuDNN, torch's choice on Hopper: its plan for each new length takes longer than a whole step."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
