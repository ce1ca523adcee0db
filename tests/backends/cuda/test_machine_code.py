"""Programs built by hand compile, with no GPU, to the instructions that they should."""

import dataclasses
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from pantile.backends import codegen
from pantile.backends.cuda import toolchain
from pantile.backends.cuda.dialect import HANDLERS
from pantile.compiler.lower import contraction
from pantile.ir import integers
from pantile.ir.core import Type
from pantile.ir.dtypes import BY_NAME, bfloat16, bool_, float16, float32, int8, int32, int64, uint32, uint64
from pantile.ir.errors import CompileError, Location
from pantile.ir.ops import OPS
from pantile.ir.ops.tile import ATOMICS, ORDERS, SCOPES
from pantile.ir.program import TensorMap
from pantile.targets import TARGETS, nvidia

FLOAT8 = BY_NAME["float8_e4m3fn"], BY_NAME["float8_e5m2"]


def in_registers(b):
    """Compiles, requires that nothing is spilled or serialised, and gives the instructions."""
    _, binary, assembly = b.compile()
    resources = binary.resources
    assert (resources.spill_bytes, resources.stack_bytes, resources.notices) == (0, 0, ())
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", assembly)


def count(code, pattern):
    return sum(bool(re.search(pattern, line)) for line in code)


def test_every_thread_op_has_a_handler():
    lowered_away = {"program_index", "print", "check"}
    assert {name for name, op in OPS.items() if op.level not in ("tile", "scheduled")} - lowered_away == set(HANDLERS)


def test_every_elementwise_op_and_cast(sketch):
    b, serial = sketch(), itertools.count()
    for dtype in BY_NAME.values():
        x, y = b.load(f"x_{dtype}", dtype, 3), b.load(f"y_{dtype}", dtype, 3)
        results = [b.cast(x, target) for target in BY_NAME.values()]
        results.append(b.apply("where", b.load("truth", bool_, 3), x, y))
        results.append(b.value("shuffle", [x, b.id("thread_id")], x.type, mode="xor"))
        for name, operands in itertools.product(OPS, ([x], [x, y])):
            if OPS[name].elementwise and name not in ("where", "cast", "asm") and (name, dtype) != ("mul_high", uint64):
                try:
                    results.append(b.apply(name, *operands[: 1 if name == "bitcast" else 2]))
                except CompileError:
                    continue
        for result in results:
            b.store(f"out_{result.dtype}", b.take([result], [2]), base=b.constant(next(serial), int64))
    code = in_registers(b)
    for instruction in ("FMNMX.NAN", "MUFU.TANH", "F2FP.SATFINITE.E4M3", "F2FP.SATFINITE.E5M2", "F2FP.BF16"):
        assert count(code, instruction)


def test_masked_rows_load_wide_and_all_at_once(sketch):
    b = sketch(256, dependent=True)
    b.op("pdl_wait")
    thread = integers.assume(b.id("thread_id"), 0, 255)
    column = b.apply("mul", thread, 8)
    mask = b.apply("lt", b.apply("add", column, b.constant([0, 2048, 4096, 6144])), b.size("n"))
    stride = b.value("stride", (), Type(int64), tensor="x", axis=0)
    base = b.apply("add", b.apply("mul", b.cast(b.id("block_id"), int64), stride), b.cast(column, int64))
    x = b.cast(b.load("x", bfloat16, 32, 8, "once", base=base, mask=mask, step=2048), float32)
    b.op("pdl_launch_dependents")
    b.store("y", b.cast(b.apply("exp2", x), bfloat16), 8, base=base, mask=mask, step=2048)
    code = in_registers(b)
    loads = [at for at, line in enumerate(code) if "LDG" in line]
    assert len(loads) == 4 == count(code, r"@!?P\d LDG\.E\.EF\.128 ")
    assert count(code, r"LDG.*\+0x[123]000\]") == 3
    assert code.index("ACQBULK") < loads[0] and loads[-1] < next(at for at, line in enumerate(code) if "MUFU" in line)
    assert (count(code, "MUFU.EX2"), count(code, "F2FP.BF16"), count(code, r"STG\.E\.128")) == (32, 16, 4)
    assert count(code, "BRA") == 1  # the one after EXIT


def test_every_access_and_atomic(sketch):
    b = sketch(64, shared_bytes=4096)
    buffer, address = b.shared("room", 4096)
    mask = b.apply("lt", b.id("thread_id"), b.size("n"))
    hints = itertools.cycle((None, "once", "keep"))
    for dtype, size, live in itertools.product((bool_, bfloat16, float32, int64), (1, 2, 4, 8, 16), (mask, None)):
        if width := size // dtype.bytes:
            x, where = (
                b.load(f"x_{dtype}", dtype, width, width, next(hints), mask=live),
                [address, live or b.constant(True)],
            )
            b.op("store_shared", [*where, x], buffer=buffer, width=width)
            b.op("barrier")
            x = b.value("load_shared", where, x.type, buffer=buffer, width=width)
            b.store(f"y_{dtype}", x, width, next(hints), mask=live)
    cases = [*itertools.product((int32, uint32, int64, uint64), ATOMICS), (float16, "add"), (bfloat16, "add")]
    cases += [(float32, kind) for kind in ATOMICS if kind not in ("and", "or", "xor")]
    manners = itertools.cycle(itertools.product(ORDERS, SCOPES))
    for (dtype, kind), keep in itertools.product(cases, (True, False)):
        data = [b.load(f"x_{dtype}", dtype, 2)] * (1 + (kind == "compare_exchange"))
        (order, scope), operands = next(manners), [*b.places(2, 1, mask=mask), *data]
        old = b.value(
            "atomic_global", operands, data[0].type, tensor=f"x_{dtype}", width=1, kind=kind, order=order, scope=scope
        )
        if dtype.bytes == 4:
            operands = [b.apply("add", address, b.constant([0, 4])), mask, *data]
            b.store(f"y_{dtype}", b.value("atomic_shared", operands, old.type, buffer=buffer, width=1, kind=kind))
        if keep:
            b.store(f"y_{dtype}", old)
    code = in_registers(b)
    assert all(count(code, name) for name in (r"LDS\.128", r"STS\.U8", "ATOMG?.E.CAS", "REDG?.E", "ATOMS"))


def test_mma_and_the_remaining_ops(sketch):
    maps = TensorMap("t", (0,), (64,), 0), TensorMap("t", (1, 0), (32, 8), 128, ragged=1)
    b = sketch(128, shared_bytes=8192, tensor_maps=maps)
    b.tensor("t", float32, 2)
    buffer, start = b.shared("room", 8192)
    thread, one = b.id("thread_id"), b.constant(1)
    address = b.apply("add", start, b.apply("mul", thread, 16))
    for width, mask in itertools.product((1, 2, 4), (b.apply("lt", thread, b.size("n")), None)):
        b.op("copy_async", [*b.places(width, width, mask=mask), address], tensor="t", buffer=buffer, width=width)
    for name in ("copy_commit", "copy_wait", "warp_barrier"):
        b.op(name, pending=0)
    b.op("mbarrier_arrive", [start])
    for scope in SCOPES:
        b.op("fence", scope=scope)
    b.op("barrier_arrive", [one], threads=64)
    b.op("tma_prefetch", map=1)
    b.op("tma_load", [start, start, one], map=0, buffer=buffer, multicast=0, cache="keep")
    b.op("tma_load", [start, start, *[one] * 4], map=1, buffer=buffer, multicast=3, cache="once")
    b.op("tma_store", [start, *[one] * 4], map=1, buffer=buffer, add=True)
    text = '{\n.reg .u32 t; // "quoted"\nmov.u32 t, %%laneid; add.u32 %0, t, %2; mov.u64 %1, %%clock64;\n}'
    for result in b.op("assembly", [thread], [Type(uint32), Type(int64)], text=text, meaning=None).results:
        b.store(f"y_{result.dtype}", result)

    def fragments(dtype, matrices, transposed=False):
        attrs = {"buffer": buffer, "matrices": matrices, "transposed": transposed}
        return b.value("load_matrix", [address], b.vector(dtype, 4 * matrices // dtype.bytes), **attrs)

    for instruction in b.target.mma:
        left, right = (fragments(dtype, 4) for dtype in instruction.dtypes)
        acc, steps = (
            b.constant([0] * 8, int32 if left.dtype is int8 else float32),
            ((0, 0, 0), (4, 0, 8 // right.dtype.bytes)),
        )
        total = b.value("mma", [left, right, acc], acc.type, instruction=instruction.name, steps=steps)
        b.store(f"y_{total.dtype}", total, 4)
    for matrices in (1, 2, 4):
        b.op(
            "store_matrix",
            [address, fragments(float16, matrices, True)],
            buffer=buffer,
            matrices=matrices,
            transposed=True,
        )
    code = in_registers(b)
    for name in (r"LDGSTS.*128.*P\d", "HMMA.16816.F32.BF16", "HMMA.1688.F32.TF32", "IMMA", "LDSM.16.MT88", "UTMAREDG"):
        assert count(code, name), name


def descriptor(b, address):
    return b.apply("or", b.cast(b.apply("shr", b.apply("and", address, 0x3FFFF), 4), uint64), 1 << 62 | 64 << 32)


def wgmma(b, a, other, acc, n, steps, dtypes=(bfloat16, bfloat16), transposed=(False, False)):
    type_ = Type.of(int32 if dtypes[0] is int8 else float32, n // 2)
    attrs = {"n": n, "steps": tuple(steps), "dtypes": dtypes, "transposed": transposed, "buffers": ()}
    return b.op("wgmma", [a, other, *([acc] if acc else [])], [type_], **attrs).result


def wait(b, pending, *values):
    return b.op("wgmma_wait", values, [value.type for value in values], pending=pending, buffers=()).results


@pytest.mark.parametrize("from_registers", [False, True])
def test_every_wgmma(sketch, from_registers):
    b = sketch(128, shared_bytes=8192)
    shared = descriptor(b, b.shared("room", 8192)[1])
    for dtypes in [(float16, float16), (bfloat16, bfloat16), (float32, float32), (int8, int8), FLOAT8]:
        wide = dtypes[0].bytes == 2
        a = b.load(f"a_{dtypes[0]}", dtypes[0], 16 // dtypes[0].bytes, 4) if from_registers else shared
        total = wgmma(b, a, shared, None, 16, [(0, 0, 0), (0, 0, 2)], dtypes, (wide and not from_registers, wide))
        b.store(f"y_{total.dtype}", wait(b, 0, total)[0], 4)
    code = in_registers(b)
    assert (count(code, "HGMMA"), count(code, "IGMMA"), count(code, "QGMMA")) == (6, 2, 2)
    assert count(code, r"GMMA.*!UPT") == 5


def test_a_persistent_gemm_with_a_producer_warp(sketch):
    maps = tuple(TensorMap(name, (1, 0), (64, rows), 128) for name, rows in (("a", 128), ("b", 128), ("c", 64)))
    b = sketch(384, shared_bytes=229440, cluster=2, persistent=True, tensor_maps=maps)
    for name in ("a", "b", "c", "unused"):
        b.tensor(name, bfloat16, 2)
    (ring, slots), (staging, stage) = b.shared("ring", 196608), b.shared("staging", 32768, 196608)
    barriers = b.shared("barriers", 64, 229376)[1]
    thread, steps = integers.assume(b.id("thread_id"), 0, 383), b.size("n")
    group = b.apply("shr", b.id("warp_id"), 2)
    leader = b.apply("eq", b.apply("mod", thread, 128), 0)

    def at(base, position, size):
        return b.apply("add", base, b.apply("mul", b.apply("mod", position, 4), size))

    def parity(position):
        return b.apply("and", b.apply("shr", position, 2), 1)

    full, empty = barriers, b.apply("add", barriers, 32)
    with b.when(b.apply("eq", thread, 0)):
        for slot in range(8):
            b.op("mbarrier_init", [b.apply("add", barriers, 8 * slot)], count=1 if slot < 4 else 4)
        b.op("mbarrier_init_fence")
    b.op("cluster_barrier")

    def fill(k, position):
        b.op("mbarrier_wait", [at(empty, position, 8), b.apply("xor", parity(position), 1)])
        b.op("mbarrier_expect", [at(full, position, 8)], bytes=49152)
        for index, ranks in ((0, 0), (1, 3)):
            to = b.apply("add", at(slots, position, 49152), 16384 * index)
            b.op("tma_load", [to, at(full, position, 8), k, b.id("block_id")], map=index, buffer=ring, multicast=ranks)
        return [b.apply("add", position, 1)]

    def loader():
        b.op("setmaxnreg", count=40, more=False)
        with b.when(leader):
            b.loop(b.id("block_count"), [b.constant(0)], lambda tile, position: b.loop(steps, [position], fill))

    def step(k, position, acc):
        b.op("mbarrier_wait", [at(full, position, 8), parity(position)])
        slot = at(slots, position, 49152)
        operands = descriptor(b, b.apply("add", slot, b.apply("mul", group, 8192))), descriptor(b, slot)
        acc = wgmma(b, *operands, acc, 256, [(0, 2 * i, 2 * i) for i in range(4)])
        wait(b, 1)
        with b.when(b.apply("and", leader, b.apply("gt", k, 0))):
            b.op("mbarrier_arrive", [at(empty, b.apply("sub", position, 1), 8), thread])
        return [b.apply("add", position, 1), acc]

    def tile(index, position):
        position, acc = b.loop(steps, [position, b.constant([0.0] * 128)], step)
        result = b.cast(wait(b, 0, acc)[0], bfloat16)
        rows = b.apply(
            "add", b.apply("add", stage, b.apply("mul", thread, 16)), b.constant(list(range(0, 16384, 2048)))
        )
        for half in (0, 64):
            b.op("tma_wait", pending=0)
            b.op("barrier", [group], threads=128)
            b.op("store_matrix", [rows, b.take([result], range(half, half + 64))], buffer=staging, matrices=4)
            b.op("proxy_fence")
            b.op("barrier", [group], threads=128)
            with b.when(leader):
                b.op("tma_store", [stage, index, group], map=2, buffer=staging)
                b.op("tma_commit")
        return [position]

    def computer():
        b.op("setmaxnreg", count=232, more=True)
        b.loop(b.id("block_count"), [b.constant(0)], tile)

    b.branch(b.apply("eq", group, 0), loader, computer)
    b.op("cluster_barrier")
    code = in_registers(b)
    wanted = {"HGMMA.64x256x16.F32.BF16": 4, "UTMALDG.2D": 2, "MULTICAST": 1, "UTMASTG": 2, "STSM": 16, "USETMAXREG": 2}
    assert {name: count(code, name) for name in wanted} == wanted
    assert count(code, "WARPGROUP.DEPBAR") == 2 and len(code) < 600
    parameters = codegen.emit(b.program, b.target).parameters
    assert [(each.kind, each.name) for each in parameters] == [("map", "a"), ("map", "b"), ("map", "c"), ("size", "n")]


def test_softmax_runs_beside_a_wgmma_from_registers(sketch):
    b = sketch(256, shared_bytes=65536, min_blocks=1)
    shared = descriptor(b, b.shared("room", 65536)[1])
    rows = [at // 2 % 2 for at in range(64)]

    def step(n, acc, p, top):
        scores = wgmma(b, shared, shared, None, 128, [(0, 2 * i, 2 * i) for i in range(8)])
        acc = wgmma(b, p, shared, acc, 128, [(0, 8 * i, 128 * i) for i in range(8)], transposed=(False, True))
        (scores,) = wait(b, 1, scores)
        new = top
        for at in range(32):
            new = b.apply("maximum", new, b.take([scores], [at // 2 * 4 + at % 2 + 2 * row for row in (0, 1)]))
        new = b.apply("maximum", new, b.value("shuffle", [new, b.constant(1)], new.type, mode="xor"))
        weights = b.apply("exp2", b.apply("sub", b.apply("mul", scores, 0.125), b.take([new], rows)))
        shrink = b.apply("exp2", b.apply("sub", top, new))
        (acc,) = wait(b, 0, acc)
        return [b.apply("mul", acc, b.take([shrink], rows)), b.cast(weights, bfloat16), new]

    initial = [b.constant([0.0] * 64), b.load("p", bfloat16, 64, 8), b.constant([float("-inf")] * 2)]
    b.store("y", b.loop(b.size("n"), initial, step)[0], 4)
    contraction.apply(b.program)
    code = in_registers(b)
    assert (count(code, "HGMMA"), count(code, "WARPGROUP.DEPBAR"), count(code, "FFMA")) == (16, 2, 64)
    assert count(code, r"\bMOV\b") < 32  # no accumulator is copied


def test_source_names_variables_and_lines(sketch):
    b = sketch()
    b.location = Location("/some/where/norm.py", 12)
    for name in ("k/128", "k 128", "...0", "größe"):
        b.program.dims[name] = 1
        value = b.apply("add", b.size(name), 1)
        value.name = "int"
        b.store("__global__", value)
    b.size("n")
    source = b.compile()[0]
    assert source.text.count("// norm.py:12") == 1 and "int int_4 = " in source.text
    assert [each.name for each in source.parameters] == ["__global__", "k/128", "k 128", "...0", "größe"]
    assert source.text.count("DEVICE") == 2  # its definition, and the one store


def test_what_cannot_be_emitted_names_the_line(sketch):
    b = sketch()
    b.location = Location("kernel.py", 7)
    x, acc = b.load("x", FLOAT8[0], 16, 16), b.constant([0.0] * 4)
    b.store("y", b.value("mma", [x, x, acc], acc.type, instruction=b.target.mma[4].name, steps=((0, 0, 0),)))
    with pytest.raises(CompileError, match=r"sm_80 has no matrix instruction .*e4m3.*\n.*kernel\.py:7"):
        codegen.emit(b.program, TARGETS["sm_80"])
    b.program.body.ops.clear()
    b.store("y", b.value("program_index", (), Type(int32), axis=0))
    with pytest.raises(CompileError, match="program_index cannot be emitted"):
        codegen.emit(b.program, b.target)
    with pytest.raises(ValueError, match="must be lowered"):
        codegen.emit(dataclasses.replace(b.program, launch=None), b.target)


def test_spills_and_serialised_wgmmas_are_reported(sketch):
    b = sketch(1024, shared_bytes=1024)
    x = b.load("x", float32, 128, 4)
    b.op("barrier")
    b.store("x", b.take([x], range(127, -1, -1)), 4)
    resources = b.compile()[1].resources
    assert resources.spill_bytes > 0 and resources.stack_bytes > 0
    assert (resources.registers, resources.shared_bytes) == (64, 1024)

    b = sketch(128)
    shared = descriptor(b, b.size("n"))
    first = wgmma(b, shared, shared, b.load("x", float32, 8), 16, [(0, 0, 0)])
    second = wgmma(b, shared, shared, b.apply("exp2", first), 16, [(0, 0, 0)])  # with no wait between
    b.store("x", wait(b, 0, second)[0])
    assert any(notice.startswith("(C75") for notice in b.compile()[1].resources.notices)


def test_the_toolchain(sketch, monkeypatch):
    b = sketch()
    b.store("y", b.id("thread_id"))
    source, binary, _ = b.compile()
    with ThreadPoolExecutor(4) as pool:
        assert {each.image for each in pool.map(codegen.build, [source] * 4, [b.target] * 4)} == {binary.image}
    with pytest.raises(codegen.ToolchainError, match=r"(?s)sketch_kernel\.cu.*nonsense"):
        codegen.build(source._replace(text="nonsense"), b.target)
    monkeypatch.setattr(toolchain, "_find", lambda tool: None)
    assert ".entry sketch_kernel" in codegen.disassemble(source, binary, b.target)


def test_ampere_does_without_the_later_instructions(sketch):
    b = sketch()
    b.target = TARGETS["sm_80"]
    for dtype in FLOAT8:
        b.store(f"y_{dtype}", b.cast(b.cast(b.load(f"x_{dtype}", dtype, 4, 4), float32), FLOAT8[0]), 4)
    value = b.load("x", bfloat16, 1)
    attributes = {"tensor": "x", "width": 1, "kind": "add", "order": "relaxed", "scope": "device"}
    b.value("atomic_global", [*b.places(1, 1), value], value.type, **attributes)
    assembly = b.compile()[2]
    assert "sm_80" in assembly and "CAS" in assembly


def test_a_chip_newer_than_nvrtc_gets_ptx(sketch):
    b = sketch()
    b.target = nvidia.nearest(990, 64 << 10)
    b.store("y", b.id("thread_id"))
    _, binary, assembly = b.compile()
    assert binary.image.endswith(b"\0") and ".entry sketch_kernel" in assembly and binary.resources.registers > 0
