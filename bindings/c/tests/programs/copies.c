// Several copies of the library in one process. Copy 0 is linked into this program, and the
// variables COPY1 and COPY2 name shared ones, which are loaded as plugins would be.
#include <dlfcn.h>
#include <pthread.h>

#include "story.h"

enum { COPIES = 3 };

static void *libraries[COPIES];

// Calls a function of one copy.
#define IN(copy, name, ...) \
  ((copy) ? __extension__(__typeof__(name) *) dlsym(libraries[copy], #name) : name)(__VA_ARGS__)

static void load(int copy) {
  CHECK((libraries[copy] = dlopen(getenv(copy == 1 ? "COPY1" : "COPY2"), RTLD_NOW | RTLD_LOCAL)));
}

typedef struct {
  char bytes[1024];
  size_t len;
} packed_key;

static packed_key hear_packed(void) {
  packed_key key;
  key.len = hear(key.bytes, sizeof key.bytes);
  return key;
}

static cic_mapping map_in(int copy, const packed_key *key) {
  cic_mapping mapping;
  OK(IN(copy, cic_map_packed, key->bytes, key->len, 0, &mapping));
  return mapping;
}

static void close_in(int copy, cic_mapping *mapping) {
  cic_released released;
  IN(copy, cic_unmap, mapping);
  OK(IN(copy, cic_trim, &released));
}

static int64_t open_in_driver(void) {
  return cuSimRead(NULL, "legacy_mappings") + cuSimRead(NULL, "imported_pool_pointers");
}

static const int KINDS[] = {CIC_KIND_LEGACY, CIC_KIND_POOL_FD, CIC_KIND_POOL_FABRIC};
enum { KIND_COUNT = sizeof KINDS / sizeof *KINDS };

static void offer_each_kind(void) {
  for (int i = 0; i < KIND_COUNT; i++) tell_key(key_of(patterned_buffer(KINDS[i])));
  outlive_peer();
}

// FIRST is the copy that is used first, and so keeps the registry.
void a_lease_holds_whatever_another_copy_closes(void) {
  start_peer(offer_each_kind);
  int first = atoi(getenv("FIRST"));
  start_cuda();
  load(2);
  for (int i = 0; i < KIND_COUNT; i++) {
    packed_key key = hear_packed();
    cic_mapping mappings[COPIES];
    for (int step = 0; step < COPIES; step++) {
      int copy = (first + step) % COPIES;
      if (copy && !libraries[copy]) load(copy);
      mappings[copy] = map_in(copy, &key);
    }
    for (int step = 0; step < COPIES; step++) {
      int copy = (first + i + step) % COPIES;
      CHECK(open_in_driver() == 1 && holds_pattern(mappings[copy].ptr, 0, MIB));
      close_in(copy, &mappings[copy]);
    }
    CHECK(open_in_driver() == 0);

    // Exit finds this idle in all the copies that are still running.
    if (i < KIND_COUNT - 1) continue;
    OK(IN(first, cic_shutdown, ));
    for (int step = 1; step < COPIES; step++) {
      cic_mapping mapping = map_in((first + step) % COPIES, &key);
      IN((first + step) % COPIES, cic_unmap, &mapping);
    }
  }
}

static packed_key keys[KIND_COUNT];
static pthread_barrier_t together;

static void *map_and_close(void *which) {
  int copy = (int)(intptr_t)which;
  pthread_barrier_wait(&together);
  for (int round = 0; round < 90; round++) {
    uint8_t byte;
    cic_mapping mapping = map_in(copy, &keys[(round + copy * (round / 30)) % KIND_COUNT]);
    OK(IN(copy, cic_mapping_read, &mapping, 7, &byte, 1));
    CHECK(byte == pattern(7));
    close_in(copy, &mapping);
  }
  return NULL;
}

// The simulator reports a pool that is destroyed during another pool call.
void copies_start_at_once_and_take_turns(void) {
  start_peer(offer_each_kind);
  for (int i = 0; i < KIND_COUNT; i++) keys[i] = hear_packed();
  CU(cuInit(0));
  CU(cuSimControl(NULL, "delay=cuMemPoolDestroy:200,delay=cuMemPoolImportPointer:200"));
  load(1);
  load(2);
  pthread_t threads[COPIES];
  pthread_barrier_init(&together, NULL, COPIES);
  for (intptr_t copy = 0; copy < COPIES; copy++) {
    CHECK(!pthread_create(&threads[copy], NULL, map_and_close, (void *)copy));
  }
  for (int copy = 0; copy < COPIES; copy++) pthread_join(threads[copy], NULL);
  CHECK(open_in_driver() == 0);
}

typedef struct {
  char handle[64];
  cic_origin origin;
} foreign_handle;

// An exporter that does not use the library, and so revokes nothing.
static void reuse_one_address(void) {
  enum { BUFFER_ID = 7 };
  start_cuda();
  for (uint8_t byte = 1; byte <= 2; byte++) {
    foreign_handle told = {.origin.peer.bytes = {1}};
    CU(cuMemAlloc_v2(&told.origin.address, 2 * MIB));
    CU(cuMemcpyHtoD_v2(told.origin.address, &byte, 1));
    CU(cuPointerGetAttribute(&told.origin.buffer_id, BUFFER_ID, told.origin.address));
    CU(cuIpcGetMemHandle(told.handle, told.origin.address));
    tell(&told, sizeof told);
    meet();
    CU(cuMemFree_v2(told.origin.address));
  }
}

static cic_status map_foreign(int copy, const foreign_handle *told, cic_mapping *mapping) {
  cic_key *key;
  OK(IN(copy, cic_key_from_legacy, told->handle, 2 * MIB, &told->origin, &key));
  cic_status status = IN(copy, cic_map, key, 0, mapping);
  IN(copy, cic_key_free, key);
  return status;
}

void a_stale_mapping_of_one_copy_never_gives_another_old_memory(void) {
  start_peer(reuse_one_address);
  start_cuda();
  load(1);
  foreign_handle old, new;
  cic_mapping stale, fresh;
  hear(&old, sizeof old);
  OK(map_foreign(0, &old, &stale));
  meet();
  hear(&new, sizeof new);
  CHECK(new.origin.address == old.origin.address);

  GIVES(STALE_OVERLAP, map_foreign(1, &new, &fresh));
  GIVES(REVOKED, cic_mapping_check(&stale));
  cic_unmap(&stale);
  OK(map_foreign(1, &new, &fresh));
  uint8_t byte;
  CU(cuMemcpyDtoH_v2(&byte, fresh.ptr, 1));
  CHECK(byte == 2 && open_in_driver() == 1);
  close_in(1, &fresh);
  meet();
}

void an_idle_stale_mapping_of_one_copy_is_closed_for_another(void) {
  start_peer(reuse_one_address);
  start_cuda();
  load(1);
  for (int copy = 0; copy < 2; copy++) {
    foreign_handle told;
    cic_mapping mapping;
    uint8_t byte;
    hear(&told, sizeof told);
    OK(map_foreign(copy, &told, &mapping));
    CU(cuMemcpyDtoH_v2(&byte, mapping.ptr, 1));
    CHECK(byte == copy + 1 && open_in_driver() == 1);
    IN(copy, cic_unmap, &mapping);
    meet();
  }
}

void one_copy_maps_what_another_has_registered(void) {
  start_cuda();
  load(1);
  for (int kind = CIC_KIND_LEGACY; kind <= CIC_KIND_POOL_FABRIC; kind++) {
    cic_buffer *buffer = patterned_buffer(kind);
    packed_key key;
    OK(cic_key_pack(key_of(buffer), key.bytes, sizeof key.bytes, &key.len));
    cic_mapping mapping = map_in(1, &key);
    GIVES(TIMEOUT, cic_revoke(cic_buffer_registration(buffer), 0));
    CHECK(holds_pattern(mapping.ptr, 0, MIB));
    IN(1, cic_unmap, &mapping);
    OK(cic_revoke(cic_buffer_registration(buffer), PATIENCE_MS));
    cic_buffer_free(buffer);
  }
}

static void offer_through_two_copies(void) {
  load(1);
  for (int i = 0; i < KIND_COUNT; i++) {
    cic_buffer *buffer = patterned_buffer(KINDS[i]);
    cic_registration *again;
    packed_key key;
    OK(IN(1, cic_register, cic_buffer_ptr(buffer), MIB, &again));
    OK(IN(1, cic_registration_pack, again, key.bytes, sizeof key.bytes, &key.len));
    tell_key(key_of(buffer));
    tell(key.bytes, key.len);
    meet();
    OK(cic_revoke(cic_buffer_registration(buffer), PATIENCE_MS));
    GIVES(TIMEOUT, IN(1, cic_revoke, again, 0));
    meet();
    meet();
    OK(IN(1, cic_revoke, again, PATIENCE_MS));
    meet();
  }
}

// The second key is mapped by the copy that has mapped the first, and then by another.
void two_copies_export_one_allocation(void) {
  start_peer(offer_through_two_copies);
  start_cuda();
  load(1);
  for (int i = 0; i < KIND_COUNT; i++) {
    packed_key first = hear_packed(), second = hear_packed();
    cic_mapping mappings[] = {map_in(0, &first), map_in(0, &second), map_in(1, &second)};
    cic_unmap(&mappings[0]);
    meet();
    meet();
    CHECK(open_in_driver() == 1 && holds_pattern(mappings[1].ptr, 0, MIB));
    // The pointer is still known as the peer's, though the first key's import has closed.
    cic_key *onward;
    packed_key packed;
    OK(cic_key_for(mappings[1].ptr, MIB, &onward));
    OK(cic_key_pack(onward, packed.bytes, sizeof packed.bytes, &packed.len));
    CHECK(packed.len == second.len && memcmp(packed.bytes, second.bytes, second.len) == 0);
    cic_key_free(onward);
    cic_unmap(&mappings[1]);
    IN(1, cic_unmap, &mappings[2]);
    meet();
    meet();
    CHECK(open_in_driver() == 0);
  }
}

// Frees with no revocation. The second copy knows nothing of the first's registration.
static void reuse_one_address_through_two_copies(void) {
  start_cuda();
  load(1);
  uint64_t ptrs[2];
  for (uint8_t copy = 0; copy < 2; copy++) {
    cic_registration *r;
    packed_key key;
    CU(cuMemAlloc_v2(&ptrs[copy], 2 * MIB));
    CU(cuMemcpyHtoD_v2(ptrs[copy], &copy, 1));
    OK(IN(copy, cic_register, ptrs[copy], 2 * MIB, &r));
    OK(IN(copy, cic_registration_pack, r, key.bytes, sizeof key.bytes, &key.len));
    tell(key.bytes, key.len);
    meet();
    CU(cuMemFree_v2(ptrs[copy]));
  }
  CHECK(ptrs[0] == ptrs[1]);
  meet();
}

void a_key_of_one_copy_never_shows_memory_that_another_had_exported(void) {
  start_peer(reuse_one_address_through_two_copies);
  start_cuda();
  for (uint8_t copy = 0; copy < 2; copy++) {
    packed_key key = hear_packed();
    cic_mapping mapping = map_in(0, &key);
    CHECK(byte_at(mapping.ptr) == copy);
    cic_unmap(&mapping);
    meet();
  }
  meet();
}

void one_copy_makes_room_for_another(void) {
  start_peer(offer_each_kind);
  load(1);
  packed_key legacy = hear_packed(), pool = hear_packed();
  cic_mapping mapping = map_in(1, &pool);
  IN(1, cic_unmap, &mapping);
  CU(cuSimControl(NULL, "fail_nth=cuIpcOpenMemHandle_v2:1:711"));
  map_in(0, &legacy);
  CHECK(open_in_driver() == 1);
  hear_packed();
}
