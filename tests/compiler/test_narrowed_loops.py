"""A loop that stops where a tile does has whole steps, which TMA can load from a tensor of any rank."""

import numpy as np
import pytest

import pantile as pt


@pt.kernel("b t h d, b t h d -> b t h d: float32")
def up_to_own_tile(q, k, out, *, by, short):
    b, h = pt.index("b h")
    m = pt.tile("t")
    acc = pt.zeros((m, "d"), pt.float32)
    for n in pt.steps(pt.span("t").narrow(stop=m.stop + short if short else m.stop), size=by):
        scores = pt.where(m.index[:, None] >= n.index, q[b, m, h, :] @ k[b, n, h, :].T, 0)
        acc += scores.astype(k.dtype) @ k[b, n, h, :]
    out[b, m, h, :] = acc


@pytest.mark.parametrize(("by", "short", "is_whole"), [(64, 0, True), (32, 0, True), (48, 0, False), (64, 5, False)])
def test_steps_are_whole_only_if_the_stop_is_a_multiple_of_them(by, short, is_whole):
    q, k = np.random.default_rng(0).integers(-1, 2, (2, 2, 100, 2, 16)).astype(np.float16)
    kernel = up_to_own_tile.using(pt.Schedule(tile={"t": 64}, warps=4, stages=2))
    notes = kernel.compile(q, k, by=by, short=short, target="sm_90a").notes
    assert any("k is loaded through registers" in note for note in notes) != is_whole
    with pt.simulate("sm_90a"):
        out = kernel(q, k, by=by, short=short)
    scores = np.tril(np.einsum("bmhd,bnhd->bhmn", q, k, dtype=np.float32))
    np.testing.assert_array_equal(out, np.einsum("bhmn,bnhd->bmhd", scores, k))
