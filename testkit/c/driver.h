// The CUDA driver as a host program calls it. It is declared here so that no toolkit is needed.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MIB = 1 << 20, CHUNK = 2 * MIB };

// Makes the primary context of device 0 current on this thread.
void enter_context(void);
// Does the same, and gives a new non-blocking stream.
void *start_cuda(void);
// Legacy memory.
uint64_t allocate(size_t len);
// Returns when the bytes are there.
void upload(uint64_t ptr, const void *bytes, size_t len);
void set_byte(uint64_t ptr, uint8_t byte);
uint8_t byte_at(uint64_t ptr);
// An address range for VMM chunks, with none mapped.
uint64_t reserve(size_t chunks);
// Maps a new chunk, whose first byte is `byte`, at `ptr`.
void map_chunk(uint64_t ptr, uint8_t byte);
// Does the same in place of the chunk that is there.
void swap_chunk(uint64_t ptr, uint8_t byte);
// Applies the simulator's controls. On a real driver it does nothing, and returns false.
bool simulate(const char *controls);

int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);
int cuDeviceGetName(char *name, int len, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxGetCurrent(void **context);
int cuCtxSynchronize(void);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, void *stream);
int cuEventQuery(void *event);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data);
int cuMemAlloc_v2(uint64_t *ptr, size_t len);
int cuMemFree_v2(uint64_t ptr);
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t len);
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t len);
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t len, void *stream);
int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t len, void *stream);
int cuIpcGetMemHandle(void *handle, uint64_t ptr);
int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t ptr);
int cuMemAddressReserve(uint64_t *ptr, size_t len, size_t alignment, uint64_t at, uint64_t flags);
int cuMemAddressFree(uint64_t ptr, size_t len);
int cuMemCreate(uint64_t *handle, size_t len, const void *properties, uint64_t flags);
int cuMemMap(uint64_t ptr, size_t len, size_t offset, uint64_t handle, uint64_t flags);
int cuMemUnmap(uint64_t ptr, size_t len);
int cuMemSetAccess(uint64_t ptr, size_t len, const void *access, size_t count);
int cuMemGetAccess(uint64_t *flags, const void *location, uint64_t ptr);
int cuMemRelease(uint64_t handle);
int cuMemExportToShareableHandle(void *out, uint64_t handle, int type, uint64_t flags);
int cuPointerGetAttribute(void *out, int attribute, uint64_t ptr);
int cuMemPoolExportToShareableHandle(void *out, void *pool, int type, uint64_t flags);
int cuMemPoolExportPointer(void *out, uint64_t ptr);
// Only the simulator has these.
int32_t cuSimControl(const char *process, const char *controls);
int64_t cuSimRead(const char *process, const char *what);

#ifdef __cplusplus
}
#endif
