"""Recognises a rotation that is written out in a `forward`, or in a method or function that it calls."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from pantile.integrations.fusions import layouts
from pantile.integrations.fusions.casts import is_cast
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.rotary import probes
from pantile.integrations.rotary.forms import Form, Rotation
from pantile.integrations.tracing.nodes import (
    Graph,
    Node,
    ancestors,
    apply,
    evaluate,
    leaves,
    nodes_in,
    outline,
    substituted,
)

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


def _origins(node: Node, depth: int = 8) -> list[Node]:
    """The values that this one only rearranges, from itself outward."""
    if not (node.op in _MOVES or is_cast(node)) or not _operands(node) or not depth:
        return [node]
    first, *others = (_origins(each, depth - 1) for each in _operands(node))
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

        bounds = [bound for each in ancestors(node, inputs) for bound in _bounds(each)]
        sizes = [size for size in (probes.SIZE, *(2 * each for each in bounds[:2])) if max([0, *bounds]) <= size <= 512]
        kinds = itertools.product(("element", "pair") if len(tables) == 2 else ("complex",), dict.fromkeys(sizes))
        found = (probes.find(function, Rotation(Form(kind), names, names, ()), _LAYOUTS, size) for kind, size in kinds)
        _found[key] = next(filter(None, found), None)
    return _found[key]


def _bounds(node: Node) -> list[Any]:
    """The numbers at which it cuts a head. A probe might not reach a cut along another axis, so that is infinite."""
    if node.op == "split":
        return [
            each if node.given(2, "dim") == -1 else math.inf for each in leaves(node.args[1:2]) if type(each) is int
        ]
    index = () if node.op != "getitem" else node.args[1] if type(node.args[1]) is tuple else node.args[1:]
    last = len(index) - 1 if len(index) > 3 or (index and index[0] is ...) else None
    cuts = [(at, x) for at, each in enumerate(index) if type(each) is slice for x in (each.start, each.stop)]
    return [abs(x) if at == last else math.inf for at, x in cuts if type(x) is int and abs(x) > 1]


def rotate(rotation: Rotation, x: Any, *tables: Any) -> Any:
    if not all(isinstance(each, torch.Tensor) and each.ndim <= 4 for each in (x, *tables)):
        return None
    return rotation.rotated([x, *(each[(None,) * (4 - each.ndim)] for each in tables)], ())


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    products = _products(node)
    for x, tables in _candidates(products) if len(products) in (1, 2, 4) and node.op != "mul" else ():
        for order in (tables, tables[::-1])[: len(tables)] if len(tables) == min(len(products), 2) else ():
            if rotation := _recognise(node, x, order):
                rotation = (
                    rotation if layouts.is_seen(node, graph, module) else dataclasses.replace(rotation, order=None)
                )
                return Fusion("rope", (node,), apply(rotate, rotation, x, *(group[0] for group in order)))
    return None
