"""The rule for functions that apply rotary positions. The tables stay the model's own, so any scaling works."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost, methods, nested, snapshot
from pantile.integrations.replacements import stock_class
from pantile.integrations.rotary import probes
from pantile.integrations.rotary.forms import Form, Rotation

# Code that names only these moves and multiplies values, so it is safe to run, and has no threshold to miss.
_NAMES = frozenset(
    """torch AssertionError enumerate len tuple shape size dim ndim dtype device float float32 to type_as contiguous
    unsqueeze view reshape flatten unflatten transpose chunk split unbind cat concat stack repeat_interleave neg
    view_as_complex view_as_real""".split()  # noqa: SIM905
)


def _only_moves(function: Any, depth: int = 0) -> bool:
    """Whether its code, and that of the functions that it calls, has only `_NAMES` and small integers."""
    if not inspect.isfunction(function) or function.__closure__ or depth > 3:
        return False
    for code in nested(function.__code__):
        constants = [x for each in code.co_consts for x in (each if isinstance(each, tuple) else [each])]
        if any(isinstance(each, float) or (isinstance(each, int) and abs(each) > 4) for each in constants):
            return False
        for step in dis.get_instructions(code):
            is_own = step.opname == "LOAD_GLOBAL" and function.__globals__.get(step.argval, torch) is not torch
            if is_own and not _only_moves(function.__globals__[step.argval], depth + 1):
                return False
            if not is_own and step.opcode in dis.hasname and (step.argval not in _NAMES or "LOAD" not in step.opname):
                return False
    return True


def _layouts(defaults: tuple[tuple[str, Any], ...]) -> Iterator[tuple[int, int, tuple[Any, ...], int]]:
    choices = [dict.fromkeys((default, 1, 2)) if type(default) is int else [default] for _, default in defaults]
    for others, (x_ndim, table_ndim), axis in itertools.product(
        itertools.product(*choices), ((4, 3), (4, 2), (4, 4), (3, 2), (3, 3)), (-3, -2)
    ):
        yield x_ndim, table_ndim, others, axis


def _candidates(function: Any) -> Iterator[Rotation]:
    parameters = list(inspect.signature(function).parameters.values())
    names = tuple(each.name for each in parameters)
    if len(names) > 6 or any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        return
    for count in (4, 3, 2):
        defaults = tuple((each.name, each.default) for each in parameters[count:])
        if count <= len(names) and all(default is None or type(default) is int for _, default in defaults):
            swapped = (*names[: count - 2], names[count - 1], names[count - 2])
            for order, columns in itertools.product((names[:count], swapped), ("element", "twice", "pair")):
                if count > 2:
                    yield Rotation(Form(columns), names, order, defaults)
            if count < 4:
                yield Rotation(Form("complex"), names, names[:count], defaults)


@functools.cache
def _recognise(function: Any, *_: Any) -> Rotation | None:
    for candidate in _candidates(function) if _only_moves(function) else ():
        if found := probes.find(function, candidate, _layouts(candidate.defaults)):
            return found
    return None


def rule(function: Any, module: torch.nn.Module) -> Decision:
    rotation = _recognise(function, function.__code__, snapshot(function)) if inspect.isfunction(function) else None
    if rotation is not None and any(each.dtype is torch.float64 for each in module.parameters()):
        return "float64 weights"
    return None if rotation is None else Match("rope", rotation)


def tables(names: Mapping[torch.nn.Module, str], functions: Mapping[str, str]) -> list[str]:
    """The modules that make cosines beside a rotation that is replaced. The report lists "rope" under their names."""
    users = [name for name, operator in functions.items() if operator == "rope"]
    found = []
    for module, name in names.items() if users else ():
        if not module._modules and not module._parameters:
            codes = [innermost(each).__code__ for each in methods(stock_class(module)).values()]
            is_table = any({"cos", "polar"} & set(code.co_names) for code in codes)
            found += [name] if is_table and any(each.startswith(name.rpartition(".")[0]) for each in users) else []
    return found
