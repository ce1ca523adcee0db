"""cp.async and TMA."""

from __future__ import annotations

from pantile.backends.codegen.artifacts import Parameter
from pantile.backends.codegen.emitter import Emitter, Handler
from pantile.backends.codegen.memory import places
from pantile.backends.cuda.ptx import numbered, ordered
from pantile.ir.core import Op
from pantile.targets.nvidia import capability

_FIRST_WITHOUT_MULTICAST = 120
_POLICIES = {"once": "evict_first", "keep": "evict_last"}


def _copy_async(e: Emitter, op: Op) -> None:
    at = places(e, op)
    size = op.attrs["width"] * e.program.tensors[op.attrs["tensor"]].dtype.bytes
    if size not in (4, 8, 16):
        raise e.error(f"copy_async moves 4, 8 or 16 bytes an access, got {size}")
    name, parameters = f"copy_{size}_bytes", ["int to", "const void* from"]
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}"
    if at.masks:
        name, parameters = f"{name}_if", [*parameters, "bool mask"]
        text = f"{{.reg .pred p; setp.eq.b32 p, %2, 0; {text}, p;}}"
    call = e.caller(ordered(e, name, parameters, text if at.masks else f"{text};"))
    e.each(lambda to, offset, *mask: call(to, at.address(offset), *mask), e[at.rest[0]], at.offsets, *at.masks)


def _prefetch(e: Emitter, op: Op) -> None:
    at, text = places(e, op), "{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}"
    call = e.caller(ordered(e, "prefetch_to_l2_if", ["const void* address", "bool mask"], text))
    e.each(lambda offset, mask: call(at.address(offset), mask), at.offsets, at.mask)


def _map(e: Emitter, op: Op) -> str:
    position = int(op.attrs["map"])
    tensor = e.program.tensors[e.launch.tensor_maps[position].tensor]
    e.helper("TensorMap")
    return e.parameter(Parameter("map", tensor.name, tensor.dtype, position)).text


def _tma(e: Emitter, op: Op) -> None:
    loading = op.name == "tma_load"
    addresses = ["int to", "int barrier"] if loading else ["int from"]
    rank = len(op.operands) - len(addresses)
    parameters = ["const TensorMap& map", *addresses, *(f"int at{axis}" for axis in range(rank))]
    arguments = [_map(e, op), *map(e.scalar, op.operands)]
    name, box = f"{op.name}_{rank}d", f"[%0, {numbered(1 + len(addresses), rank)}]"
    if loading:
        # A chip without multicast runs the cluster's form as a slow subroutine.
        space = "cta" if capability(e.target.name) >= _FIRST_WITHOUT_MULTICAST else "cluster"
        instruction = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    elif op.attrs.get("add"):
        name, instruction = f"{name}_add", f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add.bulk_group"
    else:
        instruction = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    operands = f"[%1], {box}, [%2]" if loading else f"{box}, [%1]"
    extras = []
    if op.attrs.get("multicast"):
        extras.append(("multicast", ".multicast::cluster", "u16 ranks", str(op.attrs["multicast"])))
    if op.attrs.get("cache"):
        extras.append(("hinted", ".L2::cache_hint", "u64 policy", e.caller(_POLICIES[op.attrs["cache"]])()))
    for word, suffix, parameter, argument in extras:
        name, instruction, operands = f"{name}_{word}", instruction + suffix, f"{operands}, %{len(parameters)}"
        parameters.append(parameter)
        arguments.append(argument)
    ordered(e, name, parameters, f"{instruction} {operands};")
    e.line(e.caller(name)(*arguments) + ";")


def _tma_prefetch(e: Emitter, op: Op) -> None:
    argument = _map(e, op)
    ordered(e, op.name, ["const TensorMap& map"], "prefetch.tensormap [%0];")
    e.line(f"{op.name}({argument});")


HANDLERS: dict[str, Handler] = {
    "copy_async": _copy_async,
    "prefetch_global": _prefetch,
    "tma_load": _tma,
    "tma_store": _tma,
    "tma_prefetch": _tma_prefetch,
}
