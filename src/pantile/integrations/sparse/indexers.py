"""The rule for indexers. One keeps the code that makes its queries, keys and weights, and loses that of its scores."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import math
import types
from typing import Any, NamedTuple

import torch

from pantile.integrations import probing, reading, varlen
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost, redecorated
from pantile.integrations.replacements import Rewrite, stock_class, takes
from pantile.integrations.sparse import candidates, excerpts
from pantile.ops.indexer.arguments import MOST_HEADS, WIDEST

_LARGEST_NUMBER = 4  # in the code of the scores: any other could be a threshold that a probe does not reach


class Form(NamedTuple):
    """What the probe found.

    Attributes:
        budget: The attribute that says how many keys are chosen.
        factors: The other attributes that the scores read, with their values.
        counted: Whether the mask has running counts, and the keys come in order of rank. If not, it is `[B, S, N]`.
    """

    budget: str
    factors: tuple[tuple[str, float], ...]
    counted: bool


class Indexer(Rewrite):
    """`source` gives q, k, the weights, the mask and the further keywords. `constants` has the rest, and a `Form`."""

    keeps_apart = ("indexer",)

    def build(self, stock: Any, unfused: Any) -> Any:
        written, (rest, form) = innermost(stock.forward), self.constants
        prepare, score = (excerpts.compiled(text, written) for text in (self.source, rest))
        calls = dict(zip(written.__code__.co_names, innermost(unfused).__code__.co_names, strict=True))
        prepare.__code__ = prepare.__code__.replace(co_names=tuple(calls.get(x, x) for x in prepare.__code__.co_names))
        prepare.__defaults__, prepare.__kwdefaults__ = written.__defaults__, written.__kwdefaults__

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _choose(self, form, score, *prepare(self, *args, **kwargs))

        decorated = redecorated(stock.forward, forward)
        decorated.chooses_keys = True
        return decorated


def is_patched(module: Any) -> bool:
    return hasattr(type(module).forward, "chooses_keys")


def _fits(module: Any, form: Form, q: torch.Tensor) -> bool:
    is_alike = all(getattr(module, name) == value for name, value in form.factors)
    return is_alike and takes(q) and q.shape[2] <= MOST_HEADS and q.shape[3] <= WIDEST


def _choose(module: Any, form: Form, score: Any, q: Any, k: Any, weights: Any, mask: Any, marks: Any) -> Any:
    packed, count, is_ours = marks.get(varlen.ARGUMENT), getattr(module, form.budget), _fits(module, form, q)
    if isinstance(mask, candidates.StandIn):
        found, count = mask.candidates, min(count, k.shape[1])
        if not is_ours:
            ranks = found.counts[:, None, :-1]
            seen = (
                (ranks >= found.starts[..., None])
                & (ranks < found.stops[..., None])
                & (found.counts.diff()[:, None] > 0)
            )
            chosen = score(module, q, k, weights, seen, marks)
            return chosen.where(seen.gather(2, chosen.long()), -1)
    elif form.counted and is_ours:
        found = candidates.of_counts(mask, q.shape[1]).within(packed)
    else:
        if packed is not None:
            packed.refuse(f"they would see each other in the scores of {type(module).__name__}")
        return score(module, q, k, weights, mask, marks)
    chosen = found.best(*((q, k) if q.dtype == k.dtype else (q.float(), k.float())), weights, count)
    if form.counted and packed is not None and packed.counted:  # a cache holds k, and goes on with the last sequence
        last = (found.starts[:, -1:] + torch.arange(k.shape[1], device=k.device)).clamp(max=k.shape[1] - 1)
        k.copy_(k.gather(1, last[..., None].expand_as(k)))
    return chosen


def rule(module: Any) -> Decision:
    written = innermost(stock_class(module).forward)
    if "relu" not in getattr(getattr(written, "__code__", None), "co_names", ()) or "topk" not in reading.names(module):
        return None
    parts = _divided(written)
    attributes = parts and tuple((name, vars(module).get(name)) for name in _attributes(parts[1]))
    if not attributes or not all(type(value) in (int, float) for _, value in attributes):
        return None
    found = _recognised(written, attributes, reading.functions(module))
    return found and Match("index_top_k", found)


def _multiplies(node: ast.AST) -> bool:
    return isinstance(node, ast.MatMult) or (isinstance(node, ast.Attribute) and node.attr in ("matmul", "einsum"))


@functools.cache
def _divided(function: types.FunctionType) -> tuple[list[ast.stmt], list[ast.stmt]] | None:
    """The statements that do not depend on the first product, and those that do, if they can run in that order."""
    tree = excerpts.definition(function)
    before: list[ast.stmt] = []
    after: list[ast.stmt] = []
    for statement in tree.body if tree and not function.__code__.co_freevars else ():
        read, assigned = (set(excerpts.variables([statement], each)) for each in (ast.Load, ast.Store))
        is_simple = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
        if read.intersection(excerpts.variables(after, ast.Store)) or any(map(_multiplies, ast.walk(statement))):
            after.append(statement)
        elif (after and not is_simple) or assigned.intersection(excerpts.variables(after, ast.expr_context)):
            return None
        else:
            before.append(statement)
    returns = any(isinstance(node, ast.Return) for statement in before for node in ast.walk(statement))
    return (before, after) if after and not returns else None


def _attributes(statements: list[ast.stmt]) -> list[str]:
    members = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Attribute))
    return sorted({node.attr for node in members if ast.unparse(node.value) == "self"})


def _is_plain(statements: list[ast.stmt], functions: tuple[types.FunctionType, ...]) -> bool:
    """Whether the statements and their helpers have no large number, and the helpers read no further keyword."""
    trees: list[ast.AST] = [*statements]
    for tree in trees:
        for helper in (each for each in functions if each.__name__ in excerpts.variables([tree], ast.Load)):
            own = excerpts.definition(helper)
            if own is None or reading.further_keywords(helper) in excerpts.variables(own.body, ast.Load):
                return False
            trees += [] if own in trees else [own]
    numbers = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return all(abs(each) <= _LARGEST_NUMBER for each in numbers if isinstance(each, int | float))


@functools.cache
def _recognised(function: Any, attributes: tuple[tuple[str, Any], ...], functions: Any) -> Indexer | None:
    (before, after), further = _divided(function) or ([], []), reading.further_keywords(function)
    tensors = [name for name in excerpts.inputs(function, after) if name not in ("self", further)]
    counts = [name for name, value in attributes if type(value) is int]
    if len(tensors) != 4 or len(counts) != 1 or not _is_plain(after, functions):
        return None
    factors = tuple((name, value) for name, value in attributes if name not in counts)
    signature = inspect.signature(function, follow_wrapped=False)
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in signature.parameters.values()]
    for names in itertools.permutations(tensors):
        rest = excerpts.source(["self", *names, further or "_"], after)
        score = excerpts.compiled(rest, function)
        for form in (Form(counts[0], factors, counted) for counted in (True, False)):
            if _agrees(score, form):
                results = ", ".join([*names, further or "{}"])
                return Indexer(excerpts.source([str(inspect.Signature(bare))[1:-1]], before, results), "", (rest, form))
    return None


def _masks(counted: bool) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For 9 queries: a mask, the positions of the keys that it comes with, and which positions each query sees."""
    places = torch.arange(14)
    live = torch.stack([places >= 0, (places >= 6) & (places != 9)])
    seen = (places <= places[5:, None]) & live[:, None] & live[:, 5:, None]
    if not counted:
        additive = torch.zeros(()).where(seen, torch.finfo(torch.float32).min)
        return [(mask, places.expand(2, -1), seen) for mask in (seen, additive)]
    counts, order = torch.nn.functional.pad(live.cumsum(1), (1, 0)), live.int().argsort(stable=True, descending=True)
    static = torch.cat([torch.tensor([[-2, -1]] * 2), counts], 1)
    two = (places[:9] <= places[:9, None]) & ((places[:9] < 2) == (places[:9, None] < 2))
    packed = torch.tensor([-1, 0, 1, 2, *range(4, 11)]), torch.tensor([[0, 1, 0, *range(2, 9)]]), two[None]
    return [(counts, order, seen), (static, order, seen), packed]


def _agrees(score: Any, form: Form) -> bool:
    """Whether it chooses the keys that the formula does. Among counts it must give -1 for the rest."""
    for (mask, order, seen), scale, count in zip(itertools.cycle(_masks(form.counted)), probing.SCALES * 3, [3, 4] * 6):
        batch, _, length = seen.shape
        shapes = (batch, 9, 24, 8), (batch, length, 8), (batch, 9, 24)
        q, k, weights = (probing.values(*shape, scale=scale, seed=count) for shape in shapes)
        scores = torch.einsum("bshn,bsh->bsn", torch.einsum("bshd,bnd->bshn", q, k).relu(), weights)
        best = scores.where(seen, -math.inf).topk(count).indices
        module = types.SimpleNamespace(**dict(form.factors), **{form.budget: count})
        try:
            chosen = score(module, q, k.gather(1, order[..., None].expand(-1, -1, 8)), weights, mask, {})
            found = (chosen[..., None] == torch.arange(length)).sum(2)
        except Exception:
            return False
        expected = torch.zeros_like(seen).scatter(2, best, True) & seen
        is_whole = chosen.dtype is torch.int32 and chosen.shape == best.shape and chosen.min() >= -1
        if not is_whole or not torch.equal(found if form.counted else found * seen, expected.long()):
            return False
    return True
