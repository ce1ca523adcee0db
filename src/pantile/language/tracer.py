"""Runs a kernel's Python from its syntax tree, so that branches and loops can depend on run-time values.

An `if` that holds a `return`, `break` or `continue` takes the rest of its block into each of its sides. Every exit
then ends a block, and only has to leave a note in a hidden variable for the function or loop around it.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from pantile.ir.errors import CompileError, LocatedError
from pantile.language import control, grid, source
from pantile.language.context import error
from pantile.language.expressions import OPERATORS, Evaluator
from pantile.language.state import Frame
from pantile.language.tiles import Tile, Undefined

_RETURNED, _RESULT, _BROKE = "$returned", "$the returned value", "$broke"


class _RaisedError(Exception):
    """Carries the exception of a kernel's own `raise` past the handler that locates all others."""


class Tracer(Evaluator):
    def run(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        node = source.tree(function)
        if node is None:
            raise CompileError(
                f"the source of {function.__name__} is not available; define kernels in a file or a notebook",
                source.locate(function),
            )
        for value in kwargs.values():
            self.reads.watch(value)
        try:
            result = self.follow(function, node, None, args, kwargs)
        except _RaisedError as raised:
            raise raised.args[0] from None
        except LocatedError as problem:
            problem.location = problem.location or self.builder.location
            raise problem.with_traceback(None) from None  # the tracer's own frames would bury the user's line
        except Exception as problem:
            raise CompileError(f"{type(problem).__name__}: {problem}", self.builder.location) from problem
        if self.reads.unknown is not None:
            text = f"{self.reads.unknown} cannot be watched for changes, so every call traces the kernel again"
            self.context.program.notes.append((text, source.locate(function)))
        if result is not None:
            raise error(f"a kernel stores its results and returns nothing, but {function.__name__} returns {result!r}")

    def body(self, node: source.FunctionNode) -> Any:
        if isinstance(node, ast.Lambda):
            return self.evaluate(node.body)
        self.frame.variables.update({_RETURNED: False, _RESULT: None, _BROKE: False})
        self.block(node.body)
        return self.frame.variables[_RESULT]

    def block(self, statements: Sequence[ast.stmt]) -> None:
        variables = self.frame.variables
        for position, statement in enumerate(statements):
            if isinstance(statement, ast.If):
                rest = statements[position + 1 :] if source.exits(statement) else None
                self._branch(statement, rest or ())
                if rest is not None:
                    return
            elif isinstance(statement, ast.Return):
                variables.update({_RESULT: statement.value and self.evaluate(statement.value), _RETURNED: True})
                return
            elif isinstance(statement, ast.Break | ast.Continue):
                variables[_BROKE] = isinstance(statement, ast.Break)
                return
            else:
                self.at(statement)
                method = getattr(self, "_run_" + type(statement).__name__.lower(), None)
                if method is None:
                    raise error("this kind of statement cannot be used in a kernel")
                method(statement)
                if variables[_RETURNED] is True:
                    return

    def _branch(self, node: ast.If, rest: Sequence[ast.stmt]) -> None:
        condition = self.test(node.test)
        then, otherwise = [*node.body, *rest], [*node.orelse, *rest]
        if isinstance(condition, bool):
            self.block(then if condition else otherwise)
        else:
            control.branch(self.frame, condition, lambda: self.block(then), lambda: self.block(otherwise))

    def _step(self, node: ast.For | ast.While, *, unrolled: bool) -> Tile | bool:
        """Runs a loop's body once, and gives whether the loop ends there."""
        variables = self.frame.variables
        outer, variables[_BROKE] = variables[_BROKE], False
        self.block(node.body)
        broke, variables[_BROKE] = variables[_BROKE], outer
        if variables[_RETURNED] is not False and not (unrolled and variables[_RETURNED] is True):
            self.at(node)
            raise error("a run-time decision cannot return from inside a loop; use break, and return after it")
        return variables[_RETURNED] or self.truth(broke)

    def _run_for(self, node: ast.For) -> None:
        if node.orelse:
            raise error("a loop in a kernel cannot have an else")
        items = self.evaluate(node.iter)
        self.at(node.iter)
        if isinstance(items, range) and items:
            items = grid.counted(items.start, items.stop, items.step)
        if not isinstance(items, grid.Loop):
            self._unrolled(node, items)
            return

        def step(item: Any) -> Tile | bool:
            self.assign(node.target, item)
            return self._step(node, unrolled=False)

        targets = [each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)]
        place = self.builder.location
        undefined = {
            name: Undefined(f"{name} belongs to the run-time loop at {place}, which has ended") for name in targets
        }
        self.frame.variables.update(undefined)
        control.for_loop(self.frame, source.assigned(node), items, step)
        self.frame.variables.update(undefined)

    def _unrolled(self, node: ast.For, items: Iterable[Any]) -> None:
        ended: Tile | bool = False
        for item in items:
            self.count_step(node.iter)

            def step(item: Any = item) -> Tile | bool:
                self.assign(node.target, item)
                return self._step(node, unrolled=isinstance(ended, bool))  # noqa: B023

            ended = self.choose(ended, lambda: True, step)
            if ended is True:
                return

    def _run_while(self, node: ast.While) -> None:
        """Steps run at compile time for as long as their condition is known, unless they break at run time."""
        if node.orelse:
            raise error("a loop in a kernel cannot have an else")

        def step(unrolled: bool = False) -> Tile | bool:
            return self.truth(
                self.choose(self._step(node, unrolled=unrolled), lambda: False, lambda: self.test(node.test))
            )

        condition = self.test(node.test)
        while condition is True:
            self.count_step(node.test)
            condition = step(unrolled=True)
        self.at(node.test)
        if condition is not False:
            control.while_loop(self.frame, source.assigned(node), condition, step)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if isinstance(value, Tile) and value._value.name is None and value._value.constant is None:
                value._value.name = target.id
            self._owner(target.id).variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self.at(target)
            self._unpack(target.elts, list(value))
        else:
            self._store(target, *self._place(target), value)

    def _owner(self, name: str) -> Frame:
        if name not in self.frame.shared:
            return self.frame
        frame = self.frame.parent
        while frame is not None and name not in frame.variables and name not in frame.names:
            frame = frame.parent
        if frame is None:
            raise error(f"{name} is defined outside the kernel, so it cannot be assigned")
        return frame

    def _unpack(self, targets: Sequence[ast.expr], items: list[Any]) -> None:
        star = next((i for i, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
        if star is not None and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - 1 - star)
            items[star:end] = [items[star:end]]
        if len(items) != len(targets):
            raise error(f"cannot unpack {len(items)} values into {len(targets)}")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _place(self, target: ast.expr) -> tuple[Any, Any]:
        assert isinstance(target, ast.Subscript | ast.Attribute)
        owner = self.evaluate(target.value)
        key = self.evaluate(target.slice) if isinstance(target, ast.Subscript) else target.attr
        self.at(target)
        return owner, key

    def _store(self, target: ast.expr, owner: Any, key: Any, value: Any) -> None:
        self.at(target)
        if owner is None:
            raise error("this is None, so it cannot be written; test an optional tensor with `is None` first")
        if self.reads.is_outside(owner):
            raise error("this object is defined outside the kernel, so the kernel cannot change it")
        (operator.setitem if isinstance(target, ast.Subscript) else setattr)(owner, key, value)

    def _run_assign(self, node: ast.Assign) -> None:
        named = all(isinstance(target, ast.Name) for target in node.targets)
        value = self.hold(node.value) if named else self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _run_annassign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _run_augassign(self, node: ast.AugAssign) -> None:
        target, update = node.target, getattr(operator, f"__i{OPERATORS[type(node.op)]}__")
        if isinstance(target, ast.Name):
            old = self._name(target)
        else:
            owner, key = self._place(target)
            old = self.item(owner, key) if isinstance(target, ast.Subscript) else self.attribute(owner, key)
        operand = self.evaluate(node.value)
        self.at(node)
        if isinstance(target, ast.Name):
            self.assign(target, update(old, operand))
        else:
            self._store(target, owner, key, update(old, operand))

    def _run_expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _run_pass(self, node: ast.Pass) -> None:
        return

    def _run_nonlocal(self, node: ast.Nonlocal) -> None:
        self.frame.shared.update(node.names)

    def _run_functiondef(self, node: ast.FunctionDef) -> None:
        function: Any = self.closure(node)
        for decorator in reversed(node.decorator_list):
            function = self.call(self.evaluate(decorator), function)
        self.frame.variables[node.name] = function

    def _run_assert(self, node: ast.Assert) -> None:
        holds = self.test(node.test)
        if isinstance(holds, Tile):
            raise error("assert needs a condition that is known at compile time")
        if not holds:
            message = f": {self.evaluate(node.msg)}" if node.msg else ""
            self.at(node.test)
            raise error(f"assertion failed{message}")

    def _run_raise(self, node: ast.Raise) -> None:
        problem = self.evaluate(node.exc) if node.exc else RuntimeError("there is no exception to raise again")
        problem = problem() if isinstance(problem, type) else problem
        self.at(node)
        if self.context.depth:
            raise error(f"a kernel cannot raise at run time, and this is inside a run-time loop or branch: {problem!r}")
        if self.builder.location is not None:
            problem.add_note(self.builder.location.show())
        raise _RaisedError(problem)
