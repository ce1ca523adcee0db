"""`route`."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import allocate, allocate_outputs
from pantile.ops.routing import kernels
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

MOST_EXPERTS = 4096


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


def _shapes(logits: TensorSpec, bias: TensorSpec | None, *, k: int, scoring: str, **options: Any) -> Any:
    _checks.floating("route", logits=logits, bias=bias)
    _checks.not_scalar("route", logits=logits)
    _checks.shaped("route", logits.shape[-1:], "the experts of logits", bias=bias)
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"route: scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
    _check_choice(logits.shape[-1], k, options["groups"], options["top_groups"])
    results = [TensorSpec((*logits.shape[:-1], k), dtype) for dtype in (pt.float32, pt.int32)]
    return results, [logits, results[1]]


def _form(options: dict[str, Any]) -> dict[str, bool]:
    return {"sigmoid": options["scoring"] == "sigmoid", "renormalize": options["renormalize"]}


def _in_groups(x: Array, groups: int) -> Array:
    rows = x.flatten(0, -2)
    return rows.reshape(rows.shape[0], groups, rows.shape[1] // groups)


def _forward(logits: Array, bias: Array | None, *, save: bool, **options: Any) -> Any:
    weights, ids = allocate_outputs(_shapes, logits, bias, **options)
    groups = 1 if options["groups"] == options["top_groups"] else options["groups"]
    if ids.size:
        inputs = _in_groups(logits, groups), bias and _in_groups(bias, groups)[0], options["top_groups"] or 1
        out = weights.flatten(0, -2), ids.flatten(0, -2)
        kernels.choose_experts(*inputs, out=out, grouped=groups > 1, **_form(options))
    return [weights, ids], [logits, ids]


def _backward(grads: list[Any], residuals: list[Any], wanted: list[Any], **options: Any) -> Any:
    (dweights, _), (logits, ids), (dlogits,) = grads, residuals, allocate(wanted[:1])
    if dlogits is None or dweights is None or not ids.size:
        return [None, None]
    inputs = _in_groups(logits, 1), ids.flatten(0, -2), dweights.flatten(0, -2)
    kernels.choice_backward(*inputs, out=_in_groups(dlogits, 1), **_form(options))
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
