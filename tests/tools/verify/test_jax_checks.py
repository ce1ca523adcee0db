"""`verify` through JAX: it passes the operators, and fails on planted faults."""

import dataclasses

import jax
import pytest

from pantile import ops
from pantile.ops._registry import entries
from pantile.tools.verify import harness, jax_checks

(SOFTMAX,) = entries(["softmax"])


def failures(names, mode, level):
    results = list(harness.verify(names, mode=mode, level=level, framework="jax"))
    assert results
    return [result for result in results if result.status != "passed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [entry.name for entry in entries()])
@pytest.mark.parametrize(("mode", "level"), [("interpreter", "full"), ("simulator", "quick")])
def test_every_operator(name, mode, level):
    assert failures([name], mode, level) == []


@pytest.mark.parametrize("mode", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_operators_with_ids_and_with_writes(mode):
    assert failures(["top_k", "write_kv_cache"], mode, "quick") == []


def wrong_output(x, **options):
    return ops.softmax(x * 1.5, **options)


def wrong_gradient(x, **options):
    return ops.softmax(jax.lax.stop_gradient(x) + 2 * (x - jax.lax.stop_gradient(x)), **options)


@pytest.mark.parametrize(("planted", "message"), [(wrong_output, "output: error"), (wrong_gradient, "gradient of x")])
def test_a_planted_fault_is_found(planted, message):
    (check,) = (each for each in jax_checks.checks(SOFTMAX, "interpreter", True) if each.name == "vmap of x")
    machine = harness.find_machine("interpreter", framework="jax")
    assert harness.run(SOFTMAX, check, machine).status == "passed"
    assert harness.run(dataclasses.replace(SOFTMAX, function=planted), check, machine).message.startswith(message)
