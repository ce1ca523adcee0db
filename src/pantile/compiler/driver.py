"""The list of passes: from a traced kernel to its scheduled IR, and from there to the thread level."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pantile.compiler import allocation
from pantile.compiler.instrument import checking
from pantile.compiler.layout import along, assignment, coalescing, conversions
from pantile.compiler.lower import contraction, kernels, load_runs, pairing, products, strips
from pantile.compiler.mma import batched, compensation, hoisting, lookahead, operands, selection, slices, tf32, waits
from pantile.compiler.options import Options
from pantile.compiler.pipeline import (
    cp_async,
    double_buffering,
    early_reads,
    edges,
    epilogue,
    overlap,
    ping_pong,
    prefetch,
    producer,
    rings,
    roles,
    stores,
    writer,
)
from pantile.compiler.split import cluster, shards
from pantile.compiler.tile import (
    accumulation,
    approximation,
    atomics,
    batches,
    block_scales,
    deferral,
    exponents,
    float4,
    interleaving,
    load_order,
    masks,
    peeling,
    predication,
    recomputation,
    redundancy,
    skipping,
    slice_lengths,
    sorts,
    swap_operands,
    taps,
    thread_softmax,
    widening,
)
from pantile.ir.program import Program
from pantile.ir.rewrite import clone
from pantile.ir.schedule import Schedule
from pantile.ir.scheduled.verifier import verify
from pantile.targets import Feature, Target

Pass = Callable[[Program, Options], bool]
"""Rewrites a program in place, and says whether it changed anything."""


PASSES: tuple[Pass, ...] = (
    redundancy.merge_loads,
    block_scales.apply_block_scales,
    float4.widen_float4,
    accumulation.accumulate_in_dots,
    peeling.peel_rows,
    edges.mark_unused_padding,
    masks.insert_masks,
    slice_lengths.settle_slice_lengths,
    interleaving.interleave_stores,
    redundancy.hoist_invariants,
    sorts.fit_sorts,
    batches.flatten_batches,
    widening.widen_operands,
    overlap.overlap_dots,
    swap_operands.swap_operands,
    selection.select_instructions,
    batched.select_batched_instructions,
    exponents.fold_exponents,
    skipping.skip_masks,
    approximation.approximate_functions,
    shards.shard_tiles,
    recomputation.recompute_tiles,
    overlap.overlap_operands,
    atomics.plan_atomics,
    rings.choose_tma_rings,
    cp_async.choose_cp_async_rings,
    prefetch.prefetch_to_registers,
    tf32.round_to_tf32,
    taps.mark_taps,
    load_order.group_loads,
    assignment.assign_layouts,
    thread_softmax.keep_softmax_in_threads,
    deferral.defer_reductions,
    operands.place_operands,
    batched.place_batched_operands,
    compensation.expand_float32_dots,
    along.plan_axis_ops,
    predication.predicate_neutral_operands,
    roles.create_roles,
    producer.specialise_warps,
    hoisting.hoist_operand_reads,
    cp_async.pipeline_cp_async,
    conversions.insert_conversions,
    waits.insert_mma_waits,
    lookahead.wait_ahead,
    early_reads.read_early,
    ping_pong.insert_ping_pong,
    slices.slice_dots,
    atomics.open_windows,
    cluster.exchange_partials,
    coalescing.coalesce_accesses,
    epilogue.prefetch_epilogues,
    double_buffering.double_buffer_operands,
    stores.stage_stores,
    writer.add_writer,
    allocation.allocate_shared_memory,
)


def stages(traced: Program, schedule: Schedule, target: Target) -> Iterator[tuple[Pass, Program]]:
    """Runs the passes on a copy of a tile program. Each that changes it is verified, and given with that copy."""
    if schedule.split:  # it comes first, and may make several programs. These are the passes of the main one.
        from pantile.compiler.split.launches import launches

        traced, schedule = next(launches(traced, schedule, target))
    options, program = Options(schedule, target), clone(checking.for_chips(traced))
    options.check(program)
    for each in PASSES:
        if each(program, options):
            verify(program)
            yield each, program


def schedule(traced: Program, schedule: Schedule, target: Target) -> Program:
    """The scheduled IR, whether or not it fits. A kernel written at the thread level gets only its launch."""
    if traced.level == "thread":
        return kernels.launch_thread_kernel(checking.for_chips(traced), schedule, target)
    *_, (_, program) = stages(traced, schedule, target)
    return program


def lower(scheduled: Program, target: Target) -> Program:
    """The thread IR, which the emitters and the simulator take."""
    allocation.check_fit(scheduled, target)
    lowered = clone(scheduled) if scheduled.level == "thread" else kernels.lower_kernel(scheduled, target)
    if target.has(Feature.PAIRED_ARITHMETIC):
        pairing.apply(lowered)
    products.apply(lowered)
    contraction.apply(lowered)
    if scheduled.level != "thread" and not any(op.name.endswith("dot") for op in scheduled.body.walk()):
        strips.apply(lowered)  # beside a dot, its accumulators and not these temporaries decide the occupancy
        load_runs.apply(lowered, tight=any(op.name == "cluster_reduce" for op in scheduled.body.walk()))
    return lowered
