"""The graph of a traced function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_WRITES = ("iadd", "isub", "imul", "idiv", "ifloordiv", "imod", "ipow", "iand", "ior")


@dataclass(frozen=True, eq=False)
class Node:
    """One value.

    Attributes:
        op: The name of a function, a tensor's method or an operator, so "mul" for all three. Or "self",
            "argument" (with its name), "getattr", "call" (of its first argument, such as a child module), or "*".
        args, kwargs: Nodes and constants, perhaps in tuples, lists, dicts and slices. `**kwargs` has the key "**".
        function: What is called, unless that is a method of the first argument.
    """

    op: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[..., Any] | None = None

    @functools.cached_property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(nodes_in((self.args, self.kwargs)))

    @functools.cached_property
    def path(self) -> tuple[str, ...] | None:
        """The names that lead from the module to this, if it is one of its attributes."""
        if self.op == "getattr" and self.args[0].path is not None:
            return (*self.args[0].path, self.args[1])
        return () if self.op == "self" else None

    @functools.cached_property
    def varies(self) -> bool:
        """Whether it depends on the call's arguments."""
        return self.op == "argument" or any(each.varies for each in self.inputs)

    @property
    def writes(self) -> bool:
        """Whether it changes a tensor in place."""
        is_named = self.op in _WRITES or self.op.endswith("_")
        return is_named or bool(self.kwargs.get("inplace")) or "out" in self.kwargs

    def given(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


SELF = Node("self")


class Graph(NamedTuple):
    """One path through a function.

    Attributes:
        arguments: Its arguments, but for those that keep their defaults on this path.
        nodes: What it computes, in order. The module's attributes are not listed.
        output: What it returns.
        guards: What must be true, in this order, for a call to take this path.
    """

    arguments: tuple[Node, ...]
    nodes: tuple[Node, ...]
    output: Any
    guards: tuple[Node, ...]


def apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    return Node(function.__name__.rstrip("_"), args, kwargs, function)


def attribute(base: Node, *names: str) -> Node:
    return functools.reduce(lambda node, name: Node("getattr", (node, name)), names, base)


def equal(node: Node, value: Any) -> Node:
    if type(value) in (int, float):
        return apply(_is_number, node, value)
    return apply(operator.is_ if value is None or type(value) is bool or callable(value) else operator.eq, node, value)


def _is_number(given: Any, number: float) -> bool:
    """A tensor may equal a number, and cannot stand for it."""
    return isinstance(given, type(number)) and given == number


def is_shape(node: Any) -> bool:
    """Whether it is a tensor's shape, or a part of one."""
    if getattr(node, "op", None) == "getitem":
        return is_shape(node.args[0])
    return isinstance(node, Node) and (node.op == "size" or (node.op == "getattr" and node.args[1] == "shape"))


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same nest of tuples, lists, dicts and slices, with a function applied to all that is in them."""
    if type(value) in (tuple, list):
        return type(value)(mapped(each, function) for each in value)
    if type(value) is dict:
        return {key: mapped(each, function) for key, each in value.items()}
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), function))
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


def nodes_in(value: Any) -> Iterator[Node]:
    return (each for each in leaves(value) if isinstance(each, Node))


def ancestors(value: Any, stops: Any = ()) -> list[Node]:
    """The nodes that a value is made from, itself included, each after its inputs. It leaves out `stops`."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found and node not in stops:
            for each in node.inputs:
                visit(each)
            found[node] = None

    for node in nodes_in(value):
        visit(node)
    return list(found)


def substituted(value: Any, changes: Mapping[Node, Any]) -> Any:
    """A copy, with some nodes exchanged for others."""
    made = dict(changes)

    def made_of(nest: Any) -> Any:
        return mapped(nest, lambda each: made[each] if isinstance(each, Node) else each)

    for node in ancestors(value, changes):
        made[node] = Node(node.op, made_of(node.args), made_of(node.kwargs), node.function) if node.inputs else node
    return made_of(value)


def evaluate(value: Any, known: Mapping[Node, Any]) -> Any:
    """Computes a value from those of some nodes, which must cover the arguments and `SELF` if it needs them."""
    values = dict(known)

    def of(nest: Any) -> Any:
        if type(nest) in (tuple, list):
            starred = (isinstance(each, Node) and each.op == "*" for each in nest)
            return type(nest)(x for each, star in zip(nest, starred) for x in (of(each) if star else [of(each)]))
        return mapped(nest, lambda each: values[each] if isinstance(each, Node) else each)

    for node in ancestors(value, known):
        args, kwargs = of(node.args), {name: of(each) for name, each in node.kwargs.items()}
        if node.op == "*":
            values[node] = args[0]
        elif node.op == "getattr" or node.function is not None:
            values[node] = (node.function or getattr)(*args, **kwargs)
        else:
            values[node] = (args[0] if node.op == "call" else getattr(args[0], node.op))(*args[1:], **kwargs)
    return of(value)


def outline(value: Any, inputs: tuple[Node, ...]) -> str:
    """A text that is the same for values that are computed in the same way from their inputs."""
    numbers = {node: number for number, node in enumerate([*inputs, *ancestors(value, inputs)])}

    def text(nest: Any) -> str:
        return repr(mapped(nest, lambda each: {numbers[each]} if isinstance(each, Node) else each))

    steps = (f"{node.function or node.op}{text((node.args, node.kwargs))}" for node in numbers if node not in inputs)
    return f"{'; '.join(steps)}: {text(value)}"
