"""The base of patched modules, and the forward methods of linears, norms and MLPs.

A module is patched by giving it a subclass of its own class, so it keeps its identity and all its state. A model can
change afterwards (`.double()`, quantisation, a move to another kind of device). Each forward therefore checks that it
still knows the maths, and otherwise behaves as the module that `patch` would have left.
"""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

import torch

from pantile import ops
from pantile.frameworks.torch import rehearsal

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def stock_name(cls: type) -> str:
    """A class's full name. Rules hold names, so that patching imports no model family that is not in use."""
    return f"{cls.__module__}.{cls.__qualname__}"


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary dense tensor of a dtype that the operators take."""
    ordinary = type(tensor) is torch.nn.Parameter or type(tensor) is torch.Tensor
    ordinary = ordinary or (torch.compiler.is_exporting() and type(tensor) is torch._subclasses.FakeTensor)
    return ordinary and tensor.dtype in _DTYPES and tensor.layout is torch.strided


def takes(x: torch.Tensor) -> bool:
    """Whether the operators take this activation."""
    is_served = (
        x.is_cuda or x.is_cpu or (x.is_meta and not torch.compiler.is_compiling() and bool(rehearsal.active.get()))
    )
    return x.dtype in _DTYPES and is_served and not x.is_nested


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. Its module is slow to import, and some builds of PyTorch lack it."""
    return type(tensor).__name__ == "DTensor"


def unwrapped(weight: Any) -> Any:
    """This rank's part of a DTensor. Anything else is itself."""
    return weight._local_tensor if is_sharded(weight) else weight


def fit(weight: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether the operators take this weight with this activation."""
    return (is_plain(weight) or (is_sharded(x) and is_plain(unwrapped(weight)))) and takes(x)


def is_watched(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than its class's `forward`, so that the call must not be skipped."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def activation(module: Any) -> str | None:
    """The name of an activation that can be fused: one that is known, and that nothing watches or overrides."""
    if not isinstance(module, torch.nn.Module) or is_watched(module):
        return None
    return _ACTIVATIONS.get(stock_name(type(module)))


class Replacement(torch.nn.Module):
    """The base of every patched module's class. `_stock` is the class that it had before."""

    _stock: type[torch.nn.Module]
    _keeps_name: ClassVar[bool] = False
    """For classes that other code knows by name and signature: checkpoints, device maps, `generate`, `Trainer`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so a pickle cannot name it.
        if "_stock" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


_classes: dict[tuple[type, type], type[Replacement]] = {}


def replacement_class(replacement: type[Replacement], stock: type) -> type[Replacement]:
    bases = replacement, stock
    if bases not in _classes:
        # transformers looks for words such as "RMSNorm" in class names, so the stock name is kept in the new one.
        name, members = f"Pantile{stock.__name__}", {"__module__": __name__}
        if replacement._keeps_name:
            name, members = stock.__name__, _likeness(replacement, stock)
        _classes[bases] = type(name, bases, {"_stock": stock, **members})
    return _classes[bases]


def _own_members(cls: Any) -> dict[str, Any]:
    """A class's members, but for the wrapper of its inherited `forward` that transformers gives a layer's subclass."""
    forward, inherited = vars(cls).get("forward"), getattr(cls.__bases__[-1], "forward", None)
    theirs = str(getattr(forward, "__globals__", {}).get("__name__")).startswith("transformers.")
    wraps = theirs and getattr(forward, "__wrapped__", ()) is inherited
    return {name: member for name, member in vars(cls).items() if not (wraps and name == "forward")}


def rebased(cls: type, bases: tuple[type, ...]) -> Any:
    """The same class on other bases."""
    return type(cls.__name__, bases, _own_members(cls))


def _is_fully_sharded(cls: type) -> bool:
    """Whether `fully_shard` made this class, from a mixin that computes nothing and the class that a module had."""
    mixed = len(cls.__bases__) == 2 and cls.__bases__[0].__module__.startswith("torch.distributed.")
    return mixed and cls.__module__.startswith("torch.distributed.") and "forward" not in _own_members(cls)


def stock_class(module: torch.nn.Module) -> Any:
    """The class that a module had before `patch` and `fully_shard`."""
    cls = type(module).__bases__[1] if _is_fully_sharded(type(module)) else type(module)
    return vars(cls).get("_stock", cls)


def replace(module: torch.nn.Module, replacement: type[Replacement]) -> None:
    """Gives a module the replacement's methods. FSDP's mixin stays first, where FSDP looks for it."""
    old, new = type(module), replacement_class(replacement, stock_class(module))
    if not _is_fully_sharded(old):
        module.__class__ = new
    elif old.__bases__[1] is not new:
        module.__class__ = rebased(old, (old.__bases__[0], new))


def _likeness(replacement: type[Replacement], stock: Any) -> dict[str, Any]:
    members = {"__module__": stock.__module__, "__doc__": stock.__doc__}
    if "forward" not in vars(replacement):
        return members

    def forward(self: Replacement, *args: Any, **kwargs: Any) -> Any:
        return replacement.forward(self, *args, **kwargs)

    # With `functools.wraps`, code that takes decorators off would reach the stock method.
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return {**members, "forward": forward}


def is_exactly(module: Any, replacement: type[Replacement]) -> bool:
    """Whether calling a module runs this replacement's `forward` and nothing else."""
    return type(module).__bases__[0] is replacement and not is_watched(module)


def _blank(replacement: type[Replacement], stock: type) -> Replacement:
    return object.__new__(replacement_class(replacement, stock))


class Linear(Replacement):
    weight: torch.Tensor
    bias: torch.Tensor | None

    def forward(self, input: torch.Tensor) -> Any:
        weight = self.weight
        if not fit(weight, input):
            return super().forward(input)
        return ops.linear(input, weight, self.bias)


class RMSNorm(Replacement):
    """Llama's norm, whose result has the promoted dtype of its input and its weight."""

    weight: torch.Tensor
    variance_epsilon: float
    _promotes: ClassVar[bool] = True

    def forward(self, hidden_states: torch.Tensor) -> Any:
        weight = self.weight
        if not fit(weight, hidden_states):
            return super().forward(hidden_states)
        if self._promotes and hidden_states.dtype != weight.dtype:
            hidden_states, weight = hidden_states.float(), weight.float()
        return ops.rms_norm(hidden_states, weight, self.variance_epsilon)


class WideRMSNorm(RMSNorm):
    """gpt-oss's norm, which applies its weight in float32 and gives the dtype of its input."""

    _promotes = False


class OffsetRMSNorm(Replacement):
    """Gemma's norm, which scales by one more than its weight and gives the dtype of its input."""

    weight: torch.Tensor
    eps: float

    def forward(self, x: torch.Tensor) -> Any:
        weight = self.weight
        if not fit(weight, x):
            return super().forward(x)
        return ops.rms_norm(x, weight, self.eps, weight_offset=1.0)


class GatedMLP(Replacement):
    """Fuses the activation with the gating multiply. The projections are still called, so adapters on them work."""

    gate_proj: torch.nn.Module
    up_proj: torch.nn.Module
    down_proj: torch.nn.Module
    act_fn: torch.nn.Module

    def forward(self, x: torch.Tensor) -> Any:
        name = activation(self.act_fn)
        if name is None or not takes(x):
            return super().forward(x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if gate.dtype != up.dtype:
            gate, up = gate.float(), up.float()
        if name == "silu":
            return self.down_proj(ops.silu_mul(gate, up))
        return self.down_proj(ops.gelu_mul(gate, up, approximate="tanh" if name == "gelu_tanh" else "none"))
