"""Connects the ranks of a process group through each other's GPU memory, or finds why that cannot be done."""

from __future__ import annotations

import socket
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pantile.backends import device
from pantile.backends.cuda import sharing
from pantile.backends.cuda.device import CudaDevice
from pantile.distributed import kernels
from pantile.distributed.peers import Peers, explain
from pantile.distributed.protocol import MOST_BLOCKS, MOST_RANKS

_MAILBOX_BYTES = MOST_BLOCKS * MOST_RANKS * 2 * 8


@dataclass
class Group:
    """What this process knows of one group. Shared memory is never freed, since a graph may still use it."""

    timeout: float = 300.0
    limit: int = 8 << 20
    device: torch.device | None = None  # that was connected, or tried
    obstacle: str | None = None
    peers: Peers | None = None
    report: Any = field(default=None, repr=False)  # as the host reads it

    def raise_failure(self) -> None:
        if self.peers is not None and self.report[0]:
            reason = explain(self.report.tolist(), self.peers.rank, self.timeout)
            raise RuntimeError(f"a collective failed, and it and all since gave NaN: {reason}. Make a new group.")

    def connect(self, group: Any, where: torch.device) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a group's first collective connects its ranks, so it cannot be captured in a graph")
        starts, self.obstacle = share(group, where, _MAILBOX_BYTES + self.limit, "configure: limit", self.limit)
        self.device = where
        if self.obstacle is None:
            self._adopt(dist.get_rank(group), starts, where)

    def _adopt(self, rank: int, starts: list[int], where: torch.device) -> None:
        self.report = torch.zeros(4, dtype=torch.int64, pin_memory=True).numpy()
        stages = {
            dtype: [tensor_at(at + _MAILBOX_BYTES, self.limit, getattr(torch, dtype.name), where) for at in starts]
            for dtype in kernels.DTYPES
        }
        mailboxes = [tensor_at(at, _MAILBOX_BYTES, torch.int64, where).view(-1, MOST_RANKS, 2) for at in starts]
        epochs = torch.zeros(MOST_BLOCKS, MOST_RANKS, dtype=torch.int64, device=where)
        failed, report = torch.zeros(1, dtype=torch.int32, device=where), self.report.ctypes.data
        torch.cuda.synchronize(where)  # a later call may be on another stream
        self.peers = Peers(
            rank, stages, mailboxes, epochs, failed, tensor_at(report, 32, torch.int64, where), self.timeout
        )
        _KEPT.append(self)


_GROUPS: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
_KEPT: list[Group] = []


def find(operation: str, group: Any) -> Group:
    if not dist.is_initialized():
        raise RuntimeError(f"{operation}: call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{operation}: group must be a process group that this rank is in, got {group!r}")
    return _GROUPS.get(group) or _GROUPS.setdefault(group, Group())


def share(group: Any, where: torch.device, size: int, name: str, value: Any) -> tuple[list[int], str | None]:
    """Has each rank allocate `size` bytes of zeros. Gives where this rank sees them all, or else what prevents that.

    Every rank takes the same two exchanges, whatever it finds, and so comes to the same answer. They must agree on
    `value`, which an error calls `name`.
    """
    ranks, rank, shared, problem = dist.get_world_size(group), dist.get_rank(group), None, None
    starts: list[int] = []
    gpu = device.get(where.index)
    assert isinstance(gpu, CudaDevice)
    try:
        own, shared = sharing.allocate(gpu, size)
    except device.DeviceError as error:
        problem = f"rank {rank} cannot share memory: {error}"
    with torch.cuda.device(where):
        hosts, values, problems, offers = zip(*_gather((_host(), value, problem, shared), ranks, group), strict=True)
        if len(set(values)) > 1:
            raise ValueError(f"{name} must be the same on every rank, got {list(values)}")
        problem = "the ranks are on several hosts" if len(set(hosts)) > 1 else next(filter(None, problems), None)
        try:
            starts = [] if problem else [own if r == rank else sharing.attach(gpu, offers[r]) for r in range(ranks)]
        except device.DeviceError as error:
            problem = f"rank {rank} has no peer access: {error}"
        return starts, next(filter(None, _gather(problem, ranks, group)), None)


def _host() -> tuple[str, str]:
    """Containers on several machines may have one name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname(), boot.read_text() if boot.exists() else ""


def _gather(value: Any, ranks: int, group: Any) -> list[Any]:
    values: list[Any] = [None] * ranks
    dist.all_gather_object(values, value, group)
    return values


def tensor_at(address: int, size: int, dtype: torch.dtype, where: torch.device) -> torch.Tensor:
    """Memory that this GPU can reach, as if it were its own."""
    native: Any = torch._C
    storage = native._construct_storage_from_data_pointer(address, where, size)
    tensor: torch.Tensor = torch.empty(0, dtype=dtype, device=where).set_(storage)
    return tensor
