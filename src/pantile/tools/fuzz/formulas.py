"""Random kernels that have a derived gradient, each beside the same formula on whole PyTorch tensors.

A kernel builds `v(n)`, its tile for a span of n, out of the last such function. Every line that defines a value ends in
a comment with the line of PyTorch that does the same, so the reference shares nothing with the tracer.
"""

from __future__ import annotations

import random
import re
from dataclasses import dataclass
from typing import Any

from pantile.ir.dtypes import bfloat16, float16, float32, int64
from pantile.ir.schedule import Schedule
from pantile.language.signature import batch_dim
from pantile.tools.fuzz.cases import INDENT, Case, Layout, Tensor

MARK = "  # torch: "

_DIMS = {"x": "m n", "t": "n m", "g": "m 2*n", "r": "m", "c": "n", "s": "()", "a": "m k", "b": "k n", "w": "n k"}
_DIMS |= {"e": "k n", "f": "3 n", "rows": "m", "columns": "n"}
_BATCHED = ("x", "t", "g", "r", "a", "b", "y", "z", "total")
_LAYOUTS: list[Layout] = ["dense", "dense", "padded", "transposed", "misaligned"]

# Each is a tile of the kernel and the formula's tensor. Those with kinks are used only while no 16-bit dot has rounded.
_LOADS = (
    ("x[m, n]", "x"),
    ("t[n, m].T", "t.mT"),
    ("r[m][:, None]", "r[..., None]"),
    ("c[n]", "c"),
    ("s[()]", "s"),
    ("g[m, n]", "g[..., :N]"),
    ('g[m, n + pt.size("n")]', "g[..., N:]"),
    ("g[m, 2 * n + {bit}]", "g[..., {bit}::2]"),
    ("x[m + {shift}, n - {bit}]", "moved(moved(x, {shift}, -2), -{bit}, -1)"),
    ("c[n + shift]", "moved(c, shift, -1)"),
    ('x[m, pt.size("n") - 1 - n.index]', "x.flip(-1)"),
    ("c[n.index // 3]", "c[J // 3]"),
    ("e[rows[m], n]", "taken(e, rows, -2)"),
    ("a[m, columns[n]]", "taken(a, columns, -1)"),
    ("a[m, {bit}][:, None]", "moved(a, {bit}, -1)[..., :1]"),
    ("f[{bit}, n]", "f[{bit}]"),
)
_SMOOTH = (
    ("{v} + {u}", "{v} + {u}"),
    ("{u} - {v}", "{u} - {v}"),
    ("{v} * {u}", "{v} * {u}"),
    ("{v} * {u}", "{v} * {u}"),
    ("{v} / (1 + {u} * {u})", "{v} / (1 + {u} * {u})"),
    ("{v} * pt.sigmoid({u})", "{v} * {u}.sigmoid()"),
    ("pt.tanh({v}) - pt.erf({u})", "{v}.tanh() - {u}.erf()"),
    ("pt.sin({v}) * pt.cos({u})", "{v}.sin() * {u}.cos()"),
    ("pt.exp(-{v} * {v}) + pt.exp2(pt.tanh({u}))", "(-{v} * {v}).exp() + {u}.tanh().exp2()"),
    ("pt.log(1 + {v} ** 2) * pt.rsqrt(2 + {u} ** 2)", "(1 + {v} ** 2).log() * (2 + {u} ** 2).rsqrt()"),
    ("pt.sqrt(1 + {v} ** 2) + pt.log2(2 + pt.sin({u}))", "(1 + {v} ** 2).sqrt() + (2 + {u}.sin()).log2()"),
    ("pt.log1p({v} ** 2) + pt.expm1(pt.sin({u}))", "({v} ** 2).log1p() + {u}.sin().expm1()"),
    ("pt.pow(2 + pt.sin({v}), pt.tanh({u}))", "(2 + {v}.sin()) ** {u}.tanh()"),
    ("pt.where(n.index <= m.index[:, None] + {shift}, {v}, {u})", "torch.where(J <= I + {shift}, {v}, {u})"),
    ("{v} * pt.where({u} > 0.5, pt.log({u}), 1)", "{v} * torch.where({u} > 0.5, {u}.clamp(min=0.5).log(), 1)"),
    ("{v} * pt.floor({u}) + pt.abs({u})", "{v} * {u}.floor() + {u}.abs()"),
    ("{v} * {u} if flag else {v} + {u}", "{v} * {u} if flag else {v} + {u}"),
    ("{v} + {u} if rows[0] > 10**6 else {v} * {u}", "{v} * {u}"),
    ("({v} * {u}).T.pad(1).T + pt.zeros((m, n))", "{v} * {u}"),
)
_KINKED = (
    ("pt.maximum({v}, 0) + {u}", "{v}.relu() + {u}"),
    ("pt.minimum({v}, {u})", "torch.minimum({v}, {u})"),
    ("pt.abs({v}) * {u}", "{v}.abs() * {u}"),
)
_ALONG_ROWS = (
    ("pt.cumsum({v}, 1, reverse=True) * 0.25", "{v}.flip(-1).cumsum(-1).flip(-1) * 0.25"),
    ("{v}[:, ::-1] * {u}", "{v}.flip(-1) * {u}"),
    ("{v} * {v}[:, -1:]", "{v} * {v}[..., -1:]"),
    ("pt.take_along_axis({v}, columns[n][None, :], 1)", "taken({v}, columns, -1)"),
    ("pt.exp({v} - pt.max({v}, 1, True)) / pt.sum(pt.exp({v} - pt.max({v}, 1, True)), 1, True)", "{v}.softmax(-1)"),
)


@dataclass(frozen=True)
class _Zeroed(Tensor):
    def entry(self, listed: bool) -> str:
        return f"{super().entry(listed)} = 0"


class _Writer:
    def __init__(self, seed: int) -> None:
        self.draw = draw = random.Random(seed)
        self.dtype = draw.choice([float32, float32, bfloat16, float16])
        self.form = draw.choice(["tiled", "tiled", "whole", "stepped"])
        self.lines = [f'm = pt.tile("m", reverse={draw.random() < 0.2})']
        self.lines += {"tiled": ['n = pt.tile("n")'], "whole": ['n = pt.span("n")'], "stepped": []}[self.form]
        self.count, self.rounded, self.needs_rows = 0, False, False
        self._define(["return x[m, n] + pt.zeros((m, n))"], "x + ZEROS")

    def _steps(self, dim: str) -> str:
        options = self.draw.choice(["", "", ", reverse=True", ", size=16", f', within=(0, pt.size("{dim}"))'])
        return f'pt.steps("{dim}"{options})'

    def _fill(self, pair: tuple[str, str]) -> tuple[str, str]:
        numbers = {"bit": self.draw.randrange(2), "shift": self.draw.randint(-2, 3)}
        load, tensor = (text.format(**numbers) for text in self.draw.choice(_LOADS))
        last = f"v{self.count - 1}"
        return pair[0].format(v="v", u=load, **numbers), pair[1].format(v=last, u=tensor, **numbers)

    def _define(self, body: list[str], formula: str) -> None:
        first = [f"v = v{self.count - 1}(n)"] if self.count else []
        self.lines += [f"def v{self.count}(n):{MARK}v{self.count} = {formula}", *(INDENT + x for x in [*first, *body])]
        self.count += 1

    def elementwise(self) -> None:
        choices = _SMOOTH + _KINKED * (not self.rounded) + _ALONG_ROWS * (self.form == "whole")
        choice = self.draw.choice(choices)
        self.needs_rows |= choice in _ALONG_ROWS
        kernel, formula = self._fill(choice)
        self._define([f"return {kernel}"], formula)

    def product(self) -> None:
        last = f"v{self.count - 1}"
        left, formula = self.draw.choice([("a[m, k]", "a"), ("pt.tanh(a[m, k]).astype(a.dtype)", "a.tanh()")])
        right, other = self.draw.choice([("b[k, n]", "b"), ("w[n, k].T", "w.mT")])
        update = self.draw.choice([f"u = pt.dot({left}, {right}, u)", f"u += {left} @ {right}"])
        start, total = self.draw.choice([("v", "u * 0.25"), ("pt.zeros((m, n))", "pt.tanh(u * 0.25) * v")])
        product = f"{formula} @ {other}"
        self.rounded |= self.dtype is not float32
        loop = [f"for k in {self._steps('k')}:", INDENT + update]
        if self.draw.random() < 0.2:
            loop, product = ["for _ in range(3):", *(INDENT + line for line in loop)], f"3 * ({product})"
        body = [f"u = {start}", *loop, f"return {total}"]
        self._define(body, f"({last} + {product}) * 0.25" if start == "v" else f"({product} * 0.25).tanh() * {last}")

    def taps(self) -> None:
        body = ["for j in range(3):", INDENT + "v += x[m - j, n] * f[j, n]", "return v"]
        self._define(body, f"v{self.count - 1} + sum(moved(x, -j, -2) * f[j] for j in range(3))")

    def _part(self) -> tuple[str, str, str]:
        """Options of `pt.steps` that skip tiles, the kernel's mask, and the formula's for what is then summed."""
        start, length = self.draw.randint(0, 20), self.draw.randint(0, 20)
        first = self.draw.choice([f"{start}", f"shift + {start}"])
        stop = f"{first} + {length}"
        tiles = f"(J // 8 >= ({first}) // 8) & (J // 8 <= ({stop} - 1) // 8) & (min({stop}, N) > {first})"
        band = f"({{j}} >= {{m}} - {start}) & ({{j}} < {{m}} + {length})"
        return self.draw.choice(
            [
                (f"within=({first}, {stop}), size=8", "True", tiles),
                ("only=(2, lambda i: 2 * i + 1), size=8", "True", "(J // 8 == 1) | (J // 8 == 3)"),
                (
                    f"within=(m.start - {start}, m.stop + {length})",
                    band.format(j="j.index", m="m.index[:, None]"),
                    band.format(j="J", m="I"),
                ),
            ]
        )

    def statistic(self) -> None:
        """A value for each row, from a loop along it."""
        if self.needs_rows:
            self.elementwise()
            return
        last, name, loop = f"v{self.count - 1}", f"u{self.count}", f"for j in {self._steps('n')}:"
        kind = self.draw.choice(["mean", "lanes", "online", "part", *["extremum"] * (not self.rounded)])
        tile, start, after = f"{last}(j)", "pt.zeros((m,))", []
        if kind == "mean":
            steps, formula = [f'{name} += pt.sum({tile} ** 2, 1) / pt.size("n")'], f"({last} ** 2).mean(-1)"
        elif kind == "lanes":
            start, loop = 'pt.zeros((m, pt.tile_size("n")))', 'for j in pt.steps("n"):'
            steps, after, formula = [f"{name} -= {tile}"], [f"{name} = pt.sum({name}, 1) / 8"], f"-{last}.sum(-1) / 8"
        elif kind == "part":
            options, mask, visited = self._part()
            loop = f'for j in pt.steps("n", {options}, reverse={self.draw.random() < 0.5}):'
            steps = [f"{name} += pt.sum(pt.where({mask}, pt.sin({tile}), 0), 1)"]
            formula = f"({last}.sin() * ({visited})).sum(-1)"
        elif kind == "extremum":
            which, sign = self.draw.choice([("max", "-"), ("min", "")])
            start, formula = f"pt.full((m,), {sign}1e30)", f"{last}.a{which}(-1)"
            steps = [f"{name} = pt.{which}imum({name}, pt.{which}({tile}, 1))"]
        else:
            self.lines.append("top = pt.full((m,), -1e30)")
            total = f"{name} * pt.exp(top - new) + pt.sum(pt.exp({tile} - new[:, None]), 1)"
            steps = [f"new = pt.maximum(top, pt.max({tile}, 1))", f"{name}, top = {total}, new"]
            after, formula = [f"{name} = top + pt.log({name})"], f"{last}.logsumexp(-1)"
        self.lines += [f"{name} = {start}{MARK}{name} = {formula}", loop, *(INDENT + x for x in steps), *after]
        use = self.draw.choice(["{v} - {u}", "{v} / (1 + {u} ** 2)"])
        self._define(["return " + use.format(v="v", u=f"{name}[:, None]")], use.format(v=last, u=f"{name}[..., None]"))

    def write(self) -> None:
        last, writes = f"v{self.count - 1}", self.draw.sample(range(6), self.draw.choice([1, 1, 2]))
        options = [
            (f"y[m, n] = {last}(n)", f"y = {last}"),
            (f"y[m + 1, n] = {last}(n)", f"y = moved({last}, -1, -2)"),
            (f"y[m, n] = {last}(n); y[m, n] = pt.where(n.index > 1, {last}(n), 0)", f"y = {last} * (J > 1)"),
            (f"z[n, m] = pt.sin({last}(n)).T", f"z = {last}.sin().mT"),
            (f"pt.atomic_add(total, (m,), pt.sum({last}(n), 1))", f"total = {last}.sum(-1)"),
            (f"pt.atomic_add(sums, (rows[m], n), {last}(n))", f"sums = scattered({last}, rows, K)"),
        ]
        chosen = {options[i][1].split()[0]: options[i] for i in sorted(writes)}
        lines = [kernel + MARK + formula for kernel, formula in chosen.values()]
        self.lines += (
            [f"for n in {self._steps('n')}:", *(INDENT + x for x in lines)] if self.form == "stepped" else lines
        )


def generate(seed: int) -> Case:
    writer = _Writer(seed)
    draw, dtype = writer.draw, writer.dtype
    kinds = [writer.elementwise] * 6 + [writer.product] * 2 + [writer.statistic] * 2 + [writer.taps]
    for _ in range(draw.randint(1, 4)):
        draw.choice(kinds)()
    writer.write()
    sizes = {dim: draw.choice([1, 7, 16, 33, 40, draw.randint(2, 70)]) for dim in "mnk"}
    sizes |= {"2*n": 2 * sizes["n"], "3": 3, batch_dim(0): 2}
    text, batched = "\n".join(line.partition(MARK)[0] for line in writer.lines), draw.random() < 0.25

    def tensor(name: str, dims: str, kind: type[Tensor] = Tensor, **fields: Any) -> list[Tensor]:
        if name not in ("x", "a") and not re.search(rf"\b{name}\b(\[|,)", text):
            return []
        batch = (name == "x" or kind is _Zeroed or draw.random() < 0.5,) if batched and name in _BATCHED else ()
        return [kind(name, tuple(dims.strip("()").split()), batch=batch, bound=0, **fields)]

    tensors = []
    for name, dims in _DIMS.items():
        values = (
            tuple(draw.randint(-1, sizes["k"]) for _ in range(sizes[dims])) if name in ("rows", "columns") else None
        )
        tensors += tensor(name, dims, dtype=int64 if values else dtype, values=values, layout=draw.choice(_LAYOUTS))
    for name, dims, own in (
        ("y", "m n", dtype),
        ("z", "n m", dtype),
        ("total", "m", float32),
        ("sums", "k n", float32),
    ):
        tensors += tensor(name, dims, _Zeroed, dtype=own, role="output")
    lines = [_with_batch(line) if batched else line for line in writer.lines]
    return Case(seed, tuple(tensors), tuple(lines), 0, Schedule(), sizes, {"shift": 2, "flag": draw.random() < 0.5})


def _with_batch(line: str) -> str:
    kernel, mark, formula = line.partition(MARK)
    names = "|".join(_BATCHED)
    return re.sub(rf"\b({names})(\[|, \()", r"\1\2..., ", kernel) + mark + formula
