"""Turns tensors that hold all experts of a layer into each expert's matrices, in any format.

A stack is one projection of all experts. It has the tensors of an ordinary layer, each with one more axis in front,
or without it if the experts share that tensor. It may be named as a module (`moe.up_proj.weight_scale`) or as a
parameter (`experts.gate_up_proj_scale`).
"""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import Format, LayerInfo, as_headers
from quantplug.module_names import DOWN, GATE, GATE_UP, PROJECTIONS, UP, unfused_projections
from quantplug.weight import QuantWeight, concat_rows

Tensors = Mapping[str, Tensor]

_PARAMETER = re.compile(rf"(?P<projection>{'|'.join(PROJECTIONS)})(_(?!weight$)(?P<suffix>\w+))?")
_ARRANGEMENTS = ({GATE_UP, DOWN}, {GATE, UP, DOWN}, {UP, DOWN})


def split_key(fmt: Format | None, key: str) -> tuple[str, str]:
    """Split a key into a module and a tensor's name in it. A stack that is named as a parameter counts as a module."""
    parent, dot, leaf = key.rpartition(".")
    parameter = _PARAMETER.fullmatch(leaf)
    if parameter is None:
        return fmt.split_key(key) if fmt else (parent, leaf)
    module = parent + dot + parameter["projection"]
    suffix = parameter["suffix"]
    if suffix is None:
        return module, "weight"
    is_abridged = fmt is not None and any(each.name == f"weight_{suffix}" for each in fmt.stored_tensors())
    return module, f"weight_{suffix}" if is_abridged else suffix


def is_stack(module: str, axes: Iterable[int]) -> bool:
    """Return whether a module holds a projection of all experts. `axes` has the number of axes of each tensor."""
    layer, _, projection = module.rpartition(".")
    parent = layer.rpartition(".")[2]
    if projection not in PROJECTIONS or parent.isdecimal():
        return False
    return parent == "experts" or any(count > 2 for count in axes)


def is_gpt_oss_stack(fmt: Format, names: Container[str]) -> bool:
    """Return whether a stack with these tensors is in gpt-oss's own format, where rows of gate and up alternate."""
    return fmt.has_expert_biases and fmt.marker_name in names


def half_rows(rows: int, projection: str, interleaved: bool) -> slice:
    """Return which rows of a fused matrix are the gate's, or the up projection's. Refuse an odd number."""
    if rows % 2:
        raise CheckpointError(f"it has {rows} rows, which cannot be split into gate and up")
    if interleaved:
        return slice(0 if projection == GATE else 1, rows, 2)
    return slice(0, rows // 2) if projection == GATE else slice(rows // 2, rows)


def take_half(gate_up: QuantWeight | Tensor, projection: str, interleaved: bool) -> QuantWeight | Tensor:
    """Return the gate or the up projection of a fused matrix, or of its bias."""
    rows = half_rows(gate_up.shape[0], projection, interleaved)
    if isinstance(gate_up, Tensor):
        return gate_up[rows]
    if interleaved:
        return gate_up.take_rows(torch.arange(gate_up.out_features, device=gate_up.device)[rows])
    return gate_up.slice_rows(rows.start, rows.stop).without_unused_scales()


class StackedExperts:
    """The stacks of one layer. A projection goes by its usual name here, and each is decoded only when asked for.

    A stack of one projection is `[experts, out, in]`. Where gate and up are fused, both stacks may also be
    `[experts, in, out]`. Only one of the two readings gives `[2 * inner, hidden]` beside `[hidden, inner]`, so their
    shapes always tell, even if one is square.
    """

    def __init__(
        self, fmt: Format, stacks: Mapping[str, Tensors], interleaved: bool = False, class_transposes: bool = False
    ) -> None:
        """Check the shapes of each stack's tensors, by module name, and refuse any that do not fit together.

        The flags describe the model's class: its rows of gate and up alternate; its dense stacks are `[in, out]`.
        """
        self._fmt = fmt
        self._stacks = stacks
        self._interleaved = interleaved
        self._modules = _by_projection(stacks)
        self.projections = unfused_projections(name for name in (GATE_UP, GATE, UP, DOWN) if name in self._modules)
        self.count = _expert_count(stacks)
        self._transposed = False
        try:
            self._outlines = self._fitting_outlines()
        except CheckpointError as as_stored:
            if GATE_UP not in self._modules:
                raise
            self._transposed = True
            try:
                self._outlines = self._fitting_outlines()
            except CheckpointError as transposed:
                if str(transposed) == str(as_stored):
                    raise
                raise CheckpointError(f"{as_stored}. If it is [experts, in, out]: {transposed}") from None
        self._refuse_ambiguity(class_transposes)

    def outline(self, projection: str) -> LayerInfo | tuple[int, ...]:
        """Return the scheme and shape of each expert's projection, or only the shape if it is dense."""
        return self._outlines[projection]

    def decode(self, expert: int, projection: str, device: torch.device | str) -> QuantWeight | Tensor:
        """Decode one expert's projection on the device. If its stack is dense, that is a plain `[out, in]` tensor."""
        module = self._module_of(projection)
        tensors = {name: tensor.to(device) for name, tensor in self._tensors_of(expert, projection).items()}
        with with_layer_name(module):
            weight = tensors["weight"] if self._is_dense(module) else self._fmt.decode(tensors, module)
            return weight if projection in self._modules else take_half(weight, projection, self._interleaved)

    def _module_of(self, projection: str) -> str:
        return self._modules.get(projection) or self._modules[GATE_UP]

    def _is_dense(self, module: str) -> bool:
        tensors = self._stacks[module]
        return tensors.keys() == {"weight"} and self._fmt.is_dense("weight", tensors["weight"].dtype)

    def _tensors_of(self, expert: int, projection: str) -> dict[str, Tensor]:
        """Return the tensors of the expert's matrix that holds this projection, as an ordinary layer has them."""
        tensors = {}
        for name, tensor in self._stacks[self._module_of(projection)].items():
            is_header = name in self._fmt.header_names
            if tensor.dim() > int(is_header) and len(tensor) == self.count:
                tensor = tensor[expert]
            elif tensor.dim() > 2 and len(tensor) == 1:
                tensor = tensor[0]
            is_pair_of_scales = tensor.shape == (2,) and tensor.is_floating_point()  # one for gate, and one for up
            if is_pair_of_scales and projection not in self._modules:
                tensor = tensor[0 if projection == GATE else 1]
            tensors[name] = tensor
        return self._fmt.transpose(tensors) if self._transposed else tensors

    def _fitting_outlines(self) -> dict[str, LayerInfo | tuple[int, ...]]:
        """Return the outline of each projection, and raise unless they are those of one feed-forward network."""
        outlines = {projection: self._read_outline(projection) for projection in self.projections}
        *firsts, down = map(shape_of, outlines.values())
        if any(shape != down[::-1] for shape in firsts):
            shapes = {projection: list(shape_of(outline)) for projection, outline in outlines.items()}
            raise CheckpointError(f"{self._modules[DOWN]}: an expert's matrices do not fit together: {shapes}")
        return outlines

    def _read_outline(self, projection: str) -> LayerInfo | tuple[int, ...]:
        """Return the outline of the first expert's projection, from the shapes and the tiny header tensors."""
        module = self._module_of(projection)
        tensors = as_headers(self._fmt, self._tensors_of(0, projection))
        with with_layer_name(module):
            info = None if self._is_dense(module) else self._fmt.layer_info(tensors, module)
            rows, *columns = info.shape if info else tensors["weight"].shape
            if projection not in self._modules:
                rows = len(range(rows)[half_rows(rows, projection, self._interleaved)])
        return replace(info, shape=(rows, info.shape[1])) if info else (rows, *columns)

    def _refuse_ambiguity(self, class_transposes: bool) -> None:
        """Refuse stacks of which neither the shapes, the names nor the class tell the order of rows or of axes."""
        hidden, inner = shape_of(self._outlines[DOWN])
        down = self._modules[DOWN]
        if GATE_UP in self._modules:
            if is_gpt_oss_stack(self._fmt, self._stacks[self._modules[GATE_UP]]) and not self._interleaved:
                raise CheckpointError(
                    f"{self._modules[GATE_UP]}: in {self._fmt.name} files the rows of gate and up alternate, as in "
                    "gpt-oss, but in this model they do not"
                )
            # A writer that transposes what it quantizes may leave a dense stack as it was.
            is_mixed = self._is_dense(down) != self._is_dense(self._modules[GATE_UP])
            is_ambiguous = is_mixed and hidden in (inner, 2 * inner)
        else:
            is_ambiguous = class_transposes and hidden == inner
        if is_ambiguous:
            raise CheckpointError(
                f"{down}: this layer has square matrices, and nothing tells whether they are [out, in] or [in, out]; "
                "store each expert as a layer"
            )


def decode_stacks(fmt: Format, tensors: Tensors) -> dict[str, list[QuantWeight]]:
    """Decode one layer's stacks, by key, into each expert's `gate_up_proj` and `down_proj`. Refuse other experts."""
    stored = {each.name for each in fmt.stored_tensors()}
    stacks: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        module, name = split_key(fmt, key)
        if name in stored and module.rpartition(".")[2] in PROJECTIONS:
            stacks.setdefault(module, {})[name] = tensor
    experts = StackedExperts(fmt, stacks, interleaved=any(is_gpt_oss_stack(fmt, each) for each in stacks.values()))
    device = next(iter(tensors.values())).device
    decoded: dict[str, list[QuantWeight]] = {GATE_UP: [], DOWN: []}
    for expert in range(experts.count):
        matrices = [experts.decode(expert, projection, device) for projection in experts.projections]
        weights = [matrix for matrix in matrices if isinstance(matrix, QuantWeight)]
        if len(weights) != 3 or not weights[0].is_like(weights[1]):
            raise CheckpointError(f"{sorted(stacks)} are not three quantized projections, with gate and up alike")
        decoded[GATE_UP].append(concat_rows(weights[:2]))
        decoded[DOWN].append(weights[2])
    return decoded


def shape_of(outline: LayerInfo | tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in the outline of a quantized or a dense matrix."""
    return outline.shape if isinstance(outline, LayerInfo) else outline


def _by_projection(modules: Iterable[str]) -> dict[str, str]:
    """Return a layer's stacks by the usual names of their projections. Refuse any that are no whole experts."""
    modules = sorted(modules)
    found = {PROJECTIONS[module.rpartition(".")[2]]: module for module in modules}
    if len(found) < len(modules) or set(found) not in _ARRANGEMENTS:
        raise CheckpointError(
            f"a projection of these experts is missing or repeated: found {modules}, but experts have an up and a "
            "down projection, and may have a gate"
        )
    return found


def _expert_count(stacks: Mapping[str, Tensors]) -> int:
    """Return the number of experts, which the largest tensor of each stack tells. Refuse stacks that disagree."""
    counts = {}
    for module, tensors in stacks.items():
        largest = max(tensors.values(), key=Tensor.numel)
        if largest.dim() < 3 or not largest.numel():
            shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
            raise CheckpointError(f"{module}: the tensor with a matrix for each expert is missing; found {shapes}")
        counts[module] = len(largest)
    if len(set(counts.values())) > 1:
        raise CheckpointError(f"the projections hold different numbers of experts: {counts}")
    return max(counts.values())
