"""Puts the generated blocks into the pages.

A block lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from collections import Counter
from pathlib import Path

from manual import accuracy, chart, kernels, models, reference, speed, stages, sweep
from manual.families import FAMILIES
from manual.results import FILE, Figures

_OPENING = "<!-- generated: "
_BLOCK = re.compile(rf"^{_OPENING}(?P<name>[\w -]+) -->\n(?:(?!{_OPENING}).*\n)*?<!-- end -->$", re.MULTILINE)
_PARTS = (speed.headline, speed.decoding, speed.training, speed.jax, speed.host)


def _blocks(figures: Figures) -> dict[str, str]:
    blocks = {"origin": speed.origin(figures.whole), "index": reference.index()}
    blocks |= {make.__name__: speed.from_each(make, figures) for make in _PARTS}
    blocks |= {make.__name__: make(figures) for make in (speed.summary, speed.families, sweep.sweep, sweep.spread)}
    for family in FAMILIES:
        blocks[f"speed of {family.page}"] = speed.cases(figures, family)
        blocks[f"errors of {family.page}"] = accuracy.errors(figures.whole, family)
        blocks[f"reference of {family.page}"] = reference.section(family)
    return blocks | stages.blocks()


def _filled(path: Path, text: str, blocks: dict[str, str], used: Counter[str]) -> str:
    def fill(found: re.Match[str]) -> str:
        if found["name"] not in blocks:
            raise ValueError(f"{path} asks for the block {found['name']!r}, and there is none of that name")
        used[found["name"]] += 1
        return f"{_OPENING}{found['name']} -->\n\n{blocks[found['name']]}\n\n<!-- end -->"

    filled, count = _BLOCK.subn(fill, text)
    if count != len(re.findall(f"^{_OPENING}", text, re.MULTILINE)):
        raise ValueError(f"{path} has a generated block with no <!-- end -->")
    return filled


def outdated(root: Path, figures: Figures) -> dict[Path, str]:
    """The right text of each file that lacks it. Raises ValueError if the pages or the results are not whole."""
    if figures.whole.errors is None:
        raise ValueError(f'{FILE} has no "errors": run tools/measure_errors.py, or take them back from git')
    blocks, used = _blocks(figures) | {"kernels": kernels.figures(root)} | models.blocks(root), Counter()
    texts = {
        path: _filled(path, path.read_text("utf-8"), blocks, used)
        for path in (root / "README.md", *sorted(root.glob("docs/*.md")))
    }
    for name in blocks:
        if used[name] != 1:
            raise ValueError(f"the block {name!r} must stand in the manual once, and does {used[name]} times")
    texts[root / "docs/ratios.svg"] = chart.of(figures)
    return {path: text for path, text in texts.items() if not path.exists() or path.read_text("utf-8") != text}
