"""What the backward pass keeps of the work within chunks by the delta rule.

Its shapes are the same on every target: a slot has room for one chunk of the longest size, or for two of half that.
Whatever no chunk fills is 0.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks
from pantile.ops.linear_attention.chunks import LONGEST, ROWS
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


class Saved(NamedTuple):
    """The results of `scalar_gates.solve_chunks`, as specs or Arrays."""

    solves: Any = None
    ill: Any = None
    factors: Any = None
    throughs: Any = None

    @staticmethod
    def specs(v: Any, starts: Any) -> Saved:
        batch, length, heads, _ = v.shape
        slots = chunks.slot_count(length, LONGEST) if starts is None else length // LONGEST + starts.shape[0] - 1

        def spec(dtype: pt.DType, *shape: int) -> TensorSpec:
            return TensorSpec((batch, slots, heads, *shape), dtype)

        solves, factors = spec(v.dtype, LONGEST, LONGEST), spec(pt.float32, ROWS, LONGEST)
        return Saved(solves, spec(pt.int32, 2), factors, spec(pt.float32, 4))

    def allocate(self, size: int, starts: Array | None) -> Saved:
        """From specs, for chunks of this size."""
        make = host.empty if size == LONGEST else host.zeros
        made = Saved(*(x and make(x.shape, x.dtype) for x in self))
        if size == LONGEST and starts is not None and made.solves is not None and made.solves.size:
            _zero_gaps(starts, *(x[0].flatten(1) for x in made))
        return made

    def in_slots(self, size: int, slots: int) -> Saved:
        """Views with a slot for each chunk of this size."""
        count = LONGEST // size

        def view(x: Any, *shape: int) -> Any:
            return x.reshape(x.shape[0] * x.shape[1] * count, x.shape[2], *shape)[:slots]

        solves, factors = view(self.solves, size, LONGEST)[..., :size], view(self.factors, ROWS, size)
        return Saved(solves, view(self.ill, 2 // count), factors, view(self.throughs, 4 // count))


@pt.kernel("c")
def check_size(sizes: pt.Tensor, *, size: int) -> None:
    """The two passes can run for different chips, if only the second is simulated."""
    found = sizes[pt.tile("c", size=1024)]
    pt.check((found == 0) | (found == size), "gated_delta_rule: the forward pass must run for the same chip")


@pt.kernel("b+1, c n!, c i!, c f!, c j!")
def _zero_gaps(starts: pt.Tensor, solves: pt.Tensor, ill: pt.Tensor, factors: pt.Tensor, throughs: pt.Tensor) -> None:
    """Clears the slots before each sequence, and after the last."""
    b, n = pt.index("b+1"), pt.tile("n", size=1024)
    start, stop = starts[b - 1], starts[b]
    first = 0 if b == 0 else start // LONGEST + b - 1 + pt.cdiv(stop - start, LONGEST)
    last = pt.size("c") if b == pt.size("b") else stop // LONGEST + b
    for slot in range(max(first, 0), min(last, pt.size("c"))):
        chunks.store([pt.zeros(n, pt.float32)] * 4, (solves, ill, factors, throughs), (slot, n))
