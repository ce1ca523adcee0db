"""Every link, path and `pantile.x.y` name in the README and the manual leads to something that exists."""

import pkgutil
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


@cache
def anchors(page):
    """As GitHub makes them: lower case, hyphens for spaces, no punctuation, and a number after a repeat."""
    seen, found = Counter(), set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).strip().lower()
        name = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def broken(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                yield link


def missing_paths(text):
    """A path may be a glob, and may start in the repository, its tests, its source or the package."""
    folders = ROOT, ROOT / "tests", ROOT / "src", ROOT / "src" / "pantile"
    for path in re.findall(r"(?<![\w/.])(?:src|tests|tools|examples|docs|pantile)/(?:[\w/.*-]|\[[\w-]+\])*\w", text):
        if not any(any(folder.glob(path)) for folder in folders):
            yield path


def missing_names(text):
    for name in sorted(set(re.findall(r"(?<![\w./])(?:pantile|pt|ops)(?:\.[A-Za-z_]\w*)+", text))):
        try:
            pkgutil.resolve_name(re.sub(r"^pt\.", "pantile.", re.sub(r"^ops\.", "pt.ops.", name)))
        except (AttributeError, ImportError):
            yield name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_path_and_name_resolves(page):
    text = page.read_text("utf-8")
    assert [*broken(page), *missing_paths(text), *missing_names(text)] == []


def test_missing_paths_and_names_are_found():
    paths = "`tests/docs`, `pantile/__init__.py`, ~/.local/share/pantile/tuned.json and `tools/absent.py`."
    assert list(missing_paths(paths)) == ["tools/absent.py"]
    names = "`pt.thread.id()`, `ops.linear`, `torch.ops.pantile`, `pt.absent`, `ops.gone` and `pantile.host.lost`."
    assert list(missing_names(names)) == ["ops.gone", "pantile.host.lost", "pt.absent"]


def test_the_manual_has_at_most_28_pages():
    assert 0 < len([page for page in PAGES if ROOT / "docs" in page.parents]) <= 28


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# What `f(x)` keeps, and why\n## Twice\n## Twice\n```\n# comment\n```\n")
    good = "[a](other.md#what-fx-keeps-and-why) [b](other.md#twice-1) [c](#own) [d](https://example.com) `f[0](x)`"
    bad = "[e](absent.md) [f](other.md#comment) [g](#twice) [![h](absent.svg)](other.md#twice-2)"
    (page := tmp_path / "page.md").write_text(f"# Own\n{good}\n{bad}\n")
    assert list(broken(page)) == ["absent.md", "other.md#comment", "#twice", "absent.svg", "other.md#twice-2"]
