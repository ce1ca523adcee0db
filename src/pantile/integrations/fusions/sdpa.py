"""The rule for modules that call PyTorch's `scaled_dot_product_attention` themselves."""

from __future__ import annotations

from typing import Any

import torch

from pantile.integrations import huggingface
from pantile.integrations.fusions import layouts
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.matches import Decision, Match
from pantile.integrations.replacements import is_ordered, takes
from pantile.integrations.tracing.nodes import Graph, Node, apply
from pantile.nn.functional import scaled_dot_product_attention


def rule(function: Any, module: Any) -> Decision:
    if function is not torch._C._nn.scaled_dot_product_attention:
        return None
    return huggingface.odd_attention(module) or Match("attention", _attend)


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    """The same, in a `forward` that is written again for its other parts."""
    if not isinstance(rule(node.function, module), Match):
        return None
    attend = _attend if layouts.is_seen(node, graph, module) else _attend_in_any_order
    return Fusion("attention", (node,), apply(attend, node.function, *node.args, **node.kwargs))


def _attend(original: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch lays out its result as the query is laid out."""
    y = _attend_in_any_order(original, *args, **kwargs)
    return y.contiguous() if not y.is_nested and is_ordered(args[0] if args else kwargs["query"]) else y


def _attend_in_any_order(original: Any, *args: Any, **kwargs: Any) -> Any:
    return (scaled_dot_product_attention if _is_served(*args, **kwargs) else original)(*args, **kwargs)


def _is_served(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **others: Any,
) -> bool:
    """What a mask means together with `is_causal` depends on PyTorch's choice of kernel."""
    known = all(name in ("scale", "enable_gqa") for name in others) and not (is_causal and attn_mask is not None)
    return known and all(takes(x) and huggingface.takes_heads(x.shape[-1]) for x in (query, key, value))
