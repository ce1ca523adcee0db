import re
import runpy
import typing
from pathlib import Path

import pantile as pt
from pantile import simulator
from pantile.language.reference import page

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_is_current():
    assert (DOCS / "reference.md").read_text() == page(), "run python -m pantile.language.reference > docs/reference.md"


def test_the_reference_describes_every_function():
    text = page()
    functions = [name for name, x in vars(pt).items() if getattr(x, "__module__", "").startswith("pantile.language")]
    functions = [name for name in functions if name.islower()]
    assert len(functions) > 60
    assert [name for name in functions if f"`pt.{name}(" not in text] == []
    assert "|  |" not in text


def test_the_examples_of_the_manual_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "language.md").read_text(), re.DOTALL)
    (tmp_path / "manual.py").write_text("\n".join(examples))
    assert "mirror" in runpy.run_path(str(tmp_path / "manual.py"), run_name="manual")


def test_the_debugging_page_runs_and_lists_every_kind_of_error(tmp_path):
    text = (DOCS / "debugging.md").read_text()
    (tmp_path / "manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    assert (runpy.run_path(str(tmp_path / "manual.py"), run_name="manual")["expected"] == 256).all()
    assert tuple(re.findall(r"^\| `([a-z-]+)` \|", text, re.MULTILINE)) == typing.get_args(simulator.errors.Kind)
