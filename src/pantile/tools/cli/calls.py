"""The call that a command is asked for: an operator or a user's function, with its shapes and settings."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from pantile.ir.dtypes import DType
from pantile.language.binding import WrongDType
from pantile.ops._registry import Benchmark, Entry, entries
from pantile.runtime.array import Array
from pantile.runtime.kernel import Kernel, stand_in
from pantile.runtime.operator import Operator
from pantile.runtime.recorder import record
from pantile.runtime.spec import TensorSpec, as_dtype

_LOADED = "__pantile_file__"


@dataclass(frozen=True)
class Call:
    """`function` takes `inputs` and `settings` by name. `scope` has the globals of a user's file."""

    name: str
    function: Callable[..., Any]
    inputs: dict[str, TensorSpec]
    settings: dict[str, Any]
    scope: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        return self.function(**dict(zip(self.inputs, arrays, strict=False)), **named, **self.settings)


def parse(what: str, shapes: Sequence[str], dtype: str, settings: Sequence[str]) -> Call:
    """Raises ValueError for anything that the user got wrong."""
    chosen, given = as_dtype(dtype), dict(map(setting, settings))
    if ":" in what:
        file, name = what.rsplit(":", 1)
        scope = run_file(file)
        if not callable(function := scope.get(name)):
            raise ValueError(f"{file} has no kernel or function named {name}")
        parameters = _parameters(function)
        free = [each for each in parameters if each.kind is not each.KEYWORD_ONLY and each.name not in given]
        call = Call(name, _by_name(function, parameters), _inputs(name, free, shapes, {}, chosen), given, scope)
        for scalar in (each for each in _scalars(function) if each in call.inputs):
            raise ValueError(f"{name}: {scalar} is no tensor, so it takes no shape: give it as --set {scalar}=VALUE")
        return _as_declared(call, {each.name for each, text in zip(free, shapes) if ":" not in text})
    (entry,) = entries([what])
    if not shapes:
        case = typical(entry).case
        fixed = fixed_dtypes(entry)
        inputs = {name: TensorSpec(spec.shape, fixed.get(name, chosen)) for name, spec in case.specs.items()}
        return Call(what, entry.function, inputs, {**case.options, **given})
    tensors = {name for case in entry.cases for name in case.inputs} - given.keys()
    parameters = [each for each in inspect.signature(entry.function).parameters.values() if each.name in tensors]
    return Call(what, entry.function, _inputs(what, parameters, shapes, fixed_dtypes(entry), chosen), given)


def _scalars(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, Kernel):
        return [scalar.name for scalar in function._definition.scalars]
    return [*function.options] if isinstance(function, Operator) else []


def _as_declared(call: Call, unsaid: set[str]) -> Call:
    """Gives each input whose dtype was left unsaid the one that a kernel declares for it, however deep in the call."""
    if not unsaid:
        return call
    arrays = {name: stand_in(call.name, name, spec) for name, spec in call.inputs.items()}
    try:
        record(lambda _: [call(**arrays)][:0], [], None)
    except WrongDType as wrong:
        if isinstance(wrong.tensor, Array) and (name := wrong.tensor.memory.name) in unsaid:
            spec = TensorSpec(call.inputs[name].shape, wrong.declared)
            return _as_declared(replace(call, inputs={**call.inputs, name: spec}), unsaid - {name})
    except Exception:  # the call needs data or a GPU, or is wrong in a way that the command will report
        pass
    return call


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
    """A kernel's are its function's, less the outputs. An operator's are its tensors and its options."""
    if isinstance(function, Operator):
        make = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return [make(name) for name in (*function.tensors, *function.options)]
    if not isinstance(function, Kernel):
        return [*inspect.signature(function).parameters.values()]
    outputs = {operand.name for operand in function._definition.outputs}
    return [each for each in inspect.signature(function).parameters.values() if each.name not in outputs]


def _by_name(function: Callable[..., Any], parameters: Sequence[inspect.Parameter]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        bound = inspect.Signature(parameters).bind(**arguments)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    return call


def fixed_dtypes(entry: Entry) -> dict[str, DType]:
    """Those of the inputs that never take the call's own, such as indices."""
    specs = [pair for case in entry.cases for pair in case.specs.items()]
    following = {name for name, spec in specs if spec.dtype is None}
    return {name: spec.dtype for name, spec in reversed(specs) if spec.dtype and name not in following}


def _inputs(
    owner: str, parameters: Sequence[inspect.Parameter], shapes: Sequence[str], fixed: Mapping[str, DType], dtype: DType
) -> dict[str, TensorSpec]:
    if not sum(each.default is each.empty for each in parameters) <= len(shapes) <= len(parameters):
        names = ", ".join(each.name if each.default is each.empty else f"[{each.name}]" for each in parameters)
        raise ValueError(f"{owner} takes shapes for {names}, got {len(shapes)} (--set gives a value that is no tensor)")
    inputs = {}
    for parameter, text in zip(parameters, shapes, strict=False):
        if not (match := re.fullmatch(r"([0-9]+(?:[x,][0-9]+)*)(?::(\w+))?", text)):
            raise ValueError(f"a shape is written like 8192x4096 or 64:int32, got {text!r}")
        own = as_dtype(match[2], f"the dtype of {parameter.name}") if match[2] else fixed.get(parameter.name, dtype)
        inputs[parameter.name] = TensorSpec(tuple(map(int, re.split("[x,]", match[1]))), own)
    return inputs
