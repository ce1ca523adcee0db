"""Calls under Dynamo, which traces this module.

An operator that has ops of its own becomes one of them. Any other call becomes a call on plain data. Dynamo does not
look into that, and whatever runs or traces its graph makes the call as it would be made eagerly.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import UserDefinedObjectVariable

from pantile.frameworks.torch import library
from pantile.frameworks.torch.names import name_of, named
from pantile.frameworks.torch.values import decode, encode, specialised
from pantile.language.functions import Function
from pantile.runtime.frameworks import outside_compiler
from pantile.runtime.kernel import Kernel
from pantile.runtime.operator import REGISTRY, Operator

_F = TypeVar("_F", bound=Callable[..., Any])
_in_graph: Callable[[_F], _F] = torch.compiler.allow_in_graph
_constant: Callable[[_F], _F] = torch.compiler.assume_constant_result

_noted = threading.local()
_SCHEDULED: dict[str, Kernel] = {}


def call_operator(operator: Operator, tensors: Sequence[Any], options: Sequence[Any]) -> Any:
    """What the operator returns."""
    if operator.has_ops and not torch._C._are_functorch_transforms_active():
        outputs = library.call(operator, tensors, options)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return _call_operator(operator.key, encode((*tensors, *options), _name))


def call_kernel(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the kernel returns. Dynamo traces NumPy, whose arrays then cannot be a kernel's tensors or its constants."""
    if not _has_tensor((args, kwargs)) or any(_has_array(kwargs.get(name)) for name in kernel._definition.constants):
        torch._dynamo.graph_break(msg="a Pantile kernel in a graph takes no NumPy tensors or compile-time values")
        return outside_compiler(type(kernel)._unbundled)(kernel, *args, **kwargs)
    return _call_kernel(_name(kernel), encode((tuple(args), dict(kwargs)), _name))


def using(kernel: Kernel, schedule: Any) -> Kernel:
    """`kernel.using(schedule)`, which is made once."""
    return _SCHEDULED[_schedule(_name(kernel), encode(schedule, _name))]


def _has_tensor(value: Any) -> bool:
    if isinstance(value, Function):
        value = value._tensors
    if isinstance(value, (tuple, list, dict)):
        return any([_has_tensor(item) for item in (value.values() if isinstance(value, dict) else value)])  # noqa: C419
    return isinstance(value, torch.Tensor)


def _has_array(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any([_has_array(item) for item in value])  # noqa: C419
    return isinstance(value, (np.ndarray, np.generic))


@_in_graph
def _call_kernel(name: str, arguments: Any) -> Any:
    args, kwargs = decode(arguments)
    return named(name)._unbundled(*args, **kwargs)


@_in_graph
def _call_operator(key: str, arguments: Any) -> Any:
    return REGISTRY[key](*specialised(decode(arguments)))


@_constant
def _schedule(name: str, schedule: Any) -> str:
    key = f"{name} {schedule}"
    if key not in _SCHEDULED:
        _SCHEDULED[key] = named(name).using(decode(schedule))
    return key


def _name(value: Any) -> str:
    """`name_of`, with a guard that the graph is only used for this very object."""
    if not torch.compiler.is_dynamo_compiling():
        return name_of(value)
    comptime(_note)
    return _noted_name()


def _note(context: Any) -> None:
    """Dynamo's own guard on a function is on its code, which two closures share."""
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    is_object = isinstance(variable, UserDefinedObjectVariable)
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    elif is_object or not variable.is_python_constant():
        context.graph_break("a Pantile kernel's compile-time value is an object that the compiled function makes")
    _noted.name = name_of(variable.value if is_object else variable.as_python_constant())


@_constant
def _noted_name() -> str:
    name: str = _noted.name
    return name
