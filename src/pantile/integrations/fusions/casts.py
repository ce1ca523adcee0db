"""Casts, which a match looks through, and the dtypes that they leave."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch

from pantile.integrations.tracing.nodes import Node, apply, attribute

# Under autocast on a GPU, these give float32.
_WIDENED = ("layer_norm", "rms_norm", "pow", "square", "rsqrt", "reciprocal")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _target(node: Any) -> Any:
    """What a cast takes its dtype from: float32, or another tensor. None for any other node, since it may round."""
    if not isinstance(node, Node) or node.op not in ("float", "to", "type", "type_as"):
        return None
    if node.op == "float" or len(node.args) + len(node.kwargs) != 2:
        return torch.float32 if node.op == "float" else None
    given = node.given(1, "dtype")
    if isinstance(given, Node) and node.op != "type_as":
        return given.args[0] if given.op == "getattr" and given.args[1] == "dtype" else None
    return given if isinstance(given, Node) or given is torch.float32 else None


def is_cast(node: Any) -> bool:
    return _target(node) is not None


def lenders(nodes: Sequence[Node]) -> list[Node]:
    """The other tensors whose dtypes these nodes cast to."""
    return [x for x in dict.fromkeys(map(_target, nodes)) if isinstance(x, Node) and x not in nodes]


def only_round(*given: Any) -> bool:
    """Whether casts to the dtypes of these tensors can be looked through. One to integers or to FP8 quantises."""
    return all(isinstance(x, torch.Tensor) and x.dtype in _FLOATS for x in given)


def uncast(node: Any) -> Any:
    return uncast(node.args[0]) if is_cast(node) else node


def same(a: Any, b: Any) -> bool:
    """Whether two values are equal but for their rounding."""
    a, b = uncast(a), uncast(b)
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return not isinstance(a, Node) and not isinstance(b, Node) and a == b
    alike = a.op == b.op and a.op in ("sub", "mean") and len(a.args) == len(b.args) and a.kwargs == b.kwargs
    return a is b or (alike and all(map(same, a.args, b.args)))


def autocast_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype


def sources(node: Any, inputs: Container[Node], region: Container[Node]) -> list[Any]:
    """Dtypes and tensors, whose promoted dtype is that of a value computed element by element from `inputs`."""
    if not isinstance(node, Node) or node in inputs or node not in region:
        return [node] if isinstance(node, Node | torch.dtype) else []
    if is_cast(node):
        return sources(_target(node), inputs, region)
    operands = node.args[:1] if node.op in ("layer_norm", "rms_norm", "mean", "var", "call") else node.args
    found = [x for each in (node.args[1:] if node.op == "call" else operands) for x in sources(each, inputs, region)]
    return list(dict.fromkeys([*found, "autocast"] if node.op in _WIDENED else found))


def dtype_of(found: list[Any], x: Node | None = None) -> Any:
    """The expression for it. Given the input x, it follows autocast too."""
    dtypes = [attribute(each, "dtype") if isinstance(each, Node) else each for each in found if each != "autocast"]
    if x is not None and "autocast" in found:
        dtypes.append(apply(autocast_dtype, x))
    return functools.reduce(functools.partial(apply, torch.promote_types), dtypes)


def computed(output: Node, inputs: Container[Node]) -> set[Node]:
    """The nodes whose values lead from the inputs to an output. Those that lend only a dtype or a shape are not."""
    if output in inputs or output.op in ("getattr", "getitem", "size", "argument", "self"):
        return set()
    operands = output.inputs[:1] if is_cast(output) else output.inputs
    return {output}.union(*(computed(each, inputs) for each in operands))
