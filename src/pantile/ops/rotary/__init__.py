"""`rope`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pantile.ops import _checks
from pantile.ops._rows import allocate
from pantile.ops.rotary import kernels
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec


def _covers_tokens(shape: Sequence[int], q: TensorSpec) -> bool:
    """Whether a shape is `[S]`, `[1, S]` or `[B, S]`."""
    batched = len(shape) == 2 and (shape[0] == q.shape[0] or shape[0] == 1)
    return (batched or len(shape) == 1) and shape[-1] == q.shape[1]


def _check_tables(q: TensorSpec, cos: TensorSpec, sin: TensorSpec, positions: TensorSpec | None) -> None:
    batch, length, _, size = q.shape
    if positions is None:
        if not _covers_tokens(cos.shape[:-1], q):
            forms = f"[{length}, R / 2] or [{batch}, {length}, R / 2]"
            raise ValueError(f"rope: cos must have shape {forms} to match q ({_checks.describe(q=q, cos=cos)})")
    elif not _covers_tokens(positions.shape, q):
        raise ValueError(f"rope: positions must have shape [{batch}, {length}] to match q, got {list(positions.shape)}")
    elif cos.ndim != 2:
        raise ValueError(f"rope: with positions, cos must have shape [rows, R / 2], got {list(cos.shape)}")
    if 2 * cos.shape[-1] > size:
        shapes = _checks.describe(q=q, cos=cos)
        raise ValueError(f"rope: cos has a column for each pair, so at most {size // 2} for q's heads ({shapes})")
    _checks.shaped("rope", cos.shape, "cos", sin=sin)


def _shapes(q: TensorSpec, k: TensorSpec, cos: TensorSpec, sin: TensorSpec, positions: Any, interleaved: bool) -> Any:
    _checks.floating("rope", q=q, k=k, cos=cos, sin=sin)
    _checks.same_dtype("rope", q=q, k=k)
    _checks.indices("rope", positions=positions)
    _checks.rank("rope", "[B, S, H, D]", q=q, k=k)
    _checks.shaped("rope", (*q.shape[:2], k.shape[2], q.shape[3]), "q", k=k)
    _check_tables(q, cos, sin, positions)
    return [TensorSpec(x.shape, x.dtype) for x in (q, k)], [cos, sin, positions]


def _rotated(given: Sequence[Any], tables: Sequence[Any], **how: bool) -> list[Any]:
    """q and k, of which either may be None, each rotated."""
    cos, sin, positions = tables
    shape, pairs = next((x.shape for x in given if x is not None), None), cos.shape[-1]
    if shape is None or not pairs:
        return list(given)
    results, tables = allocate(given), [table.expand(shape[0], *table.shape[-2:]) for table in (cos, sin)]
    positions = positions and positions.expand(shape[:2])
    kernels.rope(*given, *tables, positions, out=tuple(results), pairs=pairs, partial=2 * pairs < shape[3], **how)
    return results


def _forward(q: Array, k: Array, *tables: Array | None, save: bool, interleaved: bool) -> Any:
    return _rotated((q, k), tables, interleaved=interleaved, inverse=False), list(tables)


def _backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Specs, *, interleaved: bool) -> Any:
    needed = [None if spec is None else grad for grad, spec in zip(grads, wanted)]
    return [*_rotated(needed, residuals, interleaved=interleaved, inverse=True), None, None, None]


# The tables' gradients would need q and k to be kept, in every model.
_ROPE = host.Operator(
    "rope", "q k cos sin positions?", {"interleaved": bool}, _shapes, _forward, _backward, constant="cos sin"
)


def rope(q: Any, k: Any, cos: Any, sin: Any, *, positions: Any = None, interleaved: bool = False) -> Any:
    """Rotary position embedding: `(q, k)`, with the first R elements of each head rotated in pairs.

    A pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. The rest of a head is unchanged.

    Args:
        q, k: `[B, S, H, D]` and `[B, S, Hkv, D]`, of one dtype. They may be views of one tensor.
        cos, sin: `[S, R / 2]` or `[B, S, R / 2]`, of any floating dtype, with R at most D. They have no gradient, and
            the backward pass raises if one requires it.
        positions: `[B, S]` or `[S]`, int32 or int64: each token's row of the tables, which are then `[rows, R / 2]`.
            At -1, which is padding, cos and sin are 0. Any other outside the tables raises, or on a GPU gives NaN.
        interleaved: Whether pair i is elements `2i` and `2i + 1`. Otherwise it is `i` and `i + R / 2`.
    """
    return _ROPE(q, k, cos, sin, positions, interleaved)
