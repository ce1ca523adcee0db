"""What a traced function gets in place of tensors and of its module."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from pantile.integrations.replacements import stock_class
from pantile.integrations.tracing.nodes import Node, ancestors, apply, attribute, equal, mapped

_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_CONSTANTS = (*_SCALARS, type(...), torch.Size, torch.memory_format)
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda")
_PARTS = ("T", "mT", "real", "imag", "values", "indices")
_MOST_NODES = 200
_METHODS = ("size", "dim", "numel")
_WITH_INDICES = ("topk", "max", "min", "sort")
_BINARY = "add sub mul truediv floordiv mod pow matmul and or"
_OTHERS = "neg eq ne lt le gt ge invert iadd isub imul itruediv"


class Untraceable(Exception):
    """Its message says what the function does that a graph cannot hold."""


def is_scalar(value: Any) -> bool:
    return all(map(is_scalar, value)) if isinstance(value, tuple) else isinstance(value, _SCALARS)


class Recorder:
    """One run of a function.

    Attributes:
        choices: What each branch on a shape, a dtype or `training` comes out as. Those that are not given are true.
        present: Guards that attributes are not None. They matter only to code that asks.
    """

    def __init__(self, choices: Sequence[bool]) -> None:
        self.choices, self.branches, self.has_stars = list(choices), 0, False
        self.nodes: list[Node] = []
        self.guards: list[Node] = []
        self.present: set[Node] = set()
        self.objection: str | None = None
        self._states: set[tuple[str, ...]] = set()
        self._methods: set[tuple[str, ...] | None] = set()
        self._read: dict[Any, Any] = {}

    def refuse(self, reason: str) -> NoReturn:
        self.objection = self.objection or reason
        raise Untraceable(reason)

    def plain(self, value: Any) -> Any:
        def one(x: Any) -> Any:
            if type(x) in (Symbol, View):
                return object.__getattribute__(x, "_node")
            return x if isinstance(x, _CONSTANTS) else self.refuse(f"it passes on a {type(x).__name__}")

        return mapped(value, one)

    def record(self, op: str, args: Any, kwargs: Any = None, function: Any = None) -> Symbol:
        if len(self.nodes) == _MOST_NODES:
            self.refuse(f"it has over {_MOST_NODES} steps")
        self.nodes.append(Node(op, self.plain(tuple(args)), self.plain(kwargs or {}), function))
        return Symbol(self, self.nodes[-1])

    def check_states(self) -> None:
        """A graph does not say when an attribute is read, so no call in it may be able to change one."""
        callees = {node.args[0].path for node in self.nodes if node.op == "call"} - {None}
        owners = {path[:-1] if path in self._methods else path for path in callees if path}
        for path in self._states:
            if any(path[:at] in owners for at in range(1, len(path))):
                self.refuse(f"it reads {'.'.join(path)}, which a call may change")

    def branch(self, condition: Node) -> bool:
        if self.branches == len(self.choices):
            self.choices.append(True)
        choice, self.branches = self.choices[self.branches], self.branches + 1
        self.guards.append(condition if choice else apply(operator.not_, condition))
        return choice

    def read(self, view: View, base: Node, owner: Any, name: str) -> Any:
        if (base, name) not in self._read:
            if not hasattr(owner, name):
                self.guards.append(apply(operator.not_, apply(hasattr, base, name)))
                raise AttributeError(name)
            self._read[base, name] = self._stand_in(view, attribute(base, name), owner, getattr(owner, name))
        return self._read[base, name]

    def _stand_in(self, view: View, node: Node, owner: Any, value: Any) -> Any:
        name = node.args[1]
        if name == "training" and isinstance(owner, torch.nn.Module):
            return self.branch(node)
        if inspect.ismethod(value):
            if value.__self__ is owner and node.args[0].path:
                self._methods.add(node.path)
                return Symbol(self, node)
            if value.__self__ is not owner:
                self.refuse(f"it calls {name}, a method of another object")
            if name in vars(owner):
                self.guards.append(equal(attribute(node, "__func__"), value.__func__))
                return types.MethodType(value.__func__, view)
            return types.MethodType(getattr(stock_class(owner), name), view)
        is_fixed = isinstance(value, torch.nn.Module | torch.nn.Parameter)
        if not is_fixed and not stock_class(owner).__module__.startswith("torch.nn."):
            self._states.add(node.path or ())
        if isinstance(value, functools.partial) and not value.args and is_scalar((*value.keywords.values(),)):
            self.guards += [equal(apply(type, node), functools.partial), equal(attribute(node, "func"), value.func)]
            self.guards.append(equal(attribute(node, "keywords"), dict(value.keywords)))
            return value
        if is_scalar(value) or inspect.isroutine(value):
            self.guards.append(equal(node, value))
            return value
        self.guards.append(apply(operator.is_not, node, None))
        self.present.add(self.guards[-1])
        return Symbol(self, node) if isinstance(value, torch.Tensor | list | dict) else View(self, node, value)


def _is_metadata(node: Node) -> bool:
    """Whether it can be found before the function runs, and with no tensor's values."""
    if (node.op == "getattr" and node.args[1] in _PROPERTIES) or node.op in _METHODS:
        return node.args[0].op == "argument" or node.args[0].path is not None
    is_operator = getattr(node.function, "__module__", None) == "_operator"
    return is_operator and all(map(_is_metadata, node.inputs))


class Symbol:
    """A tensor, a size, or anything else that is known only in a call."""

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder, self._node = recorder, node

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Symbol:
        found: list[Any] = []
        mapped((args, kwargs), found.append)
        symbol = next(each for each in found if type(each) is Symbol)
        return symbol._recorder.record(function.__name__, args, kwargs, function)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._node.op in _WITH_INDICES and name in ("values", "indices"):
            return self._recorder.record("getitem", (self, int(name == "indices")), None, operator.getitem)
        is_tensor = not (self._node.op == "getattr" and self._node.args[1] in _PROPERTIES)
        if is_tensor and name in (*_PROPERTIES, *_PARTS):
            return self._recorder.record("getattr", (self, name))
        if not (is_tensor and callable(getattr(torch.Tensor, name, None))):
            self._recorder.refuse(f"it reads the attribute {name} of a value")
        return lambda *args, **kwargs: self._recorder.record(name, (self, *args), kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        return self._recorder.record("call", (self, *args), kwargs)

    def __bool__(self) -> bool:
        if _is_metadata(self._node) and not any(each.op == "*" for each in ancestors(self._node)):
            return self._recorder.branch(self._node)
        frame = sys._getframe(1)
        after = [each.opname for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
        jump, *rest = after[after[0] == "TO_BOOL" :]
        if not (jump.endswith("IF_TRUE") and rest[:1] == ["LOAD_ASSERTION_ERROR"]):
            self._recorder.refuse("it branches on its input")
        self._recorder.record(
            "assert", (self, f"{frame.f_code.co_qualname}, line {frame.f_lineno}"), None, torch._assert
        )
        return True

    def __iter__(self) -> Iterator[Symbol]:
        frame, recorder = sys._getframe(1), self._recorder
        step = next(each for each in dis.get_instructions(frame.f_code) if each.offset == frame.f_lasti)
        after, before = divmod(step.arg or 0, 256)
        if step.opname == "UNPACK_SEQUENCE":
            return iter([self[at] for at in range(before)])
        if step.opname not in ("LIST_EXTEND", "UNPACK_EX"):
            recorder.refuse("it loops over its input")
        before, after, recorder.has_stars = (0, 0, True) if step.opname == "LIST_EXTEND" else (before, after, True)
        star = Symbol(recorder, Node("*", ((self[before : -after or None] if before or after else self)._node,)))
        return iter([*(self[at] for at in range(before)), star, *(self[at] for at in range(-after, 0))])

    def __getitem__(self, index: Any) -> Symbol:
        return self._recorder.record("getitem", (self, index), None, operator.getitem)


def _operator(name: str, reflected: bool = False) -> Any:
    function, op = getattr(operator, f"__{name}__"), name.replace("truediv", "div")

    def method(self: Symbol, *others: Any) -> Symbol:
        return self._recorder.record(op, (*others, self) if reflected else (self, *others), None, function)

    return method


for _name in (*_BINARY.split(), *_OTHERS.split()):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in _BINARY.split():
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))


class View:
    """A module or a configuration. What is read of it becomes a guard, and calling it becomes a node."""

    def __init__(self, recorder: Recorder, node: Node, owner: Any) -> None:
        for name, value in (("_recorder", recorder), ("_node", node), ("_owner", owner)):
            object.__setattr__(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        recorder, node, owner = _parts(self)
        if name == "__torch_function__":
            raise AttributeError(name)
        return stock_class(owner) if name == "__class__" else recorder.read(self, node, owner, name)  # for `super()`

    def __setattr__(self, name: str, value: Any) -> None:
        _parts(self)[0].refuse(f"it sets the attribute {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        return _parts(self)[0].record("call", (self, *args), kwargs)

    def __bool__(self) -> bool:
        recorder, node, _ = _parts(self)
        return recorder.branch(apply(bool, node))

    def __eq__(self, other: object) -> bool:
        _parts(self)[0].refuse("it compares objects")

    def __iter__(self) -> Iterator[Any]:
        recorder, node, owner = _parts(self)
        if not isinstance(owner, torch.nn.Sequential | torch.nn.ModuleList):
            recorder.refuse(f"it loops over a {type(owner).__name__}")
        recorder.guards.append(equal(apply(tuple, attribute(node, "_modules")), tuple(owner._modules)))
        return iter([getattr(self, name) for name in owner._modules])

    def __getitem__(self, index: Any) -> Any:
        recorder = _parts(self)[0]
        if type(index) is Symbol:
            return recorder.record("getitem", (self, index), None, operator.getitem)
        return list(self)[index]


def _parts(view: View) -> tuple[Recorder, Node, Any]:
    recorder, node, owner = (object.__getattribute__(view, name) for name in ("_recorder", "_node", "_owner"))
    return recorder, node, owner
