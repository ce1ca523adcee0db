"""Every operator on tensors of more than 2^31 elements.

A small call's rows are put at the start of huge tensors, either side of element 2^31, and at the end. Its results are
cut from the same places and held to the accuracy rule, so the gradients of the other rows' outputs are zero. The GPU's
tests take up to 82 GiB each, so run them in one process.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import pantile as pt
from pantile import ops, targets
from pantile.ops._registry import Case, Input, entries
from pantile.ops.attention import cases as attention
from pantile.ops.convolution import cases as convolution
from pantile.ops.gemm import cases as gemm
from pantile.ops.grouped_gemm import cases as grouped
from pantile.ops.indexer import cases as indexer
from pantile.ops.linear_attention import cases as recurrences
from pantile.ops.losses import cases as losses
from pantile.ops.moe import cases as experts
from pantile.ops.paged_attention import cases as paged
from pantile.ops.quantization import cases as quantization
from pantile.ops.rotary import cases as rotary
from pantile.ops.short_convolution import cases as short_convolution
from pantile.ops.sparse_attention import cases as sparse
from pantile.ops.ssd import cases as state_space
from pantile.runtime import variants
from pantile.runtime.compiled import build
from pantile.runtime.inspection import compile_call
from pantile.runtime.kernel import stand_in
from pantile.runtime.recorder import record
from pantile.testing import accuracy, data

BOUNDARY = 2**31
ENTRIES = {entry.name: entry for entry in entries()}


class Huge(NamedTuple):
    """`case(rows, n)` is a call whose other sizes grow with n. The first of `cut` is what passes the boundary.

    Attributes:
        cut: The inputs that have a part for each row, along `axis`.
        remade: Those that count through the rows, and so are made anew for their number.
        outputs: The axis of the rows in each output, if not `axis`. None is an output that all rows share.
        rest: What the other rows hold, where they must not count. By default they are copies of one more random row.
        memory: The free bytes that a GPU needs for it.
    """

    operator: str
    cut: str
    case: Callable[[int, int], Case] | None = None
    label: str = ""
    remade: str = ""
    axis: int = 0
    outputs: tuple[int | None, ...] = ()
    rest: float | None = None
    memory: int = 70 << 30

    def made(self, rows, n):
        return (self.case or ENTRIES[self.operator].shaped)(rows, n)


def counting(*shape, step=1, first=0):
    def edit(x):
        x.copy_(torch.arange(x.numel(), device=x.device).reshape(x.shape) * step + first)

    return Input(shape, pt.int32, edit=edit)


def changed(case, **inputs):
    return dataclasses.replace(case, inputs={**case.inputs, **inputs})


def packed(rows, n):
    case = attention._case(1, rows * n, 2, 64, causal=True)
    inputs = {name: Input(x.shape[1:]) for name, x in case.specs.items()}
    return changed(case, **inputs, cu_seqlens_q=counting(rows + 1, step=n), cu_seqlens_k=counting(rows + 1, step=n))


def in_pages(case):
    return changed(case, block_table=counting(*case.specs["block_table"].shape))


def filling(case, rows):
    """Row r's 16 tokens fill its page."""
    caches = {name: Input((rows, *x.shape[1:])) for name, x in case.specs.items() if name.endswith("cache")}
    return changed(case, **caches, slots=counting(16 * rows))


def recurrent(make):
    return lambda rows, n: make((rows, n // 2), 2, (32, 64), "fast decay")


HUGE = [
    Huge("add", "a b"),
    Huge("silu_mul", "gate up"),
    Huge("gelu_mul", "gate up"),
    Huge("sum", "x"),
    Huge("sum", "x", lambda rows, n: Case("", {"x": (rows * n,)}), "one row", outputs=(None,), rest=0.0),
    Huge("softmax", "x"),
    Huge("softmax", "x", lambda rows, n: Case("", {"x": (rows * n,)}), "one row", rest=-math.inf),
    Huge("rms_norm", "x"),
    Huge("add_rms_norm", "x residual"),
    Huge("layer_norm", "x"),
    Huge("gated_rms_norm", "x gate"),
    Huge("quantize", "x"),
    Huge(
        "quantize", "x", lambda *shape: quantization._case(*shape, block=None), "one scale", outputs=(0, None), rest=0
    ),
    Huge("rope", "q k", lambda rows, n: rotary._case(rows, n // 8, 4, 4, 64)),
    Huge("matmul", "a"),
    Huge("matmul", "a b", lambda rows, n: Case("", dict.fromkeys("ab", (rows, n // 4, n // 4))), "batches"),
    Huge("linear", "x"),
    Huge("linear", "weight bias", lambda rows, n: gemm._linear(64, rows, n, True), "weight", outputs=(1,)),
    Huge("scaled_matmul", "a a_scale"),
    Huge("int4_linear", "x", lambda *shape: dataclasses.replace(ENTRIES["int4_linear"].shaped(*shape), gradients=True)),
    Huge("conv2d", "x", lambda rows, n: convolution._case((rows, 64, n // 16, n // 16), 64, 3, bias=True, padding=1)),
    Huge("conv2d", "x", lambda rows, n: convolution._case((rows, 64, n // 16, 8), 64, 3, groups=64), "depthwise"),
    Huge("causal_conv1d", "x", lambda rows, n: short_convolution._case((rows, n // 4, n))),
    Huge(
        "grouped_matmul",
        "a b",
        lambda rows, n: changed(grouped._even(rows, rows * n, n, n), offsets=counting(rows, step=n, first=n)),
        remade="offsets",
    ),
    Huge("route", "logits"),
    Huge("moe", "x weights ids", lambda rows, n: experts._case(rows, n, n // 8, 4, 1)),
    Huge("cross_entropy", "logits target"),
    Huge("linear_cross_entropy", "x target", lambda rows, n: losses._case(rows, 2 * n, hidden=n, reduction="none")),
    Huge("attention", "q k v", lambda rows, n: attention._case(rows, n, 2, 64, causal=True)),
    Huge("attention", "q k v", packed, "packed", remade="cu_seqlens_q cu_seqlens_k"),
    Huge(
        "sparse_attention",
        "q indices",
        lambda rows, n: sparse._case(rows, (32, 50), (n // 8, 1), (128, 64), True, False),
    ),
    Huge(
        "index_top_k", "q weights", lambda rows, n: indexer._case("", (rows,), (40,), (n // 16, 128), 8, causal=False)
    ),
    Huge("merge_attention", "out_a lse_a out_b lse_b", lambda rows, n: attention._merge(rows, n, 2, 64)),
    Huge("gla", "v q k g", recurrent(recurrences._gla)),
    Huge("simple_gla", "v q k g", recurrent(recurrences._simple)),
    Huge("gated_delta_rule", "v q k g beta", recurrent(recurrences._delta), memory=82 << 30),
    Huge("ssd", "x dt B C", lambda rows, n: state_space._case((rows, n // 2), (2, 1), (64, 32), "fast decay")),
    Huge(
        "paged_attention",
        "k_cache v_cache q seq_lens",
        lambda rows, n: in_pages(paged._paged([4 * n] * rows, sizes=(128, 128))),
        remade="block_table",
    ),
    Huge(
        "mla_decode", "cache q seq_lens", lambda rows, n: in_pages(paged._latent([n] * rows, 16)), remade="block_table"
    ),
    Huge(
        "write_kv_cache",
        "k_cache v_cache k v",
        lambda rows, n: filling(paged._written(16 * rows, 4), rows),
        "",
        "slots",
    ),
    Huge(
        "rope_and_cache",
        "k_cache v_cache q k v positions",
        lambda rows, n: filling(paged._rotated(16 * rows, (4, 4), 64, 32), rows),
        remade="slots",
    ),
    Huge("top_k", "x", lambda rows, n: ENTRIES["top_k"].shaped(rows, 16 * n)),
    Huge("sample", "logits", lambda rows, n: ENTRIES["sample"].shaped(rows, 16 * n)),
]
each = pytest.mark.parametrize("huge", HUGE, ids=[f"{huge.operator} {huge.label}".strip() for huge in HUGE])


class Places(NamedTuple):
    """Of `rows`, the four runs of `count` that are checked."""

    rows: int
    count: int
    starts: tuple[int, ...]

    @classmethod
    def around(cls, huge, boundary, n):
        first = huge.cut.split()[0]
        row = math.prod(huge.made(1, n).specs[first].shape)
        count, middle = max(min(boundary // row // 3, (1 << 17) // row), 1), -(-boundary // row)
        rows = middle + 3 * count + 1
        assert math.prod(huge.made(rows, n).specs[first].shape) == rows * row
        return cls(rows, count, (0, middle - count, middle, rows - count))

    def pairs(self, whole, small, axis):
        """The same rows in a huge tensor and in a small one."""
        width = small.shape[axis] // 4
        starts = [start * width // self.count for start in self.starts]
        return [(whole.narrow(axis, at, width), small.narrow(axis, i * width, width)) for i, at in enumerate(starts)]

    def like(self, x, axis, rows, of):
        shape = [size // of * rows if each == axis else size for each, size in enumerate(x.shape)]
        order = sorted(range(x.ndim), key=lambda each: -x.stride(each))
        return x.new_empty_strided(shape, data.dense_strides(shape, order))

    def spread(self, small, axis, rest):
        whole = self.like(small, axis, self.rows, 4 * self.count)
        whole.unflatten(axis, (self.rows, -1)).copy_(rest)
        for there, here in self.pairs(whole, small, axis):
            there.copy_(here)
        return whole

    def gather(self, whole, axis):
        small = self.like(whole, axis, 4 * self.count, self.rows)
        for there, here in self.pairs(whole, small, axis):
            here.copy_(there)
        return small


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(context, small, places, axis, rest):
        context.places, context.axis = places, axis
        return places.spread(small, axis, rest)

    @staticmethod
    def backward(context, gradient):
        return context.places.gather(gradient, context.axis), None, None, None


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, whole, places, axis):
        context.places, context.axis = places, axis
        return places.gather(whole, axis)

    @staticmethod
    def backward(context, gradient):
        return context.places.spread(gradient, context.axis, gradient.new_zeros(())), None, None


def failures(huge, device, boundary, n, function=None):
    entry, places = ENTRIES[huge.operator], Places.around(huge, boundary, n)
    case, whole = huge.made(4 * places.count, n), huge.made(places.rows, n)
    other = data.make_inputs(huge.made(1, n), device, seed=1)

    def among_many(**arguments):
        for name in huge.cut.split():
            rest = other[name].unsqueeze(huge.axis) if huge.rest is None else other[name].new_full((), huge.rest)
            arguments[name] = Spread.apply(arguments[name], places, huge.axis, rest)
        assert arguments[huge.cut.split()[0]].numel() > boundary
        for name in huge.remade.split():
            arguments[name] = data.random(whole.specs[name], pt.int32, device, 0)
        result = (function or entry.function)(**arguments)
        results = result if isinstance(result, tuple) else (result,)
        axes = huge.outputs or [huge.axis] * len(results)
        cut = tuple(y if axis is None else Gather.apply(y, places, axis) for y, axis in zip(results, axes, strict=True))
        return cut if isinstance(result, tuple) else cut[0]

    tensors = data.make_inputs(case, device)
    found = accuracy.measure(dataclasses.replace(entry, function=among_many), tensors, case.options, case.gradients)
    assert found
    return [str(comparison) for comparison in found if not comparison.passed]


def small_failures(huge, function=None):
    row = math.prod(huge.made(1, 64).specs[huge.cut.split()[0]].shape)
    return failures(huge, "cpu", 3 * row - 1, 64, function)


def test_every_operator_has_a_huge_call():
    assert {huge.operator for huge in HUGE} == set(ENTRIES)


@pytest.mark.parametrize("row", [0, 2, 3, -1])
def test_a_wrong_row_is_found(row):
    def spoilt(a, b):
        y = ops.add(a, b)
        return y * (torch.arange(len(y)) != row % len(y))[:, None]

    assert not small_failures(HUGE[0])
    assert len(small_failures(HUGE[0], spoilt)) == 3  # the output and both gradients


@pytest.mark.gpu
@pytest.mark.slow
@each
def test_on_a_gpu(huge):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < huge.memory:
        pytest.skip(f"needs {huge.memory >> 30} GiB of free memory")
    assert not failures(huge, "cuda", BOUNDARY, 1024)


@pytest.mark.slow
@each
@pytest.mark.parametrize("mode", ["interpreter", "simulator"])
def test_past_a_small_boundary(huge, mode, monkeypatch):
    """The simulator runs the variants with 64-bit indices, which a size above 2^30 gets."""
    if mode == "simulator":
        monkeypatch.setattr(variants, "NARROW_LIMIT", 0)
    with pt.simulate("sm_90a") if mode == "simulator" else contextlib.nullcontext():
        assert not small_failures(huge)


@pytest.mark.slow
@each
def test_the_real_sizes_compile_and_fit(huge):
    case = huge.made(Places.around(huge, BOUNDARY, 1024).rows, 1024)
    specs = {
        name: pt.TensorSpec(x.shape, x.dtype or case.dtype, data.dense_strides(x.shape, x.order))
        for name, x in case.specs.items()
    }

    def code(_):
        ENTRIES[huge.operator].function(**{name: stand_in("", name, x) for name, x in specs.items()}, **case.options)
        return []

    backward = case.gradients and huge.operator != "int4_linear"  # a call with no data asks for its scales' too
    plan = record(code, [], targets.find("sm_90a"), backward)
    build(step.kernel for step in plan.steps)
    for step in plan.steps:
        lowered = step.kernel.lowered_program
        assert lowered.blocks(step.sizes) < 2**31
        for each in lowered.launch.tensor_maps:
            x = step.tensors[each.tensor]
            sizes, steps, _ = each.geometry(x.shape, x.strides, x.dtype.bytes)
            assert max(sizes) < 2**31 and max(steps) < 2**40
    arrays = [x.memory.whole() for step in plan.steps for x in step.tensors.values()]
    needed = sum({x.memory: x.size * x.dtype.bytes for x in arrays}.values())
    print(f"{needed / 2**30:.1f} GiB")
    assert 2**31 < needed < huge.memory - (8 << 30)


def specs(*shapes, dtype=pt.bfloat16):
    return [pt.TensorSpec(shape, dtype) for shape in shapes]


MANY = 2**31 + 8
IDS, PAIRS, ONE = specs((MANY,), (MANY // 2, 2), (1,), dtype=pt.int64)
TOO_MANY = [
    ("logits", ops.cross_entropy, *specs((1, MANY)), ONE),
    ("target", ops.cross_entropy, *specs((MANY, 2)), IDS),
    ("weight", ops.linear_cross_entropy, *specs((1, 8), (MANY, 8)), ONE),
    ("a", ops.grouped_matmul, *specs((MANY, 8), (1, 8, 8)), ONE),
    ("ids", ops.moe, *specs((MANY // 2, 8), (2, 16, 8), (2, 8, 8), PAIRS.shape), PAIRS),
    ("k", ops.attention, *specs((1, 1, 1, 8), (1, MANY, 1, 8), (1, MANY, 1, 8))),
    ("q", ops.simple_gla, *specs(*[(2, MANY // 2, 1, 8)] * 3)),
    ("k_cache", ops.paged_attention, *specs((1, 1, 1, 8), *[(MANY, 1, 1, 8)] * 2), *specs((1, 4), dtype=pt.int64), ONE),
    ("cache", ops.mla_decode, *specs((1, 1, 1, 512), (MANY, 1, 512)), *specs((1, 4), dtype=pt.int64), ONE),
    ("k", lambda *tensors: ops.index_top_k(*tensors, 1), *specs((1, 1, 8), (MANY, 8), (1, 1))),
    ("x", lambda x: ops.top_k(x, 1), *specs((MANY,))),
]


@pytest.mark.parametrize("call", TOO_MANY, ids=lambda call: f"{call[1].__name__} {call[0]}")
def test_more_positions_than_a_table_of_int32_holds_are_refused(call):
    name, function, *tensors = call
    with pytest.raises(ValueError, match=rf"\b{name} must (have|be) at most"):
        compile_call(function, *tensors, target="sm_90a")
