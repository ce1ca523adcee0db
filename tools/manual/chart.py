"""The chart of ratios to the peers, as SVG. It has its own background, so it reads on a page of any colour."""

import math
from xml.sax.saxutils import escape

from manual.families import Line, is_slower, summarise
from manual.results import Figures
from manual.speed import place

_WIDTH, _TOP, _ROW, _LEADING = 880, 92, 34, 14
_LEFT, _RIGHT = 356, 720
_COLUMNS = {"Lowest": 778, "Mean": 822, "Highest": 874}
_CEILING = 4  # higher ratios are drawn at it, or one would squeeze the rest
_STYLE = """<style>
text { font: 12px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 14px; font-weight: 600 } .end { text-anchor: end } .middle { text-anchor: middle }
.page { fill: #fff } .band { fill: #f3f5f8 } .quiet { fill: #59636e; font-size: 11px }
.grid { stroke: #d1d9e0 } .even { stroke: #59636e } .mean { fill: #1f2328 }
.faster { fill: #2f7ed8 } .slower { fill: #b84a00 } circle { fill-opacity: 0.65 }
@media (prefers-color-scheme: dark) {
text, .mean { fill: #e6edf3 } .page { fill: #0d1117 } .band { fill: #171d26 } .quiet { fill: #9ba4ae }
.grid { stroke: #343b44 } .even { stroke: #9ba4ae } .faster { fill: #4a94e0 } .slower { fill: #f59448 }
}
</style>"""


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"' + (f' class="{style}">' if style else ">") + f"{escape(words)}</text>"


def _box(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" class="{style}"/>'


def _dot(x: float, y: float, ratio: float) -> str:
    return f'<circle cx="{x:g}" cy="{y:g}" r="2.4" class="{"slower" if is_slower(ratio) else "faster"}"/>'


def _mean(x: float, y: float, height: float) -> str:
    return _box(x - 1, y - height / 2, 2, height, "mean")


def draw(lines: list[Line], title: str) -> str:
    """Each case is a dot, and a line's geometric mean a stroke. The scale is logarithmic."""
    low = min([-1, *(math.floor(2 * math.log2(line.ratios[0])) for line in lines)])
    high = max([1, *(math.ceil(2 * math.log2(min(line.ratios[-1], _CEILING))) for line in lines)])

    def at(ratio: float) -> float:
        return round(_LEFT + (2 * math.log2(min(ratio, _CEILING)) - low) / (high - low) * (_RIGHT - _LEFT), 1)

    bands, marks, bottom = [], [], _TOP + len(lines) * _ROW
    for number, line in enumerate(lines):
        middle = _TOP + number * _ROW + _ROW // 2
        bands += [_box(6, middle - _ROW // 2, _WIDTH - 8, _ROW, "band")] * (number % 2 == 0)
        marks.append(_text(14, middle - 3, line.work))
        marks.append(_text(14, middle - 3 + _LEADING, ", ".join(line.strongest), "quiet"))
        marks += [_dot(at(ratio), middle + n * 8 % 21 - 10, ratio) for n, ratio in enumerate(line.ratios, 1)]
        marks.append(_mean(at(line.mean), middle, _ROW - 6))
        for x, ratio in zip(_COLUMNS.values(), (line.ratios[0], line.mean, line.ratios[-1]), strict=True):
            marks.append(_text(x - 4, middle + 4, f"{ratio:.2f}", "end slower" if is_slower(ratio) else "end"))
    axis = []
    for ratio in (2 ** (half / 2) for half in range(low, high + 1)):
        axis.append(f'<path d="M{at(ratio):g} {_TOP}V{bottom}" class="{"even" if ratio == 1 else "grid"}"/>')
        axis.append(_text(at(ratio), _TOP - 7, f"{ratio:.2g}" + "+" * (ratio == _CEILING), "middle quiet"))
    heading = [
        _text(14, 26, title, "title"),
        *(_dot(18, 47, 2), _text(28, 51, "A case in which Pantile is as fast or faster", "quiet")),
        *(_dot(284, 47, 0.5), _text(294, 51, "One in which it is slower", "quiet")),
        *(_mean(456, 47, 14), _text(466, 51, "The geometric mean", "quiet")),
        _text(14, _TOP - 7, "Work, and the peers that were fastest at it", "quiet"),
        *(_text(x - 4, _TOP - 7, name, "end quiet") for name, x in _COLUMNS.items()),
    ]
    height = bottom + 10
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    opening = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">', f"<title>{escape(title)}</title>", _STYLE]
    return "\n".join([*opening, _box(0, 0, _WIDTH, height, "page"), *bands, *axis, *heading, *marks, "</svg>", ""])


def of(figures: Figures) -> str:
    """The sweep, or the fixed cases while there is none. Work with a ratio against an unlike peer stays out."""
    results = figures.sources[0]
    part, shapes = ("sweep", "random") if figures.swept else ("operators", "fixed")
    title = f"The strongest peer's time over Pantile's at {shapes} shapes, on an {place(results)}"
    return draw([line for line in summarise(results.rows(part)) if line.is_fair], title)
