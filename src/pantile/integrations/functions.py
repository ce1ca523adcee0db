"""What the rules share that find a function by its signature, the ATen operators that it runs, and a probe."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pantile.integrations import probing, varlen
from pantile.integrations.redirects import global_names, nested

_LARGEST_CONSTANT = 8
_MOVES = frozenset(
    """_to_copy _unsafe_view _reshape_alias alias as_strided cat clone constant_pad_nd copy_ detach empty empty_like
    expand lift_fresh new_zeros ones permute repeat select slice split split_with_sizes squeeze t transpose unsqueeze
    view zeros zeros_like""".split()  # noqa: SIM905
)
_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MARKS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")


def codes(function: Any, depth: int = 3) -> list[types.CodeType] | None:
    """Its code and that of the functions that it calls, or None if these hide what a probe would miss.

    That is a threshold on a size, a write to something that lasts, a global setting, or a use of further keywords.
    """
    if not inspect.isfunction(function) or function.__closure__ or not depth:
        return None
    found, keywords = nested(function.__code__), inspect.getargs(function.__code__).varkw
    for step in (step for code in found for step in dis.get_instructions(code)):
        values = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        is_constant, is_local = step.opname == "LOAD_CONST", "FAST" in step.opname or "DEREF" in step.opname
        if is_constant and any(type(each) is int and abs(each) > _LARGEST_CONSTANT for each in values):
            return None
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL") or (is_local and keywords in values):
            return None
    for value in (function.__globals__.get(name, torch) for name in global_names(function.__code__)):
        is_fixed = inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, Mapping)
        if (inner := [] if is_fixed else codes(value, depth - 1)) is None:
            return None
        found += inner
    return found


def names(function: Any) -> frozenset[str]:
    """The globals and attributes that its `codes` name."""
    return frozenset(name for code in codes(function) or () for name in code.co_names)


def result(operators: frozenset[str], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """That of a call, or None if it raises, or does more than move values and run these ATen operators."""
    results = []
    try:
        ran = probing.operations(lambda: results.append(function(*args, **kwargs)))
    except _ERRORS:
        return None
    return results[0] if ran <= operators | _MOVES else None


@dataclasses.dataclass(frozen=True)
class Signature:
    """A function's parameters, and the defaults of those that have one."""

    names: tuple[str, ...]
    defaults: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(function: Any) -> Signature | None:
        """None unless each may be given by position or by name, and the defaults are plain values."""
        given = inspect.signature(function, follow_wrapped=False).parameters.values()
        named = [each for each in given if each.kind is not each.VAR_KEYWORD]
        defaults = tuple((each.name, each.default) for each in named if each.default is not each.empty)
        is_plain = all(isinstance(value, int | float | str | tuple | None) for _, value in defaults)
        is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in named)
        return Signature(tuple(each.name for each in named), defaults) if is_plain and is_simple else None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """A call's arguments by name, with the defaults. None if it lacks one, or has too many."""
        given = {**dict(self.defaults), **dict(zip(self.names, args)), **kwargs}
        return given if len(args) <= len(self.names) and all(name in given for name in self.names) else None


def packed_sequences(x: torch.Tensor, given: Mapping[str, Any]) -> varlen.PackedSequences | None:
    """Those of x, `[B, T, ...]`, that a patched model has found, or else that a call's own keywords mark."""
    if varlen.ARGUMENT in given:
        found: varlen.PackedSequences | None = given[varlen.ARGUMENT]
        return found
    return varlen.find(x, {name: given.get(name) for name in _MARKS}, None)


def as_stock(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], what: str) -> Any:
    """Makes a call that Pantile does not take, unless it has packed sequences."""
    if (packed := kwargs.get(varlen.ARGUMENT)) is not None:
        packed.refuse(f"they would see each other in a {what} that runs its stock code")
    return function(*args, **kwargs)
