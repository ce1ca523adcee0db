"""The library's random benchmarks, and the tensors that its peers get."""

import pytest
import torch

from pantile import ops
from pantile.ops._registry import entries
from pantile.ops.int4 import peers
from pantile.tools.bench import sweep
from pantile.tools.bench.selection import select_drawn


def test_each_group_has_its_number_of_different_cases_with_peers_that_exist():
    choices = select_drawn(0)
    assert len({choice.key for choice in choices}) == sum(group.count for group in sweep.GROUPS.values())
    assert all(choice.peers and set(choice.peers) <= set(choice.entry.peers) for choice in choices)
    drawn = {(choice.operator, choice.benchmark.group) for choice in choices}
    assert drawn == {(entry.name, group) for entry in entries() for group in entry.sweeps}
    assert all(choice.benchmark.tf32 == (choice.benchmark.group == "tf32") for choice in choices)


def test_a_seed_gives_the_same_shapes_whatever_else_is_chosen():
    def shapes(choices):
        return [choice.benchmark.case.name for choice in choices]

    whole = [
        choice for choice in select_drawn(3, 12) if choice.drawn[0] == "float32" and choice.operator == "attention"
    ]
    expected = shapes(whole)[:2]
    sweep._drawn.cache_clear()
    assert shapes(select_drawn(3, 6, ["attention"], ["float32"])) == expected
    assert shapes(select_drawn(4, 6, ["attention"], ["float32"])) != expected


def test_the_gemms_span_the_tokens_in_all_three_layouts_of_training():
    tokens = {"nt": [], "nn": [], "tn": []}
    for choice in select_drawn(0, cases=["gemm"]):
        layout = choice.benchmark.case.name[-2:]
        tokens[layout].append(choice.benchmark.case.specs["a"].shape[layout == "tn"])
    assert all(min(found) < 4 and 8192 < max(found) <= 16384 for found in tokens.values())


def test_an_operator_with_no_sweep_is_refused():
    with pytest.raises(ValueError, match=r"in a sweep, operator must be one of .*, got 'rope'"):
        select_drawn(0, operators=["rope"])


def test_peers_get_the_codes_in_the_order_of_a_checkpoint():
    words = torch.randint(-(2**31), 2**31, (8, 16), dtype=torch.int32)
    weight = ops.Int4Weight.from_compressed_tensors(words, torch.ones(8, 1, dtype=torch.bfloat16), group=128)
    assert torch.equal(peers._packed(peers.unpacked(weight._words, 128)), words)
