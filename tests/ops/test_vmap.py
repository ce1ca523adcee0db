"""Every operator under `torch.func`: `vmap` of its outputs and gradients gives what a loop of eager calls does."""

import pytest
import torch

from pantile.ops._registry import entries
from pantile.testing import data


def leaves(results):
    return [y for y in torch.utils._pytree.tree_leaves(results) if isinstance(y, torch.Tensor)]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
def test_vmap_is_a_loop(entry, device):
    case = next(each for each in entry.cases if each.quick)
    examples = [data.make_inputs(case, device, seed) for seed in (0, 1)]
    mapped = [name for name, x in examples[0].items() if x.is_floating_point() or name in entry.writes]
    learning = [name for name in mapped if case.gradients and name not in entry.constants]

    def call(learned, others):
        given = {**examples[0], **others, **learned}
        return leaves(entry.function(**given | {name: given[name].clone() for name in entry.writes}, **case.options))

    def loss(learned, others):
        outputs = call(learned, others)
        return sum(y.float().sin().sum() for y in outputs if y.is_floating_point()), outputs

    def transformed(tensors):
        if not learning:
            return call({}, tensors)
        gradients, outputs = torch.func.grad(loss, has_aux=True)({name: tensors[name] for name in learning}, tensors)
        return [*outputs, *gradients.values()]

    def eager(tensors):
        learned = {name: tensors[name].detach().requires_grad_() for name in learning}
        total, outputs = loss(learned, {name: tensors[name] for name in mapped})
        return [*outputs, *(torch.autograd.grad(total, [*learned.values()], materialize_grads=True) if learned else ())]

    found = torch.vmap(transformed)({name: torch.stack([each[name] for each in examples]) for name in mapped})
    for got, *expected in zip(found, *map(eager, examples), strict=True):
        wanted = torch.stack(expected).detach()
        # Another schedule may round otherwise, by a step of the dtype's at the largest value.
        step = (
            torch.finfo(got.dtype).eps * wanted.float().nan_to_num(0, 0, 0).abs().max()
            if got.is_floating_point()
            else 0
        )
        torch.testing.assert_close(got.double(), wanted.double(), rtol=1e-5, atol=4 * float(step), equal_nan=True)
