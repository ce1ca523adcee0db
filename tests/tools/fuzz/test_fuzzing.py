"""Random kernels agree everywhere, and the fuzzer finds faults that are planted for it."""

import json
import math
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import pantile as pt
from pantile.backends.codegen import portable
from pantile.compiler.lower import barriers
from pantile.compiler.tile import masks
from pantile.ir import limits
from pantile.ir.ops import OPS
from pantile.language import derivatives
from pantile.runtime import variants
from pantile.targets import TARGETS
from pantile.testing import fuzzing
from pantile.tools import pool
from pantile.tools.fuzz import arithmetic, formulas, gradients, shrinking
from pantile.tools.fuzz.campaign import Campaign
from pantile.tools.fuzz.cases import Case, Tensor
from pantile.tools.fuzz.generator import generate
from pantile.tools.fuzz.running import EMITTED, GPU, Trial

needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def fuzz(*arguments):
    line = [sys.executable, "-m", "pantile.testing.fuzzing", "--json", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def first_failure(pattern, target, reason):
    """Among the first few short programs whose source has the pattern."""
    cases = (case for case in map(generate, range(2000)) if len(case.body) < 20 and re.search(pattern, case.source))
    for _, case in zip(range(12), cases):
        if (outcome := Trial(case).run(target)).status == "failed" and outcome.reason.startswith(reason):
            return case
    pytest.fail("no program showed the fault")


def test_a_few_programs_agree_and_reach_every_target():
    results = [Campaign(0)(number)[0] for number in range(22)]
    assert not [failure for result in results for failure in result.failures]
    outcomes = [outcome for result in results for outcome in result.outcomes]
    assert {outcome.target for outcome in outcomes} == set(TARGETS)
    assert sum(outcome.status == "agreed" for outcome in outcomes) >= 18


def test_no_schedule_changes_the_result_of_an_accepted_kernel():
    results = [Campaign(0, free=True)(number)[0] for number in range(10)]
    assert not [failure for result in results for failure in result.failures]
    assert {outcome.status for result in results for outcome in result.outcomes} == {"agreed", "refused"}


def test_a_dependence_that_is_let_through_is_found(monkeypatch):
    monkeypatch.setattr(variants, "suspects", lambda *_: frozenset())
    failures = (text for number in range(40) for text in Campaign(0, ["sm_80"], free=True)(number)[0].failures)
    text = next(text for text in failures if "depends on the schedule" in text)
    assert "# mistake" in text and text.endswith("--free-tiles")


def test_derived_gradients_meet_the_accuracy_rule():
    results = [Campaign(1, [gradients.INTERPRETER], gradients=True)(number)[0] for number in range(3)]
    assert [outcome.status for result in results for outcome in result.outcomes] == ["agreed"] * 3


def test_a_wrong_slope_is_found(monkeypatch):
    monkeypatch.setitem(derivatives._PARTIALS, "add", (lambda a, b, y: 1.001, lambda a, b, y: 1.0))
    seed = next(seed for seed in range(99) if formulas.generate(seed).tensors[0].dtype is pt.float32)
    outcome = gradients.GradientTrial(formulas.generate(seed)).run(gradients.INTERPRETER)
    assert (outcome.status, outcome.reason) == ("failed", "outside the accuracy rule")


def test_a_seed_gives_the_same_program_in_any_process():
    shown = fuzz("--programs", 20, "--seed", 40, "--show")
    assert shown == {"format": 1, "programs": {str(seed): str(generate(seed)) for seed in range(40, 60)}}


def test_a_planted_wrong_result_is_found_shrunk_and_described(monkeypatch):
    monkeypatch.setattr(masks, "identity", lambda kind, dtype: 1)
    case = first_failure(r"pt\.sum", "sm_80", "wrong result")
    (text,) = Campaign(case.seed, ["sm_80"], attempts=12)(0)[0].failures
    assert "where the interpreter has" in text and "pt.sum" in text and "Schedule(" in text
    assert text.endswith(f"python -m pantile.testing.fuzzing --programs 1 --seed {case.seed} --targets sm_80")
    assert len(re.findall(r"^ +[vy]\d+\b.* = ", text, re.MULTILINE)) < len(case.body) - case.fixed


def test_a_planted_race_is_found(monkeypatch):
    monkeypatch.setattr(barriers, "insert", lambda *arguments: None)
    assert first_failure(r"pt\.dot", "gfx942", "SimulationError")


@needs_gcc
def test_a_fault_planted_in_the_emitter_is_found_in_the_emitted_code_alone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(
            portable.LIBRARY, "least", "template <class T> DEVICE T least(T a, T b) { return a - a + b / 2; }"
        )
        case = first_failure(r"\[m", EMITTED, "wrong result")
        assert Trial(case).run("gfx1100").status == "agreed"
    assert Trial(case).run(EMITTED).status == "agreed"


def test_only_a_stated_limit_counts_as_a_refusal(monkeypatch):
    monkeypatch.setattr(limits, "ELEMENTS", 0)
    outcome = Trial(generate(1)).run("sm_90a")
    assert (outcome.status, outcome.reason) == ("refused", "elements in a thread")
    monkeypatch.setattr(limits, "THREADS", 0)
    assert Trial(generate(1)).run("sm_90a").status == "failed"


def test_shrinking_keeps_programs_well_formed():
    for seed in range(12):
        kept = []
        shrinking.shrink(generate(seed), lambda case, kept=kept: kept.append(case.kernel()) or len(kept) % 2 == 0, 12)
        assert kept


def test_a_crash_costs_one_program_and_a_fault_on_a_gpu_its_process(monkeypatch):
    monkeypatch.setattr(pool, "share", lambda task, *_: [(0, "its process crashed"), (1, task(1)[0])])
    crashed, fine = Campaign(4).run(2, 1, 60)
    assert "its process crashed" in crashed.failures[0] and "--seed 4 " in crashed.failures[0] and not fine.failures
    monkeypatch.setattr(Trial, "_call_on_device", lambda *_: 1 / 0)
    result, fit = Campaign(5, gpu=True)(0)
    assert not fit and result.failures[0].endswith("--gpu")


def test_an_interrupted_run_gives_its_counts(monkeypatch):
    def share(task, *_):
        yield 0, task(0)[0]
        raise KeyboardInterrupt

    monkeypatch.setattr(pool, "share", share)
    monkeypatch.setenv("PANTILE_CACHE_DIR", "restored afterwards")
    result = CliRunner().invoke(fuzzing.app, ["--programs", "9", "--seed", "4"])
    assert result.exit_code == 130 and "1 programs, 0 failed" in result.output


def test_the_path_of_a_gpu_works_on_pytorch_tensors():
    pytest.importorskip("torch")
    with pt.simulate("sm_90a"):
        assert {Trial(generate(seed), "cpu").run(GPU).status for seed in range(1, 5)} == {"agreed"}


def test_approximate_functions_are_rounded_far_from_ties():
    """Their errors are a few parts in 2^24 of values below 256, so below 2^-12."""
    exact = {
        "pt.rsqrt": lambda x: x**-0.5,
        "pt.reciprocal": lambda x: 1 / x,
        "pt.sigmoid": lambda x: 1 / (1 + math.exp(-x)),
        "3.0 ** ": lambda x: 3.0**x,
    }
    for name, factor in arithmetic.APPROXIMATE.items():
        values = np.array([(exact.get(name) or getattr(math, name[3:]))(x) * factor for x in range(1, 5)])
        assert np.abs(values).max() < 256 and np.abs(values % 1 - 0.5).min() > 2**-10, name


@pytest.mark.parametrize("arguments", [["--targets", "sm_90a,sm_1"], ["--programs", "0"], ["--seed", "-1"]])
def test_a_wrong_command_line_is_refused(arguments):
    result = CliRunner().invoke(fuzzing.app, arguments)
    assert result.exit_code == 2 and arguments[0] in re.sub(r"\x1b\[[\d;]*m", "", result.output)


@pytest.mark.slow
def test_programs_use_every_op_of_the_tile_level(monkeypatch):
    monkeypatch.setattr("pantile.runtime.kernel.build", lambda kernels: None)
    used = set()
    for case in map(generate, range(2000)):
        specs = {x.name: None if x.role == "absent" else pt.TensorSpec(case.shape(x), x.dtype) for x in case.tensors}
        specs = {name: [spec] if spec and case.listed else spec for name, spec in specs.items()}
        inputs, outputs = ([specs[x.name] for x in case.tensors if (x.role == "output") == side] for side in (0, 1))
        compiled = case.kernel().compile(*inputs, *case.scalars.values(), out=tuple(outputs), target="sm_90a")
        used |= {op.name for op in compiled.program.body.walk()}
    planned = {"mask", "share", "print", "round_tf32"}
    assert {name for name, op in OPS.items() if op.level != "thread"} - used - planned == {"fast_tanh"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ("--programs", 1000, "--seed", 1000),
        ("--programs", 100, "--seed", 2000, "--targets", "all"),
        ("--programs", 66, "--seed", 3000, "--compile"),
        pytest.param(("--programs", 100, "--seed", 4000, "--targets", EMITTED), marks=needs_gcc),
    ],
)
def test_many_programs_agree(arguments):
    report = fuzz(*arguments)
    agreed = sum(counts.get("agreed", 0) for counts in report["runs"].values())
    assert not report["failures"] and agreed >= 0.9 * arguments[1]


@pytest.mark.slow
def test_many_derived_gradients():
    report = fuzz("--programs", 40, "--gradients")
    assert not report["failures"] and sum(counts.get("agreed", 0) for counts in report["runs"].values()) >= 38


@pytest.mark.slow
def test_no_schedule_changes_many_programs():
    report = fuzz("--programs", 400, "--free-tiles")
    assert not report["failures"] and sum(counts.get("agreed", 0) for counts in report["runs"].values()) >= 150


@pytest.mark.gpu
def test_programs_agree_on_the_gpu():
    report = fuzz("--programs", 32, "--gpu")
    assert not report["failures"] and report["runs"][GPU]["agreed"] >= 24


@needs_gcc
def test_the_emitted_code_runs_whole_where_the_scheduler_would_split():
    tensors = Tensor("x", ("m", "k"), pt.int32, 9), Tensor("y", ("m",), pt.int32, 9, "output")
    body = 'm, total = pt.index("m"), 0', 'for k in pt.steps("k"):', "    total += pt.sum(x[m, k])", "y[m] = total"
    case = Case(0, tensors, body, 0, pt.Schedule(tile={"k": 64}), {"m": 1, "k": 1 << 14})
    assert case.kernel().compile(pt.TensorSpec((1, 1 << 14), pt.int32), target="gfx1100").schedule.split
    assert Trial(case).run(EMITTED).status == "agreed"
