/* A hiprtc that acts as current ROCm's does with no headers installed: without its own header, it needs -nogpuinc. */
#include <string.h>

static const char *said = "";

const char *hiprtcGetErrorString(int status) { return "HIPRTC_ERROR_COMPILATION"; }
int hiprtcCreateProgram(void **program, const char *text, const char *name, int count, void *headers, void *names) { return 0; }
int hiprtcDestroyProgram(void **program) { return 0; }
int hiprtcCompileProgram(void *program, int count, const char **options) {
  int bare = 0, includes = 1;
  for (int i = 0; i < count; ++i)
    bare |= !strcmp(options[i], "--hiprtc-no-builtin-header"), includes &= !!strcmp(options[i], "-nogpuinc");
  said = bare && includes ? "'cmath' file not found" : "";
  return *said ? 6 : 0;
}
int hiprtcGetProgramLogSize(void *program, size_t *size) { return *size = strlen(said), 0; }
int hiprtcGetProgramLog(void *program, char *log) { return strcpy(log, said), 0; }
int hiprtcGetCodeSize(void *program, size_t *size) { return *size = 4, 0; }
int hiprtcGetCode(void *program, char *code) { return memcpy(code, "code", 4), 0; }
