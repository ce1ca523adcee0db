"""Recognises activation functions, however they are written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import pantile as pt
from pantile.integrations import probing
from pantile.integrations.fusions.casts import is_cast, uncast
from pantile.integrations.fusions.children import child_of, whole_graph
from pantile.integrations.tracing.nodes import SELF, Node, ancestors, evaluate, outline, substituted

FORMULAS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
# None has a threshold that the probe could miss.
_SMOOTH = frozenset("add sub mul div neg pow square exp erf tanh sigmoid silu gelu relu".split())  # noqa: SIM905
_DEEPEST = 9
_found: dict[str, str | None] = {}


@pt.function
def _relu2(x: pt.Tile) -> pt.Tile:
    return pt.where(x <= 0, 0.0, x * x)


@pt.function
def _quick_gelu(x: pt.Tile) -> pt.Tile:
    return x * pt.sigmoid(1.702 * x)


def for_operators(name: str) -> Any:
    """As `ops.linear` takes it."""
    return _relu2 if name == "relu2" else _quick_gelu if name == "quick_gelu" else name


class Activation(NamedTuple):
    """One of `FORMULAS`, applied to x.

    Attributes:
        writes: Whether the stock code overwrites x.
        guards: What must hold of the child that computes it, if one does.
        fuses: That child's name.
    """

    name: str
    x: Node
    writes: bool
    guards: tuple[Node, ...] = ()
    fuses: tuple[str, ...] = ()


def recognise(node: Any, module: torch.nn.Module | None = None) -> Activation | None:
    """The activation that a node is the result of. With the traced module, it looks into a child that is called."""
    node = uncast(node)
    if not isinstance(node, Node):
        return None
    if node.op != "call":
        return _written_out(node)
    child = None if module is None or len(node.inputs) != 2 or node.kwargs else child_of(module, node)
    graph = None if child is None else whole_graph(child, node.args[0])
    found = None if graph is None else _written_out(uncast(graph.output))
    if graph is None or found is None or found.x is not graph.arguments[0]:
        return None
    return found._replace(x=uncast(node.args[1]), guards=graph.guards, fuses=(".".join(node.args[0].path),))


def of_module(module: torch.nn.Module) -> str | None:
    """The activation that a module computes."""
    found = recognise(Node("call", (SELF, Node("argument", ("x",)))), module)
    return None if found is None else found.name


def _written_out(node: Any) -> Activation | None:
    """Its input is the farthest value that it is a known function of."""
    if not isinstance(node, Node) or node.op not in _SMOOTH:
        return None
    for x in _bases(node)[:0:-1]:
        plain = _without_casts(node, x)
        key = outline(plain, (x,))
        if key not in _found:
            _found[key] = _probe(plain, x)
        if name := _found[key]:
            return Activation(name, x, any(each.writes for each in ancestors(node, (x,))))
    return None


def _bases(node: Node, depth: int = _DEEPEST) -> list[Node]:
    """The values that this one is an elementwise function of, each by itself, from itself outward."""
    operands = dict.fromkeys(uncast(each) for each in node.inputs)
    has_tuple = any(isinstance(each, tuple | list) for each in node.args)  # as in a sum of shapes
    if node.op not in _SMOOTH or not operands or has_tuple or not depth:
        return [node]
    first, *others = (_bases(each, depth - 1) for each in operands)
    return [node, *(each for each in first if all(each in other for other in others))]


def _without_casts(node: Node, x: Node) -> Any:
    while casts := [each for each in ancestors(node, (x,)) if is_cast(each)]:
        node = substituted(node, {x: x, casts[0]: casts[0].args[0]})
    return node


def _probe(node: Node, x: Node) -> str | None:
    points = torch.cat([probing.values(64, scale=scale, dtype=torch.float64) for scale in (*probing.SCALES, 3, 1e30)])
    try:
        found = evaluate(node, {x: points.clone()})
    except probing.ERRORS:
        return None
    for name, formula in FORMULAS.items():
        expected = formula(points)
        if ((found - expected).abs() <= 1e-7 * torch.maximum(expected.abs(), points.abs().clamp(max=1))).all():
            return name
    return None
