"""What can be shown of the CUDA kernels with no GPU: their layout, their tiles, and that they compile."""

import ctypes
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import Code
from quantplug.kernels import KERNELS, Spec
from quantplug.kernels.cuda.gemm import column_scales, launcher
from quantplug.kernels.cuda.gemm.columns import GRANULE_WIDTHS, plan_columns
from quantplug.kernels.cuda.gemm.kernel import rejects_weight
from quantplug.kernels.cuda.gemm.launcher import build_gemm
from quantplug.kernels.cuda.gemm.layout import Encoding, Shape, shape_of
from quantplug.kernels.cuda.gemm.moe import build_routing
from quantplug.kernels.cuda.gemm.prologue import PrologueConfig, build_gather, build_prologue
from quantplug.kernels.cuda.gemm.tile_choice import (
    BATCH_BOUNDS,
    choose_pair_tile,
    choose_stack_tile,
    choose_tile,
    stack_block_sizes,
    tiles_to_try,
    valid_tiles,
)
from quantplug.kernels.cuda.gemm.tiles import BatchMmaTile, WgmmaTile
from quantplug.kernels.cuda.gemm.top_experts import ChoiceConfig, build_top_experts
from quantplug.kernels.cuda.gemm.unpacking import build_unpack_rows, defines_for
from quantplug.scheme import E8M0, FP8
from tests.support import GPUS, H100, float_weight, grouped_down_columns, make_weight, weights

CUDA = KERNELS["cuda"]
FLOATS = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
ENCODINGS = st.builds(
    Encoding,
    st.integers(1, 8),
    st.sampled_from(list(GRANULE_WIDTHS)),
    FLOATS,
    st.sampled_from([None, torch.uint8]) | FLOATS,
    st.sampled_from([torch.float16, torch.bfloat16]),
    quantized_x=st.booleans(),
)
FLOAT_ENCODINGS = [
    Encoding(4, 16, FP8, None, torch.bfloat16, Code.E2M1),
    Encoding(4, 32, E8M0, None, torch.bfloat16, Code.E2M1),
    Encoding(4, 64, torch.float32, None, torch.bfloat16, Code.NF4),
    Encoding(8, 128, torch.float32, None, torch.bfloat16, Code.E4M3, fp8_groups=True),
]
ENCODINGS |= st.sampled_from(FLOAT_ENCODINGS)


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_lane_holds_its_mma_fragments(bits):
    """Read the bytes as csrc/layout.cuh does, and place them as the PTX manual does."""
    weight = make_weight(32, 256, bits)
    width = 2 if bits % 2 else 4
    words = CUDA.pack(weight, torch.float16).tensors["qweight"].view(torch.int32).view(2, 2, -1, 32, width)
    codes = weight.unpack_codes().tolist()
    for step, tile, lane in torch.cartesian_prod(torch.arange(2), torch.arange(2), torch.arange(32)).tolist():
        for parity in (0, 1):
            halves = [word >> 16 * parity & 0xFFFF for word in words[step, tile, :, lane].flatten().tolist()]
            string = sum(half << 16 * index for index, half in enumerate(halves))
            for index in range(32):
                fragment, register = divmod(index, 4)
                row = 16 * tile + lane // 4 + 8 * (register % 2)
                column = 128 * step + 16 * fragment + 2 * (lane % 4) + 8 * (register // 2) + parity
                assert string >> index * bits & (2**bits - 1) == codes[row][column]


def test_each_record_holds_scales_then_zero_points_in_row_pairs():
    weight = make_weight(32, 256, group=64)
    records = CUDA.pack(weight, torch.float16).tensors["scales"].view(2, 2, 2, 48)
    for step, tile, granule in torch.cartesian_prod(*[torch.arange(2)] * 3).tolist():
        rows = [16 * tile + g + half for g in range(8) for half in (0, 8)]
        record = records[step, tile, granule]
        assert torch.equal(record[:32].view(torch.float16), weight.scales[rows, 2 * step + granule])
        assert torch.equal(record[32:], weight.zeros[rows, 2 * step + granule])


@given(weights(), st.data())
def test_packing_loses_nothing(weight, data):
    weight = weight.slice_columns(data.draw(st.integers(0, weight.in_features - 1)), weight.in_features)
    prepared = CUDA.pack(weight, torch.float16)
    restored = CUDA.restore(prepared)
    assert Spec.parse(prepared.spec.serialize()) == prepared.spec
    assert restored.scheme == weight.scheme and torch.equal(restored.column_groups(), weight.column_groups())
    assert torch.equal(restored.dequantize(), weight.dequantize())


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_take_only_their_own_bits(bits):
    tensors = CUDA.pack(make_weight(64, 1024, bits, None, "symmetric"), torch.float16).tensors
    assert (tensors["qweight"].nbytes, tensors["scales"].nbytes) == (64 * 1024 * bits // 8, 64 * 2)


@pytest.mark.parametrize(
    ("columns", "granule", "gathers"),
    [((0, 576), 128, False), ((192, 384), 64, False), ((16, 1024), 128, True)],
    ids=["short last group", "cut at half a group", "cut anywhere"],
)
def test_plan_avoids_the_gather_where_it_can(columns, granule, gathers):
    plan = plan_columns(make_weight(1, 1024).slice_columns(*columns))
    assert (plan.granule, plan.needs_gather) == (granule, gathers)


@given(st.integers(1, 300), st.integers(1, 9))
def test_each_block_of_rows_has_one_row_group(rows, period):
    weight = grouped_down_columns(rows, 64, period=period)
    blocks = column_scales.plan_blocks(weight)
    if blocks is None:
        assert rows < 8 * period
        return
    assert sorted(blocks[blocks >= 0].tolist()) == list(range(rows))
    assert all(block[0] >= 0 and len(weight.row_group[block[block >= 0]].unique()) == 1 for block in blocks)


@pytest.mark.parametrize("zero", ["symmetric", "integer"])
@pytest.mark.parametrize("shape", [(4096, 4096), (4096, 14336)])
def test_act_order_shard_at_four_ranks_takes_at_most_half_as_much_again(shape, zero):
    weight = make_weight(*shape, zero=zero, shuffled=True)
    width = shape[1] // 4
    share = sum(tensor.nbytes for tensor in weight.tensors().values()) / 4
    for first in range(0, shape[1], width):
        shard = weight.slice_columns(first, first + width)
        prepared = CUDA.pack(shard, torch.float16)
        assert sum(tensor.nbytes for tensor in prepared.tensors.values()) <= 1.5 * share
        assert rejects_weight(shard, torch.float16, H100) is None
    assert torch.equal(CUDA.restore(prepared).dequantize(), shard.dequantize())


@pytest.mark.parametrize(
    ("weight", "dtype", "reason"),
    [
        (make_weight(8, 512), torch.float32, "float16 or bfloat16"),
        (make_weight(8, 512, group=2), torch.float16, "smaller than 16"),
        (make_weight(1, 70000, shuffled=True), torch.float16, "reorders at most"),
        (replace(make_weight(1, 128), scales=torch.tensor([[1e5]])), torch.float16, "too large"),
        (replace(make_weight(1, 128), scales=torch.tensor([[-1e6]])), torch.bfloat16, "scales of up to"),
    ],
)
def test_refusals(weight, dtype, reason):
    assert reason in rejects_weight(weight, dtype, H100)


@pytest.mark.parametrize("recipe", ["int4-g128", "nvfp4"])
def test_fast_path_finds_its_tensors_in_any_order(recipe, monkeypatch):
    first, second = (CUDA.pack(float_weight(recipe, 32, 256, "cpu"), torch.float16) for _ in range(2))
    shape = shape_of(first.spec, first.tensors["qweight"].numel())
    x = torch.zeros(1, 256, dtype=torch.float16)
    template = launcher.make_problem(shape, x, first.tensors, x)
    launched = []

    def launch(grid, threads, shared_bytes, address):
        launched.append(ctypes.string_at(address, ctypes.sizeof(template)))

    monkeypatch.setattr(launcher, "gemm_function", lambda *_: SimpleNamespace(launch=launch, shared_bytes=0))
    names = list(reversed(first.tensors))
    fast_path = launcher.Launcher(choose_tile(shape, 1, H100), shape, H100, 0).fast_path(template, names, (1, 32))
    y = fast_path(x, [second.tensors[name] for name in names], None)
    assert launched == [bytes(launcher.make_problem(shape, x, second.tensors, y))]


def assert_can_launch(tile, encoding, gpu):
    """Assert that the tile's threads, registers and shared memory are within the limits in NVIDIA's manuals."""
    shared_limit = {(8, 0): 163, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}[gpu.capability] << 10
    defines = tile.defines(encoding)
    scale_bytes = encoding.scale_dtype.itemsize + (encoding.zero_dtype.itemsize if encoding.zero_dtype else 0)
    row_bytes = 16 * encoding.bits + defines["STEP_GROUPS"] * scale_bytes
    x_bytes = (128 if encoding.quantized_x else 256) * tile.tokens
    if isinstance(tile, WgmmaTile):
        consumers = tile.teams * tile.warpgroups
        threads = 128 * (consumers + 1)
        staged = 64 * tile.warpgroups * tile.tiles * row_bytes + x_bytes
        staged *= tile.teams * tile.depth
        launch, consumer, producer = (defines[f"{role}_REGISTERS"] for role in ("LAUNCH", "CONSUMER", "PRODUCER"))
        assert 128 * (consumers * consumer + producer) <= threads * launch <= 1 << 16
        assert all(count % 8 == 0 and 24 <= count <= 255 for count in (launch, consumer, producer))
        assert producer <= launch <= consumer and consumer >= tile.tiles * (tile.tokens // 2 + 4 + 2 * encoding.bits)
        assert tile.tokens % 8 == 0 and tile.tokens <= 256 and tile.split <= 8
        assert 16 * tile.block_height <= 256 or not encoding.is_row_major  # the sides of a TMA box
    elif isinstance(tile, BatchMmaTile):
        threads = 32 * tile.warps * tile.teams
        staged = 16 * tile.warps * tile.tiles * row_bytes + x_bytes
        staged *= tile.teams * tile.depth
        assert tile.tiles * (tile.tokens // 2 + 4 + 2 * encoding.bits) <= 255 <= (1 << 16) // threads
    else:
        threads = 32 * tile.warps
        staged = tile.warps * (16 * tile.tiles * row_bytes + x_bytes)
        assert 1 <= tile.blocks_per_sm <= 1536 // threads
    assert 32 <= threads == tile.threads <= 1024 and staged <= defines["SHARED_BYTES"] <= shared_limit


@given(ENCODINGS, st.integers(1, 200_000), st.integers(1, 300), st.sampled_from(BATCH_BOUNDS), st.sampled_from(GPUS))
def test_every_offered_tile_can_serve(encoding, rows, steps, tokens, gpu):
    shape = Shape(encoding, rows, steps, gathers=rows % 3 == 0)
    tiles = tiles_to_try(shape, tokens, gpu)
    assert tiles[0] == choose_tile(shape, tokens, gpu)
    for tile in filter(None, valid_tiles(shape, tokens, gpu)):
        assert_can_launch(tile, encoding, gpu)
        if isinstance(tile, WgmmaTile):
            assert gpu.uses_hopper and rows % 8 == 0 and tile.ways <= steps
        else:
            assert tile.block_height <= shape.row_tiles


@pytest.mark.parametrize("rows", [28672, 34816, 37888, 43008])
@pytest.mark.parametrize(("tokens", "quantized_x"), [(16, False), (64, False), (64, True)])
def test_the_gates_of_current_models_take_one_round_of_blocks(rows, tokens, quantized_x):
    shape = Shape(Encoding(4, 128, torch.bfloat16, None, torch.bfloat16, quantized_x=quantized_x), rows, 40)
    assert choose_tile(shape, tokens, H100).patches(tokens, shape.row_tiles) <= H100.multiprocessors


@given(ENCODINGS, st.integers(1, 20_000), st.integers(1, 300), st.sampled_from(GPUS))
def test_batch_invariant_tiles_add_in_one_order(encoding, rows, steps, gpu):
    gpu = replace(gpu, batch_invariant=True)
    shape = Shape(replace(encoding, quantized_x=encoding.quantized_x and gpu.uses_hopper), 8 * rows, steps)
    tiles = [choose_tile(shape, tokens, gpu) for tokens in (1, 8, 64, 1024)]
    assert len({(type(tile), tile.ways if isinstance(tile, WgmmaTile) else tile.warps) for tile in tiles}) == 1
    for tile in tiles:
        assert_can_launch(tile, shape.encoding, gpu)


@given(ENCODINGS, st.integers(1, 5000), st.integers(1, 100), st.sampled_from(GPUS))
def test_every_block_size_of_a_stack_has_a_tile(encoding, rows, steps, gpu):
    encoding = replace(encoding, quantized_x=encoding.quantized_x and gpu.uses_hopper)
    shape = Shape(encoding, rows, steps)
    for tokens in stack_block_sizes(shape, gpu):
        tile = choose_stack_tile(shape, tokens, gpu)
        assert_can_launch(tile, encoding, gpu)
        assert tile.tokens == tokens


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.architecture)
def test_kernels_compile_with_no_warning(gpu, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_CACHE_DIR", str(tmp_path))
    jobs = []
    for bits in range(1, 9):
        dtype = (torch.float16, torch.bfloat16)[bits % 3 > 0]
        granule = list(GRANULE_WIDTHS)[(bits + 1) % 5]
        encoding = Encoding(bits, granule, dtype, (None, torch.uint8, dtype, torch.float32)[bits % 4], dtype)
        jobs += [
            (choose_tile(Shape(encoding, 6144, 32, gathers=bits % 2 == 0), tokens, gpu), encoding, gpu)
            for tokens in (1, 16, 64, 4096)
        ]
    fp8 = Encoding(8, 128, torch.float32, None, torch.bfloat16, Code.E4M3)
    jobs += [(choose_tile(Shape(fp8, 6144, 32), tokens, gpu), fp8, gpu) for tokens in (1, 64, 4096)]
    for (index, each), tokens in product(enumerate(FLOAT_ENCODINGS), (1, 32, 4096)):
        each = replace(each, activation_dtype=(torch.float16, torch.bfloat16)[(index + tokens) % 2])
        each = replace(each, quantized_x=gpu.has_fp8 and tokens == 4096 and (gpu.uses_hopper or not each.fp8_groups))
        jobs.append((choose_tile(Shape(each, 6144, 32), tokens, gpu), each, gpu))
    for each in (encoding, fp8, *FLOAT_ENCODINGS):
        offered = tiles_to_try(Shape(each, 6144, 32), 64, gpu)
        jobs += [(tile, each, gpu) for tile in offered if isinstance(tile, BatchMmaTile)][:1]
    for each in (Encoding(4, 128, torch.bfloat16, None, torch.bfloat16), encoding):
        for tokens in (48, 64, 80):  # On Hopper, these tiles have the fewest registers to spare.
            jobs.append((choose_tile(Shape(each, 34816, 40), tokens, gpu), each, gpu))
    for each, gated in ((encoding, True), (fp8, False)):
        stack = Shape(replace(each, stacked=True), 1536, 16)
        tiles = [choose_stack_tile(stack, tokens, gpu) for tokens in stack_block_sizes(stack, gpu)[::-2]]
        jobs += [(tile, stack.encoding, gpu) for tile in (*tiles, choose_pair_tile(stack, gpu, gated))]
    configs = (
        PrologueConfig(torch.float16, 513, True, None, True, gpu.has_fp8, rotates=True, keeps_step=True),
        PrologueConfig(dtype, 1792, False, "gelu", False, False),
        PrologueConfig(dtype, 512, False, None, False, True, to_int8=True),
    )
    others = [build_routing(torch.float16, gpu), *(build_prologue(config, config.norms, gpu) for config in configs)]
    others.append(build_top_experts(ChoiceConfig(dtype, 100, 8, False), gpu))
    for bits, zero, warps in ((3, torch.uint8, 2), (4, dtype, 16)):
        others.append(column_scales.build(bits, (dtype, zero, dtype), warps, gpu))
    for quantizing in (
        replace(each, quantized_x=True)
        for each in (Encoding(3, 32, dtype, dtype, dtype), fp8)[: gpu.has_fp8 + gpu.uses_hopper]
    ):
        jobs.append((choose_tile(Shape(quantizing, 6144, 32), 128, gpu), quantizing, gpu))
    if gpu.uses_hopper:
        int8 = Encoding(2, 128, dtype, None, dtype, quantized_x=True, int8_x=True)
        jobs.append((choose_tile(Shape(int8, 6144, 32), 4096, gpu), int8, gpu))
    with ThreadPoolExecutor() as pool:
        unpacking = (defines_for(make_weight(1, 16, group=group), torch.bfloat16) for group in (1, 8))
        cubins = [
            build_gather(gpu),
            *(build_unpack_rows(defines, gpu) for defines in unpacking),
            *pool.map(lambda job: build_gemm(*job), jobs),
        ]
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins + others)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
