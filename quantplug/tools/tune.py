"""Find the shapes of a model's layers as one rank runs them, and time the tiles for each. Serving never runs this."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from quantplug import formats
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.targets import Role, Targets
from quantplug.errors import CheckpointError, KernelError, OptionError
from quantplug.hf.configs import ModelConfigs
from quantplug.hf.modules import output_head
from quantplug.kernels import KERNELS, prepare
from quantplug.kernels.base import TOLERANCE, TOLERANCE_8BIT
from quantplug.kernels.cuda import CudaKernel
from quantplug.kernels.cuda.gemm.columns import plan_columns
from quantplug.kernels.cuda.gemm.linear import Gemm
from quantplug.kernels.cuda.gemm.tile_choice import tiles_to_try
from quantplug.kernels.cuda.gemm.tiles import Tile
from quantplug.kernels.cuda.gemm.tuning import save_tiles
from quantplug.quantizers import random_weight
from quantplug.quantizers.recipes import DEFAULT_RECIPE_ON_LOAD, parse_recipe
from quantplug.scheme import Scheme
from quantplug.tools.timing import Replay, cold_copy_count
from quantplug.weight import QuantWeight

_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_ROW_PARALLEL = ("o_proj", "out_proj", "down_proj", "fc2", "dense", "dense_4h_to_h")  # Ranks split their inputs.
_MIN_GAIN = 1.02  # A tile must be this much faster than the built-in one, since less is noise.


@dataclass(frozen=True)
class Finding:
    """The time of the built-in tile, and of the tile that was chosen, at one batch size."""

    tokens: int
    built_in_microseconds: float
    best_microseconds: float


@dataclass(frozen=True)
class LayerShape:
    """The part of a layer that one tensor-parallel rank holds."""

    scheme: Scheme
    rows: int
    columns: int
    column_cuts: int = 1  # This many ranks share each row.
    act_order: bool = False

    def samples(self, dtype: torch.dtype, device: torch.device) -> list[QuantWeight]:
        """Return random weights of this shape, one for each way in which the groups fall within a rank's columns."""
        all_columns = self.columns * self.column_cuts
        whole = random_weight(self.scheme, self.rows, all_columns, dtype, device, act_order=self.act_order)
        distinct = {}
        for start in range(0, all_columns, self.columns):
            weight = whole.slice_columns(start, start + self.columns)
            plan = plan_columns(weight)
            distinct[plan.granule, plan.needs_gather, len(plan.sources)] = weight
        return list(distinct.values())


def layer_shapes(
    model: ModelFiles | str | Path, recipe: str | None, ranks: int, fused: bool
) -> tuple[list[LayerShape], torch.dtype]:
    """Return the distinct shapes of a model's quantized linear layers on one rank, and the activations' dtype.

    Raise if the model has none.
    """
    files = ModelFiles.of(model)
    configs = ModelConfigs(files)
    fmt = None if configs.stored_config is None or recipe else formats.format_of(configs.stored_config)
    dtype = torch.float16 if configs.dtype == torch.float16 else torch.bfloat16
    empty_model = configs.empty_model
    targets = Targets.of_config(fmt.config) if fmt else Targets()
    modules = dict(empty_model.named_modules())

    # Layers that are fused into one GEMM have the same key, so their rows add up. The key's shape has no rows.
    rows_by_gemm: Counter[tuple[str, str, LayerShape]] = Counter()
    for name, linear in modules.items():
        role = Role.HEAD if linear is output_head(empty_model) else Role.LINEAR
        if not isinstance(linear, nn.Linear) or not targets.includes(name, role, modules):
            continue
        scheme = fmt.scheme_for(name) if fmt else parse_recipe(recipe or DEFAULT_RECIPE_ON_LOAD)
        if not scheme:
            continue
        parent, _, leaf = name.rpartition(".")
        rows, columns = _shape_on_rank(name, linear, ranks, getattr(modules[parent], "head_dim", 1))
        settings = fmt.config.settings_for(name) if fmt else None
        act_order = bool(settings and settings.act_order)
        shape = LayerShape(scheme, 0, columns, column_cuts=linear.in_features // columns, act_order=act_order)
        gemm_name = _FUSED_WITH.get(leaf, leaf) if fused else leaf
        rows_by_gemm[parent, gemm_name, shape] += rows
    if not rows_by_gemm:
        raise CheckpointError(f"{files.name} has no quantized linear layer")
    shapes = [replace(shape, rows=rows) for (_, _, shape), rows in rows_by_gemm.items()]
    return list(dict.fromkeys(shapes)), dtype


def tune_layer(weight: QuantWeight, dtype: torch.dtype, batch_bounds: Iterable[int]) -> Iterator[Finding]:
    """Time every candidate tile at each batch size, save the best, and yield the finding.

    Each result is saved as it is found, so an interrupted search keeps what it has. Raise KernelError if the kernel has
    no tiles, or if a tile gives a wrong result.
    """
    weight = weight.with_rotation(None)  # A rotation happens before the GEMM.
    prepared = prepare(weight, dtype)
    kernel = KERNELS[prepared.spec.kernel]
    if not isinstance(kernel, CudaKernel):
        raise KernelError(f"{weight} runs on the {kernel.name} kernel, which has nothing to tune")
    dense = weight.dequantize(torch.float32)
    copy_count = cold_copy_count(weight.codes.nbytes)
    copies = [{name: tensor.clone() for name, tensor in prepared.tensors.items()} for _ in range(copy_count)]

    def call(gemm: Gemm, tile: Tile | None, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        # `x * 1` stands for the ordinary kernel that makes each input in an engine. That changes which tile wins.
        return gemm.run(tile, x * 1, tensors, None)

    for tokens in batch_bounds:
        x = torch.randn(tokens, weight.in_features, dtype=dtype, device=weight.device)
        gemm = kernel.gemm_for(prepared, tokens)
        reference = x.float() @ dense.T
        tolerance = TOLERANCE_8BIT if gemm.shape.encoding.quantized_x else TOLERANCE[dtype]
        tiles = tiles_to_try(gemm.shape, tokens, gemm.gpu)
        gemm.load(tiles)
        times = {}
        for tile in tiles:
            error = (call(gemm, tile, x, prepared.tensors) - reference).norm() / reference.norm()
            if not error <= tolerance:  # NaN fails this too.
                raise KernelError(f"{tile} is wrong by {error:.2g} on {weight}; please report it")
            times[tile] = Replay([partial(call, gemm, tile, x, copy) for copy in copies], tokens).microseconds()
        built_in = tiles[0]
        best = min(tiles, key=lambda tile: times[tile] if tile == built_in else times[tile] * _MIN_GAIN)
        save_tiles(gemm.shape, gemm.gpu, {tokens: best})
        yield Finding(tokens, times[built_in], times[best])


def _shape_on_rank(name: str, linear: nn.Linear, ranks: int, head_dim: int) -> tuple[int, int]:
    """Return the rows and the columns of a layer that one of `ranks` tensor-parallel ranks holds.

    Raise if the layer does not divide among them.
    """
    leaf = name.rpartition(".")[2]
    if leaf in ("k_proj", "v_proj"):
        ranks = min(ranks, linear.out_features // head_dim)  # Any further ranks hold copies of a head.
    row_cuts = 1 if leaf in _ROW_PARALLEL else ranks
    column_cuts = ranks if leaf in _ROW_PARALLEL else 1
    if linear.out_features % row_cuts or linear.in_features % column_cuts:
        raise OptionError(f"{name} ({linear.out_features} x {linear.in_features}) does not divide among {ranks} ranks")
    return linear.out_features // row_cuts, linear.in_features // column_cuts
