"""Fetches the operands of a GEMM's epilogue, such as a bias, scales or a residual, while its main loop runs.

A load after a loop of dots waits for memory with the tensor cores idle. If its address does not depend on the loop, it
takes the first of these for which there is room:

- It is made before the loop, into spare registers.
- The producer copies it with TMA into spare shared memory, once it has issued the loop's copies.
- A matrix is prefetched into L2 before the loop. A vector is there already, since other programs read it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pantile.compiler import allocation
from pantile.compiler.analysis.footprint import peak_registers, words
from pantile.compiler.layout.blocked import blocked, contiguous_axis
from pantile.compiler.options import Options
from pantile.compiler.pipeline import stores, tma
from pantile.compiler.pipeline.producer import advance
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.flow import closure
from pantile.ir.ops import OPS, Effect
from pantile.ir.ops.tile import ACCESS
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, clone_ops, inputs, like
from pantile.ir.scheduled import Ring
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Feature
from pantile.targets.occupancy import occupancy

_OVERHEAD = 48  # registers for addresses and passing values
_MOST_HELD = 48  # registers, where setmaxnreg has fixed their number
_FEW = 4  # registers, where more could cost a multiprocessor a block
_MOST_REGISTERS = 255
_LEAST_STAGING = 16 << 10  # bytes that are left for the result's way out
_PREFETCHED = 64  # bytes that one prefetch is counted on to fetch


def prefetch_epilogues(program: Program, options: Options) -> bool:
    changed = False
    for block in list(blocks(consumer(program)[1])):
        for loop in [op for op in block.ops if _is_main_loop(op)]:
            changed |= _Epilogue(program, options, block, loop).fetch_early()
    if changed:
        remove_dead(program.body)
    return changed


def _is_main_loop(op: Op) -> bool:
    """Whether it is a pipelined loop of dots, or a branch round one."""
    places = Block(ops=[op]).nested() if op.name in ("for", "if") else ()
    dots = (around for inner, around in places if inner.name in ("dot", "async_dot"))
    return any(outer.attrs.get("pipelined") for around in dots for outer in around)


def _access(load: Op) -> dict[str, Any]:
    return {name: value for name, value in load.attrs.items() if name in ACCESS}


def _advances(op: Op) -> bool:
    return any(inner.name == "advance" for inner in Block(ops=[op]).walk())


class _Epilogue:
    """What follows `loop` in `block`, up to the next such loop."""

    def __init__(self, program: Program, options: Options, block: Block, loop: Op) -> None:
        self.program, self.options, self.block, self.loop = program, options, block, loop
        self.b, self.held = Rewriter(program), 0
        self.threads = sum(role.threads for role in program.body.ops[0].attrs["roles"])

    def fetch_early(self) -> bool:
        following = self.block.ops[self.block.ops.index(self.loop) + 1 :]
        end = next((i for i, op in enumerate(following) if _is_main_loop(op)), len(following))
        loads = [op for op in following[:end] if op.name == "load" and not any(x.shape for x in op.operands)]
        changed = False
        for load in sorted(loads, key=lambda op: words(op.result)):
            if load in self.from_loop_on() and (address := self.address(load)) is not None:
                self.b.location = load.location
                changed |= self.to_registers(load, address) or self.to_ring(load) or self.to_cache(load, address)
        return changed

    def from_loop_on(self) -> list[Op]:
        return self.block.ops[self.block.ops.index(self.loop) :]

    def address(self, load: Op) -> list[Op] | None:
        """The ops from the loop on that give a load's operands, if they can all be made before it."""
        later = self.from_loop_on()
        needed = closure([load], lambda op: (x.op for x in inputs(op) if x.op and x.op in later)) - {load}
        return [op for op in later if op in needed] if all(map(self.is_scalar_code, needed)) else None

    def is_scalar_code(self, op: Op) -> bool:
        is_pure = OPS[op.name].effects == Effect.NONE or (op.name == "load" and not self.is_written(op))
        return is_pure and not any(x.shape for x in (*op.operands, *op.results)) and "scratch" not in op.attrs

    def is_written(self, load: Op) -> bool:
        return self.program.tensors[load.attrs["tensor"]].writable

    def put_before_loop(self, ops: list[Op]) -> None:
        self.block.ops = [op for op in self.block.ops if op not in ops]
        position = self.block.ops.index(self.loop)
        self.block.ops[position:position] = ops

    def to_registers(self, load: Op, address: list[Op]) -> bool:
        fixed, held = consumer(self.program)[0].registers, self.held + max(words(load.result), 1)
        if self.is_written(load) or held > (_MOST_HELD if fixed else _FEW):
            return False
        if not fixed and any(op.name == "dot" for op in Block(ops=self.from_loop_on()[1:]).walk()):
            return False  # later dots need the registers, and ptxas would rather spill than lose a block
        budget = fixed or min(self.options.target.registers // self.threads, _MOST_REGISTERS)
        if self.registers_in_loop() + words(load.result) + _OVERHEAD > budget:
            return False
        self.put_before_loop([*address, load])
        self.held = held
        return True

    def registers_in_loop(self) -> int:
        later = self.from_loop_on()[1:]
        made = {x for op in Block(ops=later).walk() for x in (*op.results, *(p for b in op.blocks for p in b.params))}
        live = {*self.block.yields, *(x for op in later for x in inputs(op))} - made
        return peak_registers(Block(ops=[self.loop]), live)

    def to_ring(self, load: Op) -> bool:
        """The producer's copy stands among its others where the wait stands among the consumers'."""
        own, *others = (op.blocks[0] for op in self.program.body.walk() if op.name == "programs")
        if self.block is not own or len(others) != 1 or not (ring := self.ring_for(load)):
            return False
        b, (producer,), position = self.b, others, own.ops.index(load)
        address = closure((x.op for x in load.operands), lambda op: (x.op for x in op.operands) if op else ())
        queues = [[i for i, op in enumerate(block.ops) if _advances(op)] for block in (own, producer)]
        if len(queues[0]) != len(queues[1]) or not all(op and self.is_scalar_code(op) for op in address):
            return False
        earlier = sum(i < position for i in queues[0])
        at = queues[1][earlier - 1] + 1 if earlier else 0
        with b.rewriting(producer) as ops:
            mapping: dict[Value, Value] = {}
            b.keep(*ops[:at], *clone_ops([op for op in own.ops if op in address], mapping))
            slot = advance(b, ring)
            b.define("acquire", slot, ring=ring)
            b.define("async_copy", [*(mapping[x] for x in load.operands), slot[0]], **_access(load), ring=ring)
            b.keep(*ops[at:])
        with b.rewriting(own) as ops:
            b.keep(*ops[:position])
            slot = advance(b, ring)
            b.define("wait", slot, ring=ring)
            tile = b.define("slot_tile", slot[:1], like(load.result, storage=ring.storage), ring=ring).result
            b.define("read_shared", [tile], load.result)
            b.keep(*ops[position + 1 :])
            b.define("release", slot[:1], rings=(ring,))
        return True

    def ring_for(self, load: Op) -> Ring | None:
        """A ring of one slot for a matrix, if TMA can fill it and it costs the multiprocessor no block."""
        program, target, tile = self.program, self.options.target, load.result
        inner = contiguous_axis(load, program.tensors[load.attrs["tensor"]])
        if not target.tma or inner is None or self.is_written(load) or tma.obstacle(load, program, target.tma):
            return None
        form = SharedTile.swizzled(tile.dtype, tile.shape, inner)
        if not (boxes := tma.boxes(load, program, form, target.tma) if form.swizzle else None):
            return None
        taken, staging = allocation.taken(program.body), stores.wanted_bytes(program, target)
        threads = self.threads
        registers = consumer(program)[0].registers or min(peak_registers(program.body), _MOST_REGISTERS)
        more = form.slot_bytes + 2 * form.align
        before, after = (occupancy(target, threads, registers, taken + staging + extra).blocks for extra in (0, more))
        if taken + more + min(staging, _LEAST_STAGING) > target.shared_bytes or max(after, 1) < before:
            return None
        ring = Ring(load.attrs["tensor"], form, boxes, self.options.threads, read_by_threads=True)
        ring.storage.buffer.elastic = ring.mbarriers.elastic = True
        return ring

    def to_cache(self, load: Op, address: list[Op]) -> bool:
        target, tile = self.options.target, load.result
        inner = contiguous_axis(load, self.program.tensors[load.attrs["tensor"]])
        if not target.has(Feature.L2_PREFETCH) or inner is None or tile.type.count == tile.shape[inner]:
            return False
        layout = blocked(tile.shape, self.options.threads, target.warp_size, inner, _PREFETCHED // tile.dtype.bytes)
        request = replace(load, name="prefetch", attrs={**_access(load), "layout": layout}, results=[], blocks=[])
        request.operands = list(load.operands)
        self.put_before_loop([*address, request])
        return True
