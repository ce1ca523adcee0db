"""What a traced function gets in place of tensors and of its module."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from pantile.integrations.redirects import has_code, innermost, methods
from pantile.integrations.replacements import stock_class
from pantile.integrations.tracing import bytecode
from pantile.integrations.tracing.nodes import Node, ancestors, apply, attribute, equal, leaves, mapped
from pantile.integrations.tracing.roots import with_roots

_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_CONSTANTS = (*_SCALARS, type(...), torch.Size, torch.memory_format)
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda")
_PARTS = ("T", "mT", "real", "imag", "values", "indices")
_MOST_NODES = 200
_METHODS = ("size", "dim", "numel")
_RESHAPES = ("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_")
_WITH_INDICES = ("topk", "max", "min", "sort")
_BINARY = "add sub mul truediv floordiv mod pow matmul and or"
_OTHERS = "neg eq ne lt le gt ge invert iadd isub imul itruediv ifloordiv imod ipow iand ior"


class Untraceable(Exception):
    """Its message says what the function does that a graph cannot hold."""


def is_scalar(value: Any) -> bool:
    return all(map(is_scalar, value)) if isinstance(value, tuple) else isinstance(value, _SCALARS)


def _is_mutable(value: Any) -> bool:
    return any(map(_is_mutable, value)) if type(value) is tuple else type(value) in (list, dict)


def stand_ins(value: Any) -> list[Any]:
    return [each for each in leaves(value) if type(each) in (Symbol, Star, View)]


@functools.cache
def _stored_by(cls: type) -> frozenset[str]:
    return frozenset().union(*(bytecode.stored(innermost(each).__code__) for each in methods(cls).values()))


def _has_method(owner: Any, cls: type, name: str, function: Any) -> bool:
    return name not in owner.__dict__ and getattr(cls, name) is function


def _has_length(value: Any, count: int) -> bool:
    return isinstance(value, (tuple, list, torch.Tensor)) and len(value) == count


def _check_length(value: Any, count: int) -> None:
    if len(value) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(value)}")


class Recorder:
    """One run of a function.

    Attributes:
        choices: What each branch on a shape, a dtype or `training` comes out as. Those that are not given are true.
        present: Guards that attributes are not None. They matter only to code that asks.
        may_lack: Whether the code is in `getattr` or `hasattr`.
        has_text: Whether it has made text of a stand-in, which is harmless only in an error.
        follow: Calls a function as part of the traced code.
    """

    follow: Callable[..., Any]

    def __init__(self, choices: Sequence[bool]) -> None:
        self.choices, self.branches, self.has_stars = list(choices), 0, False
        self.may_lack = self.has_text = False
        self.nodes: list[Node] = []
        self.guards: list[Node] = []
        self.present: set[Node] = set()
        self.objection: str | None = None
        self._states: set[tuple[str, ...]] = set()
        self._globals: set[str] = set()
        self._stored: set[str] = set()
        self._methods: set[tuple[str, ...] | None] = set()
        self._read: dict[Any, Any] = {}

    def refuse(self, reason: str) -> NoReturn:
        self.objection = self.objection or reason
        raise Untraceable(reason)

    def finish(self) -> None:
        """Breaks the cycles that would keep the module's weights until the collector runs."""
        self._read.clear()
        del self.follow

    def plain(self, value: Any) -> Any:
        def one(x: Any) -> Any:
            if type(x) in (Symbol, Star, View):
                return object.__getattribute__(x, "_node")
            return x if isinstance(x, _CONSTANTS) else self.refuse(f"it passes on a {type(x).__name__}")

        return mapped(value, one)

    def record(self, op: str, args: Any, kwargs: Any = None, function: Any = None) -> Symbol:
        if len(self.nodes) == _MOST_NODES:
            self.refuse(f"it has over {_MOST_NODES} steps")
        if op == "call" and _is_mutable((*args, *(kwargs or {}).values())):
            self.refuse("it hands a call a list or a dict, which that may change")
        self.nodes.append(Node(op, self.plain(tuple(args)), self.plain(kwargs or {}), function))
        return Symbol(self, self.nodes[-1])

    def rely_on(self, value: Any, name: str = "") -> None:
        """Notes a global that was read, or a function that was run."""
        self._globals.add(name)
        if inspect.isfunction(value) and not str(value.__globals__.get("__name__")).startswith("torch."):
            self.guards.append(apply(has_code, value, value.__code__))

    def rely_on_method(self, owner: Node, cls: type, name: str) -> Any:
        """Notes a method that is run, and those that it may reach by `super()`."""
        function = getattr(cls, name)
        is_chained = "super" in getattr(getattr(function, "__code__", None), "co_names", ())
        for base in [cls, *(each for each in cls.__mro__[1:] if is_chained and name in vars(each))]:
            self.guards.append(apply(_has_method, owner, base, name, getattr(base, name)))
            self.rely_on(getattr(base, name))
        return function

    def note_call(self, callee: Any) -> None:
        for cls in {stock_class(each) for each in callee.modules()} if isinstance(callee, torch.nn.Module) else ():
            self._stored |= _stored_by(cls)

    def check_states(self) -> None:
        """A graph does not say when an attribute is read, so no call in it may be able to change one."""
        callees = {node.args[0].path for node in self.nodes if node.op == "call"} - {None}
        owners = {path[:-1] if path in self._methods else path for path in callees if path}
        for path in self._states:
            if any(path[:at] in owners for at in range(1, len(path))) or not self._stored.isdisjoint(path[-1:]):
                self.refuse(f"it reads {'.'.join(path)}, which a call may change")
        for name in self._globals & self._stored:
            self.refuse(f"it reads {name}, which a call may change")

    def branch(self, condition: Node) -> bool:
        if self.branches == len(self.choices):
            self.choices.append(True)
        choice, self.branches = self.choices[self.branches], self.branches + 1
        self.guards.append(condition if choice else apply(operator.not_, condition))
        return choice

    def read(self, view: View, base: Node, owner: Any, name: str) -> Any:
        member = getattr(type(owner), name, None)
        if isinstance(owner, torch.nn.Module) and isinstance(member, property):
            return self.follow(member.fget, view)
        if (base, name) not in self._read:
            if not hasattr(owner, name):
                self.guards.append(apply(operator.not_, apply(hasattr, base, name)))
                raise AttributeError(name)
            self.guards += [apply(hasattr, base, name)] if self.may_lack else []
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
            function = self.rely_on_method(node.args[0], stock_class(owner), name)
            return types.MethodType(with_roots(function), view)
        is_fixed = isinstance(value, torch.nn.Module | torch.nn.Parameter)
        if not is_fixed and not stock_class(owner).__module__.startswith("torch.nn."):
            self._states.add(node.path or ())
        if isinstance(value, functools.partial) and not value.args and is_scalar((*value.keywords.values(),)):
            self.guards += [equal(apply(type, node), functools.partial), equal(attribute(node, "func"), value.func)]
            self.guards.append(equal(attribute(node, "keywords"), dict(value.keywords)))
            return value
        if isinstance(value, torch.Tensor) and getattr(owner, name) is not value:
            self.refuse(f"its {name} is computed whenever it is read")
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


class _StandIn:
    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder, self._node = recorder, node

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Symbol:
        raise NotImplementedError  # it lets PyTorch's functions take one as an argument, and a mode then records them

    def __hash__(self) -> int:
        self._recorder.refuse("it looks up its input in a set or a dict")

    def __repr__(self) -> str:
        self._recorder.has_text = True
        return self._node.op


class Star(_StandIn):
    """Any number of values that were unpacked. It can only be passed on."""

    __hash__ = _StandIn.__hash__

    def __eq__(self, other: object = None) -> bool:
        self._recorder.refuse("it looks into a list of unpacked sizes")

    __bool__ = __eq__


class Symbol(_StandIn):
    """A tensor, a size, or anything else that is known only in a call."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not bytecode.reads_member(sys._getframe(1)):
            self._recorder.refuse(f"it asks whether a value has the attribute {name}")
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

    def _is_known_ahead(self) -> bool:
        is_reshaped = any(each.op in _RESHAPES for each in self._recorder.nodes)
        return _is_metadata(self._node) and not (is_reshaped or any(each.op == "*" for each in ancestors(self._node)))

    def __bool__(self) -> bool:
        if self._is_known_ahead():
            return self._recorder.branch(self._node)
        if not bytecode.asserts(frame := sys._getframe(1)):
            self._recorder.refuse("it branches on its input")
        self._recorder.record(
            "assert", (self, f"{frame.f_code.co_qualname}, line {frame.f_lineno}"), None, torch._assert
        )
        return True

    def __iter__(self) -> Iterator[Symbol | Star]:
        step, recorder = bytecode.steps_from(sys._getframe(1))[0], self._recorder
        after, before = divmod(step.arg or 0, 256)
        if step.opname == "UNPACK_SEQUENCE":
            if self._node.op == "argument" or self._is_known_ahead():
                recorder.guards.append(apply(_has_length, self._node, before))
            elif self._node.op == "call":
                recorder.record("assert", (self, before), None, _check_length)
            return iter([self[at] for at in range(before)])
        if step.opname not in ("LIST_EXTEND", "UNPACK_EX"):
            recorder.refuse("it loops over its input")
        before, after, recorder.has_stars = (0, 0, True) if step.opname == "LIST_EXTEND" else (before, after, True)
        star = Star(recorder, Node("*", ((self[before : -after or None] if before or after else self)._node,)))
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
        recorder, _, owner = _parts(self)
        recorder.note_call(owner)
        return recorder.record("call", (self, *args), kwargs)

    def __bool__(self) -> bool:
        recorder, node, _ = _parts(self)
        return recorder.branch(apply(bool, node))

    def __eq__(self, other: object) -> bool:
        _parts(self)[0].refuse("it compares objects")

    def __repr__(self) -> str:
        _parts(self)[0].has_text = True
        return "object"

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
