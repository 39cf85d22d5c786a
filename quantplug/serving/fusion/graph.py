"""A pass for vLLM's compiler. It hands a matmul the norm or the gated activation that makes its input.

The pass goes by the graph alone, and leaves alone whatever it does not recognize.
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
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass

from quantplug.kernels import ACTIVATIONS, Spec
from quantplug.serving import internals
from quantplug.serving.fusion.steps import gains_by_fusion

logger = logging.getLogger(__name__)

aten = torch.ops.aten
ours = torch.ops.quantplug

# vLLM runs the pass in this slot after its own, so its all-reduce fusion has the first choice of the norms.
PASS_SLOT = "post_grad_custom_post_pass"

_CAST = torch.ops.prims.convert_element_type.default
_VIEWS = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.select, aten.alias)
# All are smooth, so two functions made of them that agree on a sample agree everywhere.
_SMOOTH = (
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.pow),
    *(aten.exp, aten.erf, aten.tanh, aten.sigmoid, aten.silu, aten.gelu),
)


class FusionPass(InductorPass):
    """Replaces our matmuls by `norm_matmul` and `gated_matmul` where it can."""

    def __init__(self, earlier: Any = None) -> None:
        """`earlier` is the user's pass that had the slot. It still runs first."""
        self.earlier = earlier

    def uuid(self) -> str:
        """Return the pass's key in inductor's cache."""
        return source_digest() + (str(self.earlier.uuid()) if self.earlier else "")

    def __call__(self, graph: Graph) -> None:
        if self.earlier:
            self.earlier(graph)
        stable_topological_sort(graph)  # vLLM's own fusions may leave it unsorted, until after this pass
        counts: Counter[str] = Counter()
        for matmul in graph.find_nodes(op="call_function", target=ours.matmul.default):
            if not gains_by_fusion(Spec.parse(matmul.args[3])):
                continue
            counts["matmuls"] += 1
            if _fuse_norm(matmul):
                counts["norms"] += 1
            elif _fuse_gate(matmul):
                counts["gates"] += 1
        graph.eliminate_dead_code()
        if counts:
            message = "In a compiled graph, fused %d norms and %d gated activations into its %d matmuls"
            logger.info(message, counts["norms"], counts["gates"], counts["matmuls"])


def install_pass(compilation_config: Any) -> None:
    """Put the pass into vLLM's compiler, once."""
    passes = compilation_config.inductor_compile_config
    if not isinstance(passes.get(PASS_SLOT), FusionPass):
        passes[PASS_SLOT] = FusionPass(passes.get(PASS_SLOT))


@cache
def source_digest() -> str:
    """Return a hash of this file, so that caches notice a change to the pass."""
    return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _fuse_norm(matmul: Node) -> bool:
    """Fuse the RMSNorm that makes a matmul's input, and any residual add before it. Return whether there was one."""
    x = matmul.all_input_nodes[0]
    normed = _before_views(x, is_only_user=True)
    is_first_result = normed.target is operator.getitem and normed.args[1] == 0
    norm = normed.all_input_nodes[0] if is_first_result else normed
    if not isinstance(norm.target, OpOverload) or norm.target.name() not in internals.NORM_OPS:
        return False
    argument_names = (argument.name for argument in norm.target._schema.arguments)
    given: Any = dict(zip(argument_names, norm.args, strict=False)) | dict(norm.kwargs)
    weight, offset = _norm_parameter(given["weight"], _value(x))
    if len(normed.users) != 1 or weight is None or given.get("variance_size") is not None:
        return False

    # `first` is the earliest node that is replaced, and `sums` are those that hold `x + residual`.
    add = _before_views(given["x"])
    if "x_residual" in given:
        first = norm
        inputs = [given["x"], given["x_residual"]]
        sums = [user for user in norm.users if user is not normed]
    elif _is_plain_sum(add, _value(x)):
        first = add
        inputs = list(add.args)
        sums = [add]
    else:
        first = norm
        inputs = [given["x"]]
        sums = []
    layer = matmul.args[1:]
    if not all(_has_same_rows(_value(each), _value(x)) for each in inputs) or not _are_graph_inputs(layer):
        return False
    with matmul.graph.inserting_before(first):  # the sum may have users before the matmul
        rows = _reshaped(inputs[0], x)
        residual = _reshaped(inputs[1], x) if len(inputs) == 2 else None
        fused = _call(ours.norm_matmul.default, rows, residual, weight, given["epsilon"], offset, *layer)
        matmul.replace_all_uses_with(_call(operator.getitem, fused, 0))
        for old in sums:
            old.replace_all_uses_with(_reshaped(_call(operator.getitem, fused, 1), old))
    return True


def _norm_parameter(weight: Node | None, x: Tensor) -> tuple[Node | None, float]:
    """Return the parameter behind a norm's weight, or None, and the constant added to it (1 in Gemma).

    It must be a graph input, because our kernel reads it before earlier kernels have finished.
    """
    if weight is None:
        return None, 0.0
    offset = 0.0
    if _is_op(weight, aten.add) and isinstance(weight.args[1], int | float) and not weight.kwargs:
        offset = float(weight.args[1])
        weight = weight.all_input_nodes[0]
    if weight.target is _CAST:
        weight = weight.all_input_nodes[0]
    fits = _are_graph_inputs([weight]) and _value(weight).shape == x.shape[1:] and _value(weight).dtype == x.dtype
    return (weight if fits else None), offset


def _fuse_gate(matmul: Node) -> bool:
    """Fuse the `activation(gate) * up` that makes a matmul's input. Return whether there was one."""
    x = matmul.all_input_nodes[0]
    steps, inputs = _elementwise_steps(_before_views(x, is_only_user=True))
    if not steps or len(inputs) != 2 or not all(_has_same_rows(_value(each), _value(x)) for each in inputs):
        return False
    has_other_users = len(steps[-1].users) > 1 or any(user not in steps for step in steps[:-1] for user in step.users)
    if has_other_users:
        return False
    for gate, up in (inputs, inputs[::-1]):
        if activation := _activation_of(steps, gate, up):
            with matmul.graph.inserting_before(matmul):
                arguments = _reshaped(gate, x), _reshaped(up, x), activation, *matmul.args[1:]
                matmul.replace_all_uses_with(_call(ours.gated_matmul.default, *arguments))
            return True
    return False


def _elementwise_steps(result: Node) -> tuple[list[Node], list[Node]]:
    """Return the smooth elementwise ops that lead to `result`, in the graph's order, and the nodes that they read."""
    steps = set()
    inputs = set()
    waiting = [result]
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
    """Return the activation for which the steps compute `activation(gate) * up`, or None if there is none.

    The steps are run on a sample, since each activation has many spellings.
    """
    with unset_fake_temporarily():
        sample = torch.linspace(-9, 9, 37, dtype=torch.float64, device="cpu")
        gates, ups = torch.cartesian_prod(sample, sample).T
        values = {gate: gates, up: ups}
        for step in steps:
            target: Any = step.target
            arguments: Any = torch.fx.map_arg(step.args, values.__getitem__)
            values[step] = arguments[0] if target is _CAST else target(*arguments, **step.kwargs)
        gaps = {name: (values[steps[-1]] - known(gates) * ups).abs().max() for name, known in ACTIVATIONS.items()}
        return next((name for name, gap in gaps.items() if gap <= 1e-6), None)


def _before_views(node: Node, is_only_user: bool = False) -> Node:
    """Return the node behind any views that keep the rows. With `is_only_user`, stop at a view that others use too."""
    while _is_op(node, *_VIEWS) and _has_same_rows(_value(node.all_input_nodes[0]), _value(node)):
        if is_only_user and len(node.users) > 1:
            break
        node = node.all_input_nodes[0]
    return node


def _is_plain_sum(node: Node, x: Tensor) -> bool:
    """Return whether a node adds two tensors like `x`, with no factor and no broadcast."""
    is_sum = _is_op(node, aten.add) and not node.kwargs and len(node.all_input_nodes) == 2
    return is_sum and all(_has_same_rows(_value(each), x) for each in node.all_input_nodes)


def _has_same_rows(first: Any, second: Tensor) -> bool:
    """Return whether two tensors have one dtype, and differ in shape only by axes of length 1 in front."""
    if not isinstance(first, Tensor) or first.dtype != second.dtype or min(first.dim(), second.dim()) < 2:
        return False
    sizes = ((each.numel(), *each.shape[-2:]) for each in (first, second))
    return statically_known_true(sym_eq(*sizes))


def _are_graph_inputs(arguments: Any) -> bool:
    """Return whether all tensors among the arguments are inputs of the graph, and so exist before any of its steps."""
    nodes: list[Node] = []
    torch.fx.map_arg(arguments, nodes.append)
    return all(node.op == "placeholder" for node in nodes)


def _is_op(node: Node, *ops: Any) -> bool:
    """Return whether a node calls any overload of one of these ops."""
    return getattr(node.target, "overloadpacket", None) in ops


def _value(node: Node) -> Any:
    """Return the fake tensor that stands for a node's result."""
    return node.meta.get("val")


def _reshaped(node: Node, like: Node) -> Node:
    """Return the node, reshaped if need be to as many axes as `like` has. Only axes of length 1 come or go."""
    shape = _value(like).shape
    if _value(node).dim() == len(shape):
        return node
    leading_ones = [1] * (len(shape) - 2)
    return _call(aten.reshape.default, node, [*leading_ones, -1, int(shape[-1])])


def _call(target: Any, *arguments: Any) -> Node:
    """Insert a node that calls `target`, with the fake result that inductor needs, and return it."""
    node = arguments[0].graph.call_function(target, arguments)
    fake_arguments: Any = torch.fx.map_arg(arguments, _value)
    node.meta["val"] = target(*fake_arguments)
    return node
