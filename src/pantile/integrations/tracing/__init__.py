"""Traces a module's `forward`, or a function, on symbols.

Nothing is computed, so sizes cost nothing and weights may be on any device. A child module is one "call" node.
Code that branches on shapes, dtypes or `training` gives a graph for each path, and a branch on values is refused.
"""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import stock_class
from pantile.integrations.tracing.nodes import SELF, Graph, Node, apply, equal
from pantile.integrations.tracing.roots import with_roots
from pantile.integrations.tracing.symbols import Recorder, Symbol, Untraceable, View, is_scalar
from pantile.integrations.tracing.vetting import Vetting

__all__ = ["SELF", "Graph", "Node", "Untraceable", "trace"]

_MOST_PATHS = 8


def trace(traced: torch.nn.Module | Callable[..., Any], method: str = "forward") -> list[Graph]:
    """A graph for each path that does not raise. Decorators are not traced.

    Raises:
        Untraceable: If some path does what a graph cannot hold.
    """
    module = traced if isinstance(traced, torch.nn.Module) else None
    function = innermost(traced if module is None else getattr(stock_class(module), method))
    if not inspect.isfunction(function):
        raise Untraceable("it is not written in Python")
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[module is not None :]
    if any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in parameters):
        raise Untraceable("it takes any number of arguments")
    optional = {each.name: each.default for each in parameters if each.default is not each.empty}
    if not is_scalar((*optional.values(),)):
        raise Untraceable("an argument has an object as its default")
    try:
        graphs = list(_paths(function, module, parameters, {}))
    except Untraceable:
        if not optional:
            raise
        return list(_paths(function, module, parameters, optional))
    asked = {each.args[0].args[0] for graph in graphs for each in graph.guards if _is_given(each)}
    names = [name for name in optional if name in asked and optional[name] is None]
    choices = [names] if len(names) > 4 else [x for count in (4, 3, 2, 1) for x in itertools.combinations(names, count)]
    return [graph for each in choices for graph in _paths(function, module, parameters, dict.fromkeys(each))] + graphs


def _is_given(guard: Node) -> bool:
    return guard.function is operator.is_not and guard.args[0].op == "argument"


def _paths(function: Any, module: Any, parameters: list[inspect.Parameter], fixed: dict[str, Any]) -> Iterator[Graph]:
    pending: list[list[bool]] = [[]]
    errors = []
    for count in range(1, _MOST_PATHS + 1):
        choices = pending.pop()
        recorder = Recorder(choices)
        try:
            yield _run(function, module, parameters, fixed, recorder)
        except (AssertionError, ValueError) as error:  # the code's own check of its arguments
            errors.append(type(error).__name__)
        except Exception as error:
            raise Untraceable(recorder.objection or "it computes with its input in Python") from error
        if recorder.objection:
            raise Untraceable(recorder.objection)
        pending += [[*recorder.choices[:at], False] for at in range(len(choices), recorder.branches)]
        if not pending and len(errors) == count:
            raise Untraceable(f"it raises {errors[0]}")
        if not pending:
            return
    raise Untraceable("it has too many branches")


def _run(
    function: Any, module: Any, parameters: list[inspect.Parameter], fixed: dict[str, Any], run: Recorder
) -> Graph:
    nodes = {
        "**" if each.kind is each.VAR_KEYWORD else each.name: Node("argument", (each.name,)) for each in parameters
    }
    run.guards += [equal(nodes.pop(name), value) for name, value in fixed.items()]
    vetting, owner = Vetting(run), () if module is None else (View(run, SELF, module),)
    run.rely_on(function)
    if module is not None and "super" in function.__code__.co_names:
        run.rely_on_method(SELF, stock_class(module), function.__name__)
    symbols = {name: Symbol(run, node) for name, node in nodes.items()}
    output = run.plain(vetting.run(with_roots(function), *owner, **symbols))
    run.check_states()
    guards = [each for each in run.guards if vetting.asks_none or each not in run.present]
    if run.has_text:
        run.refuse("it makes text of its input")
    asked = [each for each in (*nodes.values(), *run.nodes) if each in vetting.asked or None in vetting.asked]
    if any(each.op != "argument" and _may_be_none(each) for each in asked):
        run.refuse("it asks whether results are None")
    guards[:0] = [apply(operator.is_not, each, None) for each in asked if each.op == "argument"]
    return Graph(tuple(nodes.values()), tuple(run.nodes), output, tuple(guards))


def _may_be_none(node: Node) -> bool:
    if node.op == "getitem" and not isinstance(node.args[1], tuple | slice):
        return isinstance(node.args[0], Node) and _may_be_none(node.args[0])
    return node.op in ("argument", "call") or (node.path is not None and node.args[1] != "shape")
