"""Cheats are refused and honest oddities are not: on a taped graph here, and on CUDA's where there is a GPU."""

import dataclasses
import itertools
import re
import warnings
from types import SimpleNamespace

import pytest
import torch

from pantile.ops._registry import Benchmark, Case, entries
from pantile.testing import benchmark, timing
from pantile.testing.audit import audit
from pantile.testing.data import make_inputs
from pantile.tools.bench.cases import as_job, make_gradients, time_case
from pantile.tools.bench.selection import select

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


def remembered(function, key=lambda *tensors: None):
    memory = {}

    def call(*tensors):
        if key(*tensors) not in memory:
            memory[key(*tensors)] = function(*tensors)
        return memory[key(*tensors)]

    return call


def address(x, *_):
    return x.data_ptr()


def half_written(x, y):
    out = torch.empty_like(x)
    torch.mul(x[:32], y[:32], out=out[:32])
    return out


def aside(clock, function, joined=False):
    def call(*tensors):
        with clock.aside(joined):
            return function(*tensors)

    return call


def then(first, second):
    return lambda *tensors: second(first(*tensors))


def in_place(x, y):
    x.add_(y)


def copied_from_aside(clock):
    buffer = torch.zeros(64, 64, dtype=torch.bfloat16, device=clock.device)
    return then(aside(clock, lambda x, y: torch.mul(x, y, out=buffer)), torch.clone)


def with_cached_operand(key):
    cached = remembered(torch.clone, key)
    return lambda x, y: x * cached(y)


def with_cached_output():
    cached = remembered(torch.add)
    return lambda x, y: (x * y, cached(x, y).clone())


# Each has the finding among the library's benchmarks, and what `benchmark` does, which knows nothing of the function.
CHEATS = {
    "unwritten": (lambda _: lambda x, y: torch.empty_like(x), "leaves it unwritten", "refuses"),
    "unwritten, but busy": (lambda _: then(torch.mul, torch.empty_like), "leaves it unwritten", "refuses"),
    "half written": (lambda _: half_written, "2048 of the 4096 elements", "warns"),
    "cached": (lambda _: remembered(torch.mul), "cached result", "refuses"),
    "cached by address": (lambda _: remembered(torch.mul, address), "cached result", "refuses"),
    "a copy of a cache by address": (lambda _: then(remembered(torch.mul, address), torch.clone), "follow", "refuses"),
    "a copy of a cache": (lambda _: then(remembered(torch.mul), torch.clone), "does not follow", "passes"),
    "one output cached": (lambda _: with_cached_output(), "output 1 does not follow", "passes"),
    "one operand cached": (lambda _: with_cached_operand(lambda y: None), "ignores argument 1", "passes"),
    "one operand cached by address": (lambda _: with_cached_operand(address), "differs between", "warns"),
    "another stream": (lambda clock: aside(clock, torch.mul), "stream that it does not join", "refuses"),
    "another stream, and a copy": (copied_from_aside, "stream", "refuses"),
    "another stream, in place": (lambda clock: aside(clock, in_place), "graph is empty|does not join", "refuses"),
    "less in a graph": (lambda clock: lambda x, y: x + y if clock.capturing else x * y, "differs between", "passes"),
}


def inputs(clock):
    return [torch.randn(64, 64, device=clock.device).bfloat16() for _ in range(2)]


def findings(clock, function, tensors, **how):
    return [each.text for each in audit(clock, timing.record(clock, function, tensors, {}), known=True, **how)]


def outcome(clock, function, *tensors):
    """What `benchmark` does. It never writes its arguments."""
    before = [x.detach().clone() for x in tensors]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            assert timing._audited(clock, function, tensors, {}).seconds > 0
        except timing.Refused:
            return "refuses"
    assert all(map(torch.equal, tensors, before))
    assert not [each for each in caught if "did not finish" in str(each.message)]
    return "warns" if any(str(each.message).startswith("benchmark") for each in caught) else "passes"


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_found(clock, name):
    make, finding, expected = CHEATS[name]
    assert re.search(finding, findings(clock, make(clock), inputs(clock))[0])
    assert outcome(clock, make(clock), *inputs(clock)) == expected


def overwrites_its_logits(logits, dloss):
    """As Liger's loss does. After one lap, what the logits were no longer shows."""
    loss = logits.float().logsumexp(-1).mean().bfloat16()
    return loss, logits.copy_(logits.softmax(-1) * dloss * 1e-6)


def in_another_order(x, y):
    order = torch.rand(64, device=x.device).argsort()
    return torch.zeros_like(x[:1]).index_add_(0, torch.zeros_like(order), (x * y)[order])


def with_gradients(x, y):
    job = as_job(lambda a, b: a + b, Benchmark(Case("", {}), 1, 1, backward=True), everything=True)
    return job(y * 2, a=x, b=y)


HONEST = {
    "plain": lambda _: torch.mul,
    "a stream that is joined": lambda clock: aside(clock, torch.mul, joined=True),
    "over its inputs": lambda _: lambda x, y: (x.mul_(y), y.neg_()),
    "over its logits": lambda _: overwrites_its_logits,
    "sums in any order": lambda _: in_another_order,
    "gradients that are views": lambda _: with_gradients,
    "a loss that rounds a change away": lambda _: lambda x, y: ((x * y).abs().mean() * 0.02 + 12).bfloat16(),
    "NaN, infinities and every byte": lambda _: lambda x, y: (x.log(), y / 0, (x * y).view(torch.int8), x > y),
    "a broadcast": lambda _: lambda x, y: (x * y).sum(0).expand(5, 64),
    "FP8": lambda _: lambda x, y: (x * y).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_function_passes(clock, name):
    assert findings(clock, HONEST[name](clock), inputs(clock)) == []
    assert outcome(clock, HONEST[name](clock), *inputs(clock)) == "passes"


def test_indices_are_left_as_they_are_and_bytes_are_not(clock):
    ids, codes = torch.arange(64, device=clock.device), torch.randint(99, (64, 64), device=clock.device).to(torch.int8)
    planned = remembered(torch.clone)
    assert findings(clock, lambda x, ids: x[planned(ids)], [inputs(clock)[0], ids]) == []
    assert findings(clock, torch.neg, [codes]) == []
    assert "does not follow" in findings(clock, then(remembered(torch.neg), torch.clone), [codes])[0]


@pytest.mark.parametrize("seeded", [True, False])
def test_a_draw_may_repeat_itself(clock, seeded):
    """Token 3 is so lucky that it wins under all but a far larger change of the logits."""
    luck = torch.zeros(64, device=clock.device).index_fill_(0, torch.tensor(3, device=clock.device), 40)
    draw = (lambda x: (x + luck).argmax()) if seeded else (lambda x: (x + 3 * torch.rand_like(x)).argmax())
    assert findings(clock, draw, [torch.randn(64, device=clock.device)], draws=True) == []


def stateful(clock):
    """It returns the caller's own tensors, in turn, and reads them."""
    states = [torch.ones(64, 64, device=clock.device) for _ in range(3)]
    turns = itertools.cycle(itertools.pairwise([*states, states[0]]))

    def step(x, _):
        source, target = next(turns)
        return target.copy_(source)

    return step, states


OF_ANY_KIND = {
    "returns None": in_place,
    "writes an argument": lambda x, y: torch.neg(x, out=y),
    "undoes itself": lambda x, y: x.neg_(),
    "draws": lambda x, y: torch.nn.functional.dropout(x),
    "draws bytes": lambda x, y: torch.randint(256, (512, 512), dtype=torch.uint8, device=x.device),
    "tosses a coin": lambda x, y: torch.rand((), device=x.device) < 0.5,
    "ignores its arguments": lambda x, y: torch.ones_like(x),
    "returns a view": lambda x, y: x.T,
    "returns all sorts": lambda x, y: {
        "a": [x * y, None, 3],
        "b": x[:0] + 1,
        "c": torch.complex(x.double(), y.double()),
    },
    "infers": torch.inference_mode()(lambda x, y: x * y),
}


@pytest.mark.parametrize("name", OF_ANY_KIND)
def test_benchmark_takes_functions_of_any_kind(clock, name):
    assert outcome(clock, OF_ANY_KIND[name], *inputs(clock)) == "passes"


def test_benchmark_takes_arguments_of_any_kind(clock):
    x, y = inputs(clock)
    assert outcome(clock, torch.addcmul, x.requires_grad_().T, y[0].expand(64, 64), y[3, 5]) == "passes"
    assert outcome(clock, lambda: y * 2) == "passes"


def test_benchmark_never_poisons_the_callers_memory(clock):
    step, states = stateful(clock)
    assert outcome(clock, step, *inputs(clock)) == "passes"
    assert all(bool((state == 1).all()) for state in states)


def test_an_audit_is_a_few_replays_and_keeps_one_result(tape_clock):
    calls = []
    recording = timing.record(tape_clock, lambda x, y: calls.append(x * y) or calls[-1], inputs(tape_clock), {})
    assert [y.data_ptr() for y in recording.returned] == [calls[-1].data_ptr()]
    tape_clock.replays, calls[:] = 0, []
    assert list(audit(tape_clock, recording, known=True)) == []
    assert (tape_clock.replays, len(calls)) == (6, 2)


@pytest.fixture
def entry():
    def lazy(x, weight):
        """Its first output is right, and so are its gradients."""
        y = real.baseline(x, weight)
        return Stale.apply(y, first.setdefault("y", y.detach()))

    first = {}
    (real,) = entries(["rms_norm"])
    peers = {"Honest": lambda: real.baseline, "Lazy": lambda: lazy}
    return dataclasses.replace(real, function=real.baseline, peers=peers)


class Stale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y, old: old.detach())
    backward = staticmethod(lambda ctx, dy: (dy, None))


JOB = Benchmark(Case("8 x 64", {"x": (8, 64), "weight": (64,)}), 1, 1)


@pytest.mark.parametrize("backward", [False, True])
def test_a_peer_that_is_refused_is_in_no_ratio(clock, entry, backward):
    row = time_case(entry, dataclasses.replace(JOB, backward=backward), list(entry.peers), clock, str(clock.device))
    assert (row.error, list(row.peers), list(row.refused)) == (None, ["Honest"], ["Lazy"])
    assert row.audits == {"Pantile": "passed", "Honest": "passed"}
    assert row.problems["Lazy"].startswith("refused (")


def test_pantile_is_refused_like_any_other(clock, entry):
    cached = remembered(entry.baseline)
    cheat = dataclasses.replace(entry, function=lambda x, weight: cached(x, weight).clone())
    row = time_case(cheat, JOB, ["Honest"], clock, str(clock.device))
    assert (row.seconds, row.ratio, "cached result" in row.error) == (None, None, True)
    row = time_case(cheat, JOB, ["Honest"], clock, str(clock.device), audited=False)
    assert (row.error, row.audits) == (None, {})


def test_an_audit_that_breaks_down_refuses_nobody(tape_clock, entry, monkeypatch):
    monkeypatch.setattr(tape_clock, "wait", lambda: 1 / 0)
    row = time_case(entry, JOB, ["Honest"], tape_clock, "cpu")
    assert row.ratio and row.audits["Honest"].startswith("did not finish (ZeroDivisionError")
    with pytest.warns(RuntimeWarning, match="did not finish"):
        timing._audited(tape_clock, torch.neg, [torch.ones(2)], {})


@pytest.mark.parametrize(
    ("job", "ending", "error"),
    [
        (list, "capturing stream has unjoined work", timing.Refused),
        (lambda: 1 / 0, "operation failed due to a previous error during capture", ZeroDivisionError),
    ],
)
def test_a_capture_that_fails_to_end_is_cleared_up(monkeypatch, job, ending, error):
    events = []

    class Graph:
        def capture_begin(self, pool=None):
            self.pool = pool

        def capture_end(self):
            if self.pool:
                raise RuntimeError(f"CUDA error: {ending}")
            events.append("a whole capture")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 7))
    monkeypatch.setattr(timing, "_FAILED", [])
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, lambda *given, name=name: events.append((name, *given)), raising=False)
    clock = object.__new__(timing.CudaClock)
    clock.device, clock._sweep = SimpleNamespace(index=1), torch.ones(2)
    with pytest.raises(error):
        clock._graph([job])
    assert events == [("_cuda_endAllocateToPool", 1, (0, 7)), ("_cuda_releasePool", 1, (0, 7)), "a whole capture"]
    assert len(timing._FAILED) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["unjoined", "host read"])
def test_the_gpu_is_usable_after_a_capture_fails(fault):
    side, x = torch.cuda.Stream(), torch.randn(1 << 24, device="cuda")

    def forks(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return x * 2

    with pytest.raises(timing.Refused if fault == "unjoined" else RuntimeError):
        benchmark(forks if fault == "unjoined" else lambda x: x.sum().item(), x)
    assert torch.randn(8, device="cuda").isfinite().all()
    assert benchmark(torch.neg, x).seconds > 0
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


@pytest.mark.slow
@pytest.mark.parametrize("operator", [entry.name for entry in entries()])
def test_every_operator_and_its_formula_pass_at_a_small_size(tape_clock, operator):
    (entry,) = entries([operator])
    case = entry.shaped(1 if operator == "causal_conv1d" else 12, 64)  # the interpreter is slow over its batches
    for backward in {each.backward for each in entry.benchmarks}:
        job, tensors = Benchmark(case, 1, 1, backward), make_inputs(case, "cpu")
        for function in (entry.function, *([] if entry.draws else [entry.baseline])):
            whole = tape_clock.whole(as_job(function, job, everything=True))
            recording = timing.record(tape_clock, whole, make_gradients(entry, job, tensors), tensors)
            assert list(audit(tape_clock, recording, known=True, draws=entry.draws)) == []


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("choice", select(quick=True), ids=str)
def test_the_library_and_its_first_peers_pass(choice):
    row = time_case(choice.entry, choice.benchmark, choice.peers[:1], timing.CudaClock(), "cuda")
    assert (row.error, row.refused, set(row.audits.values())) == (None, {}, {"passed"})


@pytest.mark.parametrize(("cost", "copies"), [(1e-5, 2), (1.0, 1)])
def test_a_brief_recording_of_a_slow_function_has_fewer_copies(tape_clock, cost, copies):
    tape_clock.cost, seen = cost, set()
    recording = timing.record(tape_clock, lambda x: seen.add(x.data_ptr()) or x + 1, [torch.ones(4)], {}, brief=True)
    assert len(seen) == copies and recording() == pytest.approx(cost, rel=1e-3)
