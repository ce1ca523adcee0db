/* XLA's side of one call to a handler, written with XLA's own structs. */
#include <stdio.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

char mock_error[4096];
static void *the_stream;
static int the_ordinal, the_context;

#define FITS(args, name) ((args)->struct_size >= name##_STRUCT_SIZE)

static XLA_FFI_Error *fail(const char *message) {
  return snprintf(mock_error, sizeof mock_error, "%s", message), (XLA_FFI_Error *)mock_error;
}
static XLA_FFI_Error *create(XLA_FFI_Error_Create_Args *args) {
  return fail(FITS(args, XLA_FFI_Error_Create_Args) && args->errc ? args->message : "a bad request for an error");
}
static XLA_FFI_Error *stream(XLA_FFI_Stream_Get_Args *args) {
  if (!FITS(args, XLA_FFI_Stream_Get_Args) || (void *)args->ctx != &the_context || !the_stream) return fail("no stream");
  return args->stream = the_stream, NULL;
}
static XLA_FFI_Error *ordinal(XLA_FFI_DeviceOrdinal_Get_Args *args) {
  if (!FITS(args, XLA_FFI_DeviceOrdinal_Get_Args) || (void *)args->ctx != &the_context) return fail("no ordinal");
  return args->device_ordinal = the_ordinal, NULL;
}

/* Whether the call failed. `addresses` has the operands' and then the results'. */
int mock_call(XLA_FFI_Handler *handler, const char *key, int operands, int results, void **addresses, void *on, int device) {
  XLA_FFI_Api api = {.XLA_FFI_Error_Create = create, .XLA_FFI_Stream_Get = stream, .XLA_FFI_DeviceOrdinal_Get = ordinal};
  XLA_FFI_Buffer buffers[32];
  void *pointers[32];
  for (int i = 0; i < operands + results; ++i) buffers[i] = (XLA_FFI_Buffer){.data = addresses[i]}, pointers[i] = buffers + i;
  XLA_FFI_ByteSpan text = {key, strlen(key)};
  XLA_FFI_AttrType type = XLA_FFI_AttrType_STRING;
  void *attribute = &text;
  XLA_FFI_CallFrame frame = {
      .api = &api,
      .ctx = (void *)&the_context,
      .stage = XLA_FFI_ExecutionStage_EXECUTE,
      .args = {.size = operands, .args = pointers},
      .rets = {.size = results, .rets = pointers + operands},
      .attrs = {.size = 1, .types = &type, .attrs = &attribute},
  };
  the_stream = on, the_ordinal = device;
  return handler(&frame) == (XLA_FFI_Error *)mock_error;
}
