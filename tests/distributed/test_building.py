"""Peer memory for users' kernels, on a pretended driver, and their ranks in the simulator."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import distributed
from pantile.backends.cuda.device import CudaDevice
from pantile.backends.device import DeviceError
from pantile.distributed import groups


@pt.kernel("32!, 1: int32! -> 32", threads=32)
def hand_over(letter, flag, read, *, rank, wait):
    i = pt.thread.id()
    if rank == 0:
        letter[i] = read[i] = i
        pt.atomic_add(flag, 0, 1, order="release", scope="system")
    else:
        while wait and pt.atomic_add(flag, 0, 0, order="acquire", scope="system") < 32:
            pass
        read[i] = letter[i]


def run(wait, first=0, **options):
    shared = np.zeros(32, np.int32), np.zeros(1, np.int32)
    return distributed.simulate(lambda rank: hand_over(*shared, rank=first + rank, wait=wait), 2, **options)


def test_simulated_ranks_run_at_once():
    assert [x.tolist() for x in run(True, late=[0])] == [list(range(32))] * 2
    with pytest.raises(pt.SimulationError, match="race"):
        run(False)


@pytest.mark.slow
def test_a_rank_that_never_comes_is_a_deadlock():
    with pytest.raises(pt.SimulationError, match="deadlock"):
        run(True, first=1)


def test_bad_arguments_are_named():
    for call, message in (
        (lambda: distributed.simulate(print, 0), "ranks must be"),
        (lambda: run(True, seed=-1), "seed must be"),
        (lambda: run(True, late=[2]), "late must list ranks below 2"),
        (lambda: run(True, late=1), "late must list"),
        (lambda: run(True, target="tpu_v5e"), "target must be a GPU"),
        (lambda: distributed.peer_zeros((4, 0), torch.int32), "shape must have positive"),
        (lambda: distributed.peer_zeros(4, "int32"), "dtype must be"),
        (lambda: distributed.peer_zeros(4, torch.int32), "init_process_group first"),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()


@pytest.fixture
def second_of_two(monkeypatch):
    """This process is rank 1. Both ranks' memory is on the CPU, and rank 0 says what `answer` makes of our words."""
    world = mock.Mock(memory=[torch.zeros(1 << 14, dtype=torch.uint8) for _ in range(2)], answer=lambda ours: ours)
    world.allocate.return_value = world.memory[1].data_ptr(), "an offer"
    world.attach.return_value = world.memory[0].data_ptr()
    tensor_at = groups.tensor_at
    for owner, name, value in (
        (groups, "find", lambda *_: None),
        (groups, "sharing", world),
        (groups, "_gather", lambda value, *_: [world.answer(value), value]),
        (groups, "tensor_at", lambda at, size, dtype, _: tensor_at(at, size, dtype, torch.device("cpu"))),
        (groups.device, "get", lambda _: mock.Mock(spec=CudaDevice)),
        (groups.dist, "get_world_size", lambda _: 2),
        (groups.dist, "get_rank", lambda _: 1),
        (torch.cuda, "is_available", lambda: True),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "device", nullcontext),
    ):
        monkeypatch.setattr(owner, name, value)
    return world


def test_peer_tensors_lie_in_each_ranks_memory(second_of_two):
    tensors = distributed.peer_zeros((3, 5), torch.bfloat16)
    assert second_of_two.allocate.call_args.args[1] == 30
    assert [(x.shape, x.dtype) for x in tensors] == [((3, 5), torch.bfloat16)] * 2
    assert [x.data_ptr() for x in tensors] == [x.data_ptr() for x in second_of_two.memory]


def test_ranks_that_differ_or_lack_access_raise(second_of_two):
    second_of_two.attach.side_effect = DeviceError("no link")
    with pytest.raises(RuntimeError, match="peer_zeros: rank 1 has no peer access: no link"):
        distributed.peer_zeros(4, torch.int32)
    second_of_two.answer = lambda ours: (ours[0], "another shape", *ours[2:])
    with pytest.raises(ValueError, match="shape and dtype must be the same on every rank"):
        distributed.peer_zeros(4, torch.int32)


def test_the_librarys_collectives_connect_the_same_way(second_of_two):
    known, where = groups.Group(limit=256), torch.device("cuda", 0)
    with mock.patch.object(known, "_adopt") as adopt:
        known.connect(None, where)
        adopt.assert_called_once_with(1, [x.data_ptr() for x in second_of_two.memory], where)
        second_of_two.allocate.side_effect = DeviceError("full")
        known.connect(None, where)
    assert (adopt.call_count, known.device, known.obstacle) == (1, where, "rank 1 cannot share memory: full")
