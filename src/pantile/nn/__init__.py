"""PyTorch modules that run on Pantile's operators."""

from pantile.nn import functional as functional
from pantile.nn.attention import Attention
from pantile.nn.conv import Conv2d
from pantile.nn.linear import Linear
from pantile.nn.linear_attention import GatedLinearAttention
from pantile.nn.mlp import GatedMLP
from pantile.nn.moe import MoE
from pantile.nn.norms import LayerNorm, RMSNorm

__all__ = ["Attention", "Conv2d", "GatedLinearAttention", "GatedMLP", "LayerNorm", "Linear", "MoE", "RMSNorm"]
