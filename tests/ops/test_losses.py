"""The losses: values worked out by hand, and how `linear_cross_entropy` spends GEMMs and memory."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pantile as pt
from pantile import ops, targets
from pantile.ops import losses
from pantile.ops._registry import entries
from pantile.ops.losses import cases, sizes
from pantile.runtime.inspection import observe
from pantile.runtime.kernel import stand_in
from pantile.runtime.recorder import record
from pantile.testing import check, data

GEMMS = {"product", "gemm_statistics", "gemm_add", "gemm_split_k", "split_k_reduce"}
LN2, INF, NAN = math.log(2), math.inf, math.nan
LOGITS = [[0.0, 0.0, LN2], [LN2, 0.0, 0.0]]  # probabilities of 1/4, 1/4 and 1/2


def through_identity(logits, target, **options):
    return ops.linear_cross_entropy(logits, torch.eye(logits.shape[-1], dtype=logits.dtype), target, **options)


BOTH = pytest.mark.parametrize("function", [ops.cross_entropy, through_identity])


def assert_gives(function, logits, target, loss, gradient, **options):
    logits = torch.tensor(logits, requires_grad=True)
    found = function(logits, torch.tensor(target), **options)
    found.sum().backward()
    torch.testing.assert_close(found, torch.tensor(loss), equal_nan=True)
    torch.testing.assert_close(logits.grad, torch.tensor(gradient), equal_nan=True)


@BOTH
def test_reductions(function):
    gradient = [[0.25, 0.25, -0.5], [0.5, -0.75, 0.25]]
    assert_gives(function, LOGITS, [2, 1], [LN2, 2 * LN2], gradient, reduction="none")
    assert_gives(function, LOGITS, [2, 1], 3 * LN2, gradient, reduction="sum")
    assert_gives(function, LOGITS, [2, 1], 1.5 * LN2, [[x / 2 for x in row] for row in gradient])


@BOTH
def test_label_smoothing(function):
    assert_gives(function, LOGITS[0], 2, 1.2 * LN2, [0.15, 0.15, -0.3], label_smoothing=0.3)


@BOTH
def test_softcap(function):
    """The first logit is capped to half the cap, where the slope is 3/4."""
    cap = 2 * math.log(3)
    assert_gives(function, [cap * math.atanh(0.5), 0.0], 1, 2 * LN2, [9 / 16, -0.75], softcap=cap)


@BOTH
def test_ignored_rows_count_for_nothing(function):
    rows = [LOGITS[0], [NAN, INF, 0.0]]
    assert_gives(function, rows, [2, 1], LN2, [[0.25, 0.25, -0.5], [0.0] * 3], ignore_index=1)
    assert_gives(function, rows, [-100, -100], 0.0, [[0.0] * 3] * 2)


@BOTH
@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1, 2**32 - 100, -(2**63)])
def test_a_target_that_is_no_class_spoils_only_its_row(function, bad):
    with pt.simulate("sm_90a"):
        assert_gives(function, LOGITS, [2, bad], [LN2, NAN], [[0.25, 0.25, -0.5], [NAN] * 3], reduction="none")
        assert_gives(function, LOGITS, [2, bad], NAN, [[0.25, 0.25, -0.5], [NAN] * 3], reduction="sum")


@BOTH
@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
def test_a_target_that_is_no_class_is_an_error_on_a_cpu(function, bad):
    with pytest.raises(ValueError, match=f"cross_entropy: target must be a class or ignore_index.*{bad}"):
        function(torch.tensor(LOGITS), torch.tensor([2, bad]))


def test_logits_of_minus_infinity():
    rows, gradient = [[-INF, 0.0, 0.0]] * 2 + [[-INF] * 3], [[0.0, -0.5, 0.5], [-1.0, 0.5, 0.5], [-1.0, 0.0, 0.0]]
    assert_gives(ops.cross_entropy, rows, [1, 0, 0], [LN2, INF, INF], gradient, reduction="none")
    assert ops.cross_entropy(torch.tensor(rows[0]), torch.tensor(1), label_smoothing=0.1) == INF


def test_a_confident_prediction_keeps_its_small_gradient():
    """The logits are 20.0625 and 14.0625, of which bfloat16 holds only the second."""
    x = torch.tensor([1.0, 1.0], dtype=torch.bfloat16)
    weight = torch.tensor([[20, 0.0625], [14, 0.0625]], dtype=torch.bfloat16, requires_grad=True)
    ops.linear_cross_entropy(x, weight, torch.tensor(0)).backward()
    torch.testing.assert_close(weight.grad, (torch.tensor([[-1, -1], [1, 1]]) / (1 + math.exp(6))).bfloat16())


def test_a_loss_scale_keeps_float16_gradients_from_underflowing():
    x, weight = torch.ones(4096, 1).half(), torch.tensor([[0.0], [-12.0]]).half().requires_grad_()
    (ops.linear_cross_entropy(x, weight, torch.zeros(4096).long()) * 2**16).backward()
    assert weight.grad[1].item() == pytest.approx(2**16 * math.exp(-12), rel=2e-3)


def inputs(rows=20, classes=300, dtype=pt.bfloat16):
    return data.make_inputs(cases._case(rows, classes, hidden=32, dtype=dtype), "cpu").values()


@pytest.mark.parametrize(("reduction", "again"), [("mean", 0), ("none", 1)])
def test_only_the_gemms_that_are_needed_are_made(reduction, again):
    x, weight, target = inputs()
    for wanted in itertools.product([False, True], repeat=2):
        leaves = [each.detach().requires_grad_(flag) for each, flag in zip((x, weight), wanted)]
        with observe() as launches:
            found = check(ops.linear_cross_entropy, cases.linear_baseline, *leaves, target, reduction=reduction)
        assert len(found) == 1 + sum(wanted)
        assert sum(kernel.name in GEMMS for kernel in launches) == 1 + sum(wanted) + again * any(wanted)
    with observe() as launches, torch.no_grad():
        ops.linear_cross_entropy(*leaves, target, reduction=reduction)
    assert sum(kernel.name in GEMMS for kernel in launches) == 1


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 16 rows, for up to 512 classes of 16 bits."""
    monkeypatch.setattr(sizes, "SCRATCH", 16 * 512 * 2)
    losses._LINEAR_CROSS_ENTROPY.forget()
    yield
    losses._LINEAR_CROSS_ENTROPY.forget()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("machine", "rows", "dtype", "reduction"),
    [
        (None, 16 * sizes.MOST_ROUNDINGS, pt.bfloat16, "mean"),
        (None, 1600, pt.bfloat16, "sum"),
        (None, 40, pt.float32, "mean"),
        ("sm_90a", 40, pt.bfloat16, "mean"),
        ("sm_90a", 33, pt.float16, "none"),
        ("sm_90a", 16 * sizes.MOST_ROUNDINGS + 1, pt.bfloat16, "mean"),
        ("sm_80", 20, pt.bfloat16, "sum"),
    ],
)
def test_many_chunks(machine, rows, dtype, reduction):
    x, weight, target = inputs(rows, dtype=dtype)
    arguments = x.requires_grad_(), weight.requires_grad_(), target
    with pt.simulate(machine) if machine else contextlib.nullcontext(), observe() as launches:
        check(ops.linear_cross_entropy, cases.linear_baseline, *arguments, reduction=reduction)
    assert "gemm_add" in [kernel.name for kernel in launches]


def test_a_second_backward_pass_gives_the_same_gradients():
    x, weight, target = inputs()
    leaves = x.requires_grad_(), weight.requires_grad_()
    loss = ops.linear_cross_entropy(*leaves, target) * 3
    first = [each.clone() for each in torch.autograd.grad(loss, leaves, retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)


@pytest.mark.parametrize("factor", [1, 4])
def test_the_gradient_of_the_weight_is_never_copied(factor):
    x, weight, target = inputs()
    loss = ops.linear_cross_entropy(x, weight.requires_grad_(), target)
    address, unscaled = loss.grad_fn.saved_tensors[1].data_ptr(), loss.grad_fn.saved_tensors[1].clone()
    (loss * factor).backward()
    assert weight.grad.data_ptr() == address
    assert torch.equal(weight.grad, unscaled * factor)


def logits_and_target(classes=300, dtype=pt.bfloat16):
    logits, target = data.make_inputs(cases._case(6, classes, dtype=dtype, ignored=3), "cpu").values()
    return logits.requires_grad_(), target


@pytest.mark.parametrize(
    ("machine", "classes", "dtype", "options", "passes"),
    [
        ("sm_90a", 20001, pt.bfloat16, {"reduction": "sum"}, 1),
        ("sm_90a", 17000, pt.float32, {"label_smoothing": 0.1, "softcap": 3.0}, 1),
        ("sm_80", 17000, pt.bfloat16, {}, 2),
        (None, 300, pt.bfloat16, {}, 1),
        (None, 300, pt.float16, {}, 2),
        (None, 300, pt.bfloat16, {"reduction": "none"}, 2),
    ],
)
def test_logits_that_a_program_holds_are_read_once(machine, classes, dtype, options, passes):
    with pt.simulate(machine) if machine else contextlib.nullcontext(), observe() as launches:
        check(ops.cross_entropy, cases.baseline, *logits_and_target(classes, dtype), **options)
    assert sum("logits" in kernel.program.tensors for kernel in launches) == passes


@pytest.mark.parametrize("factor", [1, 4, INF])
def test_the_gradient_of_the_logits_is_saved_in_their_place(factor):
    logits, target = logits_and_target()
    loss = ops.cross_entropy(logits, target)
    (saved,) = (x for x in loss.grad_fn.saved_tensors if x is not None)
    expected = torch.where(target[:, None] == -100, 0, saved * factor)
    retained = [torch.autograd.grad(loss * factor, logits, retain_graph=True)[0] for _ in range(2)]
    (last,) = torch.autograd.grad(loss * factor, logits)
    torch.testing.assert_close([*retained, last], [expected] * 3, rtol=0, atol=0)
    assert (target == -100).any()
    assert last.data_ptr() == saved.data_ptr() != logits.data_ptr()


def test_the_gradient_waits_where_it_is_not_wanted_or_could_not_be_scaled_in_place():
    logits, target = logits_and_target()
    torch.compiler.reset()
    compiled = torch.compile(ops.cross_entropy, fullgraph=True, backend="aot_eager")
    with observe() as launches:
        with torch.no_grad():
            ops.cross_entropy(logits, target)
        compiled(logits, target)
    assert not any("dlogits" in kernel.program.tensors for kernel in launches)


def test_checkpointing():
    x, weight, target = inputs()
    leaves, loss = (x.requires_grad_(), weight.requires_grad_()), lambda *x: ops.linear_cross_entropy(*x, target) * 3
    expected = torch.autograd.grad(loss(*leaves), leaves)
    found = torch.autograd.grad(checkpoint(loss, *leaves, use_reentrant=False), leaves)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_autocast():
    x, weight, target = inputs(dtype=pt.float32)
    narrow = weight.bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = ops.linear_cross_entropy(x, weight.requires_grad_(), target)
    expected = ops.linear_cross_entropy(x.bfloat16(), narrow, target)
    (loss + expected).backward()
    torch.testing.assert_close((loss, weight.grad), (expected, narrow.grad.float()), rtol=0, atol=0)


def test_a_compiled_call_follows_which_inputs_learn():
    x, weight, target = inputs()
    torch.compiler.reset()
    compiled = torch.compile(ops.linear_cross_entropy, fullgraph=True, backend="aot_eager", dynamic=True)
    for learns in (False, True):
        leaves = [x.requires_grad_(), weight.requires_grad_(learns)][: 1 + learns]
        expected = torch.autograd.grad(ops.linear_cross_entropy(x, weight, target), leaves)
        with observe() as launches:
            found = torch.autograd.grad(compiled(x, weight, target), leaves)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert sum(kernel.name in GEMMS for kernel in launches) == 2 + learns


def test_shifted_logits_are_read_where_they_lie():
    logits, target = torch.randn(2, 6, 40, requires_grad=True), torch.randint(40, (2, 6))
    with observe() as launches:
        shifted = [lambda x, f=f: f(x[:, :-1], target[:, 1:].clone()) for f in (ops.cross_entropy, cases.baseline)]
        check(*shifted, logits)
    assert "copy_elements" not in [kernel.name for kernel in launches]


def peak_bytes(case, backward):
    """The most that the call's own allocations hold at once, each from its first launch to its last.

    Gradients are taken to be scaled in place, as they are in an eager call.
    """
    arrays = [stand_in("test", name, pt.TensorSpec(x.shape, x.dtype or case.dtype)) for name, x in case.specs.items()]
    plan = record(lambda _: [ops.linear_cross_entropy(*arrays)], [], targets.find("sm_90a"), backward)
    spans = {}
    steps = [step for step in plan.steps if step.kernel.name != "scale_gradient"]
    for number, step in enumerate(steps):
        for array in step.tensors.values():
            if array.memory.position is None:
                spans[array.memory] = spans.get(array.memory, (number,))[0], number
    return max(
        sum(math.prod(x.shape) * x.dtype.bytes for x, (first, last) in spans.items() if first <= number <= last)
        for number in range(len(steps))
    )


@pytest.mark.parametrize("benchmark", entries(["linear_cross_entropy"])[0].benchmarks, ids=lambda each: each.name)
def test_memory(benchmark):
    gradients = sum(2 * math.prod(benchmark.case.specs[name].shape) for name in ("x", "weight"))
    peak = peak_bytes(benchmark.case, benchmark.backward)
    assert peak <= (gradients + (560 << 20) if benchmark.backward else 16 << 20)
