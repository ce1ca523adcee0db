"""The rules for attention modules that expand latents, and give the interface an indexer's choice of keys."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from typing import Any

import torch

from pantile.integrations import attention, huggingface, interface, probing, reading
from pantile.integrations.matches import Decision, Match
from pantile.integrations.replacements import forward_is_stock, stock_class
from pantile.integrations.sparse import excerpts, indexers
from pantile.integrations.sparse.latent import Form, LatentAttention, selection

_INDICES, _EXPAND = "indices", "expand_kv"  # transformers' names for the keyword and the method
_MASK_PARAMETERS = ("config", "topk_indices", "query_states", "kv_length")
_WIDTH = 8  # of a probe's latents


def rule(module: Any) -> Decision:
    """Any other module with that keyword goes on to the rule for attention, which leaves it."""
    calls = interface.calls(module) if hasattr(module, _EXPAND) else []
    if len(calls) != 1 or _INDICES not in calls[0].keywords or len(calls[0].node.args) != 5:
        return None
    if reason := attention.objection(module, (_INDICES,)):
        return reason
    (call,) = calls
    key, value, mask = map(ast.unparse, call.node.args[2:])
    projection = _projection(module) if _only_hands_on(call, key, value) else None
    if projection is None:
        return f"its {_EXPAND} cannot be absorbed"
    found = _selecting(call.function, key, mask, ast.unparse(call.keywords[_INDICES]))
    if found is None:
        return f"its mask says more than its {_INDICES}"
    chosen, is_own = found
    makers = {_child(node.value) for node in _assignments(call.function, chosen) if isinstance(node.value, ast.Call)}
    children = tuple(name for name in makers if getattr(module, name, module) is not None)
    if not all(_is_indexer(module._modules.get(name)) for name in children):
        return "its indexer is not DeepSeek's"
    return Match("sparse_attention", LatentAttention, Form(projection, children, mask if is_own else None))


def _is_indexer(child: Any) -> bool:
    return child is not None and forward_is_stock(child, stock_class(child)) and indexers.rule(child) is not None


def _child(call: Any) -> str:
    return ast.unparse(call.func).removeprefix("self.")


def _assignments(function: types.FunctionType, name: str) -> list[Any]:
    statements = (node for node in reading.nodes(function) if isinstance(node, ast.Assign | ast.AugAssign))
    return [node for node in statements if name in excerpts.variables([node], ast.Store)]


def _reads(function: types.FunctionType, name: str) -> list[Any]:
    names = (node for node in reading.nodes(function) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]


def _only_hands_on(call: interface.Call, key: str, value: str) -> bool:
    """Whether the keys and values go from their expansion to the interface, at most through a cache."""
    assignments = {*_assignments(call.function, key), *_assignments(call.function, value)}
    if not all(
        isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == f"({key}, {value})" for each in assignments
    ):
        return False
    sources = [each.value for each in assignments if isinstance(each.value, ast.Call)]
    expansions = [each for each in sources if _child(each) == _EXPAND and len(each.args) == 2 and not each.keywords]
    caching = [x for x in sources if _child(x).endswith(".update") and [*map(ast.unparse, x.args[:2])] == [key, value]]
    uses = sum(isinstance(node, ast.Attribute) and node.attr == _EXPAND for node in reading.nodes(call.function))
    reads = [*_reads(call.function, key), *_reads(call.function, value)]
    others = [node for node in reads if node.parent not in (call.node, *caching)]
    is_whole = len(expansions) == uses == 1 and len(caching) == len(assignments) - 1
    return is_whole and all(ast.unparse(node.parent.parent) == f"{node.id}.shape[2]" for node in others)


def _projection(module: Any) -> str | None:
    """The one child that the expansion calls, if its result is then linear in each token's latents."""
    method = getattr(stock_class(module), _EXPAND)
    names = sorted(reading.names_in(method.__code__))
    children = [name for name in names if name in module._modules]
    sizes = tuple((name, vars(module)[name]) for name in names if type(vars(module).get(name)) is int)
    width = getattr(module._modules[children[0]], "out_features", None) if len(children) == 1 else None
    return children[0] if width and _is_linear(method, children[0], width, sizes) else None


@functools.cache
def _is_linear(method: Any, child: str, width: int, sizes: tuple[tuple[str, int], ...]) -> bool:
    """The width of its second argument is among the sizes that it reads."""
    weight = probing.values(_WIDTH, width)
    twin = types.SimpleNamespace(**dict(sizes), **{child: lambda x: x @ weight})

    def expand(x: torch.Tensor) -> Any:
        return method(twin, x[..., :_WIDTH], x[..., _WIDTH:])

    def agrees(columns: int) -> bool:
        samples = [probing.values(2, 1, 3, columns, scale=scale) for scale in probing.SCALES]
        try:
            keys, values = expand(torch.eye(columns)[None, None])
            return all(probing.agree(expand(x), (x @ keys, x[..., :_WIDTH] @ values[:, :, :_WIDTH])) for x in samples)
        except Exception:
            return False

    return any(agrees(_WIDTH + size) for size in sorted({size for _, size in sizes}))


@functools.cache
def _selecting(function: types.FunctionType, key: str, mask: str, indices: str) -> tuple[str, bool] | None:
    """The variable whose keys alone eager attention's mask leaves, and whether the method itself writes that mask."""
    assignments = _assignments(function, mask)
    if len(assignments) == 1 and isinstance(call := assignments[0].value, ast.Call):
        given = dict(zip(_MASK_PARAMETERS, call.args)) | {each.arg: each.value for each in call.keywords}
        is_last = all(each.lineno < call.lineno for each in _assignments(function, indices))
        writes = _writes_selection(function.__globals__.get(ast.unparse(call.func)))
        return (indices, False) if writes and is_last and ast.unparse(given["topk_indices"]) == indices else None

    # In transformers 5.17, the indices go into the mask for eager attention and SDPA, and otherwise to the interface.
    *_, last = _assignments(function, indices) or [None]
    branch = getattr(last, "parent", None)
    if not isinstance(branch, ast.If) or branch.orelse != [last] or not isinstance(last.value, ast.Name):
        return None
    inside = {node for statement in branch.body for node in ast.walk(statement)}
    uses = [node.parent for node in _reads(function, mask) if node not in inside]
    is_head = [isinstance(x, ast.Call) or ast.unparse(x) == f"{mask}[:, 0, :, :]" for x in uses]
    asks = ast.unparse(branch.test) == "self.config._attn_implementation in ('eager', 'sdpa')"
    if not (asks and inside.issuperset(assignments) and all(is_head)):
        return None
    lists, seen = torch.tensor([[[0, 2], [1, 3], [4, 0]]] * 2, dtype=torch.int32), probing.values(2, 1, 3, 5) > -1
    known = {last.value.id: lists, key: torch.ones(2, 1, 5, 8), mask: seen, "batch_size": 2, "seq_length": 3}
    try:
        found = excerpts.compiled(excerpts.source(known, branch.body, mask), function)(**known)
    except Exception:
        return None
    return (last.value.id, True) if torch.equal(found, seen & selection(lists, 5)) else None


@functools.cache
def _writes_selection(function: Any) -> bool:
    if not inspect.isfunction(function) or tuple(inspect.signature(function).parameters) != _MASK_PARAMETERS:
        return False
    lists, config = torch.tensor([[[0, 2], [1, -1], [4, 0]]] * 2), types.SimpleNamespace(_attn_implementation="sdpa")
    try:
        return torch.equal(function(config, lists, torch.ones(2, 1, 3, 8), 5), selection(lists, 5))
    except Exception:
        return False


def mask_rule(function: Any, module: Any) -> Decision:
    """Keeps a function from writing out the mask that `rule` has found the indices to stand for."""
    is_ours = inspect.isfunction(function) and function.__code__.co_varnames[:4] == _MASK_PARAMETERS
    return Match("sparse_attention", _no_mask) if is_ours and isinstance(rule(module), Match) else None


def _no_mask(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    return None if config._attn_implementation == huggingface.NAME else original(config, *args, **kwargs)
