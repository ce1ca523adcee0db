"""Looks into a child that a graph calls, so that a fusion can do the child's work."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pantile.integrations.replacements import forward_is_stock, is_watched, stock_class
from pantile.integrations.tracing import Untraceable, trace
from pantile.integrations.tracing.nodes import SELF, Graph, Node, ancestors, apply, substituted


def tensor_or_child(module: torch.nn.Module, node: Any) -> Any:
    """The attribute that a node names, or None if it is not one."""
    return functools.reduce(getattr, node.path, module) if isinstance(node, Node) and node.path is not None else None


def child_of(module: torch.nn.Module, call: Node) -> torch.nn.Module | None:
    child = tensor_or_child(module, call.args[0]) if call.op == "call" else None
    return child if isinstance(child, torch.nn.Module) else None


def is_still(child: Any, cls: type, forward: Any) -> bool:
    """Whether calling it runs this `forward`, or a patched form of it, and nothing else."""
    is_alike = type(child) is cls or (type(child).__bases__[-1] is cls and getattr(child, "_stock", None) is cls)
    return is_alike and not is_watched(child) and cls.forward is forward  # type: ignore[attr-defined]


def has_no_global_hooks() -> bool:
    home = torch.nn.modules.module
    forward = home._global_forward_hooks or home._global_forward_pre_hooks
    return not (forward or home._global_backward_hooks or home._global_backward_pre_hooks)


def whole_graph(child: torch.nn.Module, name: Node) -> Graph | None:
    """The graph of a call with one tensor, in the parent's terms, if there is one and the call may be skipped."""
    cls = stock_class(child)
    if not (forward_is_stock(child, cls) and is_still(child, cls, cls.forward)) or hasattr(cls.forward, "__wrapped__"):
        return None
    if cls.__call__ is not torch.nn.Module.__call__ or cls._call_impl is not torch.nn.Module._call_impl:
        return None
    try:
        graph, *others = trace(child)
    except Untraceable:
        return None
    if others or len(graph.arguments) != 1 or any(guard.varies for guard in graph.guards):
        return None
    if not set(graph.nodes) <= set(ancestors(graph.output)):
        return None
    graph = Graph(*substituted(tuple(graph), {SELF: name}))
    return graph._replace(guards=(apply(has_no_global_hooks), apply(is_still, name, cls, cls.forward), *graph.guards))
