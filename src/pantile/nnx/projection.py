"""The GEMM inside each layer."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pantile import ops


def drawn(rngs: nnx.Rngs, rows: int, columns: int, dtype: Any) -> nnx.Param[jax.Array]:
    """Weights as Flax draws them, for inputs that meet the columns."""
    return nnx.Param(jax.nn.initializers.lecun_normal(in_axis=1, out_axis=0)(rngs.params(), (rows, columns), dtype))


class Projection(nnx.Module):
    """`ops.linear` in the dtype of its input. `weight` is `[outputs, inputs]`."""

    def __init__(self, inputs: int, outputs: int, dtype: Any, rngs: nnx.Rngs, bias: bool = False) -> None:
        self.weight = drawn(rngs, outputs, inputs, dtype)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: jax.Array) -> Any:
        return ops.linear(x, self.weight[...].astype(x.dtype), None if self.bias is None else self.bias[...])
