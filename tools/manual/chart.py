"""The chart of ratios to the baselines, as SVG. It has its own background, so it reads on a page of any colour."""

import math
from xml.sax.saxutils import escape

from manual.families import Line

_WIDTH, _TOP, _ROW, _GAP = 840, 92, 17, 7
_AGAINST, _LEFT, _RIGHT, _MEAN, _LOWEST = 254, 440, 716, 776, 826
_STYLE = """<style>
text { font: 12px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 14px; font-weight: 600 } .end { text-anchor: end } .middle { text-anchor: middle }
.page { fill: #fff } .band { fill: #f3f5f8 } .quiet { fill: #59636e }
.grid { stroke: #d1d9e0 } .even { stroke: #1f2328 }
.faster { fill: #4a94e0 } .slower { fill: #b84a00 } .lowest { fill: #fff; stroke: #1f2328; stroke-width: 1.3 }
@media (prefers-color-scheme: dark) {
text { fill: #e6edf3 } .page { fill: #0d1117 } .band { fill: #171d26 } .quiet { fill: #9ba4ae }
.grid { stroke: #343b44 } .even { stroke: #e6edf3 } .faster { fill: #3f86d6 } .slower { fill: #f59448 }
.lowest { fill: #0d1117; stroke: #e6edf3 }
}
</style>"""


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"' + (f' class="{style}">' if style else ">") + f"{escape(words)}</text>"


def _box(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" class="{style}"/>'


def _dot(x: float, y: float) -> str:
    return f'<circle cx="{x:g}" cy="{y:g}" r="2.8" class="lowest"/>'


def _is_slower(ratio: float) -> bool:
    return round(ratio, 2) < 1


def draw(lines: list[Line], card: str, note: str = "") -> str:
    """A bar goes from 1 to a line's mean, and a dot marks its lowest case. The scale is logarithmic."""
    low = min([-1, *(math.floor(math.log2(line.lowest)) for line in lines)])
    high = max([1, *(math.ceil(math.log2(line.mean)) for line in lines)])

    def place(ratio: float) -> float:
        return round(_LEFT + (math.log2(ratio) - low) / (high - low) * (_RIGHT - _LEFT), 1)

    bands, marks, y = [], [], _TOP
    for number, family in enumerate(dict.fromkeys(line.family for line in lines)):
        own = [line for line in lines if line.family == family]
        if number % 2 == 0:
            bands.append(_box(6, y, _WIDTH - 12, len(own) * _ROW + _GAP, "band"))
        for middle, line in zip(range(y + (_ROW + _GAP) // 2, y + len(own) * _ROW + _GAP, _ROW), own, strict=True):
            start, stop = sorted((place(1), place(line.mean)))
            marks += [_text(14, middle + 4, line.work), _text(_AGAINST, middle + 4, line.against, "quiet")]
            marks.append(_box(start, middle - 5.5, stop - start, 11, "slower" if line.mean < 1 else "faster"))
            marks.append(_dot(place(line.lowest), middle))
            for x, ratio in ((_MEAN, line.mean), (_LOWEST, line.lowest)):
                marks.append(_text(x, middle + 4, f"{ratio:.2f}", "end slower" if _is_slower(ratio) else "end"))
        y += len(own) * _ROW + _GAP
    axis = []
    for ratio in (2.0**power for power in range(low, high + 1)):
        axis.append(f'<path d="M{place(ratio):g} {_TOP}V{y}" class="{"even" if ratio == 1 else "grid"}"/>')
        axis.append(_text(place(ratio), _TOP - 7, f"{ratio:g}", "middle quiet"))
    title = f"The fastest baseline's time over Pantile's, on an {card}"
    heading = [
        _text(14, 26, title, "title"),
        *(_box(14, 41, 18, 11, "faster"), _text(38, 51, "Pantile is faster, by the geometric mean", "quiet")),
        *(_box(300, 41, 18, 11, "slower"), _text(324, 51, "Pantile is slower", "quiet")),
        *(_dot(452, 46.5), _text(462, 51, "The lowest case", "quiet")),
        _text(_LOWEST, 51, note, "end quiet"),
        *(_text(14, _TOP - 7, "Work", "quiet"), _text(_AGAINST, _TOP - 7, "Against", "quiet")),
        *(_text(_MEAN, _TOP - 7, "Mean", "end quiet"), _text(_LOWEST, _TOP - 7, "Lowest", "end quiet")),
    ]
    height = y + 10
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    opening = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">', f"<title>{escape(title)}</title>", _STYLE]
    return "\n".join([*opening, _box(0, 0, _WIDTH, height, "page"), *bands, *axis, *heading, *marks, "</svg>", ""])
