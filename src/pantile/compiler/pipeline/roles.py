"""Puts a kernel's body into the region of its consumer role. Templates then add other roles."""

from __future__ import annotations

from pantile.compiler.options import Options
from pantile.ir.core import Block, Op
from pantile.ir.program import Program
from pantile.ir.scheduled import Role


def create_roles(program: Program, options: Options) -> bool:
    schedule = options.schedule
    order = {"persistent": bool(schedule.persistent), "group": schedule.group or 1, "balance": schedule.balance}
    region = Block(ops=[Op("programs", [], order, blocks=[program.body], location=program.location)])
    roles = (Role("consumer", 0, options.threads),)
    program.body = Block(ops=[Op("roles", [], {"roles": roles}, blocks=[region], location=program.location)])
    return True


def consumer(program: Program) -> tuple[Role, Block]:
    """The first role and its region, which holds its `programs` op."""
    (op,) = program.body.ops
    return op.attrs["roles"][0], op.blocks[0]


def add_role(program: Program, role: Role, body: Block) -> None:
    """The role runs `body` for the same programs, in the same order, as the consumer."""
    (op,), (programs,) = program.body.ops, (op for op in consumer(program)[1].ops if op.name == "programs")
    op.attrs["roles"] += (role,)
    op.blocks.append(Block(ops=[Op("programs", [], dict(programs.attrs), blocks=[body], location=op.location)]))
