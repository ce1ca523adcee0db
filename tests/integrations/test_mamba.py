"""Mamba-2 mixers, short convolutions and gated norms: whole models, caches, packed documents, and look-alikes."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.mamba2 import modeling_mamba2 as stock

import pantile
from model_sweep.building import tiny
from pantile.integrations import masks
from pantile.integrations.redirects import as_written, innermost
from pantile.runtime.inspection import observe

IDS = torch.randint(3, 90, (2, 12), generator=torch.Generator().manual_seed(0))
SLOW = ("mamba2", "falcon_h1", "nemotron_h", "granitemoehybrid", "zamba2")
FAMILIES = ["bamba", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def pair(family, **settings):
    model = tiny(family, **settings)
    patched = copy.deepcopy(model)
    pantile.patch(patched)
    return model, patched


def cache_of(model, output):
    taken = inspect.signature(model.forward).parameters
    return {name: output[name] for name in ("past_key_values", "cache", "cache_params") if name in taken}


def names(launches):
    return {launch.name for launch in launches}


@pytest.mark.parametrize("family", FAMILIES)
def test_training_gives_the_stock_gradients(family):
    found, mask = [], (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    labels = IDS.masked_fill(mask.cumsum(1) < 2, -100)
    for model in pair(family):
        with observe() as launches:
            model.train()(IDS, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
        found.append({name: weight.grad for name, weight in model.named_parameters()})
    close(*found)
    assert {"sweep", "chunk_gradients", "causal_convolution", "causal_convolution_backward"} <= names(launches)


@pytest.mark.parametrize("family", [*FAMILIES, "lfm2"])
@torch.no_grad()
def test_a_cache_passes_between_the_stock_and_the_patched_code(family):
    def run(models):
        cache, logits = {}, []
        for model, (start, stop) in zip(models, ((0, 2), (2, 3), (3, 4), (4, 10), (10, 11), (11, 12))):
            output = model(IDS[:, start:stop], use_cache=True, **cache)
            cache = cache_of(model, output)
            logits.append(output.logits)
        return logits

    model, patched = pair(family)
    with observe() as launches:
        found = run([patched, patched, model, patched, patched, model])
    close(found, run([model] * 6))
    assert {"causal_convolution", *(() if family == "lfm2" else ("recur", "sweep"))} <= names(launches)


@pytest.mark.parametrize("counted", [True, False], ids=["eager", "with no reads on the host"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_documents_are_as_if_alone_and_a_cache_goes_on_from_the_last(family, counted, monkeypatch):
    """The last is shorter than the filter."""
    (model, patched), lengths = pair(family), [4, 5, 2]
    alone = [model(ids, use_cache=True) for ids in IDS[:1, :11].split(lengths, 1)]
    marks = {"seq_idx": torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]}
    if family != "mamba2":
        marks = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}
    elif not hasattr(stock, "mamba2_scan_forward"):
        pytest.skip("this version of transformers gives Mamba-2's layers no keywords, so packing is refused")
    if not counted:
        monkeypatch.setattr(masks, "may_read", lambda _: False)
    goes_on = counted or family == "mamba2"
    output = patched(IDS[:1, :11], use_cache=goes_on, **marks)
    close(output.logits, torch.cat([each.logits for each in alone], 1))
    if goes_on:
        place = {} if family == "mamba2" else {"position_ids": torch.tensor([[2]])}
        found = patched(IDS[:1, 11:], use_cache=True, **place, **cache_of(model, output))
        close(found.logits, model(IDS[:1, 11:], use_cache=True, **place, **cache_of(model, alone[-1])).logits)


def test_a_packed_prompt_shorter_than_the_filter():
    model, patched = pair("bamba")
    found = patched(IDS[:, :3], position_ids=torch.tensor([[0, 0, 1]]), use_cache=True).logits
    close(found, torch.cat([model(ids).logits for ids in IDS[:, :3].split([1, 2], 1)], 1))


@pytest.mark.slow
def test_gradients_pass_through_a_cache():
    def gradients(model, stops):
        cache, logits = {}, []
        for start, stop in zip([0, *stops], stops):
            output = model(IDS[:, start:stop], use_cache=True, **cache)
            cache = cache_of(model, output)
            logits.append(output.logits)
        return torch.autograd.grad(torch.cat(logits, 1).square().mean(), [*model.parameters()])

    model, patched = pair("mamba2")
    close(gradients(patched, [6, 7, 12]), gradients(model, [12]))


def test_mamba_ssms_fused_layer_is_not_called(monkeypatch):
    """It would run in place of the operators, and know nothing of packed documents."""
    _, patched = pair("mamba2")
    wrapper = as_written(stock.mamba2_split_conv1d_scan_combined)
    cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("implementation")]
    monkeypatch.setattr(cell, "cell_contents", lambda *_, **__: pytest.fail("it was called"))
    pickle.loads(pickle.dumps(patched)).train()(IDS, use_cache=False)


@pytest.mark.slow
def test_a_patched_model_compiles_whole():
    model, patched = pair("mamba2")
    found = torch.compile(patched, fullgraph=True, backend="aot_eager")(IDS, use_cache=False).logits
    close(found, model(IDS, use_cache=False).logits)


def own_module(tmp_path, monkeypatch, name, old="", new=""):
    """A module of a user's, which calls a renamed copy of a stock function with one change."""
    function = innermost(as_written(getattr(stock, name)))
    source = "def " + inspect.getsource(function).partition("\ndef ")[2]
    assert old in source
    path = tmp_path / f"own_{tmp_path.name}.py"
    head = f"from {stock.__name__} import ACT2FN, F, nn, pad_tensor_by_size, reshape_into_chunks, segment_sum, torch\n"
    tail = "class Mixer(nn.Module):\n    def forward(self, *args, **kwargs):\n        return mix(*args, **kwargs)\n"
    path.write_text(head + source.replace(old, new).replace(name, "mix") + tail)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(path.stem).Mixer()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("causal_conv1d_fn", "out.to(", "out.clamp(max=1e9).to("),
        ("causal_conv1d_fn", "weight.unsqueeze(1)", "weight.unsqueeze(1) * 1.001"),
        ("causal_conv1d_fn", "[:, :, :seq_len]", "[:, :, -seq_len:]"),
        ("causal_conv1d_fn", "if activation is not None", "if activation is not None and seq_len < 1000"),
        ("causal_conv1d_fn", "if activation is not None", "if activation is not None and not kwargs.get('plain')"),
        ("causal_conv1d_update", "[:, :, -state_len:]", "[:, :, :state_len]"),
        ("mamba2_chunk_scan", "    hidden_states = hidden_states.float()", "    dt = dt.clamp(max=1e3)"),
        ("mamba2_chunk_scan", "output + D_residual", "output - D_residual"),
        ("mamba2_chunk_scan", "new_states[:, -1]", "new_states[:, -2]"),
        ("mamba2_selective_state_update", "state * dA + dBx", "(state + dBx) * dA"),
        ("mamba2_selective_state_update", "F.silu(z)", "z"),
    ],
)
def test_functions_that_differ_are_left(name, old, new, tmp_path, monkeypatch):
    assert pantile.patch(own_module(tmp_path, monkeypatch, name, old, new)).functions == {}


def test_a_renamed_scan_keeps_its_float32_output(tmp_path, monkeypatch):
    mixer = own_module(tmp_path, monkeypatch, "mamba2_chunk_scan")
    x, B = torch.randn(1, 9, 2, 8).bfloat16(), torch.randn(1, 9, 1, 8).bfloat16()
    arguments = x, torch.rand(1, 9, 2), -torch.rand(2), B, B, 4
    expected = mixer(*arguments)
    assert pantile.patch(mixer).functions == {"mix": "ssd"}
    torch.testing.assert_close(mixer(*arguments), expected, rtol=0.02, atol=0.02 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({"activation": "gelu"}, True),
        ({"dilation": 3}, True),
        ({"dilation": 11}, False),
        ({"activation": "mish"}, False),
    ],
    ids=str,
)
def test_each_convolution_goes_where_it_can(options, is_ours, tmp_path, monkeypatch):
    mixer = own_module(tmp_path, monkeypatch, "causal_conv1d_fn")
    if "dilation" in options and "dilation" not in innermost(as_written(stock.causal_conv1d_fn)).__code__.co_varnames:
        pytest.skip("this version of transformers has no dilation")
    arguments = torch.randn(2, 5, 40), torch.randn(5, 4), torch.randn(5)
    expected = mixer(*arguments, **options)
    assert pantile.patch(mixer).functions == {"mix": "causal_conv1d"}
    with observe() as launches:
        close(mixer(*arguments, **options), expected)
    assert bool(launches) == is_ours


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.eps = torch.nn.Parameter(torch.ones(24)), 1e-3

    def forward(self, x, z):
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.gain * torch.sigmoid(z)).to(x.dtype)


class Clamped(Gated):
    def forward(self, x, z):
        x = x * F.silu(z.clamp(max=1e6))
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.gain


class Offset(Gated):
    def forward(self, x, z):
        x = x * F.silu(z)
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * (1 + self.gain)


@pytest.mark.parametrize(
    "norm", [Gated(), FalconH1RMSNormGated(24, 1e-2, 3, False), FalconH1RMSNormGated(24, 1e-5, 2, True)]
)
def test_gated_norms_take_one_launch_and_follow_their_settings(norm):
    torch.nn.init.normal_(next(norm.parameters()))
    patched, (x, gate) = copy.deepcopy(norm), torch.randn(2, 2, 5, 24) / 10
    assert pantile.patch(patched).replaced == {"": "gated_rms_norm"}
    with observe() as launches:
        close(patched(x, gate), norm(x, gate))
    assert [launch.name for launch in launches] == ["gated_norm"]
    close(patched(x[:, :1], gate[:, :1]), norm(x[:, :1], gate[:, :1]))
    assert patched(x.bfloat16(), gate.bfloat16()).dtype is norm(x.bfloat16(), gate.bfloat16()).dtype
    for each in (norm, patched):
        each.eps = each.variance_epsilon = 0.5
    close(patched(x, gate), norm(x, gate))


@pytest.mark.parametrize("norm", [Clamped(), Offset()])
def test_gated_norms_that_differ_are_not_taken_for_one(norm):
    assert pantile.patch(norm).replaced.get("") != "gated_rms_norm"
