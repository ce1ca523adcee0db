"""Runs many programs side by side, and counts what became of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pantile.targets import TARGETS
from pantile.tools import pool
from pantile.tools.fuzz import formulas, free_tiles
from pantile.tools.fuzz.cases import Case
from pantile.tools.fuzz.generator import generate
from pantile.tools.fuzz.gradients import GradientTrial
from pantile.tools.fuzz.running import GPU, Outcome, Trial
from pantile.tools.fuzz.shrinking import shrink

COMMAND = "python -m pantile.testing.fuzzing"

_HOPPER = "sm_90a"  # has the most paths through the compiler, so every other program is run for it
_OTHERS = [name for name in TARGETS if name != _HOPPER]


@dataclass(frozen=True)
class Result:
    """What became of one program. Each of `failures` describes one in full."""

    seed: int
    outcomes: list[Outcome]
    failures: list[str]


@dataclass(frozen=True)
class Campaign:
    """Program i has the seed `seed + i`. With no `targets`, each takes one by its seed.

    Attributes:
        build: Whether what is simulated also goes through the vendor's compiler.
        free: Whether the programs are those of `free_tiles`, each run under several schedules.
        gradients: Whether they are those of `formulas`, whose derived gradients are held to the accuracy rule.
        attempts: How many smaller programs are tried for a failure in the simulator.
    """

    seed: int
    targets: Sequence[str] = ()
    gpu: bool = False
    build: bool = False
    free: bool = False
    gradients: bool = False
    attempts: int = 100

    def case(self, seed: int) -> Case:
        return (formulas.generate if self.gradients else free_tiles.generate if self.free else generate)(seed)

    def targets_of(self, seed: int) -> list[str]:
        own = _OTHERS[seed // 2 % len(_OTHERS)] if seed % 2 else _HOPPER
        return [*(self.targets or [own]), *[GPU] * self.gpu]

    def __call__(self, number: int) -> tuple[Result, bool]:
        """Runs one program, and says whether the process is fit for another: a fault on a GPU spoils its context."""
        seed = self.seed + number
        case = self.case(seed)
        trial = (GradientTrial if self.gradients else free_tiles.Retrial if self.free else Trial)(case)
        outcomes = [trial.run(target, build=self.build) for target in self.targets_of(seed)]
        failed = {each.reason: each for each in reversed(outcomes) if each.status == "failed"}
        failures = [self._describe(*self._shrunk(case, each)) for each in failed.values()]
        fit = not any(each.target == GPU and each.status == "failed" for each in outcomes)
        return Result(seed, outcomes, failures), fit

    def _shrunk(self, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
        def still_fails(smaller: Case) -> bool:
            nonlocal outcome
            found = Trial(smaller).run(outcome.target, build="Toolchain" in outcome.reason)
            same = (found.status, found.reason) == (outcome.status, outcome.reason)
            outcome = found if same else outcome
            return same

        whole = outcome.target == GPU or self.free or self.gradients
        small = case if whole else shrink(case, still_fails, self.attempts)
        return small, outcome

    def _describe(self, case: Case, outcome: Outcome) -> str:
        simulated = [name for name in self.targets_of(case.seed) if name != GPU]
        where = f"--targets {outcome.target if outcome.target in simulated else ','.join(simulated)}"
        flags = " --gpu" * (self.gpu and outcome.target not in simulated) + " --compile" * self.build
        flags += " --free-tiles" * self.free + " --gradients" * self.gradients
        command = f"{COMMAND} --programs 1 --seed {case.seed} {where}{flags}"
        heading = f"seed {case.seed} failed on {outcome.target}: {outcome.reason}"
        return "\n\n".join([heading, outcome.detail.rstrip(), str(case), command])

    def run(self, programs: int, jobs: int, patience: float) -> Iterator[Result]:
        """A program that crashes its process or outlasts `patience` seconds fails alone."""
        for number, result in pool.share(self, programs, jobs, patience):
            if isinstance(result, str):
                seed = self.seed + number
                outcome = Outcome(" or ".join(self.targets_of(seed)), "failed", "crash or hang", result)
                result = Result(seed, [outcome], [self._describe(self.case(seed), outcome)])
            yield result


@dataclass
class Tally:
    """`runs` counts the programs of each status on each target, and those that were compiled."""

    programs: int = 0
    runs: dict[str, Counter[str]] = field(default_factory=dict)
    refusals: Counter[str] = field(default_factory=Counter)
    failures: dict[int, list[str]] = field(default_factory=dict)

    def add(self, result: Result) -> None:
        self.programs += 1
        for each in result.outcomes:
            self.runs.setdefault(each.target, Counter()).update([each.status, *["compiled"] * each.compiled])
            self.refusals.update([each.reason] * (each.status == "refused"))
        if result.failures:
            self.failures[result.seed] = result.failures
