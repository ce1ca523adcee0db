"""The derived gradients of bare kernels, against PyTorch's autograd."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import pantile as pt
from pantile import host, testing
from pantile.language.context import setting
from pantile.runtime import backward
from pantile.runtime.inspection import observe
from pantile.runtime.recorder import Plan, recording
from pantile.targets import TARGETS

CASES = {}


def case(reference, *shapes, scalars=(), **constants):
    """Lists a kernel with its formula. A shape is that of a random input, or a function that makes one."""

    def add(kernel):
        CASES[kernel.name] = kernel, reference, shapes, scalars, constants
        return kernel

    return add


def integers(high, *shape, low=0):
    return lambda: torch.randint(low, high, shape)


@case(lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-5), (37, 72), (72,), (72,))
@pt.kernel("m n, n, n? -> m n")
def layer_norm(x, w, b, y):
    m = pt.tile("m")
    row = x[m, :] - pt.sum(x[m, :], 1, keepdims=True) / pt.size("n")
    scaled = row * pt.rsqrt(pt.sum(row * row, 1, keepdims=True) / pt.size("n") + 1e-5) * w[:]
    y[m, :] = scaled if b is None else scaled + b[:]


@case(lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), (2, 3, 5, 40), (40,))
@pt.kernel("... m n, n -> ... m n")
def stepped_norm(x, w, y):
    m = pt.index("m")
    squares = 0.0
    for n in pt.steps("n"):
        squares += pt.sum(x[..., m, n] * x[..., m, n])
    scale = pt.rsqrt(squares / pt.size("n") + 1e-5)
    for n in pt.steps("n", reverse=True):
        y[..., m, n] = x[..., m, n] * scale * w[n]


@case(lambda x, w: (x - x.mean(0)) * torch.rsqrt(x.var(0, correction=0) + 1e-5) * w, (45, 24), (24,))
@pt.kernel("m n, n -> m n")
def column_norm(x, w, y):
    n = pt.tile("n")
    mean = spread = pt.zeros((n,), pt.float32)
    for m in pt.steps("m"):
        mean += pt.sum(x[m, n], 0) / pt.size("m")
    for m in pt.steps("m"):
        spread += pt.sum((x[m, n] - mean) ** 2, 0)
    for m in pt.steps("m"):
        y[m, n] = (x[m, n] - mean) * pt.rsqrt(spread / pt.size("m") + 1e-5) * w[n]


@case(lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], (19, 48))
@pt.kernel("m 2*i -> m i")
def swiglu(x, y):
    m, i = pt.tile("m i")
    y[m, i] = x[m, i] * pt.sigmoid(x[m, i]) * x[m, i + pt.size("i")]


@case(lambda x: F.gelu(x[:, ::2]) * x[:, 1::2], (19, 46))
@pt.kernel("m 2*i -> m i")
def interleaved_geglu(x, y):
    m, i = pt.tile("m i", reverse=True)
    gate = x[m, 2 * i]
    y[m, i] = 0.5 * gate * (1 + pt.erf(gate * math.sqrt(0.5))) * x[m, 2 * i + 1]


@case(lambda x, a, w, r: torch.tanh(a * x) * w * r[:, None], (41, 40), (1,), (40,), (41,))
@pt.kernel("m n, 1, n, m -> m n")
def three_scales(x, a, w, r, y):
    m, n = pt.tile("m n")
    y[m, n] = pt.tanh(a[0] * x[m, n]) * w[n] * r[m][:, None]


@case(lambda x, w, b: F.silu(x @ w.T + b), (40, 24), (48, 24), (48,))
@pt.kernel("m k, n k, n -> m n")
def linear_silu(x, w, b, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k].T, acc)
    acc += b[n]
    y[m, n] = acc * pt.sigmoid(acc)


@case(lambda x, w, b, r: x @ w + b + r, (3, 21, 24), (24, 16), (16,), (3, 21, 16))
@pt.kernel("... m k, ... k n, n, ... m n -> ... m n")
def linear_residual(x, w, b, r, y):
    m, n = pt.tile("m n")
    acc = pt.full((m, n), b[n], pt.float32)
    for k in pt.steps("k", size=16):
        acc += x[..., m, k] @ w[..., k, n]
    y[..., m, n] = acc + r[..., m, n]


@case(lambda x, w, a, b, s: x @ w.T + (x @ a.T * s) @ b.T, (33, 40), (24, 40), (8, 40), (24, 8), scalars=[0.5])
@pt.kernel("m k, n k, r k, n r -> m n")
def lora(x, w, a, b, y, scale):
    m, n = pt.tile("m n")
    acc, low = pt.zeros((m, n), pt.float32), pt.zeros((m, "r"), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k].T, acc)
        low = pt.dot(x[m, k], a[:, k].T, low)
    y[m, n] = pt.dot((low * scale).astype(x.dtype), b[n, :].T, acc)


@case(lambda x, g, w: torch.tanh(F.rms_norm(x, g.shape, g, 1e-5) @ w.T * 0.2), (20, 40), (40,), (24, 40))
@pt.kernel("m k, k, n k -> m n")
def norm_linear(x, g, w, y):
    m, n = pt.tile("m n")
    acc, squares = pt.zeros((m, n), pt.float32), pt.zeros((m,), pt.float32)
    for k in pt.steps("k"):
        squares += pt.sum(x[m, k] * x[m, k], 1)
        acc = pt.dot((x[m, k] * g[k]).astype(x.dtype), w[n, k].T, acc)
    y[m, n] = pt.tanh(acc * pt.rsqrt(squares / pt.size("k") + 1e-5)[:, None] * 0.2)


def attention(q, k, v, scale, causal):
    scores = q @ k.mT * scale
    keep = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(0 if causal else k.shape[-2])
    return scores.masked_fill(~keep, -math.inf).softmax(-1) @ v


@case(attention, (2, 40, 16), (2, 70, 16), (2, 70, 16), scalars=[0.25], causal=True)
@pt.kernel("h m d, h n d, h n d -> h m d")
def flash(q, k, v, o, scale, *, causal):
    h, m = pt.index("h"), pt.tile("m")
    top, total = pt.full((m,), -math.inf, pt.float32), pt.zeros((m,), pt.float32)
    acc = pt.zeros((m, "d"), pt.float32)
    for n in pt.steps("n", within=(0, m.stop) if causal else None):
        s = (q[h, m, :] @ k[h, n, :].T) * scale
        if causal:
            s = pt.where(m.index[:, None] >= n.index[None, :], s, -math.inf)
        new = pt.maximum(top, pt.max(s, 1))
        p, alpha = pt.exp(s - new[:, None]), pt.exp(top - new)
        total = total * alpha + pt.sum(p, 1)
        acc = pt.dot(p.astype(v.dtype), v[h, n, :], acc * alpha[:, None])
        top = new
    o[h, m, :] = acc / total[:, None]


@case(lambda x, sink: (torch.cat([x, sink[None]]).logsumexp(0), torch.cat([x, sink[None]]).amax(0)), (50, 9), (9,))
@pt.kernel("n m, m -> m, m")
def online_with_sink(x, sink, lse, peak):
    m = pt.tile("m")
    top, total = sink[m].astype(pt.float32), pt.full((m,), 1.0)
    for n in pt.steps("n", size=16):
        new = pt.maximum(top, pt.max(x[n, m], 0))
        total = total * pt.exp(top - new) + pt.sum(pt.exp(x[n, m] - new), 0)
        top = new
    lse[m], peak[m] = top + pt.log(total), top


@case(lambda x, label: F.cross_entropy(x, label, reduction="none"), (13, 50), integers(50, 13))
@pt.kernel("m v, m: int64 -> m")
def cross_entropy(x, label, loss):
    m = pt.tile("m")
    top = pt.max(x[m, :], 1)
    loss[m] = top + pt.log(pt.sum(pt.exp(x[m, :] - top[:, None]), 1)) - x[m.index, label[m]]


@case(lambda x: x.amin(0), lambda: torch.randn(70, 9).round())
@pt.kernel("n m -> m")
def tied_minimum(x, y):
    m = pt.tile("m")
    low = pt.full((m,), math.inf)
    for n in pt.steps("n", size=16, reverse=True):
        low = pt.minimum(low, pt.min(x[n, m], 0))
    y[m] = low


@case(lambda q, d: (q @ d.T).amax(1), (9, 16), (50, 16))
@pt.kernel("m d, n d -> m")
def max_similarity(q, docs, y):
    m = pt.tile("m")
    best = pt.full((m,), -math.inf)
    for n in pt.steps("n"):
        best = pt.maximum(best, pt.max(q[m, :] @ docs[n, :].T, 1))
    y[m] = best


@case(lambda t, i, s: F.pad(t, (0, 0, 1, 0))[i + 1] * s, (7, 24), integers(7, 50, low=-1), (24,))
@pt.kernel("v d, t: int64, d -> t d")
def embed(table, ids, scale, y):
    t, d = pt.tile("t d")
    y[t, d] = table[ids[t], d] * scale[d]


@case(lambda x, i: torch.zeros_like(x).index_add(0, i, x * x), (20, 9), integers(20, 20))
@pt.kernel("t d, t: int64 -> t d = 0")
def scatter_add(x, ids, y):
    t, d = pt.tile("t d")
    pt.atomic_add(y, (ids[t], d), x[t, d] * x[t, d])


def convolution(x, w):
    return F.conv1d(F.pad(x.T[None], (len(w) - 1, 0)), w.flip(0).T[:, None], groups=x.shape[1])[0].T


@case(convolution, (37, 9), (3, 9))
@pt.kernel("t d, 3 d -> t d")
def unrolled_taps(x, w, y):
    t, d = pt.tile("t d")
    y[t, d] = x[t, d] * w[0, d] + x[t - 1, d] * w[1, d] + x[t - 2, d] * w[2, d]


@case(convolution, (37, 9), (4, 9))
@pt.kernel("t d, j d -> t d")
def looped_taps(x, w, y):
    t, d = pt.tile("t d")
    acc = pt.zeros((t, d))
    for j in range(pt.size("j")):
        acc += x[t - j, d] * w[j, d]
    y[t, d] = acc


@case(lambda x, w, side: torch.where(side[:, None] > 0, x.abs().sqrt() * w, x * 2), (9, 20), (20,), integers(2, 9))
@pt.kernel("m n, n, m: int64 -> m n")
def branches(x, w, side, y):
    m, n = pt.index("m"), pt.tile("n")
    if side[m] > 0:
        y[m, n] = pt.sqrt(pt.abs(x[m, n])) * w[n]
    else:
        y[m, n] = x[m, n] * 2


@case(lambda x, r: torch.cat([r[:, None].sin(), x[:, 1:].exp()], 1), (9, 20), (9,))
@pt.kernel("m n, m -> m n")
def overwritten(x, r, y):
    m = pt.tile("m")
    y[m, :] = pt.exp(x[m, :])
    y[m, 0] = pt.sin(r[m])


@case(lambda x: x[-1] * x[-1], (3, 20))
@pt.kernel("j n -> n")
def last_word(x, y):
    n = pt.tile("n")
    for j in range(pt.size("j")):
        y[n] = x[j, n] * x[j, n]


@case(lambda x: torch.cat([-x[:, 8:], x[:, :8]], 1).reshape(-1, 4, 4).mT.flatten(1).cumsum(1) * x.flip(1), (11, 16))
@pt.kernel("m 16 -> m 16")
def rearranged(x, y):
    m = pt.tile("m")
    row = x[m, :]
    turned = pt.concatenate([-row[:, 8:], row[:, :8]], 1).reshape(m, 4, 4).transpose(0, 2, 1).reshape(m, 16)
    y[m, :] = pt.cumsum(turned, 1) * x[m, 15 - pt.arange(16)]


@case(lambda x, i: x.sort(1)[0].expm1() + x.gather(1, i).abs().log1p() * x.flip(1), (5, 11), integers(11, 5, 11))
@pt.kernel("m n, m n: int64 -> m n")
def reordered(x, ids, y):
    m = pt.tile("m")
    taken = pt.take_along_axis(x[m, :], ids[m, :], 1)
    y[m, :] = pt.expm1(pt.sort(x[m, :], 1)) + pt.log1p(pt.abs(taken)) * x[m, :][:, ::-1]


def scanned(x):
    return x.relu().cumprod(1) + x.flip(1).cumprod(1).flip(1)


@case(scanned, (9, 7))
@pt.kernel("m n -> m n")
def running_scanned(x, y):
    m = pt.tile("m")
    y[m, :] = pt.cumprod(pt.maximum(x[m, :], 0)) + pt.cumprod(x[m, :], reverse=True)


@case(lambda x: x.topk(3)[0] * x.exp().gather(1, x.topk(3)[1]) + x[:, 1::4][:, :3] * x[:, ::5], (5, 14))
@pt.kernel("m n -> m 3")
def greatest(x, y):
    m = pt.tile("m")
    row = x[m, :]
    chosen = pt.take_along_axis(pt.exp(row), pt.argsort(row, descending=True)[:, :3], 1)
    y[m, :] = pt.sort(row, descending=True)[:, :3] * chosen + row[:, 1::4][:, :3] * row[:, ::5][:, :3]


@case(lambda a, b: (a @ b).sin(), (5, 16, 16), (16, 16))
@pt.kernel("g m k, k n -> g m n")
def batched(a, b, c):
    g = pt.tile("g")
    c[g, :, :] = pt.sin(pt.dot(a[g, :, :], b[:, :]))


def grouped(x, w, ends):
    bounds = [0, *ends.tolist()]
    return torch.cat([x[first:last] @ each for first, last, each in zip(bounds, bounds[1:], w, strict=False)])


@case(grouped, (50, 16), (3, 16, 24), lambda: torch.tensor([7, 7, 50]))
@pt.kernel("m k, g k n, g: int64 -> m n")
def ragged(x, w, ends, y):
    (group, m), n = pt.ragged(ends, "m"), pt.tile("n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[group, k, n], acc)
    y[m, n] = acc


@case(lambda x: x - torch.cat([each.amax(1, True).expand_as(each) for each in x.split(8, 1)], 1), (5, 20))
@pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 4, "n": 8}))
def blockwise(x, y):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] - pt.max(x[m, n], 1, keepdims=True)


@case(
    lambda x, stop: (x.square() * (torch.arange(len(x), device=x.device) <= stop)[:, None]).sum(0),
    (6, 9),
    integers(5, 1),
)
@pt.kernel("t d, 1: int64 -> d")
def stopped_early(x, stop, y):
    d = pt.tile("d")
    acc = pt.zeros((d,))
    for t in range(pt.size("t")):
        acc += x[t, d] * x[t, d]
        if t == stop[0]:
            break
    y[d] = acc


@case(lambda x, w: torch.einsum("mhk,hkn->mn", x, w).relu(), (20, 3, 24), (3, 24, 16))
@pt.kernel("m h k, h k n -> m n")
def nested_products(x, w, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n))
    for h in range(pt.size("h")):
        for k in pt.steps("k"):
            acc = pt.dot(x[m, h, k], w[h, k, n], acc)
    y[m, n] = pt.maximum(acc, 0)


@case(lambda x, w: x * torch.rsqrt(x.square().mean((0, 1)) + 1e-5) * w, (3, 21, 10), (10,))
@pt.kernel("b s c, c -> b s c")
def nested_statistics(x, w, y):
    c = pt.tile("c")
    squares = pt.zeros((c,))
    for b in range(pt.size("b")):
        for s in pt.steps("s"):
            squares += pt.sum(x[b, s, c] ** 2, 0)
    for b in range(pt.size("b")):
        for s in pt.steps("s"):
            y[b, s, c] = x[b, s, c] * pt.rsqrt(squares / (pt.size("b") * pt.size("s")) + 1e-5) * w[c]


@case(lambda q, k: (q @ k.T).tril().triu(-19) @ k, (90, 8), (90, 8))
@pt.kernel("m d, n d -> m d")
def window(q, k, y):
    m = pt.tile("m")
    acc = pt.zeros((m, "d"))
    for n in pt.steps("n", within=(m.start - 19, m.stop), reverse=True):
        distance = m.index[:, None] - n.index
        scores = pt.where((distance >= 0) & (distance < 20), q[m, :] @ k[n, :].T, 0)
        acc = pt.dot(scores.astype(k.dtype), k[n, :], acc)
    y[m, :] = acc


@case(lambda x: (x - x.mean(0)) / x.amax(0), lambda: torch.randn(70, 9).round())
@pt.kernel("m n -> m n")
def partials_in_lanes(x, y):
    n = pt.tile("n")
    sums, tops = pt.zeros((pt.tile_size("m"), n)), pt.full((pt.tile_size("m"), n), -math.inf)
    for m in pt.steps("m"):
        sums, tops = sums + x[m, n], pt.maximum(tops, x[m, n])
    mean, top = pt.sum(sums, 0) / pt.size("m"), pt.max(tops, 0)
    for m in pt.steps("m"):
        y[m, n] = (x[m, n] - mean) / top


def inputs_of(shapes, dtype, device="cpu"):
    made = [each() if callable(each) else torch.randn(each) for each in shapes]
    return [x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device) for x in made]


def check(name, dtype, device="cpu"):
    kernel, reference, shapes, scalars, constants = CASES[name]
    found = testing.check(kernel, reference, *inputs_of(shapes, dtype, device), *scalars, **constants)
    assert any(each.name.startswith("gradient") for each in found)


@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(name):
    check(name, torch.float32)


@pytest.mark.parametrize("name", [x if x == "swiglu" else pytest.param(x, marks=pytest.mark.slow) for x in CASES])
def test_in_the_simulator(name):
    with pt.simulate("sm_90a"):
        check(name, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, dtype):
    check(name, dtype, "cuda")


def launches_of(kernel, *shapes, dtype=pt.bfloat16):
    """The programs of both passes for Hopper, with no machine code."""
    plan = Plan(TARGETS["sm_90a"])
    with setting(recording, plan):
        names = [operand.name for operand in kernel._definition.inputs]
        given = {name: host.empty(shape, dtype) for name, shape in zip(names, shapes, strict=True)} | {"y": None}
        with pt.simulate("sm_90a"):
            (y,), saved = backward.record_forward(kernel, given, {}, {}, {}, names)
            backward.record_backward(kernel, given, {"y": host.empty(y.shape, dtype)}, {}, {}, {}, names, saved)
    return [step.kernel.program for step in plan.steps], saved


def count(program, name):
    return sum(op.name == name for op in program.body.walk())


@pytest.mark.parametrize("kernel", [layer_norm, stepped_norm])
def test_a_norm_reads_its_rows_once_and_leaves_partials(kernel):
    shapes = [(16384, 4096), (4096,), (4096,)][: len(kernel._definition.inputs)]
    (_, main, *sums), _ = launches_of(kernel, *shapes)
    loads = [op.attrs["tensor"] for op in main.body.walk() if op.name == "load"]
    assert sorted(loads) == ["grad__y", "w", "x"] and not count(main, "atomic")
    assert [each.name for each in sums] == ["sum_partials"] * (len(shapes) - 1)


def test_a_gemm_saves_only_what_its_epilogue_needs_and_computes_nothing_twice():
    programs, saved = launches_of(linear_silu, (512, 256), (384, 256), (384,))
    assert [x.shape for x in saved] == [(512, 384)] and sum(count(each, "dot") for each in programs) == 3
    assert not any(count(each, "atomic") for each in programs)
    programs, saved = launches_of(linear_residual, (512, 256), (256, 384), (384,), (512, 384))
    assert not saved and sorted(count(each, "dot") for each in programs) == [0, 1, 1, 1]


@pytest.mark.parametrize("name", ["nested_statistics", "unrolled_taps", "looped_taps", "overwritten", "max_similarity"])
def test_no_float_atomics_without_a_gather(name):
    with observe() as launches:
        check(name, torch.float32)
    atomics = [op for each in launches for op in each.program.body.walk() if op.name == "atomic"]
    assert launches and not any(op.result.dtype.is_float for op in atomics)


def test_a_gather_is_summed_in_fixed_point_when_pytorch_asks_for_determinism():
    torch.use_deterministic_algorithms(True)
    try:
        with observe() as launches:
            check("embed", torch.float32)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "from_fixed_point" in [each.name for each in launches]


@pytest.mark.parametrize("shapes", [[(0, 8), (5, 8), (5,)], [(4, 0), (5, 0), (5,)], [(4, 8), (0, 8), (0,)]])
def test_empty_sizes(shapes):
    testing.check(linear_silu, CASES["linear_silu"][1], *inputs_of(shapes, torch.float32))


def test_elements_that_are_masked_or_padded_make_no_nan():
    @pt.kernel("m n, n -> m n")
    def masked(x, w, y):
        m, n = pt.tile("m n")
        y[m, n] = pt.where(x[m, n] > 0, pt.log(x[m, n] * w[n]), 0) + w[n] / x[m, n].pad(0) * 0.5

    x, w = torch.tensor([[2.0, -1.0, 4.0]], requires_grad=True), torch.tensor([1.0, 0.0, 1.0], requires_grad=True)
    masked(x, w).sum().backward()
    assert x.grad.tolist() == [[0.375, 0, 0.21875]] and w.grad.tolist() == [1.25, -0.5, 1.125]


def test_a_sigmoid_far_from_zero_and_a_nan_that_is_the_users():
    x = torch.tensor([[-200.0, 200.0, math.nan, 1.0, 1.0, 1.0]], requires_grad=True)
    swiglu(x).sum().backward()
    assert x.grad[0, [0, 1, 3, 4]].tolist() == [0, 1, 0, 200] and x.grad[0, [2, 5]].isnan().all()


def test_parts_that_depend_on_a_tile_are_computed_with_one_tiling():
    @pt.kernel("t d, t d -> t d")
    def causal(q, v, y):
        t = pt.tile("t")
        acc = pt.zeros((t, "d"))
        for s in pt.steps("t"):
            acc = pt.dot(pt.where(s.index < t.start, q[t, :] @ v[s, :].T, 0), v[s, :], acc)
        y[t, :] = pt.tanh(0.01 * pt.dot(pt.where(t.index <= t.index[:, None], q[t, :] @ v[t, :].T, 0), v[t, :], acc))

    with observe() as launches:
        testing.check(
            causal, lambda q, v: ((q @ v.T).tril() @ v * 0.01).tanh(), *inputs_of([(150, 8)] * 2, torch.float32)
        )
    assert {axis.tile for each in launches[1:] for axis in each.program.grid if axis.dim == "t"} == {64}


@pt.bundle("n, n?")
class Affine(NamedTuple):
    weight: pt.Tensor
    bias: pt.Tensor | None = None


@pt.kernel("m n, Affine -> m n, m?")
def mapped(x, layer: Affine, y, sums, *, f):
    m = pt.tile("m")
    row = f(x[m, :] * layer.weight[:])
    y[m, :] = row if layer.bias is None else row + layer.bias[:]
    if sums is not None:
        sums[m] = pt.sum(row, 1)


def test_bundles_optional_operands_and_bound_tensors():
    scaled = pt.function(lambda x, *, gain: x * gain[1])

    def kernel(x, w, gain):
        return mapped(x, Affine(w), f=scaled.bind(gain=gain), out=(None, x.new_empty(len(x))))

    def formula(x, w, gain):
        return x * w * gain[1], (x * w * gain[1]).sum(1)

    testing.check(kernel, formula, *inputs_of([(30, 12), (12,), (2,)], torch.float32))


@pt.kernel("t d -> d")
def recurrence(x, y):
    d = pt.tile("d")
    state = pt.zeros((d,))
    for t in range(pt.size("t")):
        state = pt.tanh(state) + x[t, d]  # at fault
    y[d] = state


@pt.kernel("m n -> m n")
def running_sum(x, y):
    m, carry = pt.index("m"), 0.0
    for n in pt.steps("n"):
        y[m, n] = pt.cumsum(x[m, n]) + carry  # at fault
        carry += pt.sum(x[m, n])


@pt.kernel("m n -> m n")
def reads_its_output(x, y):
    m = pt.index("m")
    y[m, :] = x[m, :]
    y[m, :] = y[m, :] * 2  # at fault


@pt.kernel("m n -> m n")
def by_bits(x, y):
    m, n = pt.tile("m n")
    y[m, n] = (x[m, n].bitcast(pt.int32) & 0x7FFFFFFF).bitcast(pt.float32)  # at fault


@pt.kernel("m n -> m n")
def scanned(x, y):
    m = pt.tile("m")
    y[m, :] = pt.scan(lambda a, b: a * b + a + b, x[m, :], 1)  # at fault


@pt.kernel("m n -> n = 0")
def atomic_peak(x, y):
    m, n = pt.index("m"), pt.tile("n")
    pt.atomic_max(y, n, x[m, n])  # at fault


@pytest.mark.parametrize("kernel", [recurrence, running_sum, reads_its_output, by_bits, scanned, atomic_peak])
def test_any_other_kernel_runs_and_its_backward_pass_names_the_line(kernel):
    y = kernel(torch.rand(3, 5, requires_grad=True))
    with pytest.raises(pt.CompileError, match=rf"(?s){kernel.name} has no derived .*host\.Operator.*# at fault"):
        y.sum().backward()
