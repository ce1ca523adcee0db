"""The rule for any module that can be traced: its graph is searched for linears, norms, MLPs, rotations and routers.

Those parts go to Pantile's operators, and the rest runs as it is written, with its children and their hooks.
"""

from __future__ import annotations

from collections.abc import Container, Set

import torch

from pantile.integrations.fusions import linears, mlps, norms, rotations, routers, sdpa, softmax_attention, source
from pantile.integrations.fusions.children import child_of, tensor_or_child
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import Linear, is_watched, odd_tensor, stock_class
from pantile.integrations.tracing import Untraceable, trace
from pantile.integrations.tracing.nodes import Graph, Node, ancestors

_MATCHERS = (
    linears.fuse,
    routers.fuse,
    norms.fuse,
    mlps.fuse_gated,
    mlps.fuse_plain,
    norms.fuse_sum,
    rotations.fuse,
    sdpa.fuse,
    softmax_attention.fuse,
)
_NAMED_FIRST = ("attention", "silu_mul", "gelu_mul", "rms_norm", "layer_norm", "route")
_IDLE = (torch.nn.Dropout, torch.nn.Identity)
# What a module may do between its children, and not be worth a line in the report.
_PLUMBING = frozenset(
    "assert call getitem getattr size add iadd view reshape flatten transpose to float type_as dropout".split()  # noqa: SIM905
)


def _fusions(graph: Graph, module: torch.nn.Module, kept: Container[torch.nn.Module]) -> list[Fusion]:
    """From the output back, so that each is the largest that its nodes are part of."""
    found: list[Fusion] = []
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        for matcher in _MATCHERS if node.varies and node not in taken else ():
            fusion = matcher(node, graph, module)
            own = None if fusion is None else source.region(graph, fusion)
            if fusion is None or own is None or any(child_of(module, each) in kept for each in own):
                continue
            if taken.isdisjoint(own):
                found.append(fusion)
                taken.update(own)
                break
    return [*routers.fuse_logits(found, graph, module, taken), *found]


def _why_not(graph: Graph, module: torch.nn.Module) -> str | None:
    """For a module that does more than call its children, or that looks like an MLP."""
    calls = {node: child for node in graph.nodes if (child := child_of(module, node)) is not None}
    for node, child in calls.items():
        is_function = next(child.children(), None) is None and all(each.ndim < 2 for each in child.parameters())
        is_linear = [calls.get(each) for each in node.inputs if isinstance(calls.get(each), torch.nn.Linear)]
        if is_function and is_linear and not isinstance(child, _IDLE) and "Norm" not in type(child).__name__:
            if is_watched(child) or is_watched(is_linear[0]):  # type: ignore[arg-type]
                return "its activation, or the linear before it, has hooks"
            return f"its activation, {type(child).__name__}, is unknown"
    if calls and all(node.op in _PLUMBING for node in graph.nodes):
        return None
    return f"no rule for {stock_class(module).__name__}"


def rule(module: torch.nn.Module, kept: Container[torch.nn.Module], redirected: Set[str | None]) -> Decision:
    """The children in `kept` are still called. `redirected` has the operators that the module's functions go to."""
    if not redirected <= {"attention", "rope"}:  # a trace goes through functions, and no matcher knows the others
        return None
    cls = stock_class(module)
    if cls.forward is torch.nn.Module.forward:
        return None
    try:
        paths = [(graph, _fusions(graph, module, kept)) for graph in map(routers.prepared, trace(module))]
    except Untraceable as error:
        if _is_leaf(module) and cls.__module__.startswith("torch.nn."):
            return f"no rule for {cls.__name__}"
        computes = any(isinstance(each, torch.nn.Linear) for each in module.children())
        return (
            f"{cls.__name__} cannot be traced: {error}" if not redirected and (computes or _is_leaf(module)) else None
        )
    fusions = [each for _, found in paths for each in found]
    found, is_by_hand = {each.operator for each in fusions}, any(map(softmax_attention.made, fusions))
    if redirected and not (found > redirected or (found == redirected and is_by_hand)):
        return None
    if not fusions:
        return _why_not(paths[0][0], module)
    for node in ancestors([each.call for each in fusions]):
        if torch.is_tensor(tensor := tensor_or_child(module, node)) and (reason := odd_tensor(tensor)):
            return reason
    if any(each.dtype is torch.float64 for each in module.parameters()):
        return "float64 weights"
    if cls.forward is torch.nn.Linear.forward and found == {"linear"}:
        return Match("linear", Linear)
    operators = [each.operator for each in fusions]
    order = _NAMED_FIRST[::-1] if _is_leaf(module) else _NAMED_FIRST
    operator = next((each for each in order if each in operators), operators[-1])
    rewrite = source.write(innermost(cls.forward), [each for each in paths if each[1]])
    return Match(operator, rewrite, fuses=tuple(name for each in fusions for name in each.fuses))


def _is_leaf(module: torch.nn.Module) -> bool:
    return next(module.children(), None) is None
