"""How tensors cross into JAX's types. Where JAX has no 64-bit integers, each travels as two 32-bit words."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from pantile.backends.simulation import Simulation
from pantile.ir.dtypes import DType, float4_e2m1fn, float4_e2m1fn_x2, int64
from pantile.runtime.spec import TensorSpec, as_dtype


def held_as(dtype: DType) -> DType:
    """What JAX makes of the dtype, which is narrower for 64 bits unless `jax_enable_x64` is set."""
    return as_dtype(jax.dtypes.canonicalize_dtype(dtype.numpy)) if dtype.bytes == 8 else dtype


def setting(simulated: Simulation | None) -> Hashable:
    """All that a job depends on beside its arguments. The job keeps alive what is named here by identity."""
    return held_as(int64), simulated and (id(simulated.target), simulated.seed, id(simulated.conflicts))


def carrier(spec: TensorSpec) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of the JAX array that holds a tensor's bytes."""
    if held_as(spec.dtype) is spec.dtype:
        return spec.shape, spec.dtype.numpy
    return (*spec.shape, 2), np.dtype(np.uint32)


def read(owner: str, names: Sequence[str], tensors: Sequence[Any]) -> tuple[list[Any], tuple[TensorSpec | None, ...]]:
    """The operands for the tensors that are present, and each tensor's spec."""
    found = [(None, None) if x is None else _read(owner, name, x) for name, x in zip(names, tensors, strict=True)]
    return [x for x, spec in found if spec is not None], tuple(spec for _, spec in found)


def _read(owner: str, name: str, x: Any) -> tuple[Any, TensorSpec]:
    if not all(isinstance(size, int) for size in x.shape):
        raise TypeError(f"{owner}: {name} must have fixed sizes, got the symbolic shape {list(x.shape)}")
    if not isinstance(x.dtype, np.dtype) and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)[..., :-3:-1], TensorSpec(x.shape, int64)  # `key(n)` is then the seed n
    spec = TensorSpec(x.shape, as_dtype(x.dtype, f"{owner}: the dtype of {name}"))
    if spec.dtype is float4_e2m1fn:
        return _packed(owner, name, x)
    if isinstance(x, np.ndarray):
        if hasattr(x, "mask"):
            raise TypeError(f"{owner}: {name} is a masked array, whose mask a kernel would ignore")
        shape, dtype = carrier(spec)
        return np.ascontiguousarray(x).view(dtype).reshape(shape), spec
    if any(axis is not None for axis in jax.typeof(x).sharding.spec):
        raise ValueError(f"{owner}: {name} is sharded over an explicit mesh axis, so call it inside jax.shard_map")
    return x, spec


def _packed(owner: str, name: str, x: Any) -> tuple[Any, TensorSpec]:
    """FP4 travels as bytes, two in each, since how XLA lays it out depends on the platform."""
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"{owner}: {name} is {x.dtype}, so its last dimension must be even, got {list(x.shape)}")
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    return jax.lax.bitcast_convert_type(x.reshape(*shape, 2), np.uint8), TensorSpec(shape, float4_e2m1fn_x2)


def unpacked(x: Any, spec: TensorSpec) -> Any:
    """A result as its caller wants it."""
    if spec.dtype is not float4_e2m1fn_x2:
        return x
    return jax.lax.bitcast_convert_type(x, float4_e2m1fn.numpy).reshape(*spec.shape[:-1], 2 * spec.shape[-1])


def is_traced(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in operands)


def varying_together(operands: Sequence[Any]) -> Sequence[Any]:
    """Inside `shard_map`, makes every operand vary over the same axes. The gradient of one that did not is summed."""
    if not is_traced(operands):
        return operands
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    lacking = [tuple(sorted(frozenset().union(*own) - axes, key=str)) for axes in own]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, lacking, strict=True)]
