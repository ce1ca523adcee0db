"""Records the machine code of every benchmark case, or compares it with a record. It needs no GPU.

python tools/machine_code.py record FOLDER [--targets sm_90a,sm_80,gfx942] [--operators linear,attention]
python tools/machine_code.py compare FOLDER [the same options]

`compare` compiles only the kernels whose C++ differs in more than names and comments. It exits with 1 if any differs.
"""

import argparse
import functools
import hashlib
import json
import re
import struct
import sys
from pathlib import Path

import pantile as pt
from pantile import targets
from pantile.ops._registry import entries
from pantile.runtime.compiled import machine_code
from pantile.runtime.kernel import stand_in
from pantile.runtime.recorder import record
from pantile.testing.data import dense_strides


def source_digest(text):
    """Numbers the variables in order of appearance."""
    text, names = re.sub(r"\s*//.*", "", text), {}
    text = re.sub(
        r"\b\w+_(?:\d+|kernel|data|size|stride\d)\b", lambda x: names.setdefault(x[0], f"v{len(names)}"), text
    )
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:16]


def code_digest(image):
    """Of the executable sections of an ELF file."""
    (start,), (size, count) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<HH", image, 58)
    sections = [struct.unpack_from("<QQQQ", image, start + i * size + 8) for i in range(count)]
    code = b"".join(image[at : at + length] for flags, _, at, length in sections if flags & 4)
    return hashlib.sha256(code).hexdigest()[:16]


@functools.cache
def describe(kernel):
    binary = machine_code(kernel).binary
    return {
        "name": kernel.name,
        "schedule": repr(kernel.schedule),
        "source": source_digest(kernel.source),
        "code": code_digest(binary.image),
        "registers": binary.resources.registers,
        "shared": binary.resources.shared_bytes,
        "spill": binary.resources.spill_bytes,
    }


def cases(target, operators):
    """Each benchmark's name, and the kernels that it launches."""
    for entry in entries(operators):
        for benchmark in entry.benchmarks:

            def call(_, entry=entry, case=benchmark.case):
                specs = {
                    name: pt.TensorSpec(x.shape, x.dtype or case.dtype, dense_strides(x.shape, x.order))
                    for name, x in case.specs.items()
                }
                entry.function(**{name: stand_in("", name, x) for name, x in specs.items()}, **case.options)
                return []

            plan = record(call, [], targets.find(target), benchmark.backward)
            yield f"{entry.name} | {benchmark.name}", [step.kernel for step in plan.steps]


def differences(before, kernels):
    if len(before) != len(kernels):
        yield f"{[old['name'] for old in before]} -> {[kernel.name for kernel in kernels]}"
        return
    for old, kernel in zip(before, kernels):
        new = {"schedule": repr(kernel.schedule), "shared": kernel.lowered_program.launch.shared_bytes}
        new = new if source_digest(kernel.source) == old["source"] else describe(kernel)
        changed = [key for key in new if key not in ("name", "source") and new[key] != old[key]]
        if changed:
            yield f"{kernel.name}: " + "; ".join(f"{key} {old[key]} -> {new[key]}" for key in changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", default="sm_90a,sm_80,gfx942")
    parser.add_argument("--operators", type=lambda text: text.split(","))
    options, failed = parser.parse_args(), False
    for target in options.targets.split(","):
        path = options.folder / f"{target}.json"
        if options.action == "record":
            found = {name: list(map(describe, kernels)) for name, kernels in cases(target, options.operators)}
            options.folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(found, indent=1))
            continue
        recorded, same = json.loads(path.read_text()), []
        for name, kernels in cases(target, options.operators):
            lines = list(differences(recorded.get(name, []), kernels))
            same.append(not lines)
            for line in lines:
                print(f"{target} | {name} | {line}", flush=True)
        print(f"{target}: {sum(same)} of {len(same)} cases have the same machine code", flush=True)
        failed |= not all(same)
    return failed


if __name__ == "__main__":
    sys.exit(main())
