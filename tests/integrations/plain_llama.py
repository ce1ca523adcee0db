"""A Llama as people write their own, with no transformers."""

import torch
from torch import nn
from torch.nn import functional as F


class Scale(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.2 * torch.randn(size))

    def forward(self, x):
        wide = x.float()
        return (wide / torch.sqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(x) * self.gain


def broadcastable(turns, x):
    assert turns.shape == (x.shape[1], x.shape[-1])
    return turns.view(*[size if axis in (1, x.ndim - 1) else 1 for axis, size in enumerate(x.shape)])


def turn(q, k, turns):
    a, b = (torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) for x in (q, k))
    turns = broadcastable(turns, a)
    return torch.view_as_real(a * turns).flatten(3).type_as(q), torch.view_as_real(b * turns).flatten(3).type_as(k)


class Look(nn.Module):
    def __init__(self, size, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(size, 3 * size), nn.Linear(size, size, bias=False)

    def forward(self, x, turns):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k = turn(q, k, turns)
        y = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Think(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.wide, self.narrow = nn.Linear(size, 4 * size, bias=False), nn.Linear(2 * size, size, bias=False)

    def forward(self, x):
        a, b = self.wide(x).chunk(2, dim=-1)
        return self.narrow(b * (a * torch.sigmoid(a)))


class Storey(nn.Module):
    def __init__(self, size, heads):
        super().__init__()
        self.a, self.look, self.b, self.think = Scale(size), Look(size, heads), Scale(size), Think(size)

    def forward(self, x, turns):
        x = x + self.look(self.a(x), turns)
        return x + self.think(self.b(x))


class Tower(nn.Module):
    def __init__(self, vocabulary=96, size=32, heads=2, layers=1):
        super().__init__()
        self.words, self.last, self.head = nn.Embedding(vocabulary, size), Scale(size), nn.Linear(size, vocabulary)
        self.storeys = nn.ModuleList(Storey(size, heads) for _ in range(layers))
        self.pairs = size // heads // 2

    def forward(self, ids):
        angles = torch.outer(torch.arange(ids.shape[1]), 100 ** -torch.linspace(0, 1, self.pairs))
        x, turns = self.words(ids), torch.polar(torch.ones_like(angles), angles)
        for storey in self.storeys:
            x = storey(x, turns)
        return self.head(self.last(x))


def attend_by_hand(self, x):
    q = self.f(x)
    assert q.shape[1] == 3
    return self.drop(torch.softmax(q @ x.mT / 4, dim=-1)) @ x
