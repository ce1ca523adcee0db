"""Train a small Flax model on Pantile's layers, beside the same model in plain JAX. It runs on a GPU or the CPU."""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import pantile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=12)
options = parser.parse_args()

VOCABULARY, DIM, HEADS = 128, 32, 2
TEXT = b"A pantile is an S-shaped roof tile, which laps over the next one. "
tokens = jnp.array(list(TEXT)).reshape(2, -1)


class Model(nnx.Module):
    """One block of attention, and one of gated linear attention."""

    def __init__(self, rngs):
        self.embedding = nnx.Embed(VOCABULARY, DIM, rngs=rngs)
        self.norms = nnx.List([pantile.nnx.RMSNorm(DIM) for _ in range(3)])
        self.attention = pantile.nnx.Attention(DIM, HEADS, kv_heads=1, causal=True, rngs=rngs)
        self.linear_attention = pantile.nnx.GatedLinearAttention(DIM, HEADS, rngs=rngs)

    def __call__(self, tokens):
        x = self.embedding(tokens)
        x = x + self.attention(self.norms[0](x))
        x = x + self.linear_attention(self.norms[1](x))[0]
        return self.embedding.attend(self.norms[2](x))


def plain(model, tokens):
    """The same maths on the same parameters, with nothing of Pantile's."""

    def project(layer, x):
        return x @ layer.weight[...].T

    def normalise(layer, x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + layer.eps) * layer.weight[...]

    def attend(layer, x):
        projected = (project(each, x) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
        q, k, v = (y.reshape(*x.shape[:2], -1, layer.head_dim) for y in projected)
        return project(layer.o_proj, jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))

    def recur(layer, x):
        gates = jax.nn.log_sigmoid(project(layer.gate_proj, x) @ layer.gate_weight[...].T + layer.gate_bias[...])
        inputs = *(project(each, x) for each in (layer.q_proj, layer.k_proj, layer.v_proj)), gates
        q, k, v, g = (y.reshape(*x.shape[:2], HEADS, -1).swapaxes(0, 1) for y in inputs)

        def step(state, token):
            q, k, v, g = token
            state = jnp.exp(g / layer.gate_normalizer)[..., None] * state + k[..., None] * v[..., None, :]
            return state, jnp.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5

        o = jax.lax.scan(step, jnp.zeros((*k.shape[1:], v.shape[-1])), (q, k, v, g))[1].swapaxes(0, 1)
        return project(layer.o_proj, jax.nn.silu(project(layer.g_proj, x)) * normalise(layer.norm, o).reshape(x.shape))

    x = model.embedding(tokens)
    x = x + attend(model.attention, normalise(model.norms[0], x))
    x = x + recur(model.linear_attention, normalise(model.norms[1], x))
    return model.embedding.attend(normalise(model.norms[2], x))


def train(forward):
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(forward(model, tokens[:, :-1]), tokens[:, 1:]).mean()

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return loss

    with jax.default_matmul_precision("highest"):  # on a GPU, JAX's own float32 matmuls would use TF32
        return [float(step(model, optimizer)) for _ in range(options.steps)]


for number, (theirs, ours) in enumerate(zip(train(plain), train(Model.__call__), strict=True)):
    print(f"step {number}: plain loss {theirs:.4f}, Pantile loss {ours:.4f}")
