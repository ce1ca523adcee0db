"""DeepSeek V3.2 and GLM-5 on `index_top_k` and `sparse_attention`, against their stock code."""

import copy
import importlib.util
import inspect
import pickle
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pantile as pt
from model_sweep.building import tiny
from pantile.integrations.redirects import innermost
from pantile.integrations.sparse import latent

FAMILIES = {"deepseek_v32": {}, "glm_moe_dsa": {"indexer_types": ["full", "shared"]}}
each_family = pytest.mark.parametrize("family", [pytest.param("deepseek_v32", marks=pytest.mark.slow), "glm_moe_dsa"])
LOOKUP = "attention_interface: Callable"
IDS = torch.randint(3, 90, (2, 13), generator=torch.Generator().manual_seed(0))
LIVE = torch.tensor([[0, 0, 0, *[1] * 10], [*[1] * 5, 0, *[1] * 5, 0, 0]])


def stock_and_patched(family="deepseek_v32", implementation="eager"):
    """With no experts."""
    options = {"first_k_dense_replace": 2, "mlp_layer_types": ["dense"] * 2, **FAMILIES[family]}
    stock = tiny(family, implementation=implementation, **options)
    patched = copy.deepcopy(stock)
    assert pt.patch(patched).replaced["model.layers.1.self_attn"] == "sparse_attention"
    return stock, patched


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


def cached(model, output):
    name = "cache" if "cache" in inspect.signature(model.model.forward).parameters else "past_key_values"
    return {name: output[name]}


class Calls(TorchDispatchMode):
    """Pantile's operators that run, and the shapes of all results."""

    def __init__(self):
        super().__init__()
        self.ours, self.shapes = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.ours |= {function.overloadpacket.__name__} if function.namespace == "pantile" else set()
        tensors = [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]
        self.shapes |= {tuple(size for size, step in zip(x.shape, x.stride()) if step) for x in tensors}
        return result


@each_family
def test_padded_logits_and_gradients(family):
    results = []
    for model in stock_and_patched(family, "eager" if family == "deepseek_v32" else "sdpa"):
        logits = model(IDS, attention_mask=LIVE).logits[LIVE.bool()]
        logits.square().mean().backward()
        results.append((logits, {name: x.grad for name, x in model.named_parameters()}))
    assert_close(results[1], results[0])


@each_family
@torch.no_grad()
def test_a_cache_is_continued(family):
    results = []
    for model in stock_and_patched(family):
        output = model(IDS[:, :7], attention_mask=LIVE[:, :7], use_cache=True)
        for start, stop in ((7, 10), (10, 11)):
            output = model(IDS[:, start:stop], attention_mask=LIVE[:, :stop], **cached(model, output))
            results.append(output.logits)
    assert_close(results[2:], results[:2])


def test_a_static_cache():
    options = {"max_new_tokens": 3, "cache_implementation": "static", "do_sample": False, "disable_compile": True}
    options |= {"attention_mask": LIVE[:, :8], "output_logits": True, "return_dict_in_generate": True}
    stock, patched = (model.generate(IDS[:, :8], **options).logits for model in stock_and_patched())
    assert_close(patched, stock)


@pytest.mark.parametrize("offsets", [False, True])
@each_family
@torch.no_grad()
def test_packed_documents_are_as_if_alone_and_the_last_goes_on(family, offsets):
    stock, patched = stock_and_patched(family)
    ids, marks = IDS[:1], {"position_ids": torch.tensor([[*range(5), *range(7)]])}
    if offsets:
        marks["cu_seq_lens_q"] = marks["cu_seq_lens_k"] = torch.tensor([0, 5, 12], dtype=torch.int32)
    output = patched(ids[:, :12], use_cache=True, **marks)
    last = patched(ids[:, 12:], position_ids=torch.tensor([[7]]), **cached(patched, output))
    alone = torch.cat([stock(part).logits for part in ids.split([5, 8], 1)], 1)
    assert_close(torch.cat([output.logits, last.logits], 1), alone)


@torch.no_grad()
def test_offsets_over_two_rows_with_padding():
    stock, patched = stock_and_patched()
    offsets, live = torch.tensor([0, 7, 13, 19, 26], dtype=torch.int32), LIVE.bool()
    found = patched(IDS, attention_mask=LIVE, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    documents = IDS[live].split([4, 6, 5, 5])
    assert_close(found[live], torch.cat([stock(each[None]).logits[0] for each in documents]))


@each_family
def test_no_tensor_has_a_query_and_a_key_axis(family):
    length, calls = 23, Calls()
    ids, live = torch.arange(length)[None], torch.arange(length)[None] > 1
    _, patched = stock_and_patched(family)
    with calls:
        patched(ids, attention_mask=live, position_ids=ids % 12).logits.sum().backward()
    assert {"sparse_attention", "index_top_k"} <= calls.ours
    assert not [shape for shape in calls.shapes if sum(size in (length, length + 1) for size in shape) > 1]


@torch.no_grad()
def test_an_expansion_that_may_not_be_linear_is_run():
    results = []
    for model in stock_and_patched():
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, y: y.tanh())
        results.append(model(IDS, attention_mask=LIVE).logits[LIVE.bool()])
    assert_close(results[1], results[0])


@torch.no_grad()
def test_a_prompt_that_lists_every_key_is_expanded(monkeypatch):
    monkeypatch.setattr(latent, "_LONG", 4)
    (stock, patched), calls = stock_and_patched(), Calls()
    with calls:
        found = patched(IDS[:1, :4], position_ids=torch.tensor([[0, 1, 0, 1]])).logits
    assert_close(found, stock(IDS[0, :4].view(2, 2)).logits.view_as(found))
    assert "attention" in calls.ours and "sparse_attention" not in calls.ours


@pytest.mark.slow
def test_lora_is_absorbed():
    peft, results, calls = pytest.importorskip("peft"), [], Calls()
    for model in stock_and_patched():
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False))
        with calls:
            logits = model(IDS[:1]).logits
        logits.square().mean().backward()
        results.append((logits, [x.grad for x in model.parameters() if x.requires_grad]))
    assert_close(results[1], results[0])
    assert "sparse_attention" in calls.ours


@pytest.mark.slow
@pytest.mark.parametrize("change", ["pickle", "eager", "unpatch", "float64", "weights"])
@torch.no_grad()
def test_later_changes(change):
    stock, patched = stock_and_patched(implementation="sdpa" if change == "float64" else "eager")
    options = {"attention_mask": LIVE, "output_attentions": change == "weights"}
    if change == "pickle":
        patched = pickle.loads(pickle.dumps(patched))
    elif change == "eager":
        patched.set_attn_implementation("eager")
    elif change == "unpatch":
        pt.unpatch(patched)
    elif change == "float64":
        stock, patched = stock.double(), patched.double()
    found, expected = (model(IDS, **options) for model in (patched, stock))
    assert_close(found.logits[LIVE.bool()], expected.logits[LIVE.bool()])
    if change == "weights":
        assert_close(found.attentions[1][0, :, 3:], expected.attentions[1][0, :, 3:])


@pytest.mark.slow
@each_family
def test_it_compiles_whole(family):
    stock, patched = stock_and_patched(family)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    found, expected = (model(IDS, attention_mask=LIVE, use_cache=False).logits for model in (compiled, stock))
    assert_close(found[LIVE.bool()], expected[LIVE.bool()])


@pytest.mark.parametrize(
    ("part", "old", "new", "reason"),
    [
        ("indexer", "self.wk(", "self.wk(2 * ", None),
        ("indexer", "F.relu(", "F.relu(1 + ", "its indexer is not DeepSeek's"),
        ("indexer", "F.relu(", "torch.tanh(torch.ones(())) * F.relu(-", "its indexer is not DeepSeek's"),
        ("indexer", ".squeeze(-2)", ".squeeze(-2).clamp(max=1e30)", "its indexer is not DeepSeek's"),
        ("attention", "copy_(k_nope)", "copy_(k_nope.clamp(max=3000))", "its expand_kv cannot be absorbed"),
        ("attention", LOOKUP, f"key_states *= 2; {LOOKUP}", "its expand_kv cannot be absorbed"),
        ("attention", LOOKUP, f"attention_mask = None; {LOOKUP}", "its mask says more than its indices"),
    ],
)
def test_a_changed_copy_is_judged_by_what_it_computes(tmp_path, part, old, new, reason):
    model = tiny("deepseek_v32", device="meta" if reason else "cpu")
    modules = [each.self_attn if part == "attention" else each.self_attn.indexer for each in model.model.layers]
    source, home = inspect.getsource(type(modules[0])), innermost(type(modules[0]).forward).__globals__
    assert old in source
    file = tmp_path / "copied.py"
    file.write_text(source.replace(old, new).replace(type(modules[0]).__name__, "Renamed"))
    spec = importlib.util.spec_from_file_location("copied", file)
    copied = importlib.util.module_from_spec(spec)
    vars(copied).update({name: value for name, value in home.items() if not name.startswith("__")})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "copied", copied)
        spec.loader.exec_module(copied)
        for module in modules:
            module.__class__ = copied.Renamed
        expected = None if reason else model(IDS[:1]).logits
        assert pt.patch(model).left.get("model.layers.0.self_attn") == reason
        if reason is None:
            assert_close(model(IDS[:1]).logits, expected)
