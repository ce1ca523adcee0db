"""`pt.asm`: inline assembly on each element, and the portable function that stands in for it."""

import numpy as np
import pytest

import pantile as pt

COUNT = {"cuda": "popc.b32 %0, %1;", "gfx942": "v_bcnt_u32_b32 %0, %1, 0"}


def portable_count(x):
    total = 0
    for bit in pt.unroll(range(32)):
        total += x >> bit & 1
    return total


@pt.kernel("m n, n -> m n, m n, m n")
def bits(x, y, ones, low, high):
    m, n = pt.tile("m n")
    ones[m, n] = pt.asm(COUNT, x[m, n], portable=portable_count)
    text = "min.s32 %0, %2, %3; max.s32 %1, %2, %3;"
    low[m, n], high[m, n] = pt.asm(text, x[m, n], y[n], portable=lambda a, b: (pt.minimum(a, b), pt.maximum(a, b)))


X, Y = np.arange(-50, 65, dtype=np.int32).reshape(5, 23) * 1234567, np.arange(23, dtype=np.int8)
EXPECTED = [np.bitwise_count(X.view(np.uint32)), np.minimum(X, Y), np.maximum(X, Y)]


def test_the_interpreter_and_the_simulator_run_the_portable_function():
    np.testing.assert_array_equal(bits(X, Y), EXPECTED)
    for target in ("sm_90a", "gfx942", "gfx1100"):
        with pt.simulate(target):
            np.testing.assert_array_equal(bits(X, Y), EXPECTED)


@pytest.mark.parametrize(("target", "instruction"), [("sm_80", "POPC|popc"), ("gfx942", "v_bcnt"), ("gfx1100", None)])
def test_each_target_compiles_its_own_text_or_else_the_function(target, instruction):
    compiled = bits.compile(X, Y, target=target)
    assert ("asm(" in compiled.source, ">> 31" in compiled.source) == (bool(instruction), not instruction)
    assert instruction is None or any(name in compiled.assembly for name in instruction.split("|"))


def apply(text, **options):
    @pt.kernel("n -> n")
    def kernel(x, y):
        n = pt.tile("n")
        y[n] = pt.asm(text, x[n], **{"portable": lambda a: -a, **options})

    return kernel


@pytest.mark.parametrize(("target", "chosen"), [("sm_80", "a"), ("sm_89", "b"), ("sm_90a", "c"), ("sm_120", "d")])
def test_the_narrowest_name_wins_and_text_stays_text(target, chosen):
    names = {"cuda": "a", "sm_89+": "b", "sm_90a": "c", "sm_100+": "d"}
    texts = {name: f'neg.f32 %0, %1; // {letter}: "); {{}} \\ */\n' for name, letter in names.items()}
    source = apply(texts).compile(pt.TensorSpec((9,), pt.float16), target=target).source
    assert f'asm("neg.f32 %0, %1; // {chosen}: \\"); {{}} \\\\ */\\n" : "=&f"' in source


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (3, {}, "needs its text as a string"),
        ({"nvidia": "neg.f32 %0, %1;"}, {}, "a text for 'nvidia'"),
        ("add.f32 %0, %1, %2;", {}, "names %2"),
        ("neg.f32 %1, %1;", {}, "never names its result %0"),
        ("neg.f32 %0, %1;", {"portable": None}, "a function of its operands"),
        ("neg.f32 %0, %1;", {"portable": lambda a: a > 0}, "32 or 64 bits"),
    ],
)
def test_mistakes_are_named(text, options, message):
    with pytest.raises(pt.CompileError, match=message):
        apply(text, **options)(np.ones(4, np.float32))


def test_the_derivative_is_the_portable_functions():
    @pt.kernel("n -> n")
    def slope(x, y):
        y[:] = pt.with_derivative(lambda a: pt.asm("mul.f32 %0, %1, %1;", a, portable=lambda b: b * b), x[:])[1]

    assert slope(np.float32([1, -3])).tolist() == [2, -6]


def test_a_tpu_takes_the_portable_function():
    source = apply("neg.f32 %0, %1;").compile(pt.TensorSpec((256,), pt.float32), target="tpu_v5e").source
    assert "neg.f32" not in source and " = -" in source


@pytest.mark.gpu
def test_on_a_gpu():
    import torch

    found = bits(torch.tensor(X, device="cuda"), torch.tensor(Y, device="cuda"))
    np.testing.assert_array_equal([x.cpu() for x in found], EXPECTED)
    lying = apply({"cuda": "abs.f32 %0, %1;", "hip": "v_and_b32 %0, 0x7fffffff, %1"})
    assert lying(torch.tensor([2.0, -3.0], device="cuda")).tolist() == [2, 3]
