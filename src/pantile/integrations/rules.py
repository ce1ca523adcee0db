"""The rules of `patch`, in the order in which they are asked."""

from __future__ import annotations

import functools

from pantile.integrations import attention, body, convolutions, delta_net, experts, gated_norms, loss, mamba, rotary
from pantile.integrations.experts import dense
from pantile.integrations.fusions import sdpa
from pantile.integrations.matches import FunctionRule, Rule
from pantile.integrations.sparse import indexers
from pantile.integrations.sparse import rules as sparse


def module_rules(skip_logits: bool) -> tuple[Rule, ...]:
    """A module that none of these takes, and that calls none of the known functions, goes to `fusions.rule`."""
    return (
        sparse.rule,
        indexers.rule,
        attention.rule,
        body.rule,
        # Losses.
        functools.partial(loss.rule, skip_logits=skip_logits),
        # Experts.
        experts.rule,
        dense.rule,
        # Recurrent mixers.
        gated_norms.rule,
    )


FUNCTION_RULES: tuple[FunctionRule, ...] = (
    sdpa.rule,
    attention.packing_rule,
    sparse.mask_rule,
    mamba.rule,
    delta_net.rule,
    convolutions.rule,
    rotary.rule,
)
"""A module with no rule of its own is reported with the operator of the first that matches."""
