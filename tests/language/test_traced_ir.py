"""What the passes rely on in a traced program, and the verifier and printer on it."""

import dataclasses

import numpy as np
import pytest

import pantile as pt
from pantile.backends import interpreter
from pantile.ir import integers
from pantile.ir.errors import LocatedError
from pantile.ir.printer import show
from pantile.ir.program import Arguments, Stride, TensorParam
from pantile.ir.verifier import verify
from pantile.language.definition import Definition


def matmul(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n))
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[n, k].T, acc)
    c[m, n] = acc


SIZES = {"m": 5, "n": 8, "k": 64}


def trace(dims=None, index_dtype=pt.int32):
    tensors = {
        name: TensorParam(name, pt.float16, tuple(own), (Stride.ALIGNED, Stride.UNIT), True, name == "c")
        for name, own in {"a": "mk", "b": "nk", "c": "mn"}.items()
    }
    definition, tiles = Definition(matmul, "m k, n k -> m n"), {"m": 128, "n": 176, "k": 32}
    return definition.trace(tensors, dims or {"k": 8}, SIZES, {}, {}, tiles, index_dtype).program


def find(program, name):
    return [op for op in program.body.walk() if op.name == name]


def run(program):
    a, b, c = np.ones((5, 64), np.float16), np.ones((8, 64), np.float16), np.zeros((5, 8), np.float16)
    interpreter.run(program, Arguments({"a": a, "b": b, "c": c}, SIZES, {}))
    return c


@pytest.mark.parametrize("index_dtype", [pt.int32, pt.int64])
def test_a_gemm_has_nothing_to_spare(index_dtype):
    program = trace(index_dtype=index_dtype)
    on_tiles = [op.name for op in program.body.walk() if any(x.shape for x in op.results + op.operands)]
    assert on_tiles == ["broadcast", "for", "load", "load", "transpose", "dot", "cast", "store"]
    assert all(x.inside and x.flush for op in find(program, "load") + find(program, "store") for x in op.attrs["index"])
    load = find(program, "load")[1]
    assert [integers.facts(start).divisor for start in load.operands] == [176, 32]
    assert integers.is_multiple(load.result.type.axes[1].extent, 8)
    assert (run(program) == 64).all()


def test_a_step_that_is_known_to_be_full_has_no_extent():
    assert find(trace({"k": 32}), "load")[0].result.type.axes[1].extent is None


def test_the_text_is_deterministic_and_complete():
    texts = [show(trace())]
    assert show(trace()) == texts[0]
    for change in [
        lambda program: find(program, "load")[0].attrs.update(cache="once"),
        lambda program: find(program, "mul")[0].operands.reverse(),
        lambda program: integers.assume(find(program, "size")[0].result, high=99),
        lambda program: program.grid.reverse(),
        lambda program: program.tensors.update(a=dataclasses.replace(program.tensors["a"], aligned=False)),
    ]:
        change(program := trace())
        texts.append(show(program))
    assert len(set(texts)) == len(texts)


def use_before_definition(program):
    find(program, "for")[0].blocks[0].ops.reverse()


def leak_a_value(program):
    find(program, "cast")[-1].operands[0] = find(program, "dot")[0].result


def grow_an_extent(program):
    result = find(program, "cast")[-1].result
    result.type = type(result.type).of(result.dtype, *result.shape)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (use_before_definition, "not in scope"),
        (leak_a_value, "not in scope"),
        (lambda program: program.body.ops.remove(find(program, "minimum")[0]), "broadcast uses .* not in scope"),
        (grow_an_extent, "live without padding"),
        (lambda program: find(program, "store")[0].attrs.update(tensor="a"), "writes a, which is read-only"),
        (lambda program: find(program, "load")[0].attrs.pop("index"), "lacks the attribute index"),
        (
            lambda program: program.tensors.update(a=dataclasses.replace(program.tensors["a"], dtype=pt.int8)),
            "not int8",
        ),
        (lambda program: setattr(program, "level", "thread"), "does not belong at this level"),
        (lambda program: program.grid.pop(), "names no axis of the grid"),
        (lambda program: program.body.ops.append(program.body.ops[0]), "second time"),
    ],
)
def test_the_verifier_finds_damage(damage, message):
    damage(program := trace())
    with pytest.raises(pt.CompileError, match=message):
        verify(program)


def test_the_interpreter_holds_indices_to_their_promises():
    program = trace()
    load = find(program, "load")[0]
    load.operands[1] = find(program, "size")[-1].result
    with pytest.raises(LocatedError, match="marked inside"):
        run(program)
