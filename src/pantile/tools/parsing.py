"""Makes a `Call` of what a command is given: an operator or a user's function, with its shapes and settings."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from pantile.ir.dtypes import DType
from pantile.language.binding import WrongDType
from pantile.ops._registry import Benchmark, Case, Entry, Input, entries
from pantile.runtime.array import Array
from pantile.runtime.kernel import Kernel, stand_in
from pantile.runtime.operator import Operator
from pantile.runtime.recorder import record
from pantile.runtime.spec import as_dtype
from pantile.tools.calls import Call, clear

_LOADED = "__pantile_file__"


def parse(
    what: str, shapes: Sequence[str] = (), dtype: str = "bfloat16", settings: Sequence[str] = (), backward: bool = False
) -> Call:
    """An operator with no shapes makes its typical call. Raises ValueError for anything that the user got wrong."""
    chosen, options = as_dtype(dtype), dict(map(setting, settings))
    if ":" in what:
        file, name = what.rsplit(":", 1)
        return replace(_users_call(file, name, shapes, chosen, options), backward=backward)
    (entry,) = entries([what])
    if shapes:
        return operator_call(entry, shapes, chosen, options, backward)
    case = typical(entry).case
    return Call.of(entry, replace(case, options={**case.options, **options}, dtype=chosen), backward)


def operator_call(entry: Entry, shapes: Sequence[str], dtype: DType, options: dict[str, Any], backward: bool) -> Call:
    """An input is laid out and scaled as in the operator's benchmarks, where those agree."""
    tensors = {name for case in entry.cases for name in case.inputs} - options.keys()
    parameters = [each for each in inspect.signature(entry.function).parameters.values() if each.name in tensors]
    fixed, inputs = _fixed_dtypes(entry), {}
    for name, (shape, said) in _shapes(entry.name, parameters, shapes).items():
        own = said or fixed.get(name, dtype)
        usual = [each.case.specs[name] for each in entry.benchmarks if name in each.case.inputs] or [Input(shape)]
        orders = {each.order for each in usual if len(each.shape) == len(shape)}
        order = orders.pop() if len(orders) == 1 else None
        edit = clear if _may_index(own) and any(each.edit for each in usual) else None
        inputs[name] = Input(shape, None if own is dtype else own, usual[0].mean, usual[0].scale, order, edit)
    return Call.of(entry, Case("", inputs, options, dtype), backward)


def _users_call(file: str, name: str, shapes: Sequence[str], dtype: DType, options: dict[str, Any]) -> Call:
    """An input whose dtype is left unsaid gets the one that a kernel declares for it, however deep in the call."""
    scope = run_file(file)
    if not callable(function := scope.get(name)):
        raise ValueError(f"{file} has no kernel or function named {name}")
    parameters = _parameters(function)
    free = [each for each in parameters if each.kind is not each.KEYWORD_ONLY and each.name not in options]
    given = _shapes(name, free, shapes)
    for scalar in (each for each in _scalars(function) if each in given):
        raise ValueError(f"{name}: {scalar} is no tensor, so it takes no shape: give it as --set {scalar}=VALUE")
    dtypes = {key: said for key, (_, said) in given.items() if said}
    while True:
        inputs = {key: _plain_input(shape, dtypes.get(key, dtype), dtype) for key, (shape, _) in given.items()}
        call = Call(name, _by_name(function, parameters), Case("", inputs, options, dtype), scope=scope)
        if not (unsaid := given.keys() - dtypes.keys()) or not (declared := _first_declared(call, unsaid)):
            return call
        dtypes |= declared


def _plain_input(shape: tuple[int, ...], own: DType, usual: DType) -> Input:
    return Input(shape, None if own is usual else own, edit=clear if _may_index(own) else None)


def _may_index(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bytes > 1


def _scalars(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, Kernel):
        return [scalar.name for scalar in function._definition.scalars]
    return [*function.options] if isinstance(function, Operator) else []


def _first_declared(call: Call, unsaid: set[str]) -> dict[str, DType]:
    """The dtype of the first input that a kernel declares otherwise, if it is among these."""
    arrays = {name: stand_in(call.name, name, spec) for name, spec in call.specs.items()}
    try:
        record(lambda _: [call.function(**arrays, **call.case.options)][:0], [], None)
    except WrongDType as wrong:
        if wrong.declared and isinstance(wrong.tensor, Array) and (name := wrong.tensor.memory.name) in unsaid:
            return {name: wrong.declared}
    except Exception:  # the call needs data or a GPU, or is wrong in a way that the command will report
        pass
    return {}


def typical(entry: Entry) -> Benchmark:
    """What stands for an operator's call when no shapes are given."""
    return max(entry.benchmarks, key=lambda benchmark: (benchmark.quick, not benchmark.backward))


def setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip().isidentifier():
        raise ValueError(f"--set is written like causal=True, got {text!r}")
    try:
        return name.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError):
        return name.strip(), value.strip()


def run_file(file: str, arguments: Sequence[str] | None = None) -> dict[str, Any]:
    """Gives a file's globals. With `arguments` it runs as Python would run it, and may exit with success."""
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}")
    path, module = os.path.abspath(file), ModuleType(_LOADED if arguments is None else "__main__")
    module.__file__ = path
    before = sys.argv, sys.modules.get(module.__name__), os.getcwd()
    sys.argv, sys.modules[module.__name__] = [file, *(arguments or ())], module
    if os.path.dirname(path) not in sys.path:
        sys.path.insert(0, os.path.dirname(path))
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as ending:
        if ending.code or arguments is None:
            raise
    finally:
        sys.argv, sys.modules[module.__name__] = before[0], before[1] or module
        os.chdir(before[2])
    return vars(module)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A kernel's are its function's, less the outputs, with a bundle's fields in its place.

    An operator's are its tensors and its options.
    """
    if isinstance(function, Operator):
        make = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return [make(name) for name in (*function.tensors, *function.options)]
    if not isinstance(function, Kernel):
        return [*inspect.signature(function).parameters.values()]
    outputs, bundles = {operand.name for operand in function._definition.outputs}, function._definition.bundles
    flat = bundles.parameters if bundles else inspect.signature(function).parameters.values()
    return [each for each in flat if each.name not in outputs]


def _by_name(function: Callable[..., Any], parameters: Sequence[inspect.Parameter]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        if isinstance(function, Kernel) and (bundles := function._definition.bundles):
            flat = {**function._definition.defaults, **arguments}
            positional = {each.name for each in parameters if each.kind is not each.KEYWORD_ONLY}
            constants = {name: value for name, value in arguments.items() if name not in positional}
            return function(*[bundles._gather(slot, flat) for slot in bundles._passed], **constants)
        bound = inspect.Signature(parameters).bind(**arguments)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    return call


def _fixed_dtypes(entry: Entry) -> dict[str, DType]:
    """Those of the inputs that never take the call's own, such as indices."""
    specs = [pair for case in entry.cases for pair in case.specs.items()]
    following = {name for name, spec in specs if spec.dtype is None}
    return {name: spec.dtype for name, spec in reversed(specs) if spec.dtype and name not in following}


def _shapes(
    owner: str, parameters: Sequence[inspect.Parameter], shapes: Sequence[str]
) -> dict[str, tuple[tuple[int, ...], DType | None]]:
    """Each input's shape, and its dtype if that is given."""
    if not sum(each.default is each.empty for each in parameters) <= len(shapes) <= len(parameters):
        names = ", ".join(each.name if each.default is each.empty else f"[{each.name}]" for each in parameters)
        raise ValueError(f"{owner} takes shapes for {names}, got {len(shapes)} (--set gives a value that is no tensor)")
    given = {}
    for parameter, text in zip(parameters, shapes, strict=False):
        if not (match := re.fullmatch(r"([0-9]+(?:[x,][0-9]+)*)(?::(\w+))?", text)):
            raise ValueError(f"a shape is written like 8192x4096 or 64:int32, got {text!r}")
        said = as_dtype(match[2], f"the dtype of {parameter.name}") if match[2] else None
        given[parameter.name] = tuple(map(int, re.split("[x,]", match[1]))), said
    return given
