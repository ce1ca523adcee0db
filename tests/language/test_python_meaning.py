"""What looks like Python in a kernel does what Python does."""

import contextlib
import itertools

import numpy as np
import pytest

import pantile as pt

MACHINES = {"interpreter": contextlib.nullcontext, "sm_90a": pt.simulate, "gfx942": lambda: pt.simulate("gfx942")}
MOST = 6


@pytest.fixture(params=MACHINES)
def machine(request):
    with MACHINES[request.param]():
        yield


@pt.kernel("n 3 -> n 6 = 0, n")
def visit(bounds, seen, counts, *, step=None, backwards=False, breaks=False):
    n, count = pt.index("n"), 0
    items = range(bounds[n, 0], bounds[n, 1], step or bounds[n, 2])
    for i in reversed(items) if backwards else items:
        seen[n, count] = i
        count += 1
        if breaks and count == MOST:
            break
    counts[n] = count


def ranges(dtype, steps=None):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    ends = (low, low + 1, -3, 0, 2, high - 1, high)
    return [range(*each) for each in itertools.product(ends, ends, steps or (1, -1, 2, -low // 2, low // 2, high, low))]


def assert_visits(cases, dtype, convert=np.asarray, **options):
    seen, counts = visit(convert(np.array([(r.start, r.stop, r.step) for r in cases], dtype)), **options)
    wanted = [list((r[::-1] if options.get("backwards") else r)[:MOST]) for r in cases]
    assert [row[:count] for row, count in zip(seen.tolist(), counts.tolist(), strict=True)] == wanted


def short(cases):
    return [r for r in cases if not r[MOST:]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_range_between_any_ends(machine, dtype):
    assert_visits(short(ranges(dtype))[::3], dtype)
    assert_visits(ranges(dtype)[::5], dtype, breaks=True, backwards=True)


@pytest.mark.parametrize("step", [1, -1, 2**30, -(2**30)])
def test_a_range_with_a_constant_step(step):
    assert_visits(short(ranges(np.int32, [step])), np.int32, step=step)
    assert_visits(ranges(np.int32, [step]), np.int32, step=step, breaks=True)


def test_four_steps_across_int32(machine):
    @pt.kernel("-> 3: int32")
    def count(y, start, stop, step):
        for place, items in enumerate(
            [range(start, stop, step), range(-(2**31), 2**31 - 1, 2**30), range(1, start, 2**30)]
        ):
            steps = 0
            for _ in items:
                steps += 1
            y[place] = steps

    assert count(-(2**31), 2**31 - 1, 2**30).tolist() == [4, 4, 0]


def test_a_range_on_a_tpu():
    pytest.importorskip("jax")

    @pt.kernel("8 128 -> 8 128")
    def count(x, y, start, stop, step):
        total = x[:, :]
        for i in range(start, stop, step):
            total = total * 2 + (i >> 30)
        for i in reversed(range(start, stop, step)):
            if i < 0:
                break
            total += 100
        y[:, :] = total

    with pt.simulate("tpu_v5e"):
        assert (count(np.zeros((8, 128), np.int32), -(2**31), 2**31 - 1, 2**30) == -16 - 4 + 0 + 1 + 200).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_range_on_a_gpu(dtype):
    import torch

    assert_visits(short(ranges(dtype)), dtype, lambda x: torch.from_numpy(x).cuda())
    assert_visits(ranges(dtype), dtype, lambda x: torch.from_numpy(x).cuda(), breaks=True)


def test_an_ordinary_range_counts_as_it_is_written():
    @pt.kernel("n -> ()")
    def total(x, y, first):
        acc = 0.0
        for i in range(pt.size("n")):
            acc += x[i]
        for i in range(0, first, 4):
            acc += x[i]
        y[()] = acc

    program = total.compile(pt.TensorSpec((9,), pt.float32), 3, target="sm_90a").program
    assert [op.operands[0].dtype for op in program.body.walk() if op.name == "for"] == [pt.int32] * 2
    assert not any(op.name == "maximum" for op in program.body.walk())


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_a_long_shift_loses_every_bit(machine, dtype):
    @pt.kernel("n, n -> n, n")
    def shift(x, counts, left, right):
        n = pt.tile("n")
        left[n], right[n] = x[n] << counts[n], x[n] >> counts[n]

    counts = np.int64([0, 1, 31, 32, 33, 63, 64, 2**32, -1] * 2)
    x = np.repeat(np.int64([5, -5]), 9).astype(dtype)
    left, right = shift(x, counts)
    pairs = [(a, b if 0 <= b < 64 else 64) for a, b in zip(x.tolist(), counts.tolist(), strict=True)]
    assert left.tolist() == np.array([(a << b) % 2**64 for a, b in pairs], np.uint64).astype(dtype).tolist()
    assert right.tolist() == [a >> b for a, b in pairs]


def test_a_name_that_a_comprehension_assigns_outlives_it():
    @pt.kernel("3 -> 3, ()")
    def running(x, sums, last):
        total = 0
        for i, each in enumerate([total := total + x[i] for i in range(3)]):
            sums[i] = each
        last[()] = total

    assert [each.tolist() for each in running(np.int32([1, 2, 4]))] == [[1, 3, 7], 7]


def test_a_run_time_flag_is_not_compared_by_identity():
    @pt.kernel("-> (): int32")
    def choose(y, flag):
        y[()] = 1 if flag is True else 0

    with pytest.raises(pt.CompileError, match="`is` cannot tell"):
        choose(True)


def test_a_bound_tensor_is_called_what_its_author_called_it():
    @pt.kernel("n -> n")
    def apply(x, y, *, f):
        n = pt.tile("n")
        y[n] = f(x[n])

    @pt.function
    def write(x, *, a):
        a[0] = 1
        return x

    @pt.function
    def misread(x, *, a):
        return a[0, 0]

    x = np.ones(3, np.float32)
    with pytest.raises(pt.CompileError, match=r"^a is bound to the function f, so it can only be read"):
        apply(x, f=write.bind(a=x))
    with pytest.raises(pt.CompileError, match=r"^a needs an index for each of its 1 dimension, got 2"):
        apply(x, f=misread.bind(a=x))
