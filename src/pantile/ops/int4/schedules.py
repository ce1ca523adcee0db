"""What constrains the schedules of the kernels on packed weights."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt
from pantile.ops._fitting import most_stages
from pantile.ops._tilings import Choice, Family, Rates, Tiling, choose
from pantile.targets import Target

UNPACK = pt.Schedule(tile={"n": 32, "k": 256}, warps=4, stages=1)

_FEW = 32  # rows

_EXACT = (
    Tiling(8, 64, 512, 4, 3, 136, 132),
    Tiling(8, 128, 256, 8, 6, 243),
    Tiling(8, 192, 256, 12, 4, 435),
    Tiling(16, 64, 512, 4, 3, 147, 147),
    Tiling(16, 128, 256, 8, 6, 255),
    Tiling(16, 192, 256, 12, 4, 379),
    Tiling(32, 64, 256, 4, 4, 152, 172),
    Tiling(32, 128, 256, 8, 6, 304),
    Tiling(32, 192, 256, 12, 4, 406),
    Tiling(48, 64, 256, 4, 3, 185, 189),
    Tiling(48, 128, 256, 8, 5, 357),
    Tiling(48, 192, 128, 12, 8, 539),
    Tiling(64, 64, 128, 4, 5, 215, 291),
    Tiling(64, 128, 256, 8, 4, 425),
    Tiling(64, 192, 128, 12, 6, 599),
    Tiling(96, 128, 128, 8, 6, 520),
    Tiling(128, 128, 128, 8, 4, 690),
)
_ROUNDING = (
    Tiling(64, 64, 128, 4, 5, 230, 312),
    Tiling(64, 128, 128, 8, 8, 460),
    Tiling(64, 256, 128, 16, 6, 795),
    Tiling(96, 192, 128, 12, 5, 751),
    Tiling(128, 128, 128, 8, 5, 725),
    Tiling(128, 192, 128, 12, 4, 950),
    Tiling(160, 128, 128, 8, 4, 841),
    Tiling(160, 192, 64, 12, 6, 1173),
    Tiling(192, 128, 128, 8, 3, 979),
    Tiling(256, 128, 128, 8, 3, 1258),
)
_RATES = Rates(3090, 31900, 2.8, 0.153, ((970, 0.0318), (1180, 0.157), (138, 0.169)), (1770, 0.000855))
_GEMMS = Family(_EXACT + _ROUNDING, _RATES, 2, 0.52)
_SHORT_GROUPS = Family(_ROUNDING, _RATES, 2, 0.53)


def measured(target: Target | None, dtype: pt.DType, group: int | None, m: int, n: int, k: int) -> Choice | None:
    """None where the scheduler chooses. Short groups have too many sums to scale, unless the rows are few."""
    is_short = (group or 128) < 128
    if target is None or not target.has_async_mma or dtype is pt.float32 or (is_short and m <= _FEW):
        return None
    return choose(_SHORT_GROUPS if is_short else _GEMMS, m, n, k, target.multiprocessors)


def rounds_weights(choice: Choice | None) -> bool:
    return choice is not None and choice.tiling in _ROUNDING


def gemm(call: pt.Call) -> pt.Schedule:
    """A step's length decides how many groups it holds, and so the kernel's form."""
    sizes, wgmma = call.sizes, call.target.has_async_mma
    if choice := measured(call.target, call.dtypes["x"], call.constants["group"], sizes["m"], sizes["n"], sizes["k"]):
        if rounds_weights(choice):
            return most_stages(call, choice.schedule(), least=2)
        schedule = choice.schedule(abreast=2 if choice.tiling.k > 128 else 1)
        # Two warpgroups with this much to scale between their MMAs may otherwise fall into step.
        return most_stages(call, replace(schedule, turns=choice.tiling.m == 128), least=2)
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"k": 32, "abreast": 1}, emulate=False)
    if not wgmma:
        return pt.Schedule(tile={"k": 128, "abreast": 1}, lockstep=False, group=1)
    return pt.Schedule(tile={"k": 256, "abreast": 2}, lockstep=True, group=1)
