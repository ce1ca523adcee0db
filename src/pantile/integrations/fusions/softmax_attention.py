"""Recognises attention that is written out: `softmax(scale * q @ k.T, under a mask) @ v`."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch

from pantile.integrations import huggingface, probing
from pantile.integrations.fusions import layouts
from pantile.integrations.fusions.casts import uncast
from pantile.integrations.fusions.children import child_of, has_no_global_hooks, is_still
from pantile.integrations.fusions.source import Fusion, region
from pantile.integrations.replacements import takes
from pantile.integrations.tracing.nodes import Graph, Node, ancestors, apply, attribute, evaluate
from pantile.nn.functional import scaled_dot_product_attention


class Scores(NamedTuple):
    """`q @ keys * scale`, which is -inf where `hidden`, plus `bias`."""

    q: Node
    keys: Node
    scale: Any = 1.0
    hidden: Node | None = None
    bias: Node | None = None


def _is_product(node: Any) -> bool:
    return isinstance(node, Node) and node.op in ("matmul", "bmm") and len(node.inputs) == 2 and not node.kwargs


def _is_number(value: Any) -> bool:
    """A constant, or arithmetic on sizes."""
    if not isinstance(value, Node):
        return type(value) in (int, float)
    if value.op == "size" or (value.op == "getitem" and getattr(value.args[0], "args", ())[1:] == ("shape",)):
        return True
    return getattr(value.function, "__module__", None) == "_operator" and all(map(_is_number, value.args))


def _scores(node: Any) -> Scores | None:
    node = uncast(node)
    if _is_product(node):
        return Scores(*node.args)
    if not isinstance(node, Node) or node.kwargs or node.op not in ("mul", "div", "add", "masked_fill"):
        return None
    for inner, other in (node.args[:2], node.args[1::-1])[: 2 if node.op in ("mul", "add") else 1]:
        found = _scores(inner)
        if found is None or found.bias is not None:
            continue
        if node.op in ("mul", "div") and _is_number(other):
            return found._replace(
                scale=apply(operator.mul if node.op == "mul" else operator.truediv, found.scale, other)
            )
        if node.op == "add" and isinstance(other, Node) and found.hidden is None:
            return found._replace(bias=other)
        if node.op == "masked_fill" and node.args[2] == -math.inf and found.hidden is None:
            return found._replace(hidden=other)
    return None


def _dropped(node: Any, module: torch.nn.Module) -> tuple[Any, Any, tuple[Node, ...]]:
    """What goes into a dropout, its rate, and the guards on the child that it is."""
    if isinstance(node, Node) and node.op == "dropout" and type(rate := node.given(1, "p")) in (int, float):
        training = node.given(2, "training", node.kwargs.get("train"))
        return (uncast(node.args[0]), rate * training, ()) if type(training) is bool else (node, 0.0, ())
    known = torch.nn.Dropout, torch.nn.Dropout.forward
    if isinstance(node, Node) and len(node.args) == 2 and is_still(child_of(module, node), *known):
        rate = apply(operator.mul, attribute(node.args[0], "p"), attribute(node.args[0], "training"))
        return uncast(node.args[1]), rate, (apply(is_still, node.args[0], *known),)
    return node, 0.0, ()


def _is_confirmed(weights: Node, scores: Scores) -> bool:
    for size in probing.SCALES[:3]:
        q, keys, bias = probing.values(2, 3, 5, 8, scale=size), probing.values(2, 3, 8, 6), probing.values(5, 6)
        known: dict[Any, Any] = {scores.q: q, scores.keys: keys, scores.bias: bias, scores.hidden: bias > 1}
        sizes = [each for each in ancestors(scores.scale) if each.op in ("size", "getitem") and _is_number(each)]
        known |= dict.fromkeys(sizes, 8)
        try:
            found, expected = evaluate(weights, known), q @ keys * evaluate(scores.scale, known)
        except probing.ERRORS:
            return False
        expected = expected if scores.bias is None else expected + bias
        expected = expected if scores.hidden is None else expected.masked_fill(bias > 1, -math.inf)
        if not probing.agree(found, expected.softmax(-1), 1e-4):
            return False
    return True


def attend(q: Any, keys: Any, v: Any, scale: Any, hidden: Any, bias: Any, rate: float, is_seen: bool) -> Any:
    if not all(isinstance(x, torch.Tensor) and takes(x) and x.ndim == q.ndim > 2 for x in (q, keys, v)):
        return None
    is_served = huggingface.takes_heads(q.shape[-1]) and huggingface.takes_heads(v.shape[-1]) and scale > 0
    if not is_served:
        return None
    mask, scores = bias if hidden is None else ~hidden, (*q.shape[:-1], keys.shape[-1])
    if bias is not None and not (isinstance(bias, torch.Tensor) and takes(bias) and not bias.requires_grad):
        return None
    if mask is not None and (
        mask.ndim > q.ndim or any(a != 1 and a != b for a, b in zip(mask.shape[::-1], scores[::-1]))
    ):
        return None
    is_alike = q.dtype is keys.dtype is v.dtype or torch.is_autocast_enabled(q.device.type)
    heads = [x if is_alike else x.float() for x in (q, keys.mT, v)]
    y = scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, float(rate), scale=float(scale))
    y = y.contiguous() if is_seen else y
    return y if is_alike else y.to(v.dtype)


def made(fusion: Fusion) -> bool:
    return fusion.call.function is attend


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    weights, rate, guards = _dropped(uncast(node.args[0]), module) if _is_product(node) else (None, 0.0, ())
    if not isinstance(weights, Node) or weights.op != "softmax" or weights.given(1, "dim") != -1:
        return None
    scores = _scores(weights.args[0])
    if scores is None or weights.kwargs.get("dtype") not in (None, torch.float32) or not _is_confirmed(weights, scores):
        return None
    call = apply(attend, scores.q, scores.keys, node.args[1], *scores[2:], rate, layouts.is_seen(node, graph, module))
    fuses = tuple(".".join(each.args[0].path) for each in guards)
    fusion = Fusion("attention", (node,), call, (*guards, apply(has_no_global_hooks)) if guards else (), fuses)
    return fusion if weights in (region(graph, fusion) or ()) else None  # weights that it returns must be those it used
