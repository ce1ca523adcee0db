"""The order of a result's axes in memory, which must be the stock one wherever a later `view` could see it."""

from __future__ import annotations

import torch

from pantile.integrations.fusions.casts import is_cast
from pantile.integrations.fusions.children import child_of
from pantile.integrations.tracing.nodes import Graph, Node, nodes_in

_BLIND = ("contiguous", "reshape", "flatten", "matmul", "bmm", "scaled_dot_product_attention", "size")
_PASSING = ("transpose", "permute", "getattr", "mul", "div")


def is_seen(node: Node, graph: Graph, module: torch.nn.Module) -> bool:
    """Whether anything might depend on this value's strides."""
    carriers = {node}
    for each in graph.nodes:
        is_blind = each.op in _BLIND or isinstance(child_of(module, each), torch.nn.Linear)
        if is_blind or carriers.isdisjoint(each.inputs) or (each.op == "getattr" and each.args[1] not in ("T", "mT")):
            continue
        if not (each.op in _PASSING or is_cast(each)):
            return True
        carriers.add(each)
    return not carriers.isdisjoint(nodes_in(graph.output))
