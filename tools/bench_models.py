"""Times a training step of each of the main families, patched and stock, with one layer of each kind at its real sizes.

python tools/bench_models.py -o steps.json
python tools/bench_models.py kimi_linear mamba2 --tokens 2048
"""

import argparse
import json
import statistics
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import transformers

from model_sweep import families
from model_sweep.building import CAUSAL, tiny
from model_sweep.configurations import configuration
from model_sweep.inputs import inputs
from pantile.bench.training import Training

_KINDS = {family: kind for kind, names in families.NAMED.items() for family in names.split()}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass
class FamilyTraining(Training):
    family: str = ""
    experts: int = 32
    is_tiny: bool = False

    def model_and_inputs(self):
        kind, where = _KINDS[self.family], torch.device(self.device)
        if self.is_tiny:
            model = tiny(self.family, kind, device=self.device)
            given = {name: x.to(where) for name, x in inputs(model).items()}
            return model, given | {"labels": given["input_ids"]}
        config = self._configuration(kind)
        with where:
            torch.manual_seed(0)
            model = getattr(transformers, kind).from_config(config, dtype=torch.bfloat16)
            given = {"input_ids": torch.randint(3, 30000, (1, self.tokens))}
            given |= {} if kind == CAUSAL else _image(config, given["input_ids"])
        return model, given | {"labels": given["input_ids"]}

    def _configuration(self, kind):
        config = configuration(self.family, families.RELEASED.get(self.family, {}), narrow=False)
        text = config.get_text_config()
        for name in _EXPERTS:
            if getattr(text, name, None):
                setattr(text, name, min(getattr(text, name), self.experts))
        if kind != CAUSAL:
            config.vision_config.out_hidden_size = text.hidden_size
            config.vision_config.deepstack_visual_indexes = [0]
        return config

    def compared(self, model):
        matrices = [name for name, x in model.named_parameters() if x.ndim == 2 and x.grad is not None and x.grad.any()]
        return [*matrices[:3], matrices[-1]]


def _image(config, ids):
    """One that takes a quarter of the tokens."""
    vision, side = config.vision_config, int((ids.shape[1] // 4) ** 0.5)
    ids[:, 1 : 1 + side**2] = config.image_token_id
    side *= vision.spatial_merge_size
    return {
        "pixel_values": torch.randn(side**2, 3 * vision.temporal_patch_size * vision.patch_size**2),
        "image_grid_thw": torch.tensor([[1, side, side]]),
        "mm_token_type_ids": (ids == config.image_token_id).long(),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help=f"by default, all of {', '.join(_KINDS)}")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--experts", type=int, default=32, help="the most in a layer, so that it fits one GPU")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs, with tiny models on the CPU")
    parser.add_argument("-o", "--output", type=Path, help="a JSON file, saved after each family")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(_KINDS):
        parser.error(f"families must be among {', '.join(_KINDS)}, got {', '.join(sorted(unknown))}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU: --tiny runs without one")
    setting = {"tokens": options.tokens, "experts": options.experts}
    setting |= {"is_tiny": True, "device": "cpu", "repeats": 1} if options.tiny else {}
    results, ratios = {}, []
    for family in options.families or _KINDS:
        training = FamilyTraining(family=family, **setting)
        stock, ours = training.measure("stock"), training.measure("Pantile")
        results[family] = {each.contender: asdict(each) for each in (stock, ours)}
        if errors := [f"{each.contender}: {each.error}" for each in (stock, ours) if each.error]:
            print(f"{family}: {'; '.join(errors)}", flush=True)
        else:
            ratios.append(stock.step.seconds / ours.step.seconds)
            times = f"{stock.step.seconds * 1e3:.1f} ms stock, {ours.step.seconds * 1e3:.1f} ms patched"
            print(f"{family}: {times}, ratio {ratios[-1]:.2f}", flush=True)
        if options.output:
            options.output.write_text(json.dumps({"setting": setting, "families": results}, indent=1), "utf-8")
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    return int(len(ratios) < len(results))


if __name__ == "__main__":
    sys.exit(main())
