"""`print` and `check`. Each thread gives the elements that it holds, and a print gains its position."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pantile.compiler.lower.scope import Scope, rule
from pantile.ir.core import Op, Value
from pantile.ir.messages import Field, Message


@rule("check")
def _check(s: Scope, op: Op, holds: Value) -> None:
    s.b.op("check", [s.b.apply("or", holds, s.b.apply("not", s.live))], **op.attrs)


@rule("print")
def _print(s: Scope, op: Op, *operands: Value) -> None:
    b, message = s.b, op.attrs["message"]
    layouts = [value.type.layout for value in op.operands if value.shape]
    # Threads past the last that holds anything new would only repeat what others give.
    firsts = [np.unique(layout.origins(b.count), axis=0, return_index=True)[1] for layout in layouts]
    writers, unplaced = 1 + max((int(each.max()) for each in firsts), default=0), iter(layouts)
    parts = [replace(x, layout=next(unplaced)) if isinstance(x, Field) and x.shape else x for x in message.parts]
    message = Message(tuple(parts), writers=writers).headed(b.program)
    with b.when(b.all(s.live, b.apply("lt", b.thread, writers))):
        b.op("print", [*s.position.indices, *operands], message=message)
