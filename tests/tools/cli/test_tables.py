"""Tables at any width of terminal."""

import pytest

from pantile.tools.cli.common import console, table

ROWS = [("norm_backward", "m=8, n=64", "80", "196.3 KiB"), ("[bold]norm", "m=8", "32", "")]


def printed(width, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(width))
    rows = table("kernel", "sizes", ">registers", ">shared")
    for row in ROWS:
        rows.add_row(*row)
    console().print(rows)
    return capsys.readouterr().out


def test_no_name_or_number_is_broken(monkeypatch, capsys):
    words = {word for row in ROWS for cell in row for word in cell.split()} | {"registers"}
    for width in range(20, 60):
        shown = printed(width, monkeypatch, capsys)
        assert all(word in shown for word in words), shown
        assert max(map(len, shown.splitlines())) <= width, shown


@pytest.mark.parametrize(
    ("width", "start"),
    [(80, "kernel sizes registers shared"), (30, "kernel: norm_backward; sizes: m=8, n=64; registers: 80;")],
)
def test_columns_give_way_to_paragraphs(width, start, monkeypatch, capsys):
    assert " ".join(printed(width, monkeypatch, capsys).split()).startswith(start)
