"""The choices that depend on a GPU's limits, made for described devices."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from quantplug import KernelError
from quantplug.kernels import KERNELS
from quantplug.kernels.cuda.gemm import launcher, moe
from quantplug.kernels.cuda.gemm.kernel import _has_8bit_gemm
from quantplug.kernels.cuda.gemm.layout import Encoding, Shape, shape_of
from quantplug.kernels.cuda.gemm.tile_choice import choose_stack_tile, choose_tile
from quantplug.kernels.cuda.gemm.tiles import MmaTile, WgmmaTile
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu
from tests.support import GPUS, H100, assert_right, float_weight, make_weight

A100, L4 = GPUS[:2]
INT4 = Encoding(4, 128, torch.float16, None, torch.float16)
each_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.architecture)


@each_gpu
@pytest.mark.parametrize(("version", "ada_has_fp8"), [("2.11.0+cu130", False), ("2.12.0+cu130", True), ("3.0", True)])
def test_ada_keeps_16_bits_where_torch_ignores_the_stream(gpu, version, ada_has_fp8, monkeypatch):
    weights = [float_weight(recipe, 16, 128, "cpu") for recipe in ("fp8", "int4-g128-sym-a8")]
    monkeypatch.setattr(torch, "__version__", version)
    expected = ada_has_fp8 if gpu == L4 else gpu != A100
    assert [_has_8bit_gemm([weight], gpu) for weight in weights] == [expected] * 2


def test_gpu_that_nvrtc_does_not_know_gets_the_code_of_its_generation(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "fill.cu").write_text('extern "C" __global__ void fill(int* out) { *out = 1; }')

    def build(capability, uses_hopper=False):
        return jit.build(tmp_path / "fill.cu", {}, Gpu("", capability, 100, 100 << 10, uses_hopper).architecture)

    assert build((8, 5)) == build((8, 0)) != build((8, 9))
    assert build((9, 0), uses_hopper=True) != build((9, 0))
    with pytest.raises(KernelError, match="NVRTC cannot compile"):
        build((99, 1))


@pytest.mark.parametrize("gpu", [gpu for gpu in GPUS if gpu.capability != (9, 0)], ids=lambda gpu: gpu.architecture)
def test_all_blocks_of_a_multiprocessor_fit_at_once(gpu):
    sizes = (6144, 32), (28672, 32), (4096, 112), (128256, 64), (16384, 416)
    for bits, (rows, steps), gathers, is_invariant in product((2, 4, 8), sizes, (False, True), (False, True)):
        shape = Shape(replace(INT4, bits=bits), rows, steps, gathers=gathers)
        described = replace(gpu, batch_invariant=is_invariant)
        tiles = [choose_tile(shape, tokens, described) for tokens in (1, 4, 8, 16, 32)]
        tiles += [choose_stack_tile(shape, tokens, described) for tokens in (8, 16, 32)]
        for tile in tiles:
            if isinstance(tile, MmaTile):
                assert 0 < tile.blocks_per_sm * (tile.shared_bytes(shape.encoding) + 1024) <= gpu.shared_bytes


def test_little_shared_memory_costs_height_and_not_warps():
    shape = Shape(INT4, 28672, 32)
    tile = choose_tile(shape, 8, L4)
    with_more_memory = choose_tile(shape, 8, replace(L4, shared_bytes=228 << 10))
    assert tile.tiles < with_more_memory.tiles and replace(tile, tiles=with_more_memory.tiles) == with_more_memory


@pytest.fixture
def launches(monkeypatch):
    """Stands in for compiled kernels. It keeps the grid and the address of the token blocks of each GEMM's launch."""
    made = []

    def launch(grid, threads, shared_bytes, problem, *maps):
        made.append((grid, launcher._Problem.from_address(problem).blocks))

    monkeypatch.setattr(launcher, "gemm_function", lambda *_: SimpleNamespace(launch=launch, shared_bytes=0))
    monkeypatch.setattr(moe, "load_routing", lambda *_: mock.MagicMock())
    monkeypatch.setattr(driver, "tensor_map", mock.Mock())
    return made


@each_gpu
@pytest.mark.parametrize("blocks", [65535, 65536, 140_000])
def test_grouped_gemm_covers_any_number_of_blocks_within_the_grid(gpu, blocks, launches):
    stack = KERNELS["cuda"].pack_stack([make_weight(16, 128)], torch.float16)
    gemm = moe.GroupedGemm(shape_of(stack.spec, stack.tensors["qweight"].numel(), quantized_x=False), 1, gpu, 0)
    tokens = blocks * max(gemm.launchers)
    routing = gemm.route(torch.empty(tokens, 1, dtype=torch.int32))
    assert len(routing.blocks) == blocks
    gemm(torch.empty(tokens, 128, dtype=torch.float16, device="meta"), stack, routing)
    if gpu.uses_hopper:
        assert launches == [((gpu.multiprocessors, 1), routing.blocks.data_ptr())]
    else:
        assert launches == [((1, len(piece)), piece.data_ptr()) for piece in routing.blocks.split(65535)]


@pytest.mark.gpu
def test_grouped_gemm_in_pieces_is_right(monkeypatch):
    monkeypatch.setattr(moe, "MAX_GRID_Y", 3)
    monkeypatch.setattr(launcher, "MAX_GRID_Y", 3)
    experts = [make_weight(64, 256, device="cuda") for _ in range(4)]
    x = torch.randn(300, 256, dtype=torch.float16, device="cuda")
    expert_ids = torch.randint(4, (300, 1), device="cuda")
    kernel = KERNELS["cuda"]
    y = kernel.grouped_matmul(x, kernel.prepare_stack(experts, x.dtype), expert_ids)
    for index, expert in enumerate(experts):
        is_routed = expert_ids[:, 0] == index
        assert_right(y[is_routed, 0], x[is_routed], expert)


@pytest.mark.parametrize("largest_cluster", [1, 2, 8])
@pytest.mark.parametrize("split", [1, 2, 8])
def test_cluster_that_cannot_be_placed_is_refused_as_it_is_loaded(split, largest_cluster, monkeypatch):
    tile = WgmmaTile(64, warpgroups=1, tiles=1, split=split, teams=1, depth=4, own_inbox=False)

    def active_clusters(function, config):
        (attribute,) = config.attrs
        assert (config.gridDimX, config.blockDimX) == (split, tile.threads) and config.numAttrs == 1
        assert config.sharedMemBytes == tile.shared_bytes(INT4)
        return 0, largest_cluster // attribute.value.clusterDim.x

    answers = dict.fromkeys(("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"), lambda *_: (0, None))
    for name, answer in (answers | {"cuOccupancyMaxActiveClusters": active_clusters}).items():
        monkeypatch.setattr(driver.driver, name, answer)
    monkeypatch.setattr(driver, "_context", lambda _: nullcontext())
    monkeypatch.setattr(launcher, "build_gemm", lambda *_: b"")
    load = launcher.gemm_function.__wrapped__
    if split <= largest_cluster:
        assert load(tile, INT4, H100, 0).shared_bytes == tile.shared_bytes(INT4)
    else:
        with pytest.raises(KernelError, match=f"cannot hold a cluster of {split} blocks"):
            load(tile, INT4, H100, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("split", [2, 3, 4, 8])
def test_whole_hopper_gpu_holds_every_cluster(split):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not Hopper")
    tile = WgmmaTile(128, warpgroups=3, tiles=1, split=split, teams=1, depth=4, own_inbox=False)
    assert launcher.gemm_function(tile, INT4, H100, 0).resident_clusters(split, tile.threads) > 1
