"""Each operator on DTensors against the same call on whole tensors. Every rank runs these."""

import functools
import random

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import pantile as pt
from pantile import ops
from pantile.runtime.inspection import observe


def placement(letter):
    return {"R": Replicate(), "P": Partial()}.get(letter) or Shard(int(letter))


def spread(x, mesh, letters):
    """A letter for each dimension of the mesh: R, P or an axis. "-" leaves the tensor plain."""
    if letters == "-":
        return x
    local = distribute_tensor(x.detach(), mesh, placements(letters.replace("P", "R")), src_data_rank=None).to_local()
    for dim in (dim for dim, letter in enumerate(letters) if letter == "P"):
        local = local * (2, -1)[mesh.get_local_rank(dim)]
    whole = DTensor.from_local(local.clone(), mesh, placements(letters), shape=x.shape, stride=x.stride())
    return whole.requires_grad_(x.requires_grad)


def placements(letters):
    return [placement(letter) for letter in letters]


def listed(results):
    return [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]


def made(inputs):
    """A shape stands for random numbers that need a gradient."""
    return [torch.randn(x).requires_grad_() if isinstance(x, tuple) else x for x in inputs]


def agree(mesh, function, inputs, given, expected=None, incoming=None, run=None):
    """Outputs and gradients equal those of one rank. The outputs' gradients arrive placed as `incoming` says."""
    whole = made(inputs)
    parts = [spread(x, mesh, letters) for x, letters in zip(whole, given.split(), strict=True)]
    wanted = listed(function(*whole))
    with observe() as launches:
        found = listed((run or function)(*parts))
    grads = [torch.randn(y.shape) for y in wanted if y.requires_grad]
    gradients, true_gradients = [], []
    if grads:
        placed = [spread(grad, mesh, incoming or "R" * mesh.ndim) for grad in grads]
        learning = [[x for x in each if x.requires_grad] for each in (found, parts, wanted, whole)]
        gradients = torch.autograd.grad(*learning[:2], placed)
        true_gradients = torch.autograd.grad(*learning[2:], grads)
    gathered = [x.full_tensor() for x in (*found, *gradients)]
    torch.testing.assert_close(gathered, [*wanted, *true_gradients])
    assert launches
    if expected is not None:
        assert [list(y.placements) for y in found] == [placements(letters) for letters in expected.split()]


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pt.function
def by_place(y, rows, columns, *, table):
    return y + table[rows, columns]


@pt.function
def by_head(score, b, h, i, j):
    return score * (h + 1)


def attend(q, k, v, sinks=None, mask=None, slopes=None, **options):
    return ops.attention(q, k, v, sinks=sinks, mask=mask, alibi_slopes=slopes, causal=True, return_lse=True, **options)


def recurrence(function, **options):
    return lambda q, k, v, g, *more: function(
        q / 4, k / 4, v, -g.abs(), *more[:-1], initial_state=more[-1], output_final_state=True, **options
    )


def listed_keys(q, k, sinks):
    indices = torch.tensor([[[0, 4]], [[2, -1]], [[1, 3]]])
    return ops.sparse_attention(q, k, None, indices, value_dim=4, sinks=sinks, return_lse=True)


def scan(x, dt, A, B, C):
    return ops.ssd(x, dt.abs() / 4, -A.abs(), B / 4, C / 4, D=A, output_final_state=True)


def loss(function, reduction):
    return functools.partial(function, reduction=reduction, label_smoothing=0.1)


def convolve(x, weight, bias, state):
    return ops.causal_conv1d(x, weight, bias, activation="silu", initial_state=state, output_final_state=True)


LINEAR, ROWS = [(3, 5, 7), (9, 7), (9,)], [(3, 5, 8), (8,)]
GROUPED = [(3, 5, 4, 8), (3, 5, 2, 8), (3, 5, 2, 8), (4,), fixed(3, 1, 5, 5) > -1, fixed(4).abs()]
ROTARY = [(3, 5, 4, 8), (3, 5, 2, 8), fixed(5, 4), fixed(5, 4).cos()]
TOKENS, STATE, STARTS = [(2, 5, 3, 8)] * 3, (2, 3, 8, 8), torch.tensor([0, 2, 5], dtype=torch.int32)
TARGET = torch.tensor([[1, -100, 4], [0, 6, -100], [-100, -100, 2]])
SCORED, HEADED = [(3, 3, 7), TARGET], [(3, 3, 8), (7, 8), TARGET]

# A function, its inputs, and then placements of the inputs with those that the outputs must have.
CASES = {
    "linear": (ops.linear, LINEAR, "R 0 0>2", "2 1 R>P", "1 R R>1", "P 0 0>2", "R 1 0>P", "R R R>R"),
    "linear with an activation": (functools.partial(ops.linear, activation="gelu"), LINEAR, "R 0 0>2", "2 1 R>R"),
    "linear, batch invariant": (functools.partial(ops.linear, batch_invariant=True), LINEAR, "R 0 0>2", "2 1 R>R"),
    "linear with an epilogue": (
        lambda x, weight, table: ops.linear(x, weight, activation=by_place.bind(table=table)),
        [(5, 7), (9, 7), fixed(5, 9)],
        *("R 0 ->R", "0 R 1>R"),
    ),
    "linear with an empty shard": (ops.linear, [(3, 7), (1, 7)], "R 0>R"),
    "matmul": (ops.matmul, [(3, 1, 4, 5), (2, 5, 6)], "0 R>0", "R 0>1", "2 R>2", "R 2>3", "3 1>P", "1 R>R"),
    "matmul of a vector": (ops.matmul, [(5,), (3, 5, 4)], "0 1>P", "R 0>0", "R 2>1"),
    "matmul by a vector": (ops.matmul, [(3, 4, 5), (5,)], "2 0>P", "1 R>1"),
    "matmul of vectors": (ops.matmul, [(5,), (5,)], "0 0>R"),
    "add": (ops.add, [(3, 1, 5), (4, 5)], "0 R>0", "R 0>1", "2 1>2", "P R>R", "0 0>1"),
    "sum": (functools.partial(ops.sum, dim=1), [(3, 5, 4)], "0>0", "1>P", "2>1"),
    "softmax": (functools.partial(ops.softmax, dim=-2), [(3, 5, 4)], "0>0", "1>R", "2>2", "P>R"),
    "top_k": (functools.partial(ops.top_k, k=2), [(3, 7)], "0>0 0", "1>R R"),
    "silu_mul": (ops.silu_mul, [(3, 5)] * 2, "1 1>1", "0 P>0"),
    "silu_mul, quantised": (functools.partial(ops.silu_mul, quantize=torch.int8), [fixed(4, 8)] * 2, "0 0>R R"),
    "gelu_mul": (ops.gelu_mul, [(3, 5)] * 2, "1 1>1"),
    "rms_norm": (ops.rms_norm, ROWS, "1 R>1", "2 0>R"),
    "layer_norm": (ops.layer_norm, [*ROWS, (8,)], "1 R R>1", "2 R 0>R"),
    "gated_rms_norm": (ops.gated_rms_norm, [ROWS[0], *ROWS], "1 1 R>1", "2 2 0>R"),
    "add_rms_norm": (ops.add_rms_norm, [ROWS[0], *ROWS], "1 1 R>1 1", "P 1 R>1 1"),
    "rope": (ops.rope, ROTARY, "0 0 - ->0 0", "1 1 - R>1 1", "2 2 - ->2 2", "3 3 - ->R R"),
    "rope with one key head": (ops.rope, [ROTARY[0], (3, 5, 1, 8), *ROTARY[2:]], "2 R - ->R R"),
    "rope with positions": (
        lambda *x: ops.rope(*x[:4], positions=x[4]),
        [*ROTARY, torch.arange(15).view(3, 5) * 3 % 5],
        *("0 0 - - ->0 0", "1 1 - - ->1 1"),
    ),
    "attention": (attend, GROUPED, "0 0 0 R - ->0 0", "2 2 2 0 - ->2 1", "1 1 1 R - ->R R"),
    "attention with one key head": (attend, [(1, 5, 3, 8), *[(1, 5, 1, 8)] * 2], "2 R R>2 1"),
    "attention with uneven heads": (attend, [(1, 5, 3, 8)] * 3, "2 2 2>2 1"),
    "attention with uneven groups": (attend, [(1, 5, 6, 8), *[(1, 5, 3, 8)] * 2], "2 2 2>R R"),
    "attention, varlen": (
        functools.partial(attend, cu_seqlens_q=STARTS, cu_seqlens_k=STARTS),
        [(5, 2, 8)] * 3,
        *("1 1 1>1 0", "0 0 0>R R"),
    ),
    "attention with a function": (functools.partial(attend, score_mod=by_head), GROUPED[:3], "2 2 2>R R"),
    "attention with dropout": (functools.partial(attend, dropout_p=0.5, seed=3), GROUPED[:3], "2 2 2>R R"),
    "sparse_attention": (listed_keys, [(3, 4, 8), (5, 1, 8), (4,)], "1 R 0>1 0", "0 R R>R R"),
    "merge_attention": (ops.merge_attention, [(2, 5, 3, 8), (2, 3, 5)] * 2, "1 2 1 2>1 2", "2 1 2 1>2 1"),
    "gla": (recurrence(ops.gla), [*TOKENS, TOKENS[0], STATE], "0 0 0 0 0>0 0", "2 2 2 2 1>2 1"),
    "simple_gla": (recurrence(ops.simple_gla), [*TOKENS, (2, 5, 3), STATE], "2 2 2 2 R>2 1", "1 1 1 1 R>R R"),
    "simple_gla, varlen": (
        recurrence(ops.simple_gla, cu_seqlens=STARTS),
        [*[(1, 5, 3, 8)] * 3, (1, 5, 3), STATE],
        "R R R R 0>R R",
    ),
    "gated_delta_rule": (
        recurrence(ops.gated_delta_rule, l2norm=True),
        [*[(2, 5, 2, 8)] * 2, (2, 5, 4, 8), (2, 5, 4), fixed(2, 5, 4).sigmoid().requires_grad_(), (2, 4, 8, 8)],
        "2 2 2 2 2 1>2 1",
    ),
    "ssd": (scan, [(2, 5, 4, 8), (2, 5, 4), (4,), *[(2, 5, 2, 8)] * 2], "0 0 R 0 0>0 0", "2 2 0 2 2>2 1"),
    "ssd with one group": (scan, [(2, 5, 4, 8), (2, 5, 4), (4,), *[(2, 5, 1, 8)] * 2], "2 2 0 R R>2 1"),
    "causal_conv1d": (convolve, [(3, 5, 7), (7, 4), (7,), (3, 7, 4)], "2 0 0 1>2 1", "0 R R 0>0 0", "1 R R R>R R"),
    "cross_entropy": (loss(ops.cross_entropy, "mean"), SCORED, "0 0>R", "1 ->R", "2 ->R"),
    "cross_entropy of no rows": (ops.cross_entropy, [(3, 7), torch.full((3,), -100)], "0 0>R"),
    "cross_entropy, summed": (loss(ops.cross_entropy, "sum"), SCORED, "0 0>R"),
    "cross_entropy by rows": (loss(ops.cross_entropy, "none"), SCORED, "1 1>1"),
    "linear_cross_entropy": (loss(ops.linear_cross_entropy, "mean"), HEADED, "0 R 0>R", "R 0 ->R"),
    "an operator with no rule": (ops.conv2d, [(2, 3, 4, 4), (2, 3, 2, 2)], "0 0>R"),
}


def stated(name, mesh):
    function, inputs, *rows = CASES[name]
    for row in rows:
        agree(mesh, function, inputs, *row.split(">"))


def at_random(name, mesh):
    function, inputs, *_ = CASES[name]
    choose = random.Random(name).choices
    for _ in range(8):
        choices = [["R", *map(str, range(x.ndim)), *"P" * x.requires_grad] for x in made(inputs)]
        given = " ".join("".join(choose(each, k=mesh.ndim)) for each in choices)
        try:
            agree(mesh, function, inputs, given, incoming="".join(choose("RP", k=mesh.ndim)))
        except Exception as error:
            error.add_note(f"placed as {given}")
            raise


def partial_gradients(mesh):
    agree(mesh, ops.linear, LINEAR, "2 1 R", "P", incoming="P")


def two_dimensions(mesh):
    agree(mesh, ops.linear, LINEAR, "02 R1 RR", "0P")
    agree(mesh, ops.linear, [(3, 8), (5, 8), (5,)], "11 11 RR", "PP")
    agree(mesh, ops.linear, LINEAR, "R2 01 0R", "2P")
    agree(mesh, attend, GROUPED, "02 02 02 R0 - -", "02 01")
    agree(mesh, attend, GROUPED[:3], "22 22 22", "2R 1R")
    agree(mesh, loss(ops.cross_entropy, "mean"), SCORED, "01 01", "RR")


def nothing_moves(mesh):
    x, up, down = (spread(x, mesh, at) for x, at in zip(made([(3, 8), (6, 8), (8, 6)]), "R01", strict=True))
    with CommDebugMode() as traffic:
        ops.linear(ops.silu_mul(ops.linear(x, up), ops.linear(x, up)), down)
    assert traffic.get_total_counts() == 0


def ranks_agree_on_dropout(mesh):
    q = spread(torch.randn(1, 9, 2, 8), mesh, "R")
    torch.manual_seed(mesh.get_local_rank())
    own = ops.attention(q, q, q, dropout_p=0.5).to_local()
    first, second = DTensor.from_local(own, mesh, [Shard(0)]).full_tensor()
    assert torch.equal(first, second)


def caches(mesh):
    def serve(q, k, v, cos, k_cache, v_cache, out):
        table, slots = torch.tensor([[1, 0]]).int(), torch.tensor([16, 17, 18])
        ops.write_kv_cache(k[:1], v[:1], k_cache, v_cache, slots[:1] + 3)
        q = ops.rope_and_cache(q, k, v, cos, cos, slots - 16, k_cache, v_cache, slots)
        y = ops.paged_attention(q[None], k_cache, v_cache, table, torch.tensor([4]).int())
        _, lse = ops.paged_attention(
            q[None], k_cache, v_cache, table, torch.tensor([4]).int(), out=out, return_lse=True
        )
        return y, lse, out, k_cache, v_cache

    for given, expected in (("1 1 1 - 2 2 2", "2 1 2 2 2"), ("1 1 1 - R R R", "R R R R R")):
        written = [torch.zeros(2, 16, 2, 8), torch.zeros(2, 16, 2, 8), torch.zeros(1, 3, 4, 8)]
        agree(
            mesh, serve, [fixed(3, 4, 8), fixed(3, 2, 8), fixed(3, 2, 8).cos(), fixed(3, 4), *written], given, expected
        )
    k = spread(fixed(1, 2, 8), mesh, "1")
    cache, other = (spread(x, mesh, "2") for x in written[:2])
    saved = spread(fixed(2, 16, 2, 8).requires_grad_(), mesh, "2") * cache
    ops.write_kv_cache(k, k, cache, other, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    for letter in "0P":
        with pytest.raises(ValueError, match="write_kv_cache: k_cache is written in place"):
            ops.write_kv_cache(k, k, *(spread(x, mesh, letter) for x in written[:2]), torch.tensor([0]))


def mistakes(mesh):
    x, weight = fixed(3, 8), spread(fixed(4, 8), mesh, "0")
    with pytest.raises(TypeError, match="linear: x must be a DTensor, as weight is, got Tensor"):
        ops.linear(x, weight)
    with pytest.raises(ValueError, match=r"linear: weight is on DeviceMesh.* but x is on DeviceMesh"):
        ops.linear(spread(x, DeviceMesh.from_group(mesh.get_group(), "cpu", mesh_dim_names=("other",)), "R"), weight)
    with pytest.raises(ValueError, match=r"weight.*\[4, 7\]"):  # on one rank the shards would match
        ops.linear(spread(x, mesh, "1"), spread(fixed(4, 7), mesh, "1"))


def compiled(mesh):
    def block(x, norm, up, down, bias, target):
        y = ops.linear(ops.rms_norm(x, norm), up)
        return ops.cross_entropy(ops.linear(ops.silu_mul(y, y), down, bias), target)

    run = torch.compile(block, fullgraph=True, backend="aot_eager")
    agree(mesh, block, [(3, 3, 8), (8,), (16, 8), (7, 16), (7,), TARGET], "1 R 0 1 R -", "R", run=run)


CHECKS = {
    **{name: functools.partial(stated, name) for name in CASES},
    **{f"{name} at random": functools.partial(at_random, name) for name in CASES},
    **{f.__name__: f for f in (partial_gradients, nothing_moves, ranks_agree_on_dropout, caches, mistakes)},
    **{f.__name__: f for f in (two_dimensions, compiled)},
}
