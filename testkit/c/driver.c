#include <dlfcn.h>

#include "testkit.h"

void enter_context(void) {
  void *context;
  CU(cuInit(0));
  CU(cuDevicePrimaryCtxRetain(&context, 0));
  CU(cuCtxSetCurrent(context));
}

void *start_cuda(void) {
  enum { NON_BLOCKING = 1 };
  void *stream;
  enter_context();
  CU(cuStreamCreate(&stream, NON_BLOCKING));
  return stream;
}

uint64_t allocate(size_t len) {
  uint64_t ptr;
  CU(cuMemAlloc_v2(&ptr, len));
  return ptr;
}

void upload(uint64_t ptr, const void *bytes, size_t len) {
  CU(cuMemcpyHtoD_v2(ptr, bytes, len));
  CU(cuStreamSynchronize(NULL));
}

void set_byte(uint64_t ptr, uint8_t byte) { upload(ptr, &byte, 1); }

uint8_t byte_at(uint64_t ptr) {
  uint8_t byte;
  CU(cuMemcpyDtoH_v2(&byte, ptr, 1));
  return byte;
}

uint64_t reserve(size_t chunks) {
  uint64_t ptr;
  CU(cuMemAddressReserve(&ptr, chunks * CHUNK, 0, 0, 0));
  return ptr;
}

void map_chunk(uint64_t ptr, uint8_t byte) {
  const uint64_t pinned_with_fd_on_device_0[4] = {1 | 1ull << 32, 1};
  const int read_write_on_device_0[] = {1, 0, 3};
  uint64_t handle;
  CU(cuMemCreate(&handle, CHUNK, pinned_with_fd_on_device_0, 0));
  CU(cuMemMap(ptr, CHUNK, 0, handle, 0));
  CU(cuMemRelease(handle));
  CU(cuMemSetAccess(ptr, CHUNK, read_write_on_device_0, 1));
  set_byte(ptr, byte);
}

void swap_chunk(uint64_t ptr, uint8_t byte) {
  CU(cuMemUnmap(ptr, CHUNK));
  map_chunk(ptr, byte);
}

bool simulate(const char *controls) {
  int32_t (*control)(const char *, const char *);
  *(void **)&control = dlsym(RTLD_DEFAULT, "cuSimControl");
  if (control) CU(control(NULL, controls));
  return control != NULL;
}
