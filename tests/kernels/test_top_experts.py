"""The kernel that chooses a token's experts, against a stable sort."""

import pytest
import torch

from quantplug.kernels.cuda.gemm.top_experts import top_experts


def reference(logits, slots, renormalizes):
    ids = logits.double().sort(descending=True, stable=True).indices[:, :slots]
    weights = logits.double().softmax(1).gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) if renormalizes else weights).float(), ids.int()


@pytest.mark.gpu
@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize(
    ("experts", "slots", "dtype"),
    [
        (1, 1, torch.float16),
        (32, 32, torch.float32),
        (60, 4, torch.float16),
        (128, 8, torch.bfloat16),
        (513, 10, torch.bfloat16),
    ],
)
def test_odd_shapes_of_a_choice(experts, slots, dtype, renormalizes):
    """bfloat16 has many ties. The logits are part of a wider matrix."""
    for tokens in (0, 1, 7, 3000):
        logits = (3 * torch.randn(tokens, experts + 3, device="cuda")).to(dtype)[:, 3:]
        logits[1:2] = 0
        logits[2:3, 1:] = -torch.inf
        weights, ids = top_experts(logits, None, slots, renormalizes)
        expected_weights, expected_ids = reference(logits, slots, renormalizes)
        assert torch.equal(ids, expected_ids)
        torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=1e-7)


@pytest.mark.gpu
def test_padding_names_no_expert_and_nan_names_distinct_ones():
    logits = torch.randn(4, 40, device="cuda")
    logits[1] = torch.nan
    logits[2] = torch.full([40], -1, dtype=torch.int32).view(torch.float32)  # the NaN with the smallest key
    _, ids = top_experts(logits, torch.tensor([False, False, False, True], device="cuda"), 6, True)
    assert torch.equal(ids[:1], reference(logits[:1], 6, True)[1])
    assert ids[1:].tolist() == [list(range(6)), list(range(6)), [-1] * 6]


@pytest.mark.parametrize(("experts", "slots"), [(4, 5), (64, 33)])
def test_too_many_slots_are_refused(experts, slots):
    with pytest.raises(ValueError, match=f"cannot choose {slots} of {experts} experts"):
        top_experts(torch.zeros(1, experts), None, slots, True)
