"""Thread ids, shuffles, and everything that synchronises."""

from __future__ import annotations

from pantile.backends.codegen import vendors
from pantile.backends.codegen.emitter import Emitter, Handler, ctype
from pantile.backends.codegen.packing import from_words, to_words
from pantile.backends.codegen.writer import Terms
from pantile.backends.cuda.accesses import SCOPES
from pantile.backends.cuda.ptx import operand, ordered
from pantile.ir.core import Op

_IDS = {
    "thread_id": ("thread", "threadIdx.x"),
    "warp_id": ("warp", "__shfl_sync(~0u, threadIdx.x / 32, 0)"),  # the shuffle proves it uniform
    "block_id": ("block", "blockIdx.x"),
    "block_count": ("blocks", "gridDim.x"),
}

# Ops without operands. Braces take the op's attributes.
_STATEMENTS = {
    "copy_commit": "cp.async.commit_group;",
    "copy_wait": "cp.async.wait_group {pending};",
    "tma_commit": "cp.async.bulk.commit_group;",
    "tma_wait": "cp.async.bulk.wait_group.read {pending};",
    "mbarrier_init_fence": "fence.mbarrier_init.release.cluster;",
    "proxy_fence": "fence.proxy.async.shared::cta;",
    "pdl_launch_dependents": "griddepcontrol.launch_dependents;",
}

# Helpers: parameters (the op's operands and then attributes of those names), and PTX.
_HELPERS = {
    "barrier": ("number threads", "bar.sync %0, %1;"),
    "barrier_arrive": ("number threads", "bar.arrive %0, %1;"),
    "mbarrier_init": ("address count", "mbarrier.init.shared::cta.b64 [%0], %1;"),
    "mbarrier_expect": ("address bytes", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"),
    "tma_skip": ("address barrier bytes", "mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [%1], %2;"),
    "mbarrier_arrive": ("address", "mbarrier.arrive.shared::cta.b64 _, [%0];"),
    "copy_arrive": ("address", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"),
    "mbarrier_arrive_at": (
        "address rank",
        "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}",
    ),
    "mbarrier_wait": (
        "address parity",
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}",
    ),
}


def _id(e: Emitter, op: Op) -> Terms:
    hint, text = _IDS[op.name]
    return e.define(op.result.name or hint, "int", lambda: text)


def _elect(e: Emitter, op: Op) -> Terms:
    return e.define("elected", "bool", e.caller("elect"))


def _shared_address(e: Emitter, op: Op) -> Terms:
    offset = vendors.shared_offset(e, op)
    return e.define(op.attrs["buffer"].name, "int", lambda: f"{e.caller('shared_start')()} + {offset}")


def _shuffle(e: Emitter, op: Op) -> Terms:
    x, lane = op.operands
    call = f"{'__shfl_xor_sync' if op.attrs['mode'] == 'xor' else '__shfl_sync'}(~0u, {{}}, {{}})".format
    if lane.type.count == 1 and x.dtype.kind == "bool":
        return from_words(e, e.define(None, "u32", call, to_words(e, e[x], x.dtype), e[lane]), op.result)
    if lane.type.count not in (1, len(e[x])) or (lane.type.count > 1 and x.dtype.is_narrow):
        raise e.error("shuffle needs one lane, or one for each element that fills a register")
    return e.define(op.result.name or x.name, ctype(x.dtype), call, e[x], e[lane])


def _instruction(e: Emitter, text: str) -> None:
    e.line(f'asm volatile("{text}" : : : "memory");')


def _call(e: Emitter, op: Op) -> None:
    if op.name == "barrier" and not op.operands:
        e.line("__syncthreads();")
        return
    name = "mbarrier_arrive_at" if op.name == "mbarrier_arrive" and len(op.operands) > 1 else op.name
    names, text = _HELPERS[name]
    ordered(e, name, [f"int {each}" for each in names.split()], text)
    attributes = (str(op.attrs[each]) for each in names.split()[len(op.operands) :])
    e.line(e.caller(name)(*map(e.scalar, op.operands), *attributes) + ";")


def _clock(e: Emitter, op: Op) -> Terms:
    now = e.declare(op.result.name or "now", ctype(op.result.dtype), 1)
    e.line(f'asm volatile("mov.u64 %0, %%globaltimer;" : "=l"({now[0].text}));')
    return now


def _cycles(e: Emitter, op: Op) -> Terms:
    now = e.declare("cycles", "u32", 1)
    e.line(f'asm volatile("mov.u32 %0, %%clock;" : "=r"({now[0].text}) : : "memory");')
    return now


def _pdl_wait(e: Emitter, op: Op) -> None:
    """ptxas lifts the wait to the top of its basic block. A condition that always holds gives it one of its own."""
    if op.attrs.get("pinned"):
        text = "{.reg .pred p; setp.ne.u32 p, %0, 0; @p griddepcontrol.wait;}"
        e.line(f'asm volatile("{text}" : : "r"(gridDim.x) : "memory");')
    else:
        _instruction(e, "griddepcontrol.wait;")


def _setmaxnreg(e: Emitter, op: Op) -> None:
    _instruction(e, f"setmaxnreg.{'inc' if op.attrs['more'] else 'dec'}.sync.aligned.u32 {op.attrs['count']};")


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_IDS, _id),
    **dict.fromkeys(_STATEMENTS, lambda e, op: _instruction(e, _STATEMENTS[op.name].format(**op.attrs))),
    **dict.fromkeys(_HELPERS.keys() - {"mbarrier_arrive_at"}, _call),
    "elect": _elect,
    "shared_address": _shared_address,
    "shuffle": _shuffle,
    "warp_barrier": lambda e, op: e.line("__syncwarp();"),
    "fence": lambda e, op: _instruction(e, f"fence.acq_rel.{SCOPES[op.attrs['scope']]};"),
    "clock": _clock,
    "cycles": _cycles,
    "pdl_wait": _pdl_wait,
    "setmaxnreg": _setmaxnreg,
    "assembly": lambda e, op: vendors.assembly(e, op, operand),
    "asm": lambda e, op: vendors.elementwise_assembly(e, op, operand),
}
