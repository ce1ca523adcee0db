"""Plans that hold for a range of sizes launch exactly what a recording at each size would."""

import math
import random

import pytest
import torch
from tests.backends.cuda.test_cuda_driver import library, mock, pytestmark  # noqa: F401
from tests.frameworks.test_operator_frameworks import gpu  # noqa: F401

import pantile as pt
from pantile import host, ops
from pantile.backends import device
from pantile.ir import symbolic
from pantile.runtime import plans, replay
from pantile.runtime.operator import REGISTRY

GAIN = 2.0


def taped(function, *values):
    tape = symbolic.Tape(values, [True] * len(values))
    with tape.recording():
        return tape.function([function(*tape.inputs)])


@pytest.mark.parametrize(
    ("function", "least_served"),
    [
        (lambda a, b: (-(-a // 8) * b + a % 3 - (b << 1), divmod(100, a), abs(b - 9), ~a & 5 | b ^ 1), 380),
        (lambda a, b: (2.0 * a / b, (a + 1) ** -0.5, math.ceil(a / 4), round(b / 3), 1 << (a - 1).bit_length()), 350),
        (lambda a, b: (max(a, b), min(a, 12), a if b else 0, math.prod([a, b, 2]), sorted([b, a, 3])), 20),
        (lambda a, b: (a + 1 if a == b + 2 else None, isinstance(a, int), a in (None, "a", ..., 4)), 17),
        (lambda a, b: ([*range(a // 4)], {a // 8: b}[0], [7] * (b // 4), f"{a // 2}", math.sqrt(b // 4)), 8),
        (lambda a, b: [a, 1 // b][0], 380),
    ],
)
def test_a_tape_repeats_the_code_or_fails_a_guard(function, least_served):
    make, served = taped(function, 7, 5), 0
    for a in range(20):
        for b in range(20):
            if type(found := make([a, b])) is list:
                assert found == [function(a, b)]
                served += 1
    assert least_served <= served < 400


def test_symbolic_slices_are_pythons():
    bounds = (None, -9, -3, 0, 2, 9)
    for item in (slice(start, stop, step) for start in bounds for stop in bounds for step in (None, 3)):
        make = taped(lambda size, item=item: host.empty((size,), pt.int8)[item], 5)
        for size in range(12):
            if type(found := make([size])) is list:
                chosen = range(size)[item]
                assert found[0].shape == (len(chosen),) and found[0].offset == (chosen.start if chosen else 0)
        assert type(make([5])) is list


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], plans.record
    monkeypatch.setattr(plans, "record", lambda *arguments: made.append(1) or record(*arguments))
    return made


@pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 16, "n": 8}, warps=1, stages=1))
def times(x, y, factor: float):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * factor


def operator(forward):
    def shapes(x):
        return [host.TensorSpec(x.shape, x.dtype)], []

    def backward(grads, residuals, wanted):
        return [times(grads[0], wanted[0].shape[0])]

    return host.Operator("ranged", "x", {}, shapes, lambda x, save: ([forward(x)], []), backward, key=None)


def halves(x):
    y, half = host.empty(x.shape, x.dtype), x.shape[0] // 2
    times(x[:half], GAIN / x.shape[0], out=y[:half])
    times(x[half:], -1.0 if x.shape[0] > 30 else 1.0, out=y[half:])
    return y


def check_halves(function, rows):
    x = torch.randn(rows, 8, requires_grad=True)
    y, half = function(x), rows // 2
    torch.testing.assert_close(y, torch.cat([x[:half] * GAIN / rows, -x[half:] if rows > 30 else x[half:]]))
    torch.testing.assert_close(torch.autograd.grad(y, x, x)[0], x * rows)


def test_new_lengths_run_no_host_code_in_either_direction(gpu, recordings, monkeypatch):  # noqa: F811
    function = operator(halves)
    for rows in (10, 12, 40):
        check_halves(function, rows)
    recordings.clear()
    with monkeypatch.context() as patch:
        patch.setattr(plans.Plans, "run", lambda *arguments: pytest.fail("took the general path"))
        for rows in (4, 9, 30, 31, 77):
            check_halves(function, rows)
    for rows in (3, 2, 1):
        check_halves(function, rows)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    for rows in (13, 14, 41, 9):
        check_halves(function, rows)


def test_derived_gradients_hold_for_a_range(gpu, recordings):  # noqa: F811
    @pt.kernel("m n, n -> m n")
    def shifted(x, weight, y):
        m, n = pt.tile("m n")
        y[m, n] = x[m + 3, n] * weight[n]

    weight = torch.randn(8, requires_grad=True)
    for count, rows in enumerate((290, 291, 304, 289, 297)):
        x, dy = torch.randn(rows, 8, requires_grad=True), torch.randn(rows, 8)
        expected = torch.autograd.grad(x[3:] * weight, (x, weight), dy[:-3])
        recordings.clear()
        torch.testing.assert_close(torch.autograd.grad(shifted(x, weight), (x, weight), dy), expected)
        assert count < 3 or not recordings


def test_observers_see_the_launches_of_a_range(gpu, monkeypatch):  # noqa: F811
    kernel, seen = times.using(times.schedule), []
    for rows in (5, 6, 7):
        kernel(torch.ones(rows, 8), 1.0)
    monkeypatch.setitem(replay.observers, "test", lambda x: seen.append(x.step.sizes["m"]) or x.run())
    assert all((kernel(torch.ones(rows, 8), 3.0) == 3).all() for rows in (7, 9, 10))
    assert seen == [7, 9, 10]


@pytest.mark.parametrize(
    "factor", [lambda m: len(range(m)), lambda m: m if type(m) is int else 0, lambda m: int.__add__(m, 0)]
)
def test_host_code_that_needs_real_integers_runs_at_each_size(gpu, factor):  # noqa: F811
    function = operator(lambda x: times(x, factor(x.shape[0])))
    for rows in range(2, 9):
        assert (function(torch.ones(rows, 8)) == rows).all()


def test_bad_sizes_and_shared_memory_are_still_noticed(gpu):  # noqa: F811
    kernel, room = times.using(times.schedule), torch.arange(400.0).view(50, 8)
    for rows in (5, 6, 7):
        kernel(room[:rows], 1.0, out=torch.empty(rows, 8))
    with pytest.raises(ValueError, match="y has m = 9 but x has 8"):
        kernel(room[:8], 1.0, out=torch.empty(9, 8))
    expected = 2 * room[:30]
    torch.testing.assert_close(kernel(room[:30], 2.0, out=room[20:]), expected)


def test_the_driver_is_asked_the_same_as_after_a_recording(mock, recordings, monkeypatch):  # noqa: F811
    guards = torch._C._dynamo.guards
    monkeypatch.setattr("pantile.frameworks.torch.tensors.gpu_at", lambda where: device.get(0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    x, weight = torch.empty(2048, 512, dtype=torch.bfloat16), torch.empty(1024, 512, dtype=torch.bfloat16)

    def asked(rows):
        mock.calls()
        kernel = host.compile_call(ops.linear, x[:rows], weight, target=device.get(0).target)[0]
        kinds = [each.kind for each in kernel._entry.source.parameters]
        mock.set(parameters=len(kinds))
        y = ops.linear(x[:rows], weight)
        calls = [vars(each) for each in mock.calls() if each.call in ("encode", "launch")]
        fixed = zip(calls[-1].pop("parameters"), kinds, strict=True)
        return y.shape, calls, [value for value, kind in fixed if kind in ("size", "stride")]

    lengths = random.Random(0).sample(range(1985, 2049), 8)
    try:
        REGISTRY["linear"].forget()
        ranged = [asked(rows) for rows in lengths]
        assert len(recordings) <= 5
        for rows, found in zip(lengths, ranged, strict=True):
            REGISTRY["linear"].forget()
            assert asked(rows) == found and rows in found[2]
    finally:
        REGISTRY["linear"].forget()


@pytest.mark.gpu
def test_a_length_has_the_same_bits_whatever_came_before():
    x, weight = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (700, 768))

    def results(rows):
        inputs = x[:rows].requires_grad_(), weight.detach().requires_grad_()
        heads = ops.linear(*inputs).view(1, rows, 6, 128)
        y = ops.rms_norm(ops.attention(heads, heads, heads, causal=True, deterministic=True))
        return y, *torch.autograd.grad(y, inputs, heads)

    lengths = random.Random(0).sample(range(600, 700), 24)
    ranged = [results(rows) for rows in lengths]
    for rows, found in zip(lengths, ranged, strict=True):
        for each in REGISTRY.values():
            each.forget()
        torch.testing.assert_close(results(rows), found, rtol=0, atol=0)
