"""Gives each buffer its place in shared memory, and the kernel its launch. Buffers never live together may overlap."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pantile.compiler.analysis.sharding import held_bytes, is_sharded
from pantile.compiler.options import Options
from pantile.compiler.split import IN_WORKSPACE
from pantile.ir.core import Block, Op
from pantile.ir.errors import CompileError
from pantile.ir.program import Buffer, Launch, Program
from pantile.targets import Feature, Target
from pantile.targets.occupancy import occupancy

_SMALL = 2048  # below this, the barriers that reuse needs cost more than the bytes
_ALIGN = 1024  # the most that any buffer asks for
_BESIDE_SHARD = 40  # registers. With fewer than twice as many in all, ptxas spills

Ranges = Mapping[Buffer, tuple[int, int]]


def allocate_shared_memory(program: Program, options: Options) -> bool:
    target, roles, size = options.target, program.body.ops[0].attrs["roles"], allocate(program.body)
    # Unless told, ptxas spills to make room for blocks that shared memory rules out. wgmma's kernels are tuned untold.
    alone = 2 * size > target.shared_bytes and not target.has_async_mma
    cluster = max((axis.cluster for axis in program.grid), default=1)
    combines = any(name.startswith(IN_WORKSPACE) and not x.writable for name, x in program.tensors.items())
    combines = combines and not any(op.attrs.get("pipelined") for op in program.body.walk())
    program.launch = Launch(
        threads=sum(role.threads for role in roles),
        shared_bytes=size,
        cluster=cluster,
        persistent=bool(options.schedule.persistent),
        min_blocks=int(alone or any(role.registers for role in roles)) or _shards_abreast(program, options),
        dependent=target.has(Feature.PDL),
        spread=target.has(Feature.PDL) and cluster == 1 and not combines,
    )
    return True


def _shards_abreast(program: Program, options: Options) -> int:
    """How many blocks that hold a shard should fit side by side. Unless told, ptxas widens all of a shard at once."""
    if not is_sharded(program, options.schedule) or any(op.name in ("for", "while") for op in program.body.walk()):
        return 0
    registers = max(held_bytes(program) // (4 * options.threads) + _BESIDE_SHARD, 2 * _BESIDE_SHARD)
    return occupancy(options.target, options.threads, registers, 0).blocks


def allocate(body: Block) -> int:
    """Sets the offsets, and gives the bytes needed."""
    offsets = _place(_live_ranges(body))
    for buffer, offset in offsets.items():
        buffer.offset = offset
    return _end(offsets)


def needed(body: Block) -> int:
    """The bytes that a program cannot do without."""
    return _end(_place({buffer: span for buffer, span in _live_ranges(body).items() if not buffer.elastic}))


def taken(body: Block) -> int:
    """Those, and what the elastic buffers that it has so far take after them, however they come to be aligned."""
    elastic = [buffer for buffer in _live_ranges(body) if buffer.elastic]
    if not elastic:
        return needed(body)
    return -(-needed(body) // _ALIGN) * _ALIGN + sum(-(-buffer.size // _ALIGN) * _ALIGN for buffer in elastic)


def check_fit(program: Program, target: Target) -> None:
    assert program.launch is not None
    if program.launch.shared_bytes > target.shared_bytes:
        buffers = sorted(_live_ranges(program.body), key=lambda buffer: (-buffer.size, buffer.name))
        largest = ", ".join(f"{buffer.name} {buffer.size}" for buffer in buffers[:4])
        raise CompileError(
            f"{program.name} needs {program.launch.shared_bytes} bytes of shared memory and {target} has "
            f"{target.shared_bytes} ({largest}): use smaller tiles or fewer stages",
            program.location,
        )


def buffers_of(op: Op) -> list[Buffer]:
    """Those that an op of the scheduled or the thread level touches."""
    attrs = op.attrs
    scratch = attrs.get("scratch", ())
    stored = [x.type.storage for x in (*op.operands, *op.results) if x.type.storage]
    stored += [*scratch] if isinstance(scratch, tuple) else [scratch]
    stored += [attrs["ring"].storage] if op.name == "async_copy" else []
    named = [attrs["ring"].mbarriers] if op.name == "advance" else [attrs["buffer"]] if "buffer" in attrs else []
    return [*named, *attrs.get("buffers", ()), *(storage.buffer for storage in stored)]


def _live_ranges(body: Block) -> Ranges:
    """Roles run side by side, so only the first one's buffers come and go."""
    places = list(body.nested())
    start = {op: position for position, (op, _) in enumerate(places)}
    end = {outer: position for position, (_, around) in enumerate(places) for outer in around}
    others = min(
        (start[block.ops[0]] for op in body.ops if op.name == "roles" for block in op.blocks[1:]), default=None
    )
    live: dict[Buffer, tuple[int, int]] = {}
    for position, (op, around) in enumerate(places):
        for buffer in buffers_of(op):
            if buffer.lifetime == "kernel" or buffer.size < _SMALL or position >= (others or len(places)):
                live[buffer] = (0, len(places))
            else:
                first, last = live.get(buffer, (position, position))
                loops = [end[outer] for outer in around if outer.name != "if" and start[outer] > first]
                live[buffer] = (first, len(places) if buffer.lifetime == "rest" else max(last, position, *loops))
    return live


def _place(live: Ranges) -> dict[Buffer, int]:
    """First fit, the largest first. A buffer sized to what the others left goes last, if it would push them apart."""
    by_size = sorted(live, key=lambda buffer: (-buffer.align, -buffer.size))
    elastic_last = sorted(by_size, key=lambda buffer: buffer.elastic)
    return min((_first_fit(order, live) for order in dict.fromkeys(map(tuple, (by_size, elastic_last)))), key=_end)


def _first_fit(buffers: Iterable[Buffer], live: Ranges) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    for buffer in buffers:
        offset = 0
        for other, at in sorted(offsets.items(), key=lambda item: item[1]):
            together = live[other][0] <= live[buffer][1] and live[buffer][0] <= live[other][1]
            together &= other not in buffer.reuses and buffer not in other.reuses
            if together and offset < at + other.size and at < offset + buffer.size:
                offset = -(-(at + other.size) // buffer.align) * buffer.align
        offsets[buffer] = offset
    return offsets


def _end(offsets: Mapping[Buffer, int]) -> int:
    return max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
