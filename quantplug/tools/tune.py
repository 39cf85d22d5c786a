"""Finds the shapes of a model's layers as one rank runs them, and measures tiles for each. Serving never comes here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from quantplug import formats
from quantplug.checkpoint.reader import local_folder
from quantplug.checkpoint.targets import Role, Targets
from quantplug.errors import CheckpointError, KernelError
from quantplug.hf.modules import output_head
from quantplug.hf.source import load_configs, skeleton_of
from quantplug.kernels import KERNELS, prepare
from quantplug.kernels.base import FP8_TOLERANCE, TOLERANCE
from quantplug.kernels.cuda import CudaKernel
from quantplug.kernels.cuda.columns import plan_columns
from quantplug.kernels.cuda.gemm import Gemm
from quantplug.kernels.cuda.tiles import Tile, tiles_to_try
from quantplug.kernels.cuda.tuning import save_tiles
from quantplug.quantizers import random_weight
from quantplug.quantizers.recipes import DEFAULT_RECIPE_ON_LOAD, parse_recipe
from quantplug.scheme import Scheme
from quantplug.tools.timing import Replay, cold_copy_count
from quantplug.weight import QuantWeight

_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_CUT_BY_COLUMNS = ("o_proj", "out_proj", "down_proj", "fc2", "dense", "dense_4h_to_h")
_MIN_GAIN = 1.02  # less is noise


@dataclass(frozen=True)
class Finding:
    tokens: int
    built_in_microseconds: float
    best_microseconds: float


@dataclass(frozen=True)
class LayerShape:
    scheme: Scheme
    rows: int
    columns: int
    column_cuts: int = 1  # the ranks that share each row
    act_order: bool = False

    def samples(self, dtype: torch.dtype, device: torch.device) -> list[QuantWeight]:
        """Random weights, one for each way in which the ranks' groups fall."""
        columns = self.columns * self.column_cuts
        whole = random_weight(self.scheme, self.rows, columns, dtype, device, act_order=self.act_order)
        slices = (whole.slice_columns(first, first + self.columns) for first in range(0, columns, self.columns))
        plans = ((plan_columns(weight), weight) for weight in slices)
        return list({(plan.granule, plan.needs_gather, len(plan.sources)): weight for plan, weight in plans}.values())


def layer_shapes(
    model: str | Path, recipe: str | None, ranks: int, fused: bool
) -> tuple[list[LayerShape], torch.dtype]:
    """The distinct shapes, and the dtype of the activations."""
    config, stored_config = load_configs(local_folder(model, ["*.json"]), recipe)
    fmt = None if stored_config is None else formats.format_of(stored_config)
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    skeleton = skeleton_of(config)
    targets, modules = Targets.of_config(fmt.config) if fmt else Targets(), dict(skeleton.named_modules())

    rows: Counter[tuple[str, str, Scheme, int, int, bool]] = Counter()
    for name, linear in modules.items():
        role = Role.HEAD if linear is output_head(skeleton) else Role.LINEAR
        if not isinstance(linear, nn.Linear) or not targets.includes(name, role, modules):
            continue
        if scheme := fmt.scheme_for(name) if fmt else parse_recipe(recipe or DEFAULT_RECIPE_ON_LOAD):
            parent, _, leaf = name.rpartition(".")
            own_rows, columns = _shape_of_rank(name, linear, ranks, getattr(modules[parent], "head_dim", 1))
            settings = fmt.config.settings_for(name) if fmt else None
            form = scheme, columns, linear.in_features // columns, bool(settings and settings.act_order)
            rows[(parent, _FUSED_WITH.get(leaf, leaf) if fused else leaf, *form)] += own_rows
    if not rows:
        raise CheckpointError(f"{model} has no quantized linear layer")
    shapes = (LayerShape(key[2], count, *key[3:]) for key, count in rows.items())
    return list(dict.fromkeys(shapes)), dtype


def tune_layer(weight: QuantWeight, dtype: torch.dtype, batch_bounds: Iterable[int]) -> Iterator[Finding]:
    """Saves each result as it is found, so an interrupted search keeps what it has."""
    weight = weight.with_rotation(None)  # which happens before the GEMM
    prepared = prepare(weight, dtype)
    kernel = KERNELS[prepared.spec.kernel]
    if not isinstance(kernel, CudaKernel):
        raise KernelError(f"{weight} runs on the {kernel.name} kernel, which has nothing to tune")
    tensors, dense = prepared.tensors, weight.dequantize(torch.float32)
    copies = [{name: t.clone() for name, t in tensors.items()} for _ in range(cold_copy_count(weight.codes.nbytes))]

    def call(gemm: Gemm, tile: Tile | None, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        # In an engine, an ordinary kernel makes each input; that changes which tile wins.
        return gemm.run(tile, x * 1, tensors, None)

    for tokens in batch_bounds:
        x, gemm = (
            torch.randn(tokens, weight.in_features, dtype=dtype, device=weight.device),
            kernel.gemm_for(prepared, tokens),
        )
        reference, tiles, times = x.float() @ dense.T, tiles_to_try(gemm.shape, tokens, gemm.gpu), {}
        gemm.load(tiles)
        for tile in tiles:
            error = (call(gemm, tile, x, tensors) - reference).norm() / reference.norm()
            if not error <= (FP8_TOLERANCE if gemm.shape.encoding.quantized_x else TOLERANCE[dtype]):
                raise KernelError(f"{tile} is wrong by {error:.2g} on {weight}; please report it")
            times[tile] = Replay([partial(call, gemm, tile, x, copy) for copy in copies], tokens).microseconds()
        best = min(tiles, key=lambda tile: times[tile] * (1 if tile == tiles[0] else _MIN_GAIN))
        save_tiles(gemm.shape, gemm.gpu, {tokens: best})
        yield Finding(tokens, times[tiles[0]], times[best])


def _shape_of_rank(name: str, linear: nn.Linear, ranks: int, head_width: int) -> tuple[int, int]:
    leaf = name.rpartition(".")[2]
    if leaf in ("k_proj", "v_proj"):
        ranks = min(ranks, linear.out_features // head_width)  # beyond that, ranks hold copies of a head
    row_cuts, column_cuts = (1, ranks) if leaf in _CUT_BY_COLUMNS else (ranks, 1)
    if linear.out_features % row_cuts or linear.in_features % column_cuts:
        raise CheckpointError(
            f"{name} ({linear.out_features} x {linear.in_features}) does not divide among {ranks} ranks"
        )
    return linear.out_features // row_cuts, linear.in_features // column_cuts
