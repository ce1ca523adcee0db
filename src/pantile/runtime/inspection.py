"""Which kernels a call runs: found by watching real calls, or by recording one with no data."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pantile import targets
from pantile.language.context import setting
from pantile.language.functions import Function
from pantile.runtime import frameworks, replay
from pantile.runtime.compiled import Compiled, build
from pantile.runtime.kernel import default_target, stand_in
from pantile.runtime.operator import REGISTRY
from pantile.runtime.recorder import Plan, recording
from pantile.runtime.spec import TensorSpec
from pantile.runtime.steps import KERNELS
from pantile.targets import Target


@contextmanager
def observe() -> Iterator[list[Compiled]]:
    """Gives a list that gains an entry for each launch that any thread makes inside the block."""
    launches: list[Compiled] = []

    def note(launching: replay.Launching) -> None:
        launching.run()
        launches.append(launching.step.kernel)

    with intercept(note):
        yield launches


@contextmanager
def intercept(observer: Callable[[replay.Launching], None]) -> Iterator[None]:
    """Hands each launch of any thread inside the block to `observer`, which must make it."""
    token = object()
    replay.observers[token] = observer
    try:
        yield
    finally:
        del replay.observers[token]


def forget_plans() -> None:
    """Makes the next call of every kernel and operator record its plan again. Nothing is traced or compiled again."""
    for kernel in list(KERNELS):
        kernel._forget()
    for operator in list(REGISTRY.values()):
        operator.forget()


def compile_call(
    function: Callable[..., Any],
    /,
    *args: Any,
    target: str | Target | None = None,
    backward: bool = False,
    **kwargs: Any,
) -> list[Compiled]:
    """The kernels that `function(*args, **kwargs)` would launch on a GPU, compiled, in order.

    `TensorSpec`s may stand for tensors. With `backward`, those that give every input's gradient follow.
    """
    plan = record_call(function, args, kwargs, default_target() if target is None else targets.find(target), backward)
    kernels = [step.kernel for step in plan.steps]
    build(kernels)
    return kernels


def map_tensors(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], change: Callable[[str, Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with each tensor or spec among them changed. `change` also gets the argument's name."""

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, TensorSpec) or frameworks.owning(value) is not None:
            return change(name, value)
        if isinstance(value, Function) and value.tensors:
            return value.bind(**{key: convert(key, tensor) for key, tensor in value.tensors.items()})
        if isinstance(value, tuple | list):
            names = [f"{name}.{field}" for field in getattr(value, "_fields", ())] or [name] * len(value)
            items = [*map(convert, names, value)]
            if any(new is not old for new, old in zip(items, value)):
                return getattr(value, "_make", type(value))(items)
        return value

    names = [*inspect.signature(function).parameters, *["an argument"] * len(args)]
    return [*map(convert, names, args)], {name: convert(name, value) for name, value in kwargs.items()}


def record_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: Target, backward: bool
) -> Plan:
    """The plan of a call, made with no data. The memory of each tensor is named after its parameter."""
    stand = partial(stand_in, getattr(function, "__name__", "call"))
    with setting(recording, Plan(target, backward)) as plan:
        if backward:
            from pantile.runtime.backward import record_both_passes

            plan.derive = record_both_passes
        positional, named = map_tensors(function, args, kwargs, stand)
        function(*positional, **named)
    return plan
