"""Derived gradients where a row is no longer than a tile, so that tiles, steps and whole dimensions can look alike."""

import pytest
import torch
from tests.frameworks.torch.test_derived_gradients import inputs_of, launches_of

import pantile as pt
from pantile import testing


def test_partials_along_a_row_of_one_element_are_computed_again():
    @pt.kernel("m n -> n m")
    def shifted(x, y):
        m = pt.tile("m")
        partials = pt.zeros((m, pt.tile_size("n")))
        for n in pt.steps("n"):
            partials += x[m, n]
        for n in pt.steps("n"):
            y[n, m] = pt.sin(x[m, n] + pt.sum(partials, 1)[:, None]).T

    with pt.simulate("sm_90a"):
        testing.check(shifted, lambda x: (x + x.sum(1, keepdim=True)).sin().T, *inputs_of([(7, 1)], torch.float16))


@pytest.mark.parametrize("length", [15, 31, 60])
def test_a_row_may_be_stepped_and_whole_at_any_length(length):
    @pt.kernel("m n -> n m")
    def scaled(x, y):
        m, n = pt.tile("m"), pt.span("n")
        partials = pt.zeros((m, pt.tile_size("n")))
        for j in pt.steps("n"):
            partials += x[m, j]
        y[n, m] = (x[m, n] * pt.sum(partials, 1)[:, None]).T

    testing.check(scaled, lambda x: (x * x.sum(1, keepdim=True)).T, *inputs_of([(7, length)], torch.float32))


def check_interpreted_and_simulated(kernel, formula, shape):
    """The interpreter takes the longest tiles, which cover a short row in one step."""
    given = inputs_of([shape], torch.float16)
    testing.check(kernel, formula, *given)
    with pt.simulate("sm_90a"):
        testing.check(kernel, formula, *given)


@pytest.mark.parametrize("shape", [(1, 50), (40, 40), (7, 1)])
def test_a_whole_row_may_be_stepped_within_a_band(shape):
    @pt.kernel("m n -> n m")
    def banded(x, y):
        m, n = pt.tile("m"), pt.span("n")
        total = pt.zeros((m,))
        for j in pt.steps("n", within=(m.start - 3, m.stop + 5)):
            away = j.index - m.index[:, None]
            total += pt.sum(pt.where((away >= -3) & (away < 5), pt.sin(x[m, j]), 0), 1)
        y[n, m] = pt.sin(x[m, n] - total[:, None]).T

    def formula(x):
        return (x - x.sin().triu(-3).tril(4).sum(1, keepdim=True)).sin().T

    check_interpreted_and_simulated(banded, formula, shape)


def test_a_whole_row_may_be_stepped_in_both_directions():
    @pt.kernel("m n -> n m")
    def centred(x, y):
        m, n = pt.tile("m"), pt.span("n")
        squares, top = pt.zeros((m,)), pt.full((m,), -1e30)
        for j in pt.steps("n"):
            squares += pt.sum(x[m, j] ** 2, 1) / pt.size("n")
        for j in pt.steps("n", reverse=True):
            top = pt.maximum(top, pt.max(x[m, j] / squares[:, None], 1))
        y[n, m] = pt.sin(x[m, n] / squares[:, None] - top[:, None]).T

    def formula(x):
        scaled = x / (x**2).mean(1, keepdim=True)
        return (scaled - scaled.amax(1, keepdim=True)).sin().T

    check_interpreted_and_simulated(centred, formula, (1, 33))


@pytest.mark.parametrize("length", [16, 256])
def test_a_row_of_a_fixed_size_may_be_stepped_within_a_band(length):
    @pt.kernel(f"m {length} -> m")
    def banded(x, y):
        m = pt.tile("m")
        total = pt.zeros((m,))
        for j in pt.steps(str(length), within=(m.start - 3, m.stop + 5)):
            away = j.index - m.index[:, None]
            total += pt.sum(pt.where((away >= -3) & (away < 5), pt.sin(x[m, j]), 0), 1)
        y[m] = pt.sin(total)

    check_interpreted_and_simulated(banded, lambda x: x.sin().triu(-3).tril(4).sum(1).sin(), (9, length))


def test_a_split_loop_over_a_whole_row_may_have_one_step():
    @pt.kernel("m k, n k -> m n", schedule=pt.Schedule(split={"n": 2}))
    def centred(a, w, y, first):
        def scores(n):
            acc = pt.zeros((m, n))
            for k in pt.steps("k"):
                acc += a[m, k] @ w[n, k].T
            return pt.tanh(acc)

        m, n = pt.tile("m"), pt.span("n")
        total = pt.zeros((m,))
        for j in pt.steps("n", within=(first, first + 10), size=8, reverse=True):
            total += pt.sum(scores(j), 1)
        y[m, n] = scores(n) * total[:, None]

    def formula(a, w, first):
        scores = (a @ w.T).tanh()
        return scores * scores.sum(1, keepdim=True)

    with pt.simulate("sm_89"):
        testing.check(centred, formula, *inputs_of([(7, 40), (7, 40)], torch.float16), 2)


@pytest.mark.parametrize("tiled", [False, True])
def test_a_saved_product_of_one_column_may_be_padded(tiled):
    @pt.kernel("m k, k n, m n -> m n")
    def projected(a, b, x, y):
        m, n = pt.tile("m"), pt.tile("n") if tiled else pt.span("n")
        acc, total = pt.zeros((m, n)), pt.zeros((m,))
        for k in pt.steps("k"):
            acc += a[m, k] @ b[k, n]
        for j in pt.steps("n"):
            total += pt.sum(x[m, j], 1)
        y[m, n] = pt.sin(acc) * total[:, None]

    given = inputs_of([(33, 1), (1, 1), (33, 1)], torch.float16)
    with pt.simulate("sm_90a"):
        testing.check(projected.using(pt.Schedule(tile={"n": 16})), lambda a, b, x: (a @ b).sin() * x, *given)


def test_a_row_that_is_both_tiled_and_stepped_has_its_terms_cancel_before_they_are_summed():
    @pt.kernel("m n, n -> m n")
    def log_softmax(x, bias, y):
        m, n = pt.tile("m n")
        total = pt.zeros((m,))
        for j in pt.steps("n"):
            total += pt.sum(pt.exp(x[m, j] + bias[j]), 1)
        y[m, n] = x[m, n] + bias[n] - pt.log(total)[:, None]

    x, bias = torch.randn(300, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    testing.check(log_softmax, lambda x, bias: (x + bias).log_softmax(1), x, bias)
    (_, main, *sums), _ = launches_of(log_softmax, (16384, 1000), (1000,))
    assert [each.name for each in sums] == ["sum_partials"]
    assert sorted(op.attrs["tensor"] for op in main.body.walk() if op.name == "load") == ["bias", "grad__y", "x"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "reverse"), [(16, False), (None, False), (None, True)])
def test_a_row_of_one_element_less_its_maximum_has_no_gradient(size, reverse, dtype):
    @pt.kernel("m n, m k, k n, n -> m n")
    def centred(x, a, b, c, y, flag):
        def value(n):
            total = pt.zeros((m, n))
            for k in pt.steps("k"):
                total += a[m, k] @ b[k, n]
            return pt.sin(total * x[m, n] if flag else total) * c[n]

        m = pt.tile("m")
        top = pt.full((m,), -1e30)
        for j in pt.steps("n", within=(0, pt.size("n")), size=size, reverse=reverse):
            top = pt.maximum(top, pt.max(value(j), 1))
        for n in pt.steps("n"):
            y[m, n] = value(n) - top[:, None]

    given = inputs_of([(33, 1), (33, 7), (7, 1), (1,)], dtype)
    with pt.simulate("sm_90a"):
        gradients = torch.autograd.grad(centred(*given, True), given, torch.randn(33, 1, dtype=dtype))
    assert not any(each.any() for each in gradients)


@pytest.mark.parametrize(("size", "reverse"), [(1, False), (1, True), (8, True)])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0, 0), (1, 4), (-3, 4)])
def test_the_only_step_over_one_element_may_be_skipped(start, stop, size, reverse):
    @pt.kernel("m n -> m, m n = 0")
    def logs(x, total, y, start, stop):
        m = pt.tile("m")
        sums = pt.zeros((m,))
        for n in pt.steps("n", within=(start, stop), size=size, reverse=reverse):
            sums += pt.sum(pt.log(x[m, n]), 1)
            y[m, n] = x[m, n] * x[m, n]
        total[m] = sums

    x = torch.tensor([[2.0], [0.5], [4.0 * (start <= 0 < stop)]], requires_grad=True)
    total, y = logs(x, start, stop)
    (gradient,) = torch.autograd.grad(total.sum() + y.sum(), x)
    assert gradient.flatten().tolist() == ([4.5, 3.0, 8.25] if start <= 0 < stop else [0, 0, 0])
