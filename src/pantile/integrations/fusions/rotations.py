"""Recognises a rotation that is written out in a `forward`, or in a method or function that it calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pantile.integrations.fusions.casts import is_cast
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.rotary import probes
from pantile.integrations.rotary.forms import Form, Rotation
from pantile.integrations.tracing.nodes import Graph, Node, ancestors, apply, evaluate, nodes_in, outline, substituted

_JOINS = ("add", "sub", "cat", "concat", "stack", "flatten", "reshape", "view", "view_as", "view_as_real")
_MOVES = (*_JOINS[2:], "getitem", "chunk", "split", "unbind", "unflatten", "neg", "contiguous", "view_as_complex")
_LAYOUTS = ((4, 4, (), -3), (4, 4, (), -2))
_found: dict[str, Rotation | None] = {}


def _operands(node: Node) -> list[Node]:
    """The tensors that it takes its values from."""
    return list(nodes_in(node.args if node.op in ("add", "sub", "mul") else node.args[:1]))


def _products(node: Node, depth: int = 6) -> list[Node]:
    """The products that a value is joined from. Anything else that it is joined from makes the list empty."""
    if node.op == "mul":
        return [node] if len(_operands(node)) == 2 else []
    parts = (
        [_products(each, depth - 1) for each in _operands(node)]
        if depth and (node.op in _JOINS or is_cast(node))
        else []
    )
    return [each for part in parts for each in part] if all(parts) else []


def _origins(node: Node) -> list[Node]:
    """The values that this one only rearranges, from itself outward."""
    if not (node.op in _MOVES or is_cast(node)) or not _operands(node):
        return [node]
    first, *others = map(_origins, _operands(node))
    return [node, *(each for each in first if all(each in other for other in others))]


def _candidates(products: list[Node]) -> Iterator[tuple[Node, list[list[Node]]]]:
    """The heads, and the other factors in groups that are computed alike."""
    for x in (each for side in _operands(products[0]) for each in _origins(side)[::-1] if each.varies):
        others = [[each for each in _operands(product) if x not in _origins(each)] for product in products]
        if all(len(each) == 1 for each in others):
            groups: dict[Any, list[Node]] = {}
            for (table,) in others:
                is_view = table.op in ("getitem", "unsqueeze", "view", "to")  # which the code may have written twice
                key = (table.inputs, outline(table, table.inputs)) if is_view else table
                groups.setdefault(key, []).append(table)
            yield x, list(groups.values())


def _recognise(node: Node, x: Node, tables: list[list[Node]]) -> Rotation | None:
    node = substituted(node, {x: x} | {each: group[0] for group in tables for each in group})
    inputs = (x, *(group[0] for group in tables))
    if (key := outline(node, inputs)) not in _found:
        names = ("x", "cos", "sin")[: len(inputs)]

        def function(**given: Any) -> Any:
            return evaluate(node, dict(zip(inputs, (given[name] for name in names))))

        slices = [part for each in ancestors(node, inputs) if each.op == "getitem" for part in _slices(each.args[1])]
        named = [2 * each.stop for each in slices if type(each.stop) is int and 1 < each.stop <= 256]
        kinds = itertools.product(("element", "pair") if len(tables) == 2 else ("complex",), (probes.SIZE, *named[:2]))
        found = (probes.find(function, Rotation(Form(kind), names, names, ()), _LAYOUTS, size) for kind, size in kinds)
        _found[key] = next(filter(None, found), None)
    return _found[key]


def _slices(index: Any) -> list[slice]:
    return [each for each in (index if type(index) is tuple else [index]) if type(each) is slice]


def rotate(rotation: Rotation, x: Any, *tables: Any) -> Any:
    if not all(isinstance(each, torch.Tensor) and each.ndim <= 4 for each in (x, *tables)):
        return None
    return rotation.rotated([x, *(each[(None,) * (4 - each.ndim)] for each in tables)], ())


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    products = _products(node)
    for x, tables in _candidates(products) if len(products) in (1, 2, 4) and node.op != "mul" else ():
        for order in (tables, tables[::-1])[: len(tables)] if len(tables) <= 2 else ():
            if rotation := _recognise(node, x, order):
                return Fusion("rope", (node,), apply(rotate, rotation, x, *(group[0] for group in order)))
    return None
