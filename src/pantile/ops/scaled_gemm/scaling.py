"""How scales meet the operands of a GEMM."""

from __future__ import annotations

from typing import NamedTuple

BLOCK = 128
"""The side of a block of elements that share a scale."""


class Scaling(NamedTuple):
    """How the scales of the two operands enter their GEMM.

    Attributes:
        shared: How many rows have the same scale, with -1 for all.
        stepped: Whether the scales change along k, from block to block.
        promoted: Whether each step's MMA starts from zero, and is then added in float32.
    """

    shared: tuple[int, ...]
    stepped: tuple[bool, ...]
    promoted: bool
