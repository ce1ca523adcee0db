"""TPUs: the tile IR as a Pallas kernel, which XLA compiles. JAX is imported only when a kernel is run."""

from __future__ import annotations

from dataclasses import replace

from pantile.backends.device import Device
from pantile.backends.pallas.emitter import Pallas, emit
from pantile.backends.pallas.specialise import specialise
from pantile.backends.protocol import Backend, CpuFunction, Function, Specialised
from pantile.compiler.scheduler import Scheduler, Trace, open_tiles
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Target
from pantile.tpu import subset

_TILE = 128  # the side of a matrix unit, and the lanes of a vector


class PallasBackend(Backend[Pallas]):
    fixes_sizes = True

    def scheduler(self, given: Schedule, trace: Trace, target: Target) -> Scheduler:
        """The tiles and the stages are all that a TPU takes from a schedule."""
        program = trace(given.tile).program
        subset.check_level(program)
        tiles = {**dict.fromkeys(open_tiles(program), _TILE), **given.tile}
        return Scheduler(replace(given, tile=tiles, stages=min(given.stages or 2, 2)))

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
