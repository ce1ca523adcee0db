import math

import ml_dtypes
import numpy as np
import pytest
import torch

from pantile.testing import accuracy, assert_close, check, data
from pantile.testing.accuracy import compare


def test_the_bound_is_twice_the_plain_error_plus_a_step():
    exact = np.float64([1.0, 4.0])
    found = compare("y", np.float16([1.25, 4]), exact, np.float16([1, 4.5]))
    assert (found.error, found.bound, found.passed) == (0.25, 2 * 0.5 + 4 * 2**-10, True)
    assert not compare("y", np.float16([1.25, 4]), exact).passed


@pytest.mark.parametrize("kind", [np.float32, torch.tensor])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [([math.nan], [1.0]), ([1.0], [math.nan]), ([math.inf], [1.0]), ([math.inf], [-math.inf]), ([1.0, 1.0], [1.0])],
)
def test_special_values_and_shapes_must_match(kind, actual, expected):
    assert_close(kind(expected), np.float64(expected))
    with pytest.raises(AssertionError):
        assert_close(kind(actual), np.float64(expected))


def test_a_broken_baseline_excuses_nothing():
    with pytest.raises(AssertionError, match="output: error 1, bound"):
        assert_close(np.float32([2, 2]), np.float64([1, 1]), baseline=np.float32([math.nan, math.inf]))


@pytest.mark.parametrize("kind", [np.int64, torch.tensor])
def test_integers_must_be_equal(kind):
    assert_close(kind([2**60, 3]), np.int64([2**60, 3]))
    with pytest.raises(AssertionError):
        assert_close(kind([2**60 + 1, 3]), np.int64([2**60, 3]))


def test_check_catches_a_narrow_accumulator():
    x = np.random.default_rng(0).random((8, 4000)).astype(np.float16)
    (found,) = check(lambda x: x.astype(np.float32).sum(1).astype(np.float16), lambda x: x.sum(1), x)
    assert 0 < found.error <= found.bound
    with pytest.raises(AssertionError, match="outside the accuracy rule"):
        check(lambda x: x.cumsum(1)[:, -1], lambda x: x.sum(1), x)


def test_check_covers_gradients():
    x = torch.randn(50, requires_grad=True)
    assert [c.name for c in check(lambda x: x * x, torch.square, x)] == ["output", "gradient of argument 0"]
    with pytest.raises(AssertionError, match="gradient of argument 0"):
        check(lambda x: x * x.detach(), torch.square, x)


def test_views_of_a_dtype_that_numpy_cannot_name():
    buffer = np.arange(8).astype(ml_dtypes.float8_e5m2)
    view = data.view(buffer, (2, 2), (1, 4), 1)
    assert (view.dtype, view.astype(int).tolist()) == (buffer.dtype, [[1, 5], [2, 6]])


def test_a_large_result_is_compared_in_pieces(monkeypatch):
    exact, ours, plain = np.float64([[1, 2, 8], [1, 1, 1]]), np.float16([[1, 2, 8], [1, 1, 1.5]]), np.ones((2, 3))
    whole = compare("y", ours, exact, plain)
    monkeypatch.setattr(accuracy, "_PIECE", 2)
    assert compare("y", ours, exact, plain) == whole == accuracy.Comparison("y", 0.5, 2 * 7 + 8 * 2**-10)
