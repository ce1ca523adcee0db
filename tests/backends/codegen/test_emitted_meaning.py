"""Emitted code computes what NumPy does: on a GPU, and on the CPU through a dialect that g++ compiles."""

import ctypes
import itertools
import shutil
import subprocess

import numpy as np
import pytest

from pantile.backends import device
from pantile.backends.codegen import portable
from pantile.backends.codegen.emitter import Dialect, Emitter
from pantile.backends.codegen.writer import formula
from pantile.backends.gpu import build
from pantile.ir import integers
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import BY_NAME, bfloat16, bool_, convert, float32, int8, int32, int64, limits, uint32, uint64
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS

PREAMBLE = r"""
#include <math.h>
#include <string.h>
#include <limits>
#define DEVICE static inline
DEVICE float as_float(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }
DEVICE u32 as_bits(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
DEVICE u32 permute(u32 a, u32 b, int selector) {
  u32 r = 0;
  for (int i = 0; i < 4; ++i) r |= (u32)(u8)((a | (u64)b << 32) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return r;
}
template <class T> T truncated(float x) {
  typedef std::numeric_limits<T> L;
  return x != x ? 0 : x >= (double)L::max() ? L::max() : x <= (double)L::min() ? L::min() : (T)x;
}
DEVICE u32 rounded(float x) { return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; }
"""
MACROS = {
    "as_float": "",
    "as_bits": "",
    "permute": "",
    "least_or_nan": "(a, b) (a != a || a < b ? a : b)",
    "greatest_or_nan": "(a, b) (a != a || a > b ? a : b)",
    "fast_exp2": " exp2f",
    "fast_rsqrt": "(x) (1 / sqrtf(x))",
    "fast_reciprocal": "(x) (1 / x)",
    "fast_tanh": " tanhf",
    "pack_bfloat16": "(a, b) (rounded(a) | rounded(b) << 16)",
    "truncate_to_int32": " truncated<int>",
    "truncate_to_uint32": " truncated<u32>",
    "truncate_to_int64": " truncated<i64>",
    "truncate_to_uint64": " truncated<u64>",
}


def host_load(e, access):
    name, size = f"load_{access.ctype}_{access.size}b", access.size
    # Spare bytes are filled, to show that nothing counts on their being 0.
    body = f"memset(r, 0xa5, sizeof *r); memset(r, 0, {size}); if (mask) memcpy(r, at, {size});"
    return e.helper(name, f"DEVICE void {name}({access.ctype}* r, const void* at, bool mask = true) {{ {body} }}")


def host_store(e, access):
    name, registers = f"store_{access.ctype}_{access.size}b", [f"x{at}" for at in range(access.registers)]
    parameters = "".join(f"{access.ctype} {each}, " for each in registers)
    body = f"{access.ctype} r[] = {{{', '.join(registers)}}}; if (mask) memcpy(at, r, {access.size});"
    return e.helper(name, f"DEVICE void {name}(void* at, {parameters}bool mask = true) {{ {body} }}")


def host_atomic(e, op, space, dtype):
    raise e.error("the host has no atomics")


LIBRARY = portable.LIBRARY | {name: f"#define {name}{text}" if text else " " for name, text in MACROS.items()}
HOST = Dialect(PREAMBLE, LIBRARY, portable.HANDLERS, lambda e: 'extern "C" void', host_load, host_store, host_atomic)
"""One thread and no shared memory. It has no float16."""


class Trial:
    """A program of one thread that gathers many small cases, so that they share a compilation."""

    def __init__(self, builder, machine, folder):
        self.b, self.machine, self.folder = builder, machine, folder
        self.arrays, self.expected = {}, {}
        self.dtypes = [d for d in BY_NAME.values() if machine == "gpu" or d.name != "float16"]

    def given(self, array, dtype, width=1, **where):
        name = f"in{len(self.arrays)}"
        self.arrays[name] = np.array(array, dtype.numpy)
        return self.b.load(name, dtype, self.arrays[name].size, width, **where)

    def expect(self, label, value, expected, width=1, ulps=0, **where):
        name = f"out{len(self.arrays)}"
        self.arrays[name] = np.zeros(value.type.count, value.dtype.numpy)
        self.expected[name] = label, np.asarray(expected).astype(value.dtype.numpy).reshape(-1), ulps
        self.b.store(name, value, width, **where)

    def sweep(self, label, function, arrays, dtypes, expected, ulps=0):
        """`function` of scalars, in a loop over the arrays."""
        b, names = self.b, [f"in{len(self.arrays) + at}" for at in range(len(arrays))]
        self.arrays.update(zip(names, arrays))
        out = f"out{len(self.arrays)}"

        def step(i):
            result = function(*(b.load(name, dtype, 1, base=i) for name, dtype in zip(names, dtypes)))
            b.store(out, result, base=i)

        b.loop(b.constant(len(expected), int64), [], step)
        self.arrays[out], self.expected[out] = np.zeros_like(expected), (label, expected, ulps)

    def check(self):
        (self._on_gpu if self.machine == "gpu" else self._on_host)()
        for name, (label, expected, ulps) in self.expected.items():
            got = self.arrays[name]
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(got, expected, err_msg=label)
            else:
                got, expected = got.astype(np.float32), expected.astype(np.float32)
                tiny = np.finfo(np.float32).tiny if ulps else 0
                np.testing.assert_allclose(got, expected, rtol=ulps * 2.0**-23, atol=tiny, err_msg=label)

    def _on_host(self):
        source = Emitter(self.b.program, self.b.target, HOST).source()
        (self.folder / "trial.cpp").write_text(source.text)
        flags = ["-shared", "-fPIC", "-w", "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,bounds"]
        subprocess.run(["g++", *flags, "trial.cpp", "-o", "trial.so"], cwd=self.folder, check=True)
        function = ctypes.CDLL(str(self.folder / "trial.so"))[source.entry]
        function(*(ctypes.c_void_p(self.arrays[each.name].ctypes.data) for each in source.parameters))

    def _on_gpu(self):
        import torch

        gpu = device.get(0)
        held = {name: torch.from_numpy(array.view(np.uint8).copy()).cuda() for name, array in self.arrays.items()}
        launcher = gpu.load(build(self.b.program, gpu.target)).prepare(self.arrays, {"n": 1}, {})
        launcher(torch.cuda.current_stream().cuda_stream, *(tensor.data_ptr() for tensor in held.values()))
        self.arrays = {name: held[name].cpu().numpy().view(array.dtype) for name, array in self.arrays.items()}


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def trial(request, sketch, tmp_path, capfd):
    if request.param == "host" and not shutil.which("g++"):
        pytest.skip("needs g++")
    with np.errstate(all="ignore"):
        yield Trial(sketch(), request.param, tmp_path)
    assert "runtime error" not in capfd.readouterr().err  # the sanitiser's report of undefined behaviour


def edges(dtype):
    if dtype is bool_:
        return np.array([False, True, True])
    if dtype.is_float:
        sizes = [0.0, 1e-30, 0.3, 0.5, 1, 1.5, 2.5, 7, 127.9, 300, 500, 7e4, 2.0**31, 5e9, 2.0**63, 3e38, np.inf]
        return convert(np.array([*sizes, *(-x for x in sizes), np.nan], np.float32), dtype)
    low, high = limits(dtype)
    near = [low, low + 1, -36, -5, -2, -1, 0, 1, 2, 5, 31, 32, 36, 64, 100, 2**24 + 1, 2**33, high - 1, high]
    return np.array([x for x in near if low <= x <= high], dtype.numpy)


def meaning(name, result, *arrays):
    return np.asarray(OPS[name].numpy(Op(name, [], {}, [Value(Type(result))]), *arrays))


def accepted(name, dtype, sketch):
    """The number of operands and the result's dtype, if the op takes that dtype."""
    for arity in (1, 2):
        try:
            return arity, sketch().apply(name, *[Value(Type(dtype))] * arity).dtype
        except CompileError:
            continue
    return None


ARITHMETIC = [name for name, op in OPS.items() if op.elementwise and name not in ("where", "cast", "bitcast", "asm")]
INEXACT = ("exp", "exp2", "log", "log2", "rsqrt", "reciprocal", "pow", "sin", "cos", "tanh", "erf")
INEXACT += ("log1p", "expm1")
ULPS = {"fast_tanh": 2**13, **dict.fromkeys(INEXACT, 4)}


def test_arithmetic_on_edge_values(trial, sketch):
    for name, dtype in itertools.product(ARITHMETIC, (bool_, int32, int64, uint32, uint64, float32)):
        if (found := accepted(name, dtype, sketch)) and (name, dtype) != ("mul_high", uint64):
            arity, result = found
            arrays = [grid.ravel() for grid in np.meshgrid(*[edges(dtype)] * arity)]
            expected, function = meaning(name, result, *arrays), lambda *x, name=name: trial.b.apply(name, *x)
            trial.sweep(f"{name} {dtype}", function, arrays, [dtype] * arity, expected, ULPS.get(name, 0))
    trial.check()


def test_shortcuts_that_facts_allow(trial):
    b = trial.b
    for name, dtype in itertools.product(("floordiv", "mod", "shl", "shr", "add", "mul"), (int32, int64, uint32)):
        for number in (1, 7, 8, -8)[: 3 if dtype is uint32 else 4]:
            x = edges(dtype)
            expected = meaning(name, dtype, x, dtype.numpy.type(number))
            trial.expect(f"{dtype} {name} {number}", b.apply(name, trial.given(x, dtype), number), expected)
        for low, high in ((0, 31), (1, 1000), (0, limits(dtype)[1])):
            x, y = (np.array(row, dtype.numpy) for row in ([high, low, high, 9], [low, high, 3, 4]))
            values = [integers.assume(trial.given(each, dtype), low, high) for each in (x, y)]
            trial.expect(f"{dtype} {name} in {low}..{high}", b.apply(name, *values), meaning(name, dtype, x, y))
    trial.check()


def test_sine_and_cosine_of_any_size(trial):
    random = np.random.default_rng(0)
    anywhere = random.integers(0, 2**32, 20000).astype(np.uint32).view(np.float32)
    x = np.concatenate([anywhere, random.uniform(-4e4, 4e4, 20000), np.arange(30000) * np.pi / 2]).astype(np.float32)
    for name in ("sin", "cos"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
        trial.sweep(name, lambda value, name=name: trial.b.apply(name, value), [x], [float32], expected, ulps=2)
    trial.check()


def test_log1p_and_expm1_near_zero_and_far_from_it(trial):
    sizes = 2.0 ** np.random.default_rng(0).uniform(-40, 6, 4000)
    x = np.concatenate([sizes, -sizes, sizes - 1]).astype(np.float32)
    for name in ("log1p", "expm1"):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
        trial.sweep(name, lambda value, name=name: trial.b.apply(name, value), [x], [float32], expected, ulps=3)
    trial.check()


def test_every_cast(trial):
    for source in trial.dtypes:
        x = edges(source)
        value = trial.given(x, source)
        for target in trial.dtypes:
            trial.expect(f"{source} to {target}", trial.b.cast(value, target), convert(x, target))
    trial.check()


def test_every_8_bit_float_and_every_tie_between_two(trial):
    for dtype in (each for each in trial.dtypes if each.name.startswith("float8")):
        every = np.arange(256, dtype=np.uint8).view(dtype.numpy)
        wide = every.astype(np.float32)
        trial.sweep(f"from {dtype}", lambda x: trial.b.cast(x, float32), [every], [dtype], wide)
        ties = (np.sort(wide)[1:] + np.sort(wide)[:-1]) / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        trial.sweep(f"to {dtype}", lambda x, to=dtype: trial.b.cast(x, to), [x], [float32], convert(x, dtype))
    trial.check()


def test_constants_are_exact(trial):
    for dtype in trial.dtypes:
        x = edges(dtype)
        numbers = x.astype(np.float64).tolist() if dtype.is_float else x
        trial.expect(f"{dtype}", trial.b.constant(numbers, dtype), x)
    steps = [5 - 3 * (at % 4) + 100 * (at // 8) for at in range(24)]
    trial.expect("a formula", trial.b.constant(steps, int64), steps)
    trial.check()


def test_moving_elements(trial):
    b, random = trial.b, np.random.default_rng(1)
    for dtype in (bool_, int8, bfloat16, float32, int64):
        x, y = (convert(random.integers(0, 2 if dtype is bool_ else 100, count), dtype) for count in (16, 7))
        one, other = trial.given(x, dtype, 16 // dtype.bytes), trial.given(y, dtype)
        both = np.concatenate([x, y, convert(np.array([1, 0, 1]), dtype)])
        for picks in ([5], [3] * 6, range(4, 12), range(15, -1, -1), range(1, 26, 2), random.integers(0, 26, 21)):
            taken = b.take([one, other, b.constant([1, 0, 1], dtype)], picks)
            trial.expect(f"{dtype} take {picks}", taken, both[list(picks)])
        truth = random.integers(0, 2, 16).astype(bool)
        mask = trial.given(truth, bool_, 4)
        for picks in (list(range(16)), [at // 4 for at in range(16)], [0], [1]):
            chosen = b.apply("where", b.take([mask], picks), one, b.take([other], [1]))
            trial.expect(f"{dtype} where {picks}", chosen, np.where(truth[picks], x, y[1]), width=2)
        for target in (int8, uint32, int64) if dtype is not bool_ else ():
            repacked = b.value("repack", [one], Type.of(target, x.nbytes // target.bytes))
            trial.expect(f"{dtype} repacked as {target}", repacked, x.view(target.numpy))
        for width in (1, 2, 4, 8, 16)[: 6 - dtype.bytes.bit_length()]:
            some = b.take([mask], range(16 // width))
            kept = np.where(np.repeat(truth[: 16 // width], width), x, np.zeros_like(x))
            trial.expect(f"{dtype} masked load of {width}", trial.given(x, dtype, width, mask=some), kept)
            trial.expect(f"{dtype} masked store of {width}", one, kept, width, mask=some)
    trial.check()


def test_control_flow(trial):
    b = trial.b
    x, y, three = trial.given([1, 2, 3, 4], int32), trial.given([5, 6, 7, 8], int32), trial.given([3], int32)
    swapped = b.loop(three, [x, y], lambda i, p, q: [b.take([q], [1, 2, 3, 0]), p])
    trial.expect("carried values change at once", b.take(swapped, range(8)), [7, 8, 5, 6, 2, 3, 4, 1])
    (rotated,) = b.loop(three, [x], lambda i, p: [b.take([p], [3, 0, 1, 2])])
    trial.expect("a carried value made from itself", rotated, [2, 3, 4, 1])
    trial.expect("no steps", b.loop(b.apply("neg", three), [x], lambda i, p: [y])[0], [1, 2, 3, 4])
    trial.expect("else", b.branch(b.apply("lt", three, 0), lambda: [x], lambda: [y])[0], [5, 6, 7, 8])

    cell = b.value("variable", [three], three.type)
    before = b.value("read", [cell], three.type)
    with b.inside(Block([Value(three.type)])) as block:
        doubled = b.apply("mul", block.params[0], 2)
        b.op("write", [cell, b.apply("add", b.value("read", [cell], three.type), doubled)])
        block.yields = [b.apply("lt", doubled, 20), doubled]
    last = b.op("while", [b.apply("gt", three, 0), three], [three.type], [block]).result
    trial.expect("while", b.take([last, before, b.value("read", [cell], three.type)], range(3)), [24, 3, 45])

    pair = b.take([y], [0, 1])
    outer = b.value("outer_add", [pair, b.take([x], [2, 3]), x], x.type)
    trial.expect("outer_add", outer, [1 + 15, 2 + 20, 3 + 18, 4 + 24])
    trial.check()


def test_a_formula_gives_back_its_numbers():
    random, found = np.random.default_rng(2), 0
    for _ in range(300):
        radices = random.integers(2, 5, random.integers(1, 4))
        numbers = (np.indices(radices).reshape(len(radices), -1).T @ random.integers(-9, 9, len(radices))).tolist()
        numbers[-1] += int(random.integers(0, 2))
        if text := formula(numbers):
            found += 1
            assert [eval(text.replace("/", "//"), {"i": i}) for i in range(len(numbers))] == numbers
    assert found > 100
