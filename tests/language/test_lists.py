"""Lists of tensors: a kernel is written for one member, and a call runs it for each."""

import contextlib
import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import pantile as pt
from pantile.backends import driver
from pantile.backends.codegen import emit
from pantile.backends.codegen.artifacts import MachineCode
from pantile.runtime import merging
from pantile.runtime.array import Memory
from pantile.runtime.compiled import machine_code
from pantile.runtime.recorder import record
from pantile.targets import TARGETS
from pantile.tools.fuzz import emitted

SHAPES = [(300,), (5, 7), (), (0, 3), (1,), (2, 3, 4)]


@pt.kernel("[n]!, [n], () ->")
def axpy(y, x, gain, shift: float = 0.0):
    n = pt.tile("n")
    y[n] = y[n] + gain[()] * x[n] + shift


@pt.kernel("l[n], [n]? -> [n], l: float32 = 0, (): float32 = 0")
def sums(x, bias, y, each, total):
    n = pt.tile("n")
    y[n] = x[n] if bias is None else x[n] + bias[n]
    pt.atomic_add(each, pt.index("l"), pt.sum(x[n]))
    pt.atomic_add(total, (), pt.sum(x[n]))


@pt.kernel("[m k], k n -> [m n]")
def project(x, w, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n))
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[k, n], acc)
    y[m, n] = acc


@pt.kernel("[m n] -> [m]")
def row_max(x, y):
    m = pt.tile("m")
    y[m] = pt.max(x[m, :], 1)


def numbers(shapes=SHAPES, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(-4, 5, shape).astype(dtype) for shape in shapes]


def assert_same(found, expected):
    assert [x.shape for x in found] == [np.shape(x) for x in expected]
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.fixture(params=[None, "sm_90a", "gfx942"])
def anywhere(request):
    with pt.simulate(request.param) if request.param else contextlib.nullcontext():
        yield


def test_members_of_any_shape_layout_and_dtype_are_written_in_place(anywhere):
    y, x = numbers(), numbers(seed=1)
    y += [numbers([41])[0][1:], numbers([(6, 5)])[0].T, numbers([18])[0][::2], numbers([9], np.float16)[0]]
    x += numbers([40, (5, 6), 9, 9])
    expected = [a + 2 * b + 1 for a, b in zip(y, x, strict=True)]
    assert axpy(y, x, np.array(2, np.float32), shift=1.0) is None
    assert_same(y, expected)


def test_outputs_are_lists_or_shared_and_are_zeroed_once(anywhere):
    x = numbers()
    y, each, total = sums(x)
    assert_same(y, x)
    assert each.tolist() == [a.sum() for a in x]
    assert total == each.sum()
    out = ([np.empty_like(a) for a in x], np.full(len(x), 9, np.float32), np.array(9, np.float32))
    sums(x, x, out=out)
    assert_same([*out[0], *out[1:]], [*(2 * a for a in x), each, total])


def test_members_with_several_dimensions(anywhere):
    (w,), x = numbers([(24, 16)], np.float16), numbers([(3, 24), (70, 24), (0, 24)], np.float16)
    assert_same(project(x, w), [a @ w for a in x])
    x = numbers([(3, 5), (2, 100), (9, 5)])
    assert_same(row_max(x), [a.max(1) for a in x])


def test_empty_lists():
    y, each, total = sums([])
    assert (y, each.shape, total) == ([], (0,), 0)
    assert row_max([]) == []


def test_an_input_that_overlaps_a_written_member_is_read_as_it_was():
    y = numbers([4] * 20)
    expected = [a + b for a, b in zip(y, y[::-1], strict=True)]
    axpy(y, y[::-1], np.array(1, np.float32))
    assert_same(y, expected)
    with pytest.raises(ValueError, match=r"y\[3\] and y\[20\] are both written"):
        axpy([*y, y[3]], numbers([4] * 21), np.array(1, np.float32))


@pt.bundle("()")
class Gain(NamedTuple):
    factor: pt.Tensor
    shift: float = 0.0


def test_beside_a_bundle():
    @pt.kernel("[n], Gain -> [n]")
    def scale(x, gain: Gain, y):
        n = pt.tile("n")
        y[n] = x[n] * gain.factor[()] + gain.shift

    x = numbers()
    assert_same(scale(x, Gain(np.array(3, np.float32), 1.0)), [3 * a + 1 for a in x])


def test_bad_calls_name_the_list_and_the_member():
    x, one = numbers(), np.array(1, np.float32)
    with pytest.raises(ValueError, match="x has 5 members but y has 6"):
        axpy(x, x[1:], one)
    with pytest.raises(TypeError, match="y must be a list of tensors, got ndarray"):
        axpy(x[0], x, one)
    with pytest.raises(ValueError, match=r"x has n = 9 but y has 35 .* in member 1 of the lists"):
        axpy(x, numbers([300, 9, 1, 0, 1, 24]), one)
    with pytest.raises(TypeError, match=r"x\[0\] must be a PyTorch tensor"):
        axpy(x[:1], [3], one)
    with pytest.raises(ValueError, match="each has l = 2 but the lists have 6 members"):
        sums(x, out=(None, np.zeros(2, np.float32), None))


def test_members_that_overwrite_each_other_are_refused():
    @pt.kernel("[n] -> ()")
    def last(x, y):
        y[()] = x[0]

    @pt.kernel("[n] -> (): int32 = 0")
    def any_nan(x, found):
        if pt.any(pt.isnan(x[pt.tile("n")])):
            found[()] = 1

    with pytest.raises(pt.CompileError, match="every member of the lists writes a value of its own"):
        last(numbers())
    assert any_nan(numbers()) == 0
    assert any_nan([*numbers(), np.float32([1, np.nan])]) == 1


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_one_program_serves_every_count_and_keeps_its_table_out_of_local_memory(target):
    def compiled(count):
        specs = [pt.TensorSpec((5000 - 7 * i,), pt.float32) for i in range(count)]
        return axpy.compile(specs, specs, pt.TensorSpec((), pt.float32), target=target)

    assert compiled(2) is compiled(5)
    assert (compiled(2).resources.stack_bytes, compiled(2).resources.spill_bytes) == (0, 0)
    code = machine_code(compiled(2))
    assert code.source.table.capacity > 100


class HostFunction(driver.DriverFunction):
    """A kernel's emitted C++, built for the CPU, which takes its parameters as a driver would."""

    def __init__(self, kernel, folder):
        program = kernel.lowered_program
        source = emit(program, kernel.target)
        self.code = MachineCode(program.name, emitted.TARGET, source, None, program.launch, tuple(program.grid))
        self.capacity, self.resident, self.launches, self._layouts = source.table.capacity, None, 0, {}
        text = emitted.for_host(source)
        kinds = re.findall(r"\n    (.*) \w+(?:,|\) \{)(?=\n)", text[text.index(source.entry) :])
        passed = ", ".join(f"*({kind}*)given[{at}]" for at, kind in enumerate(kinds[: len(source.parameters)]))
        text += f"""void** given;
        extern "C" void run(void** pointers, int blocks) {{
          given = pointers; host::launch([] {{ {source.entry}({passed}); }}, blocks, {program.launch.threads}); }}"""
        (folder / "kernel.cc").write_text(text)
        header = Path(emitted.__file__).with_name("waves.h")
        flags = ["-std=c++20", "-w", "-Wno-psabi", "-shared", "-fPIC", "-include", header]
        subprocess.run([emitted.compiler(), *flags, "kernel.cc", "-o", "kernel.so"], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "kernel.so"))

    def _launcher(self, blocks, laid, fixed, described):
        buffer, first, start = laid.allocate(fixed)

        def run(stream, *values):
            laid.pack(buffer, first, *values)
            self.library.run(ctypes.c_void_p(start), blocks)
            self.launches += 1

        return run


def test_the_table_gives_each_block_its_member(tmp_path):
    """The simulator runs members one by one, so the merged launch is run from its C++."""
    x = numbers([(2 + 37 * i % 150,) for i in range(200)])
    y, each, total = [np.empty_like(a) for a in x], np.zeros(len(x), np.float32), np.zeros((), np.float32)
    tensors = [*x, *y, each, total]
    arrays = [Memory(pt.float32, a.shape, (1,) * a.ndim, at).whole() for at, a in enumerate(tensors)]
    kernel = sums.using(pt.Schedule(tile={"n": 64}, warps=1))
    plan = record(lambda _: kernel(arrays[:200], out=(arrays[200:400], *arrays[400:])), [], TARGETS[emitted.TARGET])
    steps = [step for step in plan.steps if step.kernel.program.has_lists]
    function = HostFunction(steps[0].kernel, tmp_path)
    batches = [*merging.batches(steps[:-1], [function] * 199), ([steps[-1]], function)]
    for batch, _ in batches:
        launch = function.prepare_members([(step.tensors, step.sizes, step.scalars) for step in batch])
        launch(0, *(tensors[a.memory.position].ctypes.data for a in merging.merged(batch).tensors.values()))
    assert function.launches == 3
    assert_same(y, x)
    assert each.tolist() == [a.sum() for a in x]


def test_under_jax_the_written_lists_follow_the_outputs():
    import jax

    y, x = numbers(), numbers(seed=1)
    found = jax.jit(lambda y, x: axpy(y, x, np.array(2, np.float32)))(y, x)
    assert_same(found, [a + 2 * b for a, b in zip(y, x, strict=True)])


def test_warm_calls_tell_many_torch_tensors_apart():
    import torch

    from pantile.frameworks.torch.many import Recogniser

    recognise = Recogniser([torch.Tensor])

    def kind(last):
        return recognise([torch.ones(3), None, last])[0]

    usual = kind(torch.ones(4, 4))
    assert kind(torch.zeros(4, 4)) is usual
    others = [torch.ones(4, 5), torch.ones(4, 4).T, torch.ones(4, 4).half(), torch.ones(17)[1:].view(4, 4), None]
    others += [torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)._neg_view(), torch.ones(4, 4, device="meta")]
    assert len({usual, *map(kind, others)}) == 1 + len(others)


@pytest.mark.gpu
def test_hundreds_of_members_in_a_graph():
    import torch

    room = torch.randn(400, 3000, device="cuda")
    x = [row[i % 3 : i % 3 + 7 * i] for i, row in enumerate(room)]
    y, gain = [torch.zeros_like(a) for a in x], torch.tensor(2.0, device="cuda")
    axpy(y, x, gain)
    axpy(y, x, gain)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        axpy(y, x, gain)
    graph.replay()
    torch.testing.assert_close(y, [6 * a for a in x])
    _, each, _ = sums(x)
    torch.testing.assert_close(each, torch.stack([a.sum() for a in x]), atol=1e-3, rtol=1e-4)
