"""Models pass through `torch.export`, and open in another process and in later releases."""

import subprocess
import sys
from pathlib import Path

import torch
import transformers

import pantile as pt
import pantile.torch_ops


def used(program):
    return {str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("pantile.")}


def test_a_saved_model_runs_in_a_new_process_at_another_size(tmp_path):
    model = torch.nn.Sequential(pt.nn.RMSNorm(32), pt.nn.Attention(32, 2), pt.nn.GatedMLP(32, 48))
    sizes = {0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("length", min=2, max=999)}
    program, x = torch.export.export(model, (torch.randn(2, 9, 32),), dynamic_shapes=(sizes,)), torch.randn(3, 20, 32)
    assert used(program) == {"rms_norm", "linear", "attention", "silu_mul"}
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "data.pt")
    script = "import torch, pantile.torch_ops; x, y = torch.load('data.pt')\n"
    script += "assert torch.equal(torch.export.load('model.pt2').module()(x), y)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_patched_model_keeps_every_operator(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)
    ).eval()
    pt.patch(model)
    ids = torch.randint(64, (2, 7))
    program = torch.export.export(model, (ids,))
    assert used(program) == {"rms_norm", "add_rms_norm", "linear", "rope_per_element", "attention", "silu_mul"}
    torch.export.save(program, tmp_path / "model.pt2")
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(ids).logits, model(ids).logits)


def test_saved_programs_still_fit_the_schemas():
    """A saved program holds calls in these forms. A new argument needs a default, and a new operator a line."""
    lines = Path(__file__).with_name("schemas.txt").read_text().splitlines()
    for released in map(torch._C.parse_schema, lines):
        assert getattr(torch.ops.pantile, released.name.split("::")[1]).default._schema.is_backward_compatible_with(
            released
        )
    listed = {line.partition("(")[0].removeprefix("pantile::") for line in lines}
    assert {name for name in pt.ops.__all__ if name.islower()} <= listed
