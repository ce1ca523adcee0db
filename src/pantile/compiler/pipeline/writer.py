"""Gives a loop's staged stores to a writer role, as FlashAttention-3 has a warp write dq.

The consumers then only fill the staging buffer and arrive at an mbarrier. They meet at no barrier, and none of them
stops to issue a copy. The writer takes the spare warps of the producer's warpgroup, one for each consumer warpgroup.
Like the producer, it runs the kernel's own scalar code and control flow.
"""

from __future__ import annotations

from dataclasses import replace

from pantile.compiler import allocation
from pantile.compiler.options import Options
from pantile.compiler.pipeline.roles import add_role, consumer
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.flow import Flow, controls
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import blocks, clone_block
from pantile.ir.scheduled import WARPGROUP, Role


def add_writer(program: Program, options: Options) -> bool:
    (roles,), region, warp = program.body.ops, consumer(program)[1], options.target.warp_size
    (_, *others), groups = roles.attrs["roles"], options.threads // WARPGROUP
    if len(others) != 1 or not (others[0].elected and others[0].threads >= (1 + groups) * warp):
        return False
    (programs,) = (op for op in region.ops if op.name == "programs")
    (body,), (producer,) = programs.blocks, others
    stores = {op: around for op, around in body.nested() if op.name == "async_store"}
    mbarriers = Buffer(
        "staging_barriers", groups * 16 * max((op.attrs["staging"].slots for op in stores), default=0), 8
    )
    if not any(outer.name == "for" for around in stores.values() for outer in around):
        return False
    if allocation.taken(program.body) + mbarriers.size > options.target.shared_bytes:
        return False
    own = clone_block(body, {})
    if not _keep_stores(own, program, mbarriers):
        return False
    for op in stores:
        op.attrs["buffers"] = (mbarriers,)
    region.ops = [op for op in region.ops if op.name != "store_wait"]
    roles.attrs["roles"] = roles.attrs["roles"][0], replace(producer, threads=warp)
    add_role(program, Role("writer", producer.first + warp, producer.threads - warp, producer.registers), own)
    remove_dead(program.body)
    return True


def _keep_stores(body: Block, program: Program, mbarriers: Buffer) -> bool:
    """Leaves only what issues the copies, if that needs no tile. Loops name dropped values until dead ones go."""
    stores = {op: around for op, around in body.nested() if op.name == "async_store"}
    for op in stores:
        del op.operands[len(op.attrs["index"])]
        op.name, op.attrs = "issue_store", {**op.attrs, "buffers": (mbarriers,)}
        del op.attrs["tensor"]
    needed = Flow(body).before(x for op, around in stores.items() for x in (*op.operands, *controls(*around)))
    for block in blocks(body):
        block.ops = [op for op in block.ops if op.blocks or op in stores or needed.intersection(op.results)]
    return all(_is_repeatable(x, program) for x in needed)


def _is_repeatable(x: Value, program: Program) -> bool:
    """Whether another role can compute a value too."""
    op: Op | None = x.op
    if x.shape or op is None or op.blocks:
        return not x.shape
    return (
        not program.tensors[op.attrs["tensor"]].writable if op.name == "load" else OPS[op.name].effects == Effect.NONE
    )
