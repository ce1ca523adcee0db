"""Other ways to get the mean loss and its gradients, in about the memory that Pantile takes."""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from typing import Any
from unittest import mock

from pantile.ops._registry import Function
from pantile.ops.losses import schedules


def plain(logits: Any, target: Any) -> Any:
    """As transformers' models do it."""
    import torch

    return torch.nn.functional.cross_entropy(logits.float(), target)


def _liger(module: str, name: str) -> Function:
    """Liger reads counts and checks on the host, which a graph cannot hold. It gets them from its last call, free."""
    torch = importlib.import_module("torch")
    stock = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
    known: dict[str, Any] = {}

    def remembered(key: str, read: Function) -> Function:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not torch.cuda.is_current_stream_capturing():
                known[key] = read(*arguments, **keywords)
            return known[key]

        return call

    def spared(method: Function, *reads: tuple[Any, str]) -> Any:
        def call(*arguments: Any) -> Any:
            with ExitStack() as stack:
                for owner, key in reads:
                    stack.enter_context(mock.patch.object(owner, key, remembered(key, getattr(owner, key))))
                return method(*arguments)

        return staticmethod(call)

    methods = {
        "forward": spared(stock.forward, (torch.Tensor, "item"), (torch.Tensor, "__bool__")),
        "backward": spared(stock.backward, (torch, "equal"), (torch, "tensor")),
    }
    function: Any = type(name, (torch.autograd.Function,), methods)
    return lambda *tensors: function.apply(*tensors)[0].float()


def liger() -> Function:
    """It writes the gradient over the logits, which are its own copy. The time does not depend on their values."""
    function = _liger("cross_entropy", "LigerCrossEntropyFunction")
    return lambda logits, target: function(logits, target, None)


def liger_linear() -> Function:
    function = _liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    return lambda x, weight, target: function(x, weight, target)


def compiled_chunks() -> Function:
    """Pantile's chunks and its three GEMMs for each, by cuBLAS, with torch.compile's kernels between them."""
    torch = importlib.import_module("torch")
    torch.compiler.reset()

    def summed(logits: Any, target: Any, count: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits.float(), target, reduction="sum") / count

    def with_gradient(x: Any, weight: Any, target: Any, count: Any) -> Any:
        return torch.func.grad_and_value(summed)(x @ weight.T, target, count)

    both = torch.compile(with_gradient, fullgraph=True, dynamic=False)
    alone = torch.compile(lambda x, weight, *rest: summed(x @ weight.T, *rest), fullgraph=True, dynamic=False)
    scaled = torch.compile(lambda gradient, dloss: gradient * dloss, fullgraph=True, dynamic=False)

    def forward(ctx: Any, x: Any, weight: Any, target: Any) -> Any:
        count, step = (target != -100).sum(), schedules.chunk_rows(len(weight) * x.element_size())
        x, weight = x.detach(), weight.detach()
        if not any(ctx.needs_input_grad):
            return sum(
                alone(rows, weight, own, count) for rows, own in zip(x.split(step), target.split(step), strict=True)
            )
        dx, dweight, losses = torch.empty_like(x), torch.empty_like(weight), []
        for number, (rows, own, out) in enumerate(zip(x.split(step), target.split(step), dx.split(step), strict=True)):
            dlogits, loss = both(rows, weight, own, count)
            torch.mm(dlogits, weight, out=out)
            dweight.addmm_(dlogits.T, rows, beta=min(number, 1))
            losses.append(loss)
        ctx.save_for_backward(dx, dweight)
        return sum(losses)

    def backward(ctx: Any, dloss: Any) -> Any:
        return *(scaled(gradient, dloss) for gradient in ctx.saved_tensors), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("Chunked", (torch.autograd.Function,), methods)
    return lambda x, weight, target: function.apply(x, weight, target)
