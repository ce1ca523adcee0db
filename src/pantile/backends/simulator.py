"""The simulator as a back end: it runs a GPU's thread-level program on the CPU."""

from __future__ import annotations

from pantile import simulator
from pantile.backends import simulation
from pantile.backends.device import Device
from pantile.backends.protocol import Backend, CpuFunction, Function, Specialised
from pantile.ir.program import Arguments, Program
from pantile.targets import Target


class Simulator(Backend[tuple[Program, Target]]):
    def compile(self, kernel: Specialised) -> tuple[Program, Target]:
        return kernel.lowered_program, kernel._gpu

    def load(self, code: tuple[Program, Target], device: Device | None) -> Function:
        program, target = code

        def run(arguments: Arguments) -> None:
            _, seed, conflicts, queue = simulation.active.get() or simulation.Simulation(target, 0)
            if queue is not None:
                queue.append((program, arguments))
                return
            counter = None if conflicts is None else conflicts[program.name]
            simulator.run(program, target, arguments, seed=seed, bank_conflicts=counter)

        return CpuFunction(run)


BACKEND = Simulator()
