"""Strided views of a flat JAX array, as reshapes, slices, transposes and broadcasts."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from pantile.runtime.array import Array


class View:
    """An array's elements, as a box in its memory once that is reshaped. Where no box holds them, by their indices."""

    def __init__(self, array: Array, total: int) -> None:
        self.shape = array.shape
        moving = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
        self.distinct = tuple(size if axis in moving else 1 for axis, size in enumerate(array.shape))
        self.order = sorted(moving, key=lambda axis: -array.strides[axis])
        self.order += [axis for axis in range(array.ndim) if axis not in moving]
        runs = [(array.shape[axis], array.strides[axis]) for axis in self.order[: len(moving)]]
        self.frame: list[int] = []
        self.box: tuple[object, ...] = ()
        box, outer, offset = [], total, array.offset
        for size, stride in [*runs, (1, 1)]:
            if stride < 1 or outer % stride or offset // stride + size > outer // stride:
                steps = np.ix_(*(np.arange(size) * stride for size, stride in runs))
                self.frame, self.box = [total], (np.asarray(array.offset + sum(steps)),)
                return
            self.frame.append(outer // stride)
            box.append(slice(offset // stride, offset // stride + size))
            outer, offset = stride, offset % stride
        self.box = tuple(box)

    def read(self, memory: jax.Array) -> jax.Array:
        part = memory.reshape(self.frame)[self.box].reshape([self.distinct[axis] for axis in self.order])
        return jnp.broadcast_to(part.transpose([*map(self.order.index, range(len(self.shape)))]), self.shape)

    def write(self, memory: jax.Array, value: jax.Array) -> jax.Array:
        framed, value = memory.reshape(self.frame), value.transpose(self.order)
        if math.prod(self.shape) == memory.size and isinstance(self.box[0], slice):
            return value
        return framed.at[self.box].set(value.reshape(jax.eval_shape(lambda x: x[self.box], framed).shape))
