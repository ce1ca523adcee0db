"""Each function is run by Python on numbers, and traced on run-time scalars. The two must agree."""

import itertools

import numpy as np
import pytest

import pantile as pt

FUNCTIONS = []


def agrees(function):
    FUNCTIONS.append(function)
    return function


@agrees
def literal_in_a_branch(a, b):
    x = 1
    if a > 0:
        x = 2
    elif b > 0:
        x = 0.5
    return x * 3


@agrees
def division_floors(a, b):
    return (a // b * 100 + a % b) * 100 + pt.cdiv(a, b) + pt.cdiv(a, 5) * 10_000 + a // 2 if b else -1


@agrees
def short_circuits_give_operands(a, b):
    return (a and b) * 100 + (a or b) + (not a) * 1000 + (0 < a <= b) * 2000 + ((a > 0 and b > 0) or a == b)


@agrees
def ranges(a, b):
    total = 0
    for i in range(a, b):
        total = total * 2 % 101 + i
    for i in range(a, -9, -3):
        total += i
    for i in reversed(range(1, b, 2)):
        total = total * 3 % 103 + i
    for i in range(a, 4, b or 1):
        total -= i
    return total


@agrees
def swaps(a, b):
    for _ in range(3):
        a, b = b, a + b
    return a * 100 + b


@agrees
def a_flag_that_changes_late(a, b):
    first, second, total = True, True, 0
    for i in range(b):
        if not second:
            total += i * a
        second, first = first, False
    return total


@agrees
def breaks_and_continues(a, b):
    total = 0
    for i in range(10):
        if i == a:
            continue
        for j in range(i):
            if j > 2:
                if j >= b:
                    break
                total += 100
            total += j
        if i > b:
            break
    return total


@agrees
def break_from_an_unrolled_loop(a, b):
    total = 0
    for weight in (1, 5, 25):
        if weight > a + b:
            break
        total += weight
    return total


@agrees
def euclid(a, b):
    while b:
        a, b = b, a % b
    return abs(a)


@agrees
def loop_and_a_half(a, b):
    steps = 0
    while True:
        a += 3
        if a > b:
            break
        steps += 1
    return steps


@agrees
def early_returns(a, b):
    if a < 0:
        if b < 0:
            return 1
        a = -a
    if a == b:
        return 2
    return min(a, b, 4) + max([a, b]) * 10


@agrees
def containers_and_their_aliases(a, b):
    items, table = [a, 1], {"sum": 0}
    alias = items
    for i in range(b):
        items[1] += i
        table["sum"] += alias[1]
        if i % 2:
            items[0] = -alias[0]
    return alias[0] + table["sum"] * 100


class Counter:
    def __init__(self, start):
        self.value = start

    def add(self, amount):
        if amount > 1:
            self.value += amount

    @property
    def double(self):
        return self.value * 2 if self.value > 0 else 0


@agrees
def objects_and_closures(a, b):
    counter, calls = Counter(a), 0

    def bump(amount, *more, extra=1):
        nonlocal calls
        calls += extra + len(more)
        counter.add(amount)

    for i in range(b):
        bump(i, None)
    head, *tail = [(lambda x, k=k: x + k if x > 0 else k)(a) for k in range(3)]
    return counter.double * 100 + calls + head + sum(tail)


@agrees
def an_integer_becomes_a_float(a, b):
    x = a
    for _ in range(b):
        x = x / 2
    return int(x * 4) + float(b)


@pt.kernel("n, n -> n: float32")
def traced(a, b, out, *, function):
    i = pt.index("n")
    out[i] = function(a[i], b[i])


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_means_what_python_means(function):
    pairs = list(itertools.product([-36, -1, 0, 1, 2, 7], [-5, 0, 1, 2, 5, 7]))
    a, b = np.int32(pairs).T
    assert traced(a, b, function=pt.function(function)).tolist() == [function(*pair) for pair in pairs]


def test_a_carried_tile_keeps_its_extents():
    @pt.kernel("m n -> m, m")
    def sums(x, sized, literal):
        m = pt.tile("m", size=2)
        acc, total = pt.zeros((m, 4)), 0.0
        for n in pt.steps("n", size=4):
            acc, total = acc + x[m, n], total + x[m, n]
        sized[m], literal[m] = pt.sum(acc, 1), pt.sum(total, 1)

    for columns in (0, 3, 4, 9):
        x = np.arange(3 * columns, dtype=np.float32).reshape(3, columns)
        for result in sums(x):
            np.testing.assert_array_equal(result, x.sum(1))


def test_a_branch_gives_the_extent_of_the_side_that_ran():
    @pt.kernel("n -> (), ()")
    def pick(x, by_tile, by_span, stop: int):
        if stop > 0:
            part = x[:stop]
        else:
            part = x[:]
        by_tile[()] = pt.sum(part + 1)
        by_span[()] = pt.sum(x[pt.span("n")[:stop] if stop > 0 else pt.span("n")] + 1)

    x = np.arange(6, dtype=np.float32)
    assert [tuple(map(float, pick(x, stop))) for stop in (2, 0, 99)] == [(3, 3), (21, 21), (21, 21)]


def test_a_temporary_may_change_its_shape_and_is_not_carried():
    @pt.kernel("m n -> m")
    def rows(x, y):
        m = pt.tile("m")
        part, same, total = x[m, 0], x[m, 0], pt.zeros(m)
        for n in pt.steps("n"):
            part = x[m, n]
            same = pt.sum(part, 1)
            total += same
        y[m] = total

    x = np.ones((3, 40), np.float32)
    assert rows(x).tolist() == [40] * 3
    (loop,) = [op for op in rows.compile(x).program.body.walk() if op.name == "for"]
    assert len(loop.results) == 1


def test_a_kernel_may_return_early():
    @pt.kernel("n -> n = 0")
    def positive(x, y):
        i = pt.index("n")
        if x[i] <= 0:
            return
        y[i] = x[i]

    assert positive(np.int32([3, -2, 5])).tolist() == [3, 0, 5]
