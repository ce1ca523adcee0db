"""Records the operator calls that PyTorch code makes on meta tensors, and replays their host code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pantile.frameworks.torch.library import record_call
from pantile.ir.program import ALIGNMENT
from pantile.language.context import setting
from pantile.runtime.array import Memory
from pantile.runtime.compiled import Compiled
from pantile.runtime.operator import REGISTRY
from pantile.runtime.recorder import Plan, recording
from pantile.runtime.spec import as_dtype
from pantile.targets import Target

_hidden: ContextVar[bool] = ContextVar("pantile_unrecorded", default=False)


@dataclass(frozen=True)
class _Tensor:
    """Stands for a tensor. Its integers are its offset, its sizes and its strides."""

    dtype: torch.dtype
    ndim: int


@dataclass(frozen=True)
class Form:
    """A call of an operator or of its backward, with its `count` integers taken out."""

    name: str
    arguments: tuple[Any, ...]
    count: int

    def kernels(self, integers: Iterable[int], target: Target) -> list[Compiled]:
        """What the call launches with these integers."""
        with setting(recording, Plan(target)) as plan:
            record_call(self.name, _fill(self.arguments, iter(integers)))
        return [step.kernel for step in plan.steps]


def _hollow(value: Any, integers: list[int]) -> Any:
    """The value in a hashable form, without its integers, which are added to the list."""
    if isinstance(value, torch.Tensor):
        integers += int(value.storage_offset()), *value.shape, *value.stride()
        return _Tensor(value.dtype, value.ndim)
    if type(value) is int:
        integers.append(value)
        return int
    return tuple(_hollow(item, integers) for item in value) if isinstance(value, list | tuple) else value


def _fill(value: Any, integers: Iterator[int]) -> Any:
    if isinstance(value, _Tensor):
        dtype, offset = as_dtype(value.dtype), next(integers)
        shape, strides = (tuple(next(integers) for _ in range(value.ndim)) for _ in range(2))
        return Memory(dtype, shape, strides, 0, "a tensor", offset * dtype.bytes % ALIGNMENT).whole()
    if value is int:
        return next(integers)
    return [_fill(item, integers) for item in value] if isinstance(value, tuple) else value


class _AsIfOnTheCpu(TorchFunctionMode):
    """Patched modules leave tensors to PyTorch unless they are where kernels run."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return getattr(func, "__self__", None) is torch.Tensor.is_cpu or func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """A check that reads a meta tensor finds all well: `all()` is true, and any other value is 0."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.forms: list[Form] = []
        self.integers: list[int] = []
        self.true: torch.Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.tensor(args[0] is self.true, dtype=args[0].dtype, device="cpu").item()
        if func is torch.ops.aten._grouped_mm.default:  # of experts that are left: on meta it takes only bfloat16
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(args[0].dtype)
        if func.namespace == "pantile" and func._opname.removesuffix("_backward") in REGISTRY and not _hidden.get():
            before = len(self.integers)
            self.forms.append(Form(func._opname, _hollow(args, self.integers), len(self.integers) - before))
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.all.default:
            self.true = result
        return result


def recorded(code: Callable[[], object]) -> tuple[tuple[Form, ...], list[int]]:
    """The calls that `code` makes, and all their integers in turn."""
    recorder = _Recorder()
    with _AsIfOnTheCpu(), recorder:
        code()
    return tuple(recorder.forms), recorder.integers


def unrecorded() -> contextlib.AbstractContextManager[object]:
    """Leaves out calls that only set the scene, such as those that fill a cache before a decoding step."""
    return setting(_hidden, True)
