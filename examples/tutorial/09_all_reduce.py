"""All-reduce among four GPUs, whose kernels read and write each other's memory.

On GPUs: `torchrun --nproc-per-node 4 09_all_reduce.py`. With plain `python`, the four ranks run in the simulator.
"""

import os
import statistics
from functools import partial

import torch
import torch.distributed as dist
from lesson import TARGET, Lesson, Step

import pantile as pt
from pantile import distributed, testing, thread

N, RANKS = 4 << 20, 4
THREADS = 768  # with 512 or 1,024, ptxas saves registers by making the loads of `total` wait for each other
BLOCKS = 32  # a block waits for its namesakes on the other GPUs, so all must be resident at once

# Every rank's tensor, and every rank's flags: a counter for each block and sender, and a last one for its own meetings.
# Kernels take tensors one by one, so the number of ranks is part of the signature.
PEERS = ", ".join(["32*n!"] * RANKS + [f"b {RANKS + 1}: int32!"] * RANKS)


def meet(flags: list[pt.Tensor], block: pt.Tile, rank: int) -> None:
    """A barrier among one block of each rank. Counters only grow, so nothing needs resetting between calls."""
    epoch = flags[rank][block, RANKS] + 1
    thread.barrier()  # the release below then covers every thread's accesses
    for peer, theirs in enumerate(flags):
        if thread.id() == 32 * peer:
            pt.atomic_add(theirs, (block, rank), 1, order="release", scope="system")
            while pt.atomic_add(flags[rank], (block, peer), 0, order="acquire", scope="system") < epoch:
                pass
    if thread.id() == 0:
        flags[rank][block, RANKS] = epoch
    thread.barrier()


def places(block: pt.Tile, start: pt.Tile, stop: pt.Tile, width: int) -> range:
    return range(start + (block * THREADS + thread.id()) * width, stop, pt.size("b") * THREADS * width)


def total(xs: list[pt.Tensor], at: pt.Tile, width: int) -> pt.Tile:
    """In the order of the ranks, so that all get the same bits."""
    first, *others = [thread.load(x, at, width=width) for x in xs]
    return sum(others, first)


# One shot: every rank reads everything. They meet before, so that the inputs are ready, and after, so that nobody
# overwrites an input that is still being read. A link's latency is long, so wide loads matter even more than at home.
@pt.kernel(f"{PEERS} -> 32*n", threads=THREADS)
def one_shot(x0, x1, x2, x3, flags0, flags1, flags2, flags3, y, *, rank: int, width: int) -> None:
    xs, flags, block = [x0, x1, x2, x3], [flags0, flags1, flags2, flags3], pt.index("b")
    meet(flags, block, rank)
    for at in places(block, 0, y.shape[0], width):
        thread.store(y, at, total(xs, at, width))
    meet(flags, block, rank)


# Two shots: each rank sums one quarter, and writes it back to all. Half as many bytes cross the links. Nobody else
# touches that quarter in between, so it works in place with the same two meetings.
@pt.kernel(f"{PEERS} ->", threads=THREADS)
def two_shot(x0, x1, x2, x3, flags0, flags1, flags2, flags3, *, rank: int) -> None:
    xs, flags, block = [x0, x1, x2, x3], [flags0, flags1, flags2, flags3], pt.index("b")
    quarter = x0.shape[0] // RANKS
    meet(flags, block, rank)
    for at in places(block, rank * quarter, (rank + 1) * quarter, 8):
        summed = total(xs, at, 8)
        for x in xs:
            thread.store(x, at, summed)
    meet(flags, block, rank)


def in_place(*peers, rank):
    two_shot(*peers, rank=rank)
    return peers[rank]


class AllReduce(Lesson):
    """A step runs once for each rank. `inputs` has a row for each."""

    def simulate(self, step, **order):
        def on_all(rows):
            peers = [*rows.clone(), *torch.zeros(RANKS, 2, RANKS + 1, dtype=torch.int32)]
            return torch.stack(distributed.simulate(lambda r: step.function(*peers, rank=r), RANKS, TARGET, **order))

        return testing.check(on_all, lambda rows: self.reference(rows).expand_as(rows), *self.make(self.small, "cpu"))

    def compile(self, step):
        specs = [pt.TensorSpec((N,), pt.bfloat16)] * RANKS + [pt.TensorSpec((BLOCKS, RANKS + 1), pt.int32)] * RANKS
        return pt.host.compile_call(step.function, *specs, rank=0, target=TARGET)

    def can_time(self):
        return "RANK" in os.environ and torch.cuda.is_available()

    def measure(self):
        if int(os.environ["WORLD_SIZE"]) != RANKS:
            raise SystemExit(f"this lesson is for {RANKS} ranks, got {os.environ['WORLD_SIZE']}")
        rank, apart = int(os.environ["RANK"]), torch.cuda.device_count() >= RANKS
        torch.cuda.set_device(rank if apart else 0)
        dist.init_process_group("nccl" if apart else "gloo")
        peers = distributed.peer_zeros(N, torch.bfloat16) + distributed.peer_zeros((BLOCKS, RANKS + 1), torch.int32)
        calls, rows = [partial(step.function, *peers, rank=rank) for step in self.steps], self.make(self.real, "cpu")[0]

        def run(rows, call):
            peers[rank].copy_(rows[rank])
            return call().cpu()

        for call in calls:
            testing.check(partial(run, call=call), self.reference, rows)
        if rank == 0:
            print("Every step is right." + ("" if apart else " The ranks share a GPU, so nothing is timed."))
        peers[rank].zero_()  # summing in place again and again would overflow
        peer = partial(self.peer[1], torch.zeros_like(peers[rank]))
        seconds = [slowest_rank(call) for call in (peer, *calls)] if apart else None
        torch.cuda.synchronize()
        dist.barrier()
        dist.destroy_process_group()
        return seconds if rank == 0 else None


def slowest_rank(call, count=32):
    """Seconds a call. `testing.benchmark` would copy the peers' tensors, and make another number of calls on each."""
    call()
    graph, samples = torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(count):
            call()
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # which brings the ranks into step
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / count)
    seconds = torch.tensor(statistics.median(samples), device="cuda")
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


LESSON = AllReduce(
    "all_reduce",
    inputs=lambda ranks, n: [torch.randn(ranks, n, dtype=torch.bfloat16)],
    real=(RANKS, N),
    small=(RANKS, 1056),
    reference=lambda rows: rows.sum(0),
    peer=("NCCL", dist.all_reduce),
    work=(2 * N, "GB/s"),
    steps=[  # the traffic is what one rank moves over the links
        Step("One shot", partial(one_shot, width=1), 6 * N),
        Step("16-byte loads", partial(one_shot, width=8), 6 * N),
        Step("Two shots", in_place, 3 * N),
    ],
)

if __name__ == "__main__":
    LESSON.main()
