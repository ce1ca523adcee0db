"""Modules are recognised by what they compute, and code that only looks like a known module keeps its results."""

import copy
import importlib
import math
import pickle
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from tests.integrations import plain_llama
from tests.integrations.test_patch import IDS, kernels_run, patched
from torch import nn
from torch.nn import functional as F

import pantile
from pantile import ops
from pantile.integrations import rotary
from pantile.runtime.inspection import observe
from pantile.testing import assert_close

EPSILON = 1e-5
CALLS = []


def module_of(function, **attributes):
    """A module with two linears and two vectors, whose `forward` is this function."""
    function.__code__ = function.__code__.replace(co_qualname="Mine.forward")
    module = type("Mine", (nn.Module,), {"forward": function, "__module__": function.__module__})()
    torch.manual_seed(0)
    module.w, module.b, module.f, module.g = (
        *map(nn.Parameter, torch.randn(2, 16)),
        nn.Linear(16, 16),
        nn.Linear(16, 16),
    )
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def outcome(module, x):
    x = x.clone().requires_grad_()
    y = module(x * 1)
    y = torch.cat(y) if isinstance(y, tuple) else y
    weights = torch.linspace(-1, 2, y.numel()).view(y.shape)
    return y, *torch.autograd.grad((y * weights).sum(), [x, *module.parameters()], materialize_grads=True)


def operator_of(module):
    """What `patch` says of it. Its results and gradients must stay as they were, on large values too."""
    inputs = [scale * torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(1)) for scale in (1e-3, 1, 300)]
    expected = [outcome(module, x) for x in inputs]
    report = pantile.patch(module)
    for x, theirs in zip(inputs, expected):
        for a, b in zip(outcome(module, x), theirs, strict=True):
            assert a.dtype == b.dtype and (a - b).abs().max() <= 1e-4 * b.abs().max()
    return report.replaced.get("", report.left.get(""))


def root(x, eps=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def grouped(self, x):
    *rest, size = x.shape
    y = x.view(*rest, 2, size // 2)
    return (y * root(y)).view(*rest, size) * self.w


def checked(self, x):
    if x.shape[-1] != 16:
        raise ValueError("x must have 16 columns")
    return x * root(x)


def look(x, change):
    y = x.sin()
    return F.softmax(change(y @ y.transpose(-2, -1)).float(), dim=-1).type_as(y) @ x


KNOWN = [
    (
        "attention",
        lambda self, x: look(x, lambda s: s.masked_fill(torch.ones_like(x[0, :, :3]).triu(1) > 0, -math.inf) / 4),
    ),
    ("rms_norm", lambda self, x: self.w * (x * root(x))),
    ("rms_norm", lambda self, x: x * (x * x).mean(dim=-1, keepdim=True).add(1e-3).pow(-0.5) * (self.w + 1)),
    ("rms_norm", lambda self, x: F.rms_norm(x, (x.size(-1),))),
    ("rms_norm", lambda self, x: x * root(x, EPSILON)),
    ("rms_norm", lambda self, x: (x * root(x)).clamp(-1, 1) * self.w + self.b),
    ("rms_norm", grouped),
    ("rms_norm", checked),
    ("layer_norm", lambda self, x: F.layer_norm(x, self.w.shape, self.w + 1.0, self.b, 1e-3)),
    ("layer_norm", lambda self, x: centred(x) * root(centred(x)) * self.w + self.b),
    ("layer_norm", lambda self, x: centred(x) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()),
    ("silu_mul", lambda self, x: F.silu(self.f(x), inplace=True) * self.g(x)),
    ("silu_mul", lambda self, x: F.silu(self.f(x).clamp(max=7.0)) * (self.g(x).clamp(-7, 7) + 1)),
    ("gelu_mul", lambda self, x: self.g(x) * (0.5 * x * (1 + torch.erf(x / math.sqrt(2))))),
    ("attention", lambda self, x: look(x, lambda s: s * x.size(-1) ** -0.5 + x.detach()[..., :3].cos())),
    ("linear with relu2", lambda self, x: self.g(F.relu(self.f(x)).square())),
    ("linear with gelu_tanh", lambda self, x: F.dropout(F.gelu(self.f(x), approximate="tanh"), 0.0, self.training)),
]


@pytest.mark.parametrize(("operator", "forward"), KNOWN)
def test_a_form_is_recognised(operator, forward):
    module = module_of(forward)
    assert operator_of(module) == operator
    x = torch.randn(2, 3, 16)
    fused = kernels_run(module, x)
    module.__class__ = module._stock  # its children stay patched
    assert fused > kernels_run(module, x) or (operator.startswith("linear") and fused == kernels_run(module, x) > 0)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * root(x))
    backward = staticmethod(lambda context, gradient: gradient)


def logged(self, x):
    CALLS.append(1)
    return x * root(x)


def doubled_between(self, x):
    wide = x.float()
    scale = root(wide)
    wide.mul_(2).detach()
    return wide * scale.detach()


def shape_indexed(self, x):
    shape = (*x.shape[:-1], 16)
    return x * root(x) * shape[1]


ALIKE = [
    ("no rule", lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(max=1e9) + 1e-6)),
    ("no rule", lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6)),
    ("no rule", lambda self, x: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6)),
    ("no rule", lambda self, x: x * root(x).detach()),
    ("no rule", lambda self, x: x * root(x.to(torch.bfloat16))),
    ("no rule", lambda self, x: centred(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt()),
    ("no rule", lambda self, x: x * torch.sigmoid(1.0001 * x) * self.g(x)),
    ("no rule", lambda self, x: F.silu(x).clamp(max=1e35) * self.g(x)),
    ("no rule", lambda self, x: F.silu(x, inplace=True) * x.sign()),
    ("no rule", lambda self, x: look(x, lambda s: 30 * (s / 30).tanh())),
    ("no rule", lambda self, x: look(x, lambda s: (s + x[..., :3].cos()) / 4)),
    ("no rule", lambda self, x: look(x, lambda s: s.masked_fill(x[..., :3] > 0, -1e4))),
    ("no rule", doubled_between),
    ("branches on its input", lambda self, x: x * root(x) if x.abs().max() < 100 else x),
    ("compares with `is`", lambda self, x: x if x.dtype is torch.float32 else x * root(x)),
    ("attribute type", lambda self, x: x if x.device.type == "cpu" else x * root(x)),
    ("calls isinstance", lambda self, x: x if isinstance(x, torch.Tensor) else x * root(x)),
    ("calls is_grad_enabled", lambda self, x: x * root(x) if torch.is_grad_enabled() else x),
    ("calls apply", lambda self, x: Straight.apply(x)),
    ("the global CALLS", logged),
    ("unpacked sizes", shape_indexed),
]


@pytest.mark.parametrize(("reason", "forward"), ALIKE)
def test_a_look_alike_is_left(reason, forward):
    assert reason in operator_of(module_of(forward))


class Counting(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 1, 0), (0, 2, 1, 3), (0, 3, 2, 1), (0, 2, 3, 1)], ids=str)
def test_a_norm_keeps_the_order_that_its_input_has_in_memory(order):
    module = module_of(lambda self, x: x * root(x) * self.w)
    x = torch.randn((2, 3, 4, 16)[-len(order) :]).permute(order).contiguous()
    x = x.permute([*map(order.index, range(x.ndim))])
    expected = outcome(module, x)
    pantile.patch(module)
    found = outcome(module, x)
    assert kernels_run(module, x) and found[0].stride() == expected[0].stride() == x.stride()
    for a, b in zip(found, expected, strict=True):
        assert (a - b).abs().max() <= 1e-4 * b.abs().max()


def test_a_childs_state_is_read_when_the_code_reads_it():
    module = module_of(lambda self, x: self.step(x * root(x)) * self.step.count, step=Counting())
    assert "step.count, which a call may change" in pantile.patch(module).left[""]
    torch.testing.assert_close(module(torch.ones(1, 16)), torch.ones(1, 16))


def test_what_a_forward_read_may_change(monkeypatch):
    x = torch.randn(3, 16)
    stock, module = (module_of(lambda self, x: self.act(self.f(x * root(x, self.eps + EPSILON)))) for _ in range(2))
    changes = [
        lambda each: setattr(each, "eps", 0.5),
        lambda each: monkeypatch.setitem(globals(), "EPSILON", 2.0),
        lambda each: setattr(each.act, "approximate", "tanh"),
        lambda each: setattr(each, "act", nn.Tanh()),
        lambda each: each.f.register_forward_hook(lambda _, __, y: y + 1),
        lambda each: monkeypatch.setattr(type(stock), "forward", lambda self, x: x),
    ]
    module.__class__ = type(stock)
    for each in (stock, module):
        each.eps, each.act = 0.1, nn.GELU()
    for change in changes:
        assert pantile.patch(module).replaced[""] == "rms_norm"
        before = stock(x)
        change(stock), change(module)
        assert (stock(x) - before).abs().max() > 1e-5
        torch.testing.assert_close(module(x), stock(x), atol=2e-6, rtol=0)


def test_optional_arguments_and_training_take_their_own_paths():
    def forward(self, x, gate=None):
        x = x if gate is None else x * F.silu(gate)
        return x * root(x) * (2 if self.training else 3)

    stock, module, (x, gate) = module_of(forward), patched(module_of(forward)), torch.randn(2, 3, 16)
    for training in (True, False):
        for count, given in enumerate([(x,), (x, gate)], 1):
            torch.testing.assert_close(module.train(training)(*given), stock.train(training)(*given))
            assert kernels_run(module, *given) == count


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (lambda: nn.LayerNorm(16), "layer_norm"),
        (lambda: nn.RMSNorm(16), "rms_norm"),
        (lambda: transformers.Conv1D(24, 16), "linear"),
        (lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(inplace=True), nn.Linear(8, 4)), "linear with relu"),
    ],
)
def test_a_librarys_module(make, operator):
    module = make()
    assert operator_of(module) == operator
    x = torch.randn(3, 16)
    assert kernels_run(pickle.loads(pickle.dumps(module)), x) == kernels_run(module, x) > 0


def test_attention_keeps_its_dropout_and_its_assertions():
    module, x = module_of(plain_llama.attend_by_hand, drop=nn.Dropout(0.5)), torch.randn(2, 3, 16)
    expected = module.eval()(x)
    assert pantile.patch(module).replaced[""] == "attention"
    torch.testing.assert_close(module(x), expected)
    assert kernels_run(module, x) > 1 and (module.train()(x) - expected).abs().max() > 0.1
    with pytest.raises(AssertionError, match="line"):
        module(torch.randn(2, 5, 16))


def test_a_slice_of_a_patched_sequential():
    model, x = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 4)), torch.randn(3, 16)
    expected = model[:1](x)
    torch.testing.assert_close(patched(model)[:1](x), expected)


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("a'); raise SystemExit #", nn.Linear(16, 16))
    model.add_module("class", nn.SiLU())
    assert operator_of(model) == "linear with silu"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_left():
    assert pantile.patch(nn.Sequential(torch.jit.script(nn.Linear(4, 4)))).left == {"0": "it is TorchScript"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_llama_in_plain_pytorch(dtype):
    torch.manual_seed(0)
    model = plain_llama.Tower().to(dtype)

    def results(model):
        logits = model(IDS)
        return logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    exact, plain = results(copy.deepcopy(model).double()), results(model)
    report = pantile.patch(model)
    assert report.left == {"": "Tower cannot be traced: it calls linspace", "words": "no rule for Embedding"}
    with observe() as launches:
        assert_close(results(model), exact, baseline=plain)
    assert {"norm", "gated", "rope", "product"} <= {each.name for each in launches}
    assert Counter(report.replaced.values()) >= Counter(linear=5, rms_norm=3, add_rms_norm=1, silu_mul=1)


ROTATIONS = {  # the shapes of the heads, then of the tables
    "llama.apply_rotary_pos_emb": ([(2, 4, 4, 16), (2, 2, 4, 16)], [(1, 4, 16)] * 2),
    "phi3.apply_rotary_pos_emb": ([(2, 4, 3, 16), (2, 2, 3, 16)], [(2, 3, 8)] * 2),
    "glm.apply_rotary_pos_emb": ([(2, 4, 3, 16), (2, 2, 3, 16)], [(2, 3, 8)] * 2),
    "cohere.apply_rotary_pos_emb": ([(2, 4, 3, 16), (2, 2, 3, 16)], [(2, 3, 16)] * 2),
    "nanochat.apply_rotary_pos_emb": ([(2, 4, 3, 16), (2, 2, 3, 16)], [(2, 3, 16)] * 2),
    "deepseek_v3.apply_rotary_pos_emb_interleave": ([(2, 4, 3, 16), (2, 1, 3, 16)], [(2, 3, 16)] * 2),
    "gemma3n.apply_rotary_pos_emb": ([(2, 4, 3, 16)], [(2, 3, 16)] * 2),
    "gptj.apply_rotary_pos_emb": ([(2, 3, 4, 16)], [(2, 3, 8)] * 2),
    "qwen3_vl.apply_rotary_pos_emb_vision": ([(5, 2, 16)] * 2, [(5, 16)] * 2),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation_with_any_tables(name):
    family, function = name.split(".")
    function = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), function)
    rotation = rotary.rule(pantile.integrations.redirects.as_written(function), nn.Module()).forward
    heads, tables = ([torch.randn(shape) for shape in shapes] for shapes in ROTATIONS[name])
    heads = [x.bfloat16().requires_grad_() for x in heads]

    def results(call, *given):
        found = call(*given)
        found = [found] if torch.is_tensor(found) else found
        return *found, *torch.autograd.grad(sum(x.square().sum() for x in found), given[: len(heads)])

    exact, plain = results(function, *(x.double() for x in heads + tables)), results(function, *heads, *tables)
    with observe() as launches:
        ours = results(lambda *given: rotation(function, *given), *heads, *tables)
    assert [x.dtype for x in ours] == [x.dtype for x in plain] and len(launches) >= 2
    assert_close(ours, exact, baseline=plain)


def test_a_rotation_that_takes_the_first_rows_of_its_tables():
    def turn(x, cos, sin):
        return x * cos[: x.shape[2]] + halves(x) * sin[: x.shape[2]]

    given, rotation = (torch.randn(2, 3, 4, 8), *torch.randn(2, 9, 8)), rotary.rule(turn, nn.Module()).forward
    torch.testing.assert_close(rotation(turn, *given), turn(*given))
    assert kernels_run(rotation, turn, *given) == 1


def halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cos, sin: (x * cos + halves(x) * sin).clamp(max=1e30),
        lambda x, cos, sin: x * cos + halves(x) * sin + 1,
        lambda x, cos, sin: x * cos + halves(x) * sin if x.shape[-2] < 4096 else x,
        lambda x, cos, sin: CALLS.append("rotated"),
    ],
)
def test_another_function_is_no_rotation(function):
    assert rotary.rule(lambda x, cos, sin: x * cos + halves(x) * sin, nn.Module()) is not None
    assert rotary.rule(function, nn.Module()) is None and "rotated" not in CALLS


def by_pairs(x, table):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    table = table.view(1, pairs.size(1), 1, pairs.size(3), 2)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def by_sizes(x, cos, sin):
    a, b = x[..., :4], x[..., 4:]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def by_complex(x, table):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.view_as_complex(table)).flatten(3)


def attending(self, x):
    q = x.unflatten(-1, (2, 8)).transpose(1, 2)
    q = q * self.cos[: q.shape[2]] + halves(q) * self.sin[: q.shape[2]]
    return F.scaled_dot_product_attention(q.tanh(), q.cos(), q, is_causal=True)


@pytest.mark.parametrize(
    ("operator", "forward"),
    [
        ("rope", lambda self, x: by_pairs(x.unflatten(-1, (2, 8)), self.cos[:3].view(3, 4, 2))),
        ("rope", lambda self, x: by_sizes(x.unflatten(-1, (2, 8)), self.cos[:3, None, :4], self.sin[:3, None, :4]) * 1),
        ("rope", lambda self, x: by_complex(x.unflatten(-1, (2, 8)), self.cos[:3].view(3, 1, 4, 2))),
        ("attention", attending),
    ],
)
def test_a_rotation_within_a_forward(operator, forward):
    module = module_of(forward, cos=torch.randn(5, 8), sin=torch.randn(5, 8))
    assert operator_of(module) == operator
    with observe() as launches:
        module(torch.randn(2, 3, 16))
    assert sum(each.name.startswith("rope") for each in launches) == 1
    assert (operator == "attention") == any(each.name == "attention" for each in launches)


def scores(module, x):
    return ops.softmax(x, module._form)


def softmax_rule(module):
    if isinstance(module, nn.Softmax):
        return pantile.Match("softmax", scores, module.dim)
    return "it is the reference" if isinstance(module, nn.LayerNorm) else None


def test_a_users_rule():
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Softmax(0)), torch.randn(3, 16)
    expected = model(x)
    report = pantile.patch(model, rules=[softmax_rule])
    assert (report.replaced, report.left) == ({"1": "softmax"}, {"0": "it is the reference"})
    twin = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(twin(x), expected)
    assert kernels_run(twin, x) > 0
    pantile.unpatch(twin)
    assert kernels_run(twin, x) == 0 and type(twin[1]) is nn.Softmax and not hasattr(twin[1], "_form")


def test_the_manuals_rule():
    section = (Path(__file__).parents[2] / "docs" / "models.md").read_text().partition("## Adding a rule")[2]
    namespace = {}
    exec(section.partition("```python")[2].partition("```")[0], namespace)
    torch.testing.assert_close(namespace["model"](torch.randn(3, 64)).sum(-1), torch.ones(3))


def test_a_parent_still_calls_a_child_that_a_users_rule_took():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.GELU()), torch.randn(3, 16)
    expected = model[0](x).tanh()
    tanh = pantile.Match("tanh", lambda _, x: x.tanh())
    pantile.patch(model, rules=[lambda module: tanh if isinstance(module, nn.GELU) else None])
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (softmax_rule, "rules must be a list"),
        ([lambda _: True], "a rule must return Match"),
        ([lambda _: pantile.Match("softmax", None)], "a rule must return Match"),
        ([lambda _: pantile.Match("softmax", scores, fuses=("nobody",))], "fuses must name children"),
    ],
)
def test_a_bad_rule_changes_nothing(rules, message):
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises((TypeError, ValueError), match=message):
        pantile.patch(model, rules=rules)
    assert type(model[0]) is nn.Linear


def test_an_8b_model_is_patched_quickly_whatever_the_callers_modes():
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        model, state, start = transformers.LlamaForCausalLM(config), torch.get_rng_state(), time.process_time()
        report = pantile.patch(model)
    assert time.process_time() - start < 3 and torch.equal(torch.get_rng_state(), state)
    assert list(report.left) == ["model.embed_tokens"]
