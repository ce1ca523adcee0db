"""Which parts of a patched model run on Pantile, judged by the operators that one call reaches.

Parts are told by their classes' names, which `patch` never reads, so this does not share its mistakes.
"""

import re
import sys
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

PARTS = ("attention", "norms", "mlps", "mixers", "loss", "routers")

_NAMES = {
    "norms": r"Norm(Gated|NoScale|1P)?$",
    "mixers": r"Mixer$|Delta(Net|Attention)|LightningAttention|KDA|RecurrentBlock|LSTMLayer|RwkvSelf|ShortConv",
    "attention": r"Attention$|Attn$|MLA$|Indexer$",
    "routers": r"Router$|(Mo[eE]|TopK)Gat(e|ing)$",
    "mlps": r"M[Ll][Pp]$|Experts?$|Mo[eE](Block)?$|FeedForward|FFN$|Intermediate$|GLU$|DenseActDense$",
}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "grouped_mm_fallback"}
_ACTIVATIONS = {"silu", "gelu", "relu", "mish", "hardswish"}
_NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm"}
_STATISTICS = {"mean", "sum", "var", "var_mean", "linalg_vector_norm", "rsqrt"}
_ATTENDS = r"(?<!linear_)attention"
_RECURS = r"delta|ssd|gla|linear_attention|scan"


class Trace(TorchDispatchMode):
    """Notes each operator with the modules that it is called in. Pantile's give stand-ins, and run no kernel."""

    def __init__(self):
        super().__init__()
        self.ours, self.theirs = defaultdict(set), defaultdict(set)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, modules, frame = function.overloadpacket.__name__, [], sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_varnames[:1] == ("self",) and isinstance(own := frame.f_locals["self"], torch.nn.Module):
                modules.append(own)
        is_ours = function.namespace == "pantile"
        (self.ours if is_ours else self.theirs)[tuple(dict.fromkeys(modules))].add(name.rstrip("_"))
        if not is_ours:
            return function(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        return tree_map_only(torch.Tensor, _stand_in, function(*args, **kwargs))

    def operators(self, module=None):
        """Pantile's that were called, in all or within a module."""
        return {name for inside, names in self.ours.items() if module is None or module in inside for name in names}


def _stand_in(x):
    """Indices are distinct, as those of a router are."""
    zeros = torch.zeros_like(x, device="cpu")
    return zeros + torch.arange(x.shape[-1], dtype=x.dtype) if x.dtype is torch.int32 and x.ndim else zeros


def _name(module):
    return getattr(module, "_stock", type(module)).__name__


def part_of(module):
    return next((part for part, pattern in _NAMES.items() if re.search(pattern, _name(module))), None)


def gaps(model, report, trace):
    """For each part that the model has: what of it PyTorch still runs, by class, with the report's reasons."""
    names = {module: name for name, module in model.named_modules()}
    found = {part: {} for part in map(part_of, names) if part}
    for part, module, evidence in (*_left_over(trace), *_never_called(model, report, trace)):
        reason = report.left.get(names.get(module))
        found.setdefault(part, {}).setdefault(_name(module), reason or evidence)
    if any("cross_entropy" in name for name in trace.operators()):
        found.setdefault("loss", {})
    return {part: found[part] for part in PARTS if part in found}


def _left_over(trace):
    """The work of each part that reached PyTorch's own operators."""
    for inside, called in trace.theirs.items():
        if not inside:
            continue
        owner = next(filter(part_of, inside), inside[0])
        part = part_of(owner)
        activates = type(inside[0]).__module__.endswith(("activations", "modules.activation"))
        suspects = [
            ("norms", _NORMS | (_STATISTICS if part == "norms" else set())),
            ("loss", {"nll_loss_forward", "nll_loss2d_forward"}),
        ]
        if part == "attention":
            suspects.append((part, {name for name in called if re.search("softmax|dot_product|topk", name)}))
        elif part == "mixers":
            suspects.append((part, {"convolution"}))
        elif part in ("routers", "mlps"):
            suspects.append(("routers", {"topk"}))
        if part == "mlps":
            routes = "topk" in called or re.search("Mo[eE]", _name(inside[0]))
            suspects.append((part, called if activates else _ACTIVATIONS | (set() if routes else _PRODUCTS)))
        elif part is None and re.search("(Layer|Block)$", _name(inside[activates])):
            owner = inside[activates]  # a layer that holds its MLP's linears itself
            suspects.append(("mlps", called if activates else _ACTIVATIONS))
        for kind, operators in suspects:
            if left := sorted(called & operators):
                yield kind, inside[-1] if kind == "loss" else owner, f"calls {', '.join(left)}"


def _never_called(model, report, trace):
    """Attention and mixers that call no operator of their kind, and what is left of the modules that did not run."""
    ran = {module for inside in (*trace.ours, *trace.theirs) for module in inside}
    for name, module in model.named_modules():
        part = part_of(module)
        if module not in ran:
            if part and name in report.left:
                yield part, module, "is left"
        elif part in ("attention", "mixers") and not _name(module).endswith("Indexer"):
            wanted = _ATTENDS if part == "attention" else "conv" if "ShortConv" in _name(module) else _RECURS
            if not any(re.search(wanted, each) for each in trace.operators(module)):
                yield part, module, "calls no operator of its kind"
