"""`conv2d` against PyTorch's: every kind of geometry, memory formats, and tracing."""

import contextlib
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import pantile as pt
from pantile import ops
from pantile.runtime.inspection import compile_call, observe
from pantile.testing import data

LAST = torch.channels_last
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Sums of these are exact in float32, so any difference is a fault."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def results(function, *tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves, **options)
    return [y.detach(), *torch.autograd.grad(y, leaves, integers(*y.shape, dtype=y.dtype, device=y.device))]


def assert_exact(*tensors, function=ops.conv2d, **options):
    found = results(function, *tensors, **options)
    expected = results(functional.conv2d, *(x.cpu().double().contiguous() for x in tensors), **options)
    for name, ours, theirs in zip(("y", "dx", "dweight", "dbias"), found, expected):
        assert torch.equal(ours.cpu(), theirs.to(ours.dtype)), (name, [x.shape for x in tensors], options)
    return found


def random_call(seed, dtype=torch.float32, device="cpu"):
    pick = random.Random(seed).choice
    groups, inputs, outputs = pick([1, 1, 1, 2, 9]), pick([1, 1, 3, 8, 17]), pick([1, 2, 8, 11])
    taps, dilation, stride, padding = (
        (pick(each), pick(each)) for each in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 2, 3, 4, 9], [0, 1, 2, 5])
    )
    size = [max(d * (t - 1) + 1 - 2 * p, 1) + pick([0, 1, 4, 9]) for t, d, p in zip(taps, dilation, padding)]
    shapes = (pick([1, 3]), groups * inputs, *size), (groups * outputs, inputs, *taps), (groups * outputs,)
    x, weight, bias = (integers(*shape, dtype=dtype, device=device) for shape in shapes)
    x, weight = (each.contiguous(memory_format=pick([LAST, torch.contiguous_format])) for each in (x, weight))
    padding = pick([padding, "same"]) if stride == (1, 1) else padding
    return (x, weight, bias), {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def test_random_geometries():
    for seed in range(20):
        tensors, options = random_call(seed)
        assert_exact(*tensors, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_120", "gfx942", "gfx1100"])
def test_random_geometries_in_the_simulator(target, dtype):
    for seed in range(100, 125):
        tensors, options = random_call(seed, dtype)
        with pt.simulate(target):
            assert_exact(*tensors, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_random_geometries_on_a_gpu(seed):
    tensors, options = random_call(seed, torch.float16, "cuda")
    assert_exact(*tensors, **options)


@DEVICES
@pytest.mark.parametrize(
    ("outputs", "taps", "options"),
    [
        (8, (3, 3), {"padding": 1}),
        (8, (3, 2), {"stride": (2, 1), "dilation": (1, 2), "padding": (0, 3)}),
        (16, (2, 5), {"stride": (1, 2), "padding": 2}),
    ],
    ids=["no loop", "strided and dilated", "two outputs and a loop"],
)
def test_depthwise_patches_that_overhang_the_image(outputs, taps, options, device):
    shapes = (2, 8, 7, 9), (outputs, 1, *taps), (outputs,)
    x, weight, bias = (integers(*shape, dtype=torch.float16, device=device) for shape in shapes)
    with pt.simulate("sm_90a") if device == "cpu" else contextlib.nullcontext():
        assert_exact(x.contiguous(memory_format=LAST), weight, bias, groups=8, **options)


def test_small_images_get_tiles_that_the_cache_can_feed():
    x, weight = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta", memory_format=LAST)
        for shape in ((128, 256, 14, 14), (256, 256, 3, 3))
    )
    (kernel,) = compile_call(ops.conv2d, x, weight, padding=1, target="sm_90a")
    assert math.prod(kernel.schedule.tile[dim] for dim in "bpqo") == 128 * 256


@pytest.mark.parametrize("groups", [1, 16])
def test_partials_of_the_weights_gradient_add_up(groups):
    x, weight = integers(4, 16, 16, 17, dtype=torch.float16), integers(16, 16 // groups, 1, 3, dtype=torch.float16)
    with pt.simulate("sm_90a"), observe() as launches:
        assert_exact(x.contiguous(memory_format=LAST), weight, groups=groups, padding=(0, 1))
    assert sum(kernel.name.startswith("correlate") for kernel in launches) > 1, "a later launch adds the partials"


def test_what_lies_beside_channels_last_views_is_not_read():
    def among_nan(x):
        h, w = x.shape[2:]
        return data.place(x, [(h + 1) * (w + 1) * 32, 1, (w + 1) * 32, 32], offset=64, fill=math.nan)

    x, weight = (among_nan(integers(*shape, dtype=torch.float16)) for shape in ((2, 20, 5, 6), (8, 20, 3, 3)))
    with pt.simulate("sm_90a"), observe() as launches:
        assert_exact(x, weight, padding=1)
    assert launches[0].name == "convolve"


def test_inputs_that_no_tap_meets_are_not_read():
    x, weight = integers(1, 16, 8, 9, dtype=torch.float16), integers(8, 16, 3, 1, dtype=torch.float16)
    x[:, :, 7] = x[..., 1::2] = math.nan
    with pt.simulate("sm_90a"):
        assert_exact(x, weight, stride=2)


def test_the_result_has_pytorchs_memory_format():
    layouts = [
        lambda x: x,
        lambda x: x.to(memory_format=LAST),
        lambda x: x.repeat(1, 2, 1, 1).to(memory_format=LAST)[:, : x.shape[1]],
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:, :1].expand(x.shape),
    ]
    shapes = [((2, 4, 5, 6), (3, 4, 2, 2)), ((2, 1, 5, 6), (3, 1, 2, 2)), ((1, 4, 5, 1), (3, 4, 1, 1))]
    for (x, weight), first, second, batch in itertools.product(shapes, layouts, layouts, [..., 0]):
        tensors = first(integers(*x))[batch], second(integers(*weight))
        ours, theirs = ops.conv2d(*tensors, padding=1), functional.conv2d(*tensors, padding=1)
        assert torch.equal(ours, theirs)
        assert ours.stride()[-3:] == theirs.stride()[-3:], [(each.shape, each.stride()) for each in tensors]


def test_numpy_arrays_keep_their_layout():
    x, weight = integers(2, 4, 5, 6), integers(3, 4, 2, 2)
    for images in (x, x.contiguous(memory_format=LAST)):
        ours, theirs = (
            ops.conv2d(images.numpy(), weight.numpy(), None, [2, 1], "valid"),
            functional.conv2d(images, weight, None, [2, 1], "valid").numpy(),
        )
        np.testing.assert_array_equal(ours, theirs)
        assert ours.strides == theirs.strides


@DEVICES
def test_compiled_channels_last(device):
    torch.compiler.reset()
    compiled = torch.compile(ops.conv2d, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    weight = integers(8, 16, 3, 2, device=device).contiguous(memory_format=LAST)
    for shape in ((2, 16, 5, 6), (3, 16, 7, 9)):
        x = integers(*shape, device=device).contiguous(memory_format=LAST)
        found = assert_exact(x, weight, function=compiled, padding="same")
        assert all(each.is_contiguous(memory_format=LAST) for each in found)


def test_errors_give_shapes_as_the_caller_sees_them():
    x = integers(2, 4, 5, 6).contiguous(memory_format=LAST)
    with pytest.raises(ValueError, match=r"weight must have 4 input .* \(x: \[2, 4, 5, 6\], weight: \[3, 7, 1, 2\]\)"):
        ops.conv2d(x, integers(3, 7, 1, 2))


def test_an_image_that_is_all_padding():
    bias = integers(3)
    y, _, dweight, _ = results(ops.conv2d, torch.empty(2, 4, 0, 5), integers(3, 4, 2, 2), bias, padding=1)
    assert torch.equal(y, bias[:, None, None].expand(2, 3, 1, 6))
    assert not dweight.any()


@pytest.mark.parametrize("where", ["cpu", "sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("channels", "groups", "stride"), [(16, 1, 1), (3, 1, 2), (16, 16, 1), (32, 2, 2)])
def test_an_infinity_in_a_corner_reaches_only_the_taps_that_meet_it(channels, groups, stride, where):
    device = "cuda" if where == "cuda" else "cpu"
    x = torch.ones(1, channels, 7, 7, dtype=torch.bfloat16, device=device)
    x[0, 0, -1, -1] = torch.inf
    weight = torch.ones(16, channels // groups, 3, 3, dtype=x.dtype, device=device, requires_grad=True)
    with pt.simulate(where) if where == "sm_90a" else contextlib.nullcontext():
        y = ops.conv2d(x, weight, stride=stride, groups=groups)
        y.backward(torch.ones_like(y))
    expected = torch.full_like(weight, y.shape[-1] ** 2)
    expected[: 16 // groups, 0, -1, -1] = torch.inf
    assert torch.equal(weight.grad, expected)
