"""The warm path: a launch whose parameters are laid out once, so that a call only patches them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING

from pantile.backends.cuda import driver as cuda
from pantile.backends.cuda.maps import Map, SmallMap, needs_small_class
from pantile.backends.parameters import Parameters

if TYPE_CHECKING:
    from pantile.backends.device import Launcher, Strided
    from pantile.runtime.cache import Entry


def make_launcher(
    driver: cuda.Driver,
    architecture: str,
    context: c_void_p,
    function: c_void_p,
    entry: Entry,
    blocks: int,
    tensors: Mapping[str, Strided],
    sizes: Mapping[str, int],
    scalars: Mapping[str, float],
    varying: Sequence[str],
) -> Launcher:
    launch, laid = entry.launch, Parameters(entry.source.parameters, tensors, sizes, scalars, varying)
    buffer, pointers, maps = laid.buffer, laid.pointers, []
    for position, each in enumerate(entry.source.parameters):
        if each.kind == "map":
            spec, tensor = launch.tensor_maps[each.index], tensors[each.name]
            kind = SmallMap if needs_small_class(architecture, spec, tensor, each.dtype) else Map
            maps.append(kind(driver, spec, each.dtype, tensor, list(tensors).index(each.name)))
            pointers[position] = maps[-1].room.value

    early = {cuda.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: (1,)} if launch.dependent else {}
    config = cuda.configure(blocks, launch.threads, launch.shared_bytes, early)
    config_pointer, pack, queue = byref(config), laid.pack, driver.library.cuLaunchKernelEx
    current, wanted = c_void_p(), context.value
    read_current, current_pointer = driver.quick.cuCtxGetCurrent, byref(current)
    lock = threading.Lock()  # held until the driver has copied the parameters

    def run(stream: int, /, *values: float) -> None:
        with lock:
            read_current(current_pointer)
            elsewhere = current.value != wanted
            if elsewhere:
                driver.call("cuCtxPushCurrent_v2", context)
            try:
                pack(buffer, 0, *values)
                for tensor_map in maps:
                    if values[tensor_map.slot] != tensor_map.address:
                        tensor_map.point_at(int(values[tensor_map.slot]))
                config.hStream = stream
                status = queue(config_pointer, function, pointers, None)
            finally:
                if elsewhere:
                    driver.call("cuCtxPopCurrent_v2", current_pointer)
        if status:
            raise driver.error(status, f"launching {entry.name} ({blocks} blocks of {launch.threads} threads)")

    return run
