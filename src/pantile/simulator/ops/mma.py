"""The tensor cores. Layouts follow the vendors' manuals, and share nothing with the compiler's own."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import numpy as np

from pantile.ir.core import Op
from pantile.ir.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8, int32, uint8, uint64
from pantile.ir.ops.indexing import rounds
from pantile.simulator.arrays import Array, packed, spread, swizzled
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops import waves
from pantile.simulator.ops.table import WHOLE_WARPGROUP, WHOLE_WARPS, Stages, agreed, full_warps, means
from pantile.simulator.races import Access
from pantile.simulator.state import InFlight, Run, Strand, Wgmmas

_TYPES = {
    "f16": float16,
    "bf16": bfloat16,
    "tf32": float32,
    "e4m3": float8_e4m3fn,
    "e5m2": float8_e5m2,
    "s8": int8,
    "u8": uint8,
}
_FAMILIES = ({float16}, {bfloat16}, {float32}, {float8_e4m3fn, float8_e5m2}, {int8, uint8})
_MMA = re.compile(
    rf"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.(f32|s32)\.({'|'.join(_TYPES)})\.({'|'.join(_TYPES)})\.\2"
)


def _numbers(raw: Array, dtype: DType) -> Array:
    """Operands from bytes along the last axis. TF32 ignores 13 low bits; integer sums are exact in float64."""
    raw = np.ascontiguousarray(raw)
    if dtype is float32:
        return (raw.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return raw.view(dtype.numpy).astype(np.float32 if dtype.is_float else np.float64)


def _multiply(a: Array, b: Array) -> Array:
    """Rounded once from float64. In float32 the BLAS would make a sum depend on its place in the tile."""
    exact: Array = np.matmul(a, b, dtype=np.float64)
    return exact.astype(np.float32) if a.dtype == np.float32 else exact.astype(np.int64).astype(np.int32)


def _registers(value: Array, threads: int, starts: Array, count: int) -> Array:
    """`count` registers from each starting element, as (warp, lane // 4, lane % 4, fragment, register)."""
    raw = packed(value, threads, 1).view(np.uint8).reshape(threads, -1)
    picked: Array = raw.take((starts * value.itemsize)[:, None] + np.arange(4 * count), axis=1)
    return picked.view(np.uint32).reshape(threads // 32, 8, 4, len(starts), count)


def _a_fragments(value: Array, threads: int, starts: Array, halves: int, dtype: DType) -> Array:
    """Matrices by (warp, fragment). Register 2h + r of lane 4g + t is row g + 8r, from byte 16h + 4t."""
    held = _registers(value, threads, starts, 2 * halves).reshape(-1, 8, 4, len(starts), halves, 2)
    return _numbers(held.transpose(0, 3, 5, 1, 4, 2).reshape(len(held), len(starts), 16, -1), dtype)


def _b_fragments(value: Array, threads: int, starts: Array, halves: int, dtype: DType) -> Array:
    """Register h of lane 4g + t is column g, from byte 16h + 4t along k."""
    held = _registers(value, threads, starts, halves)
    return _numbers(held.transpose(0, 3, 1, 4, 2).reshape(len(held), len(starts), 8, -1), dtype).swapaxes(2, 3)


def _check_types(op: Op, a: DType, b: DType) -> None:
    total = float32 if a.is_float else int32
    if not any({a, b} <= family for family in _FAMILIES) or op.result.dtype is not total:
        raise SimulationError("illegal", f"{op.name} cannot multiply {a} and {b} into {op.result.dtype}", op.location)


def _check_starts(op: Op, position: int | None, starts: Array, size: int) -> None:
    """Fragments of `size` bytes must be whole registers of an operand, or of the result."""
    value = op.result if position is None else op.operands[position]
    first = starts * value.dtype.bytes
    if first.min() < 0 or (first % 4).any() or first.max() + size > value.type.count * value.dtype.bytes:
        raise SimulationError("illegal", f"a step of {op.name} names registers that it was not given", op.location)


@means("mma", waits=True)
def _mma(run: Run, op: Op) -> Stages:
    if not op.attrs["instruction"].startswith("mma.sync") or run.target.dialect != "cuda":
        return _wave_mma(run, op)
    name = _MMA.fullmatch(op.attrs["instruction"])
    if name is None or int(name[1]) * _TYPES[name[3]].bytes not in (16, 32):
        raise SimulationError("unsupported", f"there is no model of {op.attrs['instruction']}", op.location)
    a_type, b_type = _TYPES[name[3]], _TYPES[name[4]]
    halves = int(name[1]) * a_type.bytes // 16
    c_starts, a_starts, b_starts = np.array(op.attrs["steps"]).T
    _check_types(op, a_type, b_type)
    for position, starts, size in ((0, a_starts, 8 * halves), (1, b_starts, 4 * halves), (2, c_starts, 16)):
        _check_starts(op, position, starts, size)
    a_starts, a_of = np.unique(a_starts, return_inverse=True)
    b_starts, b_of = np.unique(b_starts, return_inverse=True)
    batches = [(a_of[steps], b_of[steps], (c_starts[steps, None] + np.arange(4)).ravel()) for steps in rounds(c_starts)]

    def multiply(strand: Strand, a: Array, b: Array, acc: Array) -> Array:
        warps = full_warps(op, strand)
        a = _a_fragments(a, strand.count, a_starts, halves, a_type)
        b = np.ascontiguousarray(_b_fragments(b, strand.count, b_starts, halves, b_type))
        acc = spread(acc, strand.count).copy()
        for left, right, columns in batches:
            # Element 2r + e of lane 4g + t is row g + 8r, column 2t + e.
            tiles = _multiply(a[:, left], b[:, right]).reshape(warps, -1, 2, 8, 4, 2)
            acc[:, columns] += tiles.transpose(0, 3, 4, 1, 2, 5).reshape(strand.count, -1)
        return acc

    return [WHOLE_WARPS, multiply]


def _wave_mma(run: Run, op: Op) -> Stages:
    """MFMA and WMMA, whose A is the op's second operand."""
    name = op.attrs["instruction"]
    held = waves.fragments(name, run.target.name)
    if held is None or len(held.a_row) != run.warp or run.target.dialect != "hip":
        raise SimulationError("unsupported", f"there is no model of {name} on {run.target}", op.location)
    types = [waves.element(each, run.target.name) for each in held.operands]
    c_starts, b_starts, a_starts = np.array(op.attrs["steps"]).T
    each, sums = held.a_row.shape[1], held.d_row.shape[1]
    for position, starts, size in ((1, a_starts, each), (0, b_starts, each), (2, c_starts, sums)):
        _check_starts(op, position, starts, size * op.operands[position].dtype.bytes)
    if [op.operands[1].dtype, op.operands[0].dtype] != types or op.result.dtype.is_float != types[0].is_float:
        raise SimulationError("illegal", f"{name} was given {[value.dtype for value in op.operands]}", op.location)
    flushes = waves.flushes(types[0], run.target.name)
    side, depth = int(held.a_row.max()) + 1, int(held.a_inner.max()) + 1
    batches = [(steps, (c_starts[steps, None] + np.arange(sums)).ravel()) for steps in rounds(c_starts)]

    def matrices(strand: Strand, value: Array, starts: Array, dtype: DType) -> Array:
        """By (wave, step, line, k)."""
        distinct, which = np.unique(starts, return_inverse=True)
        numbers = spread(value, strand.count)
        numbers = (numbers if dtype is float32 else _numbers(numbers, dtype))[:, distinct[:, None] + np.arange(each)]
        numbers = waves.flushed(numbers, dtype) if flushes else numbers
        lanes = numbers.reshape(-1, run.warp, len(distinct), each).swapaxes(1, 2)
        whole = np.empty((*lanes.shape[:2], side, depth), lanes.dtype)
        whole[:, :, held.a_row, held.a_inner] = lanes
        if each == depth and not np.array_equal(lanes[:, :, :side], lanes[:, :, side:], equal_nan=True):
            raise SimulationError("illegal", f"{name} needs the same operands in both halves of a wave", op.location)
        return whole[:, which]

    def multiply(strand: Strand, b: Array, a: Array, acc: Array) -> Array:
        full_warps(op, strand)
        left, right = matrices(strand, a, a_starts, types[0]), matrices(strand, b, b_starts, types[1])
        results = _multiply(left, right.swapaxes(2, 3))[:, :, held.d_row, held.d_column].swapaxes(1, 2)
        acc = spread(acc, strand.count).copy()
        for steps, columns in batches:
            acc[:, columns] += results[:, :, steps].reshape(strand.count, -1)
        return waves.flushed(acc, float32) if flushes else acc

    return [WHOLE_WARPS, multiply]


def _operand_chunks(op: Op, descriptor: int, rows: int, transposed: bool) -> Array:
    """The addresses of an operand's 16-byte chunks: by (row, k) if it is K-major, or else by (k, row)."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (0, 128, 64, 32)[descriptor >> 62]
    if descriptor & ~(3 << 62 | 0x3FFF_3FFF_3FFF):
        message = f"the descriptor {descriptor:#x} has a base offset or reserved bits set"
        raise SimulationError("unsupported", message, op.location)
    if not transposed:
        row, chunk = np.arange(rows)[:, None], np.arange(2)
        return swizzled(start + row // 8 * stride + row % 8 * (span or 16) + chunk * (16 if span else leading), span)
    k, chunk = np.arange(16)[:, None], np.arange(rows // 8)
    if not span:
        return start + k // 8 * leading + k % 8 * 16 + chunk * stride
    panel, within = np.divmod(chunk * 16, span)
    return swizzled(start + k // 8 * stride + k % 8 * span + panel * leading + within, span)


class _SharedOperand:
    """One side of a `wgmma`, for the steps that add these offsets to its descriptor."""

    def __init__(self, op: Op, side: int, rows: int, offsets: list[int]) -> None:
        self._op, self._rows, self._offsets = op, rows, offsets
        self._dtype, self._transposed = op.attrs["dtypes"][side], op.attrs["transposed"][side]
        self._plans: dict[int, tuple[Array, Array]] = {}

    def read(self, strand: Strand, access: Access, descriptors: Array) -> Array:
        """A matrix of rows by k, with the steps laid along k."""
        op, shared = self._op, strand.block.shared
        descriptor, buffers = agreed(op, descriptors, "a descriptor"), op.attrs["buffers"]
        if descriptor not in self._plans:
            steps = [_operand_chunks(op, descriptor + at, self._rows, self._transposed) for at in self._offsets]
            chunks = np.concatenate(steps, 0 if self._transposed else 1)
            self._plans[descriptor] = chunks // 16, shared.cells(access, chunks.reshape(-1), 16, buffers)
        places, cells = self._plans[descriptor]
        shared.check_read(access, cells, buffers, asynchronous=True)
        matrix = _numbers(shared.items(16).take(places), self._dtype)
        return matrix.T if self._transposed else matrix


def _check_wgmma(op: Op, in_registers: bool) -> None:
    (a, b), n = op.attrs["dtypes"], op.attrs["n"]
    _check_types(op, a, b)
    for legal, rule in (
        (a.bytes == 2 or not any(op.attrs["transposed"]), "only 16-bit operands can be MN-major"),
        (not (in_registers and op.attrs["transposed"][0]), "an operand in registers cannot be MN-major"),
        (a.is_float or n <= 32 or n % 16 == 0, "an integer wgmma wider than 32 needs n to be a multiple of 16"),
    ):
        if not legal:
            raise SimulationError("illegal", f"wgmma: {rule}", op.location)
    c_starts, a_starts, _ = np.array(op.attrs["steps"]).T
    _check_starts(op, None, c_starts, 2 * n)
    if in_registers:
        _check_starts(op, 0, a_starts, 16)
    if len(op.operands) == 2 and len(set(c_starts.tolist())) * n // 2 != op.result.type.count:
        raise SimulationError("unwritten", "wgmma has no accumulator, and leaves part of its result unset", op.location)


def _wgmmas(op: Op, strand: Strand) -> Wgmmas:
    block = strand.block
    group = strand.threads.item(0) // block.run.warpgroup
    if group not in block.wgmmas:
        block.wgmmas[group] = Wgmmas(block.cluster.new_agent(op))
    return block.wgmmas[group]


@means("wgmma", waits=True)
def _wgmma(run: Run, op: Op) -> Stages:
    n, in_registers = op.attrs["n"], op.operands[0].dtype is not uint64
    _check_wgmma(op, in_registers)
    chains: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for c, i, j in op.attrs["steps"]:
        chains[c].append((i, j))
    sums = [(c, tuple(i for i, _ in steps), tuple(j for _, j in steps)) for c, steps in chains.items()]
    lefts = {each: _SharedOperand(op, 0, 64, list(each)) for _, each, _ in sums}
    rights = {each: _SharedOperand(op, 1, n, list(each)) for _, _, each in sums}

    def fragments(a: Array, starts: tuple[int, ...]) -> Array:
        held = _a_fragments(a, run.warpgroup, np.array(starts), 2, op.attrs["dtypes"][0])
        return held.swapaxes(1, 2).reshape(64, -1)

    def issue(strand: Strand, a: Array, b: Array, acc: Array | InFlight | None = None) -> InFlight:
        wgmmas = _wgmmas(op, strand)
        access = Access(op, strand.clocks, strand.clocks.together(strand.ids)[:, None], np.array([[wgmmas.agent]]))
        left = {key: fragments(a, key) if in_registers else each.read(strand, access, a) for key, each in lefts.items()}
        right = {key: each.read(strand, access, b).T for key, each in rights.items()}
        if acc is None:
            total = np.zeros((strand.count, op.result.type.count), op.result.dtype.numpy)
        else:
            total = spread(acc.data if isinstance(acc, InFlight) else acc, strand.count).copy()
        for c, i, j in sums:
            # Element 4b + 2r + e of lane 4g + t of warp w is row 16w + 8r + g, column 8b + 2t + e.
            pairs = _multiply(left[i], right[j]).view(np.uint64).reshape(4, 2, 8, n // 8, 4)
            held = np.ascontiguousarray(pairs.transpose(0, 2, 4, 3, 1))
            total[:, c : c + n // 2] += held.reshape(strand.count, -1).view(total.dtype)
        wgmmas.issued.append(run.agents.now)
        strand.block.owed[wgmmas.agent] = run.agents.now
        return InFlight(total, run.agents.now, op)

    return [WHOLE_WARPGROUP, issue]


@means("wgmma_wait", waits=True)
def _wgmma_wait(run: Run, op: Op) -> Stages:
    pending = op.attrs["pending"]

    def wait(strand: Strand, *values: Array | InFlight) -> Any:
        wgmmas = _wgmmas(op, strand)
        if len(wgmmas.issued) > pending:
            wgmmas.finished = max(wgmmas.finished, wgmmas.issued[-1 - pending])
            strand.clocks.acquire(strand.ids, strand.clocks.only(wgmmas.agent, wgmmas.finished))
        results = [x.data if isinstance(x, InFlight) and x.time <= wgmmas.finished else x for x in values]
        return results[0] if len(results) == 1 else results

    return [WHOLE_WARPGROUP, wait]
