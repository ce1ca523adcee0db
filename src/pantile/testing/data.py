"""Test tensors in any layout, for PyTorch and NumPy alike. A `device` of None means NumPy."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pantile.ir import dtypes
from pantile.ir.dtypes import DType
from pantile.ops._registry import Case, Input

Tensor = Any


def import_torch() -> Any:
    return importlib.import_module("torch")


def is_torch(x: object) -> bool:
    return any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(x).__mro__)


def is_tensor(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic) or is_torch(x)


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> Any:
    return dtypes.BY_NAME[name].numpy if name in dtypes.BY_NAME else np.dtype(name)


def is_float(x: Tensor) -> bool:
    return "float" in dtype_name(x)


def device_of(x: Tensor) -> str | None:
    return str(x.device) if is_torch(x) else None


def cast(x: Tensor, name: str) -> Tensor:
    """A copy with the named dtype."""
    if is_torch(x):
        return x.detach().to(getattr(import_torch(), name), copy=True)
    return np.array(x, dtype=numpy_dtype(name))


def widen(x: Any, name: str = "float64") -> Any:
    """A floating tensor in this dtype. Anything else is left as it is."""
    return cast(x, name) if is_tensor(x) and is_float(x) else x


def to_numpy(x: Tensor) -> Any:
    """Through integers, since PyTorch and NumPy do not know each other's bfloat16 and FP8."""
    if not is_torch(x):
        return x
    bits = x.detach().view(getattr(import_torch(), f"int{8 * x.element_size()}"))
    return bits.cpu().numpy().view(numpy_dtype(dtype_name(x)))


def to_host(x: Tensor) -> Tensor:
    """A NumPy array of float64."""
    return to_numpy(cast(x, "float64"))


def clone(x: Tensor) -> Tensor:
    return cast(x, dtype_name(x))


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not is_torch(a):
        return bool(a.tobytes() == b.tobytes())
    torch = import_torch()
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return bool(torch.equal(a.detach().view(bits), b.detach().view(bits)))


def allocate(count: int, dtype: DType, device: str | None) -> Tensor:
    """Memory that has not been touched, so that a CPU only pays for the pages in use."""
    if device is None:
        return np.empty(count, dtype.numpy)
    torch = import_torch()
    return torch.empty(count, dtype=getattr(torch, dtype.name), device=device)


def view(buffer: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    if is_torch(buffer):
        return buffer.as_strided(tuple(shape), tuple(strides), offset)
    bits = buffer[offset:].view(f"u{buffer.itemsize}")  # `as_strided` does not know every narrow dtype
    steps = [stride * buffer.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(bits, tuple(shape), steps).view(buffer.dtype)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """Strides with no gaps, for axes listed in `order` from slowest to fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def place(x: Tensor, strides: Sequence[int], offset: int = 0, fill: float = math.nan) -> Tensor:
    """A copy of x with these strides, in a buffer that holds `fill` everywhere else, and for a while past its end."""
    buffer = allocate(offset + extent(x.shape, strides) + 1024, dtypes.BY_NAME[dtype_name(x)], device_of(x))
    buffer[...] = fill if is_float(x) else 0 if fill == 0 else 127
    placed = view(buffer, x.shape, strides, offset)
    placed[...] = x
    return placed


def random(spec: Input, dtype: DType, device: str | None, seed: int) -> Tensor:
    if device is None:
        generator = np.random.default_rng(seed)
        if dtype.is_float:
            x = np.array(generator.standard_normal(spec.shape) * spec.scale + spec.mean, np.float32).astype(dtype.numpy)
        else:
            x = np.asarray(generator.integers(*dtypes.limits(dtype), spec.shape, dtype.numpy, endpoint=True))
    else:
        torch = import_torch()
        how = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
        if dtype.is_float:
            x = torch.randn(spec.shape, **how).mul_(spec.scale).add_(spec.mean).to(getattr(torch, dtype.name))
        else:
            low, high = dtypes.limits(dtype)
            x = torch.randint(low, min(high + 1, 2**63 - 1), spec.shape, **how).to(getattr(torch, dtype.name))
    if spec.edit:
        spec.edit(x)
    return x if spec.order is None else place(x, dense_strides(spec.shape, spec.order))


def make_inputs(case: Case, device: str | None, seed: int = 0) -> dict[str, Tensor]:
    """The case's tensors, which are the same for the same seed and device."""
    specs = case.specs
    tensors = {
        name: random(spec, spec.dtype or case.dtype, device, 64 * seed + number)
        for number, (name, spec) in enumerate(specs.items())
    }
    if case.fused:
        parts = [tensors[name] for name in case.fused]
        whole = (np if device is None else import_torch()).concatenate(parts, -1)
        start = 0
        for name, part in zip(case.fused, parts, strict=True):
            tensors[name] = whole[..., start : start + part.shape[-1]]
            start += part.shape[-1]
    return tensors
