"""An operator run through JAX, behind a function of PyTorch or NumPy tensors, so that one harness judges both."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pantile.ops._registry import Entry, Function
from pantile.testing import data
from pantile.testing.data import Tensor

Transform = Callable[[Function], Function]
"""Wraps a function of a dict of JAX arrays, and leaves its meaning as it was."""


def import_jax() -> Any:
    """JAX would otherwise take most of the card when it starts, which PyTorch and other processes share."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return importlib.import_module("jax")


def why_unusable(gpu: bool) -> str | None:
    """Why JAX cannot be used here, on a GPU or on the CPU. None if it can."""
    try:
        jax = import_jax()
    except ImportError:
        return "JAX is not installed"
    try:
        jax.local_devices(backend="gpu" if gpu else "cpu")
    except RuntimeError:
        return f"JAX {jax.__version__} cannot use the {'GPU' if gpu else 'CPU'}"
    return None


def _from_jax(y: Any, dtype: Any, device: str | None) -> Tensor:
    values = np.array(y, dtype)
    if device is None:
        return values
    torch = data.import_torch()
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name)).to(device)


def _is_too_wide(x: Any) -> bool:
    return bool(x.dtype == np.int64 and (x.astype(np.int32) != x).any())


def through_jax(entry: Entry, gpu: bool, transform: Transform) -> Function:
    """The entry's function, computed by JAX under `transform`. PyTorch's gradients then come from `jax.vjp`.

    Indices are int32 on the way, as JAX has them by default. Those that need 64 bits stay NumPy arrays.
    """
    jax = import_jax()
    put = functools.partial(jax.device_put, device=jax.local_devices(backend="gpu" if gpu else "cpu")[0])

    def call(**arguments: Any) -> Any:
        tensors = {name: x for name, x in arguments.items() if data.is_tensor(x)}
        given = {name: data.to_numpy(x) for name, x in tensors.items()}
        fixed = arguments | {name: x for name, x in given.items() if _is_too_wide(x)}
        arrays = {name: put(x) for name, x in given.items() if not _is_too_wide(x)}
        device = data.device_of(next(iter(tensors.values())))

        def plain(inputs: Mapping[str, Any]) -> Any:
            return entry.function(**{**fixed, **inputs})

        with jax.enable_x64(True):
            wide, structure = jax.tree.flatten(jax.eval_shape(plain, arrays))

        def back(outputs: Any) -> tuple[Tensor, ...]:
            found = jax.tree.leaves(outputs)
            for y, x in zip(found, wide, strict=True):
                if y.dtype != jax.dtypes.canonicalize_dtype(x.dtype):
                    raise AssertionError(f"an output is {y.dtype}, but with 64-bit types it is {x.dtype}")
            return tuple(_from_jax(y, x.dtype, device) for y, x in zip(found, wide, strict=True))

        learning = [name for name, x in tensors.items() if getattr(x, "requires_grad", False)]
        learning = [name for name in learning if name not in entry.constants]
        if not learning:
            return jax.tree.unflatten(structure, back(transform(plain)(arrays)))

        def forward(inputs: Mapping[str, Any]) -> Any:
            def of(*values: Any) -> Any:
                return jax.tree.leaves(transform(plain)({**inputs, **dict(zip(learning, values, strict=True))}))

            return jax.vjp(of, *(inputs[name] for name in learning))

        outputs, pull = jax.jit(forward)(arrays)

        def backward(grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
            pairs = zip(outputs, grads, strict=True)
            incoming = [put(data.to_numpy(g)) if data.is_float(y) else np.zeros(y.shape, jax.float0) for y, g in pairs]
            return tuple(_from_jax(g, g.dtype, device) for g in jax.jit(lambda f, g: f(g))(pull, incoming))

        joined = _join(lambda: back(outputs), backward, [tensors[name] for name in learning])
        return jax.tree.unflatten(structure, joined)

    return call


def _join(forward: Function, backward: Function, inputs: Sequence[Tensor]) -> Any:
    """The results of `forward()`, whose gradients `backward` turns into those of the inputs."""
    methods = {
        "forward": staticmethod(lambda ctx, *tensors: forward()),
        "backward": staticmethod(lambda ctx, *grads: backward(grads)),
    }
    function: Any = type("ThroughJax", (data.import_torch().autograd.Function,), methods)
    return function.apply(*inputs)
