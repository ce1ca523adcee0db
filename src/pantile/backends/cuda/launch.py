"""A kernel that is loaded on a CUDA device, and its launch."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from typing import TYPE_CHECKING, Any

from pantile.backends.cuda import driver as cuda
from pantile.backends.cuda.maps import Encoding, Map, SmallMap, needs_small_class
from pantile.backends.driver import DriverFunction
from pantile.backends.parameters import Parameters
from pantile.backends.protocol import Launcher, Tensors
from pantile.ir.program import MOST_SPREAD, PORTABLE_CLUSTER

if TYPE_CHECKING:
    from pantile.backends.cuda.device import CudaDevice

_SHARES = range(1, MOST_SPREAD + 1)
_LIGHT = 4  # with room for so many shares, blocks gain more by starting beside the last kernel's
_KIB = 1024


class CudaFunction(DriverFunction):
    device: CudaDevice

    def _reserve_shared(self) -> int:
        launch = self.code.launch
        if most := max(int(launch.shared_bytes), self._excluding(_SHARES[0]) if launch.spread else 0):
            self._call("cuFuncSetAttribute", self.handle, cuda.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        if launch.cluster > PORTABLE_CLUSTER:
            self._call("cuFuncSetAttribute", self.handle, cuda.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        self._room = super()._count_resident(int(launch.shared_bytes)) if launch.spread else 0
        return int(launch.shared_bytes)

    def _excluding(self, share: int) -> int:
        """Bytes of which a multiprocessor holds `share` and no more. It keeps 1 KiB of its own for each block."""
        return (self.device.target.shared_bytes + _KIB) // (share + 1) // _KIB * _KIB

    def _shared_bytes(self, blocks: int) -> int:
        """Blocks that start early go wherever there is room, so a spare slot lets them pile up where it came first."""
        own, chips = int(self.code.launch.shared_bytes), self.device.multiprocessors
        share = -(-blocks // chips) if 4 * blocks > 3 * chips else 0
        may_pile = share in _SHARES and share * chips < self._room < _LIGHT * share * chips
        return max(own, self._excluding(share)) if may_pile else own

    def _count_resident(self, shared_bytes: int) -> int:
        launch, count = self.code.launch, c_int()
        if launch.cluster == 1:
            return super()._count_resident(shared_bytes)
        shape = {cuda.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: (launch.cluster, 1, 1)}
        config = cuda.configure(self.device.multiprocessors * launch.cluster, launch.threads, shared_bytes, shape)
        self._call("cuOccupancyMaxActiveClusters", byref(count), self.handle, byref(config))
        return count.value * launch.cluster

    @functools.cached_property
    def _config(self) -> cuda.CUlaunchConfig:
        """Each launcher has a copy, which points to this one's attributes."""
        launch = self.code.launch
        pdl = {cuda.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: (1,)} if launch.dependent else {}
        return cuda.configure(0, launch.threads, 0, pdl)

    @functools.cached_property
    def _encodings(self) -> dict[tuple[int, ...], Encoding]:
        return {}

    def _maps(self, laid: Parameters, tensors: Tensors) -> list[Any]:
        found = []
        for each, slot, offset in laid.maps:
            spec, tensor = self.code.launch.tensor_maps[each.number], tensors[each.name]
            if (key := (slot, offset, each.number)) not in self._encodings:
                self._encodings[key] = Encoding(self.device.driver, spec, each.dtype, slot, offset)
            kind = SmallMap if needs_small_class(self.device.architecture, spec, tensor, each.dtype) else Map
            found.append((kind, self._encodings[key], *spec.geometry(tensor.shape, tensor.strides, each.dtype.bytes)))
        return found

    def _launcher(self, blocks: int, laid: Parameters, fixed: Sequence[object], described: Sequence[Any]) -> Launcher:
        driver, context, function = self.device.driver, self.device.context, self.handle
        buffer, first, start = laid.allocate(fixed)
        maps = [kind(start, how, *sides, box) for kind, how, *sides, box in described if not how.spec.is_idle(box)]
        config = cuda.CUlaunchConfig.from_buffer_copy(self._config)
        config.gridDimX, config.sharedMemBytes = blocks, self._shared_bytes(blocks)
        config_pointer, pointers, pack, queue = (
            byref(config),
            c_void_p(start),
            laid.pack,
            driver.library.cuLaunchKernelEx,
        )
        current, wanted = c_void_p(), context.value
        read_current, current_pointer = driver.quick.cuCtxGetCurrent, byref(current)
        lock = threading.Lock()  # held until the driver has copied the parameters

        def run(stream: int, /, *values: Any) -> None:
            with lock:
                read_current(current_pointer)
                elsewhere = current.value != wanted
                if elsewhere:
                    driver.call("cuCtxPushCurrent_v2", context)
                try:
                    pack(buffer, first, *values)
                    for tensor_map in maps:
                        if values[tensor_map.slot] != tensor_map.address:
                            tensor_map.point_at(values[tensor_map.slot])
                    config.hStream = stream
                    status = queue(config_pointer, function, pointers, None)
                finally:
                    if elsewhere:
                        driver.call("cuCtxPopCurrent_v2", current_pointer)
            if status:
                raise self._failure(status, blocks)

        return run
