"""Tiny models with random weights."""

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from model_sweep import families
from model_sweep.configurations import configuration

CAUSAL, VISION_LANGUAGE = "AutoModelForCausalLM", "AutoModelForImageTextToText"
KINDS = {
    CAUSAL: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    VISION_LANGUAGE: auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
_MOST_PARAMETERS = 3 * 10**7


def tiny(family, kind=None, implementation="eager", *, device="cpu", **options):
    """A float32 model in evaluation mode: 32 wide, with 96 tokens and one layer of each kind. Each call gives the same.

    Args:
        family: A `model_type` of transformers.
        kind: The name of an auto class. By default, the first of `KINDS` that has the family.
        implementation: Its attention's. With None, the one that transformers prefers.
        device: On "meta" it has no weights, and is quicker to make.
        options: Settings of its configuration. A dict is merged with the one that is there.
    """
    kind = kind or next(kind for kind, names in KINDS.items() if family in names)
    released = families.RELEASED.get(family, {})
    if kind == CAUSAL and family in families.DECODERS:
        released = released | {"is_decoder": True}

    def build():
        config = configuration(family, released, families.SMALL.get(family, {}), options)
        return _made(family, kind, config, implementation).float().eval()

    with torch.device("meta"):
        model = build()
    if device == "meta":
        return model
    if model.num_parameters() > _MOST_PARAMETERS:
        raise MemoryError(f"{model.num_parameters()} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return _stirred(build()).to(device)


def _made(family, kind, config, implementation):
    if kind == CAUSAL and family in families.PARTS:
        config = getattr(config, families.PARTS[family])
        if type(config) not in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
            return getattr(transformers, KINDS[kind][family])._from_config(config, attn_implementation=implementation)
    return getattr(transformers, kind).from_config(config, attn_implementation=implementation)


@torch.no_grad()
def _stirred(model):
    """Fresh matrices are small, norms all ones, and biases and gates all zeros, which would hide their misuse."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.squeeze().ndim > 1:
            weight.normal_(std=0.15)
        elif weight.is_floating_point():
            weight.add_(0.2 * torch.randn_like(weight))
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and name.endswith("bias") and not buffer.any():
            buffer.normal_(std=0.1)
    return model
