"""PyTorch's own OpInfo samples, through the operators that match its functions.

An adapter takes a function's arguments and calls ours. It only makes views, and raises `Outside` for what our signature
lacks. With PANTILE_REWRITE_DOCS=1 the interpreter's test writes its counts into docs/trust.md.
"""

import contextlib
import functools
import math
import os
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree

import pantile as pt
from pantile import ops
from pantile.ops.scaled_gemm.cases import baseline
from pantile.runtime.spec import as_dtype
from pantile.testing.accuracy import Comparison, errors

PAGE = Path(__file__).parents[2] / "docs" / "trust.md"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DRAWS, FEW_ELEMENTS = 64, 4096
SIMULATED_SHARE, SIMULATED_ELEMENTS = 7, 10_000  # one sample in so many, of those with at most so many elements


class Outside(Exception):
    """The sample needs something that our signature does not have."""


def lacks(**reasons):
    for reason, needed in reasons.items():
        if needed:
            raise Outside(REASONS[reason])


REASONS = {
    "number": "a Python number as an operand",
    "factor": "`alpha` or `beta` other than 1",
    "dims": "a reduction over several dimensions or none",
    "dtype": "a `dtype` for the result",
    "shape": "an error in `normalized_shape`, which ours takes from x",
    "rank": "an error in a rank that `matmul` or the loss allows",
    "weight": "class weights",
    "probabilities": "probabilities as the target",
    "bias": "a bias in the loss",
    "planes": "a weight with more than two dimensions in the loss",
    "matrix": "a bias that is no vector",
    "dropout": "dropout, whose random numbers are not PyTorch's",
    "smallest": "`largest=False`",
    "format": "scales that are not by tensor or by row",
}


def add(a, b, alpha=1):
    lacks(number=not (torch.is_tensor(a) and torch.is_tensor(b)), factor=alpha != 1)
    return ops.add(a, b)


def total(x, dim=None, keepdim=False):
    if dim is None:
        return ops.sum(x.reshape(-1)).reshape([1] * x.ndim * keepdim)
    dims = [dim] if isinstance(dim, int) else dim
    lacks(dims=len(dims) != 1)
    y = ops.sum(x, dims[0])
    return y.unsqueeze(dims[0]) if keepdim and x.ndim else y


def softmax(x, dim, dtype=None):
    lacks(dtype=dtype is not None)
    return ops.softmax(x, dim)


def norm(function, x, shape, parameters, eps):
    lacks(shape=not shape or tuple(shape) != x.shape[-len(shape) :])
    flat = [each if each is None or each.shape != tuple(shape) else each.flatten() for each in parameters]
    return function(x.flatten(-len(shape)), *flat, eps).reshape(x.shape)


def rms_norm(x, shape, weight=None, eps=None):
    return norm(ops.rms_norm, x, shape, [weight], torch.finfo(torch.float32).eps if eps is None else eps)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    return norm(ops.layer_norm, x, shape, [weight, bias], eps)


def dot(a, b):
    lacks(rank=a.ndim != 1)
    return ops.matmul(a, b)


def addmm(bias, a, b, alpha=1, beta=1):
    lacks(factor=(alpha, beta) != (1, 1), matrix=bias.ndim > 1)
    return ops.linear(a, b.mT, bias.expand(b.shape[1]))


def conv1d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    def pair(value, height):
        return value if isinstance(value, str) else (height, *([value] if isinstance(value, int) else value))

    options = pair(stride, 1), pair(padding, 0), pair(dilation, 1), groups
    return ops.conv2d(x.unsqueeze(-2), weight.unsqueeze(-2), bias, *options).squeeze(-2)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    lacks(dropout=dropout_p > 0)
    if is_causal:  # PyTorch's diagonal starts top left, so no query sees the keys past the last query
        k, v = k[..., : q.shape[-2], :], v[..., : q.shape[-2], :]
    rank, batch = max(q.ndim, k.ndim), k.shape[0] if k.ndim == 4 else 1
    q, k, v = (x.expand(batch, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v))
    y = ops.attention(q, k, v, causal=is_causal, mask=attn_mask, scale=scale).transpose(1, 2)
    return y if rank == 4 else y[0]


def cross_entropy(logits, target, weight=None, **options):
    lacks(weight=weight is not None, probabilities=target.is_floating_point())
    return ops.cross_entropy(logits.movedim(min(logits.ndim - 1, 1), -1), target, **options).to(logits.dtype)


def linear_cross_entropy(x, matrix, target, weight=None, linear_bias=None, ignore_index=None, **options):
    lacks(weight=weight is not None, bias=linear_bias is not None, planes=matrix.ndim > 2, rank=x.ndim > 2)
    lacks(probabilities=target.is_floating_point())
    ignored = -100 if ignore_index is None else ignore_index
    return ops.linear_cross_entropy(x, matrix, target, ignore_index=ignored, **options).to(x.dtype)


def top_k(x, k, dim=-1, largest=True, in_order=True):
    lacks(smallest=not largest)
    return tuple(y.movedim(-1, dim) for y in ops.top_k(x.movedim(dim, -1), k))


def top_k_with_ties_in_order(op, x, k, dim=-1, *rest):
    """PyTorch leaves the order of ties open, so its values are kept and ties go to the lower index."""
    if not x.ndim:
        return tuple(op(x, k, dim, *rest))
    values, indices = (y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=True, stable=True))
    assert torch.equal(values, op(x, k, dim, *rest).values.sort(dim, descending=True).values)
    return values, indices


def argmax(x, dim=None, keepdim=False):
    ids = ops.sample(x.detach().reshape(-1) if dim is None else x.detach().movedim(dim, -1), temperature=0.0, seed=0)
    return ids if not keepdim else ids.reshape([1] * x.ndim) if dim is None else ids.unsqueeze(dim)


def scaled_mm(a, b, a_scale, b_scale):
    return ops.scaled_matmul(a, b, a_scale, b_scale, out_dtype=torch.float32)


def scaled_mm_v2(a, b, a_scales, a_kinds, a_swizzles, b_scales, b_kinds, b_swizzles, bias, out_dtype):
    lacks(format=any(kind.name not in ("TensorWise", "RowWise") for kind in (*a_kinds, *b_kinds)))
    return ops.scaled_matmul(a, b, a_scales[0], b_scales[0], bias=bias, out_dtype=out_dtype)


def dequantised(op, a, b, a_scale, *rest):
    """`_scaled_mm` has no float64, and on a GPU the plain result must be made on FP8 units."""
    if isinstance(a_scale, list):
        return baseline(a, b, *torch.atleast_2d(a_scale[0], rest[2][0]), rest[5], as_dtype(rest[6]))
    return baseline(a, b, a_scale, rest[0], out_dtype=pt.float32)


def with_float32_eps(op, x, shape, weight=None, eps=None):
    """The default depends on the dtype, and float64 must compute the same function."""
    return op(x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def attention_in_the_dtype(op, *arguments, **options):
    """The plain formula. By default PyTorch picks a fused kernel, or computes narrow inputs in float32."""
    narrow = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return op(*arguments, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(narrow)


ADAPTERS = {
    "add": {"add": add, "__radd__": lambda a, b: add(b, a)},
    "sum": {"sum": total},
    "softmax": {"softmax": softmax, "torch.ops.aten._safe_softmax.default": softmax},
    "rms_norm": {"nn.functional.rms_norm": rms_norm},
    "layer_norm": {"nn.functional.layer_norm": layer_norm, "native_layer_norm": layer_norm},
    "silu_mul": {"nn.functional.silu": lambda x: ops.silu_mul(x, torch.ones_like(x))},
    "gelu_mul": {"nn.functional.gelu": lambda x, **options: ops.gelu_mul(x, torch.ones_like(x), **options)},
    "matmul": {
        **dict.fromkeys(("matmul", "mm", "bmm", "mv"), ops.matmul),
        "dot": dot,
        "vdot": dot,
        "outer": lambda a, b: ops.matmul(a[:, None], b[None]),
        "__rmatmul__": lambda a, b: ops.matmul(b, a),
    },
    "linear": {"nn.functional.linear": ops.linear, "addmm.decomposed": addmm},
    "conv2d": {"nn.functional.conv2d": ops.conv2d, "nn.functional.conv1d": conv1d},
    "attention": {"nn.functional.scaled_dot_product_attention": attention},
    "cross_entropy": {"nn.functional.cross_entropy": cross_entropy},
    "linear_cross_entropy": {"nn.functional.linear_cross_entropy": linear_cross_entropy},
    "top_k": {"topk": top_k},
    "sample": {"argmax": argmax},
    "scaled_matmul": {"torch._scaled_mm": scaled_mm, "torch._scaled_mm_v2": scaled_mm_v2},
}
REFERENCES = {
    "nn.functional.scaled_dot_product_attention": attention_in_the_dtype,
    "topk": top_k_with_ties_in_order,
    "native_layer_norm": lambda op, *arguments: op(*arguments)[0],
    "nn.functional.rms_norm": with_float32_eps,
    "torch._scaled_mm": dequantised,
    "torch._scaled_mm_v2": dequantised,
}
NO_GRADIENT = ("sample", "scaled_matmul")


@functools.cache
def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def samples(info, device, dtype):
    """The arguments of each sample and reference input, and whether PyTorch refuses them."""
    torch.manual_seed(0)
    random.seed(0)
    found = [(sample, False) for sample in info.reference_inputs(device, dtype)]  # which start with the samples
    found += [(each.sample_input, True) for each in info.error_inputs(device)] if info.error_inputs_func else []
    for sample, wrong in found:
        given = (sample.input, *sample.args), sample.kwargs
        if wrong:  # many are float64, which would be refused whatever else was wrong
            narrow = functools.partial(in_dtype, dtype=dtype, leaves=_pytree.tree_leaves(given))
            given = _pytree.tree_map_only(torch.Tensor, narrow, given)
        yield given, wrong


def in_dtype(x, dtype, leaves):
    floats = {each.dtype for each in leaves if torch.is_tensor(each) and each.is_floating_point()}
    return x.detach().to(dtype) if {x.dtype} == floats else x.detach()


def judge(operator, name, given, wrong):
    """What became of one sample, and why. A wrong value or an unclear error is raised.

    The rule takes PyTorch's error from one run. Among a few elements that is partly luck, so a small sample that
    misses is judged together with more draws like it, and of its outputs' gradients, by the same rule.
    """
    adapter, op = ADAPTERS[operator][name], infos()[name].op
    reference = functools.partial(REFERENCES[name], op) if name in REFERENCES else op
    leaves, tree = _pytree.tree_flatten(given)

    def on_leaves(function):
        def call(*leaves):
            arguments, options = _pytree.tree_unflatten(leaves, tree)
            return function(*arguments, **options)

        return call

    try:
        ours = on_leaves(adapter)(*leaves)
    except Outside as reason:
        return "outside", str(reason)
    except (ValueError, TypeError) as error:
        if not re.match(rf"{operator}: .*(must|has|spans|do not|is on)", str(error)):
            raise
        return ("refused by both", "") if wrong else ("refused", f"`{error}`")
    assert not wrong, "PyTorch refuses it"
    theirs = on_leaves(reference)(*leaves)
    assert [y.dtype for y in _pytree.tree_leaves(ours)] == [y.dtype for y in _pytree.tree_leaves(theirs)]
    floats = [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]
    for x in floats if operator not in NO_GRADIENT else ():
        x.requires_grad_()
    measure = functools.partial(errors, on_leaves(adapter), on_leaves(reference))
    found = measure(leaves, {})
    is_small = max((x.numel() for x in floats), default=0) <= FEW_ELEMENTS
    if is_small and not all(each.passed for each in found):
        found = pooled([found, *(measure(nearby(leaves, seed), {}, seed) for seed in range(1, DRAWS))])
        outcome = "passed", f"over {DRAWS} draws: `{operator}` in {str(floats[0].dtype).removeprefix('torch.')}"
    else:
        outcome = "passed", ""
    assert all(each.passed for each in found), "; ".join(str(each) for each in found if not each.passed)
    return outcome


def pooled(draws):
    """The rule over several draws of one call's inputs, as if their results were one.

    Among a few elements, chance decides which of two equally good formulas errs more.
    """
    return [
        Comparison(same[0].name, max(each.error for each in same), max(each.bound for each in same))
        for same in zip(*draws, strict=True)
    ]


def nearby(leaves, seed):
    """The same sample with every floating element changed by about 1%, so that it rounds in another way."""
    generator = torch.Generator().manual_seed(seed)

    def changed(x):
        factors = (1 + 0.01 * torch.randn(x.shape, generator=generator)).to(x.device)
        return (x.detach().float() * factors).to(x.dtype).requires_grad_(x.requires_grad)

    return [changed(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in leaves]


def run(operator, device="cpu", simulated=False):
    """Counts each outcome of the operator's samples."""
    counts, failures, number = Counter(), [], 0
    for name in ADAPTERS[operator]:
        if name not in infos():  # an older PyTorch
            counts["absent", name] += 1
            continue
        for dtype in (torch.float8_e4m3fn,) if operator == "scaled_matmul" else DTYPES:
            for place, (given, wrong) in enumerate(samples(infos()[name], device, dtype)):
                shapes = [x.shape for x in _pytree.tree_leaves(given) if torch.is_tensor(x)]
                if simulated and (wrong or max(map(math.prod, shapes), default=0) > SIMULATED_ELEMENTS):
                    continue
                number += 1
                if simulated and number % SIMULATED_SHARE != 1:
                    continue
                try:
                    with pt.simulate("sm_90a") if simulated else contextlib.nullcontext():
                        counts[judge(operator, name, given, wrong)] += 1
                except Exception as error:
                    failures.append(f"{name}, {dtype}, sample {place} {[*map(list, shapes)]}: {error!r}")
    assert not failures, "\n".join(failures)
    redrawn = sum(count for (outcome, how), count in counts.items() if outcome == "passed" and how)
    assert redrawn <= 1 + counts["passed", ""] // 10
    assert counts["passed", ""] or all(outcome == "absent" for outcome, _ in counts)
    return counts


def tables(counts):
    outcomes = ("passed", "outside", "refused", "refused by both")
    lines = [f"| Operator | PyTorch's functions | {' | '.join(map(str.capitalize, outcomes))} |", "|---" * 6 + "|"]
    everything = sum(counts.values(), Counter())
    for operator, own in (counts | {"All": everything}).items():
        names = [
            re.sub(r"^.*\.(?=.)", "", re.sub(r"\.(default|decomposed)$", "", n)) for n in ADAPTERS.get(operator, ())
        ]
        cells = [sum(count for (outcome, _), count in own.items() if outcome == each) for each in outcomes]
        label = f"`{operator}`" if names else operator
        lines.append(f"| {label} | {', '.join(f'`{name}`' for name in names)} | {' | '.join(map(str, cells))} |")
    lines += ["", "| Samples | Outcome | Reason |", "|---|---|---|"]
    explained = sorted((outcome, -count, reason) for (outcome, reason), count in everything.items() if reason)
    return "\n".join(lines + [f"| {-count} | {outcome} | {reason} |" for outcome, count, reason in explained])


@pytest.mark.slow
def test_a_sum_of_five_gradients_misses_only_by_chance():
    """Its result does not depend on the inputs, so only new gradients of the output make a new draw."""
    a, b = torch.randn(5, requires_grad=True), torch.randn((), requires_grad=True)
    with pt.simulate("sm_90a"):
        draws = [errors(ops.add, torch.add, [a, b], {}, seed) for seed in range(16 * DRAWS)]
    assert not all(each.passed for draw in draws for each in draw)
    assert all(each.passed for first in range(0, len(draws), DRAWS) for each in pooled(draws[first : first + DRAWS]))


@pytest.mark.slow
def test_in_the_interpreter_with_the_counts_in_the_manual():
    counted, page = tables({operator: run(operator) for operator in ADAPTERS}), PAGE.read_text()
    version = re.match(r"\d+\.\d+", torch.__version__)[0]
    stated = re.search(r"(?s)With PyTorch (\S+), in the interpreter:\n\n(.*?\|)\n\n(?!\|)", page)
    if os.environ.get("PANTILE_REWRITE_DOCS"):
        PAGE.write_text(page.replace(stated[0], f"With PyTorch {version}, in the interpreter:\n\n{counted}\n\n"))
    elif stated[1] != version:
        pytest.skip(f"no sample failed, but the manual's counts are those of PyTorch {stated[1]}")
    else:
        assert stated[2] == counted


@pytest.mark.slow
@pytest.mark.parametrize("operator", ADAPTERS)
def test_a_share_in_the_simulator(operator):
    print(run(operator, simulated=True))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("operator", ADAPTERS)
def test_on_a_gpu(operator):
    print(run(operator, "cuda"))


def test_pooled_draws_forgive_luck_and_nothing_else():
    lucky, usual = Comparison("y", 3, 1), Comparison("y", 2, 4)
    assert pooled([[lucky], [usual]])[0].passed
    assert not pooled([[Comparison("y", 5, 1)], [usual]])[0].passed
