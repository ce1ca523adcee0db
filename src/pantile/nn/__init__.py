"""PyTorch modules that run on Pantile's operators."""

from pantile.nn.attention import Attention
from pantile.nn.linear import Linear

__all__ = ["Attention", "Linear"]
