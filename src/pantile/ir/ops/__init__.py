"""Every op of the IR. Importing this package fills `OPS`."""

from pantile.ir.ops import asynchronous, common, elementwise, scheduled, thread, tile
from pantile.ir.ops.registry import OPS, Effect

__all__ = ["OPS", "Effect", "asynchronous", "common", "elementwise", "scheduled", "thread", "tile"]
