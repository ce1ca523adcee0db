"""Collectives on `torch.distributed` groups: kernels over peer memory within one host, and else the group's back end.

Every rank makes the same calls in the same order, one after another. A backward pass through one raises.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from pantile import ops
from pantile.distributed import groups, kernels, peers
from pantile.distributed.building import peer_zeros, simulate
from pantile.distributed.protocol import MOST_RANKS
from pantile.frameworks.torch.refusal import is_followed, refuse_tangents, refusing
from pantile.runtime.frameworks import Underivable

__all__ = [
    "Path",
    "all_gather",
    "all_reduce",
    "all_reduce_rms_norm",
    "configure",
    "path",
    "peer_zeros",
    "reduce_scatter",
    "simulate",
    "synchronize",
]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LONGEST_ROW = (1 << 23) - 1
_F = TypeVar("_F")


def _collective(*, in_place: bool = False) -> Callable[[_F], _F]:
    """Keeps a collective out of compiled graphs, and makes a backward pass through it raise."""

    def wrap(function: Any) -> Any:
        name, advice = function.__name__, "detach its inputs, or call it inside a torch.autograd.Function"
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            refuse_tangents(name, given)
            if not is_followed(given):
                return function(*args, **kwargs)

            def run() -> tuple[Any, ...]:
                with torch.no_grad():
                    results = function(*args, **kwargs)
                return results if isinstance(results, tuple) else (results,)

            named = signature.bind(*args, **kwargs).arguments
            results = refusing(Underivable(name, advice, [*named], [0] * in_place), [*named.values()], run)
            return results[0] if len(results) == 1 else results

        return torch.compiler.disable(call)  # type: ignore[no-untyped-call]

    return wrap


class Path(NamedTuple):
    """`algorithm` is "one-shot", "two-shot" or "back end"."""

    algorithm: str
    reason: str


def configure(group: Any = None, *, timeout: float | None = None, limit: int | None = None) -> None:
    """Changes a group's settings.

    Args:
        timeout: Seconds that a kernel waits for another rank, at first 300. A captured graph keeps what it had.
        limit: The most bytes of a message that the kernels take, at first 8 MiB. Each rank sets that much aside.
            It must be the same on all of them, and be set before the first collective on a GPU.
    """
    known = groups.find("configure", group)
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
        raise ValueError(f"configure: timeout must be above 0 and at most a million seconds, got {timeout!r}")
    if limit is not None and not (isinstance(limit, int) and 0 < limit <= 1 << 30 and limit % 256 == 0):
        raise ValueError(f"configure: limit must be a multiple of 256 bytes, up to 2^30, got {limit!r}")
    if limit not in (None, known.limit) and known.device is not None:
        raise ValueError("configure: limit cannot change after the group's first collective on a GPU")
    known.timeout, known.limit = timeout or known.timeout, limit or known.limit
    if known.peers is not None:
        known.peers.timeout = known.timeout


def _route(operation: str, x: Any, group: Any) -> tuple[groups.Group, str | None]:
    """The group, and why the call goes to its back end if it does."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
        raise TypeError(f"{operation}: x must be a dense PyTorch tensor, got {type(x).__name__}")
    known, ranks = groups.find(operation, group), dist.get_world_size(group)
    known.raise_failure()
    if not x.is_cuda:
        return known, f"x is on the {x.device.type.upper()}"
    if not 2 <= ranks <= MOST_RANKS:
        return known, f"the kernels take 2 to {MOST_RANKS} ranks, and the group has {ranks}"
    if torch.version.hip:
        return known, "peer memory is not mapped on AMD GPUs"
    if known.device is None:
        known.connect(group, x.device)
    if known.obstacle is None and x.device != known.device:
        raise ValueError(f"{operation}: x is on {x.device}, but the group's first collective was on {known.device}")
    if x.dtype not in _DTYPES:
        return known, f"x is {x.dtype}"
    size = peers.staged(operation, x.numel(), ranks) * x.element_size()
    return known, known.obstacle or (
        f"{size} bytes are over the limit of {known.limit}" if size > known.limit else None
    )


def path(x: torch.Tensor, group: Any = None, *, operation: str = "all_reduce") -> Path:
    """How a collective on x would run, and why. If it is the group's first call on a GPU, every rank must make it."""
    if operation not in kernels.KINDS:
        raise ValueError(f"path: operation must be one of {', '.join(kernels.KINDS)}, got {operation!r}")
    if reason := _route(operation, x, group)[1]:
        return Path("back end", f"{reason}, so {dist.get_backend(group)} takes it")
    ranks, size = dist.get_world_size(group), x.numel() * x.element_size()
    return Path(peers.algorithm(operation, size, ranks), f"{size} bytes among {ranks} ranks with peer access")


def synchronize(group: Any = None) -> None:
    """Waits for the GPU, and raises RuntimeError if one of the group's collectives has failed."""
    known = groups.find("synchronize", group)
    if known.device is not None:
        torch.cuda.synchronize(known.device)
    known.raise_failure()


def _launch(known: groups.Group, kind: str, x: Any, y: Any, norm: Any = None, row: int = 0, eps: float = 0.0) -> None:
    x, y, *norm = [None if each is None else each.detach().contiguous().view(-1) for each in (x, y, *(norm or ()))]
    aligned = all(each is None or each.data_ptr() % 16 == 0 for each in (x, y, *norm))
    assert known.peers is not None
    known.peers.launch(kind, x, y, norm or None, row, eps, aligned=aligned)


@_collective(in_place=True)
def all_reduce(x: torch.Tensor, group: Any = None) -> torch.Tensor:
    """Sums x over the ranks, in place, and returns it."""
    known, reason = _route("all_reduce", x, group)
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)) and x.numel():
        raise ValueError(f"all_reduce: x is written, so its elements must not overlap (strides {list(x.stride())})")
    dense = x.detach().contiguous()
    if reason:
        dist.all_reduce(dense, group=group)
        torch.autograd.graph.increment_version(dense)
    else:
        _launch(known, "all_reduce", None, dense)
    if not x.is_contiguous():
        x.detach().copy_(dense)
    return x


@_collective()
def all_reduce_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-6, group: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`ops.add_rms_norm` of the sum of x over the ranks, which is not written: `(normed, sum + residual)`."""
    name = "all_reduce_rms_norm"
    known, reason = _route(name, x, group)
    if x.dtype not in _DTYPES or x.ndim == 0 or x.shape[-1] > _LONGEST_ROW:
        raise ValueError(
            f"{name}: x must be 16- or 32-bit floats in rows shorter than 2^23, got {x.dtype} {[*x.shape]}"
        )
    for argument, given, shape, dtypes in (
        ("residual", residual, x.shape, [x.dtype]),
        ("weight", weight, x.shape[-1:], _DTYPES),
    ):
        fits = (
            isinstance(given, torch.Tensor)
            and (given.shape, given.device) == (shape, x.device)
            and given.dtype in dtypes
        )
        if not fits and (given is not None or argument == "residual"):
            raise ValueError(
                f"{name}: {argument} must be a tensor {[*shape]} to match x, which is {x.dtype} on {x.device}"
            )
    if not 0 <= eps < math.inf:
        raise ValueError(f"{name}: eps must be finite and not negative, got {eps}")
    if reason:
        results: Any = ops.add_rms_norm(all_reduce(x.clone(), group), residual, weight, eps)
        return results[0], results[1]
    normed, summed = x.new_empty(x.shape), x.new_empty(x.shape)
    _launch(known, name, x, normed, (residual, weight, summed), max(x.shape[-1], 1), float(eps))
    return normed, summed


@_collective()
def all_gather(x: torch.Tensor, group: Any = None) -> torch.Tensor:
    """Every rank's x, joined along the first dimension in the order of the ranks."""
    known, reason = _route("all_gather", x, group)
    y = x.new_empty(dist.get_world_size(group) * math.prod(x.shape[:1]), *x.shape[1:])
    if reason:
        dist.all_gather_into_tensor(y.view(-1), x.detach().contiguous().view(-1), group)
    else:
        _launch(known, "all_gather", x, y)
    return y


@_collective()
def reduce_scatter(x: torch.Tensor, group: Any = None) -> torch.Tensor:
    """This rank's equal part, along the first dimension, of the sum of x over the ranks."""
    (known, reason), ranks = _route("reduce_scatter", x, group), dist.get_world_size(group)
    if x.ndim == 0 or len(x) % ranks:
        raise ValueError(f"reduce_scatter: x must have a first dimension that {ranks} ranks divide, got {[*x.shape]}")
    y = x.new_empty(len(x) // ranks, *x.shape[1:])
    if reason:
        dist.reduce_scatter_tensor(y.view(-1), x.detach().contiguous().view(-1), group=group)
    else:
        _launch(known, "reduce_scatter", x, y)
    return y
