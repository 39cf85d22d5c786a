"""Experts in each arrangement, in vLLM."""

import re
from unittest import mock

import architectures
import pytest
import torch
from local_server import HAS_GPU

from quantplug import CheckpointError
from tests import children
from tests.arrangements import WRITERS, block_fp8, with_random_biases, write_experts
from tests.checkpoints import change_tensors
from tests.engines import KERNEL_LINE, LOGPROB_TOLERANCE, largest_gap, logits_of, several_ranks
from tests.support import tiny_moe

IDS = list(range(3, 200, 7))
LAYER = "model.layers.0.mlp.experts"
on_cpu_ranks = pytest.mark.skipif(HAS_GPU, reason="its ranks are simulated on the CPU")


def faults_on_each_rank(root, kind, cases):
    """Compare each rank's weights with those that stock vLLM gives it from the dense twin."""
    faults = {}
    for writer, arrangement, dense, options in cases:
        folder = root / f"{writer}-{arrangement}"
        sizes = {"moe_intermediate_size" if kind == "qwen3" else "intermediate_size": 192 if dense else 128}
        twin = with_random_biases(tiny_moe(kind, num_hidden_layers=1, num_key_value_heads=2, **sizes))
        write_experts(folder / "stored", twin, WRITERS[writer], arrangement, dense=dense)
        twin.save_pretrained(folder / "dense")
        for place in ((0, 2), (1, 2)):
            model = architectures.load(folder / "stored", *place, quantization="quantplug", **options)
            if fault := architectures.compare(model, architectures.load(folder / "dense", *place, **options)):
                faults[folder.name, place] = fault
    return faults


@on_cpu_ranks
@pytest.mark.engine
@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (
            "qwen3",
            [
                ("block_fp8", "transposed", (), {}),
                ("packed", "fused", (), {"enable_expert_parallel": True}),
                ("gptq", "stacked", ["up_proj"], {}),
                ("nvfp4", "fused_modules", (), {}),
                ("mxfp4", "modules", (), {}),
            ],
        ),
        ("llama4", [("modelopt_fp8", "transposed", (), {}), ("nvfp4", "parameters", ["down_proj"], {})]),
        ("gpt_oss", [("nvfp4", "transposed", (), {}), ("packed", "modules", (), {})]),
    ],
)
def test_each_of_two_ranks_holds_the_twins_weights(kind, cases, tmp_path):
    assert children.call(faults_on_each_rank, tmp_path, kind, cases) == {}


def renamed(old, new):
    return lambda tensors: tensors.update(
        {key.replace(old, new): tensors.pop(key) for key in list(tensors) if old in key}
    )


def with_three_experts(tensors):
    tensors.update({key: tensor[:3].clone() for key, tensor in tensors.items() if LAYER in key})


CHANGES = [
    (renamed("_proj_scale_inv", "_proj.weight_scale_inv"), None),
    (renamed("experts.gate_up_proj", "experts.w13"), None),
    (renamed("mlp.experts", "mlp"), None),
    (renamed("down_proj_scale_inv", "down_proj_factor"), "down_proj is FP8, but"),
    (renamed("experts.down_proj", "experts.up_proj"), "missing or repeated"),
    (lambda tensors: tensors.pop(f"{LAYER}.down_proj"), "'weight' is missing"),
    (lambda tensors: tensors.update({f"{LAYER}.down_proj_bias": torch.ones(4, 128)}), "the model has none"),
    (lambda tensors: tensors.update({f"{LAYER}.down_proj_smooth": torch.ones(4)}), "no tensor of any fp8 layer"),
    (with_three_experts, "holds 3 experts"),
]


def fault_by_way_of_the_class(root):
    """A drafter's stacks take this way, and so do those of a layer that its class renames."""
    twin = tiny_moe("mixtral", num_hidden_layers=1)
    write_experts(root / "stored", twin, block_fp8, "transposed", lambda name: name.replace("mlp", "block_sparse_moe"))
    twin.save_pretrained(root / "dense")
    with mock.patch("quantplug.serving.expert_tensors.ExpertTensors._stored_names", return_value=set()):
        model = architectures.load(root / "stored", 1, 2, quantization="quantplug")
    return architectures.compare(model, architectures.load(root / "dense", 1, 2))


@on_cpu_ranks
@pytest.mark.engine
def test_stacks_of_a_layer_that_is_not_found_by_name_go_through_the_class(tmp_path):
    assert children.call(fault_by_way_of_the_class, tmp_path) is None


def outcomes_of_changes(root):
    outcomes = []
    for number, (change, _) in enumerate(CHANGES):
        torch.manual_seed(0)
        twin = tiny_moe(num_hidden_layers=1)
        folder = change_tensors(write_experts(root / str(number), twin, block_fp8, "transposed"), change)
        if not number:
            twin.save_pretrained(root / "dense")
            dense = architectures.load(root / "dense", 0, 1)
        try:
            outcomes.append(architectures.compare(architectures.load(folder, 0, 1, quantization="quantplug"), dense))
        except CheckpointError as error:
            outcomes.append(str(error))
    return outcomes


@on_cpu_ranks
@pytest.mark.engine
def test_changed_stacks_are_right_or_refused(tmp_path):
    for (_, cause), outcome in zip(CHANGES, children.call(outcomes_of_changes, tmp_path), strict=True):
        assert re.search(cause, outcome or "") if cause else outcome is None


@pytest.mark.engine
def test_stacked_fp8_experts_serve_and_reload_from_fused_ones(engines, tmp_path):
    """Every token goes to all experts, so that rounding changes no route."""

    def writer(matrix):
        return block_fp8(matrix, size=128)

    twins = [tiny_moe(moe_intermediate_size=256, num_experts_per_tok=4) for _ in range(2)]
    stacked = write_experts(tmp_path / "stacked", twins[0], writer, "stacked")
    fused = write_experts(tmp_path / "fused", twins[1], writer, "transposed")
    served = engines.run(stacked, IDS, [{}, {"reload": fused}], quantization="quantplug", enforce_eager=True)
    assert KERNEL_LINE in engines.log
    for logprobs, twin in zip(served, twins, strict=True):
        assert largest_gap(logprobs, logits_of(twin, IDS)) <= LOGPROB_TOLERANCE


@several_ranks
@pytest.mark.engine
def test_the_class_drops_the_stacks_of_another_pipeline_stage(engines, tmp_path):
    twin = tiny_moe(num_experts_per_tok=4)
    folder = write_experts(tmp_path, twin, block_fp8, "transposed")
    (served,) = engines.run(folder, IDS, quantization="quantplug", enforce_eager=True, pipeline_parallel_size=2)
    assert largest_gap(served, logits_of(twin, IDS)) <= LOGPROB_TOLERANCE
