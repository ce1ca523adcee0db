"""Models from the hub give their stock outputs when patched."""

import pytest
import torch
import transformers

import pantile
from model_sweep.comparing import difference
from pantile.runtime.inspection import observe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def text(name, *rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = dict(tokenizer(list(rows), padding=True, return_tensors="pt"))
    return given | {"labels": given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)}


def image(name):
    waves = torch.linspace(0, 9, 224).outer(torch.arange(1.0, 4.0)).sin().T
    return {"pixel_values": (waves[:, :, None] * waves[:, None, :])[None]}


def speech(name):
    chirp = (torch.linspace(0, 60, 16000) ** 2).sin().numpy()
    given = transformers.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=16000, return_tensors="pt")
    return {"input_features": given["input_features"], "labels": text(name, "A rising tone.")["labels"]}


MODELS = {
    "google-bert/bert-base-uncased": ("MaskedLM", lambda name: text(name, "Paris is the [MASK] of France.", "Hello!")),
    "google/vit-base-patch16-224": ("ImageClassification", image),
    "openai/whisper-tiny": ("SpeechSeq2Seq", speech),
    "openai-community/gpt2": ("CausalLM", lambda name: text(name, "A pantile is a kind of roof", "Hello there")),
}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_real_model_gives_its_stock_outputs(name):
    kind, inputs = MODELS[name]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32).to(DEVICE)
    given = {key: x.to(DEVICE) for key, x in inputs(name).items()}

    def outputs():
        out = model(**given)
        if "labels" not in given:
            return {"logits": out.logits}
        return {"logits": out.logits[given["labels"] != -100], "loss": out.loss}

    expected = outputs()
    report = pantile.patch(model)
    with observe() as launches:
        found = outputs()
    print(f"{report}\nlargest error of a logit: {(found['logits'] - expected['logits']).abs().max():.1e}")
    assert difference(found, expected) is None
    assert torch.equal(found["logits"].argmax(-1), expected["logits"].argmax(-1))
    kernels = " ".join(launch.name for launch in launches)
    assert "attention" in kernels and "norm" in kernels
