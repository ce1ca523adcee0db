"""How the ranks of a collective meet, and how they give up.

Every rank has a staging buffer and a mailbox, which the others map. Block b of a rank meets only block b of each other
rank. To meet, it adds 1 to its flag in every mailbox with a release, and waits with an acquire until each flag in its
own mailbox has come as far. Flags and epochs only grow, and live on the device, so a captured graph can be replayed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt

MOST_RANKS = 8
MOST_BLOCKS = 32
THREADS = 512

FLAG, CALL = 0, 1
"""The words of a mailbox, `[block, sender, 2]`. The second describes the sender's call."""

TIMED_OUT, DISAGREED = 1, 2
"""The first word of a report. The others are the peer, and the description of this rank's call and of the peer's."""

_APART = THREADS // MOST_RANKS  # each peer is served by a thread of another warp, so that they wait side by side


class Meeting(NamedTuple):
    """One block's view. `failed` is this rank's word on the device, and `report` is in the host's memory."""

    rank: int
    mailboxes: list[pt.Tensor]
    epochs: pt.Tensor
    failed: pt.Tensor
    report: pt.Tensor
    block: pt.Tile
    call: pt.Tile
    patience: pt.Tile  # nanoseconds
    verdicts: pt.thread.Shared

    def meet(self, *, entering: bool = False) -> Any:
        """A barrier among the ranks. Gives whether all has gone well, which is the same in every thread."""
        pt.thread.barrier()
        peer = pt.thread.id() // _APART
        if pt.thread.id() % _APART == 0:
            self.verdicts[peer] = 0
            if peer < len(self.mailboxes):
                self.verdicts[peer] = self._exchange(peer, entering)
        pt.thread.barrier()
        return sum([self.verdicts[each] for each in pt.unroll(range(MOST_RANKS))]) == 0

    def _exchange(self, peer: pt.Tile, entering: bool) -> Any:
        """A rank that has failed once signals no more, so that every other rank fails too."""
        own, failure = self.mailboxes[self.rank], pt.atomic_add(self.failed, 0, 0)
        if failure == 0:
            for other, mailbox in enumerate(self.mailboxes):
                if peer == other:
                    if entering:
                        mailbox[self.block, self.rank, CALL] = self.call
                    pt.atomic_add(mailbox, (self.block, self.rank, FLAG), 1, order="release", scope="system")
            self.epochs[self.block, peer] = epoch = self.epochs[self.block, peer] + 1
            failure, theirs = self._wait(own, peer, epoch), self.call
            if entering and failure == 0:
                theirs = own[self.block, peer, CALL]
                failure = pt.where(theirs == self.call, 0, DISAGREED)
            if failure != 0 and pt.atomic_compare_exchange(self.failed, 0, 0, failure) == 0:
                self.report[1], self.report[2], self.report[3] = peer, self.call, theirs
                pt.thread.fence("system")
                self.report[0] = failure
        return failure

    def _wait(self, own: pt.Tensor, peer: pt.Tile, epoch: pt.Tile) -> Any:
        deadline, failure = pt.thread.clock() + self.patience, pt.zeros((), pt.int32)
        flag = self.block, peer, FLAG
        while failure == 0 and pt.atomic_add(own, flag, 0, order="acquire", scope="system") < epoch:
            failure = pt.where(pt.thread.clock() > deadline, TIMED_OUT, pt.atomic_add(self.failed, 0, 0))
        return failure
