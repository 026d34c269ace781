// Pages that go, come back and change behind a key, and keys that are read-only.
#include "story.h"

static cic_registration *offer(uint64_t ptr, size_t len, uint32_t flags) {
  cic_registration *r;
  OK(cic_register_with(ptr, len, flags, &r));
  tell_key(cic_registration_key(r));
  return r;
}

static uint64_t start_importer(void) {
  int fd;
  start_cuda();
  OK(cic_events_fd(&fd));
  return allocate(CHUNK);
}

static cic_transfer *prepare_read(const cic_key *key, size_t offset, uint64_t local) {
  cic_block block = {.local_ptr = local, .remote_offset = offset, .len = 1};
  cic_transfer *t;
  OK(cic_transfer_prepare(CIC_READ, 0, &key, 1, &block, 1, &t));
  return t;
}

static uint8_t fetch(cic_transfer *t, uint64_t local) {
  OK(cic_transfer_post(t, CIC_NO_STREAM));
  OK(cic_transfer_wait(t, PATIENCE_MS));
  return byte_at(local);
}

static void sleep_twice(void) {
  start_cuda();
  uint64_t ptr = reserve(1);
  map_chunk(ptr, 1);
  cic_registration *r = offer(ptr, CHUNK, 0);
  for (uint8_t byte = 2; byte <= 3; byte++) {
    meet();
    GIVES(TIMEOUT, cic_suspend(r, 0));
    meet();
    OK(byte == 2 ? cic_suspend(r, PATIENCE_MS) : cic_suspend_all(&r, 1, PATIENCE_MS));
    int64_t in_use = cuSimRead(NULL, "memory_in_use");
    CU(cuMemUnmap(ptr, CHUNK));
    CHECK(cuSimRead(NULL, "memory_in_use") == in_use - CHUNK);
    GIVES(NOT_SHAREABLE, cic_resume(r));
    meet();
    meet();
    map_chunk(ptr, byte);
    OK(byte == 2 ? cic_resume(r) : cic_resume_all(&r, 1, PATIENCE_MS));
  }
  meet();
  cic_registration_free(r);
}

void a_key_and_its_address_outlast_sleep(void) {
  start_peer(sleep_twice);
  uint64_t local = start_importer();
  cic_key *key = hear_key();
  cic_transfer *t = prepare_read(key, 0, local);
  cic_key_info info;
  cic_mapping mapping;
  bool flag;
  OK(cic_key_describe(key, &info));
  OK(cic_transfer_is_checked(t, &flag));
  CHECK(!info.checked && !info.read_only && !flag);
  OK(cic_map(key, 0, &mapping));
  uint64_t address = mapping.ptr;
  for (uint8_t byte = 2; byte <= 3; byte++) {
    meet();
    cic_event event = await_event(CIC_EVENT_SUSPENDED);
    CHECK(SAME(event.key, info.id));
    GIVES(SUSPENDED, cic_mapping_check(&mapping));
    meet();
    cic_unmap(&mapping);
    meet();
    GIVES(SUSPENDED, cic_map(key, 0, &mapping));
    GIVES(SUSPENDED, cic_transfer_post(t, CIC_NO_STREAM));
    meet();
    await_event(CIC_EVENT_RESUMED);
    OK(cic_map(key, 0, &mapping));
    CHECK(mapping.ptr == address && byte_at(address) == byte && fetch(t, local) == byte);
  }
  cic_unmap(&mapping);
  meet();
  join_peer();
}

static void grow_and_swap(void) {
  start_cuda();
  uint64_t grown = reserve(2), swapped = reserve(1);
  map_chunk(grown, 1);
  map_chunk(swapped, 1);
  cic_registration *r, *elastic = offer(grown, 2 * CHUNK, CIC_REGISTER_ELASTIC);
  offer(swapped, CHUNK, CIC_REGISTER_CHECKED);
  GIVES(INVALID_ARGUMENT, cic_register_with(grown, CHUNK, 8, &r));
  GIVES(INVALID_ARGUMENT, cic_refresh_all(&(cic_swap){NULL, 0, 1}, 1, 0));
  GIVES(OUT_OF_RANGE, cic_refresh(elastic, CHUNK, 2 * CHUNK));
  meet();
  map_chunk(grown + CHUNK, 2);
  OK(cic_refresh(elastic, CHUNK, CHUNK));
  swap_chunk(grown, 3);
  OK(cic_refresh_all(&(cic_swap){elastic, 0, CHUNK}, 1, PATIENCE_MS));
  swap_chunk(swapped, 4);
  meet();
  meet();
  swap_chunk(swapped, 5);
  meet();
  meet();
}

void swaps_are_followed_whether_announced_or_not(void) {
  start_peer(grow_and_swap);
  uint64_t local = start_importer();
  cic_key *elastic = hear_key(), *checked = hear_key();
  cic_transfer *of_hole = prepare_read(elastic, CHUNK, local), *t = prepare_read(checked, 0, local);
  cic_mapping grown, swapped;
  cic_key_info info;
  bool is_checked, needs_check;
  OK(cic_map(elastic, 0, &grown));
  OK(cic_map(checked, 0, &swapped));
  OK(cic_key_describe(checked, &info));
  OK(cic_transfer_is_checked(t, &is_checked));
  OK(cic_mapping_needs_check(&swapped, &needs_check));
  CHECK(info.checked && is_checked && needs_check);
  GIVES(SUSPENDED, cic_transfer_post(of_hole, CIC_NO_STREAM));
  meet();
  meet();
  CHECK(byte_at(grown.ptr) == 3 && byte_at(grown.ptr + CHUNK) == 2 && fetch(of_hole, local) == 2);
  await_event(CIC_EVENT_PAGES_CHANGED);
  CHECK(byte_at(swapped.ptr) == 1);
  OK(cic_mapping_check_pages(&swapped, 0, 1, PATIENCE_MS));
  CHECK(byte_at(swapped.ptr) == 4);
  meet();
  meet();
  cic_post now = {.after_stream = CIC_NO_STREAM};
  OK(cic_transfer_post_within(t, &now, PATIENCE_MS));
  OK(cic_transfer_wait(t, PATIENCE_MS));
  CHECK(byte_at(local) == 5);
  cic_unmap(&grown);
  cic_unmap(&swapped);
  meet();
  join_peer();
}

static void offer_weights(void) {
  start_cuda();
  cic_range range = {reserve(1), CHUNK};
  cic_share_options options = {.read_only = true, .checked = true};
  cic_shared *shared;
  char bytes[1024];
  size_t len;
  map_chunk(range.ptr, 7);
  offer(range.ptr, range.len, CIC_REGISTER_READ_ONLY);
  OK(cic_share(&range, 1, &options, NULL, NULL, &shared));
  OK(cic_shared_pack(shared, bytes, sizeof bytes, &len));
  tell(bytes, len);
  meet();
  CHECK(byte_at(range.ptr) == 7);
}

static bool is_mapped_for_reading_only(uint64_t ptr) {
  const int device_0[] = {1, 0};
  uint64_t flags;
  CU(cuMemGetAccess(&flags, device_0, ptr));
  return flags == 1;
}

void no_call_writes_through_a_read_only_key(void) {
  start_peer(offer_weights);
  uint64_t local = start_importer();
  const cic_key *key = hear_key();
  cic_block block = {.local_ptr = local, .len = 1};
  cic_key_info info;
  cic_mapping mapping;
  cic_transfer *t;
  bool read_only;
  OK(cic_key_describe(key, &info));
  OK(cic_map(key, 0, &mapping));
  OK(cic_mapping_is_read_only(&mapping, &read_only));
  CHECK(info.read_only && read_only && is_mapped_for_reading_only(mapping.ptr));
  GIVES(READ_ONLY, cic_mapping_write(&mapping, 0, "x", 1));
  GIVES(READ_ONLY, cic_write(key, 0, local, NULL, PATIENCE_MS));
  GIVES(READ_ONLY, cic_transfer_prepare(CIC_WRITE, 0, &key, 1, &block, 1, &t));
  cic_unmap(&mapping);

  char bytes[1024];
  cic_shared *shared;
  cic_opened *opened;
  cic_mapped_range range;
  OK(cic_shared_unpack(bytes, hear(bytes, sizeof bytes), &shared));
  OK(cic_shared_open(shared, 0, PATIENCE_MS, &opened));
  OK(cic_opened_range(opened, 0, &range));
  CHECK(range.read_only && is_mapped_for_reading_only(range.ptr) && byte_at(range.ptr) == 7);
  cic_opened_free(opened);
  meet();
  join_peer();
}
