"""Indices out of range: an error in the interpreter; on a GPU a row of NaN, or an error at a later call."""

import contextlib

import numpy as np
import pytest

import pantile as pt
from pantile import ops
from pantile.simulator.ops import table

CHIPS = ("sm_90a", "sm_80", "gfx942")
HALF = np.float16


def ints(values):
    return np.array(values, np.int64)


def ones(*shape):
    return np.ones(shape, HALF)


def nan_rows(y):
    """Which entries of the first axis are NaN. None is partly so."""
    nan = np.isnan(y).reshape(len(y), -1)
    assert (nan.all(1) == nan.any(1)).all()
    return np.flatnonzero(nan.all(1)).tolist()


@contextlib.contextmanager
def never_reported(monkeypatch):
    """What a GPU's call gives, before a later one raises."""
    monkeypatch.setitem(table.MEANINGS, "check", lambda run, op: lambda strand, holds: None)
    with pt.simulate():
        yield


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
def test_a_position_outside_the_table(bad, interleaved):
    """Half of each head is turned."""
    q, tables, positions = ones(3, 2, 16), (ones(4, 4), 0 * ones(4, 4)), ints([3, bad, -1])
    caches = np.zeros((2, 1, 4, 2, 16), HALF)
    calls = {
        "rope": lambda: [x[0] for x in ops.rope(q[None], q[None], *tables, positions=positions, **options)],
        "rope_and_cache": lambda: [
            ops.rope_and_cache(q, q, q, *tables, positions, *caches, ints([0, 1, 2]), **options),
            caches[0, 0],
        ],
    }
    options = {"interleaved": interleaved}
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name}: positions .*, got {bad}"):
            call()
        with pt.simulate():
            for y in call():
                assert nan_rows(y) == [1] and (y[0] == 1).all() and y[2, 0].tolist() == [0] * 8 + [1] * 8


@pytest.mark.parametrize("bad", [64, -2, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("chip", [None, "sm_90a", "gfx942"])
def test_a_slot_outside_the_cache(chip, bad):
    room, x = np.zeros((2, 6, 16, 1, 8), HALF), ones(3, 1, 8)
    with pt.simulate(chip) if chip else contextlib.nullcontext():
        ops.write_kv_cache(x, x, *room[:, 1:5], ints([-1, -1, 63]))
        with pytest.raises(ValueError, match="write_kv_cache: slots"):
            ops.write_kv_cache(x, x, *room[:, 1:5], ints([63, bad, -1]))
        with pytest.raises(ValueError, match="rope_and_cache: slots"):
            ops.rope_and_cache(x, x, x, ones(1, 4), 0 * ones(1, 4), ints([0] * 3), *room[:, 1:5], ints([63, bad, -1]))
    assert np.argwhere(room.any((3, 4))).tolist() == [[0, 4, 15], [1, 4, 15]]


def attend(operator, table, lengths, page=16, **options):
    """Every key of the four pages has a value of ones."""
    q, cache = ones(len(lengths), 1, 2, 32), ones(4, page, 1, 32)
    if operator == "mla_decode":
        return ops.mla_decode(q, cache[:, :, 0], ints(table), ints(lengths), value_dim=32, return_lse=True)
    return ops.paged_attention(q, cache, cache, ints(table), ints(lengths), return_lse=True, **options)


@pytest.mark.parametrize(
    ("row", "length", "argument"),
    [
        ([0, 99], 20, "block_table"),
        ([4, 1], 1, "block_table"),
        ([0, 2**32 + 1], 17, "block_table"),
        ([-2, -2], 20, "block_table"),
        ([0, -1], 20, "block_table"),
        ([-1, 0], 20, "block_table"),
        ([0, 1], 999, "seq_lens"),
        ([0, 1], 33, "seq_lens"),
        ([0, 1], -2, "seq_lens"),
        ([0, 1], 2**32 + 5, "seq_lens"),
    ],
)
@pytest.mark.parametrize("operator", ["paged_attention", "mla_decode"])
def test_a_page_or_a_length_out_of_range(operator, row, length, argument):
    """The others are a whole sequence, one that ends before a bad entry, and two of padding."""
    table, lengths = [[2, 3], row, [1, 99], [-1, -1], [99, 99]], [32, length, 16, 20, -1]
    for given in ((table, lengths), ([row], [length])):
        with pytest.raises(ValueError, match=f"{operator}: {argument}"):
            attend(operator, *given)
    with pt.simulate():
        y, lse = attend(operator, table, lengths)
        assert nan_rows(y) == nan_rows(lse) == [1] and (y[[0, 2]] == 1).all() and (y[3:] == 0).all()
        assert nan_rows(attend(operator, [row], [length])[0]) == [0]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("invariant", [False, True])
def test_every_entry_of_a_long_table_that_is_read_is_checked(chip, invariant):
    """Several programs share a sequence, unless it is `batch_invariant`. The window leaves the first 20 entries."""
    table = np.zeros((5, 560), np.int64)
    table[0, :20], table[0, 550:] = 99, 99
    table[1, 20], table[2, 549], table[3, 533], table[4, :256] = 4, 4, -1, -1
    with pt.simulate(chip):
        y, _ = attend("paged_attention", table, [550] * 5, 1, window=(529, 0), batch_invariant=invariant)
    assert nan_rows(y) == [1, 2, 3, 4] and (y[0] == 1).all()


@pytest.mark.parametrize(
    ("offsets", "spoilt"), [([0, 2, 7], range(2, 6)), ([-1, 2, 6], range(2)), ([0, 2**32 + 2, 6], range(6))]
)
def test_offsets_outside_the_tokens(offsets, spoilt, monkeypatch):
    q, cache, table, starts = ones(6, 1, 32), ones(1, 16, 1, 32), ints([[0], [0]]), ints(offsets)
    calls = {
        "paged_attention: cu_seqlens_q": lambda: ops.paged_attention(
            q, cache, cache, table, ints([9, 9]), cu_seqlens_q=starts
        ),
        "causal_conv1d: cu_seqlens": lambda: ops.causal_conv1d(ones(1, 6, 8), ones(8, 2), cu_seqlens=starts)[0][0],
    }
    for message, call in calls.items():
        for place in (contextlib.nullcontext(), pt.simulate()):
            with place, pytest.raises(ValueError, match=message):
                call()
    with never_reported(monkeypatch):
        assert [nan_rows(call()) for call in calls.values()] == [list(spoilt)] * 2


def test_a_wrong_offset_among_many_empty_sequences():
    offsets = ints([0] * 700 + [3])
    offsets[600] = -1
    with pt.simulate(), pytest.raises(ValueError, match="causal_conv1d: cu_seqlens"):
        ops.causal_conv1d(ones(1, 3, 8), ones(8, 2), cu_seqlens=offsets)


@pytest.mark.parametrize(
    ("offsets", "right"), [((2, 4, 7), 4), ((-4, 3, 6), 0), ((4, 1, 2), 4), ((6, 0, 6), 6), ((2, 2**32 + 3, 6), 2)]
)
def test_groups_that_fall_or_leave_the_rows(offsets, right, monkeypatch):
    given = ones(6, 8), ones(3, 8, 8), ints(offsets)
    for place in (contextlib.nullcontext(), pt.simulate()):
        with place, pytest.raises(ValueError, match="grouped_matmul: offsets"):
            ops.grouped_matmul(*given)
    with never_reported(monkeypatch):
        c = ops.grouped_matmul(*given)
    assert (c[:right] == 8).all() and nan_rows(c) == list(range(right, 6))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["eager", "compiled", "graph"])
def test_on_a_gpu_nothing_waits(way):
    torch = pytest.importorskip("torch")
    x, cos = torch.ones(3, 1, 64, device="cuda").bfloat16(), torch.ones(4, 32, device="cuda")
    caches = [x.new_zeros(4, 16, 1, 64) for _ in "kv"]
    positions, slots, lengths = (torch.tensor(each, device="cuda") for each in ([0, 1, 2], [0, 16, 32], [1, 1, 1]))
    table = torch.tensor([[0, -1], [1, -1], [2, -1]], device="cuda")

    def step():
        q = ops.rope_and_cache(x, x, x, cos, cos, positions, *caches, slots)
        return ops.paged_attention(q[:, None], *caches, table, lengths)

    run = torch.compile(step, fullgraph=True) if way == "compiled" else step
    assert (run() == 1).all()
    if way == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        run = lambda: graph.replay() or result  # noqa: E731

    for ids, place, bad in ((positions, 1, 4), (table, (1, 0), 99), (lengths, 1, 999), (slots, 1, 64)):
        good, ids[place] = ids[place].clone(), bad
        torch.cuda._sleep(1 << 28)  # so that the calls are queued before the GPU finds anything
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not torch.cuda.current_stream().query()
        assert nan_rows(y.float().cpu().numpy()) == ([] if ids is slots else [1])
        ids[place] = good
        if ids is slots:
            with pytest.raises(pt.CheckError, match="rope_and_cache: slots"):
                ops.add(x, x)
        assert (run() == 1).all()


@pytest.mark.gpu
def test_under_jax_on_a_gpu():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    x, cache, write = jax.numpy.ones((1, 1, 64)), jax.numpy.zeros((4, 16, 1, 64)), jax.jit(ops.write_kv_cache)
    assert not np.asarray(write(x, x, cache, cache, jax.numpy.array([64]))[0]).any()
    with pytest.raises(Exception, match="write_kv_cache: slots"):
        jax.block_until_ready(write(x, x, cache, cache, jax.numpy.array([63])))
    assert np.asarray(write(x, x, cache, cache, jax.numpy.array([63]))[0]).sum() == 64
