"""`route`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import allocate
from pantile.ops.routing import kernels
from pantile.ops.routing.schedules import MOST_EXPERTS
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


def _check_choice(experts: int, k: int, groups: int | None, top_groups: int | None) -> None:
    if experts > MOST_EXPERTS:
        raise ValueError(f"route: logits must have at most {MOST_EXPERTS} experts, got {experts}")
    if (groups is None) != (top_groups is None):
        raise ValueError(f"route: groups and top_groups must be given together, got {groups} and {top_groups}")
    if groups is not None and top_groups is not None:
        if groups < 1 or experts % groups:
            raise ValueError(f"route: groups must be positive and divide the {experts} experts, got {groups}")
        if not 1 <= top_groups <= groups:
            raise ValueError(f"route: top_groups must be from 1 to {groups}, got {top_groups}")
        experts = experts // groups * top_groups
    if not 0 <= k <= experts:
        raise ValueError(f"route: k must be from 0 to {experts}, the experts that a token can choose from, got {k}")


def _results(logits: TensorSpec | Array, k: int) -> list[TensorSpec]:
    return [TensorSpec((*logits.shape[:-1], k), dtype) for dtype in (pt.float32, pt.int32)]


def _shapes(logits: TensorSpec, bias: TensorSpec | None, *, k: int, scoring: str, **options: Any) -> Any:
    _checks.floating("route", logits=logits, bias=bias)
    _checks.not_scalar("route", logits=logits)
    _checks.shaped("route", logits.shape[-1:], "the experts of logits", bias=bias)
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"route: scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
    _check_choice(logits.shape[-1], k, options["groups"], options["top_groups"])
    results = _results(logits, k)
    return results, [logits, results[1]]


def _in_groups(x: Array, groups: int) -> Array:
    rows = x.flatten(0, -2)
    return rows.reshape(rows.shape[0], groups, rows.shape[1] // groups)


def _forward(logits: Array, bias: Array | None, *, k: int, scoring: str, renormalize: bool, **options: Any) -> Any:
    weights, ids = results = [host.empty(spec.shape, spec.dtype) for spec in _results(logits, k)]
    groups = 1 if options["groups"] == options["top_groups"] else options["groups"]
    if ids.size:
        kernels.choose_experts(
            _in_groups(logits, groups),
            bias and _in_groups(bias, groups)[0],
            options["top_groups"] or 1,
            out=(weights.flatten(0, -2), ids.flatten(0, -2)),
            sigmoid=scoring == "sigmoid",
            renormalize=renormalize,
            grouped=groups > 1,
        )
    return results, [logits, ids]


def _backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[Any], **options: Any) -> Any:
    (dweights, _), (logits, ids), (dlogits,) = grads, residuals, allocate(wanted[:1])
    if dlogits is None or dweights is None or not ids.size:
        return [None, None]
    kernels.choice_backward(
        _in_groups(logits, 1),
        ids.flatten(0, -2),
        dweights.flatten(0, -2),
        out=_in_groups(dlogits, 1),
        sigmoid=options["scoring"] == "sigmoid",
        renormalize=options["renormalize"],
    )
    return [dlogits, None]


_OPTIONS = {"k": int, "scoring": str, "renormalize": bool, "groups": int | None, "top_groups": int | None}
_ROUTE = host.Operator("route", "logits bias?", _OPTIONS, _shapes, _forward, _backward)


def route(
    logits: Any,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Any = None,
    groups: int | None = None,
    top_groups: int | None = None,
) -> Any:
    """Chooses k different experts for each token: `(weights, ids)`, float32 and int32 `[..., k]`, the best first.

    Ties go to the lower id, and NaN counts as the greatest.

    Args:
        logits: `[..., E]`, with E up to 4,096.
        k: How many to choose.
        scoring: "softmax" or "sigmoid": what turns logits into scores. The weights are the chosen scores.
        renormalize: Whether a token's weights are divided by their sum.
        bias: `[E]`, added to the scores for the choice alone. Its gradient is zero.
        groups: Into how many equal runs the experts are divided.
        top_groups: A token chooses within this many of them: those with the best score, or with `bias` the best
            sum of two.
    """
    return _ROUTE(logits, bias, k, scoring, renormalize, groups, top_groups)
