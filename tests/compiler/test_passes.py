"""What each pass of the driver does to a program, in the driver's order."""

import sys
from pathlib import Path

import pytest
from tests.compiler import test_loop_reductions as reductions
from tests.compiler import test_textbook_attention as textbook
from tests.compiler.kernels import (
    HEADS,
    SQUARES,
    add_transposed,
    around,
    consumer_loop,
    count,
    finished_gemm,
    gemm,
    named,
    order,
    row_max,
    shifted_gemm,
    spec,
    specialised,
    two_dots,
)
from tests.compiler.test_interleaving import turned
from tests.compiler.test_loop_stores import both_ways
from tests.compiler.test_taps import filtered

import pantile as pt
from pantile.compiler import allocation, driver
from pantile.compiler.analysis.sharding import held_bytes
from pantile.compiler.layout import along, assignment, coalescing, conversions
from pantile.compiler.mma import batched, compensation, hoisting, lookahead, operands, selection, slices, tf32, waits
from pantile.compiler.pipeline import (
    cp_async,
    double_buffering,
    early_reads,
    edges,
    epilogue,
    overlap,
    ping_pong,
    prefetch,
    producer,
    rings,
    roles,
    stores,
    writer,
)
from pantile.compiler.split import cluster, shards
from pantile.compiler.tile import (
    accumulation,
    approximation,
    atomics,
    batches,
    block_scales,
    deferral,
    exponents,
    float4,
    interleaving,
    load_order,
    masks,
    peeling,
    predication,
    recomputation,
    redundancy,
    skipping,
    slice_lengths,
    sorts,
    swap_operands,
    taps,
    thread_softmax,
    widening,
)
from pantile.ir.scheduled import Boxes, Vectors

TILE = {"m": 64, "n": 64, "k": 64}
LARGE = {"m": 128, "n": 256, "k": 64}


def small_gemm(target="sm_90a", specs=SQUARES, tile=TILE, **fields):
    return specialised(gemm, specs, target, tile=tile, **{"warps": 4, "stages": 3, **fields})


def attention(**fields):
    return specialised(two_dots, HEADS, tile={"m": 128, "n": 64}, warps=8, stages=2, **fields)


def test_every_pass_has_a_test_here_and_a_line_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    assert [each.__name__ for each in driver.PASSES if f"`{each.__name__}`" not in page] == []
    assert [each.__name__ for each in driver.PASSES if f"test_{each.__name__}" not in vars(sys.modules[__name__])] == []


@pt.kernel("m d, n d, m n! -> m n")
def repeats_loads(q, k, seen, y):
    m = pt.tile("m")
    for n in pt.steps("n"):
        y[m, n] = q[m, :] @ k[n, :].T + pt.sum(k[n, :], 1) + seen[m, n]
        seen[m, n] = 0
        y[m, n] += seen[m, n]


def repeated():
    return specialised(repeats_loads, [spec(64, 64), spec(256, 64), spec(64, 256)], tile={"m": 64, "n": 64})


def loaded(block):
    return [op.attrs["tensor"] for op in block.ops if op.name == "load"]


def test_merge_loads():
    before, after = around(redundancy.merge_loads, repeated())
    assert [loaded(consumer_loop(program)).count("k") for program in (before, after)] == [2, 1]
    assert loaded(consumer_loop(after)).count("seen") == 2  # there is a write between them


def test_settle_slice_lengths():
    before, after = around(slice_lengths.settle_slice_lengths, specialised(turned, [spec(64, 72)]))
    assert [len({op.operands[-1] for op in named(program, "store")}) for program in (before, after)] == [2, 1]


def test_interleave_stores():
    before, after = around(interleaving.interleave_stores, specialised(turned, [spec(64, 72)]))
    assert [[op.attrs["index"][1].step for op in named(x, "store")] for x in (before, after)] == [[2, 2], [1]]


def test_hoist_invariants():
    _, after = around(redundancy.hoist_invariants, repeated())
    assert loaded(after.body) == ["q"] and "q" not in loaded(consumer_loop(after))


def test_group_loads():
    @pt.kernel("n, n -> n")
    def root_plus(x, y, z):
        n = pt.tile("n")
        z[n] = pt.sqrt(x[n]) + y[n]

    programs = around(load_order.group_loads, specialised(root_plus, [spec(4096)] * 2, tile={"n": 1024}, warps=4))
    assert [order(program.body, "load", "sqrt").index("sqrt") for program in programs] == [1, 2]


def test_accumulate_in_dots():
    before, after = around(accumulation.accumulate_in_dots, textbook.compiled("plain"))
    assert [[len(op.operands) for op in named(program, "dot")] for program in (before, after)] == [[2, 2], [2, 3]]


def test_insert_masks():
    before, after = around(masks.insert_masks, specialised(row_max, [spec(8, 100)], tile={"m": 4}))
    assert any(axis.extent for axis in named(before, "load")[0].result.type.axes)
    assert not any(axis.extent for op in after.body.walk() for x in op.results for axis in x.type.axes)
    assert named(after, "reduce")[0].operands[0].op.operands[1].constant == float("-inf")
    assert not named(around(masks.insert_masks, small_gemm())[1], "mask")  # a load's padding is zero already


def test_widen_operands():
    bytes_ = [spec(256, 256, dtype=pt.float8_e4m3fn)] * 2
    _, after = around(widening.widen_operands, small_gemm("sm_80", bytes_))
    assert [x.dtype for x in named(after, "dot")[0].operands[:2]] == [pt.bfloat16] * 2
    with pytest.raises(AssertionError, match="changed nothing"):
        around(widening.widen_operands, small_gemm("sm_89", bytes_))


def test_overlap_dots():
    _, after = around(overlap.overlap_dots, attention(overlap=True))
    assert order(named(after, "if")[0].blocks[0], "dot", "for") == ["dot", "for", "dot"]
    assert order(consumer_loop(after), "dot", "cast") == ["dot", "dot", "cast"]


def test_swap_operands():
    before, after = around(swap_operands.swap_operands, small_gemm(tile={**TILE, "m": 16}))
    assert [named(x, "dot")[0].result.shape for x in (before, after)] == [(16, 64), (64, 16)]
    assert [axis.name for axis in named(after, "dot")[0].result.type.axes] == ["n", "m"]


@pytest.mark.parametrize(("target", "name"), [("sm_90a", "wgmma"), ("sm_80", "mma.sync"), ("gfx942", "v_mfma")])
def test_select_instructions(target, name):
    mma = named(around(selection.select_instructions, small_gemm(target))[1], "dot")[0].attrs["mma"]
    assert (mma.async_instruction or mma.instruction).name.startswith(name)
    assert mma.c.shape == (64, 64) and mma.c.holders == 4 * (64 if target == "gfx942" else 32)


def test_fold_exponents():
    _, after = around(exponents.fold_exponents, textbook.compiled("causal"))
    assert order(consumer_loop(after), "if", "mask", "exponent", "exp2") == ["if", "exponent", "exp2"]


def test_skip_masks():
    _, after = around(skipping.skip_masks, textbook.compiled("capped"))
    (branch,) = (op for op in consumer_loop(after).ops if op.name == "if")
    assert [[op.name for op in block.ops] for block in branch.blocks] == [[], ["where", "mask"]]


def row_statistics():
    return specialised(
        reductions.statistics, [spec(8, 1000)], constants={"guard": False}, tile=reductions.ROWS.tile, warps=4, stages=1
    )


def test_approximate_functions():
    _, after = around(approximation.approximate_functions, row_statistics())
    assert {op.attrs["flush"] for op in named(after, "exp")} == {True}


def test_keep_softmax_in_threads():
    _, after = around(thread_softmax.keep_softmax_in_threads, row_statistics())
    assert order(consumer_loop(after), "reduce", "thread_reduce") == ["thread_reduce"] * 3


def test_defer_reductions():
    _, after = around(deferral.defer_reductions, textbook.compiled("plain"))
    assert order(consumer_loop(after), "reduce", "thread_reduce") == ["reduce", "thread_reduce"]


def test_choose_tma_rings():
    _, after = around(rings.choose_tma_rings, small_gemm(tile=LARGE, warps=8, cluster={"m": 2}))
    a, b = (op.attrs["ring"] for op in named(after, "load"))
    assert isinstance(a.copy, Boxes) and (a.stages, a.copy.ranks, b.copy.ranks) == (3, 1, 2)
    assert [op.result.type.storage.buffer.space for op in named(after, "load")] == ["shared", "cluster"]
    a, b = (op.attrs["ring"] for op in named(around(rings.choose_tma_rings, small_gemm(lockstep=True))[1], "load"))
    assert b.lead is a and a.followed_bytes == 64 * 64 * 2


def test_choose_cp_async_rings():
    for op in named(around(cp_async.choose_cp_async_rings, small_gemm("sm_80"))[1], "load"):
        assert isinstance(op.attrs["ring"].copy, Vectors) and op.attrs["ring"].copy.width == 8
        assert op.result.type.storage.buffer.size == 3 * 64 * 64 * 2


def test_prefetch_to_registers():
    _, after = around(prefetch.prefetch_to_registers, small_gemm("gfx942"))
    body = consumer_loop(after)
    assert named(body, "dot")[0].operands[:2] == body.params[2:]
    assert body.yields[1:] == [op.result for op in named(body, "load")]


def test_assign_layouts():
    _, after = around(assignment.assign_layouts, small_gemm())
    (dot,), (store,) = named(after, "dot"), named(after, "store")
    assert dot.result.type.layout == store.operands[2].type.layout == dot.attrs["mma"].c


def test_place_operands():
    first, second = named(around(operands.place_operands, attention())[1], "dot")
    assert [x.op.name for x in first.operands] == ["matrix_view"] * 2
    assert second.operands[0].op.name == "mask" and second.operands[0].type.storage is None
    (dot,) = named(around(operands.place_operands, small_gemm("gfx942"))[1], "dot")
    assert [x.op.operands[0].op.name for x in dot.operands[:2]] == ["write_shared"] * 2


def test_predicate_neutral_operands():
    @pt.kernel("m n, m -> m n")
    def shift(x, peak, y, *, neutral):
        m = pt.tile("m")
        column = peak[m][:, None]
        y[m, :] = x[m, :] - pt.where(column > 1e9, column, neutral)

    def shifted(neutral):
        specs = [spec(8, 4096, dtype=pt.float32), spec(8, dtype=pt.float32)]
        return specialised(shift, specs, constants={"neutral": neutral}, tile={"m": 1}, warps=4)

    (op,) = named(around(predication.predicate_neutral_operands, shifted(0.0))[1], "predicated")
    assert op.attrs["kind"] == "sub" and op.operands[2].op.name == "gt"
    assert not named(shifted(-0.0).scheduled_program, "predicated")  # -0.0 - -0.0 is 0.0


def test_create_roles():
    before, after = around(roles.create_roles, small_gemm(persistent=True, group=4))
    role, region = roles.consumer(after)
    assert (role.first, role.threads, role.barrier) == (0, 128, 0)
    assert region.ops[0].attrs == {"persistent": True, "group": 4, "balance": None}
    assert len(region.ops[0].blocks[0].ops) == len(before.body.ops)


def test_specialise_warps():
    _, after = around(producer.specialise_warps, small_gemm(tile=LARGE, warps=8))
    (top,) = after.body.ops
    assert [(x.name, x.threads, x.registers) for x in top.attrs["roles"]] == [
        ("consumer", 256, 232),
        ("producer", 128, 40),
    ]
    consuming, producing = map(consumer_loop, top.blocks)
    assert order(producing, "advance", "acquire", "async_copy", "dot") == ["advance", "acquire", "async_copy"] * 2
    assert order(consuming, "wait", "dot", "release", "load") == ["wait", "wait", "dot", "release", "release"]


def test_hoist_operand_reads():
    @pt.kernel("m d, n d -> m n")
    def scores(q, k, s):
        m = pt.tile("m")
        queries = (q[m, :] * 2).astype(q.dtype)
        for n in pt.steps("n"):
            s[m, n] = pt.dot(queries, k[n, :].T)

    _, after = around(
        hoisting.hoist_operand_reads, specialised(scores, HEADS[:2], tile={"m": 128, "n": 32}, warps=8, stages=2)
    )
    first, rest = named(after, "dot")
    assert (first.attrs["inner"], rest.attrs["inner"]) == (range(48), range(48, 64))
    assert first.operands[0].op not in consumer_loop(after).ops and rest.operands[2] is first.result


def test_pipeline_cp_async():
    _, after = around(cp_async.pipeline_cp_async, small_gemm("sm_80"))
    body = consumer_loop(after)
    steps = ["wait", "acquire", "dot", "async_copy", "async_copy", "commit"]
    assert order(body, *steps, "load") == steps
    assert [op.attrs["pending"] for op in named(after, "wait")] == [1, 0]
    assert len(named(after, "commit")) == 3  # two of them in the prologue


def test_insert_conversions():
    @pt.kernel("m n -> m 64")
    def middle(x, y):
        m = pt.tile("m")
        y[m, :] = x[m, :][:, 3:67]

    _, after = around(conversions.insert_conversions, specialised(middle, SQUARES[:1], tile={"m": 8}))
    assert named(after, "read_shared")[0].attrs["start"] == (0, 3) and not named(after, "slice")
    assert [text for text, _ in after.notes] == ["a slice goes through shared memory"]
    _, after = around(conversions.insert_conversions, specialised(row_max, [spec(8, 4096)], tile={"m": 1}, warps=4))
    assert [op.result.shape for op in named(after, "partial_reduce", "reduce")] == [(1, 4), (1, 1)]
    assert named(after, "convert_layout")[0].attrs["scratch"].buffer.size == 16


def test_insert_mma_waits():
    names = "async_dot", "dot_wait", "cast", "release"
    _, after = around(waits.insert_mma_waits, attention())
    steps = ["async_dot", "dot_wait", "release", "cast", "async_dot", "dot_wait", "release"]
    assert order(consumer_loop(after), *names) == steps
    _, after = around(waits.insert_mma_waits, small_gemm())  # a step waits for the dot of the step before
    assert [op.attrs["pending"] for op in named(after, "dot_wait")] == [1, 0]
    assert named(after, "release")[0].operands == consumer_loop(after).params[2:]


def test_insert_ping_pong():
    _, after = around(ping_pong.insert_ping_pong, attention(turns=True))
    steps = ["take_turn", "async_dot", "pass_turn", "dot_wait"]
    assert order(consumer_loop(after), *steps) == steps * 2
    assert [(op.name, op.attrs.get("group")) for op in roles.consumer(after)[1].ops[::2]] == [
        ("pass_turn", 1),
        ("take_turn", 0),
    ]


def test_slice_dots():
    _, after = around(slices.slice_dots, small_gemm("sm_80"))
    body = consumer_loop(after)
    assert order(body, "dot", "commit") == ["dot", "commit", "dot", "dot", "dot"]
    assert named(body, "dot")[0].operands[:2] == body.params[2:]  # the fragments that the step before read
    assert len(named(after, "dot")) == 5


def test_exchange_partials():
    before, after = around(cluster.exchange_partials, small_gemm(split={"k": 4}))
    assert [len(named(before, name)) for name in ("store", "load")] == [2, 4]
    assert [len(named(after, name)) for name in ("write_partial", "cluster_sync", "read_partial", "load")] == [
        1,
        1,
        4,
        0,
    ]
    assert {op.result.shape for op in named(after, "read_partial")} == {(16, 64)}
    assert len(named(after, "write_partial")[0].attrs["buffer"].reuses) == 2


def test_coalesce_accesses():
    before, after = around(coalescing.coalesce_accesses, small_gemm("sm_80"))
    assert [named(x, "store")[0].operands[2].type.layout.run(1) for x in (before, after)] == [2, 8]
    _, after = around(coalescing.coalesce_accesses, specialised(add_transposed, SQUARES, tile={"m": 64, "n": 64}))
    assert [op.result.type.layout.run(1) for op in named(after, "load")] == [8, 8]
    assert [text for text, _ in after.notes] == ["a [64, 64] tile changes layout through shared memory"]


@pytest.mark.parametrize(
    ("tile", "stages", "persistent", "slots", "piece"),
    [
        (LARGE, 3, True, 1, (64, 256)),
        (LARGE, 4, True, 2, (64, 64)),
        (LARGE, 4, False, 1, (64, 256)),  # over the rings
        ({"m": 240, "n": 128, "k": 64}, 4, True, 2, (80, 64)),  # swapped, so a warpgroup has only one panel
    ],
)
def test_stage_stores(tile, stages, persistent, slots, piece):
    _, after = around(stores.stage_stores, small_gemm(tile=tile, warps=8, stages=stages, persistent=persistent))
    staging = named(after, "async_store")[0].attrs["staging"]
    assert (staging.slots, staging.piece.shape) == (slots, piece)
    assert not named(after, "store") and roles.consumer(after)[1].ops[-1].name == "store_wait"


@pytest.mark.parametrize(("slope", "is_staged"), [(2, True), (1, False), (0, False)])
def test_a_loop_stores_through_tma_if_its_steps_do_not_overlap(slope, is_staged):
    @pt.kernel("s m k, k n, 64 m n!")
    def blockwise(a, b, c):
        for s in range(pt.size("s")):
            c[s * slope // 2, :, :] = pt.dot(a[s, :, :], b[:, :])

    specs = [pt.TensorSpec(shape, pt.bfloat16) for shape in ((8, 64, 64), (64, 64), (64, 64, 64))]
    program = specialised(blockwise, specs, warps=4, stages=1)
    assert bool(named(program.scheduled_program, "async_store")) == is_staged


def test_a_vector_is_computed_where_a_thread_has_fewest_elements():
    @pt.kernel("m k, m -> m m")
    def scaled_gram(a, logs, c):
        scales = pt.exp2(logs[:])
        c[:, :] = pt.dot(a[:, :], a[:, :].T) * scales[None, :] * scales[:, None]

    specs = [pt.TensorSpec((64, 64), pt.bfloat16), pt.TensorSpec((64,), pt.float32)]
    _, after = around(assignment.assign_layouts, specialised(scaled_gram, specs, warps=4, stages=1))
    assert named(after, "exp2")[0].result.type.layout.count == 2


@pytest.mark.parametrize(("loader", "in_registers"), [(True, 0), (False, 2)])
def test_round_to_tf32(loader, in_registers):
    @pt.kernel("m k, n k -> m n")
    def rough(a, b, c):
        m, n = pt.tile("m n")
        for k in pt.steps("k"):
            pt.atomic_add(c, (m, n), pt.dot(a[m, k], b[n, k].T, precision="tf32"))

    specs = [pt.TensorSpec((128, 128), pt.float32)] * 2
    _, after = around(tf32.round_to_tf32, specialised(rough, specs, tile=TILE, warps=4, stages=2, loader=loader))
    assert len(named(after, "round_tf32")) == in_registers
    assert not loader or [op.attrs["ring"].copy.map.tf32 for op in named(after, "load")] == [True, True]


def test_wait_ahead():
    @pt.kernel("m k, n k -> m n", schedule=pt.Schedule(tile={"k": 64}))
    def rescaled(a, b, c):
        m, n = pt.tile("m n")
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k"):
            acc += pt.dot(a[m, k], b[n, k].T) * k.start
        c[m, n] = acc

    tile = {"m": 128, "n": 64, "k": 64}
    _, after = around(lookahead.wait_ahead, specialised(rescaled, SQUARES, tile=tile, warps=8, stages=4, lockstep=True))
    assert len(named(after, "wait_ahead")) == 2 and named(after, "async_dot")[0].attrs["ahead"]


def test_mark_unused_padding():
    _, after = around(edges.mark_unused_padding, small_gemm())
    assert [op.attrs["loose"] for op in named(after, "load")] == [0, 1]


def test_allocate_shared_memory():
    _, after = around(allocation.allocate_shared_memory, small_gemm("sm_80"))
    buffers = {x.name: x for op in after.body.walk() for x in allocation.buffers_of(op)}
    assert (after.launch.threads, after.launch.shared_bytes) == (128, 2 * 3 * 64 * 64 * 2)
    assert {buffers["a_ring"].offset, buffers["b_ring"].offset} == {0, 3 * 64 * 64 * 2}
    assert buffers["exchange"].offset == 0  # the rings are dead by then


def test_overlap_operands():
    fields = {"tile": {"m": 128, "n": 32, "k": 32}, "warps": 8, "stages": 2, "loader": True, "overlap": True}
    before, after = around(overlap.overlap_operands, specialised(shifted_gemm, SQUARES, **fields))
    assert order(consumer_loop(before), "add", "dot")[-2:] == ["add", "dot"]
    (dot,) = named(consumer_loop(after), "dot")
    assert dot.operands[0] in consumer_loop(after).params


def privatized_counts():
    return specialised(count, [spec(4096, dtype=pt.int32)], tile={"n": 256}, privatize={"counts": 64}, persistent=True)


def test_plan_atomics():
    _, after = around(atomics.plan_atomics, privatized_counts())
    (atomic,) = named(after, "atomic")
    assert atomic.attrs["window"].cells == 64


def test_open_windows():
    _, after = around(atomics.open_windows, privatized_counts())
    assert [op.name for op in after.body.ops[0].blocks[0].ops] == ["window_start", "programs", "window_flush"]


def test_prefetch_epilogues():
    specs = spec(256, 64), spec(256, 64), spec(256, dtype=pt.float32), spec(256, 256), spec(256, 256, dtype=pt.float32)
    compiled = specialised(finished_gemm, specs, tile={"m": 128, "n": 256, "k": 32}, warps=8, stages=2, loader=True)
    _, after = around(epilogue.prefetch_epilogues, compiled)
    ops = named(after, "programs")[0].blocks[0].ops
    before_loop = ops[: next(i for i, op in enumerate(ops) if op.blocks)]
    early = {op.attrs["tensor"]: op.name for op in before_loop if "tensor" in op.attrs}
    assert early == {"scales": "load", "y": "prefetch"}
    assert [op.attrs["tensor"] for op in named(after, "async_copy")] == ["x", "w", "residual"]


def test_mark_taps():
    compiled = specialised(filtered, [spec(8, 256)] * 2, constants={"step": 1, "shifts": (0, 1)})
    _, after = around(taps.mark_taps, compiled)
    assert [op.attrs["tap"] for op in named(after, "load")] == [1, 1]


@pt.kernel("m k, m j, n k, n j -> m n: float32")
def scaled_dot(a, a_scales, b, b_scales, c):
    m, n = pt.tile("m n")
    c[m, n] = pt.dot(a[m, :], b[n, :].T, a_scale=a_scales[m, :], b_scale=b_scales[n, :].T)


def microscaled():
    specs = [spec(64, 128, dtype=pt.float4_e2m1fn), spec(64, 4, dtype=pt.float8_e8m0fnu)] * 2
    return specialised(scaled_dot, specs, tile={"m": 64, "n": 64}, warps=4, stages=1)


def test_apply_block_scales():
    programs = around(block_scales.apply_block_scales, microscaled())
    assert [len(named(program, "block_scale")) for program in programs] == [2, 0]


def test_widen_float4():
    packed = [spec(256, 256, dtype=pt.float4_e2m1fn)] * 2
    programs = around(float4.widen_float4, small_gemm(specs=packed))
    assert [named(program, "dot")[0].operands[0].dtype for program in programs] == [pt.float4_e2m1fn, pt.bfloat16]


@pt.kernel("m n -> m n")
def sort_rows(x, y):
    m = pt.tile("m")
    y[m, :] = pt.sort(x[m, :], 1)


def sorting(length, rows=4):
    return specialised(sort_rows, [spec(8, length)], tile={"m": rows, "n": length}, warps=4)


def test_fit_sorts():
    programs = around(sorts.fit_sorts, sorting(68))
    assert [named(program, "sort")[0].operands[0].shape for program in programs] == [(4, 68), (4, 128)]


def test_plan_axis_ops():
    """Only a row that is longer than a warp's share goes through shared memory."""
    ops = [named(around(along.plan_axis_ops, sorting(*tile))[1], "sort")[0] for tile in ((64, 8), (1024, 1))]
    assert ["buffer" in op.attrs for op in ops] == [False, True]


@pt.kernel("g m k, g k n -> g m n")
def batched_gemm(a, b, c):
    g, m, n = pt.tile("g m n")
    c[g, m, n] = a[g, m, :] @ b[g, :, n]


def batch_of(count):
    return specialised(batched_gemm, [spec(8, 64, 64)] * 2, tile={"g": count, "m": 64, "n": 64}, warps=4, stages=1)


def test_flatten_batches():
    programs = around(batches.flatten_batches, batch_of(1))
    assert [order(program.body, "dot", "batched_dot") for program in programs] == [["batched_dot"], ["dot"]]


def test_select_batched_instructions():
    mma = named(around(batched.select_batched_instructions, batch_of(2))[1], "batched_dot")[0].attrs["mma"]
    assert mma.instruction.name.startswith("mma.sync") and mma.c.shape == (2, 64, 64)


def test_place_batched_operands():
    (dot,) = named(around(batched.place_batched_operands, batch_of(2))[1], "batched_dot")
    assert [x.op.name for x in dot.operands[:2]] == ["matrix_view"] * 2


def test_expand_float32_dots():
    floats = [spec(256, 256, dtype=pt.float32)] * 2
    before, after = around(
        compensation.expand_float32_dots, small_gemm(specs=floats, tile={**TILE, "k": 32}, emulate=True)
    )
    assert [{op.operands[0].dtype for op in named(x, "dot")} for x in (before, after)] == [{pt.float32}, {pt.bfloat16}]
    assert named(after, "mend_dot")


@pt.kernel("m n -> m n")
def below_the_max(x, y):
    m = pt.tile("m")
    row = x[m, :]
    y[m, :] = row - pt.max(row, 1, keepdims=True)


def _long_rows(n, **fields):
    return specialised(below_the_max, [spec(9, n)], tile={"m": 1}, warps=4, stages=1, **fields)


def test_peel_rows():
    _, after = around(peeling.peel_rows, _long_rows(4001))
    assert [op.result.shape for op in named(after, "load")] == [(1, 4096), (1, 8), (1, 8)]
    assert len(named(after, "reduce")) == len(named(after, "store")) == 3


def test_shard_tiles():
    _, after = around(shards.shard_tiles, _long_rows(4096, cluster={"n": 4}))
    assert [op.result.shape for op in named(after, "load")] == [(1, 1024)]
    assert order(after.body, "reduce", "cluster_reduce") == ["reduce", "cluster_reduce"]
    assert after.grid[-1].cluster == 4


def test_recompute_tiles():
    before, after = around(recomputation.recompute_tiles, _long_rows(4096, cluster={"n": 2}))
    assert (held_bytes(before), held_bytes(after)) == (4 * 2048, 2 * 2048)


def gradients():
    specs = *[spec(256, 128, dtype=pt.float16)] * 3, spec(256, dtype=pt.float32)
    return specialised(both_ways, specs, tile={"m": 64, "n": 128}, warps=8, stages=2)


def test_read_early():
    before, after = around(early_reads.read_early, gradients())
    assert order(consumer_loop(before), "read_shared", "async_dot")[:3] == ["async_dot", "async_dot", "read_shared"]
    assert order(consumer_loop(after), "read_shared", "async_dot")[:3] == ["read_shared", "async_dot", "async_dot"]


def test_double_buffer_operands():
    _, after = around(double_buffering.double_buffer_operands, gradients())
    (write,) = named(after, "write_shared")
    assert write.result.type.storage.buffer.size == 2 * write.result.type.storage.tile.bytes


def test_add_writer():
    before, after = around(writer.add_writer, gradients())
    assert [op.name for op in named(before, "store_wait", "issue_store")] == ["store_wait"]
    assert [op.name for op in named(after, "store_wait", "issue_store")] == ["issue_store"] * 2
