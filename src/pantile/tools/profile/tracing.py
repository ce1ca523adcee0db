"""The timeline of launches that were found earlier, each made once more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from pantile import simulator
from pantile.ir.program import Arguments
from pantile.profiling import timeline
from pantile.runtime import frameworks, plans
from pantile.runtime.inspection import intercept
from pantile.runtime.recorder import Plan, Step
from pantile.runtime.replay import Launching
from pantile.simulator.costs import Costs
from pantile.tools.profile.by_line import PATIENCE
from pantile.tools.profile.launches import Launch

_SIMULATED_BLOCKS = 2


def on_gpu(launches: Sequence[Launch], device: str) -> timeline.Timeline:
    from pantile.tools.profile.timing import Alone, why_not_alone

    notes = []
    with timeline.record(launches=len(launches)) as recorded:
        for launch in launches:
            if reason := why_not_alone(launch):
                notes.append(f"{launch.kernel.name} is left out: {reason}.")
                continue
            alone = Alone(launch, device)
            assert plans.interceptor is not None
            replay = plans.interceptor(alone.variant.plan, alone.place)
            replay(alone.rooms, [room.data_ptr() for room in alone.rooms], ())
    recorded.notes += notes
    return recorded


def simulated(launches: Sequence[Launch]) -> timeline.Timeline:
    """Only the blocks that record are run, so a launch may have any size."""
    notes = []

    def first_blocks(launching: Launching) -> None:
        step = launching.step
        program, target = step.kernel.lowered_program, step.kernel.target
        assert program.launch is not None and target is not None
        given = Arguments({name: launching.tensor(name) for name in step.tensors}, step.sizes, launching.scalars)
        clusters = range(-(-min(_SIMULATED_BLOCKS, program.blocks(step.sizes)) // program.launch.cluster))
        try:
            if not simulator.sample(program, target, given, defaultdict(Costs), PATIENCE, clusters)[1]:
                notes.append(f"{program.name} is too long to simulate to its end.")
        except simulator.SimulationError as error:
            notes.append(f"The simulator stopped: {str(error).splitlines()[0]}")

    with intercept(first_blocks), timeline.record(blocks=_SIMULATED_BLOCKS, launches=len(launches)) as recorded:
        for launch in launches:
            tensors = [*launch.arguments().tensors.values()]
            arrays = {name: launch.whole(name, position) for position, name in enumerate(launch.step.tensors)}
            written = {x.memory for name, x in arrays.items() if launch.kernel.program.tensors[name].writable}
            steps = [Step(launch.kernel, arrays, launch.step.sizes, launch.scalars)]
            place = frameworks.common("profile", [*arrays], tensors).place(None, "profile")
            assert plans.interceptor is not None
            replay = plans.interceptor(Plan(launch.kernel.target, steps=steps, written=written), place)
            replay(tensors, [*map(place.address, tensors)], ())
    recorded.notes += notes
    return recorded
