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
    from pantile.runtime.operator import Operator
    from pantile.runtime.plans import Keep
    from pantile.runtime.spec import TensorSpec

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
    traced: bool = False  # whether the framework's tracers must see the call
    autocast: bool = False


class Underivable(NamedTuple):
    """A call that has no derivative."""

    owner: str
    advice: str  # what to do about it, for the error
    names: Sequence[str]
    written: Sequence[int]


class Deferred(NamedTuple):
    """A kernel's call, for a framework that runs it later. It holds no tensor."""

    owner: str
    names: Sequence[str]
    key: Hashable  # all that it depends on beside its tensors
    results: Callable[[Sequence[TensorSpec | None]], dict[str, TensorSpec | None]]  # by name; it makes every check
    code: Callable[[list[Array | None]], Sequence[Array | None]]


class Place(ABC):
    """One framework's memory on one device.

    Attributes:
        device: The GPU, or None for the CPU.
        address: Gives a tensor's address.
        stream: Gives the stream on which this thread now queues work for the GPU.
    """

    device: Device | None = None
    address: Callable[[Any], int]
    stream: Callable[[], int]

    @abstractmethod
    def allocator(self, memory: Memory) -> Callable[[], Any]:
        """A function that makes a new uninitialised tensor like this."""

    @abstractmethod
    def view(self, tensor: Any, array: Array) -> Any:
        """The framework's view of `tensor`, which is the whole of the array's memory."""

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

    def without_derivative(
        self, call: Underivable, tensors: Sequence[Any], run: Callable[[Keep], Sequence[Any]], keep: Keep
    ) -> Sequence[Any]:
        """What `run` gives, with whatever makes the framework raise if it is differentiated."""
        return run(keep)

    def shortcut(self, form: Form) -> Entry | None:
        """A faster way in for warm calls on a GPU."""
        return None

    def defer(self, call: Deferred, tensors: Sequence[Any]) -> Sequence[Any]:
        """A kernel's results, if the framework is functional."""
        raise TypeError(f"{call.owner}: a call on {self.kind} is made at once")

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


def is_compiling(value: object) -> bool:
    """Whether `torch.compile` is tracing the caller, and `value` is one of its tensors."""
    # Every warm call pays for this, and an import statement would cost as much again.
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling() and hasattr(value, "is_cuda")


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which `torch.compile` will run between two graphs and not look into."""
    import torch

    disable: Any = torch.compiler.disable
    disabled: Callable[..., Any] = disable(function)
    return disabled


def between_graphs(call: Callable[..., Any], *arguments: Any) -> Any:
    """Makes a kernel's call outside the graph that `torch.compile` is tracing, or says why if it must be whole."""
    import torch

    torch._dynamo.graph_break(
        msg="a bare Pantile kernel cannot be part of a graph: wrap it in a pantile.host.Operator, or drop fullgraph"
    )
    return outside_compiler(call)(*arguments)


def apply_while_compiling(operator: Operator, tensors: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
    """Puts the operator in the graph that `torch.compile` is tracing."""
    _import_torch_library()
    outputs: Sequence[Any] = _torch_library.call(operator, tensors, options)
    return outputs


def _import_torch_library() -> bool:
    """Dynamo cannot trace `importlib`, but it runs a function that is marked as a constant."""
    global _torch_library
    _torch_library = importlib.import_module(f"{_PACKAGE}.torch.library")
    return True


_torch_library: Any = None
_import_torch_library._dynamo_marked_constant = True  # type: ignore[attr-defined]
