"""The seam between the runtime and the libraries that own tensors. An adapter is imported with its first tensor."""

from __future__ import annotations

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pantile.backends.device import Device
    from pantile.runtime.array import Array, Memory
    from pantile.runtime.kernel import KernelCall
    from pantile.runtime.operator import Operator
    from pantile.runtime.plans import Keep

_PACKAGE = "pantile.frameworks"

# A library's module, its tensor class there, and our adapter.
_ADAPTERS = (
    ("numpy", "ndarray", "numpy"),
    ("torch", "Tensor", "torch.tensors"),
    ("jax", "Array", "jax.arrays"),
    ("jax.core", "Tracer", "jax.arrays"),
)

TENSORS = "a PyTorch tensor, a JAX array or a NumPy array"
"""What an argument may be, for messages."""

WRAPPERS: dict[str, Callable[[Operator, Sequence[Any], Sequence[Any]], list[Any]]] = {}
"""By the name of a subclass of PyTorch's tensor: what takes over an operator's call that has one among its tensors."""


class Description(NamedTuple):
    """All that a plan depends on in one tensor. The dtype and the device are the framework's own objects."""

    shape: Sequence[int]
    strides: tuple[int, ...]
    dtype: Hashable
    device: Hashable
    phase: int  # its address modulo 16
    flaw: str | None = None  # why it cannot be written, to follow "it"


Described = tuple[list[Any], tuple[Description | None, ...], list[int]]
Entry = Callable[[tuple[Any, ...]], Any]


class Form(NamedTuple):
    """The arguments that a shortcut takes, in one tuple: tensors, then run-time scalars, then options."""

    name: str
    general: Callable[[tuple[Any, ...], Keep], Any]  # takes every call that the shortcut has no plan for
    optional: tuple[bool, ...]  # whether each tensor may be None
    scalars: int
    options: tuple[bool, ...]  # whether each one's type counts as well as its value
    autocast: bool = False
    shaped: bool = False  # whether a last argument has the shapes of the specs that `Plans.run` is given


class Underivable(NamedTuple):
    """A call that has no derivative."""

    owner: str
    advice: str  # what to do about it, for the error
    names: Sequence[str]
    written: Sequence[int]


class Place(ABC):
    """One framework's memory on one device.

    Attributes:
        device: The GPU, or None for the CPU.
        packs_float4: Whether its FP4 tensors have two elements in each byte.
        address: Gives a tensor's address.
        stream: Gives the stream on which this thread now queues work for the GPU.
    """

    device: Device | None = None
    packs_float4 = True
    address: Callable[[Any], int]
    stream: Callable[[], int]

    @abstractmethod
    def allocator(self, memory: Memory) -> Callable[[], Any]:
        """A function that makes a new uninitialised tensor like this."""

    @abstractmethod
    def view(self, tensor: Any, array: Array) -> Any:
        """The framework's view of `tensor`, which is the whole of the array's memory."""

    def allows_tf32(self) -> bool:
        """Whether the framework's setting now lets float32 GEMMs use TF32."""
        return False

    def wrote(self, *tensors: Any) -> None:  # noqa: B027
        """Tells the framework that these tensors of the caller's have changed, if it keeps a record of that."""


class Framework(ABC):
    """One library."""

    kind: str  # what its tensors are called in messages
    functional = False  # whether its tensors are values: what a call writes is returned, and NumPy arrays are constants

    @abstractmethod
    def describe(self, owner: str, names: Sequence[str], tensors: Sequence[Any]) -> Described:
        """The tensors to use, their descriptions and their addresses. None stays None, with address 0.

        A tensor whose memory does not hold its values in the plain strided way is replaced by a copy, with a flaw.
        """

    @abstractmethod
    def place(self, device: Any, subject: str) -> Place:
        """Where tensors on this device live. `subject` starts the message if kernels cannot run there."""

    def apply(self, operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
        """An operator's outputs, with whatever the framework needs to differentiate or trace the call."""
        return operator.run_forward(tensors, options, save=False)[0]

    def follows(self, tensors: Sequence[Any]) -> bool:
        """Whether it differentiates or traces a kernel's call on these tensors, which then goes to `apply_kernel`."""
        return False

    def apply_kernel(self, call: KernelCall, keep: Keep) -> Sequence[Any]:
        """A kernel's results, from a call of it as an operator."""
        raise TypeError(f"{call.kernel.name}: a call on {self.kind} is made at once")

    def shortcut(self, form: Form) -> Entry | None:
        """A faster way in for warm calls on a GPU."""
        return None

    def register_container(self, kind: type, tensors: tuple[str, ...], others: tuple[str, ...]) -> None:  # noqa: B027
        """Lets the framework's transforms see into a dataclass with these fields, if they need telling."""


@functools.lru_cache(maxsize=256)
def _for_type(kind: type) -> Framework | None:
    for library, name, adapter in _ADAPTERS:
        base = getattr(sys.modules.get(library), name, None)
        if base is not None and issubclass(kind, base):
            found: Framework = importlib.import_module(f"{_PACKAGE}.{adapter}").FRAMEWORK
            return found
    return None


def owning(value: object) -> Framework | None:
    """The framework whose tensor this is, if it is one."""
    kind: Any = type(value)
    return _for_type(kind)


def common(owner: str, names: Sequence[str], tensors: Sequence[Any]) -> Framework:
    """The one framework that all of a call's tensors belong to."""
    chosen, first = None, ""
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None:
            continue
        kind: Any = type(tensor)
        framework = _for_type(kind)
        if framework is None:
            raise TypeError(f"{owner}: {name} must be {TENSORS}, got {kind.__name__}")
        if chosen is None or (framework.functional and chosen is _for_type(np.ndarray)):
            chosen, first = framework, name
        elif framework is not chosen and not (chosen.functional and isinstance(tensor, np.ndarray)):
            raise TypeError(f"{owner}: {name} is {framework.kind} but {first} is {chosen.kind}")
    return chosen or importlib.import_module(f"{_PACKAGE}.numpy").FRAMEWORK


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    # Every warm call pays for this, and an import statement would cost as much again.
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which `torch.compile` will run between two graphs and not look into."""
    import torch

    disable: Any = torch.compiler.disable
    disabled: Callable[..., Any] = disable(function)
    return disabled


def while_compiling() -> Any:
    """The module that puts calls in the graph which `torch.compile` is tracing."""
    _import_compiling()
    return _compiling


def _import_compiling() -> bool:
    """Dynamo cannot trace `importlib`, but it runs a function that is marked as a constant."""
    global _compiling
    _compiling = importlib.import_module(f"{_PACKAGE}.torch.compiling")
    return True


_compiling: Any = None
_import_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]
