"""Runs one shape of stack: a single launch multiplies every routed token by its expert."""

from torch import Tensor

from quantplug.kernels.base import Prepared
from quantplug.kernels.cuda.choice import choose_stack_tile, stack_block_sizes, stack_block_tokens
from quantplug.kernels.cuda.launch import gemm_function, launch_gemm, problem_of
from quantplug.kernels.cuda.routing import Routing, load_routing
from quantplug.kernels.cuda.tiles import Gpu, Shape


class GroupedGemm:
    """Holds no weights, so all stacks of one shape share one."""

    def __init__(self, shape: Shape, experts: int, gpu: Gpu, device_index: int) -> None:
        self.shape, self.experts, self.gpu = shape, experts, gpu
        tiles = {tokens: choose_stack_tile(shape, tokens, gpu) for tokens in stack_block_sizes(gpu)}
        self.kernels = {
            tokens: (tile, gemm_function(tile, shape.encoding, gpu, device_index)) for tokens, tile in tiles.items()
        }
        load_routing(shape.encoding.activation_dtype, gpu, device_index)

    def route(self, expert_ids: Tensor) -> Routing:
        block_tokens = stack_block_tokens(expert_ids.numel(), self.experts, self.gpu)
        return Routing(expert_ids, self.experts, block_tokens, self.shape.encoding.activation_dtype, self.gpu)

    def __call__(self, x: Tensor, stack: Prepared, routing: Routing, is_sorted: bool = False) -> Tensor:
        """The result is sorted."""
        (tile, function), codes = self.kernels[routing.block_tokens], stack.tensors["qweight"]
        x = routing.dispatch(x, stack.tensors.get("gather"), is_sorted)
        y = x.new_empty(len(x), self.shape.rows)
        problem = problem_of(self.shape, x, codes, stack.tensors["scales"], y, blocks=routing.blocks)
        grid = tile.grid(len(routing.blocks) * tile.tokens, self.shape.row_tiles, self.gpu)
        launch_gemm(function, tile, self.shape, grid, problem, x, codes)
        return y
