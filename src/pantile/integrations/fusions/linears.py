"""Recognises linears, whichever way round they keep their weights."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import probing
from pantile.integrations.fusions import activations
from pantile.integrations.fusions.children import tensor_or_child
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.gemms import is_ours
from pantile.integrations.replacements import fit
from pantile.integrations.tracing.nodes import Graph, Node, ancestors, apply, evaluate, is_shape, outline

_GEMMS = ("linear", "matmul", "addmm")
_OTHERS = ("add", "view", "reshape", "size", "getitem", "getattr", "t", "transpose", "*")
_ROWS = ((2, 3), (), (3,), (1, 1), (2, 3, 1), (2, 3, 2))
_found: dict[Any, bool | None] = {}


class Affine(NamedTuple):
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`. If the code `adds` the bias, that may widen."""

    weight: Node
    bias: Node | None
    transposed: bool
    adds: bool


def recognise(graph: Graph, module: torch.nn.Module) -> Affine | None:
    """The linear that a whole graph is."""
    gemms = [each for each in graph.nodes if each.op not in _OTHERS]
    if len(graph.arguments) != 1 or len(gemms) != 1 or gemms[0].op not in _GEMMS or graph.output is not graph.nodes[-1]:
        return None
    if any(each.op == "getitem" and not is_shape(each.args[0]) for each in graph.nodes):  # a probe may fit in a slice
        return None
    named = {each: tensor_or_child(module, each) for each in ancestors(graph.output) if each.path is not None}
    tensors = sorted((each for each, x in named.items() if torch.is_tensor(x)), key=lambda each: -named[each].ndim)
    tensors = [each for each in tensors if each.args[0] not in tensors]
    if [named[each].ndim for each in tensors] not in ([2], [2, 1]):
        return None
    key = outline(graph.output, (*graph.arguments, *tensors)), named[tensors[0]].shape
    if key not in _found:
        _found[key] = next((each for each in (False, True) if _agrees(graph, tensors, key[1], each)), None)
    adds = any(each.op == "add" and gemms[0] in ancestors(each) for each in graph.nodes)
    return None if (transposed := _found[key]) is None else Affine(tensors[0], (*tensors, None)[1], transposed, adds)


def _agrees(graph: Graph, tensors: list[Node], shape: torch.Size, transposed: bool) -> bool:
    """The code may name the number of outputs, so that is tried too. The number of inputs is always small."""
    for size in (5, shape[transposed]):
        verdicts = []
        for rows, scale in itertools.product(_ROWS, (1e4, 1e-6)):
            x, weight, bias = (probing.values(*each, scale=scale) for each in ((*rows, 4), (size, 4), (size,)))
            known = dict(zip((*graph.arguments, *tensors), (x, weight.T if transposed else weight, scale * bias)))
            expected = x @ weight.T + (scale * bias if len(tensors) > 1 else 0)
            with contextlib.suppress(*probing.ERRORS):
                verdicts.append(probing.agree(evaluate(graph.output, known), expected))
        if verdicts:
            return all(verdicts)
    return False


def linear(x: Any, weight: Any, bias: Any, transposed: bool, adds: bool = False, activation: str | None = None) -> Any:
    if not (isinstance(x, torch.Tensor) and fit(weight, x) and is_ours(x) and weight.ndim == 2):
        return None
    weight = weight.T if transposed else weight
    if x.shape[-1:] != weight.shape[1:] or not (bias is None or (fit(bias, x) and bias.shape == weight.shape[:1])):
        return None
    if adds and (bias.dtype is not x.dtype or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")):
        return None
    function = None if activation is None else activations.for_operators(activation)
    return ops.linear(x, weight, bias, activation=function)


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    found = recognise(graph, module) if node is graph.output else None
    return None if found is None else Fusion("linear", (node,), apply(linear, graph.arguments[0], *found))
