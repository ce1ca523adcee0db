/* A CUDA driver with two devices that runs nothing, and records what it is asked as lines of JSON.
   Built with -DWITH_HEADER, every definition is checked against NVIDIA's prototypes and uses NVIDIA's structs. */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef WITH_HEADER
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUstreamCaptureMode, CUtensorMapDataType;
typedef int CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill, CUstreamCaptureStatus;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
typedef uint64_t CUdeviceptr, cuuint64_t;
typedef uint32_t cuuint32_t;
typedef struct { uint64_t opaque[16]; } CUtensorMap;
typedef struct { int id, pad; union { char pad[64]; struct { unsigned x, y, z; } clusterDim; } value; } CUlaunchAttribute;
typedef struct {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  CUstream hStream;
  CUlaunchAttribute *attrs;
  unsigned numAttrs;
} CUlaunchConfig;
#endif

#define HIGH 0x7f0000000000ul /* handles do not fit in an int */
#define WORD(x) ((unsigned long)(x))

char mock_log[1 << 20], mock_memory[4096];
int mock_maps; /* a bit for each parameter that is a tensor map */
int mock_capturing, mock_failure, mock_parameters, mock_delay, mock_blocks = 2, mock_devices = 2, mock_chip = 61;
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread unsigned long stack[16];
static __thread int depth, capture_mode;

static void say(const char *format, ...) {
  va_list list;
  va_start(list, format);
  used += vsnprintf(mock_log + used, sizeof mock_log - used, format, list);
  va_end(list);
}
static void begin(const char *call) {
  pthread_mutex_lock(&lock);
  say("{\"call\": \"%s\", \"device\": %ld, \"mode\": %d", call, depth ? (long)(stack[depth] - HIGH) : -1l, capture_mode);
}
static CUresult end(void) {
  say("}\n");
  pthread_mutex_unlock(&lock);
  return depth ? mock_failure : 201;
}
static void list(const char *name, const void *items, int count, int wide) {
  say(", \"%s\": [", name);
  for (int i = 0; i < count; ++i)
    say("%s%lu", i ? ", " : "", wide ? ((const uint64_t *)items)[i] : ((const uint32_t *)items)[i]);
  say("]");
}
static void configuration(const CUlaunchConfig *c) {
  list("grid", &c->gridDimX, 3, 0), list("block", &c->blockDimX, 3, 0);
  say(", \"shared\": %u, \"stream\": %lu, \"attributes\": {", c->sharedMemBytes, WORD(c->hStream));
  for (unsigned i = 0; i < c->numAttrs; ++i) {
    const CUlaunchAttribute *a = c->attrs + i;
    say("%s\"%d\": [%u, %u, %u]", i ? ", " : "", a->id, a->value.clusterDim.x, a->value.clusterDim.y, a->value.clusterDim.z);
  }
  say("}");
}
void mock_forget(void) { mock_log[used = 0] = 0; }

CUresult cuInit(unsigned flags) { return mock_devices ? 0 : 100; }
CUresult cuGetErrorName(CUresult status, const char **text) { return *text = "CUDA_ERROR_MOCK", 0; }
CUresult cuGetErrorString(CUresult status, const char **text) { return *text = "it was told to fail", 0; }
CUresult cuDeviceGetCount(int *count) { return *count = mock_devices, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { return snprintf(name, room, "Mock %d", device), 0; }
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) { return *bytes = 80ul << 30, 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  int chip = device ? mock_chip : 90;
  *value = name == 16 ? 114 : name == 38 ? 50 << 20 : name == 97 ? 80 << 10 : name == 75 ? chip / 10 : chip % 10;
  return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)(HIGH + device), 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)stack[depth], 0; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { return stack[++depth] = WORD(context), 0; }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { return *context = (CUcontext)stack[depth--], 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  int old = capture_mode;
  return capture_mode = *mode, *mode = old, 0;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return begin("load"), say(", \"image\": \"%.5s\"", (const char *)image), *module = (CUmodule)(HIGH + 8), end();
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  int known = !strcmp(name, "entry") || strstr(name, "_kernel");
  return *function = (CUfunction)(HIGH + 16), WORD(module) == HIGH + 8 && known ? 0 : 500;
}
CUresult cuModuleLoad(CUmodule *module, const char *path) { return *module = (CUmodule)(HIGH + 8), access(path, R_OK) ? 301 : 0; }
CUresult cuModuleUnload(CUmodule module) { return WORD(module) == HIGH + 8 ? 0 : 400; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = (CUdevice)(stack[depth] - HIGH), depth ? 0 : 201; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  return begin("attribute"), say(", \"name\": %d, \"value\": %d", name, value), end();
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction function, int threads, size_t shared) {
  return begin("occupancy"), say(", \"threads\": %d, \"shared\": %zu", threads, shared), *count = mock_blocks, end();
}
CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
  return begin("clusters"), configuration(config), *count = 25 * mock_blocks, end();
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr source, size_t count, CUstream stream) {
  begin("copy");
  say(", \"to\": %lu, \"source\": %lu, \"count\": %zu, \"stream\": %lu", WORD(to), WORD(source), count, WORD(stream));
  return end();
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  begin("memset");
  say(", \"address\": %lu, \"value\": %d, \"count\": %zu, \"stream\": %lu", WORD(address), value, count, WORD(stream));
  return end();
}
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t count) {
  return begin("allocate"), say(", \"count\": %zu", count), *address = HIGH + 4096, end();
}
unsigned mock_pinned;
CUresult cuMemHostAlloc(void **address, size_t count, unsigned flags) {
  mock_pinned = 0xa5a5a5a5, *address = &mock_pinned;
  return begin("pin"), say(", \"count\": %zu, \"flags\": %u", count, flags), end();
}
CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *mapped, void *address, unsigned flags) {
  return *mapped = HIGH + 8192, address == &mock_pinned && !flags && depth ? 0 : 1;
}
CUresult cuMemFreeHost(void *address) { return begin("unpin"), end(); }
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr source, size_t count, CUstream stream) {
  memcpy(to, mock_memory + (source - HIGH - 4096), count);
  return begin("read"), say(", \"count\": %zu, \"stream\": %lu", count, WORD(stream)), end();
}
CUresult cuStreamSynchronize(CUstream stream) { return begin("wait"), say(", \"stream\": %lu", WORD(stream)), end(); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = mock_capturing, depth ? 0 : 201; }
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (WORD(map) % 64 || WORD(address) % 16) return 1;
  memset(map, 0xff, sizeof *map), map->opaque[0] = WORD(address);
  begin("encode"), say(", \"type\": %d, \"manner\": [%d, %d, %d, %d]", type, interleave, swizzle, promotion, fill);
  list("sizes", sizes, rank, 1), list("strides", strides, rank - 1, 1), list("box", box, rank, 0), list("steps", steps, rank, 0);
  return end();
}
CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
  if (WORD(address) % 16) return 1;
  map->opaque[0] = WORD(address), map->opaque[1] = ~0ul; /* nothing promises that it keeps the allocation class */
  return begin("replace"), end();
}
#ifdef WITH_CLASSES
CUresult cuTensorMapSetAllocationClass(CUtensorMap *map, int wanted, int *got) {
  return begin("class"), say(", \"wanted\": %d", wanted), end();
}
#endif
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  uint64_t firsts[64], seconds[64];
  int maps = 0;
  if (WORD(function) != HIGH + 16 || extra) return 400;
  if (mock_delay) usleep(mock_delay);
  for (int i = 0; i < mock_parameters; ++i) memcpy(firsts + i, parameters[i], 8);
  for (int i = 0; mock_maps >> i; ++i)
    if (mock_maps >> i & 1) memcpy(seconds + maps++, (char *)parameters[i] + 8, 8);
  begin("launch"), configuration(config), list("parameters", firsts, mock_parameters, 1), list("maps", seconds, maps, 1);
  return end();
}
