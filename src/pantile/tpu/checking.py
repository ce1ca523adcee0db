"""Checks in a generated kernel."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import io_callback
from jax.experimental import pallas as pl

from pantile.ir.errors import CheckError
from pantile.tpu.launching import interpreting


def check(condition: Array, message: str) -> None:
    """A TPU can only halt or print, so there a failure is printed. Pallas's interpreter raises it."""
    failed = jnp.min(jnp.where(condition, 1.0, 0.0)) == 0 if condition.ndim else ~condition

    def callback(failed: Any) -> None:
        if failed:
            raise CheckError(message)

    if interpreting.get():
        io_callback(callback, None, failed, ordered=True)
    else:
        pl.when(failed)(lambda: pl.debug_print(message.replace("{", "(").replace("}", ")")))
