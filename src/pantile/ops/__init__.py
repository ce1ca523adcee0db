"""The operator library. Each function takes PyTorch tensors, JAX arrays or NumPy arrays, and returns the same kind."""

from pantile.ops.attention import attention, merge_attention
from pantile.ops.convolution import conv2d
from pantile.ops.elementwise import add, gelu_mul, silu_mul
from pantile.ops.gemm import linear, matmul
from pantile.ops.grouped_gemm import grouped_matmul
from pantile.ops.int4 import Int4Weight, int4_linear
from pantile.ops.linear_attention import gated_delta_rule, gla, simple_gla
from pantile.ops.losses import cross_entropy, linear_cross_entropy
from pantile.ops.moe import moe
from pantile.ops.norms import add_rms_norm, layer_norm, rms_norm
from pantile.ops.paged_attention import mla_decode, paged_attention, rope_and_cache, write_kv_cache
from pantile.ops.quantization import quantize
from pantile.ops.reductions import sum
from pantile.ops.rotary import rope
from pantile.ops.routing import route
from pantile.ops.sampling import sample, top_k
from pantile.ops.scaled_gemm import scaled_matmul
from pantile.ops.short_convolution import causal_conv1d
from pantile.ops.softmax import softmax

__all__ = [
    "Int4Weight",
    "add",
    "add_rms_norm",
    "attention",
    "causal_conv1d",
    "conv2d",
    "cross_entropy",
    "gated_delta_rule",
    "gelu_mul",
    "gla",
    "grouped_matmul",
    "int4_linear",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "merge_attention",
    "mla_decode",
    "moe",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "rope_and_cache",
    "route",
    "sample",
    "scaled_matmul",
    "silu_mul",
    "simple_gla",
    "softmax",
    "sum",
    "top_k",
    "write_kv_cache",
]
