"""The ops of the tile and thread levels. Importing this package fills `OPS`, and `ir.scheduled` adds its own."""

from pantile.ir.ops import along, asynchronous, common, elementwise, special, thread, tile
from pantile.ir.ops.registry import OPS, Effect

__all__ = ["OPS", "Effect", "along", "asynchronous", "common", "elementwise", "special", "thread", "tile"]
