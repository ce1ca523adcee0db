"""What a profile holds, and its form as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from pantile.backends.codegen.artifacts import Resources
from pantile.simulator.costs import Costs
from pantile.targets.occupancy import Occupancy

_SPILLS = ("STL", "LDL", "scratch_")


@dataclass
class Work:
    """What a launch or a call has to do.

    Attributes:
        product_flops: Two for each multiplication in an MMA.
        other_flops: One for each element of any other floating-point operation.
        bytes: The least that memory must move: each tensor once, or less of it where the programs ask for less.
        requested_bytes: What all programs load and store. L2 serves the difference.
        doubts: Why the counts are not exact.
    """

    product_flops: int
    other_flops: int
    bytes: int
    requested_bytes: int
    product_dtype: str | None = None
    doubts: list[str] = field(default_factory=list)

    @property
    def flops(self) -> int:
        """Those that the roofline shows."""
        return self.product_flops or self.other_flops

    @property
    def has_other_mma(self) -> bool:
        """Whether they are not the 16-bit ones that the ceiling is for."""
        return self.product_dtype not in (None, "float16", "bfloat16")

    @property
    def intensity(self) -> float:
        return self.flops / max(self.bytes, 1)


@dataclass(frozen=True)
class Ceilings:
    """Bytes and 16-bit MMA FLOPs a second. Unless they were `measured`, they are the data sheet's."""

    bandwidth: float
    flops: float
    measured: bool

    @property
    def ridge(self) -> float:
        return self.flops / self.bandwidth


@dataclass
class Job:
    """A whole call, or one distinct launch. Times are median seconds, and None where nothing was timed.

    Attributes:
        programs: In a launch's grid.
        count: How often it was launched.
        problems: For each peer that has no time, why not.
        error: Why it has no time itself, although there is a GPU.
    """

    label: str
    work: Work
    programs: int | None = None
    count: int = 1
    seconds: float | None = None
    spread: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    error: str | None = None

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peers.values()) / self.seconds if self.seconds and self.peers else None

    def bound(self, ceilings: Ceilings) -> str:
        """Which ceiling is the lower: "products" or "memory"."""
        return "products" if self.work.product_flops > ceilings.ridge * self.work.bytes else "memory"

    def least_seconds(self, ceilings: Ceilings) -> float:
        return max(self.work.product_flops / ceilings.flops, self.work.bytes / ceilings.bandwidth)

    def weight(self, ceilings: Ceilings) -> float:
        """For putting jobs in order."""
        return self.count * (self.seconds or self.least_seconds(ceilings))

    def share(self, ceilings: Ceilings) -> float | None:
        """Of that ceiling, where both were measured."""
        if self.bound(ceilings) == "products" and self.work.has_other_mma:
            return None
        return self.least_seconds(ceilings) / self.seconds if self.seconds and ceilings.measured else None


@dataclass
class Line:
    """A line of Python, and what came of it. `copy_engine` says that it has TMA accesses."""

    file: str
    number: int
    text: str
    conversions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    costs: Costs = field(default_factory=Costs)
    copy_engine: bool = False
    instructions: list[str] = field(default_factory=list)

    @property
    def opcodes(self) -> list[str]:
        return [text.split()[text.startswith("@")].partition(".")[0] for text in self.instructions]

    @property
    def spills(self) -> int:
        """Instructions that reach local memory."""
        return sum(opcode.startswith(_SPILLS) for opcode in self.opcodes)


@dataclass
class Kernel:
    """A compiled kernel, with its distinct launches from the heaviest down. `lines` are from that first one.

    Attributes:
        lines: Every line of each function that gave it code, with its own function first.
        unplaced: Machine instructions that belong to no line.
        simulated_blocks: How many the costs of the lines are summed over.
        gaps: What could not be found out, and why.
        reasons: What the scheduler chose, and why.
    """

    name: str
    schedule: str
    threads: int
    persistent: bool
    resources: Resources
    occupancy: Occupancy
    launches: list[Job]
    lines: list[Line] = field(default_factory=list)
    unplaced: int = 0
    simulated_blocks: int = 0
    gaps: list[str] = field(default_factory=list)
    verdict: str = ""
    reasons: list[str] = field(default_factory=list)

    def weight(self, ceilings: Ceilings) -> float:
        return sum(job.weight(ceilings) for job in self.launches)


@dataclass
class Profile:
    """`untimed` says why nothing was timed, and is None on a GPU. A script has no `call`."""

    subject: str
    target: str
    multiprocessors: int
    ceilings: Ceilings
    untimed: str | None
    machine: dict[str, Any]
    kernels: list[Kernel] = field(default_factory=list)
    call: Job | None = None
    remarks: list[str] = field(default_factory=list)
    verdict: str = ""

    @property
    def jobs(self) -> list[Job]:
        return [*filter(None, [self.call]), *(job for kernel in self.kernels for job in kernel.launches)]

    @property
    def heaviest(self) -> Kernel:
        return max(self.kernels, key=lambda kernel: kernel.weight(self.ceilings))

    @property
    def failed(self) -> bool:
        return bool(self.call and self.call.error)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        plain_jobs = [*filter(None, [data["call"]]), *(job for each in data["kernels"] for job in each["launches"])]
        for job, plain in zip(self.jobs, plain_jobs, strict=True):
            plain.update(bound=job.bound(self.ceilings), share=job.share(self.ceilings), ratio=job.ratio)
        for kernel, plain in zip(self.kernels, data["kernels"], strict=True):
            held = kernel.occupancy
            plain["occupancy"].update(blocks=held.blocks, warps=held.warps, limits=held.limits)
            for line in plain["lines"]:
                line["instructions"] = len(line["instructions"])
        return data
