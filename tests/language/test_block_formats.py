"""FP4, the E8M0 scales, and dots with block scales."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile.ir.dtypes import convert

FP4, E8M0, E4M3 = pt.float4_e2m1fn, pt.float8_e8m0fnu, pt.float8_e4m3fn
CODES = {FP4: np.arange(16, dtype=np.uint8).view(FP4.numpy), E8M0: np.arange(256, dtype=np.uint8).view(E8M0.numpy)}


def on(target):
    return pt.simulate(target) if target else contextlib.nullcontext()


def packed(x):
    codes = x.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def to_torch(x, device="cpu"):
    import torch

    if x.dtype == FP4.numpy:
        return torch.from_numpy(packed(x)).to(device).view(torch.float4_e2m1fn_x2)
    return torch.from_numpy(x.view(f"i{x.itemsize}").copy()).to(device).view(getattr(torch, x.dtype.name))


def bytes_of(tensor):
    import torch

    return tensor.view(torch.uint8).cpu().numpy()


def drawn(dtype, *shape, seed=0):
    random = np.random.default_rng([seed, *shape])
    if dtype is E8M0:
        return random.integers(125, 130, shape, np.uint8).view(E8M0.numpy)
    return convert(random.integers(-12, 13, shape) / 2, dtype)


def edges(dtype):
    """Every value of the dtype, every tie, the floats on each side of those, and what is out of range."""
    values = np.unique(CODES[dtype].astype(np.float64))
    values = values[np.isfinite(values)]
    near = np.float32([*values, *(values[1:] + values[:-1]) / 2])
    beyond = np.float32([0, -0.0, 1e-42, -1, 7, -100, 3e38, np.inf, -np.inf, np.nan])
    return np.concatenate([near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf), beyond])


@pt.kernel("n -> n: to")
def cast(x, y, *, to):
    n = pt.tile("n")
    y[n] = x[n]


@pytest.mark.parametrize("dtype", [FP4, E8M0], ids=str)
def test_casts_round_as_ml_dtypes_does_and_saturate(dtype):
    x, limits = edges(dtype), ml_dtypes.finfo(dtype.numpy)
    found = cast(x, to=dtype)
    inside = (x >= float(limits.min)) & (x <= float(limits.max))
    if dtype is E8M0:  # older releases of ml_dtypes round these up
        nearly_least = (x > 2.0**-127) & (x < 1.5 * 2.0**-127)
        assert found[nearly_least].view(np.uint8).tolist() == [0, 0]
        inside &= ~nearly_least
    np.testing.assert_array_equal(found[inside].view(np.uint8), x[inside].astype(dtype.numpy).view(np.uint8))
    least, most, nan = 2.0**-127, 2.0**127, np.nan
    beyond = [0, 0, 0, -1, 6, -6, 6, 6, -6, 0] if dtype is FP4 else [*[least] * 3, nan, 8, nan, most, most, nan, nan]
    np.testing.assert_array_equal(found[-10:].astype(np.float64), beyond)
    np.testing.assert_array_equal(cast(CODES[dtype], to=pt.float32), CODES[dtype].astype(np.float32))


@pt.kernel("m n -> m n: float4_e2m1fn")
def to_fp4(x, y):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n]


@pt.kernel("m n, r: int32 -> m n: float32, n m: float32, m n: float32, m r: float32, m: float32")
def read_fp4(x, picks, whole, turned, shifted, gathered, third):
    m = pt.tile("m")
    whole[m, :] = x[m, :]
    turned[:, m] = x[m, :].T
    shifted[m, :] = x[m, pt.span("n") + 1]
    gathered[m, :] = x[m, picks[:]]
    third[m] = x[m, 3]


def check_pairs(device):
    import torch

    for shape in ((5, 22), (3, 64), (2, 0)):
        x, picks = drawn(FP4, *shape), np.int32([3, 0, -1, 21, 64])
        values = x.astype(np.float32)
        pairs = to_fp4(torch.tensor(values, device=device))
        assert pairs.dtype == torch.float4_e2m1fn_x2
        np.testing.assert_array_equal(bytes_of(pairs), packed(x))
        padded = np.pad(values, [(0, 0), (0, 66)])
        expected = [values, values.T, padded[:, 1 : shape[1] + 1], padded[:, picks], padded[:, 3]]
        for found, wanted in zip(read_fp4(pairs, to_torch(picks, device)), expected, strict=True):
            np.testing.assert_array_equal(found.cpu(), wanted)
    x = drawn(FP4, 6, 10)
    out = to_torch(np.zeros_like(x), device)
    to_fp4(to_torch(x, device).T, out=out.T)
    np.testing.assert_array_equal(bytes_of(out), packed(x))


@pytest.mark.parametrize("target", [None, "sm_90a"])
def test_pytorchs_pairs_are_read_and_written_by_the_element(target):
    with on(target):
        check_pairs("cpu")


def test_a_store_to_half_a_byte_is_refused():
    @pt.kernel("n -> n: float4_e2m1fn")
    def shift(x, y):
        n = pt.tile("n")
        y[n + 1] = x[n]

    with pytest.raises(pt.CompileError, match="y has two FP4 elements in each byte"):
        shift.compile(pt.TensorSpec((8,), pt.float32))
    with pytest.raises(ValueError, match=r"y has two FP4 elements in each byte.* even size.* got \[2, 7\]"):
        to_fp4.compile(pt.TensorSpec((2, 7), pt.float32))


@pytest.mark.parametrize("target", [None, "gfx942"])
def test_bitcast_packs_and_unpacks_bytes(target):
    @pt.kernel("m n -> m n/2: uint8, m n: float32")
    def round_trip(x, pairs, y):
        m, n = pt.tile("m"), pt.tile("n", multiple_of=2)
        both = x[m, n].astype(FP4).bitcast(pt.uint8)
        pairs[m, n // 2] = both
        y[m, n] = both.bitcast(FP4)

    x = drawn(FP4, 3, 70)
    x[:, -1] = 0
    with on(target):
        pairs, y = round_trip(x.astype(np.float32)[:, :-1])
    np.testing.assert_array_equal(pairs, packed(x))
    np.testing.assert_array_equal(y, x.astype(np.float32)[:, :-1])


def test_jax_arrays_keep_their_dtypes():
    import jax

    x = drawn(FP4, 3, 10)
    y = jax.jit(to_fp4)(jax.numpy.asarray(x))
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    np.testing.assert_array_equal(np.asarray(y).astype(np.float32), x.astype(np.float32))
    np.testing.assert_array_equal(cast(jax.numpy.asarray(CODES[E8M0]), to=pt.float32), CODES[E8M0].astype(np.float32))


@pt.kernel("m k, n k, m s?, n s? -> m n: float32")
def scaled_gemm(a, b, a_scales, b_scales, c, *, block):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n))
    for k in pt.steps("k", multiple_of=block):
        a_scale = None if a_scales is None else a_scales[m, k // block]
        acc = pt.dot(a[m, k], b[n, k].T, acc, a_scale=a_scale, b_scale=b_scales[n, k // block].T)
    c[m, n] = acc


FORMATS = {"mxfp4": (FP4, FP4, E8M0), "nvfp4": (FP4, FP4, E4M3), "mxfp8": (E4M3, FP4, E8M0)}
FORMATS["weights"] = (pt.bfloat16, FP4, E8M0)


def gemm_case(name, m, n, k):
    a_dtype, b_dtype, scale = FORMATS[name]
    block = 32 if scale is E8M0 else 16
    tensors = [drawn(a_dtype, m, k), drawn(b_dtype, n, k, seed=1)]
    tensors += [drawn(scale, rows, -(-k // block), seed=2) for rows in (m, n)]
    tensors[3][0, -1:] = np.nan
    wide = [x.astype(np.float64) for x in tensors]
    a, b = (x * scales.repeat(block, 1)[:, :k] for x, scales in zip(wide[:2], wide[2:], strict=True))
    if name == "weights":
        tensors[2], a = None, wide[0]
    return tensors, block, a @ b.T


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, None) for name in FORMATS), ("mxfp4", "sm_90a"), ("nvfp4", "sm_80"), ("weights", "gfx942")],
)
def test_block_scaled_dots_are_exact(name, target):
    tensors, block, expected = gemm_case(name, 20, 24, 150)
    kernel = scaled_gemm.using(pt.Schedule(tile={"m": 64, "n": 32, "k": 64}))
    with on(target):
        found = kernel(*(None if x is None else to_torch(x) for x in tensors), block=block)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("target", [None, "gfx1201"])
@pytest.mark.parametrize("k", [96, 40])
def test_scales_of_a_whole_dimension(target, k):
    @pt.kernel("m k, k n, m k/32 -> m n: float32")
    def whole(a, b, scales, c):
        c[:, :] = pt.dot(a[:, :], b[:, :], a_scale=scales[:, :])

    a, b, scales = drawn(FP4, 5, k), drawn(E4M3, k, 7), drawn(E8M0, 5, -(-k // 32))
    with on(target):
        found = whole(a, b, scales)
    expected = a.astype(float) * scales.astype(float).repeat(32, 1)[:, :k] @ b.astype(float)
    np.testing.assert_array_equal(found, expected)


def test_the_scales_stay_in_the_tile_ir_and_the_dot_runs_on_tensor_cores():
    specs = [pt.TensorSpec((1024, 512), "float4_e2m1fn_x2")] * 2 + [pt.TensorSpec((1024, 32), E8M0)] * 2
    compiled = scaled_gemm.compile(*specs, block=32, target="sm_90a")
    assert compiled.ir.count("block_scale(") == 2
    assert "bf16_bf16" in compiled.source and "paired(" in compiled.lowered
    assert "float4_e2m1fn" not in compiled.lowered  # pairs go straight from their bytes to bfloat16


def test_a_gradient_reaches_the_activations_and_is_refused_through_pairs():
    import torch

    (a, b, _, scales), block, _ = gemm_case("weights", 3, 5, 70)
    scales[0, -1] = 1
    x, weights, seed = to_torch(a).requires_grad_(), [to_torch(b), None, to_torch(scales)], torch.eye(3, 5)
    scaled_gemm(x, *weights, block=block).backward(seed)
    np.testing.assert_array_equal(x.grad.float(), (b.astype(float) * scales.astype(float).repeat(32, 1)[:, :70])[:3])
    with pytest.raises(pt.CompileError, match="b holds pairs of FP4"):
        scaled_gemm(x, to_fp4(torch.ones(5, 70, requires_grad=True)), *weights[1:], block=block).backward(seed)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda a, s, m, k: pt.dot(a, a.T, a_scale=s[m, k]), r"a_scale must be \[16, 2\], got \[16, 64\]"),
        (lambda a, s, m, k: pt.dot(a, a.T, b_scale=s[m, k // 32]), r"b_scale must be \[2, 16\]"),
        (lambda a, s, m, k: pt.dot(a, a.T, a_scale=s[m, k // 32].bitcast(pt.uint8)), "use bitcast"),
        (lambda a, s, m, k: pt.dot(a.astype(pt.float16), a.T, b_scale=s[m, k // 32].T), "a is float16"),
        (lambda a, s, m, k: pt.dot(a, a.T, block=32), "block is for a dot with"),
        (lambda a, s, m, k: s[m, k // 48], "give multiple_of=48"),
        (lambda a, s, m, k: s[m, (k + 1) // 32], "give multiple_of=32"),
        (lambda a, s, m, k: s[m, k] @ s[m, k].T, "only as a_scale or b_scale"),
    ],
)
def test_mistakes_are_named(line, message):
    @pt.kernel("m k, m s ->")
    def wrong(a, scales):
        m, k = pt.tile("m k", size=(16, 64))
        line(a[m, k], scales, m, k)

    with pytest.raises(pt.CompileError, match=message):
        wrong(drawn(FP4, 16, 64), drawn(E8M0, 16, 2))


@pytest.mark.parametrize("target", [None, "sm_80"])
def test_padding_and_order_of_scales(target):
    @pt.kernel("n -> (): float32, n")
    def total(x, y, ordered):
        y[()] = pt.sum(x[:])
        ordered[:] = pt.sort(x[:])

    with on(target):
        found, ordered = total(np.uint8([2, 0, 1]).view(E8M0.numpy))
        assert total(convert(np.float32([1, -6, 0.5]), FP4))[1].tolist() == [-6, 0.5, 1]
    assert (found, ordered.view(np.uint8).tolist()) == (7 * 2.0**-127, [0, 1, 2])


@pytest.mark.gpu
def test_casts_on_a_gpu():
    for dtype in (FP4, E8M0):
        x = np.resize(edges(dtype), 2000)
        expected = convert(x, dtype)
        found = bytes_of(cast(to_torch(x, "cuda"), to=dtype))
        np.testing.assert_array_equal(found, packed(expected) if dtype is FP4 else expected.view(np.uint8))
        for to in (pt.float32, pt.bfloat16):
            wide = cast(to_torch(CODES[dtype], "cuda"), to=to)
            np.testing.assert_array_equal(wide.float().cpu(), CODES[dtype].astype(np.float32))
    check_pairs("cuda")


@pytest.mark.gpu
def test_block_scaled_dots_on_a_gpu():
    for name in FORMATS:
        tensors, block, expected = gemm_case(name, 200, 264, 416 if name == "mxfp4" else 150)
        found = scaled_gemm(*(None if x is None else to_torch(x, "cuda") for x in tensors), block=block)
        np.testing.assert_array_equal(found.cpu(), expected)
