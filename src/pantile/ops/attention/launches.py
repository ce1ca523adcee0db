"""The host code of `attention`. Kernels see `[B, H, S, D]` or `[H, T, D]` views of its tensors."""

from __future__ import annotations

import dis
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pantile as pt
from pantile.ops import _fitting, _tpu, reductions
from pantile.ops._rows import allocate, cdiv, power_of_two, with_aligned_rows
from pantile.ops.attention import backward as gradient_kernels
from pantile.ops.attention import grids, lists, schedules
from pantile.ops.attention.arguments import FP8, Tensors, results
from pantile.ops.attention.backward import Statistics
from pantile.ops.attention.forward import Saved, Scales, attention, begin_varlen, fill_unused
from pantile.ops.attention.operands import Inputs, Kernels
from pantile.ops.attention.walk import Options, divide_options
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array, Specs, TensorSpec

_INTERPRETED_TILE = 512
_TINY = 64  # rows in all, up to which a single row's rounding can decide the error of the gradients


def _by_heads(x: Array) -> Array:
    return x.transpose(-3, -2)


def _operand(x: Array, dtype: pt.DType | None = None) -> Array:
    return _by_heads(with_aligned_rows(x, dtype))


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple) else [value]


def _reads(function: pt.Function | None, position: int) -> bool:
    """Whether a function may use one of its positional arguments."""
    if function is None:
        return False
    code = getattr(function.__wrapped__, "__code__", None)
    if not inspect.isfunction(function.__wrapped__) or code is None:
        return True
    if position >= code.co_argcount or code.co_varnames[position] in code.co_cellvars:
        return True
    name = code.co_varnames[position]
    named = (step.argval for step in dis.get_instructions(code) if step.opcode in dis.haslocal)
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in named)


class Problem:
    """One call, in the form that the kernels take."""

    def __init__(self, given: Tensors, score_mod: Any, mask_mod: Any, **scoring: Any) -> None:
        q, k, v = given[:3]
        self.given, self.functions = given, {"score_mod": score_mod, "mask_mod": mask_mod}
        self.starts = given.cu_seqlens_q, given.cu_seqlens_k
        self.varlen = given.cu_seqlens_q is not None
        self.scores = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
        self.is_empty = 0 in self.scores or given.sequences == 0
        self.mask = given.mask and given.mask.expand(self.scores)
        self.boolean = self.mask if self.mask is not None and self.mask.dtype is pt.bool_ else None
        self.is_sparse = self.boolean is not None or mask_mod is not None
        self.slopes = self.per_head(given.alibi_slopes, q)
        self.seed = given.seed.reshape(()) if scoring["dropout_p"] else None
        additive = self.mask is not None and self.mask.dtype is not pt.bool_
        natural = bool(additive or score_mod or self.slopes or v.dtype is pt.float32 or self.is_empty)
        self.options, self.numbers = divide_options(scoring, q.shape[-1], natural)
        self.precision = host.precision(q.dtype)
        if not self.is_empty:
            # Weights in 8 bits would break the accuracy rule, so their GEMM with v is made in 16.
            wide = pt.bfloat16 if q.dtype in FP8 else None
            target = host.target()
            native = target is None or any(each.dtypes == (q.dtype, k.dtype) for each in target.mma)
            narrow = wide if q.shape[-1] % 16 or not native else None
            self.operands = _operand(q, narrow), _operand(k, narrow), _operand(v, wide)

    def per_head(self, x: Array | None, like: Array) -> Array | None:
        return x and x.expand(self.given.sequences, like.shape[-2])

    def arrangement(self) -> dict[str, Any]:
        """The forward pass may pack the heads that share keys, if no option tells them apart, and split the keys."""
        given, target = self.given, host.target()
        if target and target.has_async_mma and not (self.varlen or self.is_sparse or self.functions["score_mod"]):
            alike = not (self.mask or self.slopes or self.seed or given.q_scale) and given.v.dtype is not pt.float32
            group = given.q.shape[-2] // given.k.shape[-2] if alike else 1
            return grids.arrangement(self.scores, group, given.v.shape[-1], target)
        return {}

    def launch(self, kernels: Kernels, *more: Any, out: Any, **constants: Any) -> None:
        """Calls one of the main kernels, after listing its tiles if a mask may hide some."""
        boolean, sparse = self.boolean, self.is_sparse

        def launch(tile: tuple[int, int] | None) -> None:
            options = self.options if tile is None else self.options._replace(rows=tile[0], columns=tile[1])
            kinds, tiles = self._list(boolean, options, kernels.by_keys) if sparse else (None, None)
            x = Inputs(*self.operands, *self.starts, kinds, tiles, self.slopes, self.mask, self.seed)
            kernel = kernels.varlen if self.varlen else kernels.dense
            kernel(
                x,
                *more,
                self.numbers,
                out=out,
                options=options,
                precision=self.precision,
                **self.functions,
                **constants,
            )

        if not sparse and host.target() is not None:
            return launch(None)
        q, _, v = self.operands
        settings = kernels, self.options, self.precision, q.shape[-1], v.shape[-1], *self.functions.values()
        like = *settings, *self.operands, *self.starts, self.slopes, self.mask, *_leaves((more, out))
        return launch(_fitting.first_fitting_launch(self._tiles(kernels), launch, like)[0])

    def _tiles(self, kernels: Kernels) -> Iterator[tuple[int, int]]:
        """The tiles of scores that a kernel may take if the host code must fix one, best first."""
        target, (q, _, v) = host.target(), self.operands
        if target is None:  # NumPy computes the padding too, so the interpreter's tiles must not dwarf the tensors
            m, n = (min(max(power_of_two(size), 64), _INTERPRETED_TILE) for size in self.scores[-2:])
            yield (n, m) if kernels.by_keys else (m, n)
        elif _tpu.is_tpu(target):
            yield schedules.TPU_TILE, schedules.TPU_TILE
        else:
            tensors = {"q": q, "v": v, "mask": self.mask, "seed": self.seed}
            dtypes = {"tiles": pt.int32} | {name: x.dtype for name, x in tensors.items() if x is not None}
            sizes, constants = {"d": q.shape[-1], "e": v.shape[-1]}, {"options": self.options, **self.functions}
            candidates = kernels.candidates(pt.Call(sizes, dtypes, {}, {}, constants, target))
            yield from dict.fromkeys(schedules.owned_and_stepped(each, kernels.by_keys) for each in candidates)

    def _list(self, mask: Array | None, options: Options, by_keys: bool) -> tuple[Array, Array]:
        """The kind of each tile, and each row's list of tiles. Sequences and heads share them where they can."""
        assert options.rows and options.columns
        (*leading, m, n), mask_mod = self.scores, self.functions["mask_mod"]
        own, other = (n, m) if by_keys else (m, n)
        rows = cdiv(own, options.rows) + self.varlen * self.given.sequences
        columns = cdiv(other, 4 * options.columns) * 4
        varies = [_reads(mask_mod, axis) or bool(mask and mask.strides[axis]) for axis in (0, 1)][self.varlen :]
        distinct = [size if differs else 1 for size, differs in zip(leading, varies, strict=True)]
        kinds = host.zeros((*distinct, rows, columns), pt.int32)
        tiles = host.empty((*distinct, rows, columns + lists.LEAD), pt.int32)
        mask = mask and mask[tuple(slice(size) for size in distinct)]
        extent = kinds[..., :1, :1].expand(*distinct, m, n)
        constants = {"options": options, "mask_mod": mask_mod, "by_keys": by_keys}
        window = self.numbers.left, self.numbers.right
        lists.CLASSIFY[self.varlen](extent, *self.starts, mask, *window, out=kinds, **constants)
        listing = lists.list_tiles_in_turn if _tpu.on_tpu() else lists.list_tiles
        listing(kinds.flatten(0, -2), out=tiles.flatten(0, -2))
        return kinds.expand(*leading, rows, columns), tiles.expand(*leading, *tiles.shape[-2:])


def forward(*arrays: Array | None, save: bool, return_lse: bool, **options: Any) -> Any:
    given = Tensors(*arrays)
    problem, q, k = Problem(given, **options), given.q, given.k
    needed = True, return_lse, save and problem.options.dropout, save
    specs = zip(results(given, options["dropout_p"]), needed, strict=True)
    y, lse, unboosted, statistics = allocate([spec if is_needed else None for spec, is_needed in specs])
    row_max, row_sum = (statistics and statistics[..., each, :] for each in (0, 1))
    outputs = _by_heads(y), unboosted and _by_heads(unboosted)
    blanks = [(outputs[0] if problem.is_empty else None, 0.0), (outputs[1], 0.0)]
    if problem.varlen:
        begin_varlen(*problem.starts, outputs[0], k.shape[0])
    if not problem.is_empty:
        scales = problem.per_head(given.q_scale, q), *(problem.per_head(x, k) for x in (given.k_scale, given.v_scale))
        out = outputs[0], lse, Saved(row_max, row_sum, outputs[1])
        problem.launch(attention, given.sinks, Scales(*scales), out=out, **problem.arrangement())
    if problem.is_empty and given.sinks is not None:  # each row has its sink alone
        for level in filter(None, (lse, row_max)):
            host.copy(given.sinks[:, None], out=level)
        blanks.append((row_sum and row_sum[..., None], 1.0))
    else:
        blanks += [(lse and lse[..., None], -math.inf), (statistics and statistics[..., None], 0.0)]
    for x, value in blanks if problem.is_empty or problem.varlen else ():
        if x is not None:
            fill_unused(None if problem.is_empty else given.cu_seqlens_q, x, value)
    return [y, lse] if return_lse else [y], [*arrays, unboosted or y, statistics]


def _head_sums(rows: Array | None, starts: Array | None, spec: TensorSpec) -> Array | None:
    """The gradient of a value for each head, from each token's term."""
    if rows is None:
        return None
    if starts is not None:
        return reductions.sum_to(gradient_kernels.sequence_sums(starts, rows), spec)
    return reductions.sum_to(reductions.sum_into(rows, -1, host.empty(rows.shape[:-1], pt.float32)), spec)


def backward(
    grads: Sequence[Any], residuals: Sequence[Any], specs: Specs, *, deterministic: bool, **options: Any
) -> Any:
    *arrays, y, statistics = residuals
    row_max, row_sum = statistics[..., 0, :], statistics[..., 1, :]
    given, wanted = Tensors(*arrays), Tensors(*specs)
    if given.q.dtype in FP8:
        raise TypeError(f"attention: q is {given.q.dtype}, and FP8 inputs have no gradients")
    problem, rows = Problem(given, **options), row_max.shape
    found: dict[str, Array | None] = dict.fromkeys(Tensors._fields)
    if row_max.size == 0:
        return list(found.values())

    dy = _operand(grads[0] or host.zeros(y.shape, y.dtype))
    dlse = grads[1] if options["return_lse"] else None
    # The weight of a row's only key is 1 whatever its score. Computing that gradient would give noise, and not 0.
    single = problem.scores[-1] == 1 or problem.numbers.left == problem.numbers.right == 0
    if single and given.sinks is None and dlse is None:
        wanted = wanted._replace(q=None, k=None, alibi_slopes=None, mask=None)
    head = max(given.q.shape[-1], given.v.shape[-1])
    apart = deterministic or schedules.sums_dq_apart(problem.scores[-2], head, problem.options, host.target())
    summed = wanted.q is not None and not (apart or problem.is_empty or _tpu.on_tpu())  # it takes atomics
    dsinks = wanted.sinks and padded(rows, pt.float32)
    dq_sum = padded((*rows, given.q.shape[-1]), pt.float32) if summed else None
    sinks = dsinks and given.sinks[:, None].expand(rows)
    refined = y.dtype is pt.float32 or row_max.size <= _TINY
    far = (None, None) if refined else (padded(rows, pt.float32), host.empty((*rows[:-1], 1), pt.int32))
    stats = Statistics(padded(rows, pt.float32), padded(rows, pt.float32), None, *far)
    unit = problem.options.unit(problem.numbers.scale, problem.numbers.softcap)
    inputs = _by_heads(y), dy, row_max, row_sum, dlse, sinks, unit, problem.numbers.boost
    gradient_kernels.attention_prepare(*inputs, out=(stats, dsinks, dq_sum))
    found["sinks"] = _head_sums(dsinks, given.cu_seqlens_q, wanted.sinks)
    if problem.is_empty:
        return list(found.values())

    if refined:
        stats = stats._replace(norms=padded(rows, pt.float32))
        sums = stats.deltas, stats.norms
        problem.launch(gradient_kernels.attention_refine, dy, stats.levels, dlse, given.sinks, out=sums)
    if summed or wanted.k or wanted.v or wanted.alibi_slopes or wanted.mask or host.is_learning(options["score_mod"]):
        dk, dv = allocate((given.k, given.v))
        found["k"], found["v"] = wanted.k and dk, dv
        dslopes = wanted.alibi_slopes and padded((*rows[:-1], problem.scores[-1]), pt.float32)
        dmask = wanted.mask and host.zeros(problem.scores, pt.float32)
        out = _by_heads(dk), _by_heads(dv), dslopes, dmask
        problem.launch(gradient_kernels.attention_backward, dy, stats, dq_sum, out=out)
        for x in out[:2] if problem.varlen else ():
            fill_unused(given.cu_seqlens_k, x, 0.0)
        found["alibi_slopes"] = _head_sums(dslopes, given.cu_seqlens_k, wanted.alibi_slopes)
        found["mask"] = dmask and reductions.sum_to(dmask, wanted.mask)
    if wanted.q:
        found["q"] = dq = host.empty(given.q.shape, given.q.dtype)
        if summed:
            gradient_kernels.attention_finish(dq_sum, problem.numbers.scale, out=_by_heads(dq))
        else:
            problem.launch(gradient_kernels.attention_backward_queries, dy, stats, out=_by_heads(dq))
            if problem.varlen:
                fill_unused(given.cu_seqlens_q, _by_heads(dq), 0.0)
    return list(found.values())
