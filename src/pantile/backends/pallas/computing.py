"""The expression for each op that touches no memory."""

from __future__ import annotations

from collections.abc import Callable

from pantile.backends.codegen.arithmetic import OPERATORS
from pantile.backends.pallas.layouts import dtype_name
from pantile.backends.pallas.writer import Writer, is_vector, matrix, transposed
from pantile.compiler.tile import masks
from pantile.ir import integers
from pantile.ir.core import Op
from pantile.ir.dtypes import bool_, float32

_VECTOR_ONLY = {
    **{name: f"jnp.{name}({{}})" for name in ("exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh")},
    **{name: f"lax.{name}({{}})" for name in ("rsqrt", "erf", "floor", "ceil")},
    "log1p": "jnp.log1p({})",
    "expm1": "expm1({})",
    "fast_tanh": "jnp.tanh({})",
    "round_even": "jnp.round({})",
    "pow": "jnp.power({}, {})",
}
_CALLS = {
    **_VECTOR_ONLY,
    "neg": "-{}",
    "not": "~{}",
    "abs": "jnp.abs({})",
    "reciprocal": "1.0 / {}",
    "minimum": "jnp.minimum({}, {})",
    "maximum": "jnp.maximum({}, {})",
    "where": "jnp.where({}, {}, {})",
    "floordiv": "floor_divide({}, {})",
    "mod": "floor_mod({}, {})",
    "mul_high": "mul_high({}, {})",
    "shl": "{} << ({} & 31)",
    "shr": "{} >> ({} & 31)",
}


def expression(out: Writer, op: Op) -> str:
    return _SHAPING.get(op.name, _elementwise)(out, op)


def _elementwise(out: Writer, op: Op) -> str:
    result, operands = op.result, op.operands
    lifted = not result.shape and (op.name in _VECTOR_ONLY or any(map(is_vector, (result, *operands))))
    bare = len(operands) == 2 and any(value.constant is None for value in operands)
    texts = [(out.vector if lifted else out.literal if bare else out.typed)(value) for value in operands]
    if op.name in OPERATORS:
        text = f" {OPERATORS[op.name]} ".join(texts)
    elif op.name == "bitcast":
        text = f"lax.bitcast_convert_type({texts[0]}, {dtype_name(result.dtype)})"
    elif op.name == "cast" and operands[0].dtype.is_float and result.dtype.is_integer:
        text = f"to_integer({texts[0]}, {dtype_name(result.dtype)})"
    elif op.name == "cast":
        text = f"{texts[0]}.astype({dtype_name(result.dtype)})"
    elif op.name in ("floordiv", "mod") and integers.facts(operands[0]).low >= 0 < integers.facts(operands[1]).low:
        text = f"lax.{'rem' if op.name == 'mod' else 'div'}({', '.join(texts)})"
    else:
        text = _CALLS[op.name].format(*texts)
    return f"scalar({text})" if lifted and not is_vector(result) else text


def _broadcast(out: Writer, op: Op) -> str:
    (x,), shape = op.operands, matrix(op.result)
    if x.constant is not None and x.dtype in (float32, bool_):
        return f"jnp.full({shape}, {out.literal(x)}, {dtype_name(x.dtype)})"
    return f"jnp.broadcast_to({out.typed(x)}, {shape})"


def _swap_axes(out: Writer, op: Op) -> str:
    (x,) = op.operands
    return f"turn({out.typed(x)})" if x.dtype is bool_ else transposed(out.typed(x))


def _reshape(out: Writer, op: Op) -> str:
    (x,) = op.operands
    if not is_vector(op.result):
        return f"scalar({out.vector(x)})"
    return out.vector(x) if matrix(x) == matrix(op.result) else _swap_axes(out, op)


def _transpose(out: Writer, op: Op) -> str:
    return _swap_axes(out, op) if tuple(op.attrs["order"]) == (1, 0) else out.typed(op.operands[0])


def _axis(op: Op, axis: int | None = None) -> int:
    return int(op.attrs["axis"] if axis is None else axis) + 2 - len(op.result.shape)


def _slice(out: Writer, op: Op) -> str:
    axis, start = _axis(op), op.attrs["start"]
    return f"{out.typed(op.operands[0])}[{':, ' * axis}{start}:{start + matrix(op.result)[axis]}]"


def _mask(out: Writer, op: Op) -> str:
    x, other = op.operands[:2]
    stops = [f"{('rows', 'columns')[_axis(op, a)]}={out.literal(stop)}" for a, stop in masks.extents(op).items()]
    return f"cut({out.typed(x)}, {out.literal(other)}, {', '.join(stops)})"


def _reduce(out: Writer, op: Op) -> str:
    name = {"add": "sum", "maximum": "max", "minimum": "min"}[op.attrs["kind"]]
    return f"jnp.{name}({out.typed(op.operands[0])}, {_axis(op)}, keepdims=True)"


def _scan(out: Writer, op: Op) -> str:
    reverse = ", reverse=True" * op.attrs["reverse"]
    name = {"add": "add", "mul": "multiply"}[op.attrs["kind"]]
    return f"scan(jnp.{name}, {out.typed(op.operands[0])}, {_axis(op)}{reverse})"


def _dot(out: Writer, op: Op) -> str:
    a, b, *acc = map(out.typed, op.operands)
    product = f"dot({a}, {transposed(b)}, transposed=True)" if b.endswith(".T") else f"dot({a}, {b})"
    return " + ".join([*acc, product])


_SHAPING: dict[str, Callable[[Writer, Op], str]] = {
    "iota": lambda out, op: f"lax.broadcasted_iota(jnp.int32, {matrix(op.result)}, 1)",
    "concatenate": lambda out, op: f"jnp.concatenate([{', '.join(map(out.typed, op.operands))}], {_axis(op)})",
    "asm": lambda out, op: out.typed(op.operands[0]),
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "mask": _mask,
    "reduce": _reduce,
    "scan": _scan,
    "dot": _dot,
}
