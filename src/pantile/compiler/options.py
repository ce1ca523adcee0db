"""What every pass is told besides the program, and the limits that it is held to."""

from __future__ import annotations

from dataclasses import dataclass

from pantile.compiler.analysis.sharding import sharded_dimension
from pantile.ir import limits
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import PORTABLE_CLUSTER, Program
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target


@dataclass(frozen=True)
class Options:
    """`schedule` is complete, and the program was traced with its tiles."""

    schedule: Schedule
    target: Target

    @property
    def warps(self) -> int:
        """Of the consumer role."""
        return self.schedule.warps or 4

    @property
    def threads(self) -> int:
        return self.warps * self.target.warp_size

    @property
    def stages(self) -> int:
        return self.schedule.stages or 1

    @property
    def may_have_producer(self) -> bool:
        return bool(self.schedule.loader) and self.target.has_tma

    @property
    def emulates(self) -> bool:
        return bool(self.schedule.emulate) and self.target.has(Feature.FLOAT32_EMULATION)

    def check(self, program: Program) -> None:
        """Refuses, before any work is done, a schedule or a dot operand that could never fit."""
        schedule, target, grid = self.schedule, self.target, [axis.dim for axis in program.grid]

        def refuse(problem: str) -> CompileError:
            return CompileError(f"Schedule: {problem}", program.location)

        if self.threads + self.may_have_producer * target.warp_size > limits.THREADS:
            raise refuse(f"warps={self.warps} is more than a block of {target} can have")
        if schedule.balance is not None and schedule.balance.removeprefix("-") not in grid:
            raise refuse(f"balance names {schedule.balance!r}, not a grid dimension")
        for dim in () if sharded_dimension(program, schedule) else schedule.cluster.keys() - grid:
            raise refuse(f"cluster names {dim!r}, which is not a grid dimension or one that is loaded whole")
        if max(schedule.cluster.values(), default=1) > PORTABLE_CLUSTER and schedule.cluster.keys() & grid:
            raise refuse(f"at most {PORTABLE_CLUSTER} blocks along a grid dimension form a cluster")
        for name, count, most in (("stages", self.stages, limits.STAGES), ("group", schedule.group, limits.GROUP)):
            if (count or 1) > most:
                raise refuse(f"{name}={count} is more than the limit of {most}")
        room = max(target.shared_bytes, 4 * target.registers)
        for op in program.body.walk():
            for value in op.operands[:2] if op.name in DOTS else ():
                if (size := value.type.count * value.dtype.bytes) > room:
                    raise CompileError(
                        f"a {list(value.shape)} operand takes {size} bytes, and {target} has {target.shared_bytes} of "
                        "shared memory: use smaller tiles, or step over the dimension",
                        op.location,
                    )
