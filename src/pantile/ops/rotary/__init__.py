"""`rope`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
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


def _check_tables(q: TensorSpec, cos: TensorSpec, sin: TensorSpec, positions: Any, per_element: bool) -> None:
    batch, length, _, size = q.shape
    if per_element and positions is not None:
        raise ValueError("rope: positions cannot be given with per_element: pass the tables' rows for these tokens")
    if positions is None:
        if not _covers_tokens(cos.shape[:-1], q):
            columns = "R" if per_element else "R / 2"
            forms = f"[{length}, {columns}] or [{batch}, {length}, {columns}]"
            raise ValueError(f"rope: cos must have shape {forms} to match q ({_checks.describe(q=q, cos=cos)})")
    elif not _covers_tokens(positions.shape, q):
        raise ValueError(f"rope: positions must have shape [{batch}, {length}] to match q, got {list(positions.shape)}")
    elif cos.ndim != 2:
        raise ValueError(f"rope: with positions, cos must have shape [rows, R / 2], got {list(cos.shape)}")
    if per_element and (cos.shape[-1] > size or cos.shape[-1] % 2):
        shapes = _checks.describe(q=q, cos=cos)
        raise ValueError(f"rope: with per_element, cos must have an even number of columns, up to {size} ({shapes})")
    if not per_element and 2 * cos.shape[-1] > size:
        shapes = _checks.describe(q=q, cos=cos)
        raise ValueError(f"rope: cos has a column for each pair, so at most {size // 2} for q's heads ({shapes})")
    _checks.shaped("rope", cos.shape, "cos", sin=sin)


def _shapes(q: TensorSpec, k: TensorSpec, cos: TensorSpec, sin: TensorSpec, positions: Any, **options: bool) -> Any:
    _checks.floating("rope", q=q, k=k, cos=cos, sin=sin)
    _checks.same_dtype("rope", q=q, k=k)
    _checks.indices("rope", positions=positions)
    _checks.rank("rope", "[B, S, H, D]", q=q, k=k)
    _checks.shaped("rope", (*q.shape[:2], k.shape[2], q.shape[3]), "q", k=k)
    _check_tables(q, cos, sin, positions, options.get("per_element", False))
    return [TensorSpec(x.shape, x.dtype) for x in (q, k)], [cos, sin, positions]


def _rotated(given: Sequence[Any], tables: Sequence[Any], per_element: bool = False, **how: bool) -> list[Any]:
    """q and k, of which either may be None, each rotated."""
    cos, sin, positions = tables
    shape, pairs = next((x.shape for x in given if x is not None), None), cos.shape[-1] // (1 + per_element)
    if shape is None or not pairs:
        return list(given)
    results, tables = allocate(given), [table.expand(shape[0], *table.shape[-2:]) for table in (cos, sin)]
    options: Any = {"out": tuple(results), "pairs": pairs, "partial": 2 * pairs < shape[3], **how}
    if per_element:
        parts = (slice(at, None, 2) if how["interleaved"] else slice(at * pairs, (at + 1) * pairs) for at in (0, 1))
        kernels.rope_per_element(*given, *(table[..., part] for part in parts for table in tables), **options)
    else:
        kernels.rope(*given, *tables, positions and positions.expand(shape[:2]), **options)
    return results


def _forward(q: Array, k: Array, *tables: Array | None, save: bool, **options: bool) -> Any:
    return _rotated((q, k), tables, inverse=False, **options), list(tables)


def _backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Specs, **options: bool) -> Any:
    needed = [None if spec is None else grad for grad, spec in zip(grads, wanted)]
    return [*_rotated(needed, residuals, inverse=True, **options), None, None, None]


# The tables' gradients would need q and k to be kept, in every model.
_operator = partial(host.Operator, "rope", "q k cos sin positions?", constant="cos sin")
_ROPE = _operator({"interleaved": bool}, _shapes, _forward, _backward)
_PER_ELEMENT = _operator(
    {"interleaved": bool, "per_element": bool}, _shapes, _forward, _backward, key="rope_per_element"
)


def rope(
    q: Any, k: Any, cos: Any, sin: Any, *, positions: Any = None, interleaved: bool = False, per_element: bool = False
) -> Any:
    """Rotary position embedding: `(q, k)`, with the first R elements of each head rotated in pairs.

    A pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. The rest of a head is unchanged.

    Args:
        q, k: `[B, S, H, D]` and `[B, S, Hkv, D]`, of one dtype. They may be views of one tensor.
        cos, sin: `[S, R / 2]` or `[B, S, R / 2]`, of any floating dtype, with R at most D. They have no gradient, and
            the backward pass raises if one requires it.
        positions: `[B, S]` or `[S]`, int32 or int64: each token's row of the tables, which are then `[rows, R / 2]`.
            At -1, which is padding, cos and sin are 0. Any other outside the tables raises, or on a GPU gives NaN.
        interleaved: Whether pair i is elements `2i` and `2i + 1`. Otherwise it is `i` and `i + R / 2`.
        per_element: Whether the tables have R columns, one for each element, as transformers' do. It takes no
            `positions`.
    """
    if per_element is False:
        return _ROPE(q, k, cos, sin, positions, interleaved)
    return _PER_ELEMENT(q, k, cos, sin, positions, interleaved, per_element)
