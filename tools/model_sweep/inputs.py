"""The arguments of a tiny model's call."""

import inspect

import torch

LENGTH = 12
_IMAGE = slice(2, 6)  # the tokens that an image stands for


def inputs(model, rows=2):
    """Tokens, with an image in each row if the model has a vision tower, and audio if that is what it reads."""
    random, config = torch.Generator().manual_seed(0), model.config
    takes = inspect.signature(model.forward).parameters
    ids = torch.randint(3, 60, (rows * getattr(model, "num_codebooks", 1), LENGTH), generator=random)

    def noise(*shape):
        return torch.randn(rows, *shape, generator=random)

    if "input_ids" not in takes and "pixel_values" in takes:
        return {"pixel_values": noise(3, 32, 32)}
    if "input_ids" not in takes and "input_features" in takes:
        return {"input_features": noise(config.num_mel_bins, 2 * config.max_source_positions), "decoder_input_ids": ids}
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        return {"input_ids": ids, "decoder_input_ids": ids.flip(1)}
    if "pixel_values" not in takes or getattr(config, "vision_config", None) is None:
        return {"input_ids": ids}
    given, vision = {"input_ids": ids}, config.vision_config
    if "image_grid_thw" in takes:
        given["pixel_values"] = noise(16, 3 * vision.temporal_patch_size * vision.patch_size**2).flatten(0, 1)
        given["image_grid_thw"] = torch.tensor([[1, 4, 4]] * rows)
    elif "image_position_ids" in takes:
        given["pixel_values"] = noise(16, 3 * vision.patch_size**2).sigmoid()
        given["image_position_ids"] = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(rows, 1, 1)
    elif (vision.image_size // vision.patch_size) ** 2 <= 64:
        given["pixel_values"] = noise(3, 32, 32)
    else:
        return given
    if getattr(config, "image_token_id", None) is not None:
        ids[:, _IMAGE] = config.image_token_id
        for name in {"mm_token_type_ids", "token_type_ids"} & set(takes):
            given[name] = (ids == config.image_token_id).long()
    return given


def labels(model, given):
    """The tokens themselves, with padding ignored, or a class for each image."""
    ids = given.get("decoder_input_ids", given.get("input_ids"))
    if ids is None:
        return torch.arange(len(given["pixel_values"])) % 2
    if books := getattr(model, "num_codebooks", None):
        return ids.unflatten(0, (-1, books)).mT
    mask = None if "decoder_input_ids" in given else given.get("attention_mask")
    return ids if mask is None else ids.masked_fill(mask == 0, -100)


def uncached(model):
    return {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
