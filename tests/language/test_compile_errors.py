import inspect

import numpy as np
import pytest

import pantile as pt

X = np.zeros((5, 7), np.float32)
CASES = []


def fails(message):
    """The error has this text, and points at the function's last line that is marked `# here`, or else its last."""
    return lambda function: CASES.append(pytest.param(function, message, id=function.__name__))


@fails("dot needs matching inner sizes, got [16, 8] and [16, 8]")
def inner_sizes(x, y, m):
    pt.dot(x[m, :], x[m, :])


@fails("shapes [16, 8] and [8, 16] do not broadcast")
def shapes(x, y, m):
    x[m, :] + x[m, :].T


@fails("a tile has no attribute to; `x.astype(dtype)` converts one")
def pytorchs_cast(x, y, m):
    x[m, :].to(pt.float16)


@fails("a tile has no attribute exp; write `pt.exp(x, ...)`")
def a_function_as_a_method(x, y, m):
    x[m, :].exp()


@fails("x is an input; to write it, mark it with !")
def writing_an_input(x, y, m):
    x[m, :] = 0


@fails("cannot write a tile float32[16, 1] to an index of y with shape [16]")
def storing_too_many_axes(x, y, m):
    y[m, 0] = pt.sum(x[m, :], 1, keepdims=True)


@fails("x needs an index for each of [m, n], got 1")
def too_few_indices(x, y, m):
    x[m]


@fails("a negative index never wraps")
def negative_slice(x, y, m):
    x[m, :-1]


@fails("'q' is not a dimension of this call, which has m, n")
def unknown_dimension(x, y, m):
    pt.size("q")


@fails("has no single truth value")
def tile_as_condition(x, y, m):
    return 1 if x[m, :] > 0 else 2


@fails("its positions are span.index")
def comparing_a_span(x, y, m):
    return m == 3


@fails("reshape cannot split or merge it")
def merging_a_partial_axis(x, y, m):
    x[m, :].reshape(-1)


@fails("// and % need integers")
def float_remainder(x, y, m):
    x[0, 0] % 2


@fails("cannot shift int32 by 32 bits")
def long_shift(x, y, m):
    m.start << 32


@fails("value is set on only one side of the run-time branch")
def maybe_unset(x, y, m):
    if m.start > 0:
        value = 1
    y[0, 0] = value


@fails("value is set inside the run-time loop")
def set_in_a_loop(x, y, m):
    for n in pt.steps("n"):
        value = x[m, n]
    y[m, :] = value


@fails("acc is a tile float32[16, 1] before the run-time loop")
def carried_shape_changes(x, y, m):
    acc = pt.zeros((m, 1))
    for n in pt.steps("n"):
        acc = acc + x[m, n]


@fails("choice is None on one side")
def none_or_a_tile(x, y, m):
    choice = x[0, 0]
    if m.start > 0:
        choice = None
    return choice is None


@fails("a list from outside a run-time loop or branch cannot grow")
def growing_a_list(x, y, m):
    parts = []
    for n in pt.steps("n"):  # here
        parts.append(x[m, n])


@fails("pt.unroll(range(...))")
def list_index_at_run_time(x, y, m):
    for i in range(2):
        y[0, i] = [1, 2][i]


@fails("cannot return from inside a loop")
def returning_from_a_loop(x, y, m):
    for i in range(pt.size("n")):  # here
        if x[0, i] > 0:
            return


@fails("the grid cannot be declared inside")
def grid_in_a_branch(x, y, m):
    if m.start > 0:
        pt.tile("n")


@fails("assert needs a condition that is known at compile time")
def run_time_assert(x, y, m):
    assert x[0, 0] > 0


@fails("this kind of statement cannot be used")
def with_statement(x, y, m):
    with m:  # here
        pass


@fails("has not ended after")
def endless(x, y, m):
    while True:  # here
        pass


@fails("recursion must end at compile time")
def recursion(x, y, m):
    def down(n):
        return down(n - 1) if n > 0 else 0  # here

    down(m.start)


@fails("pt.thread is for kernels that are declared with threads=")
def thread_op_on_tiles(x, y, m):
    pt.thread.barrier()


@fails("AttributeError: module 'pantile' has no attribute 'softmax'")
def python_error(x, y, m):
    pt.softmax(x[m, :])


@fails("cannot follow a run-time loop")
def derivative_of_a_loop(x, y, m):
    def doubled(a):
        for _ in range(m.start):  # here
            a = a * 2
        return a

    pt.with_derivative(doubled, x[m, :])


@pytest.mark.parametrize(("function", "message"), CASES)
def test_errors_point_at_the_users_line(function, message):
    @pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 16}))
    def kernel(x, y):
        function(x, y, pt.tile("m", size=16))

    with pytest.raises(pt.CompileError) as caught:
        kernel(X)
    assert message in caught.value.message
    lines, first = inspect.getsourcelines(function)
    marked = [i for i, line in enumerate(lines) if "# here" in line] or [len(lines) - 1]
    assert (caught.value.location.file, caught.value.location.line) == (__file__, first + marked[-1])
    assert "function(x, y, pt.tile(" in str(caught.value)


def test_the_expression_is_underlined():
    @pt.kernel("m n -> m n")
    def kernel(x, y):
        y[:, :] = 1 + pt.sum(x[:, :], 2) * 3

    with pytest.raises(pt.CompileError) as caught:
        kernel(X)
    message, code, marks = str(caught.value).splitlines()
    assert message == "a tile float32[8, 8] has no axis 2"
    assert code[marks.index("^") : len(marks)] == "pt.sum(x[:, :], 2)"


def test_a_kernels_own_exception_keeps_its_type():
    @pt.kernel("m n -> m n")
    def kernel(x, y, *, mode):
        raise ValueError(f"unknown mode {mode!r}")

    with pytest.raises(ValueError, match="unknown mode 'odd'"):
        kernel(X, mode="odd")


def test_the_language_needs_a_kernel():
    with pytest.raises(RuntimeError, match="only works inside"):
        pt.zeros(4)
