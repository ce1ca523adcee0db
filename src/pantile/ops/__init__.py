"""The operator library. Each function takes PyTorch tensors, JAX arrays or NumPy arrays, and returns the same kind."""

import typing as _typing

from pantile.ops.attention import attention as attention
from pantile.ops.attention import merge_attention as merge_attention
from pantile.ops.convolution import conv2d as conv2d
from pantile.ops.elementwise import add as add
from pantile.ops.elementwise import gelu_mul as gelu_mul
from pantile.ops.elementwise import silu_mul as silu_mul
from pantile.ops.gated_norm import gated_rms_norm as gated_rms_norm
from pantile.ops.gemm import linear as linear
from pantile.ops.gemm import matmul as matmul
from pantile.ops.grouped_gemm import grouped_matmul as grouped_matmul
from pantile.ops.indexer import index_top_k as index_top_k
from pantile.ops.int4 import Int4Weight as Int4Weight
from pantile.ops.int4 import int4_linear as int4_linear
from pantile.ops.linear_attention import gated_delta_rule as gated_delta_rule
from pantile.ops.linear_attention import gla as gla
from pantile.ops.linear_attention import simple_gla as simple_gla
from pantile.ops.losses import cross_entropy as cross_entropy
from pantile.ops.losses import linear_cross_entropy as linear_cross_entropy
from pantile.ops.moe import moe as moe
from pantile.ops.norms import add_rms_norm as add_rms_norm
from pantile.ops.norms import layer_norm as layer_norm
from pantile.ops.norms import rms_norm as rms_norm
from pantile.ops.paged_attention import mla_decode as mla_decode
from pantile.ops.paged_attention import paged_attention as paged_attention
from pantile.ops.paged_attention import rope_and_cache as rope_and_cache
from pantile.ops.paged_attention import write_kv_cache as write_kv_cache
from pantile.ops.quantization import quantize as quantize
from pantile.ops.reductions import sum as sum
from pantile.ops.rotary import rope as rope
from pantile.ops.routing import route as route
from pantile.ops.sampling import sample as sample
from pantile.ops.sampling import top_k as top_k
from pantile.ops.scaled_gemm import linear as _fp8  # noqa: F401 - saved programs may call its operators
from pantile.ops.scaled_gemm import scaled_matmul as scaled_matmul
from pantile.ops.short_convolution import causal_conv1d as causal_conv1d
from pantile.ops.softmax import softmax as softmax
from pantile.ops.sparse_attention import sparse_attention as sparse_attention
from pantile.ops.ssd import ssd as ssd

if not _typing.TYPE_CHECKING:  # type checkers go by the imports
    __all__ = sorted(name for name, x in globals().items() if callable(x))
