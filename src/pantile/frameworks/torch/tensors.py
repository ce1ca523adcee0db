"""PyTorch tensors in eager mode, on the CPU or a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from pantile.backends import device as devices
from pantile.frameworks.torch import rehearsal as rehearsals
from pantile.frameworks.torch.modes import autocast, is_transformed, is_watched
from pantile.frameworks.torch.refusal import is_followed, refuse_tangents, refusing
from pantile.frameworks.torch.shortcut import PLAIN, make_shortcut
from pantile.ir import symbolic
from pantile.ir.program import ALIGNMENT
from pantile.runtime.array import Array, Memory
from pantile.runtime.frameworks import WRAPPERS, Described, Description, Entry, Form, Framework, Place
from pantile.runtime.plans import Keep, wrapping
from pantile.runtime.replay import Replay
from pantile.runtime.tables import bound_tensors

if TYPE_CHECKING:
    from pantile.runtime.kernel import KernelCall
    from pantile.runtime.operator import Operator

_C: Any = torch._C


class TorchPlace(Place):
    def __init__(self, where: torch.device, gpu: devices.Device | None) -> None:
        self.where, self.device, self.address = where, gpu, _C.TensorBase.data_ptr
        if gpu is not None:
            self.stream = functools.partial(_C._cuda_getCurrentRawStream, gpu.index)

    def allocator(self, memory: Memory) -> Callable[[], Any]:
        shape, strides, dtype = memory.shape, memory.strides, getattr(torch, memory.dtype.name)
        return symbolic.later(functools.partial, self._allocate, shape, strides, dtype)

    @functools.cached_property
    def _allocate(self) -> Callable[..., Any]:
        def general(shape: Any, strides: Any, dtype: Any) -> Any:
            return torch.empty_strided(shape, strides, dtype=dtype, device=where)

        # Inductor's allocator skips argument parsing and the dispatcher, but only serves the current device.
        where, direct = self.where, getattr(_C._dynamo.guards, "_empty_strided_cuda", None)
        if self.device is None or direct is None:
            return general
        if torch.cuda.device_count() == 1:
            return direct  # type: ignore[no-any-return]
        current, index = _C._cuda_getDevice, self.device.index
        return lambda *layout: (direct if current() == index else general)(*layout)

    def view(self, tensor: Any, array: Array) -> Any:
        return tensor.as_strided(array.shape, array.strides, tensor.storage_offset() + array.offset)

    def allows_tf32(self) -> bool:
        return bool(_C._get_fp32_precision_getter("cuda", "matmul") == "tf32")

    def wrote(self, *tensors: Any) -> None:
        torch.autograd.graph.increment_version(tensors)


def gpu_at(where: torch.device) -> devices.Device | None:
    """A ROCm build of PyTorch calls its devices "cuda" too."""
    return devices.get(where.index, "hip" if torch.version.hip else "cuda") if where.type == "cuda" else None


def _address(owner: str, name: str, tensor: torch.Tensor) -> int:
    """The address of a tensor that keeps its own values in strided memory."""
    kind = type(tensor)
    if kind not in PLAIN and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{owner}: {name} is a {kind.__name__}, which has no memory of its own for a kernel to use")
    try:
        address = 0 if tensor.is_nested else tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address:
        if tensor.layout is not torch.strided or tensor.is_nested:
            layout = "a nested one" if tensor.is_nested else tensor.layout
            raise TypeError(f"{owner}: {name} must be a dense tensor, got {layout}")
        if tensor.numel() and not tensor.is_meta:
            raise ValueError(f"{owner}: {name} has no memory: it was freed, or belongs to a torch.func transform")
    return address


def _is_traced(tensors: Sequence[Any]) -> bool:
    """Whether something must see a call on these tensors whole."""
    return is_watched() or any(type(tensor) not in PLAIN or tensor.is_meta for tensor in tensors)


def _apply_traced(
    operator: Operator, tensors: Sequence[Any], options: dict[str, Any], present: Sequence[Any]
) -> Sequence[Any]:
    if (rehearsal := rehearsals.active.get()) is not None and any(tensor.is_meta for tensor in present):
        return rehearsal.call(operator, tensors, options)
    for kind in (type(tensor).__name__ for tensor in present):
        if kind in WRAPPERS:
            return WRAPPERS[kind](operator, tensors, [*options.values()])
    if operator.has_ops and not is_transformed():
        from pantile.frameworks.torch import library

        return library.call(operator, tensors, [*options.values()])
    from pantile.frameworks.torch import transforms

    tensors = autocast(tensors, operator.autocast) if operator.autocast else tensors
    return (transforms.apply if is_transformed() else transforms.call)(operator, tensors, options)


class _Torch(Framework):
    kind = "a PyTorch tensor"

    def describe(self, owner: str, names: Sequence[str], tensors: Sequence[Any]) -> Described:
        usable, addresses = list(tensors), [0] * len(tensors)
        descriptions: list[Description | None] = [None] * len(tensors)
        for position, tensor in enumerate(tensors):
            if tensor is None:
                continue
            flaw = None
            if tensor.is_neg() or tensor._is_zerotensor():
                tensor = usable[position] = tensor.detach().clone()
                flaw = "is a lazy negation or a lazy zero, whose memory does not hold its values"
            address = addresses[position] = _address(owner, names[position], tensor)
            phase, strides = address % ALIGNMENT, tensor.stride()
            descriptions[position] = Description(tensor.shape, strides, tensor.dtype, tensor.device, phase, flaw)
        return usable, tuple(descriptions), addresses

    def place(self, device: Any, subject: str) -> Place:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{subject} must be on the CPU or a CUDA device, got {device}")
        return TorchPlace(device, gpu_at(device))

    def apply(self, operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
        bound = bound_tensors(options.items())
        present = [tensor for tensor in (*tensors, *bound.values()) if isinstance(tensor, torch.Tensor)]
        refuse_tangents(operator.name, present)
        if _is_traced(present):
            return _apply_traced(operator, tensors, options, present)
        keep = None if bound else keep
        if operator.autocast and _C._is_any_autocast_enabled():
            tensors, keep = autocast(tensors, operator.autocast), None
        if operator.backward is not None and is_followed(present):
            from pantile.frameworks.torch import autograd

            return autograd.apply(operator, tensors, options, keep)

        def run(keep: Keep) -> Sequence[Any]:
            return operator.run_forward(tensors, options, save=False, keep=keep)[0]

        def refused(replay: Replay, arguments: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
            own = arguments[: len(operator.tensors)]
            return refusing(operator.underivable, own, lambda: replay(arguments, addresses, scalars))

        if not is_followed(present):
            return run(keep)
        return refusing(operator.underivable, [*tensors, *bound.values()], lambda: run(wrapping(keep, refused)))

    def follows(self, tensors: Sequence[Any]) -> bool:
        present = [tensor for tensor in tensors if tensor is not None]
        return is_followed(present) or _is_traced(present) or forward_ad._current_level >= 0

    def apply_kernel(self, call: KernelCall, keep: Keep) -> Sequence[Any]:
        from pantile.runtime.kernel_operator import operator_for

        kernel, tensors, scalars, constants = call
        options = {"scalars": tuple(scalars.values())}
        if _is_traced([tensor for tensor in tensors.values() if tensor is not None]):
            from pantile.frameworks.torch.launches import example_scalars
            from pantile.frameworks.torch.values import specialised

            for name, tensor in tensors.items():
                if type(tensor).__name__ in WRAPPERS:
                    _address(kernel.name, name, tensor)
            kernel._definition.scalar_dtypes(dict(zip(scalars, example_scalars(options["scalars"]), strict=True)))
            constants = specialised(constants)
        operator = operator_for(kernel, tensors, constants)
        outputs = self.apply(operator, [*tensors.values()], options, None if operator.passed else keep)
        return operator.returned(outputs, tensors)

    def shortcut(self, form: Form) -> Entry:
        return make_shortcut(form)


FRAMEWORK = _Torch()
