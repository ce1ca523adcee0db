"""Routers and experts are recognised by what they compute."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import pantile
from model_sweep.building import tiny
from pantile.integrations import experts
from pantile.runtime.inspection import observe

E, H, INNER = 6, 16, 8
LIMIT = 3.0
COMPILED = ("llama4_text", "gpt_oss", "glm4_moe")


class Experts(nn.Module):
    """Plain PyTorch, with its own names, its weights transposed, up before gate, and the weights before the ids."""

    def __init__(self):
        super().__init__()
        self.back, self.forth = nn.Parameter(torch.randn(E, INNER, H)), nn.Parameter(torch.randn(E, H, 2 * INNER))
        self.act, self.limit = nn.GELU(), 2

    def gate(self, y):
        return self.act(y[:, INNER:]) * y[:, :INNER]

    def rows(self, chosen):
        return chosen.nonzero(as_tuple=True)

    def finish(self, y):
        return y

    def forward(self, x, shares, chosen):
        y = torch.zeros_like(x)
        for e in range(len(self.forth)):
            token, place = self.rows(chosen == e)
            result = self.finish(self.gate(x[token] @ self.forth[e]) @ self.back[e])
            y = y.index_add(0, token, result * shares[token, place, None])
        return y


class Halved(Experts):
    def gate(self, y):
        gate, up = y.chunk(2, -1)
        return self.act(gate) * up


class Clamped(Experts):
    def gate(self, y):
        up, gate = y.chunk(2, -1)
        return self.act(gate).clamp(max=self.limit) * (up.clamp(-LIMIT, 1e9) - getattr(self, "shift", 0.5))


class ClampsResults(Halved):
    def finish(self, y):
        return y.clamp(max=1e30)


class Offset(Halved):
    def finish(self, y):
        return y + 1e-3


class Drops(Halved):
    def finish(self, y):
        return functional.dropout(y, 0.5, self.training)


class Detaches(Halved):
    def finish(self, y):
        return y.detach() + 0.5 * y + -0.5 * y.detach()


class HasCapacity(Halved):
    def rows(self, chosen):
        return [each[:4096] for each in chosen.nonzero(as_tuple=True)]


class MasksLateTokens(Halved):
    def rows(self, chosen):
        return (chosen & (chosen.cumsum(0) <= 4096)).nonzero(as_tuple=True)


class Counts(Halved):
    calls = 0

    def finish(self, y):
        self.calls += 1
        return y


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.shift, self.k = nn.Parameter(torch.randn(E, H) / 4), nn.Parameter(torch.randn(E) / 4), 2

    def weigh(self, scores, top):
        weights = scores.gather(-1, top.indices)
        return 2.5 * weights / (weights.sum(-1, keepdim=True) + 1e-20)

    def forward(self, x):
        scores = functional.linear(x, self.w).sigmoid()
        top = (self.shift + scores).topk(self.k)
        return self.weigh(scores, top), top.indices


class KeepsTheShift(Router):
    def weigh(self, scores, top):
        return top.values


class UsesBoth(Router):
    def weigh(self, scores, top):
        return scores.gather(-1, top.indices) * top.values


class HasAnEpsilon(Router):
    def weigh(self, scores, top):
        weights = scores.gather(-1, top.indices)
        return weights / (weights.sum(-1, keepdim=True) + 1e-9)


class Block(nn.Module):
    def __init__(self, router=Router, experts=Halved):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.experts = router(), experts()

    def forward(self, x):
        return self.experts(x, *self.router(x))


def results(module, x):
    y = module(x := x.clone().requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    leaves = [x, *(each for each in module.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y, leaves, tokens(*y.shape).sin(), allow_unused=True)


def assert_as_stock(module, stock, x, *kernels):
    with observe() as launches:
        found = results(module, x)
    for ours, theirs in zip(found, results(stock, x), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * theirs.abs().max().item() + 1e-9)
    assert {each.name for each in launches} & {"choose_experts", "gate_backward"} == set(kernels)


def patched(module):
    stock = copy.deepcopy(module)
    return module, stock, pantile.patch(module)


def tokens(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("kind", [Halved, Clamped])
def test_a_block_in_plain_pytorch_runs_on_pantile(kind):
    block, stock, report = patched(Block(experts=kind))
    assert (report.replaced, report.left) == ({"router": "route", "experts": "moe"}, {})
    assert_as_stock(pickle.loads(pickle.dumps(block)), stock, tokens(7, H), "choose_experts", "gate_backward")


@pytest.mark.parametrize("family", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in COMPILED)])
def test_a_patched_block_compiles_into_one_graph(family):
    block, stock, _ = patched(block_of(family) if family else Block(experts=Clamped))
    compiled, x = torch.compile(block, fullgraph=True, backend="eager"), tokens(1, 7, 32) if family else tokens(7, H)
    assert_as_stock(compiled, stock, x, "choose_experts", "gate_backward")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (ClampsResults, "it calls clamp"),
        (Offset, "its results are not those"),
        (Drops, "it calls bernoulli"),
        (Detaches, "its results are not those"),
        (HasCapacity, "limits the tokens"),
        (MasksLateTokens, "limits the tokens"),
        (Counts, "changes its attributes"),
    ],
)
def test_experts_that_compute_something_else_are_left(kind, reason):
    assert reason in pantile.patch(block := Block(experts=kind).eval()).left["experts"]
    assert type(block.experts) is kind


@pytest.mark.parametrize("kind", [KeepsTheShift, UsesBoth])
def test_a_router_that_is_left_still_feeds_experts_on_pantile(kind):
    block, stock, report = patched(Block(kind))
    assert "router" in report.left
    assert_as_stock(block, stock, tokens(7, H), "gate_backward")


def test_a_sum_with_another_epsilon_stays_as_it_is_written():
    block, stock, _ = patched(Block(HasAnEpsilon))
    for each in (block, stock):
        each.router.w.data = -each.router.w.data.abs()
    assert_as_stock(block, stock, 6 + tokens(7, H), "choose_experts", "gate_backward")


@pytest.mark.parametrize(
    "change",
    [
        lambda each, _: setattr(each, "limit", 1),
        lambda each, _: setattr(each, "shift", 2.0),
        lambda each, _: setattr(each.act, "approximate", "tanh"),
        lambda each, _: setattr(each, "act", nn.ReLU()),
        lambda each, _: each.act.register_forward_hook(lambda module, given, y: 2 * y),
        lambda each, _: setattr(each, "finish", torch.tanh),
        lambda _, patch: patch.setitem(globals(), "LIMIT", 0.5),
        lambda _, patch: patch.setattr(Experts, "finish", lambda self, y: -y),
    ],
)
def test_experts_that_change_after_patching_run_as_stock(change, monkeypatch):
    block, stock, _ = patched(Block(experts=Clamped))
    for each in (block, stock):
        change(each.experts, monkeypatch)
    assert_as_stock(block, stock, tokens(7, H), "choose_experts")


def block_of(family, **options):
    """The first with experts, and with weights that are large enough to meet its clamps."""
    model = tiny(family, **options)
    block = next(each for each in model.modules() if hasattr(each, "experts"))
    for weight in block.experts.parameters():
        weight.data *= 1 / weight.std()
    return block


GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
BLOCKS = [
    ("deepseek_v3", GROUPS),
    ("deepseek_v2", {**GROUPS, "topk_method": "group_limited_greedy"}),
    ("nemotron_h", {}),
    ("llama4_text", {"num_experts_per_tok": 2}),
    ("hy_v4", {}),
    ("minimax_m2", {}),
]
MORE = "afmoe aria_text bailing_hybrid cohere2_moe granitemoe hy_v3 kimi_linear laguna lfm2_moe llama4_text mistral4"


@pytest.mark.parametrize(
    ("family", "options"), [*BLOCKS, *(pytest.param(each, {}, marks=pytest.mark.slow) for each in MORE.split())]
)
def test_a_familys_block_agrees_with_stock(family, options):
    block, stock, report = patched(block_of(family, **options))
    assert {"route", "moe"} <= set(report.replaced.values())
    assert_as_stock(block, stock, tokens(2, 5, 32), "choose_experts", "gate_backward")


def test_llama_4_runs_every_expert_once_a_hook_may_change_the_scores():
    block, stock, _ = patched(block_of("llama4_text"))
    for each in (block, stock):
        each.router.register_forward_hook(lambda module, given, y: (y[0] + 0.1, y[1]))
    assert_as_stock(block, stock, tokens(2, 5, 32), "choose_experts")


def test_a_rank_with_half_the_experts_skips_the_others():
    block, stock, _ = patched(block_of("mixtral"))
    half = block.experts.num_experts // 2
    for each in (block.experts, stock.experts):
        each.num_experts, each._is_expert_parallel = half, True
        each.gate_up_proj, each.down_proj = (
            nn.Parameter(w[:half].detach()) for w in (each.gate_up_proj, each.down_proj)
        )
        each.register_forward_pre_hook(lambda _, x: (x[0], x[1].clamp(max=half), x[2] * (x[1] < half)))
    assert_as_stock(block, stock, tokens(2, 5, 32), "choose_experts", "gate_backward")


def test_experts_on_the_meta_device_are_recognised_without_a_trace_in_the_generator():
    with torch.device("meta"):
        gpt_oss, dropping = tiny("gpt_oss", device="meta").model.layers[0].mlp.experts, Drops()
        dropping.limit, state = 77, torch.get_rng_state()
        form = experts.recognise(gpt_oss)
        assert isinstance(experts.recognise(dropping), str)
    assert form[:5] == ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias", True)
    assert form.options() == {"limit": 7.0, "alpha": 1.702, "interleaved": True}
    assert torch.equal(state, torch.get_rng_state())
