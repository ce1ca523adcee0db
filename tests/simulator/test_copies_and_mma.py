"""cp.async, TMA and the tensor cores, against layouts written out element by element from the PTX manual."""

import numpy as np
import pytest

from pantile.ir.dtypes import bfloat16, float8_e4m3fn, float16, float32, int8, int32, uint8, uint16, uint64
from pantile.ir.program import RAGGED, TensorMap

random = np.random.default_rng(0)
NAMES = {float16: "f16", bfloat16: "bf16", float32: "tf32", int8: "s8", float8_e4m3fn: "e4m3"}


def small(dtype, *shape):
    return random.integers(-3, 4, shape).astype(dtype.numpy)


def a_position(thread, i, per_register):
    register, lane = i // per_register, thread % 32
    column = lane % 4 * per_register + i % per_register + register // 2 * 4 * per_register
    return thread // 32 * 16 + lane // 4 + register % 2 * 8, column


def c_position(thread, i):
    return thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2


def own(g, count):
    """The offsets of each thread's row of a `[threads, count]` tensor."""
    return g.thread * count + list(range(count))


def fill(g, buffer, at):
    """Copies the tensor `image` to shared memory."""
    offsets = (g.thread + list(range(0, buffer.size // 16, g.threads))) * 16
    g.store_shared(buffer, at + offsets, g.load("image", offsets, width=16), width=16)
    g.do("proxy_fence")
    g.do("barrier")


@pytest.mark.parametrize("dtype", NAMES, ids=str)
def test_mma(kernel, dtype):
    word, total = 4 // dtype.bytes, int32 if dtype is int8 else float32
    a, b = small(dtype, 32, 16 * word), small(dtype, 16 * word, 8)
    thread, i, j = np.arange(64)[:, None], np.arange(8 * word), np.arange(4 * word)
    left, right = (
        a[a_position(thread, i, word)],
        b[thread % 4 * word + j % word + j // word * 4 * word, thread % 32 // 4],
    )
    g = kernel(64, a=left, b=right, c=(c := np.zeros((64, 4), total.numpy)))
    sums = "s32" if dtype is int8 else "f32"
    name = f"mma.sync.aligned.m16n8k{8 * word}.row.col.{sums}.{NAMES[dtype]}.{NAMES[dtype]}.{sums}"
    operands = g.load("a", own(g, 8 * word)), g.load("b", own(g, 4 * word)), g.constant([1] * 4, total)
    steps = ((0, 0, 0), (0, 4 * word, 2 * word))
    g.store("c", own(g, 4), g.value("mma", *operands, dtype=total, elements=4, instruction=name, steps=steps))
    g.run()
    np.testing.assert_array_equal(c, (a.astype(float) @ b.astype(float) + 1)[c_position(thread, np.arange(4))])


def place(image, matrix, start, span, transposed, leading, stride):
    """Writes a rows-by-k operand in the manual's canonical layout, and gives its descriptor."""
    row, k = np.indices(matrix.shape)
    size, pitch = matrix.itemsize, span or 16
    if transposed:
        across, down = (leading, stride) if span else (stride, leading)
        address = row * size % pitch + row * size // pitch * across + k % 8 * pitch + k // 8 * down
    else:
        address = row % 8 * pitch + row // 8 * stride + (k * size if span else k * size % 16 + k * size // 16 * leading)
    address += start
    address ^= address // 128 % (pitch // 16) * 16
    image.view(matrix.dtype)[(address - 1024) // size] = matrix
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[span] << 62


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize(("dtype", "transposed"), [(float16, True), *((dtype, False) for dtype in NAMES)], ids=str)
def test_wgmma(kernel, dtype, transposed, span, in_registers):
    word, total, n = 4 // dtype.bytes, int32 if dtype is int8 else float32, 96
    a, b, image = small(dtype, 64, 8 * word), small(dtype, n, 8 * word), np.zeros(32768, np.uint8)
    offsets = (2048, 1024) if transposed and span else (256, 1024)
    descriptors = [place(image, x, start, span, transposed, *offsets) for x, start in ((a, 1024), (b, 17408))]
    thread = np.arange(128)[:, None]
    g = kernel(128, image=image, a=a[a_position(thread, np.arange(4 * word), word)], c=np.zeros((128, 48), total.numpy))
    buffer, at = g.buffer("operands", 32768)
    fill(g, buffer, at)
    left = g.load("a", own(g, 4 * word)) if in_registers else g.constant(descriptors[0], uint64)
    attrs = {"n": n, "dtypes": (dtype, dtype), "transposed": (transposed and not in_registers, transposed)}
    right = g.constant(descriptors[1], uint64)
    acc = g.value("wgmma", left, right, dtype=total, elements=48, steps=((0, 0, 0),), buffers=(buffer,), **attrs)
    g.store("c", own(g, 48), g.value("wgmma_wait", acc, dtype=total, elements=48, pending=0))
    g.run()
    expected = (a.astype(float) @ b.astype(float).T)[c_position(thread, np.arange(48))]
    np.testing.assert_array_equal(g.arguments.tensors["c"], expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("matrices", [1, 2, 4])
def test_matrices_are_loaded_and_stored_as_fragments(kernel, matrices, transposed):
    memory = np.arange(1024, dtype=np.uint16).reshape(2, 2, 4, 8, 8)  # address, warp, matrix, row, column
    held, back = np.zeros((64, 2, matrices, 2), np.uint16), np.zeros_like(memory)
    g = kernel(64, image=memory.reshape(-1).view(np.uint8), held=held, back=back)
    (source, at), (target, to) = g.buffer("source", 2048), g.buffer("target", 2048)
    fill(g, source, at)
    rows, attrs = g.thread * 16 + [0, 1024], {"matrices": matrices, "transposed": transposed}
    fragments = g.value("load_matrix", at + rows, dtype=uint16, elements=4 * matrices, buffer=source, **attrs)
    g.store("held", own(g, 4 * matrices), fragments)
    g.do("store_matrix", to + rows, fragments, buffer=target, **attrs)
    g.do("barrier")
    used = g.thread % 32 < 8 * matrices
    stored = g.value("load_shared", to + rows, used, dtype=uint16, elements=16, buffer=target, width=8)
    g.store("back", rows // 2, stored, width=8)
    g.run()
    thread, address, matrix, half = np.indices(held.shape)
    position = (thread % 32 // 4, thread % 4 * 2 + half)
    np.testing.assert_array_equal(held, memory[address, thread // 32, matrix, *position[:: -1 if transposed else 1]])
    np.testing.assert_array_equal(back[:, :, :matrices], memory[:, :, :matrices])


def boxed(kernel, x, description, start, shift=0, **more):
    """Loads one box, and copies its bytes to `image`."""
    size = int(np.prod(description.box)) * x.itemsize
    g = kernel(1, x=x, image=np.zeros(size, np.uint8), **more)
    (buffer, at), (_, signal) = g.buffer("box", size + shift), g.buffer("signal", 8)
    g.do("mbarrier_init", signal, count=1)
    g.do("mbarrier_expect", signal, bytes=size)
    g.do("tma_load", at + shift, signal, *start, buffer=buffer, map=0, multicast=0)
    g.do("mbarrier_wait", signal, 0)
    offsets = g.constant(list(range(0, size, 16)))
    data = g.value("load_shared", at + shift + offsets, True, dtype=uint8, elements=size, buffer=buffer, width=16)
    g.store("image", offsets, data, width=16)
    return g, buffer, at


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("shift", [0, 384])
def test_a_box_is_zero_filled_and_swizzled_by_its_absolute_address(kernel, span, shift):
    x, columns = random.integers(1, 999, (3, 10, 40)).astype(np.int32)[:, :, :7], (span or 48) // 4
    description = TensorMap("x", (2, 1, 0), (columns, 8, 2), span)
    g, *_ = boxed(kernel, x, description, (-4, 5, 2), shift)
    g.run(tensor_maps=(description,))
    expected = np.pad(x, ((0, 1), (0, 3), (4, 32)))[2:4, 5:13, :columns].ravel()
    address = np.arange(expected.size) * 4 + shift
    address ^= address // 128 % max(span // 16, 1) * 16
    np.testing.assert_array_equal(g.arguments.tensors["image"].view(np.int32)[(address - shift) // 4], expected)


@pytest.mark.parametrize("add", [False, True])
def test_a_ragged_map_clips_loads_and_stores_at_a_run_time_row(kernel, add):
    x, y = np.arange(80, dtype=np.float32).reshape(20, 4), np.ones((20, 4), np.float32)
    maps = tuple(TensorMap(name, (1, 0), (4, 8), 0, ragged=1) for name in "xy")
    g, buffer, at = boxed(kernel, x, maps[0], (0, RAGGED - 5, 3 + 5, RAGGED), y=y)
    g.do("tma_store", at, 0, RAGGED - 2, 10 + 2, RAGGED, buffer=buffer, map=1, add=add)
    g.do("tma_commit")
    g.do("tma_wait", pending=0)
    g.run(tensor_maps=maps)
    np.testing.assert_array_equal(g.arguments.tensors["image"].view(np.float32), np.pad(x[3:8].ravel(), (0, 12)))
    np.testing.assert_array_equal(y[10:12], x[3:5] + add)
    assert (np.delete(y, [10, 11], 0) == 1).all()
    g.load("y", 40)
    g.fails("race", "only the end of the kernel", tensor_maps=maps)


def test_a_ragged_box_past_the_tensor_is_out_of_bounds(kernel):
    description = TensorMap("x", (1, 0), (4, 8), 0, ragged=1)
    g, *_ = boxed(kernel, np.zeros((20, 4), np.float32), description, (0, RAGGED - 5, 21, RAGGED))
    g.fails("bounds", tensor_maps=(description,))


@pytest.mark.parametrize(
    ("pitch", "box", "span", "start", "shift", "kind", "why"),
    [
        (64, (4, 257), 0, 0, 0, "illegal", "1 to 256"),
        (64, (64, 8), 128, 0, 0, "illegal", "no longer than the swizzle"),
        (64, (6, 8), 0, 0, 0, "illegal", "multiple of 16 bytes"),
        (66, (4, 8), 0, 0, 0, "illegal", "strides"),
        (64, (4, 8), 128, 0, 0, "unsupported", "no documented layout"),
        (64, (4, 8), 0, 2, 0, "alignment", "innermost coordinate"),
        (64, (4, 8), 0, 0, 64, "alignment", "multiple of 128"),
    ],
)
def test_what_tma_refuses(kernel, pitch, box, span, start, shift, kind, why):
    description = TensorMap("x", (1, 0), box, span)
    g, *_ = boxed(kernel, np.zeros((8, pitch), np.float32), description, (start, 0), shift)
    g.fails(kind, why, tensor_maps=(description,))


def copied(kernel, finish, partner=0):
    """Two groups of copies, of which the first is then read."""
    g = kernel(32, x=np.arange(1, 257, dtype=np.int32), out=np.zeros(128, np.int32))
    buffer, at = g.buffer("ring", 1024)
    g.line(1)
    for offsets in (g.thread * 4, g.thread * 4 + 128):
        g.do("copy_async", *g.address(offsets, g.thread < 30), at + offsets * 4, tensor="x", buffer=buffer, width=4)
        g.do("copy_commit")
    finish(g)
    g.line(2)
    g.store("out", g.thread * 4, g.load_shared(buffer, at + (g.thread ^ partner) * 16, width=4), width=4)
    return g


def test_copies_finish_by_groups(kernel):
    g = copied(kernel, lambda g: g.do("copy_wait", pending=1))
    assert g.fails("exit") == {1}
    g.do("copy_wait", pending=0)
    g.run()
    assert g.arguments.tensors["out"].tolist() == [*range(1, 121), *[0] * 8]
    assert copied(kernel, lambda g: (g.do("copy_wait", pending=2), g.do("barrier"))).fails("race") == {1, 2}
    assert copied(kernel, lambda g: g.do("copy_wait", pending=0), partner=1).fails("race") == {1, 2}
