"""`conv2d`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from pantile.ops import _checks
from pantile.ops._rows import allocate_outputs
from pantile.ops.convolution import launches
from pantile.ops.convolution.launches import Axes, Axis
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

Pair = int | Sequence[int]

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_REACH = 1 << 30  # positions are 32-bit integers


def _axes(taps: Sequence[int], stride: Any, padding: Any, mode: str | None, dilation: Any, **rest: Any) -> Axes:
    def axis(i: int) -> Axis:
        before = dilation[i] * (taps[i] - 1) // 2 if mode == "same" else padding[i]
        return Axis(stride[i], -before, dilation[i])

    return axis(0), axis(-1)  # an option has one number for both, or one for each


def _check_options(stride: Any, padding: Any, mode: str | None, dilation: Any, groups: int) -> None:
    for name, pair, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        if len(pair) not in (1, 2) or not all(least <= each < _REACH for each in pair):
            got = pair[0] if len(pair) == 1 else tuple(pair)
            raise ValueError(f"conv2d: {name} must be one or two integers from {least} to 2^30 - 1, got {got}")
    if mode not in (None, "same", "valid"):
        raise ValueError(f'conv2d: padding must be "same", "valid" or integers, got {mode!r}')
    if mode == "same" and max(stride) > 1:
        raise ValueError(f'conv2d: padding="same" needs a stride of 1, got {(stride[0], stride[-1])}')
    if groups < 1:
        raise ValueError(f"conv2d: groups must be at least 1, got {groups}")


def _shapes(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, *, channels_last: bool, **options: Any) -> Any:
    _checks.floating("conv2d", x=x, weight=weight, bias=bias)
    _checks.same_dtype("conv2d", x=x, weight=weight)
    _check_options(**options)
    if x.ndim not in (3, 4):
        raise ValueError(f"conv2d: x must have shape [N, C, H, W] or [C, H, W], got {list(x.shape)}")
    _checks.rank("conv2d", "[O, C / groups, R, S]", weight=weight)
    given, taps = ([each.shape[i] for i in _TO_FIRST] if channels_last else list(each.shape) for each in (x, weight))
    (*batch, channels, height, width), outputs, groups = given, taps[0], options["groups"]

    def refusal(problem: str) -> ValueError:
        return ValueError(f"conv2d: {problem} (x: {given}, weight: {taps})")

    if channels % groups or outputs % groups:
        raise refusal(f"groups must divide the {channels} input and {outputs} output channels, got {groups}")
    if taps[1] * groups != channels:
        raise refusal(f"weight must have {channels // groups} input channels to match x, got {taps[1]}")
    if taps[2] == 0 or taps[3] == 0:
        raise refusal("weight must have at least one row and one column")
    _checks.shaped("conv2d", (outputs,), "the output channels of weight", bias=bias)
    rows, columns = _axes(taps[2:], **options)
    reach = rows.reach(taps[2]), columns.reach(taps[3])
    zeros = (reach[0] - 1, reach[1] - 1) if options["mode"] == "same" else (-2 * rows.start, -2 * columns.start)
    padded = height + zeros[0], width + zeros[1]
    if padded[0] < reach[0] or padded[1] < reach[1]:
        raise refusal(f"weight spans {reach[0]} x {reach[1]}, and x with its padding only {padded[0]} x {padded[1]}")
    size = (padded[0] - reach[0]) // rows.stride + 1, (padded[1] - reach[1]) // columns.stride + 1
    shape = (*batch, *size, outputs) if channels_last else (*batch, outputs, *size)
    return [TensorSpec(shape, x.dtype)], [x, weight]


def _inside(x: Array, channels_last: bool) -> Array:
    """A view with the channels last, and with a batch."""
    return x if channels_last else (x[None] if x.ndim == 3 else x).permute(_TO_LAST)


def _forward(x: Array, weight: Array, bias: Array | None, *, save: bool, **options: Any) -> Any:
    (y,) = allocate_outputs(_shapes, x, weight, bias, **options)
    images, filters, into = (_inside(each, options["channels_last"]) for each in (x, weight, y))
    result = into if into.is_contiguous else host.empty(into.shape, into.dtype)
    launches.forward(images, filters, bias, result, _axes(filters.shape[1:3], **options), options["groups"])
    if result is not into:
        host.copy(result, into)
    return [y], [x, weight]


def _backward(grads: list[Any], residuals: list[Any], wanted: Specs, **options: Any) -> Any:
    groups, channels_last = options["groups"], options["channels_last"]
    dy, x, weight = (_inside(each, channels_last) for each in (*grads, *residuals))
    axes, dy = _axes(weight.shape[1:3], **options), launches.gradient_view(dy, weight, groups)

    def outside(gradient: Array, spec: TensorSpec) -> Array:
        return (gradient if channels_last else gradient.permute(_TO_FIRST)).contiguous().reshape(spec.shape)

    return [
        wanted[0] and outside(launches.input_gradient(dy, weight, x.shape, axes, groups), wanted[0]),
        wanted[1] and outside(launches.weight_gradient(x, dy, weight, axes, groups), wanted[1]),
        wanted[2] and launches.bias_gradient(dy, weight, wanted[2].dtype, groups),
    ]


_CONV2D = host.Operator(
    "conv2d",
    "x weight bias?",
    {"stride": tuple, "padding": tuple, "mode": str | None, "dilation": tuple, "groups": int, "channels_last": bool},
    _shapes,
    _forward,
    _backward,
    autocast=True,
)


def is_channels_last(x: Any) -> bool:
    """Whether PyTorch takes a tensor's strides to ask for a channels-last result."""
    if getattr(x, "ndim", 0) != 4 or not (hasattr(x, "stride") or hasattr(x, "strides")):
        return False
    (b, c, h, w), (image, channel, row, column) = x.shape, x.stride() if hasattr(x, "stride") else x.strides
    nested = channel > 0 and column >= channel * c and row >= column * w and image >= row * h
    return bool(nested and row * h != channel and b > 0 and c > 0 and h > 0 and w > 0)


def _permuted(x: Any, order: tuple[int, ...]) -> Any:
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)


def _tuple(pair: Any) -> Any:
    return (pair,) if isinstance(pair, numbers.Integral) else tuple(pair) if isinstance(pair, list) else pair


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Any:
    """The convolution of `torch.nn.functional.conv2d`, with shape `[N, O, P, Q]` and the dtype of x.

    The result is channels last if x or weight is, and otherwise contiguous.

    Args:
        x: `[N, C, H, W]`, or `[C, H, W]`, for which the result has no N.
        weight: `[O, C / groups, R, S]`, of the same dtype.
        bias: `[O]`, of any floating dtype.
        stride: One integer, or one for rows and one for columns. So are `padding` and `dilation`.
        padding: Zeros on both sides. "valid" is none; "same" keeps the size, with any odd one at the end.
        groups: A divisor of C and O.
    """
    zeros, mode = ((0,), padding) if isinstance(padding, str) else (_tuple(padding), None)
    options = _tuple(stride), zeros, mode, _tuple(dilation), groups
    rank = getattr(x, "ndim", 0)
    if rank == 3 and is_channels_last(weight):
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    if rank == 4 == getattr(weight, "ndim", 0) and (is_channels_last(x) or is_channels_last(weight)):
        # An operator's result is contiguous, so this one takes and gives views with the channels last.
        return _permuted(_CONV2D(_permuted(x, _TO_LAST), _permuted(weight, _TO_LAST), bias, *options, True), _TO_FIRST)
    return _CONV2D(x, weight, bias, *options, False)
