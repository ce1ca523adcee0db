"""References, test cases and benchmarks of the losses."""

from __future__ import annotations

import math
from functools import partial
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal, Worked, filled, quack, torch_peers
from pantile.ops._shapes import long_rows
from pantile.ops.losses import cross_entropy, linear_cross_entropy, peers


def _reduced(losses: Any, kept: Any, reduction: str) -> Any:
    if reduction == "none":
        return losses
    return losses.sum() / (max(int(kept.sum()), 1) if reduction == "mean" else 1)


def reference(logits: Any, target: Any, ignore_index: int = -100, reduction: str = "mean", **options: Any) -> Any:
    if softcap := options.get("softcap"):
        logits = softcap * np.tanh(logits / softcap)
    shifted = logits - logits.max(-1, keepdims=True, initial=-math.inf)
    surprise = np.log(np.exp(shifted).sum(-1, keepdims=True)) - shifted
    losses = np.where(np.arange(logits.shape[-1]) == target[..., None], surprise, 0).sum(-1)
    if label_smoothing := options.get("label_smoothing"):
        losses = (1 - label_smoothing) * losses + label_smoothing * surprise.mean(-1)
    kept = target != ignore_index
    return _reduced(np.where(kept, losses, 0), kept, reduction)


def linear_reference(x: Any, weight: Any, target: Any, **options: Any) -> Any:
    return reference(x @ weight.T, target, **options)


def baseline(logits: Any, target: Any, reduction: str = "mean", softcap: float | None = None, **options: Any) -> Any:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    rows, kept = logits.reshape(target.numel(), logits.shape[-1]), target != options.get("ignore_index", -100)
    if not rows.numel():
        return _reduced(logits.sum(-1), kept, reduction)
    losses = torch.nn.functional.cross_entropy(rows, target.flatten().long(), reduction="none", **options)
    return _reduced(losses.reshape(target.shape), kept, reduction)


def linear_baseline(x: Any, weight: Any, target: Any, reduction: str = "mean", **options: Any) -> Any:
    """In float64 the largest cases' logits would not fit, so there they are made a chunk at a time."""
    from torch.utils.checkpoint import checkpoint

    def losses(x: Any, target: Any) -> Any:
        return baseline(x @ weight.T, target, "none", **options)

    if x.dtype == torch.float64 and target.numel() * len(weight) > 1 << 28:
        pairs = zip(x.split(1024), target.split(1024), strict=True)
        found = torch.cat([checkpoint(losses, *pair, use_reentrant=False) for pair in pairs])
    else:
        found = losses(x, target)
    return _reduced(found, target != options.get("ignore_index", -100), reduction)


def _target(shape: tuple[int, ...], classes: int, dtype: pt.DType, ignored: int, ignore_index: int) -> Input:
    """About one row in `ignored` is, or none for 0."""

    def edit(target: Any) -> None:
        dropped = (target >> 20) % ignored == 0 if ignored else target != target
        target %= max(classes, 1)
        target[dropped | (classes == 0)] = ignore_index

    return Input(shape, dtype, edit=edit)


def _case(
    *shape: int,
    hidden: int | None = None,
    label: str = "",
    logits: Input | None = None,
    index: pt.DType = pt.int64,
    ignored: int = 5,
    spread: float = 2.0,
    dtype: pt.DType = pt.bfloat16,
    quick: bool = False,
    **options: Any,
) -> Case:
    """With `hidden`, a case of `linear_cross_entropy` whose logits have this shape."""
    leading, classes = shape[:-1], shape[-1]
    if hidden is None:
        sizes, inputs = shape, {"logits": logits or Input(shape, scale=spread)}
    else:
        sizes = (*leading, hidden, classes)
        inputs = {
            "x": Input((*leading, hidden)),
            "weight": Input((classes, hidden), scale=spread / max(hidden, 1) ** 0.5),
        }
    target = _target(leading, classes, index, ignored, options.get("ignore_index", -100))
    name = " x ".join(map(str, sizes)) + label + "".join(f", {key} {value}" for key, value in options.items())
    return Case(name, {**inputs, "target": target}, options, dtype, quick)


def _masked(*shape: int) -> Case:
    """Whole parts of the rows are -inf, and so are some targets' logits."""

    def edit(logits: Any) -> None:
        logits[:, : shape[-1] // 2] = -math.inf

    return _case(*shape, label=", masked", logits=Input(shape, edit=edit), reduction="none")


def _linear_shaped(rows: int, columns: int) -> Case:
    """Equal rows of weight leave x a gradient that is all rounding error, unless each term of it is exact, as here."""
    return _case(rows, 64, hidden=columns, reduction="sum")


def _refusals(hidden: int | None) -> list[Refusal]:
    good = _case(4, 8, hidden=hidden)
    options = {"reduction": "average", "label_smoothing": 1.5, "softcap": 0.0, "ignore_index": 2**63}
    tensors = {"target": Input((3,), pt.int64), **({} if hidden is None else {"weight": Input((8, hidden + 1))})}
    return [
        *(good.refused(key, f"{key} {value}", **{key: value}) for key, value in options.items()),
        *(good.refused(key, f"a misshapen {key}", **{key: x}) for key, x in tensors.items()),
        good.refused("target", "probabilities as the target", target=(4,)),
    ]


def _timed(rows: int, classes: int, backward: bool = True, quick: bool = False) -> Benchmark:
    flops, moved = (9, 6) if backward else (4, 2)
    able = "PyTorch", "torch.compile", "Liger", "QuACK"
    return _case(rows, classes, ignored=0).timed(flops, moved, backward, quick=quick, peers=able)


def _drawn(random: Random) -> Benchmark:
    case = _case(*long_rows(random), ignored=0, reduction="sum")
    return case.timed(9, 4, backward=True, root=True, peers=("QuACK", "QuACK in one pass"))


def _linear_timed(rows: int, hidden: int, classes: int, backward: bool = True, quick: bool = False) -> Benchmark:
    """Logits are small: tensor cores truncate long sums, which a mean shows if PyTorch's errors happen to cancel."""
    flops, moved = (6 if backward else 2) * rows * hidden * classes, (4 if backward else 2) * (rows + classes) * hidden
    case = _case(rows, classes, hidden=hidden, ignored=0, spread=0.5)
    return Benchmark(case, flops, moved, backward, group="linear losses", bound="compute", quick=quick)


ENTRIES = [
    Entry(
        cross_entropy,
        reference,
        baseline,
        shaped=partial(_case, reduction="none"),
        cases=[
            _case(7, 5000, quick=True),
            _case(2, 5, 2100, label_smoothing=0.1, softcap=3.0, reduction="none", quick=True),
            _case(40, 100, dtype=pt.float32, index=pt.int32, ignore_index=3, reduction="sum"),
            _case(5, 4200, dtype=pt.float16, label_smoothing=1.0),
            _case(4200, 3),
            _case(50),
            _case(6, 40, label=", all ignored", ignored=1),
            _case(3, 4, 5, 64, label=", permuted", logits=Input((3, 4, 5, 64), order=(1, 0, 2, 3)), reduction="none"),
            _case(2, 70, 200, label=", classes second", logits=Input((2, 70, 200), order=(0, 2, 1))),
            _case(9, 2200, logits=Input((9, 2200), mean=1e4, scale=3), dtype=pt.float32, label_smoothing=0.2),
            _masked(8, 4200),
        ],
        large_cases=[
            _case(300, 128256, quick=True),
            _case(4, 100, 50257, dtype=pt.float32, label_smoothing=0.1, reduction="none"),
            _case(200, 256000, softcap=30.0),
            _case(300, 50257, label_smoothing=0.1, reduction="sum"),
            _case(30000, 1000, dtype=pt.float16, reduction="sum"),
            _case(3, 2_000_000),
            _masked(64, 32000),
        ],
        refusals=_refusals(None),
        benchmarks=[_timed(4096, 128256, quick=True), _timed(4096, 128256, backward=False), _timed(16384, 32000)],
        peers={
            **torch_peers(peers.plain),
            "Liger": peers.liger,
            "QuACK": quack("cross_entropy:cross_entropy", lambda loss, logits, **rest: loss(logits, **rest)),
            "QuACK in one pass": peers.quack_one_pass,
        },
        sweeps={"long-rows": _drawn},
        nothing=[Worked(_case(6, 40, label=", ignored -inf", logits=filled((6, 40), -math.inf), ignored=1), (0.0,))],
    ),
    Entry(
        linear_cross_entropy,
        linear_reference,
        linear_baseline,
        shaped=_linear_shaped,
        tile=(128, 64),
        cases=[
            _case(70, 600, hidden=72, quick=True),
            _case(2, 9, 300, hidden=40, label_smoothing=0.1, softcap=3.0, reduction="none", quick=True),
            _case(140, 257, hidden=33, dtype=pt.float16, index=pt.int32, ignore_index=3, reduction="sum"),
            _case(30, 150, hidden=24, dtype=pt.float32, label_smoothing=0.2),
            _case(260, 520, hidden=64, softcap=3.0),
            _case(50, hidden=16),
            _case(6, 40, hidden=16, label=", all ignored", ignored=1),
            _case(6, 0, hidden=16),
        ],
        large_cases=[
            _case(2300, 128256, hidden=512, quick=True),
            _case(2100, 256000, hidden=256, softcap=30.0, label_smoothing=0.1),
            _case(4, 500, 50257, hidden=768, dtype=pt.float16, reduction="sum"),
            _case(1700, 151936, hidden=896, reduction="none"),
            _case(1100, 128256, hidden=64, dtype=pt.float32),
            _case(16, 32000, hidden=4096),
        ],
        refusals=_refusals(16),
        benchmarks=[
            _linear_timed(4096, 4096, 128256, quick=True),
            _linear_timed(4096, 4096, 128256, backward=False),
            _linear_timed(16384, 4096, 128256),
            _linear_timed(4096, 2048, 151936),
        ],
        peers={"torch.compile in chunks": peers.compiled_chunks, "Liger": peers.liger_linear},
        program_per_row=True,
        nothing=[Worked(_case(6, classes, hidden=16, ignored=1), (0.0,)) for classes in (0, 40)],
    ),
]
