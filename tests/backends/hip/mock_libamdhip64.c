/* A HIP runtime with two devices that runs nothing, and records what it is asked as lines of JSON.
   Built with -DWITH_HEADER, every definition is checked against AMD's prototypes and uses AMD's struct. */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef WITH_HEADER
#include <hip/hip_runtime_api.h>
#else
typedef int hipError_t, hipStreamCaptureMode, hipStreamCaptureStatus;
typedef void *hipModule_t, *hipFunction_t, *hipStream_t;
typedef struct {
  char name[256], a[32];
  size_t totalGlobalMem;
  int b[23], multiProcessorCount, c[56], l2CacheSize, d[135];
  char gcnArchName[256], e[56];
} hipDeviceProp_tR0600;
enum { hipStreamCaptureModeRelaxed = 2 };
#endif

#define HIGH 0x7f0000000000ul /* handles do not fit in an int */
#define WORD(x) ((unsigned long)(x))

char mock_log[1 << 16], mock_memory[4096], mock_chip[32] = "gfx906"; /* of the second device */
int mock_capturing, mock_failure, mock_parameters, mock_blocks, mock_devices, mock_last;
static size_t used;
static __thread int current, capture_mode;

static void say(const char *format, ...) {
  va_list list;
  va_start(list, format);
  used += vsnprintf(mock_log + used, sizeof mock_log - used, format, list);
  va_end(list);
}
static void begin(const char *call) {
  say("{\"call\": \"%s\", \"device\": %d, \"relaxed\": %d", call, current, capture_mode == hipStreamCaptureModeRelaxed);
}
static hipError_t end(void) { return say("}\n"), mock_last = mock_failure; }
void mock_forget(void) { mock_log[used = 0] = 0; }

hipError_t hipInit(unsigned flags) { return mock_devices ? 0 : 100; }
const char *hipGetErrorName(hipError_t status) { return "hipErrorMock"; }
const char *hipGetErrorString(hipError_t status) { return "it was told to fail"; }
hipError_t hipGetLastError(void) {
  int last = mock_last;
  return mock_last = 0, last;
}
hipError_t hipGetDeviceCount(int *count) { return *count = mock_devices, 0; }
hipError_t hipGetDevice(int *index) { return *index = current, 0; }
hipError_t hipSetDevice(int index) { return current = index, 0; }
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *facts, int index) {
  memset(facts, 0xff, sizeof *facts);
  sprintf(facts->name, "Mock %d", index), strcpy(facts->gcnArchName, index ? mock_chip : "gfx942:sramecc+:xnack-");
  facts->totalGlobalMem = 192ul << 30, facts->multiProcessorCount = 228, facts->l2CacheSize = 4 << 20;
  return 0;
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  int old = capture_mode;
  return capture_mode = *mode, *mode = old, 0;
}
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  return begin("load"), say(", \"image\": \"%s\"", (const char *)image), *module = (hipModule_t)(HIGH + 8), end();
}
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  return *function = (hipFunction_t)(HIGH + 16), WORD(module) == HIGH + 8 && (!strcmp(name, "entry") || strstr(name, "_kernel")) ? 0 : 500;
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *count, hipFunction_t f, int threads, size_t shared) {
  return begin("occupancy"), say(", \"threads\": %d, \"shared\": %zu", threads, shared), *count = mock_blocks, end();
}
hipError_t hipMemcpyDtoDAsync(void *to, void *source, size_t count, hipStream_t stream) {
  begin("copy");
  say(", \"to\": %lu, \"source\": %lu, \"count\": %zu, \"stream\": %lu", WORD(to), WORD(source), count, WORD(stream));
  return end();
}
hipError_t hipMemsetAsync(void *address, int value, size_t count, hipStream_t stream) {
  begin("memset");
  say(", \"address\": %lu, \"value\": %d, \"count\": %zu, \"stream\": %lu", WORD(address), value, count, WORD(stream));
  return end();
}
hipError_t hipMalloc(void **address, size_t count) {
  return begin("allocate"), say(", \"count\": %zu", count), *address = (void *)(HIGH + 4096), end();
}
unsigned mock_pinned;
hipError_t hipHostMalloc(void **address, size_t count, unsigned flags) {
  mock_pinned = 0xa5a5a5a5, *address = &mock_pinned;
#ifdef WITH_HEADER
  if (flags != (hipHostMallocMapped | hipHostMallocCoherent)) return 1;
#endif
  return begin("pin"), say(", \"count\": %zu, \"flags\": %u", count, flags), end();
}
hipError_t hipHostGetDevicePointer(void **mapped, void *address, unsigned flags) {
  return *mapped = (void *)(HIGH + 8192), address == &mock_pinned && !flags ? 0 : 1;
}
hipError_t hipMemcpyDtoHAsync(void *to, void *source, size_t count, hipStream_t stream) {
  memcpy(to, mock_memory + (WORD(source) - HIGH - 4096), count);
  return begin("read"), say(", \"count\": %zu, \"stream\": %lu", count, WORD(stream)), end();
}
hipError_t hipStreamSynchronize(hipStream_t stream) { return begin("wait"), say(", \"stream\": %lu", WORD(stream)), end(); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) { return *status = mock_capturing, 0; }
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void **parameters, void **extra) {
  if (WORD(function) != HIGH + 16 || extra) return 400;
  begin("launch"), say(", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u]", gx, gy, gz, bx, by, bz);
  say(", \"shared\": %u, \"stream\": %lu, \"parameters\": [", shared, WORD(stream));
  for (int i = 0; i < mock_parameters; ++i) say("%s%lu", i ? ", " : "", *(uint64_t *)parameters[i]);
  return say("]"), end();
}
