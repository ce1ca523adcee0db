"""How a module calls transformers' attention interface, and whether `huggingface.attend` would compute the same."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from pantile.integrations import huggingface, probing, reading

_TENSORS = ("module", "query", "key", "value", "attention_mask")


class Call(NamedTuple):
    """One call of the function that the interface gave.

    Attributes:
        function: The method that makes it.
        eager: The family's own function, for when no other is chosen.
        keywords: By name. Those of a mapping that cannot be read are under "**" and its source.
    """

    function: Any
    node: ast.Call
    eager: Any
    keywords: dict[str, ast.expr]


def is_used(module: Any) -> bool:
    return any(map(_interfaces, reading.functions(module)))


@functools.cache
def _interfaces(function: types.FunctionType) -> frozenset[str]:
    """The global names under which a function knows the interface."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", ())
    names = reading.names_in(function.__code__)
    return frozenset(name for name in names if issubclass(type(function.__globals__.get(name)), kind))


def calls(module: Any) -> list[Call]:
    return [call for function in reading.functions(module) for call in _calls(function)]


@functools.cache
def _calls(function: types.FunctionType) -> list[Call]:
    nodes, interfaces = reading.nodes(function) if _interfaces(function) else (), _interfaces(function)
    values: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                values.setdefault(ast.unparse(target), []).append(node.value)
    found = []
    for call in [node for node in nodes if isinstance(node, ast.Call)]:
        is_lookup = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) in interfaces
        sources = [] if is_lookup else values.get(ast.unparse(call.func), [call.func])
        names = [each.id for source in sources for each in ast.walk(source) if isinstance(each, ast.Name)]
        if interfaces.intersection(names):
            eager = next(filter(inspect.isfunction, map(function.__globals__.get, names)), None)
            found.append(Call(function, call, eager, _keywords(function, call, values)))
    return found


def _keywords(function: types.FunctionType, call: ast.Call, values: dict[str, list[ast.expr]]) -> dict[str, Any]:
    found: dict[Any, ast.expr] = {each.arg: each.value for each in call.keywords if each.arg}
    for name in [ast.unparse(each.value) for each in call.keywords if each.arg is None]:
        for value in values.get(name, [] if name == reading.further_keywords(function) else [ast.Name(name)]):
            keys = [getattr(key, "value", None) for key in value.keys] if isinstance(value, ast.Dict) else [None]
            is_plain = isinstance(value, ast.Dict) and all(isinstance(key, str) for key in keys)
            found.update(zip(keys, value.values) if is_plain else {f"**{name}": value})  # type: ignore[attr-defined]
        items = [target for target in values if target.startswith(f"{name}[")]
        found.update({target[len(name) :].strip("[']"): values[target][0] for target in items})
    return found


def objection(module: Any, known: tuple[str, ...] = ()) -> str | None:
    """Why a module that uses the interface must be left, as far as its own code says."""
    found = calls(module)
    if not found or not hasattr(getattr(module, "config", None), "_attn_implementation_internal"):
        return "its use of the attention interface cannot be read"
    for call in found:
        if len(call.node.args) > len(_TENSORS) or any(isinstance(each, ast.Starred) for each in call.node.args):
            return "it gives attention further arguments by position"
        unknown = [name for name in call.keywords if not (huggingface.knows(name) or name in known)]
        if unknown := [name for name in unknown if _value(module, call.keywords[name], name) is not None]:
            return f"it gives attention the argument {unknown[0]}"
        if uses_weights(call.function, call.node, 1):
            return "it uses the attention weights"
        if call.eager is not None and not _agrees(module, call):
            return f"its {call.eager.__name__} computes something else"
    return None


def _value(module: Any, node: ast.expr | None, default: Any) -> Any:
    """That of a constant or an attribute of the module."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        return getattr(module, node.attr, default)
    return None if node is None else node.value if isinstance(node, ast.Constant) else default


def uses_weights(function: types.FunctionType, call: Any, position: int) -> bool:
    """Whether a function computes with that result of a call, where it is not prepared for None."""
    user = call.parent
    if isinstance(user, ast.Subscript):
        return ast.unparse(user.slice) == str(position)
    target = user.targets[0] if isinstance(user, ast.Assign) else None
    if not isinstance(target, ast.Tuple) or len(target.elts) <= position:
        return False
    name = ast.unparse(target.elts[position])
    uses = [node for node in reading.nodes(function) if isinstance(node, ast.Name) and node.id == name]
    return any(isinstance(x.ctx, ast.Load) and _may_follow(x, call) and _computes(x) for x in uses)


def _may_follow(node: Any, call: Any) -> bool:
    """Whether it comes later, and not in the `else` of a branch that has the call."""
    around, own = {*reading.ancestors(call)}, {*reading.ancestors(node)}
    forks = [each for each in around & own if isinstance(each, ast.If)]
    is_apart = any(around.intersection(each.body) and own.intersection(each.orelse) for each in forks)
    return node.lineno > call.end_lineno and not is_apart


def _computes(read: Any) -> bool:
    tests = [ast.unparse(each.test) for each in reading.ancestors(read) if isinstance(each, ast.If | ast.IfExp)]
    collects = isinstance(read.parent, ast.Call) and ast.unparse(read.parent.func).endswith(".append")
    is_handed_on = collects or isinstance(read.parent, ast.Tuple | ast.List | ast.Return | ast.keyword)
    return not is_handed_on and not any("output_attentions" in x or f"{read.id} is not None" in x for x in tests)


def returned_weights(module: Any) -> set[int]:
    """Where the attention weights are in the tuple that a module returns."""
    found = set()
    for call in calls(module):
        user = call.node.parent  # type: ignore[attr-defined]
        if isinstance(user, ast.Assign) and isinstance(user.targets[0], ast.Tuple):
            name = ast.unparse(user.targets[0].elts[-1])
            for node in reading.nodes(call.function):
                if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
                    found |= {at for at, each in enumerate(node.value.elts) if ast.unparse(each) == name}
    return found


def repeats(module: Any, eager: Any) -> int | None:
    """How often a family's eager function repeats each head of the keys, if it does."""
    code, name = getattr(eager, "__code__", None), "num_key_value_groups"
    return int(getattr(module, name, 0)) or None if code and name in (*code.co_names, *code.co_consts) else None


def _agrees(module: Any, call: Call) -> bool:
    """Whether the family's eager function is attention with the arguments of this call, and with nothing more."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=False, _parameters={}, _buffers={})
    groups = repeats(module, call.eager) or 1
    heads = 2 * groups
    for name, x in {**module._parameters, **module._buffers}.items():
        vars(twin)[name] = probing.values(heads, scale=30.0) if x is not None and x.ndim == 1 else x
    size = head_dim if type(head_dim := getattr(module, "head_dim", None)) is int else 8
    q, k, v = (probing.values(1, n, 5, size, scale=5.0, seed=at) for at, n in enumerate((heads, 2, 2)))
    masked = call.node.args[4] if len(call.node.args) > 4 else call.keywords.get("attention_mask")
    mask = probing.values(1, 1, 5, 5, scale=0.0 if _value(None, masked, True) is None else 10.0)
    tried = {"scaling": 0.3, "softcap": 20.0, "s_aux": probing.values(heads), "dropout": 0.0}
    tried |= {name: probing.values(1, heads, 5, n, scale=10.0) for name, n in (("position_bias", 5), ("sinks", 1))}
    given = {name: _value(twin, call.keywords[name], x) for name, x in tried.items() if name in call.keywords}
    scores = q @ k.repeat_interleave(groups, 1).mT * (given.get("scaling") or size**-0.5)
    if given.get("softcap") is not None:
        scores = given["softcap"] * (scores / given["softcap"]).tanh()
    try:
        scores = scores + mask + (0 if given.get("position_bias") is None else given["position_bias"])
        sinks = [given[name].view(1, heads, -1, 1) for name in ("s_aux", "sinks") if given.get(name) is not None]
        weights = (scores - functools.reduce(torch.logaddexp, sinks, scores.logsumexp(-1, keepdim=True))).exp()
        found = call.eager(twin, q, k, v, attention_mask=mask, **given)[0]
    except Exception:
        return False
    expected = (weights @ v.repeat_interleave(groups, 1)).transpose(1, 2)
    return (
        isinstance(found, torch.Tensor)
        and found.shape == expected.shape
        and bool(torch.allclose(found, expected, 0, 1e-2))
    )


def strays(modules: Iterable[Any]) -> bool:
    """Whether their code would take a branch with Pantile's name that it takes with neither "eager" nor "sdpa"."""
    return any(map(_strays, {function for module in modules for function in reading.functions(module)}))


@functools.cache
def _strays(function: types.FunctionType) -> bool:
    if "_attn_implementation" not in reading.names_in(function.__code__):
        return False
    for node in reading.nodes(function):
        if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith("._attn_implementation"):
            listed = {each.value for each in ast.walk(node.comparators[0]) if isinstance(each, ast.Constant)}
            if {"eager", "sdpa"} <= listed:
                return True
    return False
