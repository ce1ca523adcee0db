"""Reads the gate of experts off the ATen operators that they run, since a loop over chosen experts has no graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pantile.integrations.experts import gates
from pantile.integrations.experts.readings import Unreadable

_GEMMS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_LIMITS = ("lt", "le", "gt", "ge", "clamp", "clamp_max")
_COPIES = frozenset(
    "_to_copy _unsafe_view alias clone detach expand permute reshape squeeze t transpose unsqueeze view".split()  # noqa: SIM905
)
# These are linear or constant, so they have no threshold that a probe could miss.
_PLUMBING = _GEMMS | _COPIES | frozenset(
    """add cat copy empty empty_like fill full gather index index_add index_copy index_put index_select masked_fill mul
    new_empty new_zeros repeat scatter scatter_add select slice split split_with_sizes stack sum unbind zero zeros
    zeros_like""".split()  # noqa: SIM905
)  # fmt: skip


class Tape(TorchDispatchMode):
    """Watches a call in which all tokens and all experts are alike, so that gate and up are known by their values.

    Attributes:
        objection: What it ran that `ops.moe` does not.
        dtypes: Those of the GEMMs.
    """

    def __init__(self, experts: int, **leaves: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.objection: str | None = None
        self.dtypes: set[torch.dtype] = set()
        self._experts, self._leaves = experts, leaves
        self._known: dict[int, tuple[torch.Tensor, Any]] = {}  # an entry keeps its tensor, and so its id
        self._met: set[str] = set()
        self._made: set[Any] = set()
        self._used: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    @property
    def knows_layout(self) -> bool:
        """Whether it met gate and up, as they were worked out from the weights."""
        return self._met == self._leaves.keys()

    def formula(self) -> Any:
        """The one expression that went on to the second GEMM, if all others are parts of it."""
        if len(self._used) != 1:
            return None
        (formula,) = self._used
        return formula if self._made <= set(gates.parts(formula)) else None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__.rstrip("_")
        if torch.Tag.nondeterministic_seeded in function.tags:  # before it moves the generator
            raise Unreadable(f"it calls {name}")
        result = function(*args, **kwargs or {})
        results = [each for each in (result if isinstance(result, list | tuple) else [result]) if torch.is_tensor(each)]
        given = [x for each in args for x in (each if isinstance(each, list) else [each]) if torch.is_tensor(x)]
        if self._is_idle_limit(name, args):
            self.objection = "it limits the tokens that an expert takes"
        elif any(each.is_floating_point() for each in (*given, *results)) and any(map(torch.numel, given or results)):
            self._follow(name, args, kwargs or {}, given, results)
        return result

    def _is_idle_limit(self, name: str, args: Any) -> bool:
        """Whether it cuts or compares at a count that a probe does not reach."""
        if name == "slice":
            return len(args) > 3 and args[0].shape[args[1]] < (args[3] or 0) < 2**62
        is_count = name in _LIMITS and not args[0].is_floating_point()
        return is_count and any(isinstance(each, int | float) and each > self._experts for each in args[1:])

    def _follow(self, name: str, args: Any, keywords: dict[str, Any], given: list[Any], results: list[Any]) -> None:
        known = [self._known[id(each)][1] for each in given if id(each) in self._known]
        formula = None
        if known and len(known) == len(given):
            operands = [
                self._known[id(x)][1] if torch.is_tensor(x) else float(x) if type(x) is int else x for x in args
            ]
            formula = known[0] if name in _COPIES else gates.expression(name, operands, keywords)
        if formula is not None:
            self._made.add(formula)
        elif name in _PLUMBING:
            self._used.update(known)
            self.dtypes.update(each.dtype for each in results if name in _GEMMS)
        else:
            self.objection = self.objection or f"it calls {name}"
        for each in results:
            self._known.pop(id(each), None)
            if (found := formula or self._leaf(each)) is not None:
                self._known[id(each)] = each, found

    def _leaf(self, x: torch.Tensor) -> str | None:
        for name, row in self._leaves.items():
            fits = x.dtype is row.dtype and x.numel() and x.shape[-1:] == row.shape
            if fits and torch.allclose(x, row.expand_as(x), atol=1e-5):
                self._met.add(name)
                return name
        return None
