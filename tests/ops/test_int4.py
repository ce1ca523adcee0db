"""4-bit weights: other formats, our own, and what the harness does not reach.

`int4_checkpoints.npz` holds layers that each format's own code packed from seeded weights that lie exactly on their
grid. Each has those weights as "expected", and its package and version as "made by".
"""

import contextlib
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import pantile as pt
from pantile import ops
from pantile.ops import Int4Weight
from pantile.ops._registry import entries
from pantile.ops.int4 import codes, kernels
from pantile.testing import accuracy, check, data

CHECKPOINTS = np.load(Path(__file__).with_name("int4_checkpoints.npz"))
READERS = {
    "gptq": Int4Weight.from_gptq,
    "gptq reordered": Int4Weight.from_gptq,
    "gptq symmetric rows": Int4Weight.from_gptq,
    "gptq v2": partial(Int4Weight.from_gptq, version=2, group=128),
    "gptq zeros of 0": partial(Int4Weight.from_gptq, group=128),
    "awq": Int4Weight.from_awq,
    "compressed": Int4Weight.from_compressed_tensors,
    "compressed symmetric": Int4Weight.from_compressed_tensors,
    "compressed rows": Int4Weight.from_compressed_tensors,
    "mxfp4": Int4Weight.from_mxfp4,
}
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = pytest.mark.parametrize("device", ["cpu", GPU])
MACHINES = pytest.mark.parametrize("machine", ["cpu", "sm_90a", GPU])
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@contextlib.contextmanager
def on(machine):
    with contextlib.nullcontext() if machine in ("cpu", "cuda") else pt.simulate(machine):
        yield "cuda" if machine == "cuda" else "cpu"


def layer(name):
    found = {key.split("/")[1]: CHECKPOINTS[key] for key in CHECKPOINTS if key.startswith(f"{name}/")}
    return {key: x for key, x in found.items() if key not in ("made by", "expected")}


def normal(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def check_linear(weight, x, *bias):
    exact = weight.dequantize(torch.float32)
    check(lambda x, *b: ops.int4_linear(x, weight, *b), lambda x, *b: x @ exact.to(x.dtype).T + sum(b), x, *bias)


@MACHINES
@pytest.mark.parametrize(("dtype", "scales"), [(FLOATS[0], FLOATS[0]), (FLOATS[1], FLOATS[1]), (FLOATS[0], FLOATS[2])])
def test_large_tiles_round_the_weights_as_dequantize_does(dtype, scales, machine):
    schedule = pt.Schedule(tile={"m": 96, "n": 64, "k": 64}, warps=4, stages=2, lockstep=True)
    kernel = kernels.int4_tall_gemm.using(schedule)
    with on(machine) as device:
        weight = Int4Weight.quantize(normal(72, 160, dtype=scales, device=device), 32)
        packed, x = codes.Packed(weight._words, weight._scales, weight._zeros), torch.eye(160, device=device).to(dtype)
        y = kernel(x, packed, None, out=x.new_empty(160, 72), group=32)
        assert torch.equal(y.T, weight.dequantize(torch.float32).to(dtype))


@MACHINES
@pytest.mark.parametrize("name", READERS)
def test_each_format_gives_the_weights_that_its_packer_took(name, machine):
    expected = torch.from_numpy(CHECKPOINTS[f"{name}/expected"])
    with on(machine) as device:
        weight = READERS[name](**{key: torch.from_numpy(x).to(device) for key, x in layer(name).items()})
        assert torch.equal(weight.dequantize(torch.float16).cpu(), expected)
        picks = torch.eye(expected.shape[1], dtype=torch.float16, device=device)[::7]
        assert torch.equal(ops.int4_linear(picks, weight).cpu(), expected.T[::7])


@pytest.mark.parametrize("name", ["gptq reordered", "compressed"])
def test_numpy_weights_work_and_move_to_pytorch(name):
    weight, expected = READERS[name](**layer(name)), CHECKPOINTS[f"{name}/expected"]
    np.testing.assert_array_equal(ops.int4_linear(np.eye(weight.shape[1], dtype=np.float16), weight), expected.T)
    np.testing.assert_array_equal(weight.to("cpu").dequantize().numpy(), expected)
    narrow = Int4Weight.quantize(expected.astype(ml_dtypes.bfloat16), 32)
    np.testing.assert_array_equal(narrow.to("cpu").dequantize("float32").numpy(), narrow.dequantize("float32"))


def test_what_adds_nothing_is_not_kept():
    assert set(Int4Weight.from_gptq(**layer("gptq symmetric rows")).state_dict()) == {"format", "words", "scales"}
    unused = {"weight_g_idx": np.full(96, -1, np.int32)}
    assert "order" not in Int4Weight.from_compressed_tensors(**layer("compressed"), **unused).state_dict()


def test_zero_points_that_are_not_packed():
    tensors = layer("compressed")
    row = np.arange(20)
    points = (tensors["weight_zero_point"][row // 8] >> (row % 8 * 4)[:, None] & 15) - 8
    weight = Int4Weight.from_compressed_tensors(**tensors | {"weight_zero_point": points.astype(np.int8)})
    np.testing.assert_array_equal(weight.dequantize(), CHECKPOINTS["compressed/expected"])


@MACHINES
def test_every_mxfp4_code_and_scale(machine):
    blocks = np.tile(np.arange(16, dtype=np.uint8) * 17, (256, 1, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None]
    values = np.arange(16, dtype=np.uint8).repeat(2).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = values * scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with on(machine) as device:
        weight = Int4Weight.from_mxfp4(blocks, scales).to(device)
        np.testing.assert_array_equal(weight.dequantize(torch.float32).cpu(), expected)
        found = ops.int4_linear(torch.eye(32, dtype=torch.bfloat16, device=device), weight)
    np.testing.assert_array_equal(found.float().cpu().T, expected)


@MACHINES
@pytest.mark.parametrize(
    ("group", "symmetric", "dtype"),
    [(32, False, FLOATS[0]), (64, True, FLOATS[1]), (128, False, FLOATS[2]), (None, True, FLOATS[0])],
)
def test_quantize_is_within_half_a_step(group, symmetric, dtype, machine):
    with on(machine) as device:
        w = normal(20, 200, dtype=dtype, device=device)
        w[1], w[2], w[3] = 0, w[2].abs() + 1, -w[3].abs() * 1000
        weight = Int4Weight.quantize(torch.nn.Parameter(w), group, symmetric=symmetric)
        error = (weight.dequantize(torch.float32) - w).abs()
        assert (weight.shape, weight.dequantize().dtype) == ((20, 200), dtype)
    for part, errors in zip(w.float().split(group or 200, 1), error.split(group or 200, 1), strict=True):
        step = part.abs().amax(1) / 7 if symmetric else (part.amax(1).clamp(min=0) - part.amin(1).clamp(max=0)) / 15
        assert (errors.amax(1) <= step * (0.5 + 16 * torch.finfo(dtype).eps)).all()  # the step itself is rounded


def test_quantize_keeps_nan_in_its_group():
    w = normal(2, 64)
    w[0, 40] = torch.nan
    assert Int4Weight.quantize(w, 32).dequantize().isnan().reshape(2, 2, 32).any(2).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("shape", [(0, 64), (8, 0)])
@pytest.mark.parametrize("group", [32, None])
def test_empty_weights(shape, group):
    weight = Int4Weight.from_state_dict(Int4Weight.quantize(torch.zeros(shape), group).state_dict())
    assert weight.dequantize().shape == shape
    assert torch.equal(ops.int4_linear(torch.ones(3, shape[1]), weight), torch.zeros(3, shape[0]))


def stored():
    return {
        "format": np.int64([1, 1, 32, 32, 1, 1]),
        "words": np.uint32([[0x91918080, 0xB3B3A2A2, 0xD5D5C4C4, 0xF7F7E6E6]]).view(np.int32),
        "scales": np.float16([[0.5]]),
        "zeros": np.uint8([[3]]),
        "order": np.arange(32, dtype=np.int32)[::-1].copy(),
    }


def test_the_stored_format():
    in_order = (np.arange(32) % 16 - 3) * 0.5
    np.testing.assert_array_equal(Int4Weight.from_state_dict(stored()).dequantize(), [in_order[::-1]])
    written = Int4Weight.quantize(np.float16([in_order]), 32).state_dict()
    expected = {name: x.tolist() for name, x in stored().items() if name != "order"} | {"format": [1, 1, 32, 32, 1, 0]}
    assert {name: x.tolist() for name, x in written.items()} == expected


@DEVICES
@pytest.mark.parametrize("name", ["gptq reordered", "mxfp4"])
def test_weights_survive_safetensors(name, device):
    weight = READERS[name](**layer(name)).to(device)
    state = safetensors.torch.load(safetensors.torch.save(weight.state_dict("up.") | {"other": torch.ones(1)}))
    assert torch.equal(Int4Weight.from_state_dict(state, "up.").to(device).dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("has version 2", {"format": np.int64([2, 1, 32, 32, 1, 1, 7])}),
        ("damaged", {"format": np.int64([1, 1, 32])}),
        ("no 'format'", {"format": None}),
        ("a 'zeros'", {"zeros": None}),
        ("no 'order'", {"format": np.int64([1, 1, 32, 32, 1, 0])}),
        ("group must", {"format": np.int64([1, 1, 32, 48, 1, 1])}),
        ("words must have shape", {"words": np.zeros((2, 4), np.int32)}),
        ("words must have shape", {"words": np.zeros((1, 8), np.int32)}),
        ("words must be int32", {"words": np.zeros((1, 4), np.float16)}),
        ("scales must have shape", {"scales": np.float16([[1], [1]])}),
        ("scales are MXFP4's", {"scales": np.uint8([[1]])}),
        ("zeros is a PyTorch tensor", {"zeros": torch.ones(1, 1, dtype=torch.uint8)}),
        ("order must hold each", {"order": np.zeros(32, np.int32)}),
    ],
)
def test_inconsistent_states_are_refused(message, changes):
    with pytest.raises((ValueError, TypeError), match=message):
        Int4Weight.from_state_dict({name: x for name, x in (stored() | changes).items() if x is not None})


@pytest.mark.parametrize(
    ("message", "name", "changes"),
    [
        ("version must", "gptq", {"version": 3}),
        ("scales has 3 groups", "gptq", {"group": 64}),
        ("qzeros must have shape", "gptq", {"qzeros": np.zeros((3, 8), np.int32)}),  # as with 8 bits
        ("gives 48 columns to one group", "gptq", {"g_idx": np.arange(96, dtype=np.int32) % 2, "group": 32}),
        ("g_idx must be from 0 to 2", "gptq", {"g_idx": np.arange(96, dtype=np.int32) % 4}),
        ("give version=", "gptq", {"qzeros": np.full((3, 4), 0x88888888, np.uint32).view(np.int32)}),
        ("from -8 to 7", "compressed", {"weight_zero_point": np.full((20, 3), 40, np.int8)}),
        ("g_idx must have shape", "gptq", {"g_idx": np.zeros(48, np.int32)}),
        ("give group=", "gptq v2", {"group": None}),
        ("scales must have shape", "awq", {"scales": np.ones((32, 2), np.float16)}),
        ("qweight must be a PyTorch tensor", "awq", {"qweight": [[1]]}),
        ("weight_shape", "compressed", {"weight_shape": np.int64([20, 48])}),
        ("blocks must have shape", "mxfp4", {"blocks": np.zeros((2, 12, 3, 16), np.uint8)}),
    ],
)
def test_misshapen_layers_are_refused(message, name, changes):
    with pytest.raises((ValueError, TypeError), match=message):
        READERS[name](**layer(name) | changes)


def packed(bits, rows=20, columns=128, group=128):
    """A layer of ones in compressed-tensors' shapes: the codes, the scales, and packed zero points."""
    count = columns // group
    words, zeros = np.ones((rows, columns * bits // 32), np.int32), np.ones((-(-rows * bits // 32), count), np.int32)
    return words, np.ones((rows, count), np.float16), zeros


@pytest.mark.parametrize("bits", [2, 3, 8])
@pytest.mark.parametrize("group", [32, 128])
def test_other_widths_are_never_read_as_4_bits(bits, group):
    words, scales, zeros = packed(bits, group=group)
    index, shape = np.arange(128, dtype=np.int32) // group, np.int64([20, 128])
    for extra in {}, {"group": group}, {"weight_shape": shape}, {"weight_g_idx": index}, {"weight_zero_point": zeros}:
        with pytest.raises(ValueError, match=r"weight_shape|groups|must have shape"):
            Int4Weight.from_compressed_tensors(words, scales, **extra)
    for rows in (4, 32):
        words, scales, zeros = (x.T for x in packed(bits, rows, group=group))
        for extra in {}, {"g_idx": index}:
            with pytest.raises(ValueError, match=r"4 bits|must have shape"):
                Int4Weight.from_gptq(words, zeros, scales, **extra)
    with pytest.raises(ValueError, match="scales must have shape"):
        Int4Weight.from_awq(np.ones((128, bits), np.int32), zeros, scales)


def test_weight_shape_is_not_needed_where_the_rest_shows_4_bits():
    words, scales, zeros = packed(4, group=32)
    for extra in {"group": 32}, {"weight_g_idx": np.arange(128) // 32}, {"weight_zero_point": zeros}:
        assert Int4Weight.from_compressed_tensors(words, scales, **extra).shape == (20, 128)


@MACHINES
@pytest.mark.parametrize(
    ("name", "start", "stop", "group"),
    [
        ("gptq reordered", 0, 64, None),
        ("gptq reordered", 64, 128, 64),
        ("gptq reordered", 8, 16, None),
        ("gptq", 32, 96, None),
        ("gptq", 16, 64, 32),
    ],
)
def test_a_shard_of_the_columns_with_all_the_scales(name, start, stop, group, machine):
    expected, tensors = torch.from_numpy(CHECKPOINTS[f"{name}/expected"][:, start:stop]), layer(name)
    tensors |= {"qweight": tensors["qweight"][start // 8 : stop // 8], "g_idx": tensors["g_idx"][start:stop]}
    with on(machine) as device:
        weight = Int4Weight.from_gptq(**{k: torch.from_numpy(x).to(device) for k, x in tensors.items()}, group=group)
        weight = Int4Weight.from_state_dict(weight.state_dict())
        assert torch.equal(weight.dequantize(torch.float16).cpu(), expected)
        if machine != "sm_90a":
            for rows in (3, 800):  # the second unpacks the matrix
                check_linear(weight, normal(rows, stop - start, dtype=torch.float16, device=device).requires_grad_())
        picks = torch.eye(stop - start, dtype=torch.float16, device=device)[::7]
        assert torch.equal(ops.int4_linear(picks, weight).cpu(), expected.T[::7])


def test_other_bad_arguments():
    w = normal(8, 128)
    weight = Int4Weight.quantize(w)
    for message, call in {
        "group must be a power": lambda: Int4Weight.quantize(w, 48),
        "group must be an integer": lambda: Int4Weight.quantize(w, 32.0),
        "w must have shape": lambda: Int4Weight.quantize(w[0]),
        "w must be float16": lambda: Int4Weight.quantize(w.int()),
        "dtype must be float16": lambda: weight.dequantize(torch.int8),
        "device must": lambda: weight.to(torch.float16),
        "weight must be an Int4Weight": lambda: ops.int4_linear(w, w),
        "weight is a PyTorch tensor": lambda: ops.int4_linear(w.numpy(), weight),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@DEVICES
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients(dtype, device):
    weight = Int4Weight.from_gptq(**layer("gptq reordered")).to(device)
    x, bias = (normal(*shape, dtype=dtype, device=device).requires_grad_() for shape in ((2, 3, 128), (32,)))
    check_linear(weight, x, bias)


@MACHINES
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_inputs_far_from_zero_lose_nothing_to_the_zero_points(dtype, machine):
    with on(machine) as device:
        weight = Int4Weight.quantize(normal(16, 512, device=device) * 1e-5)
        check_linear(weight, normal(4, 512, dtype=dtype, device=device) + 1000)


@DEVICES
def test_compiled_and_under_autocast(device):
    weight, x = Int4Weight.quantize(normal(16, 64, device=device), 32), normal(5, 64, device=device)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ops.int4_linear(x, weight), fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        found = [compiled(x), ops.int4_linear(x, weight), compiled(x[:3])]
    expected = ops.int4_linear(x.bfloat16(), weight)
    assert all(data.same_bits(y, expected[: len(y)]) for y in found)


@pytest.mark.parametrize("target", ["sm_80", "sm_120", "gfx942", "gfx1100"])
def test_other_targets(target):
    (entry,) = entries(["int4_linear"])
    with pt.simulate(target):
        for case in entry.cases[:4]:
            comparisons = accuracy.measure(entry, data.make_inputs(case, None), case.options)
            assert [str(each) for each in comparisons if not each.passed] == []
