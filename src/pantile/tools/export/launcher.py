"""The C header and launcher of a bundle. They need only the CUDA driver, and compile as C99 or C++11."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pantile.backends.codegen.artifacts import MachineCode, Parameter
from pantile.backends.cuda import maps
from pantile.backends.device import count_programs
from pantile.compiler.instrument import checking
from pantile.ir.names import Names, ascii_name
from pantile.runtime.array import Array, Memory
from pantile.runtime.recorder import Step
from pantile.tools.export.bundle import MANIFEST, Bundle, size_of

_HEADER = """\
/* {name}, for {architecture}. Written by Pantile {version}. */
#ifndef PANTILE_{name}_H
#define PANTILE_{name}_H

#include <cuda.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifdef {upper}_WORKSPACE_BYTES
#error "another export's name differs from {name} only in case"
#endif
#define {upper}_WORKSPACE_BYTES {workspace}ull

typedef struct {{
  CUmodule modules[{slots}];
  CUfunction functions[{slots}];
  unsigned blocks[{slots}];{flag_fields}
}} {name}_kernels;

/* Loads the .cubin files in `directory` into the current context. After a failure nothing stays loaded. */
CUresult {name}_load({name}_kernels *kernels, const char *directory);

/* Queues the call on `stream`, and never waits, so it can be captured in a graph. Tensors are contiguous, do not
   overlap, and start on multiples of 16 bytes. Calls that may run at once each need their own workspace.

{described}
*/
{signature};
{failure_declared}
void {name}_unload({name}_kernels *kernels);

#ifdef __cplusplus
}}
#endif
#endif
"""

_LAUNCHER = """\
/* Written by Pantile {version}. */
#include "{name}.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define TRY(call) do {{ CUresult status = (call); if (status != CUDA_SUCCESS) return status; }} while (0)

static const struct {{
  const char *file, *entry;
  unsigned blocks, threads, shared, cluster;
  int persistent, dependent;
}} steps[] = {{
{table}
  {{0, 0, 0, 0, 0, 0, 0, 0}}
}};

static CUlaunchConfig configure(int step, unsigned blocks, CUlaunchAttribute *attribute) {{
  CUlaunchConfig config;
  memset(&config, 0, sizeof config);
  memset(attribute, 0, sizeof *attribute);
  config.gridDimX = blocks, config.blockDimX = steps[step].threads, config.sharedMemBytes = steps[step].shared;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.attrs = attribute;
  return config;
}}

static CUresult load({name}_kernels *kernels, const char *directory, int step) {{
  char path[4096];
  int resident = 0, multiprocessors = 0, length = snprintf(path, sizeof path, "%s/%s", directory, steps[step].file);
  CUdevice device;
  CUmodule module;
  CUfunction *function = &kernels->functions[step];
  if (length < 0 || length >= (int)sizeof path) return CUDA_ERROR_INVALID_VALUE;
  TRY(cuModuleLoad(&module, path));
  kernels->modules[step] = module, kernels->blocks[step] = steps[step].blocks;
  TRY(cuModuleGetFunction(function, module, steps[step].entry));
  TRY(cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)steps[step].shared));
  if (steps[step].cluster > 8)
    TRY(cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  if (!steps[step].persistent) return CUDA_SUCCESS;

  /* A persistent kernel gets no more blocks than run at once. */
  TRY(cuCtxGetDevice(&device));
  TRY(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
  if (steps[step].cluster > 1) {{
    CUlaunchAttribute cluster;
    CUlaunchConfig config = configure(step, (unsigned)multiprocessors * steps[step].cluster, &cluster);
    config.numAttrs = 1, cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim.x = steps[step].cluster, cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1;
    TRY(cuOccupancyMaxActiveClusters(&resident, *function, &config));
    resident *= (int)steps[step].cluster;
  }} else {{
    int threads = (int)steps[step].threads;
    TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident, *function, threads, steps[step].shared));
    resident *= multiprocessors;
  }}
  if ((unsigned)resident < steps[step].blocks) kernels->blocks[step] = (unsigned)resident;
  return resident ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}}

CUresult {name}_load({name}_kernels *kernels, const char *directory) {{
  CUresult status = CUDA_SUCCESS;
  if (!kernels || !directory) return CUDA_ERROR_INVALID_VALUE;
  memset(kernels, 0, sizeof *kernels);{map_flag}
  for (int step = 0; steps[step].file && status == CUDA_SUCCESS; ++step) status = load(kernels, directory, step);
  if (status != CUDA_SUCCESS) {name}_unload(kernels);
  return status;
}}

void {name}_unload({name}_kernels *kernels) {{
  for (int step = 0; steps[step].file; ++step)
    if (kernels->modules[step]) cuModuleUnload(kernels->modules[step]);{free_flag}
  memset(kernels, 0, sizeof *kernels);
}}

static inline CUresult launch(const {name}_kernels *kernels, CUstream stream, int step, void **parameters) {{
  CUlaunchAttribute early;
  CUlaunchConfig config = configure(step, kernels->blocks[step], &early);
  config.hStream = stream, config.numAttrs = (unsigned)steps[step].dependent;
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  return cuLaunchKernelEx(&config, kernels->functions[step], parameters, 0);
}}

static inline int is_usable(const void *address) {{ return address && (uintptr_t)address % 16 == 0; }}
{failure_defined}
{signature} {{
  const CUdeviceptr at[] = {{{addresses}}};
  if ({unusable}) return CUDA_ERROR_INVALID_VALUE;{test_flag}
  (void)stream, (void)at;
{body}
  return CUDA_SUCCESS;
}}
"""

# What is added to those two where a kernel has a `pt.check`.
_CHECKING = {
    "flag_fields": "\n  void *flag;\n  CUdeviceptr mapped_flag;",
    "failure_declared": """
/* Gives the message of a check that has failed on the GPU, such as of an index out of range, and forgets it; or else
   NULL. It never waits. Until then, {name}_launch queues nothing and gives CUDA_ERROR_ASSERT. */
const char *{name}_failure(const {name}_kernels *kernels);
""",
    "map_flag": """
  TRY(cuMemHostAlloc(&kernels->flag, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP));
  *(uint32_t *)kernels->flag = 0;
  status = cuMemHostGetDevicePointer(&kernels->mapped_flag, kernels->flag, 0);""",
    "free_flag": "\n  if (kernels->flag) cuMemFreeHost(kernels->flag);",
    "failure_defined": """
const char *{name}_failure(const {name}_kernels *kernels) {{
  volatile uint32_t *flag = (volatile uint32_t *)kernels->flag;
  const uint32_t code = *flag;
  if (code) *flag = 0;
{messages}
  return NULL;
}}
""",
    "test_flag": "\n  if (*(volatile uint32_t *)kernels->flag) return CUDA_ERROR_ASSERT;",
}

_TYPES = {"bool": "uint8_t", "float32": "float"}


def files(bundle: Bundle) -> dict[str, bytes]:
    """Every file of the export, by its name."""
    manifest, name = bundle.manifest(), bundle.name
    names = Names()
    pointers = {f"{names.fresh(_stem(x.name))}_": x for x in bundle.arguments}
    declared = [f"{'const ' * (x.role == 'input')}void *{key}" for key, x in pointers.items()]
    needed = [key for key, x in pointers.items() if size_of(x.memory)] + ["workspace"] * bool(bundle.workspace_bytes)
    first = f"const {name}_kernels *kernels", "CUstream stream"
    shared = {
        "name": name,
        "version": manifest["pantile"],
        "signature": f"CUresult {name}_launch({', '.join([*first, *declared, 'void *workspace'])})",
        **_checking(bundle),
    }
    header = _HEADER.format(
        **shared,
        upper=name.upper(),
        architecture=manifest["architecture"],
        workspace=bundle.workspace_bytes,
        slots=max(len(bundle.steps), 1),
        described="\n".join(
            f"   {key}: {x.role}, {x.memory.dtype} {list(x.memory.shape)}" for key, x in pointers.items()
        ),
    )
    launcher = _LAUNCHER.format(
        **shared,
        table="\n".join(map(_row, bundle.images, bundle.steps, bundle.entries)),
        addresses=", ".join(f"(CUdeviceptr)(uintptr_t){key}" for key in [*pointers, "workspace"]),
        unusable=" || ".join(["!kernels", *(f"!is_usable({key})" for key in needed)]),
        body="\n".join(f"  {line}" for line in _body(bundle)),
    )
    texts = {f"{name}.h": header, f"{name}.c": launcher, f"{name}.json": MANIFEST.render(manifest)}
    images = {file: entry.binary.image for file, entry in zip(bundle.images, bundle.entries, strict=True)}
    return {file: text.encode() for file, text in texts.items()} | images


def _stem(name: str) -> str:
    """With one `_` after it, it is no keyword, macro, reserved name or name of the launcher's."""
    stem = re.sub("_+", "_", ascii_name(name)).strip("_")
    return stem if stem[:1].isalpha() else f"n{stem}"


def _checking(bundle: Bundle) -> dict[str, str]:
    checks = {code: op for step in bundle.steps for code, op in checking.reported(step.kernel.program).items()}
    messages = "\n".join(
        f"  if (code == {code}u) return {_string(op.attrs['message'])};" for code, op in checks.items()
    )
    return {key: text.format(name=bundle.name, messages=messages) * bool(checks) for key, text in _CHECKING.items()}


def _string(text: str) -> str:
    escaped = re.sub(rb"[^\w .,:;()=<>+-]", lambda byte: b"\\%03o" % ord(byte[0]), text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _row(file: str, step: Step, entry: MachineCode) -> str:
    launch = entry.launch
    numbers = count_programs(entry, step.sizes), launch.threads, launch.shared_bytes, launch.cluster
    return f'  {{"{file}", "{entry.source.entry}", {_listed([*numbers, launch.persistent, launch.dependent])}}},'


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(str(int(number)) for number in numbers)


def _address(bundle: Bundle, memory: Memory, offset: int = 0) -> str:
    memories = [x.memory for x in bundle.arguments]
    base = len(memories) if memory in bundle.scratch else memories.index(memory)
    return f"at[{base}] + {bundle.scratch.get(memory, 0) + offset * memory.dtype.bytes}ull"


def _body(bundle: Bundle) -> Iterator[str]:
    for memory in [*(x.memory for x in bundle.arguments), *bundle.scratch]:
        if memory.zeroed and size_of(memory):
            yield f"TRY(cuMemsetD8Async({_address(bundle, memory)}, 0, {size_of(memory)}ull, stream));"
    for number, (step, entry) in enumerate(zip(bundle.steps, bundle.entries, strict=True)):
        yield f"{{ /* {ascii_name(entry.name)} */"
        for position, parameter in enumerate(entry.source.parameters):
            yield from (f"  {line}" for line in _define(bundle, step, entry, parameter, f"p{position}"))
        passed = [f"{'&' * (each.kind != 'map')}p{at}" for at, each in enumerate(entry.source.parameters)]
        yield f"  void *parameters[] = {{{', '.join(passed) or 0}}};"
        yield f"  TRY(launch(kernels, stream, {number}, parameters));"
        yield "}"


def _define(bundle: Bundle, step: Step, entry: MachineCode, parameter: Parameter, name: str) -> list[str]:
    """The lines that give a variable a parameter's value."""
    if parameter.name == checking.FLAG:
        return [f"CUdeviceptr {name} = kernels->mapped_flag;"]
    if parameter.kind in ("pointer", "map"):
        x = step.tensors[parameter.name]
        address = _address(bundle, x.memory, x.offset)
        if parameter.kind == "map":
            return _map(name, bundle, entry, parameter, x, address)
        return [f"CUdeviceptr {name} = {address};"]
    if parameter.kind == "stride":
        value = step.tensors[parameter.name].strides[parameter.number]
    else:
        value = (step.sizes if parameter.kind == "size" else step.scalars)[parameter.name]
    kind = _TYPES.get(parameter.dtype.name, f"{parameter.dtype.name}_t")
    return [f"{kind} {name} = ({kind}){_literal(value, parameter.dtype.is_float)}; /* {parameter.kind} */"]


def _literal(value: Any, is_float: bool) -> str:
    if not is_float:
        return f"{int(value) % 2**64}ull"
    return repr(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")


def _map(name: str, bundle: Bundle, entry: MachineCode, parameter: Parameter, x: Array, address: str) -> list[str]:
    spec = entry.launch.tensor_maps[parameter.number]
    sizes, steps, box = spec.geometry(x.shape, x.strides, x.dtype.bytes)
    lists = {"sizes": sizes, "strides": [*steps[1:], 0], "box": box, "skips": spec.element_strides(len(sizes))}
    small = maps.needs_small_class(bundle.target.architecture, spec, x, x.dtype)
    clear = f"((unsigned char *){name})[{maps.LARGE_CLASS_BYTE}] &= {0xFF ^ maps.LARGE_CLASS_MASK:#x};"
    room = [
        f"char {name}_room[2 * sizeof(CUtensorMap)] = {{0}};",
        f"CUtensorMap *{name} = (CUtensorMap *)(((uintptr_t){name}_room + 127) / 128 * 128);",
    ]
    if spec.is_idle(box):
        return room
    return [
        *room,
        *(
            f"const cuuint{64 if key in ('sizes', 'strides') else 32}_t {name}_{key}[] = {{{_listed(numbers)}}};"
            for key, numbers in lists.items()
        ),
        f"TRY(cuTensorMapEncodeTiled({name}, (CUtensorMapDataType){maps.element_type(spec, x.dtype)}, {len(sizes)},",
        f"    (void *)(uintptr_t)({address}), {', '.join(f'{name}_{key}' for key in lists)},",
        f"    CU_TENSOR_MAP_INTERLEAVE_NONE, (CUtensorMapSwizzle){maps.SWIZZLES[spec.swizzle]},",
        "    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));",
        *[f"{clear} /* the small allocation class, since the tensor spans under 128 KiB */"] * small,
    ]
