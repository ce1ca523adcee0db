"""Which attention `patch` takes, whatever its class, and what it leaves."""

import copy
import importlib.util
import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from tests.integrations.test_architectures import IDS, LEFT, assert_same
from tests.integrations.test_patch import build
from transformers.models.llama import modeling_llama

import pantile
from model_sweep.building import VISION_LANGUAGE, tiny
from model_sweep.inputs import inputs
from pantile import ops

ATTENTION = "model.layers.0.self_attn"
EDITS = {
    "it gives attention the argument slopes": ("scaling=self.scaling,", "scaling=self.scaling, slopes=self.scaling,"),
    "it uses the attention weights": ("self.o_proj(attn_output)", "self.o_proj(attn_output) * attn_weights.mean()"),
    "its eager_attention_forward computes something else": ("* scaling\n", ".clamp(max=50) * scaling\n"),
    "its model's code takes any other attention for FlashAttention": (
        "cos, sin = position_embeddings",
        "cos, sin = position_embeddings; dense = self.config._attn_implementation in ('eager', 'sdpa')",
    ),
}


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `ops.attention`."""
    found, attention = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *qkv, **options: found.append(options) or attention(*qkv, **options))
    return found


def with_new_attention(folder, monkeypatch, old="", new=""):
    """A Llama whose attention is a renamed copy, with one edit."""
    parts = (modeling_llama.eager_attention_forward, modeling_llama.LlamaAttention)
    source = "\n".join(map(inspect.getsource, parts)).replace("LlamaAttention", "Looking")
    assert old in source
    (folder / "novel.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("novel", folder / "novel.py")
    module = importlib.util.module_from_spec(spec)
    vars(module).update({name: x for name, x in vars(modeling_llama).items() if not name.startswith("__")})
    monkeypatch.setitem(sys.modules, "novel", module)
    spec.loader.exec_module(module)
    model = build(attn_implementation="eager")
    model.get_submodule(ATTENTION).__class__ = module.Looking
    return model


@torch.no_grad()
def test_a_renamed_copy_is_taken(tmp_path, monkeypatch, calls):
    model = with_new_attention(tmp_path, monkeypatch)
    expected = model(IDS).logits
    assert pantile.patch(model).replaced[ATTENTION] == "attention"
    assert_same([model(IDS).logits], [expected])
    assert [each["mask"] for each in calls] == [None, None]


@pytest.mark.parametrize("reason", EDITS)
def test_what_is_not_understood_is_left(reason, tmp_path, monkeypatch):
    model = with_new_attention(tmp_path, monkeypatch, *EDITS[reason])
    left = pantile.patch(model).left
    assert (left[ATTENTION], model.config._attn_implementation) == (reason, "eager")
    assert left["model.layers.1.self_attn"] == "it shares its masks with attention that is left"


@torch.no_grad()
def test_flash_attention_is_replaced_and_restored():
    model = build("mistral", sliding_window=4)
    expected = model(IDS, attention_mask=LEFT).logits[LEFT == 1]
    model.config._attn_implementation = "flash_attention_2"
    assert pantile.patch(model).replaced[ATTENTION] == "attention"
    assert_same([model(IDS, attention_mask=LEFT).logits[LEFT == 1]], [expected])
    pantile.unpatch(model)
    assert model.config._attn_implementation == "flash_attention_2"


@torch.no_grad()
def test_a_model_that_had_eager_attention_still_gives_its_weights():
    model = tiny("bert", "AutoModelForMaskedLM", implementation="eager")
    expected = model(IDS, LEFT, output_attentions=True).attentions
    assert "attention" in pantile.patch(model).replaced.values()
    assert_same(model(IDS, LEFT, output_attentions=True).attentions, expected)


@torch.no_grad()
def test_a_tower_makes_one_varlen_call_and_keeps_its_own_configuration(calls):
    model = tiny("qwen3_vl", VISION_LANGUAGE)
    rows = torch.tensor([0, 12, 24], dtype=torch.int32)  # the text's, which reach the tower too
    given, depth = inputs(model), len(model.model.visual.blocks)
    expected = model(**given).logits
    pantile.patch(model)
    assert_same([model(**given, cu_seq_lens_q=rows, cu_seq_lens_k=rows).logits], [expected])
    assert [each["cu_seqlens_q"].tolist() for each in calls if "cu_seqlens_q" in each] == [[0, 16, 32]] * depth
    pantile.unpatch(model)
    model.config.text_config._attn_implementation = "flex_attention"
    report = pantile.patch(model)
    assert report.replaced["model.visual.blocks.0.attn"] == "attention"
    assert "flex_attention was chosen" in report.left["model.language_model.layers.0.self_attn"]


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(8, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return y + torch.nn.functional.scaled_dot_product_attention(q, k[:, :, :3], v[:, :, :3], scale=0.1)


@torch.no_grad()
def test_a_module_that_calls_pytorchs_attention(calls):
    torch.compiler.reset()
    model, x = Plain(), torch.randn(2, 5, 8)
    stock = copy.deepcopy(model)
    assert pantile.patch(model).replaced[""] == "attention"
    expected = stock(x)
    assert not calls
    assert_same([model(x), pickle.loads(pickle.dumps(model))(x), model.double()(x.double())], [expected] * 3)
    assert len(calls) == 4
    assert_same([torch.compile(model.float(), fullgraph=True, backend="eager")(x)], [expected])


def has_no_square(graph, length=12):
    """A mask that is not written out has one element, and strides of 0."""
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.nodes]
    return not any(
        isinstance(x, torch.Tensor) and x.shape[-2:] == (length, length) and any(x.stride()[-2:]) for x in values
    )


@torch.no_grad()
@pytest.mark.parametrize("how", ["whole", pytest.param("by layer", marks=pytest.mark.slow), "exported"])
def test_a_compiled_model_writes_no_mask_out(how):
    torch.compiler.reset()
    model, graphs = build("starcoder2", sliding_window=4, num_hidden_layers=1), []
    given = {"input_ids": IDS, "attention_mask": LEFT, "use_cache": False}
    expected = model(**given).logits[LEFT == 1]
    pantile.patch(model)
    if how == "exported":
        model = torch.export.export(model, (), given).module()
        graphs.append(model)
    else:
        part = model if how == "whole" else model.model.layers[0]
        part.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same([model(**given).logits[LEFT == 1]], [expected])
    assert [has_no_square(each.graph) for each in graphs] == [True]


@pytest.mark.slow
@torch.no_grad()
def test_a_static_cache_compiles_one_step():
    torch.compiler.reset()
    model, graphs = build(num_hidden_layers=1), []
    options = {"attention_mask": LEFT, "max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    expected = model.generate(IDS, **options)
    pantile.patch(model)
    config = transformers.CompileConfig(fullgraph=True, backend=lambda x, _: graphs.append(x) or x, mode=None)
    config._compile_all_devices = True
    assert torch.equal(model.generate(IDS, **options, cache_implementation="static", compile_config=config), expected)
    assert len(graphs) == 1


def test_a_mask_moves_without_being_written_out():
    config = build(attn_implementation="pantile").config
    mask = transformers.masking_utils.create_causal_mask(config, torch.ones(2, 12, 8), LEFT, None)
    moved = mask.detach().to("cpu").to("meta", non_blocking=True)
    assert moved.request.padding("kv").is_meta and mask.request.written is None
    assert mask.to(torch.float64)[0, 0, 0, :2].tolist() == [0, torch.finfo(torch.float32).min]
