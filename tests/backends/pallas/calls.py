"""The operators that TPUs are promised, and a case of one as a JAX function that gives its outputs and gradients."""

LISTED = (
    *("add", "sum", "softmax", "rms_norm", "add_rms_norm", "layer_norm", "silu_mul", "gelu_mul"),
    *("matmul", "linear", "attention", "gla", "simple_gla"),
)


def realistic(entry):
    """The cases of its short table of benchmarks."""
    return list({(each.case.name, each.case.dtype): each.case for each in entry.benchmarks if each.quick}.values())


def with_gradients(entry, case, sharding=None):
    """A jitted function, and the specs of its one argument."""
    import jax

    def spec(each):
        dtype = jax.dtypes.canonicalize_dtype((each.dtype or case.dtype).numpy)
        return jax.ShapeDtypeStruct(each.shape, dtype, sharding=sharding)

    def function(inputs):
        floats = {name: x for name, x in inputs.items() if jax.numpy.issubdtype(x.dtype, jax.numpy.floating)}
        floats = {name: x for name, x in floats.items() if name not in entry.constants}
        if not (case.gradients and floats):
            return entry.function(**inputs, **case.options)
        outputs, pull = jax.vjp(lambda learning: entry.function(**{**inputs, **learning}, **case.options), floats)
        return outputs, pull(outputs)

    return jax.jit(function, keep_unused=True), {name: spec(each) for name, each in case.specs.items()}
