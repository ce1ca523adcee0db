"""`pantile.patch` on tiny models with random weights, and on a GPU at Llama-3-8B's layer sizes."""

import copy
import functools
import io
import pickle
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import pantile
from pantile.runtime.inspection import observe
from pantile.testing import assert_close

TINY = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
COMMON = {"linear": 15, "attention": 2, "rope": 1, "cross_entropy": 1}
IDS = torch.randint(3, 96, (2, 9), generator=torch.Generator().manual_seed(0))


def build(family="llama", dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    chosen = {name: options.pop(name) for name in list(options) if name.endswith("_implementation")}
    config = transformers.AutoConfig.for_model(family, **TINY | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **chosen).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith(
            "bias"
        ):  # fresh norms are all ones and biases all zeros, which would hide their misuse
            torch.nn.init.normal_(parameter, mean=0.0 if name.endswith("bias") else 1.0, std=0.2)
    return model


def patched(model):
    pantile.patch(model)
    return model


class NeverNarrow(torch.overrides.TorchFunctionMode):
    """Gives float64 to code that asks for float32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(x):
            return torch.float64 if x is torch.float32 else x

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})


def never_narrowing(forward, *args, **kwargs):
    with NeverNarrow():
        return forward(*args, **kwargs)


def in_float64(model):
    """A copy in float64 throughout, though transformers narrows norms, softmax, recurrences and losses to float32."""
    model = copy.deepcopy(model).double()
    for module in model.modules():  # each one, since checkpointing calls layers from the backward pass
        module.forward = functools.partial(never_narrowing, module.forward)
    return model


def outcome(model, ids):
    """The logits, then the gradient of each parameter."""
    result = model(ids, labels=ids)
    return (result.logits.detach(), *torch.autograd.grad(result.loss, list(model.parameters())))


def assert_agrees(model, ids=IDS):
    """Patches the model, and holds it to the accuracy rule. Returns the report and the kernels that ran."""
    exact, plain = outcome(copy.deepcopy(model).double(), ids), outcome(model, ids)
    report = pantile.patch(model)
    with observe() as launches:
        ours = outcome(model, ids)
    assert_close(ours, exact, baseline=plain)
    return report, launches


def kernels_run(function, *arguments):
    with observe() as launches, torch.no_grad():
        function(*arguments)
    return len(launches)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"dtype": torch.float32}),
        ("llama", {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        ("smollm3", {}),
        ("granite", {}),
    ],
    ids=str,
)
def test_logits_and_gradients_agree(family, options):
    report, launches = assert_agrees(build(family, **{"dtype": torch.bfloat16} | options))
    gate = "gelu_mul" if "hidden_act" in options else "silu_mul"
    norms = 9 if family == "qwen3" else 5
    assert Counter(report.replaced.values()) == Counter(COMMON, rms_norm=norms, add_rms_norm=2, **{gate: 2})
    assert len(launches) >= 2 * len(report.replaced)


@pytest.mark.parametrize("name", ["silu", "swish", "gelu", "gelu_python", "gelu_new", "gelu_pytorch_tanh"])
def test_each_activation_keeps_its_own_formula(name):
    mlp = build(hidden_act=name).model.layers[0].mlp
    x = 3 * torch.randn(5, 32)
    exact, plain = copy.deepcopy(mlp).double()(x.double()), mlp(x)
    assert "" in pantile.patch(mlp).replaced
    assert_close(mlp(x), exact, baseline=plain)


def test_parameters_ties_and_state_dict_are_kept(tmp_path):
    model = build(tie_word_embeddings=True)
    modules, parameters, keys = list(model.modules()), list(model.parameters()), list(model.state_dict())
    pantile.patch(model)
    assert list(map(id, model.modules())) == list(map(id, modules))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS).logits, build(tie_word_embeddings=True)(IDS).logits)


def test_generate_gives_the_stock_tokens():
    options = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    assert torch.equal(patched(build()).generate(IDS, **options), build().generate(IDS, **options))


def test_patching_twice_changes_nothing():
    model = build()
    first, classes = pantile.patch(model), [type(module) for module in model.modules()]
    assert pantile.patch(model) == first
    assert [type(module) for module in model.modules()] == classes


def test_report_says_what_was_left():
    report = pantile.patch(build())
    assert report.left == {"model.embed_tokens": "no rule for Embedding"}
    assert "replaced 28 modules" in str(report)
    assert "1  no rule for Embedding" in str(report)


def test_report_lists_a_skip_logits_that_is_not_honoured():
    hooked, biased, own = build(), build(), build()
    hooked.lm_head.register_forward_hook(lambda *_: None)
    biased.lm_head = torch.nn.Linear(32, 96)
    own.loss_function = lambda *_, **__: 0
    cases = {"a hook": hooked, "a bias": biased, "loss function": own}
    for reason, model in (cases | {"LlamaModel": build().model}).items():
        report = pantile.patch(model, skip_logits=True)
        assert reason in report.left["skip_logits"] and "skip_logits=True is not honoured" in str(report)
        assert "linear_cross_entropy" not in report.replaced.values()
        assert "skip_logits" not in str(pantile.patch(model))


def test_report_names_no_operator_that_does_not_run():
    wide, changed = build(dtype=torch.bfloat16), patched(build())
    for layer in wide.model.layers:
        layer.post_attention_layernorm.float()
    assert "add_rms_norm" not in pantile.patch(wide).replaced.values()
    assert "rope" not in pantile.patch(build("smollm3", no_rope_layers=[0, 0])).replaced.values()
    changed.model.layers[0].self_attn.forward = changed.model.layers[0].self_attn.forward
    assert "attention" not in pantile.patch(changed).replaced.values()
    assert changed.config._attn_implementation == "sdpa"


def test_a_model_that_shares_the_configuration_stays_as_it_was():
    model = build()
    twin = type(model)(model.config)
    expected = twin(IDS).logits
    pantile.patch(model)
    assert kernels_run(twin, IDS) == 0 and torch.equal(twin(IDS).logits, expected)
    assert model.config is model.model.config is model.model.layers[1].self_attn.config
    count = kernels_run(patched(twin), IDS)
    pantile.unpatch(model)
    assert kernels_run(twin, IDS) == count


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    model = patched(build(tie_word_embeddings=True))
    twin, expected, count = duplicate(model), model(IDS).logits, kernels_run(model, IDS)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert kernels_run(twin, IDS) == count > 0
    assert torch.equal(twin(IDS).logits, expected)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight


@pytest.mark.parametrize("early", [True, False], ids=["before patching", "after patching"])
def test_hooks_still_fire(early):
    model, seen = build(), []
    layer = model.model.layers[0]
    if not early:
        pantile.patch(model)
    for name in ("post_attention_layernorm", "mlp.gate_proj", "mlp.act_fn", "mlp"):
        layer.get_submodule(name).register_forward_hook(lambda *_, name=name: seen.append(name))
    if early:
        assert "has hooks" in pantile.patch(model).left["model.layers.0.mlp"]
    model(IDS)
    assert seen == ["post_attention_layernorm", "mlp.gate_proj", "mlp.act_fn", "mlp"]


def test_gradient_checkpointing():
    model = build(dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    assert_agrees(model)


def test_autocast_gives_the_stock_dtypes():
    model = build()
    exact = copy.deepcopy(model).double()(IDS).logits
    with torch.autocast("cpu", torch.bfloat16):
        plain, ours = model(IDS).logits, patched(model)(IDS).logits
    assert ours.dtype == plain.dtype == torch.bfloat16
    assert_close(ours, exact, baseline=plain)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_norm_kept_in_float32_promotes_as_stock_does(family):
    norm, x = build(family).model.norm, torch.randn(3, 32).bfloat16()
    exact, plain = copy.deepcopy(norm).double()(x.double()), norm(x)
    assert patched(norm)(x).dtype == plain.dtype == (torch.float32 if family == "llama" else torch.bfloat16)
    assert_close(norm(x), exact, baseline=plain)


def test_a_patched_layer_compiles_whole():
    layer = patched(build().model.layers[0])
    block, x = torch.nn.Sequential(layer.input_layernorm, layer.mlp), torch.randn(5, 32)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), block(x))
    assert kernels_run(compiled, x) == kernels_run(block, x) > 0


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Packed(torch.Tensor):
    """Stands for the tensor subclasses that quantisation libraries keep weights in."""


def linear_with(**attributes):
    module = torch.nn.Linear(8, 8)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(8, 8), "no rule for Doubled"),
        (lambda: torch.nn.utils.parametrizations.weight_norm(linear_with()), "is a subclass"),
        (lambda: linear_with(forward=torch.relu), "forward of Linear has been replaced"),
        (lambda: linear_with().double(), "float64 weights"),
        (lambda: linear_with().to(torch.float8_e4m3fn), "float8_e4m3fn weights"),
        (lambda: linear_with(weight=torch.nn.Parameter(torch.ones(8, 8, dtype=torch.int8), False)), "int8 weights"),
        (lambda: linear_with(weight=torch.nn.Parameter(torch.ones(8, 8).as_subclass(Packed))), "of type Packed"),
        (lambda: build(hidden_act="gelu_10").model.layers[0].mlp, "ClippedGELUActivation, is unknown"),
        (lambda: torch.nn.LayerNorm((4, 8)), "no rule for LayerNorm"),
    ],
)
def test_unknown_maths_is_left_alone(make, reason):
    module = make()
    before = type(module)
    assert reason in pantile.patch(module).left[""]
    assert type(module) is before


def test_a_class_that_another_library_patched_is_left_alone(monkeypatch):
    norm = build().model.norm
    stock = type(norm).forward
    monkeypatch.setattr(type(norm), "forward", functools.wraps(stock)(lambda self, x: stock(self, x) + 1))
    assert "has been replaced" in pantile.patch(norm).left[""]


def test_a_model_made_float64_later_runs_as_stock():
    model = patched(build()).double()
    assert kernels_run(model, IDS) == 0
    assert torch.equal(model(IDS).logits, build().double()(IDS).logits)
    assert pantile.patch(model).replaced == {}


def test_a_rotation_that_another_library_replaced_is_still_called(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    report, launches = assert_agrees(build(num_hidden_layers=1))
    assert "rope" not in report.replaced.values()
    assert {launch.name for launch in launches} & {"rope_per_element", "attention"} == {"attention"}


def test_tables_that_a_hook_changed_are_used_whole():
    model = build(num_hidden_layers=1)
    model.model.rotary_emb.register_forward_hook(lambda module, args, out: (out[0] * torch.arange(8) / 8, out[1]))
    assert_agrees(model)


def test_other_models_stay_as_they_were():
    other = build()
    expected = other(IDS, labels=IDS).loss
    pantile.patch(build(), skip_logits=True)
    assert torch.equal(other(IDS, labels=IDS).loss, expected)
    assert kernels_run(lambda: build().train()(IDS, labels=IDS)) == 0


def test_unpatch_keeps_what_was_done_since():
    model = patched(build())
    model.set_attn_implementation("eager")
    torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", torch.nn.Tanh())
    expected = model(IDS).logits
    pantile.unpatch(model)
    assert (model.config._attn_implementation, kernels_run(model, IDS)) == ("eager", 0)
    torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("function", [pantile.patch, pantile.unpatch])
def test_only_modules_can_be_patched(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        function("llama")


@pytest.mark.gpu
def test_llama_3_8b_layers_run_on_wgmma_and_tma():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = build(dtype=torch.bfloat16, vocab_size=128256, initializer_range=0.02, **sizes)
        ids = torch.randint(3, 128256, (2, 512))
    report, launches = assert_agrees(model, ids)
    assert Counter(report.replaced.values()) == Counter(COMMON, rms_norm=5, add_rms_norm=2, silu_mul=2)
    assert {launch.target.name for launch in launches} == {"sm_90a"}
    on_hopper = ["wgmma.mma_async" in each.source and "cp.async.bulk.tensor" in each.source for each in launches]
    assert sum(on_hopper) >= 3 * 15  # each linear, and its two gradients
