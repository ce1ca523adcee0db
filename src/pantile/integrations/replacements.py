"""The forward methods that patched modules get.

A module is patched by giving it a subclass of its own class, so it keeps its identity and all its state. A model can
change afterwards (`.double()`, quantisation, a move to another kind of device). Each forward therefore checks that it
still knows the maths, and otherwise behaves as the module that `patch` would have left.
"""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops
from pantile.integrations import huggingface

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
    return ordinary and tensor.dtype in _DTYPES and tensor.layout is torch.strided


def _takes(x: torch.Tensor) -> bool:
    return x.dtype in _DTYPES and (x.is_cuda or x.is_cpu) and not x.is_nested


def activation(module: Any) -> str | None:
    """The name of an activation that can be fused: one that is known, and that nothing watches or overrides."""
    if not isinstance(module, torch.nn.Module) or "forward" in module.__dict__:
        return None
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return None
    return _ACTIVATIONS.get(stock_name(type(module)))


class Replacement(torch.nn.Module):
    """The base of every patched module's class. `_stock` is the class that it had before."""

    _stock: type[torch.nn.Module]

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
        _classes[bases] = type(f"Pantile{stock.__name__}", bases, {"_stock": stock, "__module__": __name__})
    return _classes[bases]


def _blank(replacement: type[Replacement], stock: type) -> Replacement:
    return object.__new__(replacement_class(replacement, stock))


class Linear(Replacement):
    weight: torch.Tensor
    bias: torch.Tensor | None

    def forward(self, input: torch.Tensor) -> Any:
        weight = self.weight
        if not (is_plain(weight) and _takes(input)):
            return super().forward(input)
        return ops.linear(input, weight, self.bias)


class RMSNorm(Replacement):
    """Llama's norm, whose result has the promoted dtype of its input and its weight."""

    weight: torch.Tensor
    variance_epsilon: float

    def forward(self, hidden_states: torch.Tensor) -> Any:
        weight = self.weight
        if not (is_plain(weight) and _takes(hidden_states)):
            return super().forward(hidden_states)
        if hidden_states.dtype != weight.dtype:
            hidden_states, weight = hidden_states.float(), weight.float()
        return ops.rms_norm(hidden_states, weight, self.variance_epsilon)


class GatedMLP(Replacement):
    """Fuses the activation with the gate's product. The projections are still called, so adapters on them work."""

    gate_proj: torch.nn.Module
    up_proj: torch.nn.Module
    down_proj: torch.nn.Module
    act_fn: torch.nn.Module

    def forward(self, x: torch.Tensor) -> Any:
        name = activation(self.act_fn)
        if name is None or not _takes(x):
            return super().forward(x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if gate.dtype != up.dtype:
            gate, up = gate.float(), up.float()
        if name == "silu":
            return self.down_proj(ops.silu_mul(gate, up))
        return self.down_proj(ops.gelu_mul(gate, up, approximate="tanh" if name == "gelu_tanh" else "none"))


class Attention(Replacement):
    """Its stock `forward` calls the implementation that its configuration names, which a new process must be given."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        huggingface.register()
        super().__setstate__(state)  # type: ignore[no-untyped-call]
