"""Recognises a router's choice of experts: what lies between its logits and its weights and ids.

What comes before the logits, and any scaling of the weights, runs as it is written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import probing
from pantile.integrations.fusions import casts, linears
from pantile.integrations.fusions.children import tensor_or_child
from pantile.integrations.fusions.source import Fusion, region
from pantile.integrations.replacements import fit, takes
from pantile.integrations.tracing.nodes import Graph, Node, ancestors, apply, evaluate, outline, substituted
from pantile.ops.routing import MOST_EXPERTS

_SCORINGS = ("softmax", "sigmoid")
_SHAPING = ("view", "reshape", "expand", "unflatten")
# None has a threshold that the probe could miss, or changes a gradient.
_KNOWN = frozenset(
    """* add amax bool contiguous div div_ flatten float full_like gather getitem iadd idiv invert masked_fill
    masked_fill_ max mul norm scatter scatter_ size sum to topk type type_as unsqueeze zeros_like""".split()  # noqa: SIM905
).union(_SCORINGS, _SHAPING)
_PROPERTIES = ("shape", "dtype", "device")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The spread and the mean of the logits, and the spread of the bias. Low logits show an epsilon in a sum of scores.
_PROBES = ((1.0, 0.0, 0.1), (3.0, 0.0, 3.0), (0.01, 0.0, 1e-3), (1.0, -12.0, 1e-6), (1.0, -60.0, 1.0), (1e4, 0.0, 30.0))
_found: dict[Any, Choice | None] = {}


class Choice(NamedTuple):
    """The arguments of `ops.route`, and the form of the results.

    Attributes:
        by_two: Whether a group is worth its two best scores, and not its best.
        dense: Whether there is a weight for every expert, which is 0 unless it was chosen.
        experts: Their number, if the code names it.
        ranks: Those of the logits that the code is right for.
        dtypes: That of the weights, for float32, bfloat16 and float16 logits.
        widens: Whether autocast makes it float32 on a GPU.
    """

    k: int
    scoring: str
    renormalize: bool
    groups: int | None
    top_groups: int | None
    by_two: bool
    dense: bool = False
    experts: int | None = None
    ranks: tuple[int, ...] = (2,)
    dtypes: tuple[torch.dtype, ...] = ()
    widens: bool = False


class Routing(NamedTuple):
    choice: Choice
    logits: Node
    bias: Node | None
    top: Node
    ids: Node


def route(logits: Any, bias: Any, with_ids: bool, fields: tuple[Any, ...]) -> Any:
    k, scoring, renormalize, groups, top_groups, by_two, dense, experts, ranks, dtypes, widens = fields
    if not (torch.is_tensor(logits) and takes(logits) and logits.ndim in ranks):
        return None
    count = logits.shape[-1]
    if not k <= count <= MOST_EXPERTS or count != (experts or count):
        return None
    if bias is not None and not (torch.is_tensor(bias) and fit(bias, logits) and bias.shape == (count,)):
        return None
    bias = bias.detach() if bias is not None else logits.new_zeros(count) if by_two else None
    how = {"scoring": scoring, "renormalize": renormalize, "groups": groups, "top_groups": top_groups}
    weights, ids = ops.route(logits, k, bias=bias, **how)
    dtype = dtypes[_DTYPES.index(logits.dtype)]
    dtype = torch.promote_types(dtype, casts.autocast_dtype(logits)) if widens else dtype
    weights, ids = weights if dtype is torch.float32 else weights.to(dtype), ids.long()
    if dense:
        weights = weights.new_zeros(logits.shape).scatter(-1, ids, weights)
    return (weights, ids) if with_ids else weights


def prepared(graph: Graph) -> Graph:
    """A graph that may route, with its dependencies plain to see.

    What reads a tensor after a method has written it reads that method's result. Each result of `topk` is taken once,
    and only if it is used.
    """
    if not any(each.op == "topk" for each in graph.nodes):
        return graph
    for position in range(len(graph.nodes)):
        node, earlier = graph.nodes[position], graph.nodes[: position + 1]
        if node.op.endswith("_") and node.function is None and node.args[0] in earlier:
            change = {node.args[0]: node}
        elif _is_result(node) and (first := next(x for x in earlier if _is_result(x) and x.args == node.args)) != node:
            change = {node: first}
        else:
            continue
        kept = {each: each for each in (*ancestors(earlier), *graph.arguments)}
        later, output = substituted((graph.nodes[position + 1 :], graph.output), kept | change)
        graph = graph._replace(nodes=(*earlier, *later), output=output)
    used = set(ancestors([graph.output, *(each.inputs for each in graph.nodes)]))
    return graph._replace(nodes=tuple(each for each in graph.nodes if each in used or not _is_result(each)))


def _is_result(node: Node) -> bool:
    return node.op == "getitem" and getattr(node.args[0], "op", None) == "topk"


def _expected(choice: Choice, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Each expert's weight, as `ops.route` gives it."""
    scores = logits.softmax(-1) if choice.scoring == "softmax" else logits.sigmoid()
    keys = scores + bias if bias is not None else scores if choice.by_two else logits
    if choice.groups is not None and choice.top_groups is not None:
        keys = keys.view(*keys.shape[:-1], choice.groups, -1)
        worth = keys.topk(min(1 + choice.by_two, keys.shape[-1])).values.sum(-1)
        allowed = torch.zeros_like(worth, dtype=torch.bool).scatter(-1, worth.topk(choice.top_groups).indices, True)
        keys = keys.masked_fill(~allowed[..., None], -math.inf).flatten(-2)
    chosen = torch.zeros_like(keys, dtype=torch.bool).scatter(-1, keys.topk(choice.k).indices, True)
    if choice.renormalize and choice.scoring == "softmax":
        return logits.masked_fill(~chosen, -math.inf).softmax(-1)
    scores = scores * chosen
    return scores / (scores.sum(-1, keepdim=True) + 1e-20) if choice.renormalize else scores


class _Part(NamedTuple):
    """The nodes from the logits and the bias to the weights and the ids, in the order in which they run."""

    steps: list[Node]
    weights: Node
    ids: Node
    logits: Node
    bias: Node | None

    def run(self, logits: torch.Tensor, bias: torch.Tensor) -> Any:
        known: dict[Any, Any] = {self.logits: logits.clone(), self.bias: bias.clone()}
        return evaluate([*self.steps, self.weights, self.ids], known)[-2:]

    def agrees(self, choice: Choice, count: int, rows: tuple[int, ...] = (64,)) -> bool:
        """Where scores round to the same value the choice is free, so those probes compare sorted weights."""
        for spread, mean, bias_spread in _PROBES:
            logits, bias = probing.values(*rows, count, scale=spread) + mean, probing.values(count, scale=bias_spread)
            expected = _expected(choice, logits, None if self.bias is None else bias)
            weights, ids = self.run(logits, bias)
            if weights.shape != (*rows, count if choice.dense else choice.k) or ids.shape != (*rows, choice.k):
                return False
            found = weights if choice.dense else torch.zeros_like(expected).scatter(-1, ids, weights.float())
            if spread > 100:
                kept = found.isfinite().all(-1) & (found.amax(-1) > 0)  # all a token's scores may have underflowed
                found, expected = (each[kept].sort().values for each in (found, expected))
            if not probing.agree(found, expected):
                return False
        return True


def _numbers(node: Node) -> list[int]:
    """The sizes that a view names."""
    sizes = [x for each in node.args[1:] for x in (each if isinstance(each, tuple | list) else [each])]
    return [each for each in sizes if type(each) is int and each > 0]


def _choices(part: _Part, k: int) -> Iterator[Choice]:
    """Those that the numbers in the code suggest."""
    sizes = [numbers for each in part.steps if each.op in _SHAPING and (numbers := _numbers(each))]
    experts = max(map(math.prod, sizes), default=None)
    tops = {each.given(1, "k") for each in part.steps if each.op == "topk"}
    groupings = [
        (None, None),
        *((each[0], top) for each in sizes[:1] if len(each) == 2 for top in tops if top < each[0]),
    ]
    scorings = [each for each in _SCORINGS if any(step.op == each for step in part.steps)]
    for scoring, renormalize, (groups, top), dense in itertools.product(
        scorings, (True, False), groupings, (False, True)
    ):
        for by_two in (False,) if groups is None else (True,) if part.bias is not None else (False, True):
            yield Choice(k, scoring, renormalize, groups, top, by_two, dense, experts)


def _probe(part: _Part, k: int) -> Choice | None:
    def agrees(choice: Choice, *rows: int) -> bool:
        try:
            return part.agrees(choice, choice.experts or 2 * k + 9, rows)
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError):
            return False

    choice = next((each for each in _choices(part, k) if agrees(each, 64)), None)
    if choice is None:
        return None
    logits = probing.values(2, choice.experts or 2 * k + 9)
    dtypes = tuple(part.run(logits.to(dtype), logits[0])[0].dtype for dtype in _DTYPES)
    widens = any(each.op in ("softmax", "sum") and "dtype" not in each.kwargs for each in part.steps)
    return choice._replace(ranks=(2, 3) if agrees(choice, 4, 5) else (2,), dtypes=dtypes, widens=widens)


def _source(node: Any) -> Any:
    """A value, before it was cast, reshaped or masked."""
    is_passed_on = casts.is_cast(node) or getattr(node, "op", None) in ("masked_fill", *_SHAPING)
    return _source(node.args[0]) if is_passed_on else node


def _inputs(top: Node) -> tuple[Any, Node | None]:
    """The logits, and the bias that is added to their scores for the choice."""
    keys = _source(top.args[0])
    is_biased = keys.op == "add" and all(isinstance(each, Node) for each in keys.args)
    for scores, bias in (keys.args, keys.args[::-1]) if is_biased else ((keys, None),):
        if (scores := _source(scores)).op in _SCORINGS:
            logits = scores.args[0]
            return logits.args[0] if logits.op == "float" else logits, casts.uncast(bias)
    return top.args[0], None


def recognise(weights: Any, graph: Graph, module: torch.nn.Module) -> Routing | None:
    """The choice whose weights a node is."""
    tops = [each for each in graph.nodes if each.op == "topk"]
    top = next((each for each in reversed(tops) if each in ancestors(weights)), None)
    if top is None or weights is top or not top.args or not all(type(each.given(1, "k")) is int for each in tops):
        return None
    ids = [each for each in graph.nodes if _is_result(each) and each.args == (top, 1)]
    logits, bias = _inputs(top)
    if len(ids) != 1 or not isinstance(logits, Node):
        return None
    inputs = (logits,) if bias is None else (logits, bias)
    needed = ancestors((weights, ids[0]), inputs)
    if not all(each.args[1] in _PROPERTIES if each.op == "getattr" else each.op in _KNOWN for each in needed):
        return None
    part = _Part([each for each in graph.nodes if each in needed], weights, ids[0], logits, bias)
    key = outline([*part.steps, weights, ids[0]], inputs)
    if key not in _found:
        _found[key] = _probe(part, top.given(1, "k"))
    return None if (choice := _found[key]) is None else Routing(choice, logits, bias, top, ids[0])


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    found = recognise(node, graph, module) if node.op in _KNOWN else None
    if found is None:
        return None
    inside = set(ancestors(node))
    users = [at for at, each in enumerate(graph.nodes) if found.ids in each.inputs and each not in inside]
    with_ids = (
        bool(users) or found.ids not in inside or found.ids in ancestors(graph.output, set(graph.nodes) - {found.ids})
    )
    call = apply(route, found.logits, found.bias, with_ids, tuple(found.choice))
    fusion = Fusion("route", (node, found.ids) if with_ids else (node,), call)
    # Whatever else used PyTorch's choice might see it in another order.
    is_whole = found.top in (region(graph, fusion) or ()) and all(at > graph.nodes.index(node) for at in users)
    return fusion if is_whole else None


def fuse_logits(found: list[Fusion], graph: Graph, module: torch.nn.Module, taken: set[Node]) -> Iterator[Fusion]:
    """The GEMMs with which the routers among these fusions make their logits, if they do not leave that to a child."""
    for node in ancestors([each.call for each in found if each.operator == "route"]):
        weight = node.given(1, "weight") if node.op == "linear" and node.varies and node not in taken else None
        if getattr(tensor_or_child(module, casts.uncast(weight)), "ndim", None) == 2:
            call = apply(linears.linear, node.given(0, "input"), weight, node.given(2, "bias"), False)
            yield Fusion("linear", (node,), call)
