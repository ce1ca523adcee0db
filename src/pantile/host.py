"""Operators of your own: several kernels behind one call, with a gradient, under every framework.

An operator's `forward` and `backward` are host code. They take `Array`s, which have a shape, a dtype and strides but no
data, and call kernels on them. They run once for each kind of call, and later calls replay their launches.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import pantile.ops  # noqa: F401 - the library's operators take their names in `torch.ops.pantile` first
from pantile.language.reach import watch_call
from pantile.runtime import operator
from pantile.runtime.array import Array, empty, zeros
from pantile.runtime.inspection import compile_call
from pantile.runtime.movement import copy
from pantile.runtime.recorder import recording, target
from pantile.runtime.spec import TensorSpec

__all__ = ["Array", "Operator", "compile_call", "copy", "empty", "target", "zeros"]

_OWN_ARGUMENTS = ("save", "grads", "residuals")


class Operator(operator.Operator):
    """An operator. Call it with its tensors and then its options, all by position.

    It takes PyTorch tensors, JAX arrays or NumPy arrays, and returns one output alone or several in a tuple. It works
    under autograd, `torch.compile`, `torch.func` and JAX's transforms. JAX arrays never change, so there the new values
    of the tensors that it writes follow the outputs.

    Args:
        name: Its name in messages and in `torch.ops.pantile`.
        tensors: The names of its tensors, such as "x weight bias?". Those with `?` may be None, and those with `!` are
            written in place.
        options: Each option's type: bool, int, float, str, tuple (of integers), `pt.DType` or `pt.Function`, with
            `| None` if it may be None. The three functions get the options by keyword.
        shapes: `shapes(*specs) -> (outputs, residuals)`, two lists of `pt.TensorSpec`. Residuals are what `backward`
            needs: list an input's or output's own spec to keep that tensor. Sizes may be symbolic, so never call `int`.
        forward: `forward(*arrays, save) -> (outputs, residuals)`, as `shapes` said. Residuals only count if `save`.
        backward: `backward(grads, residuals, wanted) -> gradients`, one for each tensor. `grads` has None for an output
            that was not used, and `wanted` has None for a tensor that needs no gradient, and else its spec. After the
            outputs' gradients come those of the new values of the written tensors that are not `constant`.
        autocast: Whether its inputs follow `torch.autocast`, as a GEMM's do.
        constant: The names of tensors that have no gradient, such as running statistics. Writing one is not
            differentiated.
        key: Its name in `torch.ops.pantile`, and so in saved programs, if another operator has the same `name`.
    """

    def __init__(
        self,
        name: str,
        tensors: str,
        options: Mapping[str, Any],
        shapes: Callable[..., Any],
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        *,
        autocast: bool = False,
        constant: str = "",
        key: str = "",
    ) -> None:
        if not _is_name(name) or name.endswith("_backward"):
            raise ValueError(f"Operator: name must be an identifier that does not end in _backward, got {name!r}")
        if key and (not _is_name(key) or key.endswith("_backward")):
            raise ValueError(f"{name}: key must be an identifier that does not end in _backward, got {key!r}")
        if not isinstance(tensors, str):
            raise TypeError(f'{name}: tensors must be a string such as "x weight", got {tensors!r}')
        if not isinstance(options, Mapping):
            raise TypeError(f"{name}: options must map names to types, got {options!r}")
        names = [*(word.rstrip("?!") for word in tensors.split()), *options]
        if not isinstance(constant, str) or not set(constant.split()) <= set(names) - set(options):
            raise ValueError(f"{name}: constant must be a string of some of its tensors' names, got {constant!r}")
        for each in names:
            if not _is_name(each) or each in _OWN_ARGUMENTS or names.count(each) > 1:
                raise ValueError(
                    f"{name}: tensors and options must have distinct identifiers for names, "
                    f"other than {', '.join(_OWN_ARGUMENTS)}, got {each!r}"
                )
        super().__init__(
            name,
            tensors,
            options,
            _guarded(name, "shapes", shapes, TensorSpec),
            _guarded(name, "forward", forward, Array),
            None if backward is None else _guarded(name, "backward", backward, Array),
            autocast=autocast,
            constant=constant,
            key=key or "",
        )
        self.has_ops = not self.written  # an op that writes needs its number of outputs, which only a call tells


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and name.isascii()


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(each is None or isinstance(each, kind) for each in value)


def _guarded(owner: str, role: str, function: Callable[..., Any], kind: type) -> Callable[..., Any]:
    """The function, with its result checked. What it records lapses when something that it reads changes."""
    if not callable(function):
        raise TypeError(f"{owner}: {role} must be a function, got {function!r}")

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if role == "backward":
            wanted, fits = "a list of Arrays, one for each tensor", _is_list(result, kind)
        else:
            wanted = f"two lists of {kind.__name__}s, the outputs and the residuals"
            fits = isinstance(result, list | tuple) and len(result) == 2 and all(_is_list(x, kind) for x in result)
        if not fits:
            raise TypeError(f"{owner}: {role} must return {wanted}, got {result!r}")
        if (plan := recording.get()) is not None and (check := watch_call(function)) is not None:
            plan.depend_on(check)
        return result

    return guarded
