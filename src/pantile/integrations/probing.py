"""Runs stock code on the CPU, on small tensors with large values, to confirm what its graph suggests."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pantile.integrations.replacements import stock_class

SCALES = (1e-3, 1.0, 30.0, 1e4)
"""Small values show an epsilon or an offset, and large ones a clamp."""

ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What code raises that does not take a probe's tensors, or reads more than it is given."""


def values(*shape: int, scale: float = 1.0, seed: int = 0, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Normal values that leave PyTorch's own generator alone."""
    generator = torch.Generator().manual_seed(seed * 1_000_003 + math.prod(shape))
    return (scale * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)


def agree(found: Any, expected: Any, tolerance: float = 1e-5) -> bool:
    """Whether tensors, or sequences of them, have the same shapes, and values within a share of each row's largest."""
    if isinstance(expected, tuple | list):
        alike = isinstance(found, tuple | list) and len(found) == len(expected)
        return alike and all(agree(a, b, tolerance) for a, b in zip(found, expected))
    if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
        return False
    error = (found.double() - expected.double()).abs()
    return bool((error <= tolerance * expected.double().abs().amax(-1, keepdim=True)).all())


def stand_in(module: torch.nn.Module, shapes: Mapping[str, Sequence[int]] | None = None, **attributes: Any) -> Any:
    """An unpatched copy without hooks, with random float32 weights on the CPU.

    Args:
        shapes: Smaller shapes for some weights, by their names in `named_parameters`. Others keep theirs.
        attributes: Attributes to change.
    """
    twin = object.__new__(stock_class(module))
    hooks = {name: type(each)() for name, each in vars(module).items() if "_hooks" in name and isinstance(each, dict)}
    vars(twin).update(vars(module), **hooks, _compiled_call_impl=None, training=False, **attributes)
    shapes = shapes or {}
    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = tensors = copy.copy(vars(module)[kind])
        for seed, (name, tensor) in enumerate(tensors.items()):
            if tensor is not None and (tensor.is_floating_point() or name in shapes):
                tensors[name] = values(*shapes.get(name, tensor.shape), seed=seed + 100 * len(kind))
    twin._modules = copy.copy(module._modules)
    for name, child in module._modules.items():
        inner = {key.removeprefix(f"{name}."): shape for key, shape in shapes.items() if key.startswith(f"{name}.")}
        twin._modules[name] = None if child is None else stand_in(child, inner)
    return twin


class _Listing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def operations(function: Callable[..., Any], *args: Any, **kwargs: Any) -> set[str]:
    """The names of the ATen operators that a call runs."""
    listing = _Listing()
    with listing:
        function(*args, **kwargs)
    return listing.names
