"""Writes a traced `forward` again as Python, with parts of its graph fused."""

from __future__ import annotations

import inspect
import keyword
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pantile.integrations.fusions import casts
from pantile.integrations.replacements import Rewrite
from pantile.integrations.tracing.nodes import Graph, Node, ancestors, apply, nodes_in

_SIGNS = {"eq": "==", "ne": "!=", "is": "is", "is_not": "is not", "add": "+", "mul": "*"}


class Fusion(NamedTuple):
    """Nodes that one call can give.

    Attributes:
        call: It gives the outputs, or None for tensors that it does not take. The stock code then runs.
        guards: What must hold of the children whose work it does.
        fuses: The names of those that are then never called.
    """

    operator: str
    outputs: tuple[Node, ...]
    call: Node
    guards: tuple[Node, ...] = ()
    fuses: tuple[str, ...] = ()


def region(graph: Graph, fusion: Fusion) -> list[Node] | None:
    """The nodes that only the fusion needs. None if it cannot stand where its first output does."""
    needed = set(ancestors(fusion.call))
    behind = set(ancestors(fusion.outputs, needed))
    used, own = {*nodes_in(graph.output), *needed}, []
    for node in reversed(graph.nodes):
        if node in fusion.outputs or (node in behind and node not in used):
            own.append(node)
        elif node in behind and (node.op == "call" or node.writes):
            return None
        else:
            used.update(ancestors(node.inputs, set(graph.nodes)), node.inputs)
            used.update(each for star in node.inputs if star.op == "*" for each in star.inputs)
    places = [at for at, node in enumerate(graph.nodes) if node in behind]
    shared = {each for node in behind for each in (node, *node.inputs) if each.varies}
    for node in graph.nodes[places[0] : places[-1]]:  # the fusion moves past these, and a child may write to its input
        if node not in own and (node.writes or (node.op == "call" and not shared.isdisjoint(node.inputs))):
            return None
    return own[::-1]


class _Writer:
    """The text has only names that are identifiers, and literals. Everything else is a constant."""

    def __init__(self, prefix: str) -> None:
        self.constants: list[Any] = []
        self.names: dict[Node, str] = {}
        self.prefix = prefix

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names.get(value) or self.expression(value)
        if type(value) in (tuple, list):
            items = "".join(f"{self.text(each)}, " for each in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is dict:
            return f"{{{', '.join(f'{self.text(key)}: {self.text(each)}' for key, each in value.items())}}}"
        if type(value) is slice:
            return self.text(slice) + self.text((value.start, value.stop, value.step))
        if type(value) in (type(None), bool, int, str, type(...)) or (type(value) is float and math.isfinite(value)):
            return "..." if value is ... else repr(value)
        if not any(each is value for each in self.constants):
            self.constants.append(value)
        return f"{self.prefix}c{next(at for at, each in enumerate(self.constants) if each is value)}"

    def member(self, base: Any, name: str) -> str:
        is_name = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{self.text(base)}.{name}" if is_name else f"{self.text(getattr)}({self.text(base)}, {name!r})"

    def expression(self, node: Node) -> str:
        args = node.args
        if node.op in ("self", "argument", "*"):
            return "self" if node.op == "self" else args[0] if node.op == "argument" else f"*{self.text(args[0])}"
        if node.op == "getattr":
            return self.member(*args)
        if node.op in (*_SIGNS, "not") and getattr(node.function, "__module__", None) == "_operator":
            sign = _SIGNS.get(node.op)
            return f"({self.text(args[0])} {sign} {self.text(args[1])})" if sign else f"(not {self.text(args[0])})"
        if node.function is not None:
            callee = self.text(node.function)
        else:
            callee, args = self.text(args[0]) if node.op == "call" else self.member(args[0], node.op), args[1:]
        return f"{callee}({', '.join([*map(self.text, args), *(self.keyword(*each) for each in node.kwargs.items())])})"

    def keyword(self, name: str, value: Any) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{name}={self.text(value)}"
        return f"**{self.text(value if name == '**' else {name: value})}"

    def statement(self, node: Node) -> str:
        line = f"{self.prefix}v{len(self.names)} = {self.expression(node)}"
        self.names[node] = line.partition(" ")[0]
        return line

    def fused(self, fusion: Fusion, own: list[Node]) -> Iterator[str]:
        result = f"{self.prefix}fused"
        lenders = [each for each in casts.lenders(own) if each not in fusion.call.inputs]
        condition = f" if {self.text(apply(casts.only_round, *lenders))} else None" if lenders else ""
        yield f"{result} = {self.expression(fusion.call)}{condition}"
        yield f"if {result} is None:"
        yield from (f"    {self.statement(node)}" for node in own)
        if inner := [self.names[node] for node in own if node not in fusion.outputs]:
            yield f"    del {', '.join(inner)}"
        yield "else:"
        yield f"    {', '.join(self.names[node] for node in fusion.outputs)} = {result}"
        yield f"del {result}"

    def path(self, graph: Graph, fusions: Sequence[Fusion]) -> Iterator[str]:
        self.names = {}
        guards = [*graph.guards, *(guard for each in fusions for guard in each.guards)]
        yield f"if {' and '.join(dict.fromkeys(map(self.text, guards))) or True}:"
        regions = {each.outputs[0]: (each, region(graph, each) or []) for each in fusions}
        fused = {node for _, own in regions.values() for node in own}
        steps = [regions.get(node, (None, [node])) for node in graph.nodes if node in regions or node not in fused]
        listed, last = set(graph.nodes), {}
        for at, (fusion, own) in enumerate([*steps, (None, list(nodes_in(graph.output)))]):
            reads = ancestors([*(each for node in own for each in node.inputs), fusion and fusion.call], listed)
            reads += [apply(casts.only_round, *casts.lenders(own))] if fusion else []
            last.update({each: at for node in (*own, *reads) for each in (node, *node.inputs)})
        hidden = fused - {node for each in fusions for node in each.outputs}
        for at, (fusion, own) in enumerate(steps):
            yield from (f"    {line}" for line in (self.fused(fusion, own) if fusion else map(self.statement, own)))
            if dead := [name for node, name in self.names.items() if last[node] == at and node not in hidden]:
                yield f"    del {', '.join(dead)}"  # or a layer would hold all its activations until it returns
        yield f"    return {self.text(graph.output)}"


def write(function: Any, paths: Sequence[tuple[Graph, Sequence[Fusion]]]) -> Rewrite:
    """A `forward` with the signature of `function`, which goes to the stock one where no path's guards hold."""
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
    writer = _Writer("_" * max((len(each.name) - len(each.name.lstrip("_")) for each in parameters), default=0) + "_")
    heads, passed = ["self"], ["self"]
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and "*" not in heads:
            heads.append("*")
        name = f"**{each.name}" if each.kind is each.VAR_KEYWORD else each.name
        heads.append(name if each.default is each.empty else f"{name}={writer.text(each.default)}")
        passed.append(f"{name}={name}" if each.kind is each.KEYWORD_ONLY else name)
    stock = f"{writer.prefix}stock.forward"
    is_plain = "'parametrizations' not in self._modules"  # or each mention of a weight would compute it
    lines = [f"def forward({', '.join(heads)}):", f"    if {stock} is {writer.prefix}traced and {is_plain}:"]
    lines += [f"        {line}" for graph, fusions in paths for line in writer.path(graph, fusions)]
    lines.append(f"        return {writer.prefix}unfused({', '.join(passed)})")
    lines.append(f"    return {stock}({', '.join(passed)})")
    return Rewrite("\n".join(lines) + "\n", writer.prefix, tuple(writer.constants))
