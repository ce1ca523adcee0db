"""The loss of any model that takes a cross entropy of its head, with its logits and without."""

import copy
import dataclasses
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import pantile
from model_sweep import comparing
from model_sweep.building import VISION_LANGUAGE, tiny
from model_sweep.coverage import Trace

IDS = torch.randint(24, (2, 6), generator=torch.Generator().manual_seed(0))
TARGETS = IDS.flip(1).masked_fill(IDS % 5 == 0, -100)


class Model(torch.nn.Module):
    """`ending` takes the model, its logits and the targets. It gives logits, and a loss or None."""

    def __init__(self, ending):
        super().__init__()
        self.embedding, self.out = torch.nn.Embedding(24, 16), torch.nn.Linear(16, 24, bias=False)
        self.out.weight, self.ending = self.embedding.weight, ending
        self.temperature = torch.nn.Parameter(torch.tensor(1.5))

    def forward(self, ids, targets=None):
        logits = self.out(self.embedding(ids).sin())
        if targets is None:
            return logits, None
        logits, loss = self.ending(self, logits, targets)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1)) if loss is None else loss


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, dy: 2 * dy)


def changed_in_place(model, x, targets):
    earlier = x * 2
    x.view(-1, 24)[:, 3] += 4
    return x + earlier, None


def with_accuracy(model, x, targets):
    with torch.no_grad():
        model.accuracy = (x.argmax(-1) == targets).float().mean()
    return x, None


FUSED = {
    "plain": lambda model, x, t: (x, None),
    "scaled": lambda model, x, t: (0.5 * x.float() / 3, None),
    "learned scale": lambda model, x, t: (x / model.temperature, None),
    "capped": lambda model, x, t: (torch.tanh(x / 2.0) * 2.0, None),
    "scaled and capped": lambda model, x, t: (3 * (x * 0.7).tanh() / 2, None),
    "shifted": lambda model, x, t: (x, F.cross_entropy(x[..., :-1, :].contiguous().flatten(0, 1), t[:, 1:].flatten())),
    "classes second": lambda model, x, t: (x, F.cross_entropy(x.transpose(1, 2), t, reduction="none").square().sum()),
    "permuted": lambda model, x, t: (x, F.cross_entropy(x.permute(1, 2, 0), t.T, label_smoothing=0.1)),
    "chosen rows": lambda model, x, t: (x, torch.nn.CrossEntropyLoss(reduction="sum")(x[t > 7], t[t > 7])),
    "fewer classes": lambda model, x, t: (x, F.cross_entropy(x[:, -1, :20], t[:, -1].clamp(0, 19), ignore_index=0)),
}
WRITTEN = {
    "auxiliary loss": lambda model, x, t: (x, F.cross_entropy(x.mT, t) + x.logsumexp(-1).square().mean()),
    "offset": lambda model, x, t: (x + torch.arange(24.0), None),
    "negative scale": lambda model, x, t: (x.tanh() * -2, None),
    "capped twice": lambda model, x, t: (x.tanh().tanh(), None),
    "other classes": lambda model, x, t: (x, F.cross_entropy(x.view(-1, 12), IDS.flatten().repeat(2) % 12)),
    "classes are tokens": lambda model, x, t: (x, F.cross_entropy(x, torch.arange(48).view(2, 24) % 6)),
    "class weights": lambda model, x, t: (x, F.cross_entropy(x.flatten(0, 1), t.flatten(), torch.arange(24.0))),
    "soft targets": lambda model, x, t: (x, F.cross_entropy(x.flatten(0, 1), torch.eye(24)[:12])),
    "in place": changed_in_place,
    "accuracy": with_accuracy,
}
COMPILED = [("scaled and capped", True), ("shifted", False)]


def step(model, call=None):
    model.zero_grad()
    logits, loss = (model if call is None else call)(IDS, TARGETS)
    loss.backward()
    return logits, loss, [each.grad for each in model.parameters() if each.grad is not None]


def operators(model, *args, **kwargs):
    with Trace() as trace:
        model(*args, **kwargs)
    return trace.operators()


@pytest.mark.parametrize("name", FUSED | WRITTEN)
def test_a_plain_model(name):
    model = Model((FUSED | WRITTEN)[name])
    expected = step(model)
    assert pantile.patch(model).replaced[""] == "cross_entropy"
    torch.testing.assert_close(step(model), expected)
    assert ("cross_entropy" in operators(model, IDS, TARGETS)) == (name not in ("class weights", "soft targets"))
    assert pantile.patch(model, skip_logits=True).replaced[""] == "linear_cross_entropy"
    logits, *found = step(model)
    torch.testing.assert_close(found, expected[1:])
    if name in FUSED:
        assert logits is None and operators(model, IDS, TARGETS) == {"linear_cross_entropy"}
    else:
        assert type(logits) is torch.Tensor
        torch.testing.assert_close(logits, expected[0])


@pytest.mark.parametrize(
    ("name", "skip_logits"),
    [
        case if case in COMPILED else pytest.param(*case, marks=pytest.mark.slow)
        for case in itertools.product(FUSED | WRITTEN, [False, True])
        if case[0] not in ("chosen rows", "class weights", "soft targets")
    ],
)
def test_a_plain_model_compiles_whole(name, skip_logits):
    def backend(graph, inputs):
        graph.graph.eliminate_dead_code()
        called.update(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    model, called = Model((FUSED | WRITTEN)[name]), set()
    expected = step(model)
    pantile.patch(model, skip_logits=skip_logits)
    logits, *found = step(model, torch.compile(model, fullgraph=True, backend=backend))
    torch.testing.assert_close(found, expected[1:])
    is_skipped = skip_logits and name in FUSED
    assert (logits is None) == is_skipped == ("pantile.linear.default" not in called)
    assert is_skipped or type(logits) is torch.Tensor
    assert any("pantile" in each and "cross_entropy" in each for each in called)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_logits_are_skipped_across_a_graph_break(backend):
    def ending(model, x, targets):
        x = (x * 2).view(-1, 24)
        torch._dynamo.graph_break()
        return x, torch.nn.CrossEntropyLoss()(x, targets.flatten())

    torch.compiler.reset()
    model = Model(ending)
    expected = step(model)
    pantile.patch(model, skip_logits=True)
    torch.testing.assert_close(step(model, torch.compile(model, backend=backend)), (None, *expected[1:]))


def test_a_step_without_logits_exports():
    model = Model(FUSED["capped"])
    expected = model(IDS, TARGETS)[1]
    pantile.patch(model, skip_logits=True)
    torch.testing.assert_close(torch.export.export(model, (IDS, TARGETS)).module()(IDS, TARGETS), (None, expected))


def test_only_training_with_a_loss_skips_the_logits():
    model = Model(FUSED["plain"])
    expected = model(IDS)[0]
    pantile.patch(model, skip_logits=True)
    for logits in (model(IDS)[0], model.eval()(IDS, TARGETS)[0]):
        assert type(logits) is torch.Tensor and logits.requires_grad
        torch.testing.assert_close(logits, expected)


def test_the_loss_has_the_stock_dtype():
    model = Model(FUSED["plain"]).bfloat16()
    for skip_logits in (False, True):
        pantile.patch(model, skip_logits=skip_logits)
        assert model(IDS, TARGETS)[1].dtype is torch.bfloat16
        with torch.autocast("cpu"):
            assert model(IDS, TARGETS)[1].dtype is torch.float32


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    loss: torch.Tensor


@pytest.mark.parametrize("kind", [Result, dict, types.SimpleNamespace])
def test_other_results(kind):
    class Wrapped(Model):
        def forward(self, ids, targets):
            logits, loss = super().forward(ids, targets)
            return kind(logits=logits, loss=loss)

    model = Wrapped(FUSED["plain"])
    pantile.patch(model, skip_logits=True)
    result = model(IDS, TARGETS)
    if kind is types.SimpleNamespace:
        with pytest.raises(RuntimeError, match="skip_logits=True has not kept them"):
            result.logits.sum()
    else:
        assert (result if kind is dict else vars(result))["logits"] is None


def test_an_autograd_function_gets_real_logits_or_raises():
    model = Model(lambda model, x, t: (x, F.cross_entropy(x.mT, t) + Doubled.apply(x).square().mean()))
    expected = step(model)
    pantile.patch(model)
    torch.testing.assert_close(step(model), expected)
    pantile.patch(model, skip_logits=True)
    with pytest.raises(RuntimeError, match="skip_logits=True has not kept them"):
        step(model)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("skip_logits", [False, True])
def test_a_checkpointed_loss_runs_twice_alike(skip_logits, reentrant):
    class Checkpointed(Model):
        def forward(self, ids, targets):
            return None, checkpoint(self.loss, self.embedding(ids), targets, use_reentrant=reentrant)

        def loss(self, x, targets):
            return F.cross_entropy(self.out(x).flatten(0, 1), targets.flatten())

    model = Checkpointed(None)
    expected = step(model)
    pantile.patch(model, skip_logits=skip_logits)
    torch.testing.assert_close(step(model), expected)


def test_the_input_of_a_frozen_head_may_change_before_the_loss():
    class Reusing(Model):
        def forward(self, ids, targets):
            logits = self.out(x := self.embedding(ids) * self.temperature)
            return x.zero_(), F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    model = Reusing(None)
    model.out.requires_grad_(False)
    expected = step(model)
    pantile.patch(model, skip_logits=True)
    torch.testing.assert_close(step(model), expected)


def test_a_failed_call_leaves_nothing_behind():
    model = Model(lambda model, x, t: 1 / 0)
    pantile.patch(model, skip_logits=True)
    with pytest.raises(ZeroDivisionError):
        model(IDS, TARGETS)
    assert type(copy.deepcopy(model).out(torch.ones(2, 16))) is torch.Tensor


@pytest.mark.parametrize(("family", "kind"), [("trocr", None), ("llama4", VISION_LANGUAGE)])
def test_models_of_transformers(family, kind):
    model = tiny(family, kind)
    expected = comparing.unpadded(model)
    del expected["logits"]
    assert pantile.patch(model, skip_logits=True).replaced[""] == "linear_cross_entropy"
    assert comparing.difference(comparing.unpadded(model), expected) is None
