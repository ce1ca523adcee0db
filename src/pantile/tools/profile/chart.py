"""The roofline, as SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from pantile.tools.profile.findings import Ceilings, Job
from pantile.tools.profile.markup import Markup, tag
from pantile.tools.profile.wording import number, scaled

_WIDTH, _HEIGHT = 560, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 544, 12, 288
_RADIUS = 9


class _Scale:
    """Logarithmic, over whole decades."""

    def __init__(self, low: float, high: float, start: int, end: int) -> None:
        self.first, self.last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        self._start, self._step = start, (end - start) / (self.last - self.first)
        self.ticks = [10.0**power for power in range(self.first, self.last + 1)]

    def __call__(self, value: float) -> float:
        return round(self._start + (math.log10(value) - self.first) * self._step, 1)


def roofline(ceilings: Ceilings, marks: Sequence[tuple[str, Job]]) -> Markup:
    """A job with a time is a point. One without is only a place on the horizontal axis."""
    marks = [(label, job) for label, job in marks if job.work.flops and job.work.bytes]
    places = [job.work.intensity for _, job in marks]
    rates = [job.work.flops / job.seconds for _, job in marks if job.seconds]
    x = _Scale(min([2, *places]) / 1.5, max([ceilings.ridge * 8, *places]) * 1.5, _LEFT, _RIGHT)
    start = x.ticks[0] * ceilings.bandwidth
    y = _Scale(min([start, *rates]) / 1.5, max([ceilings.flops, *rates]) * 2, _BOTTOM, _TOP)
    parts = []
    for tick in x.ticks:
        parts.append(tag("line.grid", x1=x(tick), x2=x(tick), y1=_TOP, y2=_BOTTOM))
        parts.append(tag("text.middle", scaled(tick, "").replace(" ", ""), x=x(tick), y=_BOTTOM + 20))
    for tick in y.ticks:
        parts.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick)))
        parts.append(tag("text.end", scaled(tick, "").replace(" ", ""), x=_LEFT - 6, y=y(tick) + 4))
    parts.append(tag("text.middle", "FLOPs a byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8))
    parts.append(tag("text.middle", "FLOP/s", transform=f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)"))
    foot, knee, top = y(start), x(ceilings.ridge), y(ceilings.flops)
    roof = "polyline.roof" + ".sheet" * (not ceilings.measured)
    parts.append(tag(roof, points=f"{_LEFT},{foot} {knee},{top} {_RIGHT},{top}"))
    parts.append(tag("text.end.ceiling", scaled(ceilings.flops, "FLOP/s"), x=_RIGHT - 4, y=top - 14))
    slope = math.degrees(math.atan2(top - foot, knee - _LEFT))
    along = f"translate({(_LEFT + 2 * knee) / 3:.1f} {(foot + 2 * top) / 3:.1f}) rotate({slope:.1f})"
    parts.append(tag("text.middle.ceiling", scaled(ceilings.bandwidth, "B/s"), y=-14, transform=along))
    taken: list[tuple[float, float]] = []
    dots, badges = [], []
    for label, job in marks:
        at, intensity = x(job.work.intensity), job.work.intensity
        if job.seconds:
            height = y(job.work.flops / job.seconds)
            dots.append(tag("circle.point", cx=at, cy=height, r=4))
        else:
            height = y(min(ceilings.flops, intensity * ceilings.bandwidth))
            parts.append(tag("line.place", x1=at, x2=at, y1=_BOTTOM, y2=height))
        if (spot := _free_spot(at, height + 18 if job.seconds else _BOTTOM - 14, bool(job.seconds), taken)) is not None:
            taken.append(spot)
            parts.append(tag("line.lead", x1=at, y1=height if job.seconds else spot[1], x2=spot[0], y2=spot[1]))
            hint = tag("title", f"{job.label}: {number(intensity)} FLOPs a byte")
            shape = tag("circle", r=_RADIUS + 1), tag("text", label, y=4)
            kind = "g.mark" + ".whole" * (job.programs is None)
            badges.append(tag(kind, hint, shape, transform=f"translate({spot[0]} {spot[1]})"))
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag("svg.roofline", parts, dots, badges, viewBox=box, role="img", aria_label="The roofline")


def _free_spot(x: float, y: float, downwards: bool, taken: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """A place nearby for a label that covers no other."""
    step = 2 * _RADIUS + 4
    moves = sorted(itertools.product(range(-2, 4), range(4)), key=lambda move: math.hypot(*move))
    spots = [(x + across * step, y + (down if downwards else -down) * step) for across, down in moves]
    return next((spot for spot in spots if all(math.dist(spot, other) >= step - 1 for other in taken)), None)
