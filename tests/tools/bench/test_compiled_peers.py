"""A peer that torch.compile cannot trace drops out of its benchmark, which flatters the ratio."""

import pytest
import torch

from pantile.tools.bench.selection import select

KINDS = {
    (choice.operator, repr(sorted(choice.benchmark.case.options.items()))): choice
    for choice in select()
    if "torch.compile" in choice.peers
}


@pytest.mark.parametrize("choice", KINDS.values(), ids=str)
def test_it_traces_as_one_graph(choice, monkeypatch):
    graphs, case, real = [], choice.benchmark.case, torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=backend, fullgraph=True))
    tensors = {
        name: torch.empty(spec.shape, dtype=getattr(torch, (spec.dtype or case.dtype).name), device="meta")
        for name, spec in case.specs.items()
    }
    choice.entry.peers["torch.compile"]()(**tensors, **case.options)
    assert len(graphs) == 1
