"""`write_kv_cache`, and `rope_and_cache`, which first normalises and rotates the queries and keys."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.ops._indices import names_row, nan_unless
from pantile.ops.paged_attention.arguments import check_caches
from pantile.ops.rotary.kernels import rotate
from pantile.runtime import host
from pantile.runtime.host import TensorSpec

_CACHED = "t g d, t g e, p s g d!, p s g e!, t, g?, g?"


def _place(slot: pt.Tile, g: pt.Span) -> tuple[Any, ...]:
    """A negative slot has a negative page, which is not written."""
    return *divmod(slot, pt.size("s")), g


def _check_slot(slot: pt.Tile, page: pt.Tile, operator: str) -> None:
    valid = (slot >= -1) & (page < pt.size("p"))
    pt.check(valid, f"{operator}: slots must be below the caches' pages times page size, or -1 for padding", got=slot)


def _scaled(x: pt.Tile, scale: pt.Tensor | None, g: pt.Span) -> pt.Tile:
    return x if scale is None else x / scale[g][:, None]


@pt.kernel(f"{_CACHED} ->")
def write_cache(
    k: pt.Tensor,
    v: pt.Tensor,
    k_cache: pt.Tensor,
    v_cache: pt.Tensor,
    slots: pt.Tensor,
    k_scale: pt.Tensor | None,
    v_scale: pt.Tensor | None,
) -> None:
    t, g = pt.index("t"), pt.tile("g")
    slot = slots[t]
    place, keys, values = _place(slot, g), k[t, g, :], v[t, g, :]
    k_cache[*place, :], v_cache[*place, :] = _scaled(keys, k_scale, g), _scaled(values, v_scale, g)
    _check_slot(slot, place[0], "write_kv_cache")


class Rotation(NamedTuple):
    """The first `2 * pairs` of a head's `size` columns are rotated."""

    pairs: int
    size: int
    interleaved: bool

    def columns(self) -> list[pt.Span]:
        """The first of each pair, the second, and any others."""
        first, shift = (pt.span("r") * 2, 1) if self.interleaved else (pt.span("r"), self.pairs)
        rest = self.size - 2 * self.pairs
        return [first, first + shift, *([pt.span("d", 2 * self.pairs, size=16 * pt.cdiv(rest, 16))] if rest else [])]


def _rotated(
    parts: list[pt.Tile], weight: Any, angles: Any, eps: Any, offset: Any, rotation: Rotation
) -> list[pt.Tile]:
    """`parts` are the heads' `rotation.columns()`. `angles` is cos, sin, and whether the tables have them."""
    cos, sin, valid = angles
    if weight is not None:
        gain = pt.rsqrt(sum([pt.sum(x * x, -1, keepdims=True) for x in parts]) / rotation.size + eps)
        parts = [x * gain * (weight[at] + offset) for x, at in zip(parts, rotation.columns(), strict=True)]
    return [*rotate(parts[0], parts[1], nan_unless(valid, cos), sin), *(nan_unless(valid, x) for x in parts[2:])]


@pt.kernel(f"t g j d, {_CACHED}, n r, n r, t, d?, d? -> t g j d")
def rope_write_cache(
    q: pt.Tensor,
    k: pt.Tensor,
    v: pt.Tensor,
    k_cache: pt.Tensor,
    v_cache: pt.Tensor,
    slots: pt.Tensor,
    k_scale: pt.Tensor | None,
    v_scale: pt.Tensor | None,
    cos: pt.Tensor,
    sin: pt.Tensor,
    positions: pt.Tensor,
    q_weight: pt.Tensor | None,
    k_weight: pt.Tensor | None,
    q_out: pt.Tensor,
    eps: float,
    offset: float,
    *,
    rotation: Rotation,
) -> None:
    """Everything is loaded before anything is stored, so that the loads wait together."""
    t, g = pt.index("t"), pt.tile("g")
    slot, position, columns = slots[t], positions[t], rotation.columns()
    queries, keys, values = [q[t, g, :, at] for at in columns], [k[t, g, at] for at in columns], v[t, g, :]
    place, valid = _place(slot, g), names_row(position, pt.size("n"), "rope_and_cache: positions")
    queries = _rotated(queries, q_weight, (cos[position, :], sin[position, :], valid), eps, offset, rotation)
    keys = _rotated(keys, k_weight, (cos[position, :], sin[position, :], valid), eps, offset, rotation)
    for at, query, key in zip(columns, queries, keys, strict=True):
        q_out[t, g, :, at], k_cache[*place, at] = query, _scaled(key, k_scale, g)
    v_cache[*place, :] = _scaled(values, v_scale, g)
    _check_slot(slot, place[0], "rope_and_cache")


def _check_write(name: str, k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: Any, v_scale: Any) -> None:
    _checks.floating(name, k=k)
    _checks.same_dtype(name, k=k, v=v)
    _checks.rank(name, "[T, Hkv, D]", k=k)
    check_caches(name, k.dtype, {"k_cache": k_cache, "v_cache": v_cache}, {"k_scale": k_scale, "v_scale": v_scale})
    _checks.shaped(name, (k.shape[0], *k_cache.shape[2:]), "k_cache", k=k)
    _checks.shaped(name, (k.shape[0], *v_cache.shape[2:]), "k and v_cache", v=v)
    _checks.indices(name, slots=slots)
    _checks.shaped(name, k.shape[:1], "k", slots=slots)
    for argument, x in (("k", k), ("v", v)):
        if x.shape[-1] > 4096:
            raise ValueError(f"{name}: {argument} must have a head size of at most 4096, got {x.shape[-1]}")


def _write_shapes(*specs: Any) -> Any:
    _check_write("write_kv_cache", *specs)
    return [None], []


def _per_head(k: Any, *scales: Any) -> list[Any]:
    return [scale and scale.expand(k.shape[1]) for scale in scales]


def _write(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, *scales: Any, save: bool) -> Any:
    write_cache(k, v, k_cache, v_cache, slots, *_per_head(k, *scales))
    return [None], []


_WRITTEN = "k v k_cache! v_cache! slots k_scale? v_scale?"
_WRITE = host.Operator("write_kv_cache", _WRITTEN, {}, _write_shapes, _write)


def write_kv_cache(
    k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, *, k_scale: Any = None, v_scale: Any = None
) -> tuple[Any, Any]:
    """Writes tokens' keys and values into paged caches, in place. Returns `(k_cache, v_cache)`, new ones under JAX.

    Args:
        k, v: `[T, Hkv, D]` and `[T, Hkv, Dv]`.
        k_cache, v_cache: `[pages, page size, Hkv, D]` and `[pages, page size, Hkv, Dv]`, in k's dtype or FP8.
        slots: `[T]`, no two alike: a page's number times the page size, plus the place in that page. A token whose slot
            is -1 is skipped. Any other outside the cache raises: on a GPU, at a later call.
        k_scale, v_scale: For FP8 caches: positive tensors of one value or `[Hkv]`, by which k and v are divided.
    """
    new = _WRITE(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    return (k_cache, v_cache) if new is None else new[1:]


def _rope_shapes(q: TensorSpec, *specs: Any, eps: float, weight_offset: float, interleaved: bool) -> Any:
    name, k, (cos, sin, positions, q_weight, k_weight) = "rope_and_cache", specs[0], specs[7:]
    _check_write(name, *specs[:7])
    _checks.same_dtype(name, k=k, q=q)
    _checks.rank(name, "[T, H, D]", q=q)
    _checks.shaped(name, (k.shape[0], q.shape[1], k.shape[2]), "k", q=q)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0 or q.shape[1] * q.shape[2] > 32768 * k.shape[1]:
        limit = "a multiple of those of k, with at most 32,768 columns for each"
        raise ValueError(f"{name}: the heads of q must be {limit} ({_checks.describe(q=q, k=k)})")
    _checks.floating(name, cos=cos, sin=sin, q_weight=q_weight, k_weight=k_weight)
    _checks.rank(name, "[positions, R/2]", cos=cos)
    _checks.shaped(name, cos.shape, "cos", sin=sin)
    if 2 * cos.shape[1] > q.shape[2]:
        raise ValueError(f"{name}: cos must have at most half of a head's columns ({_checks.describe(q=q, cos=cos)})")
    _checks.indices(name, positions=positions)
    _checks.shaped(name, k.shape[:1], "k", positions=positions)
    _checks.shaped(name, k.shape[2:], "the head size", q_weight=q_weight, k_weight=k_weight)
    if not 0 <= eps < math.inf:
        raise ValueError(f"{name}: eps must be finite and not negative, got {eps}")
    return [TensorSpec(q.shape, q.dtype)], []


def _rope(q: Any, k: Any, *arrays: Any, save: bool, eps: float, weight_offset: float, interleaved: bool) -> Any:
    cached, scales, rotary = arrays[:4], _per_head(k, *arrays[4:6]), arrays[6:]
    y, grouped = host.empty(q.shape, q.dtype), (*k.shape[:2], q.shape[1] // k.shape[1], q.shape[2])
    rotation = Rotation(rotary[0].shape[1], q.shape[2], interleaved)
    inputs = q.reshape(grouped), k, *cached, *scales, *rotary, eps, weight_offset
    rope_write_cache(*inputs, out=y.reshape(grouped), rotation=rotation)
    return [y], []


_ROPE = host.Operator(
    "rope_and_cache",
    f"q {_WRITTEN} cos sin positions q_weight? k_weight?",
    {"eps": float, "weight_offset": float, "interleaved": bool},
    _rope_shapes,
    _rope,
)


def rope_and_cache(
    q: Any,
    k: Any,
    v: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """`rms_norm` of each head of q and k if asked, `rope`, and `write_kv_cache`, in one kernel. Returns the new q.

    JAX arrays never change, so given those it returns `(q, k_cache, v_cache)`.

    Args:
        q: `[T, H, D]`. It may be part of one tensor with k and v.
        k, v, k_cache, v_cache, slots, k_scale, v_scale: As for `write_kv_cache`.
        cos, sin: `[positions, R/2]`. The first R columns of a head are rotated.
        positions: `[T]`: each token's row of `cos` and `sin`, as for `rope`.
        q_weight, k_weight: `[D]`: the norms' weights. With None there is no norm.
        eps, weight_offset: As for `rms_norm`.
        interleaved: As for `rope`.
    """
    written = k, v, k_cache, v_cache, slots, k_scale, v_scale
    return _ROPE(q, *written, cos, sin, positions, q_weight, k_weight, eps, weight_offset, interleaved)
