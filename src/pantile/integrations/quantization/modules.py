"""The modules that stand for a model's quantised linears and experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pantile import ops
from pantile.integrations import experts
from pantile.integrations.quantization.matrices import Int4Matrix, Matrix
from pantile.integrations.quantization.readonly import ReadOnly


class Quantized(torch.nn.Module):
    """Holds matrices as frozen parameters, each under a prefix. They move between devices, and are never cast.

    Attributes:
        dtype: That which the model computes in.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        torch.nn.Module.__init__(self)
        self.dtype, self._is_hf_initialized = dtype, True
        self._layouts: dict[str, tuple[Any, tuple[str, ...], tuple[Any, ...]]] = {}

    @property
    def operator(self) -> str:
        """The one that it calls."""
        raise NotImplementedError

    def hold(self, prefix: str, matrix: Matrix) -> dict[str, Any]:
        """Makes room for a matrix on the meta device, and gives the parameters that are to be put there, by name."""
        tensors = {prefix + name: x for name, x in matrix.tensors().items()}
        self._layouts[prefix] = type(matrix), tuple(tensors), tuple(matrix[len(tensors) :])
        for name, x in tensors.items():
            self.register_parameter(name, _frozen(x if x is None else x.to("meta")))
        return {name: _frozen(x) for name, x in tensors.items()}

    def matrix(self, prefix: str = "") -> Any:
        kind, names, rest = self._layouts[prefix]
        return kind(*[getattr(self, name) for name in names], *rest)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        held = [x for prefix in self._layouts for x in self.matrix(prefix).tensors().values() if x is not None]

        def uncast(x: torch.Tensor) -> torch.Tensor:
            if any(x is each for each in held) and (probe := fn(x.new_empty(0))).dtype != x.dtype:
                return x.to(probe.device)
            return fn(x)

        self.dtype = fn(held[0].new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(uncast, recurse)  # type: ignore[no-untyped-call]


def _frozen(x: torch.Tensor | None) -> torch.nn.Parameter | None:
    return None if x is None else torch.nn.Parameter(x, requires_grad=False)


class QuantizedLinear(Quantized, torch.nn.Linear):
    """A `Linear`, so that adapters take it for one."""

    def __init__(self, in_features: int, out_features: int, bias: Any, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("bias", bias)

    @property
    def operator(self) -> str:
        return "int4_linear" if isinstance(self.matrix(), Int4Matrix) else "fp8_linear"

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """The matrix in the model's dtype, for code that reads it. Asking for its shape or dtype costs nothing."""
        matrix, dtype = self.matrix(), self.dtype
        if torch.compiler.is_compiling():
            return matrix.dequantize(dtype)
        blank = torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")
        return ReadOnly(blank, matrix.scales.device, lambda: matrix.dequantize(dtype))

    def forward(self, input: torch.Tensor) -> Any:
        return self.matrix().linear(input, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, operator={self.operator}"


class QuantizedExperts(Quantized):
    """Stands for `stock`, which computes what `form` says. Its biases keep their names."""

    def __init__(self, stock: torch.nn.Module, form: Any) -> None:
        first = stock.get_parameter(form.w1)
        super().__init__(first.dtype)
        self.num_experts, self._form, self._names = len(first), form, experts.parameters(stock)
        for name in filter(None, (form.w1_bias, form.w2_bias)):
            self.register_parameter(name, stock.get_parameter(name))

    @property
    def operator(self) -> str:
        return "moe"

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        """It takes tokens, ids and weights as the stock module did."""
        form, options, named = self._form, self._form.options(), self._names[len(args) :]
        if len(args) + len(kwargs) != 3 or not all(name in kwargs for name in named):
            raise TypeError(f"quantised experts take {', '.join(self._names)}")
        x, ids, weights = form.call(lambda *given: given, *args, *(kwargs[name] for name in named))
        ids, weights = (each.reshape(*x.shape[:-1], each.shape[-1]) for each in (ids, weights))
        w1, options["w1_scale"] = self.matrix("w1_").experts(self.num_experts)
        w2, options["w2_scale"] = self.matrix("w2_").experts(self.num_experts)
        options["w1_bias"], options["w2_bias"] = (name and getattr(self, name) for name in (form.w1_bias, form.w2_bias))
        return ops.moe(x, w1, w2, weights, ids, **options).to(x.dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}"
