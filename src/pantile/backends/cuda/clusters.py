"""A cluster's barriers, and its distributed shared memory.

A release at cluster scope waits for the thread's stores to reach L2. The forms that order less do without that.
"""

from __future__ import annotations

from pantile.backends.codegen.emitter import Emitter, Handler, ctype
from pantile.backends.codegen.writer import Terms
from pantile.backends.cuda.ptx import ordered
from pantile.ir.core import Op

_FENCES = {
    "nothing": "",
    "reads": "fence.acq_rel.cta; ",
    "shared": "fence.release.sync_restrict::shared::cta.cluster; ",
}
_BARRIER = "barrier.cluster.arrive{}; barrier.cluster.wait;"
_ARRIVE = "{{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive{}.cluster.shared::cluster.b64 _, [a];}}"
_WAIT = "{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra again;}"
_STORE = (
    "{{.reg .b32 a, m; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 m, %1, %2; "
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{} [a], %3, [m];}}"
)

_HAS_RESTRICTED_FENCE = "__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208"


def _release(e: Emitter, op: Op, text: str, *parameters: str) -> None:
    """`text` has a place for the order of its arrival."""
    orders, inputs = op.attrs.get("orders", "all"), ", ".join(f'"r"({each})' for each in parameters)
    name = f"{op.name}_ordering_{orders}"
    full, light = (
        f'  asm volatile("{instructions}"\n      : : {inputs} : "memory");'
        for instructions in (text.format(".release"), _FENCES.get(orders, "") + text.format(".relaxed"))
    )
    either = f"#if {_HAS_RESTRICTED_FENCE}\n{light}\n#else\n{full}\n#endif"
    body = {"all": full, "shared": either}.get(orders, light)
    e.helper(name, f"DEVICE void {name}({', '.join(f'int {each}' for each in parameters)}) {{\n{body}\n}}")
    e.line(e.caller(name)(*map(e.scalar, op.operands)) + ";")


def _wait(e: Emitter, op: Op) -> None:
    name = ordered(e, "mbarrier_wait_cluster", ["int address", "int parity"], _WAIT)
    e.line(e.caller(name)(*map(e.scalar, op.operands)) + ";")


def _store_async(e: Emitter, op: Op) -> None:
    dtype = op.operands[3].dtype
    parameters = ["int address", "int barrier", "int rank", f"{ctype(dtype)} x"]
    name = ordered(e, f"store_async_{dtype}", parameters, _STORE.format(dtype.bits))
    e.line(e.caller(name)(*map(e.scalar, op.operands)) + ";")


def _address(e: Emitter, op: Op) -> Terms:
    mapped, (address, rank) = e.declare("peer", "int", 1), map(e.scalar, op.operands)
    e.line(f'asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"({mapped[0].text}) : "r"({address}), "r"({rank}));')
    return mapped


HANDLERS: dict[str, Handler] = {
    "cluster_barrier": lambda e, op: _release(e, op, _BARRIER),
    "cluster_arrive": lambda e, op: _release(e, op, _ARRIVE, "address", "rank"),
    "cluster_wait": _wait,
    "cluster_address": _address,
    "store_async": _store_async,
}
