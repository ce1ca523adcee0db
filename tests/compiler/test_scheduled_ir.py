"""The scheduled IR's verifier, its text, its footprint, and roles beyond the two that the templates make."""

from dataclasses import replace

import numpy as np
import pytest
from tests.compiler.kernels import HEADS, SQUARES, gemm, integers, named, spec, specialised, two_dots

import pantile as pt
from pantile import simulator
from pantile.compiler import allocation, driver
from pantile.compiler.options import Options
from pantile.compiler.pipeline import roles
from pantile.ir import verifier
from pantile.ir.core import Op
from pantile.ir.program import Arguments
from pantile.ir.rewrite import blocks, clone, clone_block
from pantile.ir.scheduled import Role
from pantile.ir.scheduled.verifier import verify

TILE = {"m": 128, "n": 256, "k": 64}


def attention():
    compiled = specialised(two_dots, HEADS, tile={"m": 128, "n": 64}, warps=8, stages=2, turns=True)
    return clone(compiled.scheduled_program)


def place(program, op):
    block = next(block for block in blocks(program.body) if op in block.ops)
    return block.ops, block.ops.index(op)


def without(name, number=0):
    def damage(program):
        ops, at = place(program, named(program, name)[number])
        del ops[at]

    return damage


def release_before_the_wait(program):
    ops, at = place(program, named(program, "release")[0])
    ops[at - 1 : at + 1] = ops[at], ops[at - 1]


def use_a_result_in_flight(program):
    named(program, "cast")[0].operands = named(program, "async_dot")[0].results


def change_a_layout(program):
    result = named(program, "cast")[0].result
    result.type = replace(result.type, layout=result.type.layout.transpose((0, 1)).reshape((64, 128)).transpose((1, 0)))


def give_the_producer_a_tile(program):
    zeros = clone_block(replace(program.body, ops=[named(program, "broadcast")[0]]), {}).ops[0]
    zeros.operands[0] = next(op for op in named(program.body.ops[0].blocks[1], "constant")).result
    place(program, named(program, "acquire")[0])[0].append(zeros)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("wait", 1), "reads a slot that it does not hold"),
        (without("release"), "never gives its slot back"),
        (without("acquire"), "fills a slot that it has not acquired"),
        (without("pass_turn", 1), "while it has the turn"),
        (without("take_turn"), "does not alternate"),
        (release_before_the_wait, "gives back a slot that may be in use"),
        (use_a_result_in_flight, "in flight"),
        (lambda program: named(program, "dot_wait")[0].attrs.update(pending=1), "leaves pending"),
        (change_a_layout, "in the wrong layout"),
        (give_the_producer_a_tile, "more threads than its role has"),
        (lambda program: named(program, "wait")[0].attrs.update(ring="k"), "cannot have ring='k'"),
        (lambda program: named(program, "dot_wait")[0].attrs.update(extra=1), "cannot have extra=1"),
        (lambda program: program.body.ops[0].attrs.update(roles=(Role("a", 0, 256), Role("b", 288, 32))), "follow"),
    ],
)
def test_the_verifier_finds_damage(damage, message):
    verify(program := attention())
    damage(program)
    with pytest.raises(pt.CompileError, match=message):
        verify(program)


def test_a_pass_that_leaves_damage_is_caught_at_once(monkeypatch):
    def careless(program, options):
        program.body.ops.append(Op("wgmma_wait", [], {"pending": 0, "buffers": ()}))
        return True

    monkeypatch.setattr(driver, "PASSES", (careless, lambda *_: pytest.fail("the next pass ran")))
    with pytest.raises(pt.CompileError, match="wgmma_wait does not belong at this level"):
        _ = specialised(gemm, SQUARES, tile=TILE, stages=2, group=3).scheduled


def test_a_third_role_needs_no_new_lowering():
    """Each ring gets a producer of its own."""
    compiled = specialised(gemm, SQUARES, tile={"m": 64, "n": 64, "k": 64}, warps=4, stages=2, persistent=True)
    program = driver.schedule(compiled.program, compiled.schedule, compiled.target)
    first = program.body.ops[0].blocks[1].ops[0].blocks[0]
    second = clone_block(first, {})
    for body, name in ((first, "b"), (second, "a")):
        for block in blocks(body):
            block.ops = [op for op in block.ops if "ring" not in op.attrs or op.attrs["ring"].name != name]
    roles.add_role(program, Role("second producer", 160, 32, elected=True), second)
    allocation.allocate_shared_memory(program, Options(compiled.schedule, compiled.target))
    verify(program)
    verifier.verify(lowered := driver.lower(program, compiled.target))
    a, b, c = integers(200, 256), integers(256, 136, seed=1), integers(200, 136)
    simulator.run(lowered, compiled.target, Arguments({"a": a, "b": b, "c": c}, {"m": 200, "k": 256, "n": 136}, {}))
    assert lowered.launch.threads == 192
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(c.dtype))


def test_the_text_shows_roles_rings_layouts_and_axis_names():
    text = specialised(gemm, SQUARES, tile=TILE, warps=8, stages=3, cluster={"m": 2}).scheduled
    for part in (
        "consumer(threads 0..255, 232 registers):",
        "producer(threads 256..383, one elected, 40 registers):",
        "multicast to 2 blocks",
        "float32[m: 128, n: 256] #layout0 = async_dot(",
        "mma=wgmma.m64n256k16 on 2 x 1",
    ):
        assert part in text


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_120", "gfx942"])
def test_a_footprint_is_what_the_launch_takes(target):
    two, three = (specialised(gemm, SQUARES, target, tile={**TILE, "k": 32}, warps=8, stages=n) for n in (2, 3))
    footprint, launch = three.footprint, three.lowered_program.launch
    assert (footprint.threads, footprint.shared_bytes + footprint.staging_bytes) == (
        launch.threads,
        launch.shared_bytes,
    )
    assert footprint.stage_bytes == {"gfx942": 0, "sm_80": 24576}.get(target, 24576 + 32)
    assert footprint.staging_bytes == 128 * 256 * 2 * (target == "sm_90a")
    assert footprint.registers >= 128 * 256 // (8 * three.target.warp_size)
    assert footprint.blocks == 1 + (target == "gfx942")
    if target == "sm_90a":
        assert footprint.shared_bytes == two.footprint.shared_bytes + footprint.stage_bytes
        assert footprint.registers == 128


def test_a_schedule_that_does_not_fit_has_a_footprint_and_a_clear_error():
    compiled = specialised(gemm, SQUARES, tile=TILE, warps=8, stages=5)
    assert compiled.footprint.blocks == 0 and compiled.footprint.shared_bytes == 5 * (49152 + 32) + 16
    with pytest.raises(pt.CompileError, match=r"needs 245936 bytes of shared memory .*\(b_ring 163840, a_ring 81920"):
        _ = compiled.lowered


def test_a_store_is_left_uncoalesced_where_the_scratch_would_not_fit():
    compiled = specialised(gemm, SQUARES, "sm_120", tile=TILE, warps=8, stages=2)
    assert not named(compiled.scheduled_program, "convert_layout") and compiled.footprint.blocks == 1


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_kernel_that_writes_nothing_keeps_its_role(target):
    @pt.kernel("m ->")
    def idle(x):
        pt.tile("m")

    with pt.simulate(target):
        idle(integers(300))
    assert "consumer(threads 0.." in specialised(idle, [spec(300)], target).scheduled
