"""What the scheduler gives a kernel that brings no schedule."""

import math
import time
from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile.compiler.scheduler import resources
from pantile.runtime import variants
from pantile.runtime.inspection import compile_call, observe
from pantile.targets import TARGETS


def spec(*shape, dtype=pt.bfloat16):
    return pt.TensorSpec(shape, dtype)


X = spec(4096, 4096)
BYTES = spec(4096, 4096, dtype=pt.float8_e4m3fn)


def fresh(kernel):
    return pt.kernel(kernel.signature)(kernel.__wrapped__)


@pt.kernel("m k, n k -> m n")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc += a[m, k] @ b[n, k].T
    c[m, n] = acc


@pt.kernel("m k, n k, n k -> m n")
def gated(x, gate, up, y):
    m, n = pt.tile("m n")
    first, second = pt.zeros((m, n), pt.float32), pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        rows = x[m, k]
        first, second = pt.dot(rows, gate[n, k].T, first), pt.dot(rows, up[n, k].T, second)
    y[m, n] = pt.maximum(first, 0) * second


@pt.kernel("m k, n k -> m n: bfloat16")
def added_apart(a, b, c, *, strips):
    m, n = pt.tile("m n")
    parts = [n[i * n.size // strips : (i + 1) * n.size // strips] for i in range(strips)]
    sums = [pt.zeros((m, part), pt.float32) for part in parts]
    for k in pt.steps("k"):
        left = a[m, k]
        sums = [acc + pt.dot(left, b[part, k].T) for acc, part in zip(sums, parts, strict=True)]
    for acc, part in zip(sums, parts, strict=True):
        c[m, part] = acc


@pt.kernel("h m d, h n d, h n d -> h m d")
def attend(q, keys, values, y, *, causal=False, whole=False):
    h = pt.index("h")
    m = pt.span("m") if whole else pt.tile("m")
    rows, top, total, acc = q[h, m, :], pt.full((m,), -math.inf), pt.zeros((m,)), pt.zeros((m, "d"))
    for n in pt.steps("n", within=(0, m.stop) if causal else None):
        scores = rows @ keys[h, n, :].T
        if causal:
            scores = pt.where(m.index[:, None] >= n.index[None, :], scores, -math.inf)
        new = pt.maximum(top, pt.max(scores, 1))
        p, rescale, top = pt.exp(scores - new[:, None]), pt.exp(top - new), new
        total = total * rescale + pt.sum(p, 1)
        acc = pt.dot(p.astype(values.dtype), values[h, n, :], acc * rescale[:, None])
    y[h, m, :] = acc / total[:, None]


@pt.kernel("m n -> m")
def row_sums(x, y):
    m = pt.tile("m")
    acc = pt.zeros((m,), pt.float32)
    for n in pt.steps("n"):
        acc += pt.sum(x[m, n], 1)
    y[m] = acc


@pt.kernel("m n -> n m")
def transpose(x, y):
    m, n = pt.tile("m n")
    y[n, m] = x[m, n].T


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of the choice alone, which need no machine code."""
    monkeypatch.setattr(variants._Trials, "flaw", lambda self, schedule: None)
    monkeypatch.setattr("pantile.runtime.kernel.build", lambda kernels: None)


def test_a_large_gemm_gets_the_whole_of_hopper():
    built = gemm.compile(X, X, target="sm_90a")
    schedule = built.schedule
    assert (schedule.tile["m"], schedule.tile["n"], schedule.warps, schedule.split) == (128, 256, 8, {})
    assert (schedule.loader, schedule.persistent, schedule.cluster, schedule.group) == (True, True, {"m": 2}, 8)
    assert (built.resources.spill_bytes, built.resources.notices, built.slow_paths) == (0, (), [])


@pytest.mark.parametrize("shape", [(200, 7168, 2048), (320, 4096, 14336), (1127, 2048, 8192), (2300, 1024, 3072)])
def test_a_mid_sized_gemm_gets_one_full_wave_with_little_padding(uncompiled, shape):
    m, n, k = shape
    built = gemm.compile(spec(m, k), spec(n, k), target="sm_90a")
    tile, tiles = built.schedule.tile, built.program.blocks({"m": m, "n": n})
    assert 110 <= tiles * math.prod(built.schedule.split.values()) <= 132
    assert tiles * tile["m"] * tile["n"] < 1.15 * m * n


def test_a_plain_gemms_candidates_of_each_kind_are_right():
    built = gemm.compile(spec(200, 4096), spec(1024, 4096), target="sm_90a")
    ranked = built._chosen.ranking()
    kinds = {(tuple(each.cluster), bool(each.split)): each for each in ranked}
    assert len(kinds) > 2
    random = np.random.default_rng(0)
    a, b = (random.integers(-1, 2, (rows, 520)).astype(np.float16) for rows in (50, 72))
    for schedule in kinds.values():
        with pt.simulate("sm_90a"):
            np.testing.assert_array_equal(gemm.using(schedule)(a, b), a @ b.T)


def test_gemms_side_by_side_share_the_registers():
    built = gated.compile(X, X, X, target="sm_90a")
    assert 128 * 128 <= built.schedule.tile["m"] * built.schedule.tile["n"] < 128 * 256
    assert (built.resources.spill_bytes, built.resources.notices, built.slow_paths) == (0, (), [])


def test_that_schedule_is_right_on_an_odd_number_of_rows_of_tiles():
    schedule = gated.compile(X, X, X, target="sm_90a").schedule
    random = np.random.default_rng(0)
    x, gate, up = (random.integers(-1, 2, (rows, 72)).astype(np.float16) for rows in (300, 136, 136))
    with pt.simulate("sm_90a"):
        y = gated.using(schedule)(x, gate, up)
    np.testing.assert_array_equal(y, np.maximum(x @ gate.T, 0) * (x @ up.T))


def test_a_cluster_is_added_only_where_a_tile_was_left_open_and_there_are_waves(uncompiled):
    for tile, cluster in (({"m": 128, "n": 128}, {"m": 2}), ({"m": 128, "n": 128, "k": 64}, {})):
        assert gated.using(pt.Schedule(tile=tile)).compile(X, X, X, target="sm_90a").schedule.cluster == cluster
    wide = replace(TARGETS["sm_90a"], multiprocessors=8192)
    assert 2 not in gated.compile(X, X, X, target=wide).schedule.cluster.values()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_overlaps_its_softmax_and_balances_a_triangle(uncompiled, causal):
    heads = [spec(64, 4096, 128)] * 3
    schedule = attend.compile(*heads, causal=causal, target="sm_90a").schedule
    assert (schedule.overlap, schedule.turns, schedule.persistent) == (True, True, True)
    assert schedule.balance == ("m" if causal else None)


def test_what_a_schedule_says_stands(uncompiled):
    heads, tile = [spec(64, 4096, 128)] * 3, {"m": 128, "n": 128}
    refused = attend.using(pt.Schedule(tile=tile, overlap=False, persistent=False)).compile(*heads, target="sm_90a")
    assert (refused.schedule.overlap, refused.schedule.persistent, refused.schedule.warps) == (False, False, 8)
    whole = attend.using(pt.Schedule(tile=tile, warps=8, stages=2)).compile(*heads, causal=True, target="sm_90a")
    assert not (whole.schedule.overlap or whole.schedule.turns or whole.schedule.balance or whole.reasons)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize(
    ("kernel", "specs"),
    [
        (row_sums, [spec(4, 1 << 24)]),
        (row_sums, [pt.TensorSpec((1024, 65536), pt.bfloat16, (1, 1024))]),
        (gemm, [spec(64, 1 << 18)] * 2),
    ],
)
def test_a_small_grid_is_split_until_it_fills_the_chip(uncompiled, kernel, specs, target):
    built = kernel.compile(*specs, target=target)
    (parts,) = built.schedule.split.values()
    sizes = dict(zip("mnk", (*specs[0].shape, 0))) if kernel is row_sums else {"m": 64, "n": 64}
    assert built.program.blocks(sizes) * parts > 0.8 * TARGETS[target].multiprocessors
    assert any("is split" in reason for reason in built.reasons)


@pytest.mark.parametrize(("m", "n", "k"), [(15, 17408, 5120), (2, 5120, 7168)])
def test_a_large_weight_is_not_streamed_by_just_over_half_the_chip(uncompiled, m, n, k):
    built = gemm.compile(spec(m, k), pt.TensorSpec((n, k), pt.bfloat16, (1, n)), target="sm_90a")
    tile, parts = built.schedule.tile, built.schedule.split.get("k", 1)
    blocks = -(-m // tile["m"]) * -(-n // tile["n"]) * parts
    assert 56 <= blocks <= 66 or blocks > 92


def test_a_split_can_be_forbidden(uncompiled):
    built = row_sums.using(pt.Schedule(split={"n": 1})).compile(spec(4, 1 << 24), target="sm_90a")
    assert built.launches == (built,) and built.schedule.split == {"n": 1}


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_few_whole_rows_are_padded_for_the_tensor_cores(target):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(1, rows, 32)).astype(np.float16) for rows in (3, 70, 70))
    with pt.simulate(target), observe() as launched:
        y = attend(q, k, v, whole=True)
    assert launched[0].schedule.tile["m"] == 16
    assert not any("no matrix instruction" in note for note in launched[0].slow_paths)
    np.testing.assert_allclose(y, attend(q, k, v, whole=True), atol=4e-3)


def test_a_whole_dimension_whose_size_is_read_is_not_padded():
    @pt.kernel("m k, k n -> m n")
    def mean(a, b, c):
        rows = a[:, :]
        c[:, :] = rows @ b[:, :] / rows.shape[0]

    with pt.simulate("sm_90a"):
        assert (mean(np.ones((4, 16), np.float16), np.ones((16, 8), np.float16)) == 4).all()


@pytest.mark.parametrize("strips", [1, 2])
def test_a_sum_that_is_kept_beside_the_accumulator_has_room(strips):
    built = added_apart.compile(BYTES, BYTES, strips=strips, target="sm_90a")
    assert built.schedule.tile["m"] * built.schedule.tile["n"] >= 128 * 128
    assert built.resources.spill_bytes == 0


def test_a_candidate_that_spills_is_passed_over(monkeypatch):
    """The model is made to think that registers cost nothing, so only ptxas can stop it."""
    needed = resources.registers
    monkeypatch.setattr(resources, "registers", lambda *given: [0.4 * each for each in needed(*given)])
    built = fresh(gated).compile(X, X, X, target="sm_90a")
    assert built.resources.spill_bytes == 0
    assert any(" spills " in reason for reason in built.reasons)


def test_a_tile_that_the_kernel_refuses_is_passed_over(uncompiled):
    @pt.kernel("n -> n")
    def modest(x, y):
        n = pt.tile("n")
        assert n.size <= 64
        y[n] = x[n]

    built = modest.compile(spec(1 << 24), target="sm_90a")
    assert built.schedule.tile["n"] <= 64 and any("is refused" in reason for reason in built.reasons)


def test_tiles_lie_along_memory(uncompiled):
    assert row_sums.compile(X, target="sm_90a").schedule.tile["n"] >= 256
    assert min(transpose.compile(X, target="sm_90a").schedule.tile.values()) >= 32


def test_the_notes_say_what_was_chosen_and_why(uncompiled):
    notes = transpose.compile(X, target="sm_90a").notes
    assert notes[0].startswith("schedule: tile m=") and "bound by memory" in notes[0]


def test_the_choice_does_not_depend_on_earlier_calls(uncompiled):
    used = fresh(gemm)
    for rows in (8, 4096, 301):
        used.compile(spec(rows, 4096), X, target="sm_90a")
    first, second = (each.compile(spec(300, 4096), X, target="sm_90a").schedule for each in (used, fresh(gemm)))
    assert first == second


def test_choosing_takes_no_longer_for_a_huge_call(uncompiled):
    start = time.process_time()
    fresh(attend).compile(*[spec(1024, 1 << 20, 128)] * 3, causal=True, target="sm_90a")
    assert time.process_time() - start < 2


def test_a_schedule_function_can_ask_for_the_models_times(uncompiled):
    choices = [pt.Schedule(tile={"m": side, "n": side}) for side in (32, 128, 64)]
    chosen = gemm.using(lambda call: min(choices, key=call.microseconds)).compile(X, X, target="sm_90a")
    assert chosen.schedule.tile["m"] == 128


def test_a_tile_for_no_dimension_gets_a_warning():
    with pytest.warns(UserWarning, match="transpose: the schedule has a tile for M, but the kernel has m, n"):
        transpose.using(pt.Schedule(tile={"M": 64})).compile(X, target="sm_90a")


@pt.kernel("m n -> m n")
def pieces(x, y, *, how):
    m, n = pt.tile("m"), pt.tile("n", multiple_of=2)
    if how == "gathered":
        y[m, n] = x[(m.start + pt.arange(m.size))[:, None], (n.start + pt.arange(n.size))[None, :]]
    elif how == "halved":
        for half in (n[: n.size // 2], n[n.size // 2 :]):
            y[m, half] = x[m, half]
    else:
        y[m, n] = pt.concatenate([x[m, n].pad(0, 1), x[m, n]], 1)[:, n.size :]


@pytest.mark.parametrize("how", ["gathered", "halved", "doubled"])
def test_axes_that_are_computed_from_a_tile_count_at_their_real_size(uncompiled, how):
    built = pieces.compile(spec(4096, 1024), how=how, target="sm_80")
    largest = max(value.type.count for op in built.program.body.walk() for value in op.results)
    assert 4 <= largest / (32 * built.schedule.warps) <= 64


def test_axes_have_the_names_of_their_tiles():
    program = gated.compile(X, X, X, target="sm_90a").program
    names = {op.name: [axis.name for axis in op.result.type.axes] for op in program.body.walk() if len(op.results) == 1}
    assert (names["load"], names["transpose"], names["dot"], names["mul"]) == ([*"nk"], [*"kn"], [*"mn"], [*"mn"])


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_chip_with_fewer_multiprocessors_than_a_cluster_gets_large_tiles(count):
    square, small = pt.TensorSpec((1024, 1024), pt.bfloat16), replace(TARGETS["sm_90a"], multiprocessors=count)
    with np.errstate(divide="raise", invalid="raise"):
        (kernel,) = compile_call(pt.ops.matmul, square, square, target=small)
    assert min(kernel.schedule.tile["m"], kernel.schedule.tile["n"]) >= 128


@pytest.mark.parametrize("length", [0, 1])
def test_a_loop_may_have_no_step(length):
    @pt.kernel("m n -> m")
    def late(x, y):
        m = pt.tile("m")
        total = pt.zeros((m,))
        for n in pt.steps("n", within=(10, None), size=8):
            total += pt.sum(x[m, n], 1)
        y[m] = total

    with pt.simulate("sm_90a"), np.errstate(invalid="raise"):
        assert late(np.ones((3, length), np.float32)).tolist() == [0, 0, 0]
