"""The half of the tracer that evaluates expressions and follows calls."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from pantile.ir import limits
from pantile.ir.errors import Location
from pantile.language import calls, control, source, tiles
from pantile.language.context import Context, error
from pantile.language.purity import is_library, is_own, is_pantiles
from pantile.language.reach import Reach
from pantile.language.reads import MISSING
from pantile.language.spans import Span
from pantile.language.state import Closure, Frame
from pantile.language.tiles import Tile, Undefined

OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_FUNCTIONS: dict[type, Callable[..., Any]] = {
    **{node: getattr(operator, f"__{name}__") for node, name in OPERATORS.items()},
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_DEEPEST = 48  # calls within calls; each takes a dozen of Python's own frames


def _instead(name: str) -> str:
    """What to write for a method of NumPy's or PyTorch's arrays."""
    if name in ("to", "type", "float", "half", "bfloat16", "int", "long"):
        return "; `x.astype(dtype)` converts one"
    return f"; write `pt.{name}(x, ...)`" if name in sys.modules["pantile"].__all__ else ""


def defined(value: Any) -> Any:
    if isinstance(value, Undefined):
        raise error(value.reason)
    return value


class Evaluator(ABC):
    frame: Frame

    def __init__(self, context: Context) -> None:
        self.context, self.builder, self.reads = context, context.builder, context.reads
        self.use = Reach(self.reads, tracing=True).use
        self._calls = self._steps = self._entered = 0
        context.call = self.call

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    @abstractmethod
    def body(self, node: source.FunctionNode) -> Any:
        """Runs a function's body in the present frame, and gives what it returns."""

    def at(self, node: ast.expr | ast.stmt) -> None:
        """Makes `node` the place of the ops and errors that follow."""
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        file = self.frame.function.__code__.co_filename
        self.builder.location = Location(file, node.lineno, node.col_offset, end, self.frame.caller)

    def count_step(self, loop: ast.expr) -> None:
        """Notes one more iteration of a loop that runs at compile time."""
        self._steps += 1
        if self._steps > limits.STEPS:
            self.at(loop)
            raise error(
                f"this loop has not ended after the limit of {limits.STEPS} steps at compile time, "
                "which all of a kernel's loops share: `for i in range(n)` runs at run time"
            )

    def evaluate(self, node: ast.expr) -> Any:
        """An expression's value, for Python to do anything with. All that this may read is watched."""
        return self.use(self.hold(node))

    def hold(self, node: ast.expr) -> Any:
        """An expression's value, for the tracer alone: to name it, pass it to a helper, or ask for an attribute."""
        method = getattr(self, "_" + type(node).__name__.lower(), None)
        if method is None:
            self.at(node)
            raise error("this kind of expression cannot be used in a kernel")
        return method(node)

    def test(self, node: ast.expr) -> Tile | bool:
        value = self.evaluate(node)
        self.at(node)
        return self.truth(value)

    @staticmethod
    def truth(value: Any) -> Tile | bool:
        """A Python bool if the answer is known now, and otherwise a run-time one."""
        if not isinstance(value, Tile) or value.ndim:
            return bool(value)
        condition = tiles.truth(value)
        return condition if condition._value.constant is None else bool(condition._value.constant)

    def choose(self, condition: Tile | bool, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`then() if condition else otherwise()`, which runs only the side that is taken."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        variables, key = self.frame.variables, "$the result"
        control.branch(
            self.frame, condition, lambda: variables.update({key: then()}), lambda: variables.update({key: otherwise()})
        )
        return defined(variables.pop(key))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Closure):
            frame = Frame(
                function.frame.function, self.builder.location, source.assigned(function.node), function.frame
            )
            return self._enter(function.node, frame, function.defaults, function.keyword_defaults, args, kwargs)
        if isinstance(function, FunctionType):
            if not calls.is_users(function):
                return self._native(function, args, kwargs)
            node = None if inspect.isgeneratorfunction(function) else source.tree(function)
            if node is None:
                for each in (function, *args, *kwargs.values()):
                    self.use(each)
                return function(*args, **kwargs)
            return self.follow(function, node, self.builder.location, args, kwargs)
        if isinstance(function, MethodType) and calls.is_users(function.__func__):
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if isinstance(function, functools.partial):
            parts = [self.reads.attribute(function, name) for name in ("func", "args", "keywords")]
            return self.call(parts[0], *parts[1], *args, **{**parts[2], **kwargs})
        if isinstance(function, type):
            start = getattr(function, "__init__", None)
            if calls.is_users(start) and not any("__new__" in vars(base) for base in function.__mro__[:-1]):
                instance: Any = object.__new__(self.use(function))
                self.call(start, instance, *args, **kwargs)
                return instance
        elif calls.is_users(method := inspect.getattr_static(type(function), "__call__", None)):
            if not is_pantiles(method):
                self.reads.attribute(type(function), "__call__")
            return self.call(method, function, *args, **kwargs)
        if (function is getattr or function is hasattr) and len(args) in (2, 3) and not isinstance(args[0], Tile):
            return self._reflect(function, *args, **kwargs)
        if function is isinstance or function is callable or (function is type and len(args) == 1):
            return function(*args, **kwargs)
        return self._native(calls.BUILTINS.get(id(function), function), args, kwargs)

    def _reflect(self, function: Any, owner: Any, name: str, default: Any = MISSING) -> Any:
        """`getattr` and `hasattr`, which read one attribute as a dot does."""
        try:
            value = getattr(owner, name) if owner is None else self.attribute(owner, name)
        except AttributeError:
            if function is getattr and default is MISSING:
                raise
            return default if function is getattr else False
        return value if function is getattr else True

    def _native(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Functions that `map`, `reduce` or `sorted` call back are still followed."""
        if not is_own(getattr(function, "__module__", None)):
            args = [functools.partial(self.call, each) if calls.is_users(each) else each for each in args]
            kwargs = {key: functools.partial(self.call, x) if calls.is_users(x) else x for key, x in kwargs.items()}
        for each in (function, *args, *kwargs.values()):
            if not calls.is_users(each):
                self.use(each)
        return function(*args, **kwargs)

    def follow(
        self, function: FunctionType, node: source.FunctionNode, caller: Location | None, args: Any, kwargs: Any
    ) -> Any:
        self.reads.function(function)
        frame = Frame(function, caller, source.assigned(node))
        return self._enter(node, frame, function.__defaults__ or (), function.__kwdefaults__ or {}, args, kwargs)

    def _enter(self, node: source.FunctionNode, frame: Frame, defaults: Any, named: Any, args: Any, kwargs: Any) -> Any:
        try:
            bound = calls.parameters(node.args, defaults, named).bind(*args, **kwargs)
        except TypeError as problem:
            raise error(f"{getattr(node, 'name', 'the lambda')}: {problem}") from None
        if self._calls == _DEEPEST:
            raise error("calls are nested too deeply; recursion must end at compile time")
        self._entered += 1
        if self._entered > limits.CALLS:
            self.builder.location = self.builder.location and replace(self.builder.location, caller=None)
            raise error(
                f"this passes the limit of {limits.CALLS} calls at compile time: "
                "compute constants outside the kernel, and repeat with `range`, which is not unrolled"
            )
        bound.apply_defaults()
        frame.variables.update(bound.arguments)
        for packed in (bound.arguments[each.arg] for each in (node.args.vararg, node.args.kwarg) if each):
            for item in packed.values() if isinstance(packed, dict) else packed:
                self.use(item)
        outer, location = getattr(self, "frame", frame), self.builder.location
        self.frame, self._calls = frame, self._calls + 1
        try:
            result = self.body(node)
        finally:
            self.frame, self._calls = outer, self._calls - 1
        self.builder.location = location
        return defined(result)

    def closure(self, node: source.FunctionNode) -> Closure:
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        named = {each.arg: self.evaluate(value) for each, value in pairs if value is not None}
        return Closure(node, self.frame, tuple(self.evaluate(each) for each in node.args.defaults), named)

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is None:
            raise error(f"None has no attribute {name}; test an optional tensor with `is None` first")
        if isinstance(owner, Tile) and not hasattr(Tile, name):
            raise error(f"a tile has no attribute {name}" + _instead(name))
        if isinstance(owner, Tile | Span):
            return owner._reveal(name)
        member = getattr(type(owner), name, None)
        getter = member.fget if type(member) is property else None
        if calls.is_users(getter):
            if not is_pantiles(getter):
                self.reads.attribute(type(owner), name)
            return defined(self.call(getter, owner))
        if not self.reads.is_outside(owner) and not isinstance(member, FunctionType | MethodType):
            member = inspect.getattr_static(type(owner), name, None)
            if hasattr(member, "__get__") and not is_pantiles(type(owner)) and not is_library(type(owner)):
                self.use(self.reads.watch(member))
        return defined(self.reads.attribute(owner, name))

    def item(self, owner: Any, key: Any) -> Any:
        if owner is None:
            raise error("this is None, so it cannot be indexed; test an optional tensor with `is None` first")
        return defined(owner[key])

    def _lookup(self, name: str) -> Any:
        frame: Frame | None = self.frame
        while frame is not None:
            if name in frame.variables or name in frame.names:
                return frame.variables.get(name, MISSING)
            frame = frame.parent
        function = self.frame.function
        if name in function.__code__.co_freevars and function.__closure__:
            return self.reads.cell(function.__closure__[function.__code__.co_freevars.index(name)])
        return self.reads.global_(function, name)

    def _name(self, node: ast.Name) -> Any:
        value = self._lookup(node.id)
        if value is MISSING or isinstance(value, Undefined):
            self.at(node)
            raise error(f"{node.id} is not defined" if value is MISSING else value.reason)
        return value

    def _constant(self, node: ast.Constant) -> Any:
        return node.value

    def _attribute(self, node: ast.Attribute) -> Any:
        owner = self.hold(node.value)
        self.at(node)
        return self.attribute(owner, node.attr)

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.at(node)
        return self.item(owner, key)

    def _slice(self, node: ast.Slice) -> slice:
        return slice(*(None if part is None else self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def _items(self, nodes: Sequence[ast.expr], value_of: Callable[[ast.expr], Any]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.evaluate(node.value) if isinstance(node, ast.Starred) else [value_of(node)]
        return items

    def _tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts, self.evaluate))

    def _list(self, node: ast.List) -> list[Any]:
        return self._items(node.elts, self.evaluate)

    def _set(self, node: ast.Set) -> set[Any]:
        return set(self._items(node.elts, self.evaluate))

    def _dict(self, node: ast.Dict) -> dict[Any, Any]:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            entries.update(self.evaluate(value) if key is None else {self.evaluate(key): self.evaluate(value)})
        return entries

    def _call(self, node: ast.Call) -> Any:
        function, args = self.hold(node.func), self._items(node.args, self.hold)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.hold(keyword.value)
            kwargs.update(self.use(value) if keyword.arg is None else {keyword.arg: value})
        self.at(node)
        return self.call(function, *args, **kwargs)

    def _binop(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        self.at(node)
        return _FUNCTIONS[type(node.op)](left, right)

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        self.at(node)
        if isinstance(node.op, ast.Not):
            condition = self.truth(operand)
            return ~condition if isinstance(condition, Tile) else not condition
        return _FUNCTIONS[type(node.op)](operand)

    def _boolop(self, node: ast.BoolOp, position: int = 0) -> Any:
        value = self.evaluate(node.values[position])
        if position == len(node.values) - 1:
            return value
        self.at(node)
        sides = [lambda: self._boolop(node, position + 1), lambda: value]
        return self.choose(self.truth(value), *(sides if isinstance(node.op, ast.And) else reversed(sides)))

    def _compare(self, node: ast.Compare, position: int = 0, left: Any = None) -> Any:
        value_of = self.hold if all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops) else self.evaluate
        left = left if position else value_of(node.left)
        right = value_of(node.comparators[position])
        self.at(node)
        if isinstance(node.ops[position], ast.Is | ast.IsNot) and {type(left), type(right)} == {Tile, bool}:
            raise error("`is` cannot tell whether a run-time value is True or False; use ==, or the value itself")
        outcome = _FUNCTIONS[type(node.ops[position])](left, right)
        if position == len(node.ops) - 1:
            return outcome
        if isinstance(outcome, Tile) and outcome.ndim:
            return outcome & self._compare(node, position + 1, right)
        return self.choose(self.truth(outcome), lambda: self._compare(node, position + 1, right), lambda: False)

    def _ifexp(self, node: ast.IfExp) -> Any:
        return self.choose(self.test(node.test), lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    def _namedexpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        inner = self.frame
        while self.frame.comprehension and self.frame.parent:  # the name belongs to the function around it
            self.frame = self.frame.parent
        self.assign(node.target, value)
        self.frame = inner
        return value

    _lambda = closure

    def _joinedstr(self, node: ast.JoinedStr) -> str:
        return "".join(self.evaluate(part) for part in node.values)

    def _formattedvalue(self, node: ast.FormattedValue) -> str:
        value = self.evaluate(node.value)
        value = value if node.conversion < 0 else {"r": repr, "s": str, "a": ascii}[chr(node.conversion)](value)
        return format(value, self.evaluate(node.format_spec) if node.format_spec else "")

    def _comprehend(self, clauses: Sequence[ast.comprehension], make: Callable[[], Any]) -> list[Any]:
        """Comprehensions run at compile time, in a scope of their own."""

        def run(clause: ast.comprehension, *rest: ast.comprehension) -> Iterator[Any]:
            items = self.evaluate(clause.iter)
            self.at(clause.iter)
            for item in items:
                self.count_step(clause.iter)
                self.assign(clause.target, item)
                if all(self.test(condition) for condition in clause.ifs):
                    yield from run(*rest) if rest else [make()]

        outer = self.frame
        self.frame = Frame(outer.function, outer.caller, (), outer, comprehension=True)
        try:
            return list(run(*clauses))
        finally:
            self.frame = outer

    def _listcomp(self, node: ast.ListComp) -> list[Any]:
        return self._comprehend(node.generators, lambda: self.evaluate(node.elt))

    def _generatorexp(self, node: ast.GeneratorExp) -> Iterator[Any]:
        return iter(self._comprehend(node.generators, lambda: self.evaluate(node.elt)))

    def _setcomp(self, node: ast.SetComp) -> set[Any]:
        return set(self._comprehend(node.generators, lambda: self.evaluate(node.elt)))

    def _dictcomp(self, node: ast.DictComp) -> dict[Any, Any]:
        return dict(self._comprehend(node.generators, lambda: (self.evaluate(node.key), self.evaluate(node.value))))
