"""Timelines from inside kernels: in the simulator, as machine code, from made-up clocks, and on a GPU."""

import itertools
import json
import re
import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.compiler.test_gathered_rows import gathered_gemm
from tests.ops.test_ops_machine_code import build, main_benchmark

import pantile as pt
from pantile import simulator
from pantile.backends import device
from pantile.backends.protocol import Function
from pantile.compiler.instrument.timeline import ENDED, HEADER, LAST, STARTED
from pantile.frameworks.torch import tensors
from pantile.ir.program import Arguments
from pantile.ir.verifier import verify
from pantile.ops._registry import entries
from pantile.profiling import timeline
from pantile.profiling.timeline_events import read
from pantile.runtime.array import Array, window
from pantile.runtime.inspection import compile_call, forget_plans, observe
from pantile.targets import TARGETS

SCHEDULE = pt.Schedule(tile={"m": 128, "n": 64, "k": 32}, warps=8, stages=3, loader=True)


@pt.kernel("m k, k n -> m n", schedule=SCHEDULE)
def matmul(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = pt.exp(acc * 0.01)


def operands(m=256, k=128, n=64):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n))]


def simulated(kernel=matmul, target="sm_90a", arguments=None, **options):
    arguments = arguments or operands()
    with pt.simulate(target):
        expected = kernel(*arguments)
        with timeline.record(**options) as recorded:
            np.testing.assert_array_equal(kernel(*arguments), expected)
    return recorded


def saved(recorded, folder):
    """The file's slices by process and thread, once it is seen to keep the format's rules."""
    recorded.save(folder / "timeline.json")
    trace = json.loads((folder / "timeline.json").read_text())
    names, slices = {}, defaultdict(list)
    for event in trace["traceEvents"]:
        assert type(event["pid"]) is type(event["tid"]) is int and event["pid"] > 0 and event["tid"] > 0
        if event["ph"] == "M" and event["name"].endswith("_name"):
            assert names.setdefault(event["tid"], event["args"]["name"]) is event["args"]["name"]
        elif event["ph"] != "M":
            assert event["ph"] == "X" and event["ts"] >= 0 and event["dur"] > 0
            slices[names[event["pid"]], names[event["tid"]]].append(event)
    for events in slices.values():  # Perfetto drops a slice that partly overlaps another
        for first, second in itertools.pairwise(events):
            assert round(first["ts"] * 1000) + round(first["dur"] * 1000) == round(second["ts"] * 1000)
    return slices, trace["otherData"]


def test_each_role_has_its_spans_and_lines(tmp_path):
    recorded = simulated()
    slices, about = saved(recorded, tmp_path)
    roles = ["computing warps 0-3", "computing warps 4-7", "loading warp"]
    processes = [f"matmul, launch 0, block {block} (1 ns is 1 simulated step)" for block in (0, 1)]
    assert list(slices) == list(itertools.product(processes, roles))
    assert (about["format"], about["unit"], about["targets"]) == (1, "steps", ["sm_90a"])
    for (_, role), events in slices.items():
        seen = [(event["cat"], event["name"].partition(" (")[0], event["args"]["source"]) for event in events]
        dot = "acc = pt.dot(a[m, k], b[k, n], acc)"
        if role == "loading warp":
            assert [name for kind, name, _ in seen if kind == "copy"] == ["load a", "load b"] * 4
            assert seen.count(("wait", "wait for a", dot)) == 4
        else:
            assert seen.count(("product", "product", dot)) == seen.count(("wait", "wait for b", dot)) == 4
            assert ("copy", "store c", "c[m, n] = pt.exp(acc * 0.01)") in seen
            assert ("other", "other", "c[m, n] = pt.exp(acc * 0.01)") in seen
    shares = recorded.shares()["matmul"]
    assert [sum(each.values()) for each in shares.values()] == pytest.approx([1, 1, 1])
    assert shares["loading warp"]["product"] == 0 < shares[roles[0]]["product"]
    assert re.search(r"matmul +loading warp +\d+% +\d+% +0% +\d+%\nSimulated", recorded.summary())


def test_a_producer_that_gathers_rows_has_its_spans():
    schedule = pt.Schedule(tile={"m": 64, "n": 32, "k": 32}, warps=4, stages=2, loader=True, persistent=False)
    rows, weights = np.ones((9, 64), np.float16), np.ones((32, 64), np.float16)
    recorded = simulated(gathered_gemm.using(schedule), arguments=[rows, np.arange(64, dtype=np.int32) % 9, weights])
    _, loading = recorded.launches[0].tracks
    assert [span.activity.name for span in loading.spans].count("load x") == 2


def test_a_product_starts_after_its_tiles_were_asked_for():
    computing, _, loading = simulated(blocks=1).launches[0].tracks
    asked = [span.start for span in loading.spans if span.activity.name == "load b"]
    started = [span.start for span in computing.spans if span.activity.name == "product"]
    assert len(asked) == 4 and all(a < b for a, b in zip(asked, started, strict=True))


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx1100"])
def test_chips_without_a_loading_warp(target):
    (launch,) = simulated(target=target, arguments=operands(128, 64)).launches
    assert [track.role for track in launch.tracks] == ["computing warps 0-3", "computing warps 4-7"]
    for track in launch.tracks:
        assert {span.activity.kind for span in track.spans} == {"copy", "wait", "product", "other"}


def test_clusters_persistence_and_a_small_group_of_warps():
    tile = {"m": 64, "n": 64, "k": 32}
    for schedule, roles in (
        (pt.Schedule(tile=tile, warps=4, loader=True, cluster={"m": 2}, persistent=True), "0-3"),
        (pt.Schedule(tile=tile, warps=2, loader=True, persistent=True), "0-1"),
    ):
        tracks = simulated(matmul.using(schedule), arguments=operands(256, 32)).launches[0].tracks
        assert [track.role for track in tracks] == [f"computing warps {roles}", "loading warp"] * 2
        assert [span.activity.name for span in tracks[1].spans].count("load a") == 2


def test_each_warp_of_a_thread_level_kernel_is_a_role():
    @pt.kernel("m 64 -> m 64", threads=64)
    def mirror(x, y):
        row, i = pt.index("m"), pt.thread.id()
        staged = pt.thread.shared(64, x.dtype)
        staged[i] = x[row, i]
        pt.thread.barrier()
        if i >= 32:
            y[row, i] = staged[63 - i]
        else:
            y[row, i] = 0

    first, second = simulated(mirror, arguments=[np.ones((1, 64), np.float32)]).launches[0].tracks
    start = ["other", "load x", "copy through shared memory", "wait for a barrier"]
    assert (first.role, [span.activity.name for span in first.spans]) == ("warp 0", [*start, "store y"])
    assert [span.activity.name for span in second.spans] == [*start, "copy through shared memory", "store y"]


def test_limits_are_kept_and_reported(tmp_path):
    arguments = operands(128, 32)
    whole = simulated(arguments=arguments).launches[0].tracks
    most = max(len(track.spans) for track in whole)
    assert not any(track.overflowed for track in simulated(arguments=arguments, events=most).launches[0].tracks)
    with pt.simulate(), timeline.record(blocks=1, events=most - 1, launches=1) as recorded:
        matmul(*operands(256, 32))
        matmul(*arguments)
    (launch,) = recorded.launches
    assert [(track.block, track.overflowed) for track in launch.tracks] == [(0, True), (0, True), (0, False)]
    assert [span.activity for span in launch.tracks[0].spans] == [span.activity for span in whole[0].spans[:-1]]
    assert f"2 of 3 tracks had over {most - 1} spans" in recorded.summary()
    assert "after the first 1 are left out (1)" in recorded.summary()
    assert next(iter(saved(recorded, tmp_path)[0].values()))[-1]["name"] == "not recorded"


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "profiling.md").read_text().partition("## Timeline")[2]
    (script := tmp_path / "manual.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    assert json.loads((tmp_path / "matmul.json").read_text())["traceEvents"]


def test_misuse():
    for options in ({"blocks": 0}, {"events": 1.5}, {"launches": True}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be an integer"), timeline.record(**options):
            pass
    with pytest.raises(ValueError, match="over 1 GiB"), pt.simulate(), timeline.record(events=10**9):
        matmul(*operands())
    with timeline.record() as recorded:
        matmul(*operands())
        with pytest.raises(RuntimeError, match="another timeline"), timeline.record():
            pass
        with pytest.raises(RuntimeError, match="only after"):
            recorded.summary()
    assert re.fullmatch("No kernel was launched .*\nNot recorded, .* interpreter.*: matmul.", recorded.summary())


def test_cycles_become_nanoseconds():
    """Two blocks at 2 GHz with counters of their own. The first wraps, and the timer ticks every microsecond."""
    marks = timeline._Timed(matmul.compile(*operands(), target="sm_90a"), 2, 8).marks
    words, epoch = np.zeros(marks.shape, np.uint32), 1_700_000_000 * 10**9
    for block, role in itertools.product(range(2), range(3)):
        counter, began = (2**32 - 50, 77)[block] + 100 * role, epoch + 5000 * block
        words[HEADER : HEADER + 2, block, role] = [[counter % 2**32, 1], [(counter + 500) % 2**32, 2]]
        words[LAST, block, role] = [(counter + 4000) % 2**32, 1]
        words[[STARTED, ENDED], block, role] = np.uint64([began, began + 2000]).view(np.uint32).reshape(2, 2)
    (launch,), unit = read([(marks, "sm_90a", words)], simulated=False)
    assert unit == "nanoseconds"
    for track, start in zip(launch.tracks, (0, 50, 100, 5000, 5050, 5100), strict=True):
        assert [span[1:] for span in track.spans] == [(start, start + 250), (start + 250, start + 2000)]
    words[ENDED] = words[STARTED]
    (first, second), unit = read([(marks, "sm_90a", words)] * 2, simulated=False)
    assert (unit, first.tracks[0].end, second.tracks[0].spans[0].start) == ("cycles", 4000, 4200)


class Simulated(device.Device):
    """Takes CPU addresses for a GPU's, and simulates what it is asked to launch."""

    index, target = 0, TARGETS["sm_90a"]
    own_target = copy = None

    def zero(self, stream, address, count):
        window(address, pt.runtime.array.empty((count,), pt.uint8), None, True)[...] = 0

    def load(self, compiled):
        class Loaded(Function):
            def prepare(self, tensors, sizes, scalars, varying=()):
                def launch(stream, *values):
                    arrays = [Array(x.memory, 0, x.shape, x.strides) for x in tensors.values()]
                    views = {name: window(at, x, None, True) for name, x, at in zip(tensors, arrays, values)}
                    simulator.run(compiled.lowered_program, compiled.target, Arguments(views, sizes, scalars))

                return launch

        return Loaded()


@pytest.fixture
def gpu(monkeypatch):
    guards = torch._C._dynamo.guards
    monkeypatch.setattr(tensors, "gpu_at", lambda where: Simulated())
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(guards, "_empty_strided_cuda", lambda *args: guards._empty_strided_cpu(*args).fill_(9))
    monkeypatch.setattr("pantile.runtime.compiled.build", lambda kernels: None)
    monkeypatch.setattr("pantile.runtime.compiled.machine_code", lambda compiled: compiled)
    monkeypatch.setattr("pantile.runtime.variants._Trials.flaw", lambda *_: None)
    forget_plans()
    yield
    forget_plans()


def test_warm_calls_and_gradients_are_recorded_and_then_left_alone(gpu):
    a, b = map(torch.from_numpy, operands(128, 32))
    x = torch.randn(2, 64, requires_grad=True)

    def work():
        return [matmul(a, b), *torch.autograd.grad(pt.ops.softmax(x)[0, 0], x)]

    with observe() as before:
        expected = [work() for _ in range(3)][-1]
    with timeline.record() as recorded:
        for _ in range(3):
            torch.testing.assert_close(work(), expected, rtol=0, atol=0)
    with observe() as after:
        work()
    assert [launch.name for launch in recorded.launches] == [kernel.name for kernel in before]
    assert all(launch.tracks for launch in recorded.launches)
    assert after == before[: len(after)] and not any("cycles" in kernel.source for kernel in after)


def additions(kernel):
    """One that was no longer fused with its multiplication would round differently. ptxas may repeat those of zero."""
    return kernel.assembly.count("FFMA"), len(re.findall(r"FADD(?![^;]*RZ)", kernel.assembly))


LARGE, HEADS = pt.TensorSpec((4096, 4096), pt.bfloat16), pt.TensorSpec((4, 4096, 16, 128), pt.bfloat16)
CALLS = {
    "matmul": lambda target: compile_call(pt.ops.matmul, LARGE, LARGE, target=target),
    "attention": lambda target: compile_call(pt.ops.attention, *[HEADS] * 3, causal=True, target=target),
    "gradients": lambda target: compile_call(pt.ops.attention, *[HEADS] * 3, causal=True, target=target, backward=True),
}


@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("sm_90a", "matmul"),
        *(pytest.param("sm_90a", call, marks=pytest.mark.slow) for call in ("attention", "gradients")),
        *(
            pytest.param(target, call, marks=pytest.mark.slow)
            for target in ("sm_80", "sm_120", "gfx942", "gfx1100")
            for call in ("matmul", "attention")
        ),
    ],
)
def test_marks_leave_the_machine_code_as_it_was(target, call):
    for plain in CALLS[call](target):
        timed = timeline._Timed(plain, 4, 4096)
        verify(timed.lowered_program)
        assert (timed.resources.spill_bytes, timed.resources.notices) == (0, ()), plain
        clock = "SR_CLOCKLO|s_memtime|MSG_RTN_GET_REALTIME"
        assert re.search(clock, timed.assembly) and not re.search(clock, plain.assembly)
        assert target.startswith("gfx") or additions(timed) == additions(plain)


@pytest.mark.slow
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
def test_marks_in_every_operator(entry):
    benchmark = main_benchmark(entry)
    for plain in build(entry, benchmark.case, benchmark.backward):
        timed = timeline._Timed(plain, 4, 4096)
        assert (additions(timed), timed.resources.notices) == (additions(plain), ()), plain
        more = timed.resources.spill_bytes - plain.resources.spill_bytes
        held = 8 if entry.name == "mla_decode" else 0  # its spare registers hold queries
        assert more <= held or plain.name == "place_pairs", plain


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    a = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    q = torch.randn(2, 2048, 16, 128, dtype=torch.bfloat16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def work():
        return pt.ops.matmul(a, a), pt.ops.attention(q, q, q, causal=True)

    expected = [work() for _ in range(3)][-1]
    with timeline.record(events=16384) as recorded:
        work()
        start.record()
        torch.testing.assert_close(work(), expected, rtol=0, atol=0)
        end.record()
    saved(recorded, tmp_path)
    assert (recorded.unit, recorded.notes, len(recorded.launches)) == ("nanoseconds", [], 4)
    product, attention = recorded.launches[2:]
    lasted = max(track.end for track in attention.tracks) - product.tracks[0].spans[0].start
    assert 0 < lasted < start.elapsed_time(end) * 1e6 * 1.05
    assert recorded.shares()["product"]["computing warps 0-3"]["product"] > 0.3
    with pytest.raises(RuntimeError, match="cannot be captured"), timeline.record():
        work()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            work()
