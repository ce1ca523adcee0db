"""Recognises what lies between an MLP's linears: a gated activation, or a plain one."""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops
from pantile.integrations.fusions import activations, casts, linears
from pantile.integrations.fusions.children import child_of, whole_graph
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.replacements import is_ordered, odd_weights, takes
from pantile.integrations.tracing.nodes import Graph, Node, apply, nodes_in

_GATES = {"silu": "silu_mul", "gelu": "gelu_mul", "gelu_tanh": "gelu_mul"}


def gate(x: Any, up: Any, name: str, dtype: torch.dtype) -> Any:
    if not all(isinstance(each, torch.Tensor) and takes(each) for each in (x, up)) or x.shape != up.shape:
        return None
    if not (is_ordered(x) and is_ordered(up)):
        return None
    if x.dtype is not up.dtype or dtype is torch.float32:
        x, up = x.float(), up.float()
    if name == "silu":
        y = ops.silu_mul(x, up)
    else:
        y = ops.gelu_mul(x, up, approximate="tanh" if name == "gelu_tanh" else "none")
    return y if y.dtype is dtype else y.to(dtype)


def _is_scratch(x: Node, graph: Graph, module: torch.nn.Module) -> bool:
    """Whether it is a linear's result that is used once, so that nothing would see it overwritten."""
    uses = [*nodes_in(graph.output), *(each for node in graph.nodes for each in node.inputs)]
    return isinstance(child_of(module, x), torch.nn.Linear) and uses.count(x) == 1


def fuse_gated(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    """`activation(x) * up`."""
    product = casts.uncast(node)
    if product.op != "mul" or product.kwargs or not all(getattr(each, "varies", False) for each in product.args):
        return None
    for activated, other in (product.args, product.args[::-1]):
        found, up = activations.recognise(activated, module), casts.uncast(other)
        if found is not None and found.name in _GATES and (not found.writes or _is_scratch(found.x, graph, module)):
            sources = casts.sources(node, (found.x, up), casts.computed(node, (found.x, up)))
            call = apply(gate, found.x, up, found.name, casts.dtype_of(sources))
            return Fusion(_GATES[found.name], (node,), call, found.guards, found.fuses)
    return None


def fuse_plain(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    """`activation(linear(x))`, as one GEMM with an epilogue."""
    found = activations.recognise(node, module)
    if found is None or len(found.x.args) != 2 or found.x.kwargs or not isinstance(found.x.args[1], Node):
        return None
    child = child_of(module, found.x)
    inner = None if child is None or odd_weights(child) else whole_graph(child, found.x.args[0])
    affine = None if inner is None else linears.recognise(inner, module)
    sources = casts.sources(node, (found.x,), casts.computed(node, (found.x,)))
    if inner is None or affine is None or [each for each in sources if each != "autocast"] != [found.x]:
        return None
    call = apply(linears.linear, found.x.args[1], *affine, found.name)
    return Fusion(f"linear with {found.name}", (node,), call, (*found.guards, *inner.guards), found.fuses)
