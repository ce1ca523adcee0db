"""A loop of wgmmas that writes an operand to shared memory and adds up a result, and the order of uneven programs."""

from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile import targets


def chip(multiprocessors):
    return replace(targets.find("sm_90a"), multiprocessors=multiprocessors)


@pt.kernel("n d, n d, m d, m -> m d: float32 = 0, n d: float32")
def both_ways(k, v, q, shifts, dq, dk):
    n = pt.tile("n")
    keys, values, acc = k[n, :], v[n, :], pt.zeros((n, pt.span("d")), pt.float32)
    for m in pt.steps("m"):
        queries, shift = q[m, :], shifts[m]
        first, second = pt.dot(keys, queries.T), pt.dot(values, queries.T)
        s = (first - shift[None, :] + second).astype(pt.float16)
        part = pt.dot(s.T, keys)
        acc = pt.dot(s, queries, acc)
        pt.atomic_add(dq, (m, pt.span("d")), part)
    dk[n, :] = acc


@pytest.mark.parametrize(("m", "persistent"), [(64, False), (16, True)])
def test_a_writer_and_second_buffers_leave_one_barrier_in_a_step(m, persistent):
    random = np.random.default_rng(0)
    k, q = (random.integers(-1, 2, (rows, 128)).astype(np.float16) for rows in (300, 3 * m - 4))
    shifts = random.integers(-3, 4, len(q)).astype(np.float32)
    kernel = both_ways.using(pt.Schedule(tile={"m": m, "n": 128}, warps=8, stages=2, persistent=persistent))
    with pt.simulate(chip(1)):
        dq, dk = kernel(k, k, q, shifts)
    s = 2 * k.astype(np.float32) @ q.T.astype(np.float32) - shifts
    np.testing.assert_array_equal(dq, s.T @ k)
    np.testing.assert_array_equal(dk, s @ q)
    compiled = kernel.compile(k, k, q, shifts, target="sm_90a")
    assert "writer(" in compiled.scheduled
    assert f"ring k.0: {1 + persistent} stages" in compiled.scheduled
    assert "mma.sync" not in compiled.scheduled
    steps = [op for op in compiled.lowered_program.body.walk() if op.name == "for"]
    step = [op for op in steps if any(each.name == "wgmma" for each in op.blocks[0].ops)][-1]
    assert sum(op.name == "barrier" for op in step.blocks[0].walk()) == 1


@pt.kernel("a m b -> a m b: int32 = 0", schedule=pt.Schedule(warps=1, stages=1, persistent=True, balance="-m"))
def visit(x, visits):
    pt.atomic_add(visits, pt.index("a m b"), 1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 1, 9), (2, 5, 1), (3, 7, 5), (11, 8, 2), (1, 97, 1), (1, 9, 140)])
def test_dealing_longest_first_runs_each_program_once(shape):
    with pt.simulate(chip(1)):
        assert (visit(np.zeros(shape, np.float32)) == 1).all()
