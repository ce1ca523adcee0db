"""Calling and compiling kernels: what is accepted, what is refused, and what is cached."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import pantile as pt
from pantile import compiler
from pantile.language.definition import Definition
from pantile.runtime import plans
from pantile.runtime.inspection import observe

FACTOR = 2.0
ROWS = 2


@pt.kernel("m n, n? -> m n", schedule=pt.Schedule(tile={"m": 4, "n": 32}))
def affine(x, bias, y, scale: float = 1.0):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * scale if bias is None else x[m, n] * scale + bias[n]


@pt.kernel("m n -> n: float32 = 0, m?")
def column_sums(x, total, first):
    m, n = pt.tile("m n", size=(2, 8))
    pt.atomic_add(total, (n,), pt.sum(x[m, n], 0))
    if first is not None:
        first[m] = x[m, 0]


@pt.kernel("n!, n! ->")
def swap(a, b):
    n = pt.tile("n")
    a[n], b[n] = b[n], a[n]


@pt.kernel("n -> n")
def mapped(x, y, *, f):
    n = pt.tile("n")
    y[n] = f(x[n])


def grid(rows=5, columns=6):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)


@pytest.fixture
def traces(monkeypatch):
    names, original = [], Definition.trace
    monkeypatch.setattr(Definition, "trace", lambda self, *args: names.append(self.name) or original(self, *args))
    return names


def test_results_are_of_the_callers_kind():
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn):
        x = np.array([[1, 2], [3, 4]], dtype)
        np.testing.assert_array_equal(affine(x, None, 2.0), np.array([[2, 4], [6, 8]], dtype), strict=True)
    weight = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16))
    result = affine(weight, torch.arange(3), scale=3)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, torch.tensor([[3, 4, 5]] * 2, dtype=torch.bfloat16))


def test_any_layout_can_be_read():
    packed = np.zeros((5, 6), [("flag", "u1"), ("value", "f4")])
    packed["value"] = grid()
    for x in (grid()[::-1, ::-2], grid().T, np.broadcast_to(grid()[0], (4, 6)), packed["value"], grid()[:0]):
        np.testing.assert_array_equal(affine(x, None, 2.0), 2 * x)
    negated = torch.complex(torch.ones(2, 2), torch.full((2, 2), 3.0)).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(affine(negated), torch.full((2, 2), -3.0))
    with pytest.raises(ValueError, match="y is written, but it is a lazy negation"):
        affine(torch.ones(2, 2), out=negated)


def test_out_is_written_in_place_and_returned():
    room = np.full((12, 5), -1, np.float32)
    out = room[::-2].T
    assert affine(grid(), out=out) is out
    np.testing.assert_array_equal(out, grid())
    assert (room[::2] == -1).all()


def test_zeroed_and_optional_outputs():
    for _ in range(2):
        total, first = column_sums(grid())
        np.testing.assert_array_equal(total, grid().sum(0))
        assert first is None
    room, first = np.full(12, 7, np.float32), np.empty(5, np.float32)
    column_sums(grid(), out=(room[::2], first))
    np.testing.assert_array_equal(room.reshape(6, 2), np.stack([grid().sum(0), np.full(6, 7)], 1))
    np.testing.assert_array_equal(first, grid()[:, 0])
    np.testing.assert_array_equal(column_sums(grid()[:0])[0], np.zeros(6))


def test_an_input_under_an_output_is_read_as_it_was():
    @pt.kernel("m n -> m n")
    def by_rows(x, y):
        m, n = pt.index("m"), pt.tile("n")
        y[m, n] = x[m, n]

    apart, x = np.empty((6, 6), np.float32), grid(6, 6)
    by_rows(x, out=apart.T)  # the same layouts, so that only the addresses tell the next call apart
    by_rows(x, out=x.T)
    np.testing.assert_array_equal(x, grid(6, 6).T)


def test_written_tensors_may_interleave_but_not_overlap():
    x = np.arange(8, dtype=np.int32)
    assert swap(x[::2], x[1::2]) is None
    np.testing.assert_array_equal(x, [1, 0, 3, 2, 5, 4, 7, 6])
    with pytest.raises(ValueError, match="a and b are both written"):
        swap(x[:6:2], x[2::2])
    with pytest.raises(ValueError, match="y is written, so its elements must not overlap"):
        affine(torch.ones(3, 4), out=torch.empty(4).expand(3, 4))


def test_autograd_notices_a_write():
    weight, x = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (weight * x).sum()
    affine(torch.zeros(2, 2), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def frozen():
    array = grid()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: affine(grid().astype(np.float64)), TypeError, "affine: the dtype of x must be .* got float64"),
        (lambda: affine(grid().astype(">f4")), TypeError, "the dtype of x"),
        (lambda: affine(torch.ones(2, 2, dtype=torch.cfloat).conj()), TypeError, "got torch.complex64"),
        (lambda: affine([[1.0]]), TypeError, "x must be a PyTorch tensor, a JAX array or a NumPy array, got list"),
        (lambda: affine(grid(), torch.ones(6)), TypeError, "bias is a PyTorch tensor but x is a NumPy array"),
        (lambda: affine(torch.ones(2, 2), torch.ones(2, device="meta")), ValueError, "bias is on meta but x is on cpu"),
        (lambda: affine(torch.eye(2).to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda: affine(np.ma.masked_array(grid())), TypeError, "x is a masked array"),
        (lambda: affine(grid(), out=frozen()), ValueError, "y is written, but it is read-only"),
        (lambda: mapped(grid()[0], f=grid()), TypeError, "f is a compile-time value"),
        (lambda: affine.using({"m": 2}), TypeError, "schedule must be a Schedule"),
        (lambda: pt.simulate("sm_1"), ValueError, "target must be one of"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_new_sizes_and_scalars_trace_nothing(traces):
    affine(grid(3, 8), grid()[0, :1].repeat(8), 1.0)
    first = affine.compile(pt.TensorSpec((3, 64), pt.float32), None, 1.0, target="sm_90a")
    traces.clear()
    for rows in (1, 7, 300):
        np.testing.assert_array_equal(affine(grid(rows, 9), grid(1, 9)[0], rows), rows * grid(rows, 9) + grid(1, 9))
        assert affine.compile(pt.TensorSpec((rows, 96), "float32"), None, 2.0, target="sm_90a") is first
    assert traces == []
    assert affine.compile(pt.TensorSpec((3, 64), pt.float32, aligned=False), target="sm_90a") is not first


def test_constants_that_compare_equal_are_kept_apart():
    @pt.kernel("n -> n")
    def fill(x, y, *, value):
        n = pt.tile("n")
        y[n] = pt.full((n,), 5.0 if value is True else 6.0 if isinstance(value, int) else value, pt.float32)

    results = [fill(np.ones(1, np.float32), value=value)[0] for value in (True, 1, 1.0, 0.0, -0.0)]
    assert results == [5, 6, 1, 0, 0] and np.signbit(results).tolist() == [False] * 4 + [True]


def test_the_result_follows_globals_closures_and_helpers(monkeypatch):
    shift = 1.0

    def helper(x):
        return x * FACTOR

    @pt.kernel("n -> n")
    def stale(x, y):
        n = pt.tile("n")
        y[n] = helper(x[n]) + shift

    x = np.ones(3, np.float32)
    assert stale(x)[0] == stale(x)[0] == 3
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    assert stale(x)[0] == 6
    shift = 2.0
    assert stale(x)[0] == 7

    def helper(x):  # noqa: F811
        return -x

    assert stale(x)[0] == 1


def test_the_launch_follows_what_a_schedule_function_reads(monkeypatch):
    kernel = affine.using(lambda call: pt.Schedule(tile={"m": ROWS, "n": 32}))
    with pt.simulate("sm_90a"), observe() as launches:
        kernel(grid())
        monkeypatch.setitem(globals(), "ROWS", 8)
        np.testing.assert_array_equal(kernel(grid()), grid())
    assert [each.schedule.tile["m"] for each in launches] == [2, 8]


def test_a_function_brings_its_tensors():
    shifted = pt.function(lambda x, table: x + table[1])
    x = np.zeros(3, np.float32)
    for value in (4, 9):
        assert mapped(x, f=shifted.bind(table=np.array([0, value], np.float32)))[0] == value


def test_unwritten_elements_show():
    @pt.kernel("n -> n")
    def lazy(x, y):
        y[0] = x[0]

    assert np.isnan(lazy(np.ones(4, np.float32))[1:]).all()
    with pt.simulate("sm_90a"):
        assert lazy(torch.ones(4))[1:].isnan().all()


def test_the_interpreter_takes_large_tiles_within_a_bound():
    @pt.kernel("m n -> m")
    def row_sums(x, y):
        m = pt.tile("m")
        y[m] = pt.sum(x[m, :], 1)

    with observe() as launches:
        row_sums(grid(3, 64))
        row_sums(np.ones((3, 131072), np.float32))
    assert [each.schedule.tile["m"] for each in launches] == [32768, 16]


def test_thread_level_kernels_need_a_gpu_or_the_simulator():
    @pt.kernel("n -> n", threads=32)
    def lanes(x, y):
        pass

    with pytest.raises(pt.CompileError, match="thread-level kernel"):
        lanes(np.ones(32, np.float32))


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "LIMIT", 4)
    kernel = affine.using(None)
    for rows in range(1, 10):
        kernel(grid(rows))
    assert len(kernel._plans._table) == 4


def test_compile_gives_every_form_and_a_disk_hit_does_not_lower(monkeypatch):
    def fresh():
        return pt.kernel(affine.signature, schedule=affine.schedule)(affine.__wrapped__)

    built = fresh().compile(torch.ones(8, 64, dtype=torch.float16), target="sm_90a")
    assert "load" in built.ir and built.lowered != built.ir and "__global__" in built.source and built.assembly
    assert built.resources.registers > 0 and built.resources.spill_bytes == 0
    monkeypatch.setattr(compiler, "lower", lambda *args: pytest.fail("lowered again"))
    again = fresh().compile(pt.TensorSpec((99, 64), torch.float16), target="sm_90a")
    assert again is not built and (again.source, again.slow_paths) == (built.source, built.slow_paths)


def test_a_kernel_runs_between_compiled_graphs():
    compiled = torch.compile(lambda x: affine(x + 1, None, 2.0) * 3, backend="eager")
    torch.testing.assert_close(compiled(torch.ones(2, 3)), torch.full((2, 3), 12.0))


def test_importing_is_light():
    heavy = ["torch", "rich", "pantile.ops", "pantile.compiler", "pantile.backends.codegen", "pantile.simulator"]
    code = f"import sys, pantile; assert not set({heavy}) & set(sys.modules); pantile.ops.add, pantile.testing.check"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert {"dot", "thread", "kernel", "ops", "patch"} <= set(pt.__all__) and not {"ir", "language"} & set(pt.__all__)
