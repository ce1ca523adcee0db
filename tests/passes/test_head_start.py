"""What `Schedule(head_start=)` asks into the cache before the previous kernel has finished."""

import numpy as np

import pantile as pt

SCHEDULE = pt.Schedule(tile={"m": 64, "n": 64, "k": 64}, warps=4, stages=2, head_start=2)


@pt.kernel("m k, e k n, ()? -> m n", schedule=SCHEDULE)
def chosen_product(a, b, choice, c):
    m, n = pt.tile("m n")
    which = 0 if choice is None else choice[()]
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[which, k, n], acc)
    c[m, n] = acc


A = np.ones((8, 192), np.float16)
B = np.arange(2, dtype=np.float16)[:, None, None] * np.ones((192, 64), np.float16)


def warmed(choice, target="sm_90a"):
    program = chosen_product.compile(A, B, choice, target=target).lowered_program
    names = [op.name for op in program.body.walk()]
    assert "tensor_warm" not in names[names.index("wait_for_previous") if "wait_for_previous" in names else 0 :]
    return [
        program.launch.tensor_maps[op.attrs["map"]].tensor for op in program.body.walk() if op.name == "tensor_warm"
    ]


def test_each_ring_is_warmed_before_the_wait():
    assert warmed(None) == ["a", "b"]


def test_an_address_that_comes_from_memory_waits():
    choice = np.array(1, np.int32)
    assert warmed(choice) == ["a"]
    with pt.simulate("sm_90a"):  # which refuses a read before the wait
        assert (chosen_product(A, B, choice) == 192).all()


def test_a_target_without_dependent_launches_ignores_it():
    assert warmed(None, "sm_80") == []
