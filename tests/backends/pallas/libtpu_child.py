"""Compiles with the real TPU compiler. `test_libtpu.py` starts it, in a network namespace of its own.

libtpu asks a cloud metadata server about the machine when it loads, so this refuses to run where there is a network.
It prints a line of JSON for each case: the kernels compiled, why the case is outside the subset, or the error.
"""

import json
import os
import socket
import sys
from functools import partial


def require_isolation():
    interfaces = sorted(name for _, name in socket.if_nameindex())
    if interfaces != ["lo"]:
        sys.exit(f"refusing to load libtpu: the network interfaces are {interfaces}, and not loopback alone")
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit("refusing to load libtpu without TPU_SKIP_MDS_QUERY=1 and JAX_PLATFORMS=cpu")


def programs(which, names, sharding):
    """Gives a title, a jitted function and its arguments' specs, for each case."""
    import jax
    import numpy as np
    from calls import realistic, with_gradients
    from subset_kernels import CALLS

    from pantile.ops._registry import entries

    def call(kernel, scalars, *tensors):
        return kernel(*tensors, *scalars)

    for title, (kernel, arguments) in CALLS.items() if which == "kernels" else ():
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments if np.ndim(x)]
        yield title, jax.jit(partial(call, kernel, arguments[len(specs) :])), specs
    for entry in entries(names) if names else ():
        for case in realistic(entry) if which == "realistic" else entry.cases:
            function, specs = with_gradients(entry, case, sharding)
            yield f"{entry.name}, {case.name} {case.dtype}", function, [specs]


def compile_all(name, which, *names):
    import jax
    from jax.experimental import topologies

    from pantile import targets
    from pantile.frameworks.jax import tpu
    from pantile.tpu import OutsideSubset

    target = targets.find(name)
    device = topologies.get_topology_desc(f"{target.architecture}:2x2", "tpu").devices[0]
    tpu._local_target = partial(tpu.target_of, device)  # the device is described, and not attached
    assert tpu._local_target() is target
    for title, function, specs in programs(which, names, jax.sharding.SingleDeviceSharding(device)):
        try:
            text = function.lower(*specs).compile().as_text()
            report = {"kernels": text.count('custom_call_target="tpu_custom_call"')}
        except OutsideSubset as error:
            report = {"outside": error.message}
        except Exception as error:
            report = {"error": f"{type(error).__name__}: {error}"[:1000]}
        print(json.dumps({"case": title, **report}), flush=True)


def main(*arguments):
    require_isolation()
    compile_all(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
