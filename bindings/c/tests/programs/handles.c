// Keys made from driver handles that came over the program's own channel.
#include "story.h"

typedef struct {
  uint8_t legacy[64], pointer[64];
  cic_handle pool;
  cic_chunk chunk;
} handles;

static cic_chunk chunk_of(cic_buffer *buffer, int type) {
  cic_chunk chunk = {.len = 2 * MIB, .handle.handle_type = type};
  void *out = type == CIC_HANDLE_FD ? (void *)&chunk.handle.fd : chunk.handle.fabric;
  uint64_t allocation;
  CU(cuMemRetainAllocationHandle(&allocation, cic_buffer_ptr(buffer)));
  CU(cuMemExportToShareableHandle(out, allocation, type, 0));
  CU(cuMemRelease(allocation));
  return chunk;
}

static void export_handles(void) {
  enum { MEMPOOL_HANDLE = 17 };
  start_cuda();
  cic_buffer *legacy = patterned_buffer(CIC_KIND_LEGACY);
  cic_buffer *vmm = patterned_buffer(CIC_KIND_VMM_FABRIC);
  cic_buffer *pooled = patterned_buffer(CIC_KIND_POOL_FABRIC);
  handles sent = {.pool.handle_type = CIC_HANDLE_FABRIC};
  void *pool;
  sent.chunk = chunk_of(vmm, CIC_HANDLE_FABRIC);
  CU(cuIpcGetMemHandle(sent.legacy, cic_buffer_ptr(legacy)));
  CU(cuPointerGetAttribute(&pool, MEMPOOL_HANDLE, cic_buffer_ptr(pooled)));
  CU(cuMemPoolExportToShareableHandle(sent.pool.fabric, pool, CIC_HANDLE_FABRIC, 0));
  CU(cuMemPoolExportPointer(sent.pointer, cic_buffer_ptr(pooled)));
  tell(&sent, sizeof sent);

  cic_key *portable;
  OK(cic_registration_portable_key(cic_buffer_registration(vmm), &portable));
  tell_key(portable);
  cic_key_free(portable);
  meet();
  GIVES(UNVERIFIED, cic_revoke(cic_buffer_registration(vmm), 0));
  cic_buffer_free(legacy);
  cic_buffer_free(vmm);
  cic_buffer_free(pooled);
}

static void read_and_free(cic_key *key) {
  cic_key_info info;
  cic_mapping mapping;
  OK(cic_key_describe(key, &info));
  OK(cic_map(key, 0, &mapping));
  CHECK(!info.watched && holds_pattern(mapping.ptr, 0, MIB));
  cic_unmap(&mapping);
  cic_key_free(key);
}

void keys_are_made_from_driver_handles(void) {
  start_peer(export_handles);
  start_cuda();
  handles got;
  cic_key *key;
  cic_key_info info;
  hear(&got, sizeof got);
  OK(cic_key_from_vmm(&got.chunk, 1, NULL, &key)), read_and_free(key);
  OK(cic_key_from_pool(&got.pool, got.pointer, MIB, NULL, &key)), read_and_free(key);
  CHECK(stats().regions == 0);

  cic_origin origin = {.peer = {{1, 2, 3}}, .buffer_id = 9, .address = 1ull << 40};
  OK(cic_key_from_legacy(got.legacy, MIB, &origin, &key));
  OK(cic_key_describe(key, &info));
  CHECK(SAME(info.id.exporter, origin.peer) && info.remote_address == origin.address);
  read_and_free(key);
  CHECK(stats().regions == 1);
  read_and_free(hear_key());

  cic_buffer *own = patterned_buffer(CIC_KIND_VMM_FD);
  cic_chunk chunk = chunk_of(own, CIC_HANDLE_FD);
  OK(cic_key_from_vmm(&chunk, 1, NULL, &key));
  CHECK(close(chunk.handle.fd) == 0);
  read_and_free(key);
  cic_buffer_free(own);
  OK(cic_trim(NULL));
  meet();
  join_peer();
}
