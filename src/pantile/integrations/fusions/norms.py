"""Recognises RMS norms and layer norms, and the residual sums before them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import probing
from pantile.integrations.fusions import casts
from pantile.integrations.fusions.casts import same, uncast
from pantile.integrations.fusions.children import child_of, tensor_or_child, whole_graph
from pantile.integrations.fusions.source import Fusion
from pantile.integrations.replacements import fit, is_ordered, takes
from pantile.integrations.tracing.nodes import Graph, Node, ancestors, apply, evaluate, outline

_POWERS = {"rsqrt": -0.5, "sqrt": 0.5, "reciprocal": -1.0, "square": 2.0}
_NATIVE = {"layer_norm": ("weight", "bias", "eps"), "rms_norm": ("weight", "eps")}
_confirmed: dict[Any, bool] = {}


class Norm(NamedTuple):
    """`x / sqrt(mean(x^2) + eps) * (weight + offset) + bias`, in which x first loses its mean if it is `centred`.

    Attributes:
        size: The length of a row, if the code says it.
    """

    x: Node
    eps: float
    centred: bool
    weight: Node | None = None
    offset: float = 0.0
    bias: Node | None = None
    size: int | None = None

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(each for each in (self.x, self.weight, self.bias) if each is not None)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _factors(node: Any, whole: Any = None, power: float = 1.0) -> list[tuple[Any, float]]:
    """A product's factors and their powers. `whole` is one factor, whatever it is made of."""
    node = uncast(node)
    if isinstance(node, Node) and not node.kwargs and not same(node, whole):
        if node.op in ("mul", "div") and len(node.args) == 2:
            second = power if node.op == "mul" else -power
            return _factors(node.args[0], whole, power) + _factors(node.args[1], whole, second)
        if node.op in _POWERS or (node.op == "pow" and _is_number(node.args[1])):
            return _factors(node.args[0], whole, power * (_POWERS.get(node.op) or node.args[1]))
    return [] if _is_number(node) and node == 1 else [(node, power)]


def _terms(node: Any) -> list[tuple[Any, Any]]:
    """The two sides of a sum, in both orders."""
    if not isinstance(node, Node) or node.op != "add" or node.kwargs or len(node.args) != 2:
        return []
    a, b = map(uncast, node.args)
    return [(a, b), (b, a)]


def _reduced(node: Any, op: str) -> Any:
    """What a mean or a variance along the last dimension is taken of. The probe checks its other arguments."""
    is_reduction = isinstance(node, Node) and node.op == op and len(node.inputs) == 1
    return uncast(node.args[0]) if is_reduction and node.given(1, "dim") in (-1, (-1,), [-1]) else None


def _uncentred(node: Any) -> Any:
    """x, given `x - mean(x)`."""
    if isinstance(node, Node) and node.op == "sub" and len(node.args) == 2 and not node.kwargs:
        x = uncast(node.args[0])
        return x if same(_reduced(uncast(node.args[1]), "mean"), x) else None
    return None


def _vector(node: Any, module: torch.nn.Module) -> bool:
    tensor = tensor_or_child(module, node)
    return isinstance(tensor, torch.Tensor) and tensor.ndim == 1


def _weighted(norm: Norm, factor: Any, module: torch.nn.Module) -> Norm | None:
    factor = uncast(factor)
    for weight, offset in [(factor, 0.0), *_terms(factor)]:
        if norm.weight is None and norm.bias is None and _vector(weight, module) and _is_number(offset):
            return norm._replace(weight=weight, offset=float(offset))
    return None


def _native(node: Any, module: torch.nn.Module) -> Norm | None:
    if not isinstance(node, Node) or node.op not in _NATIVE or not node.args:
        return None
    given = {name: node.given(at, name) for at, name in enumerate(_NATIVE[node.op], 2)}
    shape, centred, bias = node.given(1, "normalized_shape"), node.op == "layer_norm", uncast(given.get("bias"))
    eps = given["eps"] if given["eps"] is not None else 1e-5 if centred else torch.finfo(torch.float32).eps
    if isinstance(shape, Node) and shape.op == "getattr" and _vector(shape.args[0], module):
        shape = [None]
    if not (isinstance(shape, tuple | list) and len(shape) == 1 and _is_number(eps)):
        return None
    norm = Norm(uncast(node.args[0]), float(eps), centred, size=shape[0] if type(shape[0]) is int else None)
    found = norm if given["weight"] is None else _weighted(norm, given["weight"], module)
    return found._replace(bias=bias) if found and (bias is None or _vector(bias, module)) else None


def _written_out(node: Any) -> tuple[Norm | None, list[tuple[Any, float]]]:
    """The norm in a product that has `(mean(x^2) + eps) ** -0.5`, and the product's other factors."""
    root = next((each for each, power in _factors(node)[::-1] if power == -0.5), None)
    for spread, eps in _terms(root):
        square, plain = _reduced(spread, "mean"), _reduced(spread, "var")
        x = uncast(square.args[0]) if square is not None and square.op in ("square", "pow", "mul") else None
        x = next((each for each, _ in _factors(node) if _uncentred(each) is plain), None) if plain else x
        factors = _factors(node, x)
        others = [(each, power) for each, power in factors if each is not root and not same(each, x)]
        is_square = plain or sum(power if same(each, x) else torch.nan for each, power in _factors(square, x)) == 2
        if isinstance(x, Node) and _is_number(eps) and is_square and len(others) == len(factors) - 2:
            return Norm(_uncentred(x) or x, float(eps), _uncentred(x) is not None), others
    return None, []


def _product(node: Any, module: torch.nn.Module) -> Norm | None:
    found, others = _written_out(node)
    if found is None:
        factors = sorted(_factors(node), key=lambda each: not getattr(each[0], "varies", False))
        found, others = _native(factors[0][0], module) if factors else None, factors[1:]
    for factor, power in others:
        found = _weighted(found, factor, module) if found and power == 1 else None
    return found


def recognise(node: Node, module: torch.nn.Module) -> Norm | None:
    """The norm that a node is the result of."""
    found = _product(node, module)
    for product, bias in _terms(uncast(node)):
        if _vector(bias, module) and (inner := _product(product, module)) and inner.centred and inner.bias is None:
            found = inner._replace(bias=bias)
    if found is None or not found.eps >= 0:
        return None
    return found if _is_confirmed(node, found) else None


def _is_confirmed(node: Node, norm: Norm) -> bool:
    lenders = [each for each in _sources(node, norm) if isinstance(each, Node) and each not in norm.inputs]
    inputs = (*norm.inputs, *lenders)
    key = outline(node, inputs)
    if key not in _confirmed:
        try:
            _confirmed[key] = all(_agrees(node, norm, inputs, scale) for scale in probing.SCALES)
        except probing.ERRORS:  # it reads more than a norm does
            _confirmed[key] = False
    return _confirmed[key]


def _agrees(node: Node, norm: Norm, inputs: tuple[Node, ...], scale: float) -> bool:
    """In bfloat16 too, since what `eps=None` means there has changed."""
    for dtype, tolerance in ((torch.float32, 2e-6), (torch.bfloat16, 0.04)):
        size = norm.size or 24
        known = {each: probing.values(size, scale=scale, seed=at, dtype=dtype) for at, each in enumerate(inputs)}
        known[norm.x] = (scale * (probing.values(2, 3, size) + 1)).to(dtype)
        x = known[norm.x].double()
        x = x - x.mean(-1, keepdim=True) if norm.centred else x
        y = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        y = y if norm.weight is None else y * (known[norm.weight].double() + norm.offset)
        try:
            found = evaluate(node, known)
        except RuntimeError:  # code that widens x, and not its weights, needs float32 ones
            found = evaluate(node, {each: x if each is norm.x else x.float() for each, x in known.items()})
        if not probing.agree(found, y if norm.bias is None else y + known[norm.bias], tolerance):
            return False
    return True


def _sources(node: Node, norm: Norm) -> list[Any]:
    return casts.sources(node, norm.inputs, casts.computed(node, norm.inputs))


def _fits(x: Any, *vectors: Any) -> bool:
    is_taken = isinstance(x, torch.Tensor) and takes(x) and x.ndim > 0
    return is_taken and all(each is None or (fit(each, x) and each.shape == x.shape[-1:]) for each in vectors)


def normalise(
    x: Any, weight: Any, bias: Any, eps: float, offset: float, centred: bool, size: Any, dtype: Any, strided: bool
) -> Any:
    """If `strided`, the result keeps the order that x has in memory, as that of a formula does."""
    if not _fits(x, weight, bias) or dtype is torch.float64 or (size is not None and x.shape[-1] != size):
        return None
    swaps = strided and x.ndim == 4 and x.stride(1) < x.stride(2)
    x = x.transpose(1, 2) if swaps else x
    x = x.float() if dtype is torch.float32 else x
    if centred:
        y = ops.layer_norm(x, weight.float() + offset if offset else weight, bias, eps)
    else:
        y = ops.rms_norm(x, weight, eps, weight_offset=offset)
    if strided and not is_ordered(x):
        y = torch.empty_like(x).copy_(y)
    y = y.transpose(1, 2) if swaps else y
    return y if y.dtype is dtype else y.to(dtype)


def add_and_normalise(a: Any, b: Any, weight: Any, eps: float, widens: bool) -> Any:
    if not (_fits(a, weight) and _fits(b) and a.shape == b.shape and a.dtype is b.dtype is weight.dtype):
        return None
    if not (is_ordered(a) and is_ordered(b)) or (widens and casts.autocast_dtype(a) is not a.dtype):
        return None
    normed, total = ops.add_rms_norm(a, b, weight, eps)
    return total, normed


def fuse(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    norm = recognise(node, module)
    if norm is None:
        return None
    dtype = casts.dtype_of(_sources(node, norm), norm.x)
    strided = not any(each.op in _NATIVE for each in ancestors(node, norm.inputs))
    call = apply(
        normalise, norm.x, norm.weight, norm.bias, norm.eps, norm.offset, norm.centred, norm.size, dtype, strided
    )
    return Fusion("layer_norm" if norm.centred else "rms_norm", (node,), call)


def fuse_sum(node: Node, graph: Graph, module: torch.nn.Module) -> Fusion | None:
    """A child that is an RMS norm, with the sum that it is called on."""
    child = child_of(module, node) if len(node.args) == 2 and not node.kwargs else None
    if child is None or not _terms(node.args[1]) or not all(getattr(x, "varies", 0) for x in node.args[1].args):
        return None
    inner = whole_graph(child, node.args[0])
    norm = None if inner is None or not isinstance(inner.output, Node) else recognise(inner.output, module)
    if inner is None or norm is None or norm.x is not inner.arguments[0] or norm.centred or norm.offset:
        return None
    if norm.weight is None or torch.float32 in _sources(inner.output, norm):
        return None
    matrices = {each.dtype for each in module.parameters() if each.ndim == 2 and each.is_floating_point()}
    if matrices and tensor_or_child(module, norm.weight).dtype not in matrices:
        return None
    total, widens = node.args[1], "autocast" in _sources(inner.output, norm)
    call = apply(add_and_normalise, total.args[1], total.args[0], norm.weight, norm.eps, widens)
    return Fusion("add_rms_norm", (total, node), call, inner.guards)
