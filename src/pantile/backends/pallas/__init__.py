"""TPUs: the tile IR as a Pallas kernel, which XLA compiles. JAX is imported only when a kernel is run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pantile.backends.device import Device
from pantile.backends.pallas.emitter import Pallas, emit
from pantile.backends.pallas.specialise import specialise
from pantile.backends.protocol import Backend, CpuFunction, Function, Specialised, Trace
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Target
from pantile.tpu import subset

_TILE = 128  # the side of a matrix unit, and the lanes of a vector


class PallasBackend(Backend[Pallas]):
    fixes_sizes = True

    def complete(self, schedule: Schedule, trace: Trace, sizes: Mapping[str, int], target: Target) -> Schedule:
        """Fills in the tiles and the stages, which are all that a TPU takes from a schedule."""
        program = trace(schedule.tile)
        subset.check_level(program)
        names = [axis.dim for axis in program.grid if axis.tile > 1]
        names += [op.attrs["dim"] for op in program.body.walk() if op.name == "for" and op.attrs.get("dim")]
        tiles = {**dict.fromkeys(names, _TILE), **schedule.tile}
        return replace(schedule, tile=tiles, stages=min(schedule.stages or 2, 2))

    def schedule(self, kernel: Specialised) -> Program:
        """The tile program with its sizes fixed, its masks explicit and its grid as a loop."""
        program = specialise(kernel.program, kernel._sizes)
        subset.check(program)
        return program

    def lower(self, kernel: Specialised) -> Program:
        return kernel.scheduled_program

    def source(self, kernel: Specialised) -> str:
        return self.compile(kernel).source

    def compile(self, kernel: Specialised) -> Pallas:
        return emit(kernel.lowered_program, kernel.schedule, kernel._gpu, kernel._sizes)

    def load(self, code: Pallas, device: Device | None) -> Function:
        """For Pallas's TPU interpret mode. On a TPU, `code.call` becomes part of a JAX program."""
        return CpuFunction(code.simulate)


BACKEND = PallasBackend()
