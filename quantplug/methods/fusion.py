"""A pass for vLLM's compiler. It hands a matmul the norm or the gated activation that makes its input.

One kernel then does that step, writes FP8 or act-order's permutation if the GEMM wants it, and lets the GEMM fetch its
weights meanwhile. The pass goes by the graph alone, and leaves alone whatever it does not recognize.
"""

import hashlib
import logging
import operator
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from quantplug.kernels import ACTIVATIONS, Spec
from quantplug.rotation import is_fusible

logger = logging.getLogger(__name__)

aten, ours = torch.ops.aten, torch.ops.quantplug
_CAST = torch.ops.prims.convert_element_type.default
_VIEWS = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.select, aten.alias)
# All are smooth, so two functions made of them that agree on a sample agree everywhere.
_SMOOTH = (
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.pow),
    *(aten.exp, aten.erf, aten.tanh, aten.sigmoid, aten.silu, aten.gelu),
)
_FUSING_KERNELS = ("cuda", "cuda_hopper")  # for the others, inductor's own kernels are better


class FusionPass(CustomGraphPass):
    def __init__(self, earlier: Any = None, kernels: tuple[str, ...] = _FUSING_KERNELS) -> None:
        """`earlier` is the pass that had the slot, and still runs first."""
        self.earlier, self._kernels = earlier, kernels

    def uuid(self) -> Any:
        """For inductor's cache, which None turns off."""
        earlier = getattr(self.earlier, "uuid", lambda: None)() if self.earlier else ""
        return None if earlier is None else f"{source_digest()} {earlier}"

    def __call__(self, graph: Graph) -> None:
        if self.earlier:
            self.earlier(graph)
        counts: Counter[str] = Counter()
        for matmul in graph.find_nodes(op="call_function", target=ours.matmul.default):
            spec = Spec.parse(matmul.args[3])
            # Other rotations run as plain ops, and the step before them would too.
            if spec.kernel in self._kernels and (not spec.rotation or is_fusible(spec.rotation, spec.margins)):
                counts["norms" if _fuse_norm(matmul) else "gates" if _fuse_gate(matmul) else "others"] += 1
        graph.eliminate_dead_code()
        if counts:
            message = "In a compiled graph, fused %d norms and %d gated activations into its %d matmuls"
            logger.info(message, counts["norms"], counts["gates"], counts.total())


def set_fusion(enabled: bool) -> None:
    """For all that this process compiles from now on. vLLM has copied its own slot for a pass before we are asked."""
    present = inductor_config.post_grad_custom_pre_pass
    if isinstance(present, FusionPass) == enabled:
        return
    inductor_config.post_grad_custom_pre_pass = FusionPass(present) if enabled else present.earlier  # type: ignore[union-attr]


@cache
def source_digest() -> str:
    return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _fuse_norm(matmul: Node) -> bool:
    x = matmul.all_input_nodes[0]
    normed = _before_views(x, is_only_user=True)
    norm = normed.all_input_nodes[0] if normed.target is operator.getitem and normed.args[1] == 0 else normed
    name = norm.target.name() if isinstance(norm.target, torch._ops.OpOverload) else ""
    if name not in ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm") or len(normed.users) != 1:
        return False
    given: Any = dict(zip((each.name for each in norm.target._schema.arguments), norm.args, strict=False))  # type: ignore[union-attr]
    given |= norm.kwargs
    weight, offset = _stored_weight(given["weight"], _value(x))
    if weight is None or given.get("variance_size") is not None:
        return False

    if "x_residual" in given:
        first, inputs = norm, [given["x"], given["x_residual"]]
        sums = [user for user in norm.users if user is not normed]
    elif _is_plain_sum(add := _before_views(given["x"]), _value(x)):
        first, inputs, sums = add, list(add.args), [add]
    else:
        first, inputs, sums = norm, [given["x"]], []
    layer = matmul.args[1:]
    if not all(_holds_the_same(_value(each), _value(x)) for each in inputs) or not _are_stored(layer):
        return False
    with matmul.graph.inserting_before(first):  # the sum may have users before the matmul
        rows, residual, *_ = *(_reshaped(each, x) for each in inputs), None
        both = _call(ours.norm_matmul.default, rows, residual, weight, given["epsilon"], offset, *layer)
        matmul.replace_all_uses_with(_call(operator.getitem, both, 0))
        for old in sums:
            old.replace_all_uses_with(_reshaped(_call(operator.getitem, both, 1), old))
    return True


def _stored_weight(weight: Node | None, x: Tensor) -> tuple[Node | None, float]:
    """The parameter behind a norm's weight, and what is added to it. Our kernel reads it before earlier ones end."""
    offset = 0.0
    if weight and _is_op(weight, aten.add) and isinstance(added := weight.args[1], int | float) and not weight.kwargs:
        weight, offset = weight.all_input_nodes[0], float(added)
    if weight and weight.target is _CAST:
        weight = weight.all_input_nodes[0]
    fits = weight and _are_stored([weight]) and (_value(weight).shape, _value(weight).dtype) == (x.shape[1:], x.dtype)
    return weight if fits else None, offset


def _fuse_gate(matmul: Node) -> bool:
    x = matmul.all_input_nodes[0]
    steps, inputs = _smooth_steps(_before_views(x, is_only_user=True))
    is_private = (
        all(user in steps for step in steps[:-1] for user in step.users) and steps and len(steps[-1].users) == 1
    )
    if not is_private or len(inputs) != 2 or not all(_holds_the_same(_value(each), _value(x)) for each in inputs):
        return False
    for gate, up in (inputs, inputs[::-1]):
        if activation := _activation_of(steps, gate, up):
            with matmul.graph.inserting_before(matmul):
                arguments = _reshaped(gate, x), _reshaped(up, x), activation, *matmul.args[1:]
                matmul.replace_all_uses_with(_call(ours.gated_matmul.default, *arguments))
            return True
    return False


def _smooth_steps(result: Node) -> tuple[list[Node], list[Node]]:
    """The elementwise ops that lead to `result`, in order, and their inputs."""
    steps, inputs, waiting = set(), set(), [result]
    while waiting:
        node = waiting.pop()
        is_cast = node.target is _CAST and _value(node).is_floating_point() and _value(node).element_size() > 1
        if not (is_cast or _is_op(node, *_SMOOTH)):
            inputs.add(node)
        elif node not in steps:
            steps.add(node)
            waiting += node.all_input_nodes
    return sorted(steps), sorted(inputs)


def _activation_of(steps: list[Node], gate: Node, up: Node) -> str | None:
    """That for which the steps compute `activation(gate) * up`. They are run, since each has many spellings."""
    with unset_fake_temporarily():
        gates, ups = torch.cartesian_prod(*[torch.linspace(-9, 9, 37, dtype=torch.float64, device="cpu")] * 2).T
        values = {gate: gates, up: ups}
        for step in steps:
            target: Any = step.target
            arguments: Any = torch.fx.map_arg(step.args, values.__getitem__)
            values[step] = arguments[0] if target is _CAST else target(*arguments, **step.kwargs)
        gaps = {name: (values[steps[-1]] - known(gates) * ups).abs().max() for name, known in ACTIVATIONS.items()}
        return next((name for name, gap in gaps.items() if gap <= 1e-6), None)


def _before_views(node: Node, is_only_user: bool = False) -> Node:
    """Goes back through views that keep the rows. With `is_only_user`, not through one that others use too."""
    while _is_op(node, *_VIEWS) and _holds_the_same(_value(node.all_input_nodes[0]), _value(node)):
        if is_only_user and len(node.users) > 1:
            break
        node = node.all_input_nodes[0]
    return node


def _is_plain_sum(node: Node, x: Tensor) -> bool:
    is_sum = _is_op(node, aten.add) and not node.kwargs and len(node.all_input_nodes) == 2
    return is_sum and all(_holds_the_same(_value(each), x) for each in node.all_input_nodes)


def _holds_the_same(first: Any, second: Tensor) -> bool:
    """Whether two tensors differ in shape only by axes of length 1 in front."""
    if not isinstance(first, Tensor) or first.dtype != second.dtype or min(first.dim(), second.dim()) < 2:
        return False
    sizes = ((each.numel(), *each.shape[-2:]) for each in (first, second))
    return statically_known_true(sym_eq(*sizes))


def _are_stored(arguments: Any) -> bool:
    """Whether all its tensors are inputs of the graph, and so are there before any of its steps."""
    nodes: list[Node] = []
    torch.fx.map_arg(arguments, nodes.append)
    return all(node.op == "placeholder" for node in nodes)


def _is_op(node: Node, *ops: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) in ops


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _reshaped(node: Node, like: Node) -> Node:
    shape = _value(like).shape
    return (
        node
        if _value(node).dim() == len(shape)
        else _call(aten.reshape.default, node, [*[1] * (len(shape) - 2), -1, int(shape[-1])])
    )


def _call(target: Any, *arguments: Any) -> Node:
    """A new node, with the fake result that inductor needs."""
    node = arguments[0].graph.call_function(target, arguments)
    fake_arguments: Any = torch.fx.map_arg(arguments, _value)
    node.meta["val"] = target(*fake_arguments)
    return node
