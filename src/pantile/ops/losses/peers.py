"""Other ways to get the mean loss and its gradients, in about the memory that Pantile takes."""

from __future__ import annotations

import importlib
from typing import Any

from pantile.ops._peers import capturable
from pantile.ops._registry import Function
from pantile.ops.losses import sizes


def plain(logits: Any, target: Any) -> Any:
    """As transformers' models do it."""
    import torch

    return torch.nn.functional.cross_entropy(logits.float(), target)


def _autograd_function(name: str, forward: Function, backward: Function) -> Any:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (importlib.import_module("torch").autograd.Function,), methods)


def _liger(module: str, name: str) -> Function:
    """Liger reads counts and checks on the host."""
    torch = importlib.import_module("torch")
    stock = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
    forward = capturable(stock.forward, (torch.Tensor, "item"), (torch.Tensor, "__bool__"))
    function = _autograd_function(name, forward, capturable(stock.backward, (torch, "equal"), (torch, "tensor")))
    return lambda *tensors: function.apply(*tensors)[0].float()


def liger() -> Function:
    """It writes the gradient over the logits, which are its own copy. The time does not depend on their values."""
    function = _liger("cross_entropy", "LigerCrossEntropyFunction")
    return lambda logits, target: function(logits, target, None)


def liger_linear() -> Function:
    function = _liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    return lambda x, weight, target: function(x, weight, target)


def quack_one_pass() -> Function:
    """It makes the gradient with the loss, and never scales it: this is right only for a sum whose gradient is 1."""
    both = importlib.import_module("quack.cross_entropy").cross_entropy_fwd

    def forward(ctx: Any, logits: Any, target: Any) -> Any:
        losses, gradient = both(logits, target, return_dx=True)
        ctx.save_for_backward(gradient)
        return losses.sum()

    function = _autograd_function("OnePass", forward, lambda ctx, _: (*ctx.saved_tensors, None))
    return lambda logits, target, reduction: function.apply(logits, target)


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
        count, step = (target != -100).sum(), sizes.chunk_rows(len(weight) * x.element_size())
        x, weight = x.detach(), weight.detach()
        chunks = zip(x.split(step), target.split(step), strict=True)
        if not any(ctx.needs_input_grad):
            return sum(alone(rows, weight, own, count) for rows, own in chunks)
        dx, dweight, losses = torch.empty_like(x), torch.empty_like(weight), []
        for number, ((rows, own), out) in enumerate(zip(chunks, dx.split(step), strict=True)):
            dlogits, loss = both(rows, weight, own, count)
            torch.mm(dlogits, weight, out=out)
            dweight.addmm_(dlogits.T, rows, beta=min(number, 1))
            losses.append(loss)
        ctx.save_for_backward(dx, dweight)
        return sum(losses)

    def backward(ctx: Any, dloss: Any) -> Any:
        return *(scaled(gradient, dloss) for gradient in ctx.saved_tensors), None

    function = _autograd_function("Chunked", forward, backward)
    return lambda x, weight, target: function.apply(x, weight, target)
