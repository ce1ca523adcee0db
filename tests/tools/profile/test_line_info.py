"""Machine code that names its Python."""

import linecache
import re

import pytest

import pantile as pt
from pantile.backends import codegen, gpu
from pantile.backends.codegen import lines
from pantile.runtime import cache
from pantile.runtime.compiled import machine_code

SOURCE = """
import pantile as pt

@pt.kernel("n -> n")
def grow(x, y):
    n = pt.tile("n")
    value = x[n]
    value = pt.exp2(value)
    y[n] = value
"""
ROW = pt.TensorSpec((1 << 20,), pt.float32)


def module(monkeypatch, file, text, **scope):
    """The globals of a file that exists as a notebook's cell does."""
    monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(keepends=True), file))
    exec(compile(text, file, "exec"), scope)
    return scope


def compiled(monkeypatch, file, text=SOURCE, target="sm_90a"):
    return module(monkeypatch, file, text)["grow"].compile(ROW, target=target)


def instructions(kernel):
    entry = machine_code(kernel)
    return codegen.instructions(entry.source, entry.binary, kernel.target)


def lines_of(found, opcode):
    return {(each.file, each.line) for each in found if re.search(opcode, each.text)}


@pytest.mark.parametrize(
    ("target", "opcodes"),
    [
        ("sm_90a", ("LDG", "MUFU.EX2", "STG")),
        pytest.param("gfx942", ("global_load", "v_exp", "global_store"), marks=pytest.mark.slow),
    ],
)
def test_instructions_name_their_lines_and_are_the_same(monkeypatch, target, opcodes):
    plain = compiled(monkeypatch, "/home/me/grow.py", target=target)
    assert "#line" not in plain.source
    without = instructions(plain)
    monkeypatch.setenv("PANTILE_LINE_INFO", "1")
    marked = compiled(monkeypatch, "/home/me/grow.py", target=target)
    found = instructions(marked)
    assert machine_code(marked).source.entry == "pantile_grow_kernel"
    assert [lines_of(found, opcode) for opcode in opcodes] == [{("/home/me/grow.py", line)} for line in (7, 8, 9)]
    assert [each.text for each in found] == [each.text for each in without]


@pytest.mark.parametrize("file", ['/a "b"/c\\d\n é.py', pytest.param("<ipython-input-3-9f>", marks=pytest.mark.slow)])
def test_odd_paths_compile(monkeypatch, file):
    monkeypatch.setenv("PANTILE_LINE_INFO", "1")
    found = instructions(compiled(monkeypatch, file))
    assert lines_of(found, "STG") == {(lines.spelled(file), 9)}


@pytest.mark.slow
def test_a_helper_in_another_file_takes_the_line_of_its_call(monkeypatch):
    monkeypatch.setenv("PANTILE_LINE_INFO", "1")
    helper = module(monkeypatch, "/home/me/helper.py", "import pantile as pt\ndef f(x):\n    return pt.exp2(x) * x\n")
    text = SOURCE.replace("pt.exp2(value)", "f(value) + 3")
    found = instructions(module(monkeypatch, "/home/me/grow.py", text, f=helper["f"])["grow"].compile(ROW))
    assert lines_of(found, "MUFU.EX2") == {("/home/me/grow.py", 8)}
    assert {each.file for each in found} == {"/home/me/grow.py"}


def test_the_cache_follows_a_kernel_that_moves(monkeypatch):
    plain = compiled(monkeypatch, "/home/me/grow.py")
    key = cache.key(plain.ir, plain.schedule, plain.target)
    monkeypatch.setenv("PANTILE_LINE_INFO", "1")
    assert cache.key(plain.ir, plain.schedule, plain.target) != key
    compiled(monkeypatch, "/home/me/grow.py")
    moved = compiled(monkeypatch, "/home/me/grow.py", "\n\n" + SOURCE)
    assert moved.ir == plain.ir
    assert lines_of(instructions(moved), "STG") == {("/home/me/grow.py", 11)}
    monkeypatch.setattr(codegen, "build", lambda *_: pytest.fail("it was compiled again"))
    assert lines_of(instructions(compiled(monkeypatch, "/home/me/grow.py")), "STG") == {("/home/me/grow.py", 9)}
    monkeypatch.setenv("PANTILE_LINE_INFO", "0")
    assert compiled(monkeypatch, "/home/me/grow.py").source == plain.source


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("operator", ["linear", "attention", "rms_norm", "gated_delta_rule"])
def test_the_library_keeps_its_machine_code(operator, target):
    from pantile.tools import parsing

    call = parsing.parse(operator, backward=True).contiguous()
    for kernel in call.compile(target):
        source = codegen.emit(kernel.lowered_program, kernel.target, line_info=True)
        entry = gpu.build(kernel.lowered_program, kernel.target, source)
        found = codegen.instructions(entry.source, entry.binary, kernel.target)
        assert [each.text.replace(lines.PREFIX, "") for each in found] == [each.text for each in instructions(kernel)]
        named = {(file, int(line)) for line, file in re.findall(r'#line (\d+) "(.*)"', entry.source.text)}
        assert {(each.file, each.line) for each in found if each.file} <= named


@pytest.mark.gpu
def test_it_runs_on_a_gpu(monkeypatch):
    import torch

    monkeypatch.setenv("PANTILE_LINE_INFO", "1")

    @pt.kernel("n -> n")
    def negate(x, y):
        n = pt.tile("n")
        y[n] = -x[n]

    x = torch.randn(5000, device="cuda")
    assert torch.equal(negate(x), -x)
