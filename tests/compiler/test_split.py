"""`Schedule.split`: any number of parts gives the kernel's own result, and a doubtful loop is refused at its line."""

import math

import numpy as np
import pytest
from tests.compiler import split_kernels
from tests.compiler.kernels import named
from tests.compiler.split_kernels import CASES, assert_agree, results, schedule

import pantile as pt
from pantile.compiler.analysis.splitting import Splittable, splittable
from pantile.runtime.compiled import cache_key
from pantile.runtime.inspection import observe
from pantile.simulator import SimulationError
from pantile.targets import find


def simulated(name, target, parts, arguments=None, **changes):
    kernel, _, _, own = CASES[name]
    with pt.simulate(target):
        return results(kernel.using(schedule(name, parts, **changes)), arguments or own)


def compiled(name, parts, target="sm_90a", **changes):
    kernel, _, _, arguments = CASES[name]
    with pt.simulate(target), observe() as launches:
        results(kernel.using(schedule(name, parts, **changes)), arguments)
    return launches


@pytest.mark.parametrize("name", CASES)
def test_parts_give_the_whole_loops_result(name):
    kernel, _, _, arguments = CASES[name]
    expected = results(kernel, arguments)
    for target, parts in (("sm_90a", 4), ("sm_80", 3 if [*CASES].index(name) % 2 else 18)):
        assert_agree(simulated(name, target, parts), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["sm_90a", "sm_100", "gfx942"])
def test_every_count_and_pipeline(name, target):
    expected = simulated(name, target, 1)
    for parts in (2, 7, 11, 40):
        assert_agree(simulated(name, target, parts), expected)
    for changes in ({"loader": False}, {"loader": True, "stages": 3, "overlap": True, "persistent": True}):
        for parts in (2, 9):
            assert_agree(simulated(name, target, parts, **changes), expected)


@pytest.mark.parametrize("parts", [3, 18])
def test_no_steps_and_no_programs(parts):
    total, least, negative, calls, _ = simulated("columns", "sm_90a", parts, [np.zeros((0, 5), np.float32)])
    assert (total == 3).all() and (least == 1).all() and not negative.any() and (calls == 1).all()
    assert simulated("columns", "sm_90a", parts, [np.zeros((9, 0), np.float32)])[0].shape == (0,)


@pytest.mark.parametrize("parts", [3, 9, 18])
def test_nan_and_infinities(parts):
    x = np.ones((40, 4), np.float32)
    x[30, 0], x[5, 1], x[35, 2] = np.nan, np.inf, -np.inf
    assert_agree(simulated("columns", "sm_90a", parts, [x]), simulated("columns", "sm_90a", 1, [x]))
    nothing = np.full((1, 90), -np.inf, np.float32)
    assert simulated("argmax", "sm_90a", parts, [nothing])[0] == -1


@pytest.mark.parametrize(("parts", "lengths"), [(9, [170, 100]), (1, [0] * 6)])
def test_a_persistent_block_may_have_no_step_in_which_to_read_its_queries(parts, lengths):
    tensors = [split_kernels.normal(len(lengths), n, 32, dtype=np.float16) for n in (30, 170, 170)]
    arguments = [*tensors, np.int32(lengths)]
    expected = results(split_kernels.attention, arguments)
    assert_agree(simulated("attention", "sm_90a", parts, arguments, loader=True, persistent=True, stages=3), expected)


def test_the_order_of_blocks_changes_no_bit():
    for parts in (5, 20):
        kernel, x = split_kernels.everything.using(schedule("everything", parts)), split_kernels.normal(3001)
        sums = set()
        for seed in range(3):
            with pt.simulate("sm_90a", seed=seed):
                sums.add(kernel(x).tobytes())
        assert len(sums) == 1


@pt.kernel("l[k] -> l")
def sums_of_members(x, sums):
    acc = 0.0
    for k in pt.steps("k", size=8):
        acc += pt.sum(x[k])
    sums[pt.index("l")] = acc


@pytest.mark.parametrize("parts", [2, 9])
def test_each_launch_serves_all_members_of_a_list(parts):
    members = [np.ones(length, np.float32) for length in (100, 8, 52)]
    with pt.simulate("sm_90a"), observe() as launches:
        assert sums_of_members.using(pt.Schedule(split={"k": parts}))(members).tolist() == [100, 8, 52]
    assert launches == [each for each in dict.fromkeys(launches) for _ in members]
    assert len(launches) == (3 if parts == 2 else 6)


def test_which_mechanism():
    (one,) = compiled("linear", 4)
    assert one.lowered_program.launch.cluster == 4
    assert len(compiled("linear", 4, cluster={"k": 1})) == len(compiled("linear", 4, cluster={"m": 2})) == 2
    assert len(compiled("layer norm", 9)) == 3
    assert len(compiled("double", 9)) == 1
    assert [len(compiled("normalised", parts)) for parts in (9, 17)] == [2, 3]


@pytest.mark.parametrize(
    ("name", "slices"), [("linear", 128), ("lora", 4), ("flagged", 8), ("powers", 8), ("attention", 64)]
)
def test_many_blocks_share_the_last_launch(name, slices):
    kernel, _, _, arguments = CASES[name]
    first, *_, last = kernel.using(schedule(name, 100)).compile(*arguments, target="sm_80").launches
    assert [axis.dim for axis in last.program.grid] == [*(axis.dim for axis in first.program.grid[1:]), str(slices)]


@pytest.mark.parametrize("again", [False, True])
def test_a_later_launch_is_spread_only_if_it_reads_the_rows_again(again):
    @pt.kernel("m n -> m, m n", schedule=pt.Schedule(tile={"n": 256}, warps=2, stages=2, split={"n": 12}))
    def shares(x, sums, y):
        m, total = pt.index("m"), 0.0
        for n in pt.steps("n"):
            total += pt.sum(x[m, n])
        sums[m] = total
        for n in pt.steps("n") if again else ():
            y[m, n] = x[m, n] / total

    launches = shares.compile(pt.TensorSpec((64, 16384), pt.float32), target="sm_90a").launches
    assert [each.lowered_program.launch.spread for each in launches] == [True, again]


def test_a_clusters_partials_reuse_the_rings():
    tile, specs = {"m": 128, "n": 256, "k": 64}, [pt.TensorSpec(x, pt.float16) for x in [(256, 512)] * 2 + [(256,)]]
    whole, split = (
        split_kernels.linear.using(pt.Schedule(tile=tile, stages=4, split={"k": parts})).compile(
            *specs, target="sm_90a"
        )
        for parts in (1, 4)
    )
    assert split.footprint.shared_bytes < whole.footprint.shared_bytes + 1024
    assert not split.resources.spill_bytes


def test_a_new_count_compiles_nothing():
    keys = [[*map(cache_key, compiled("columns", parts, "sm_80"))] for parts in (3, 14, 20, 31)]
    assert keys[0] == keys[1] and keys[2] == keys[3] and keys[0][0] == keys[2][0]


def test_what_the_scheduler_is_told():
    def told(name, target="sm_90a"):
        return splittable(compiled(name, 1)[0].program, find(target))

    assert told("linear") == {"k": Splittable(in_cluster=True, launches=2, partials=64 * 64, loops=1)}
    assert told("everything", "sm_80") == {"k": Splittable(in_cluster=False, launches=2, partials=1, loops=1)}
    assert told("suffixes") == {"k": Splittable(in_cluster=True, launches=2, partials=16, loops=2, scans=True)}
    assert told("layer norm") == {"k": Splittable(in_cluster=True, launches=3, partials=4, loops=3)}


@pytest.mark.parametrize(("removed", "kind"), [("cluster_wait", "race|unwritten|written"), ("cluster_barrier", "exit")])
def test_the_simulator_misses_a_clusters_synchronisation(removed, kind):
    kernel, _, _, arguments = CASES["few rows"]
    (launch,) = compiled("few rows", 2, stages=3 + len(removed) % 2)
    program = launch.lowered_program
    blocks = [program.body, *(block for op in program.body.walk() for block in op.blocks)]
    op, block = [(op, block) for block in blocks for op in block.ops if op.name == removed][-1]
    position = block.ops.index(op)
    del block.ops[position]
    try:
        with pytest.raises(SimulationError, match=kind), pt.simulate("sm_90a"):
            kernel.using(launch.schedule)(*arguments)
    finally:
        block.ops.insert(position, op)


def test_a_cluster_orders_global_memory_only_where_that_counts():
    for name, orders in (("linear", "shared"), ("in place", "all"), ("softmax", "all")):
        (launch,) = compiled(name, 2)
        assert [op.attrs["orders"] for op in named(launch.scheduled_program, "cluster_sync")] == [orders]
        assert launch.resources.registers


def scaled_sum(top, total, x):
    return top, total * 0.5 + pt.sum(x)


def stale_weights(top, total, x):
    new = pt.maximum(top, pt.max(x))
    return new, total * pt.exp(top - new) + pt.sum(pt.exp(x - top))


def other_base(top, total, x):
    new = pt.maximum(top, pt.max(x))
    return new, total * pt.exp2(top - new) + pt.sum(pt.exp(x - new))


def never_rescaled(top, total, x):
    new = pt.maximum(pt.maximum(top, pt.max(x)), -9)
    return new, total + pt.sum(pt.exp(x - new))


def unweighted_term(top, total, x):
    new = pt.maximum(top, pt.max(x))
    return new, total * pt.exp(top - new) + pt.sum(pt.exp(x - new)) + 1


def rescaled_sometimes(top, total, x):
    new = pt.maximum(top, pt.max(x))
    if pt.min(x) > 0:
        total = total * pt.exp(top - new) + pt.sum(pt.exp(x - new))
    return new, total


def clamped_sum(top, total, x):
    return top, pt.maximum(total + pt.sum(x), 0)


def rounded_sum(top, total, x):
    return top, (total + pt.sum(x)).astype(pt.float16).astype(pt.float32)


def sum_of_sums(top, total, x):
    return pt.maximum(top, total), total + pt.maximum(pt.sum(x), -9)


def alternating(top, total, x):
    return top, pt.sum(x) - total


def max_then_min(top, total, x):
    return pt.minimum(pt.maximum(top, pt.max(x)), pt.min(x) + 1), total


def last_of_ties(top, total, x):
    return pt.maximum(top, pt.max(x)), pt.where(pt.max(x) >= top, pt.sum(x), total)


def another_test(top, total, x):
    return pt.maximum(top, pt.max(x)), pt.where(pt.min(x) > top, pt.sum(x), total)


def last_value(top, total, x):
    return top, pt.sum(x)


@pt.kernel("k -> 2")
def folded(x, y, *, step):
    top, total = -math.inf, 0.0
    for k in pt.steps("k", size=8):
        top, total = step(top, total, x[k])
    y[0], y[1] = top, total


def kept_unless_beaten(top, total, x):
    return pt.maximum(top, pt.max(x)), pt.where(top >= pt.max(x), total, pt.sum(x))


def kept_while_equal(top, total, x):
    new = pt.maximum(top, pt.max(x))
    return new, pt.where(new == top, total, pt.sum(x))


def guarded_by_magnitude(top, total, x):
    new = pt.maximum(top, pt.max(x))
    safe = pt.where(pt.abs(new) == math.inf, 0.0, new)
    return new, total * pt.exp(top - safe) + pt.sum(pt.exp(x - safe))


def guarded_by_a_floor(top, total, x, floor=-1e30):
    new = pt.maximum(top, pt.max(x))
    safe = pt.maximum(new, floor)
    return new, total * pt.exp(top - safe) + pt.sum(pt.exp(x - safe))


def low_floor(top, total, x):
    return guarded_by_a_floor(top, total, x, -1.0)


@pytest.mark.parametrize(
    "step",
    [never_rescaled, sum_of_sums, kept_unless_beaten, kept_while_equal, guarded_by_magnitude, guarded_by_a_floor],
)
def test_other_spellings(step):
    x = split_kernels.small_integers(150)
    x[:30] = x[70:120] = -np.inf
    with pt.simulate("sm_90a"):
        whole, parts = (
            folded.using(pt.Schedule(warps=1, stages=1, split={"k": count}))(x, step=pt.function(step))
            for count in (1, 7)
        )
    assert np.isfinite(whole[0]) and not np.isnan(whole[1])
    assert_agree([parts], [whole])


@pytest.mark.parametrize(
    "step",
    [
        *(scaled_sum, stale_weights, other_base, unweighted_term, rescaled_sometimes, clamped_sum),
        *(rounded_sum, alternating, max_then_min, last_of_ties, another_test, last_value, low_floor),
    ],
)
def test_a_loop_that_does_more_than_accumulate_is_refused(step):
    with pytest.raises(pt.CompileError, match="'k' cannot be split: each step needs") as raised, pt.simulate("sm_90a"):
        folded.using(pt.Schedule(split={"k": 2}))(np.ones(40, np.float32), step=pt.function(step))
    assert raised.value.location.file == __file__


@pt.kernel("k, k! -> ()")
def hazards(x, y, z, *, case):
    total = 0.0
    for k in pt.steps("k", size=8):
        total += pt.sum(x[k])
        if case == "decaying":
            y[k] = total = total / 2
        elif case == "read back":
            y[k] = x[k] + total
            total += pt.sum(y[k])
        elif case == "shifted":
            y[k] = y[k - 1]
        elif case == "overlapping":
            y[pt.span("k", 0, size=8) + k.start // 2] = x[k]
        elif case == "one place":
            y[0] = x[k.start]
        elif case == "tickets":
            total += pt.atomic_add(y, 0, 1.0)
        elif case == "break" and x[k.start] > 0:
            break
    z[()] = total


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("decaying", "each step needs total"),
        ("read back", "each step needs total"),
        ("shifted", "an element of y"),
        ("overlapping", "an element of y"),
        ("one place", "an element of y"),
        ("tickets", "the order of this atomic"),
        ("break", "without a `break`"),
    ],
)
def test_steps_that_meet_in_memory_are_refused(case, reason):
    x = np.ones(40, np.float32)
    with pytest.raises(pt.CompileError, match=reason), pt.simulate("sm_90a"):
        hazards.using(pt.Schedule(split={"k": 2}))(x, x.copy(), case=case)


def test_a_tpu_ignores_a_split():
    kernel, x = split_kernels.double, pt.TensorSpec((4096,), pt.float32)
    split, whole = (kernel.using(pt.Schedule(split={"k": parts})).compile(x, target="tpu_v5e") for parts in (9, 1))
    assert split.launches == (split,) and split.source.splitlines()[1:] == whole.source.splitlines()[1:]


def test_bad_splits():
    with pytest.raises(ValueError, match="split takes one dimension"):
        pt.Schedule(split={"k": 2, "n": 2})
    with pytest.raises(ValueError, match="at least 1"):
        pt.Schedule(split={"k": 0})
    for split, message in (({"m": 2}, "only over k"), ({"k": 10**9}, "limit of 65536")):
        with pytest.raises(pt.CompileError, match=message), pt.simulate("sm_90a"):
            split_kernels.layer_norm.using(pt.Schedule(split=split))(np.ones((2, 9), np.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    import torch

    kernel, _, _, arguments = CASES[name]

    def run(parts):
        found = results(kernel.using(schedule(name, parts)), arguments, lambda x: torch.tensor(x, device="cuda"))
        return [x.cpu().numpy() for x in found]

    expected = run(1)
    for parts in (3, 8, 11, 40):
        assert_agree(run(parts), expected)
