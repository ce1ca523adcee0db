"""The rule for a block that sends every token through every expert, scaled by its router's score, as Llama 4's does.

All but k of a token's scores are 0, and an expert makes 0 of 0. So only the chosen ones need run.
"""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops
from pantile.integrations import experts, probing
from pantile.integrations.experts import forms, gates
from pantile.integrations.fusions import routers, source
from pantile.integrations.fusions.children import child_of, is_still
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import forward_is_stock, is_watched, odd_weights, stock_class, takes
from pantile.integrations.tracing import SELF, Graph, Node, Untraceable, trace
from pantile.integrations.tracing.nodes import ancestors, apply, attribute, evaluate, substituted

_PLUMBING = frozenset(
    "mul sum repeat expand view reshape flatten unsqueeze transpose t getitem getattr size *".split()  # noqa: SIM905
)


def _every_token(forward: Any, x: Any, ids: Any, weights: Any) -> Any:
    """The experts get one copy of the tokens each."""
    count = next(each for each in forward.__self__.parameters() if each.ndim == 3).shape[0]
    rows = forward(x.repeat(count, 1)).view(count, *x.shape)
    return (rows[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


def chosen_experts(child: Any, form: forms.ExpertsForm, x: Any, scores: Any, k: int) -> Any:
    if not (
        takes(x)
        and takes(scores)
        and x.ndim == scores.ndim == 2
        and x.dtype is torch.promote_types(x.dtype, scores.dtype)
    ):
        return None
    ids = ops.route(scores.detach(), k)[1]
    rows = (x[:, None] * scores.gather(1, ids.long())[..., None]).flatten(0, 1)
    y = experts.multiply(child, form, rows, ids.view(-1, 1), rows.new_ones(rows.shape[0], 1))
    return y if y is None or k == 1 else y.unflatten(0, (-1, k)).sum(1)


def is_only_recorded(router: Any, cls: Any, forward: Any) -> bool:
    """As `is_still`, but for the hooks with which transformers collects the logits."""
    hooks = router._forward_hooks.values()
    is_alike = stock_class(router) is cls and cls.forward is forward and "forward" not in router.__dict__
    return is_alike and all(getattr(each, "__module__", "").startswith("transformers.") for each in hooks)


def _sparse_scores(scores: Node, module: torch.nn.Module) -> tuple[Node, int, list[Node]] | None:
    """The router's call, its k and what must hold of it, if all but k of these are 0."""
    call = scores.args[0] if scores.op == "getitem" and isinstance(scores.args[1], int) else scores
    router = child_of(module, call) if isinstance(call, Node) and len(call.args) == 2 else None
    if router is None or not forward_is_stock(router, cls := stock_class(router)):
        return None
    graph, *others = map(routers.prepared, trace(router))
    output = graph.output if call is scores else graph.output[scores.args[1]] if type(graph.output) is tuple else None
    found = None if others or any(each.varies for each in graph.guards) else routers.recognise(output, graph, router)
    if found is None or not found.choice.dense:
        return None
    guards = substituted(list(graph.guards), {SELF: call.args[0]})
    return call, found.choice.k, [apply(is_only_recorded, call.args[0], cls, cls.forward), *guards]


def _is(node: Node, known: dict[Node, torch.Tensor], expected: torch.Tensor) -> bool:
    if not all(each.op in _PLUMBING for each in ancestors(node, known)):
        return False
    try:
        return probing.agree(evaluate(node, known), expected)
    except (RuntimeError, IndexError, TypeError):
        return False


def _fused(graph: Graph, call: Node, form: forms.ExpertsForm, module: Any) -> tuple[Graph, source.Fusion] | None:
    total = next((each for each in graph.nodes if each.op == "sum" and call in ancestors(each)), None)
    sources = [each for each in ancestors(call.args[1]) if each.op == "call"]
    results = [each for each in graph.nodes if each.op == "getitem" and each.args[0] in sources[-1:]] or sources[-1:]
    scores = next((each for each in results if each in ancestors(call.args[1])), None)
    if total is None or scores is None or (found := _sparse_scores(scores, module)) is None:
        return None
    (routing, k, guards), count = found, form.experts
    tokens, numbers, rows = (probing.values(*shape, scale=30) for shape in ((3, 5), (3, count), (3 * count, 5)))
    known = {routing.args[1]: tokens, scores: numbers}
    if not _is(call.args[1], known, (numbers.T[..., None] * tokens).flatten(0, 1)):
        return None
    if not _is(total, {**known, call: rows}, rows.view(count, 3, 5).sum(0)):
        return None
    # The sum moves up beside the experts, so that the fusion passes no other child.
    at, late = graph.nodes.index(call) + 1, ancestors(total, (*known, call))
    after = sorted(graph.nodes[at:], key=lambda each: each not in late)
    graph, child = graph._replace(nodes=(*graph.nodes[:at], *after)), call.args[0]
    cls = stock_class(child_of(module, call))
    fused = apply(chosen_experts, child, attribute(SELF, "_form"), routing.args[1], scores, k)
    guards.append(apply(is_still, child, cls, cls.forward))
    fusion = source.Fusion("moe", (total,), fused, tuple(guards), (".".join(routing.args[0].path),))
    return (graph, fusion) if call in (source.region(graph, fusion) or ()) else None


def _is_stack(module: torch.nn.Module) -> bool:
    """Whether it has two stacks of matrices that fit, no biases, and one argument."""
    layout = next(forms.layouts(module), None)
    return layout is not None and layout.w1_bias is layout.w2_bias is None and len(experts.parameters(module)) == 1


def rule(module: torch.nn.Module) -> Decision:
    stacks = [(name, each) for name, each in module.named_children() if _is_stack(each)]
    if len(stacks) != 1:
        return None
    ((name, child),) = stacks
    if is_watched(child) or not forward_is_stock(child, stock_class(child)):
        return "its experts have hooks"
    form = odd_weights(child) or forms.find(child, (_every_token,))
    if isinstance(form, str):
        return f"its experts are left: {form}"
    zero = torch.zeros((), device="cpu")
    if gates.evaluate(form.gate.formula, zero, zero) != 0:
        return "its experts do not make 0 of 0"
    try:
        graphs = trace(module)
        calls = [[each for each in graph.nodes if child_of(module, each) is child] for graph in graphs]
        paths = [_fused(graph, own[0], form, module) for graph, own in zip(graphs, calls) if len(own) == 1]
    except Untraceable as error:
        return f"{stock_class(module).__name__} cannot be traced: {error}"
    if not any(paths):
        return "it does not give its experts the tokens times their scores"
    rewrite = source.write(innermost(stock_class(module).forward), [(x[0], [x[1]]) for x in paths if x])
    relied_on = [each for path in paths if path for each in path[1].fuses]
    return Match("moe", rewrite, form, (*relied_on, *(each for each, _ in child.named_modules(prefix=name))))
