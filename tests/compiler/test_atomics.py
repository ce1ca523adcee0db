"""Atomic sums go by vectors, and small targets are gathered in shared memory."""

from dataclasses import replace

import numpy as np
import pytest
from tests.compiler.kernels import named, spec, specialised

import pantile as pt
from pantile.compiler.scheduler.windows import worthwhile_windows
from pantile.targets import find


@pt.kernel("t d, t: int64, v d! -> ")
def scatter_rows(rows, ids, table):
    t, d = pt.tile("t d")
    pt.atomic_add(table, (ids[t], d), rows[t, d])


@pt.kernel("n, n: int32, bins! -> ")
def scatter(x, ids, table, *, kind):
    n = pt.tile("n")
    getattr(pt, f"atomic_{kind}")(table, ids[n], x[n])


@pt.kernel("m n -> (): float32 = 0, n: float32 = 0")
def totals(x, whole, columns):
    m, n = pt.tile("m n")
    pt.atomic_add(whole, (), pt.sum(x[m, n]))
    pt.atomic_add(columns, n, pt.sum(x[m, n], 0))


@pt.kernel("m n, n!, 3! ->")
def whole_rows(x, columns, peaks):
    m = pt.tile("m")
    pt.atomic_add(columns, pt.span("n"), pt.sum(x[m, :], 0))
    for i in range(pt.size("m") % 3):
        pt.atomic_max(peaks, 1, (pt.max(x[m, :]) + i).astype(peaks.dtype))


@pt.kernel("n: int32 -> n: int32, 8: int32 = 0")
def ranks(ids, rank, counts):
    n = pt.tile("n")
    rank[n] = pt.atomic_add(counts, ids[n], 1)


def rows_case(dtype, groups, width, tokens=37):
    random = np.random.default_rng(0)
    rows, ids = random.integers(-2, 3, (tokens, width)), random.integers(-1, groups + 1, tokens)
    expected, inside = np.ones((groups, width)), (ids >= 0) & (ids < groups)
    np.add.at(expected, ids[inside], rows[inside])
    return rows.astype(dtype.numpy), ids, np.ones((groups, width), dtype.numpy), expected


@pytest.mark.parametrize("width", [64, 40, 37])
@pytest.mark.parametrize(("target", "dtype"), [("sm_90a", pt.float32), ("sm_90a", pt.bfloat16), ("gfx942", pt.float16)])
def test_gathered_rows_are_added_by_vectors(target, dtype, width):
    rows, ids, table, expected = rows_case(dtype, 5, width)
    with pt.simulate(target):
        scatter_rows.using(pt.Schedule(tile={"t": 16, "d": 64}, warps=2))(rows, ids, table)
    np.testing.assert_array_equal(table.astype(float), expected)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [("sm_90a", pt.float32, "v4.f32"), ("sm_120", pt.bfloat16, "v4.bf16x2"), ("sm_80", pt.float16, "noftz.f16x2")],
)
def test_the_widest_sum_is_chosen(target, dtype, instruction):
    specs = spec(64, 256, dtype=dtype), spec(64, dtype=pt.int64), spec(4096, 256, dtype=dtype)
    compiled = scatter_rows.using(pt.Schedule(tile={"t": 8, "d": 256})).compile(*specs, target=target)
    assert instruction in compiled.source
    assert compiled.resources.shared_bytes == 0


@pytest.mark.parametrize("cells", [100, 200, 2048])
@pytest.mark.parametrize(("target", "dtype"), [("sm_90a", pt.bfloat16), ("gfx942", pt.float32)])
def test_rows_are_gathered_in_a_window_if_they_fit(target, dtype, cells):
    rows, ids, table, expected = rows_case(dtype, 5, 40)
    schedule = pt.Schedule(tile={"t": 8, "d": 32}, warps=2, persistent=True, privatize={"table": cells})
    with pt.simulate(target):
        scatter_rows.using(schedule)(rows, ids, table)
    np.testing.assert_array_equal(table.astype(float), expected)


@pytest.mark.parametrize("bins", [0, 1, 7, 200])
@pytest.mark.parametrize(
    ("kind", "dtype", "function"),
    [
        ("add", np.int64, np.add),
        ("add", np.float32, np.add),
        ("max", np.float32, np.maximum),
        ("min", np.int32, np.minimum),
        ("and", np.uint32, np.bitwise_and),
    ],
)
def test_scattered_updates_in_a_window(kind, dtype, function, bins):
    random = np.random.default_rng(1)
    x, ids = random.integers(-99, 99, 300).astype(dtype), random.integers(-1, bins + 1, 300).astype(np.int32)
    table = random.integers(-9, 9, 2 * bins).astype(dtype)[::2]
    if dtype is np.float32:
        x[:3], table[:] = (np.nan, np.inf, -np.inf), -0.0
    expected, inside = table.copy(), (ids >= 0) & (ids < bins)
    with np.errstate(invalid="ignore"):
        function.at(expected, ids[inside], x[inside])
    schedule = pt.Schedule(tile={"n": 128}, warps=1, persistent=True, privatize={"table": 256})
    with pt.simulate("sm_90a"):
        scatter.using(schedule)(x, ids, table, kind=kind)
    np.testing.assert_array_equal(table, expected)
    untouched = ~np.isin(np.arange(bins), ids)
    assert (np.signbit(table) == np.signbit(expected))[untouched].all()


def test_a_scalar_and_a_vector_each_have_a_window():
    x = np.random.default_rng(2).integers(-9, 9, (50, 24)).astype(np.float32)
    schedule = pt.Schedule(tile={"m": 8, "n": 16}, warps=2, persistent=True, privatize={"whole": 32, "columns": 64})
    with pt.simulate("sm_80"):
        whole, columns = totals.using(schedule)(x)
    assert whole == x.sum()
    np.testing.assert_array_equal(columns, x.sum(0))


def test_old_values_rule_out_a_window():
    compiled = ranks.using(pt.Schedule(privatize={"counts": 8})).compile(spec(99, dtype=pt.int32), target="sm_90a")
    assert "window" not in compiled.scheduled
    assert any("counts is not privatized" in note for note in compiled.notes)
    with pytest.raises(pt.CompileError, match="privatize names 'bins'"):
        ranks.using(pt.Schedule(privatize={"bins": 8})).compile(spec(99, dtype=pt.int32), target="sm_90a")


@pytest.mark.parametrize(
    ("count", "bins", "pays"), [(1 << 24, 256, True), (999, 256, False), (1 << 24, 1 << 20, False)]
)
def test_windows_are_advised_for_many_updates_of_a_small_target(count, bins, pays):
    specs = spec(count, dtype=pt.int32), spec(count, dtype=pt.int32), spec(bins, dtype=pt.int32)
    program = specialised(scatter, specs, constants={"kind": "add"}).program
    assert named(program, "atomic")
    advice = worthwhile_windows(program, {"n": count, "bins": bins}, find("sm_90a"))
    assert (advice.get("table", 0) >= bins) == pays


@pytest.mark.parametrize(("target", "dtype", "rows"), [("sm_90a", pt.float16, 41), ("gfx942", pt.float32, 39)])
def test_places_that_every_program_updates_are_summed_in_registers(target, dtype, rows):
    x = np.random.default_rng(0).integers(-9, 9, (rows, 72)).astype(dtype.numpy)
    columns, peaks = np.ones(72, dtype.numpy), np.full(3, -99, np.float32)
    kernel = whole_rows.using(
        pt.Schedule(tile={"m": 4}, warps=2, persistent=True, privatize={"columns": 1, "peaks": 1})
    )
    assert "window" not in str(kernel.compile(x, columns, peaks, target=target).scheduled)
    with pt.simulate(replace(find(target), multiprocessors=1)):
        kernel(x, columns, peaks)
    np.testing.assert_array_equal(columns, 1 + x.sum(0))
    np.testing.assert_array_equal(peaks, [-99, x.max() + 1 if rows % 3 else -99, -99])


@pytest.mark.gpu
@pytest.mark.parametrize("privatize", [{"table": 1}, {"table": 8192}])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_on_a_gpu(dtype, privatize):
    import torch

    rows, ids, table, expected = rows_case(pt.float32, 50, 136, tokens=999)
    rows, table = (torch.tensor(x, device="cuda").to(getattr(torch, dtype)) for x in (rows, table))
    schedule = pt.Schedule(tile={"t": 16, "d": 64}, persistent=True, privatize=privatize)
    scatter_rows.using(schedule)(rows, torch.tensor(ids, device="cuda"), table)
    np.testing.assert_array_equal(table.float().cpu().numpy(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("privatize", [{}, {"table": 64}])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_rival_extremes_of_floats_keep_nan_of_either_sign(kind, privatize):
    import torch

    x, ids = torch.randn(1 << 20, device="cuda"), torch.randint(64, (1 << 20,), dtype=torch.int32, device="cuda")
    table = torch.randn(64, device="cuda") * 5
    x[7], x[-7], table[0], table[1] = np.nan, -np.nan, np.nan, -np.nan
    expected = table.cpu().scatter_reduce(0, ids.cpu().long(), x.cpu(), f"a{kind}")
    scatter.using(pt.Schedule(tile={"n": 512}, privatize=privatize, persistent=bool(privatize)))(
        x, ids, table, kind=kind
    )
    torch.testing.assert_close(table.cpu(), expected, rtol=0, atol=0, equal_nan=True)
