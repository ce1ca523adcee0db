"""What generated kernels are written with, beside Pallas itself. Every tile here is a matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pantile.tpu.checking import check as check
from pantile.tpu.launching import launch as launch
from pantile.tpu.launching import pad as pad
from pantile.tpu.launching import unpad as unpad
from pantile.tpu.printing import show as show

Values = tuple[Any, ...]
when = pl.when

_CHAIN = 64  # the most float32 products that are added one after another


def now(source: Any, destination: Any, semaphore: Any) -> None:
    """Copies, and waits until that is done."""
    copy = pltpu.make_async_copy(source, destination, semaphore)
    copy.start()
    copy.wait()


class Outbox:
    """A buffer whose copy to HBM goes on while the next tile is computed."""

    def __init__(self, tensor: Any, buffer: Any, semaphore: Any, busy: Any) -> None:
        self.tensor, self.buffer, self.semaphore, self.busy = tensor, buffer, semaphore, busy
        busy[0] = 0

    def send(self, tile: Array, destination: Any) -> None:
        self.drain()
        self.buffer[: tile.shape[0], : tile.shape[1]] = tile
        pltpu.make_async_copy(self.buffer, destination, self.semaphore).start()
        self.busy[0] = 1

    def drain(self) -> None:
        """A wait only counts bytes, so any window of the right shape stands for the one that was sent."""
        window = self.tensor.at[(0,) * (self.tensor.ndim - 2) + tuple(map(slice, self.buffer.shape))]
        when(self.busy[0] == 1)(pltpu.make_async_copy(self.buffer, window, self.semaphore).wait)


def _carry(values: Values) -> Values:
    """Control flow cannot carry masks, so they cross it as integers."""
    return tuple(x.astype(jnp.int32) if x.dtype == jnp.bool_ else x for x in values)


def _restore(values: Values, like: Sequence[Any]) -> Values:
    return tuple(x != 0 if other.dtype == jnp.bool_ else x for x, other in zip(values, like, strict=True))


def loop(
    count: Any, step: Callable[..., Values], initial: Values, copies: Callable[[Any], list[Any]] | None = None
) -> Values:
    """Runs `step(i, *carried)` for each i below `count`. `copies(i + 1)` are in flight during step i."""

    def start(i: Any) -> None:
        if copies is not None:

            @when(i < count)
            def _() -> None:
                for copy in copies(i):
                    copy.start()

    def body(i: Array, carried: Values) -> Values:
        start(i + 1)
        for copy in copies(i) if copies else ():
            copy.wait()
        return _carry(step(i, *_restore(carried, initial)))

    if getattr(count, "dtype", None) == jnp.uint32:  # of a range, which has no copies and may pass 2^31 steps
        low = jnp.int32(-(2**31))

        def shifted(i: Array, carried: Values) -> Values:
            return body((i ^ low).astype(jnp.uint32), carried)

        return _restore(lax.fori_loop(low, count.astype(jnp.int32) ^ low, shifted, _carry(initial)), initial)
    start(jnp.int32(0))
    return _restore(lax.fori_loop(jnp.int32(0), jnp.int32(count), body, _carry(initial)), initial)


def repeat(condition: Array, step: Callable[..., Values], initial: Values) -> Values:
    """Runs `step(*carried)`, which gives the next condition and then the next values, while the condition holds."""
    first = (condition, *initial)
    last = lax.while_loop(lambda x: x[0] != 0, lambda x: _carry(step(*_restore(x, first)[1:])), _carry(first))
    return _restore(last, first)[1:]


def branch(condition: Array, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    kinds: list[Any] = []

    def taken(side: Callable[[], Values]) -> Values:
        values = side()
        kinds[:] = map(jax.typeof, values)
        return _carry(values)

    return _restore(lax.cond(condition, lambda: taken(then), lambda: taken(otherwise)), kinds)


def _wide(x: Array) -> Array:
    """Lanes and rows are moved in 32 bits."""
    return x if x.dtype.itemsize == 4 else x.astype(jnp.float32 if x.dtype == jnp.bfloat16 else jnp.int32)


def scalar(x: Array) -> Array:
    """Moves the one element of a matrix to the scalar unit."""
    return _wide(x)[0, 0].astype(x.dtype)


def turn(mask: Array) -> Array:
    return _wide(mask).T != 0


def cut(x: Array, other: Any, rows: Any = None, columns: Any = None) -> Array:
    """x, with `other` outside some rows and columns. Each is a stop, or a first position and a stop."""
    live = []
    for axis, limits in enumerate((rows, columns)):
        if limits is not None:
            positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
            live += [positions >= limits[0], positions < limits[1]] if type(limits) is tuple else [positions < limits]
    for each in live[1:]:
        live[0] &= each
    return jnp.where(live[0], _wide(x), _wide(jnp.asarray(other, x.dtype))).astype(x.dtype)


def _rolled(x: Array, shifts: Values, back: bool) -> Array:
    for axis, shift in enumerate(shifts):
        if not (isinstance(shift, int) and shift == 0):
            x = pltpu.roll(x, (x.shape[axis] - shift) % x.shape[axis] if back else shift, axis)
    return x


def extract(window: Array, shifts: Values, shape: tuple[int, int]) -> Array:
    """The tile that starts at `shifts` in a window."""
    return _rolled(_wide(window), shifts, back=True)[: shape[0], : shape[1]].astype(window.dtype)


def merge(window: Array, tile: Array, shifts: Values, extents: Values) -> Array:
    """The window, with the first `extents` rows and columns of a tile put in at `shifts`."""
    grown = jnp.pad(_wide(tile), [(0, room - size) for room, size in zip(window.shape, tile.shape, strict=True)])
    rows, columns = ((shift, shift + extent) for shift, extent in zip(shifts, extents, strict=True))
    return cut(_rolled(grown, shifts, back=False), _wide(window), rows, columns).astype(window.dtype)


def expm1(x: Array) -> Array:
    """e^x - 1 as tanh(x / 2) (e^x + 1), which cancels nothing near 0."""
    return jnp.tanh(x * 0.5) * (jnp.exp(x) + 1.0)


def scan(combine: Callable[[Array, Array], Array], x: Array, axis: int, reverse: bool = False) -> Array:
    """An inclusive scan by shifts that double. Unlike a triangular matmul, it keeps a NaN from earlier elements."""
    size, positions = x.shape[axis], lax.broadcasted_iota(jnp.int32, x.shape, axis)
    for shift in (1 << level for level in range((size - 1).bit_length())):
        split = shift if reverse else size - shift
        moved = jnp.concatenate([lax.slice_in_dim(x, *part, axis=axis) for part in ((split, size), (0, split))], axis)
        x = jnp.where(positions < size - shift if reverse else positions >= shift, combine(x, moved), x)
    return x


def dot(a: Array, b: Array, transposed: bool = False) -> Array:
    """`a @ b`, or `a @ b.T`. By default the matrix unit would round float32 operands to bfloat16."""
    if a.dtype == jnp.float32 and a.shape[1] > _CHAIN:  # a longer chain would lose bits that float32 results show
        half = -(-a.shape[1] // (2 * _CHAIN)) * _CHAIN
        first, second = (b[:, :half], b[:, half:]) if transposed else (b[:half], b[half:])
        return dot(a[:, :half], first, transposed) + dot(a[:, half:], second, transposed)
    return lax.dot_general(
        a,
        b,
        (((1,), (int(transposed),)), ((), ())),
        precision=lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32 if a.dtype == jnp.int8 else jnp.float32,
    )


def floor_divide(a: Any, b: Any) -> Array:
    """Division by 0 gives 0."""
    a, divisor = jnp.broadcast_arrays(a, jnp.where(b == 0, 1, b))
    quotient = lax.div(a, divisor)
    is_rounded_up = (quotient * divisor != a) & ((a ^ divisor) < 0)
    return jnp.where(b == 0, 0, jnp.where(is_rounded_up, quotient - 1, quotient))


def floor_mod(a: Any, b: Any) -> Array:
    return jnp.where(b == 0, 0, a - floor_divide(a, b) * b)


def mul_high(a: Array, b: Array) -> Array:
    """The upper half of the product of two uint32, from the products of their halves."""
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def to_integer(x: Array, dtype: Any) -> Array:
    """Truncates and saturates, with NaN giving 0."""
    x, limits = _wide(x), jnp.iinfo(dtype)
    wide = jnp.int32 if limits.min else jnp.uint32
    above = x >= float(limits.max)
    inside = jnp.where(above | (x != x), 0.0, jnp.maximum(x, float(limits.min))).astype(wide)
    return jnp.where(above, wide(limits.max), inside).astype(dtype)
