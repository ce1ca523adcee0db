"""How each candidate would spread a kernel's tiles over its threads, and which MMA each dot would get.

It foretells, for all candidates at once, what `assign_layouts`, `swap_operands` and `select_instructions` do for one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pantile.compiler.mma.emulation import PIECES, PRODUCTS
from pantile.compiler.scheduler.rates import CLOCK, RATES
from pantile.compiler.scheduler.sizes import Numbers, Shape, Size, count, squeezed
from pantile.compiler.scheduler.space import Space
from pantile.compiler.scheduler.work import Access, Dot, Exchange, Region, Work
from pantile.ir.dtypes import bfloat16
from pantile.targets import Target


class Product(NamedTuple):
    """One dot of one block.

    Attributes:
        tensor: Cycles of the tensor cores.
        instructions: Of a thread.
        shared: Bytes of operands that are read from shared memory.
        registers: Of a thread, for fragments of operands.
        asynchronous, on_tensor_cores: Which kind of instruction it gets.
        across: The warps, or warpgroups, that share a row of the result.
        emulated: In how many chunks of k a float32 dot is split into pieces, if it is.
        scratch: Bytes of those pieces in shared memory.
        transposed: Whether the threads must turn the instruction's right operand round in shared memory.
    """

    tensor: Numbers
    instructions: Numbers
    shared: Numbers
    registers: Numbers
    asynchronous: Numbers
    on_tensor_cores: Numbers
    across: Numbers
    swapped: Numbers
    emulated: Numbers = 0
    scratch: Numbers = 0
    transposed: Numbers = False


class Spread:
    """`along` has the threads along each axis of the tile that anchors the others, and `lanes` those of one warp."""

    def __init__(self, work: Work, space: Space, target: Target) -> None:
        self.space, self.target, self.threads = space, target, space.warps * target.warp_size
        self.along: dict[Size, Numbers] = {}
        self.lanes: dict[Size, Numbers] = {}
        self.vector: Numbers = 16
        self._elements: dict[Shape, Numbers] = {}
        self._staged = {frozenset(x.shape) for x in work.accesses if x.staged}
        self.products = {dot: self._product(dot, region) for region in work.regions for dot in region.dots}
        self._copies: dict[frozenset[Size], Numbers] = {}  # of a left operand, which each warp across computes anew
        for dot, product in self.products.items():
            for side, axis in enumerate((dot.m, dot.n)):
                if dot.computed[side] and not dot.chained:
                    self._copies[frozenset((axis, dot.k))] = np.where(product.swapped == side, product.across, 1)
            for axis, is_last in ((dot.m, False), (dot.n, True)):
                if axis not in self.along:
                    self.lanes[axis], self.along[axis] = self._along_result(product, is_last)
        tiles = dict.fromkeys(space.tiles, 64)
        spans = [access for access in work.accesses if access.shape]
        self._anchor = (
            max(spans, key=lambda x: (count(x.shape, tiles), x.vector), default=None) if not work.dots else None
        )
        if self._anchor:
            self._block(self._anchor)

    def size(self, size: Size) -> Numbers:
        return np.maximum(np.broadcast_to(size.at(self.space.tiles), len(self.space)), 1).astype(np.int64)

    def elements(self, shape: Shape) -> Numbers:
        """Of a tile, in one thread."""
        if shape not in self._elements:
            found = np.ceil(count(shape, self.space.tiles) / self.threads)
            if all(size in self.along for size in shape) and (self._anchor or len(shape) == 1):
                each = np.prod([np.ceil(self.size(size) / self.along[size]) for size in shape], axis=0)
                found = np.maximum(found, each)
            self._elements[shape] = found * self._copies.get(frozenset(shape), 1)
        return self._elements[shape]

    def sharing(self, exchange: Exchange, guess: Numbers) -> tuple[Numbers, Numbers]:
        """The lanes and the threads along an exchange's axis. A dot's rows and columns may have one tile size."""
        for dot, product in self.products.items():
            if exchange.shape == (dot.m, dot.n):
                return self._along_result(product, exchange.is_last)
        return self.lanes.get(exchange.axis, self.target.warp_size), self.along.get(exchange.axis, guess)

    def _along_result(self, product: Product, is_last: bool) -> tuple[Numbers, Numbers]:
        in_rows = product.swapped == is_last
        lanes, warps = np.where(in_rows, 8, 4), np.where(in_rows, self.space.warps // product.across, product.across)
        return lanes, lanes * np.maximum(warps, 1)

    def is_crosswise(self, access: Access) -> bool:
        """Whether a tile is contiguous along another axis than the anchor, so that it changes layout."""
        anchor = self._anchor
        if not anchor or not anchor.run or not access.run:
            return False
        return access.run != anchor.run and {anchor.run, access.run} <= {*access.shape} & {*anchor.shape}

    def _block(self, anchor: Access) -> None:
        inner = anchor.run or anchor.shape[-1]
        others = [*anchor.shape]
        others.remove(inner)
        rows = np.maximum(count(tuple(others), self.space.tiles), 1).astype(np.int64)
        widest, vector, most = self.threads // np.gcd(rows, self.space.warps), anchor.vector, np.zeros(len(self.space))
        while vector:
            run, used = np.gcd(vector, self.size(inner)), 1
            along, lanes = dict[Size, Numbers](), dict[Size, Numbers]()
            for size in (inner, *reversed(others)):
                length = np.gcd(self.size(size) // run, widest) if not along else self.size(size)
                across = np.gcd(length, self.threads // used)
                along[size], lanes[size] = across, np.clip(self.target.warp_size // used, 1, across)
                used = used * across
            better, most = used > most, np.maximum(used, most)
            self.vector = np.where(better, run, self.vector)
            self.along = {size: np.where(better, each, self.along.get(size, 1)) for size, each in along.items()}
            self.lanes = {size: np.where(better, each, self.lanes.get(size, 1)) for size, each in lanes.items()}
            vector //= 2

    def _product(self, dot: Dot, region: Region) -> Product:
        target, warps, (m, n, k) = self.target, self.space.warps, map(self.size, (dot.m, dot.n, dot.k))
        native = next((each for each in target.mma if each.dtypes == dot.dtypes), None)
        size = dot.dtypes[0].bytes if native or dot.exact else 2  # the others are widened
        instruction = native or target.mma[0]
        peak = target.peak_flops / 2e6 / CLOCK / target.multiprocessors * 2 / size
        in_rows = any(x.chained for x in region.dots) or any(
            x.shape == squeezed((dot.m, dot.n)) for x in region.exchanges
        )
        may_swap = not in_rows and dot.computed != (True, False)

        # On FMAs.
        each = m * n / self.threads
        loads = 2 * np.sqrt(each) * k
        found = Product(
            0.0,
            np.ceil(each) * k + loads / 4,
            RATES.conflicts * loads * self.threads,
            40 + each / 4 + k / 2,
            False,
            False,
            1,
            False,
        )
        if dot.exact:
            return self._emulated(dot, region, found) if self.space.emulate else found

        def fits(rows: Numbers, columns: Numbers) -> Numbers:
            return (rows % instruction.shape[0] == 0) & (columns % instruction.shape[1] == 0)

        swapped = may_swap & ~fits(m, n)
        rows, columns = np.where(swapped, n, m), np.where(swapped, m, n)
        tall, wide = np.maximum(rows // instruction.shape[0], 1), np.maximum(columns // instruction.shape[1], 1)
        square = 2 ** np.round(np.log2(np.maximum(warps * rows / columns, 1)) / 2).astype(np.int64)
        down = np.gcd(tall, warps if in_rows else np.gcd(warps, square))
        across = np.gcd(wide, warps // down)
        down = np.gcd(tall, warps // across)
        fragments = (rows / down * (not dot.computed[0]) + columns / across) * size  # bytes of a warp, for each k
        work = m * n * k * np.maximum(warps, 4) / (down * across)
        rate = RATES.warp_mma if target.has_async_mma else RATES.async_mma
        issued = tall / down * wide / across * k / instruction.shape[2] + fragments * k / 512
        registers = np.minimum(2 * instruction.shape[2], k) * fragments / 4 / target.warp_size
        warp = Product(work / peak / rate, issued, fragments * k * warps, registers, False, True, across, swapped)
        found = _select(fits(rows, columns) & (k % instruction.shape[2] == 0), warp, found)

        for group in target.async_mma[:1]:
            groups, height = warps * target.warp_size // group.threads, group.c.shape[0]
            whole = (self.threads % group.threads == 0) & (k * size % 32 == 0)
            unreadable = [each and size != 2 for each in dot.crosswise]
            for swapped in (True, False) if may_swap else (False,):
                (rows, columns), computed = (n, m) if swapped else (m, n), dot.computed[swapped]
                across = np.maximum(groups // np.gcd(np.maximum(rows // height, 1), np.maximum(groups, 1)), 1)
                reads = (not computed) + unreadable[swapped]  # threads read across rows with two-way conflicts
                read = rows / height * (columns + reads * height * across) * k * size
                issued = rows / height * across / np.maximum(groups, 1) * k * size / 32 * 2
                held = unreadable[swapped] * rows * across * k * size / 4 / self.threads  # words of a thread
                made = Product(
                    m * n * k / peak / RATES.async_mma, issued + held, read, held, True, True, across, swapped
                )._replace(transposed=unreadable[not swapped])
                usable = whole & (rows % height == 0) & (columns % (group.widths[0] * across) == 0)
                if not swapped and dot.computed == (False, True):  # computed weights are better on the left
                    usable = usable & ~(found.asynchronous & (m <= n))
                if not swapped and unreadable == [False, True]:
                    usable = usable & ~found.asynchronous
                found = _select(usable, made, found)
        return found

    def _emulated(self, dot: Dot, region: Region, on_fmas: Product) -> Product:
        """Threads split each left fragment that they use. For wgmma they share out the right operand."""
        one = self._product(dot._replace(dtypes=(bfloat16, bfloat16), exact=False, computed=(False, False)), region)
        m, n, k = map(self.size, (dot.m, dot.n, dot.k))
        rows, columns, warp = np.where(one.swapped, n, m), np.where(one.swapped, m, n), self.target.warp_size
        depth = np.where(one.asynchronous & (k % 32 == 0), 32, 16)
        left = rows * one.across / self.threads  # elements of a thread, for each k
        right = np.where(one.asynchronous, columns / self.threads, columns / one.across / warp)
        chunks, sums, times = k // depth, m * n / self.threads, len(PRODUCTS)
        buffers = np.minimum(chunks, 2) * one.asynchronous
        stored = one.asynchronous * columns * k * 2 * (PIECES + times * rows / 64)  # written once, and read by each MMA
        exposed = k - RATES.hidden * (k - depth) * one.asynchronous  # later chunks are split beside the MMAs
        splitting, adding = RATES.pieces * (left + right) * exposed, RATES.mended * sums * chunks
        pieces = PIECES / 2 * depth * np.where(one.asynchronous, left * buffers, left + right)
        # An operand that is counted among the tiles in registers has left them for shared memory.
        operands = ((dot.m, dot.k), (dot.n, dot.k))
        gone = sum(count(x, self.space.tiles) for x in operands if frozenset(x) not in self._staged)
        made = one._replace(
            tensor=times * one.tensor + RATES.drain * columns * k * one.asynchronous,
            instructions=splitting + adding + times * one.instructions,
            shared=4 * (left + right) * k * self.threads + stored,
            registers=np.maximum(RATES.mending + sums + pieces - gone / self.threads, 0),
            emulated=chunks,
            scratch=buffers * PIECES * depth * columns * 2,
        )
        return _select(one.on_tensor_cores & (count(dot.batch, self.space.tiles) == 1), made, on_fmas)


def _select(condition: Numbers, first: Product, second: Product) -> Product:
    return Product(*(np.where(condition, a, b) for a, b in zip(first, second, strict=True)))
