// Registrations, keys and leases between two processes.
#include "story.h"

enum { KINDS = CIC_KIND_POOL_FABRIC + 1 };

static void export_every_kind(void) {
  cic_buffer *buffers[KINDS];
  cic_registration *registrations[KINDS];
  cic_peer_id id;
  OK(cic_own_id(&id));
  tell(&id, sizeof id);
  for (int kind = 0; kind < KINDS; kind++) {
    buffers[kind] = patterned_buffer(kind);
    registrations[kind] = cic_buffer_registration(buffers[kind]);
    uint64_t ptr = cic_buffer_ptr(buffers[kind]);
    tell_key(key_of(buffers[kind]));
    tell(&ptr, sizeof ptr);
  }
  meet();
  OK(cic_revoke_all(registrations, KINDS, CIC_FOREVER));
  meet();
  for (int kind = 0; kind < KINDS; kind++) {
    char reply[3];
    OK(cic_buffer_read(buffers[kind], 1002, reply, sizeof reply));
    CHECK(memcmp(reply, "hi", 3) == 0);
    cic_buffer_free(buffers[kind]);
  }
  meet();
}

void every_kind_is_shared_and_taken_back(void) {
  start_peer(export_every_kind);
  start_cuda();
  cic_peer_id exporter;
  cic_key *keys[KINDS];
  hear(&exporter, sizeof exporter);
  for (int kind = 0; kind < KINDS; kind++) {
    uint64_t remote;
    cic_key *slice;
    cic_key_info info;
    cic_mapping mapping;
    keys[kind] = hear_key();
    hear(&remote, sizeof remote);
    OK(cic_key_slice(keys[kind], 1000, 500, &slice));
    OK(cic_key_describe(slice, &info));
    CHECK(SAME(info.id.exporter, exporter) && info.kind == kind && info.watched);
    CHECK(info.remote_address == remote + 1000 && info.len == 500);
    OK(cic_map(slice, 0, &mapping));
    cic_key_free(slice);
    CHECK(mapping.len == 500 && holds_pattern(mapping.ptr, 1000, 500));
    uint8_t byte;
    OK(cic_mapping_read(&mapping, 7, &byte, 1));
    CHECK(byte == pattern(1007));
    OK(cic_mapping_write(&mapping, 2, "hi", 3));
    cic_unmap(&mapping);
  }
  cic_peer_counts rows[KINDS];
  size_t len;
  GIVES(OUT_OF_RANGE, cic_peer_stats(rows, KINDS - 1, &len));
  OK(cic_peer_stats(rows, len, &len));
  CHECK(len == KINDS && rows[3].kind == 3 && SAME(rows[3].exporter, exporter));
  CHECK(rows[3].counts.regions == 1 && rows[3].counts.bytes >= MIB && rows[3].counts.open_ns > 0);
  meet();
  meet();
  CHECK(stats().regions == 0 && stats().revocations == KINDS);
  for (int kind = 0; kind < KINDS; kind++) {
    cic_mapping mapping;
    GIVES(REVOKED, cic_map(keys[kind], 0, &mapping));
    cic_key_free(keys[kind]);
  }
  meet();
  join_peer();
}

static void revoke_under_a_lease(void) {
  static int released;
  int events;
  cic_registration *r;
  cic_key_info info;
  start_cuda();
  OK(cic_events_fd(&events));
  uint64_t ptr = allocate(MIB);
  OK(cic_register(ptr + 512, 64, &r));
  OK(cic_registration_keep_alive(r, count_up, &released));
  OK(cic_key_describe(cic_registration_key(r), &info));
  tell_key(cic_registration_key(r));
  meet();
  GIVES(TIMEOUT, cic_revoke(r, 1)), SAYS("still in use by pid");
  CHECK(!is_readable(events, 0));
  meet();
  CHECK(is_readable(events, PATIENCE_MS));
  cic_event done = await_event(CIC_EVENT_REVOKE_DONE);
  CHECK(SAME(done.key, info.id));
  OK(cic_revoke(r, 0));
  CHECK(count_of(&released) == 0);
  cic_registration_free(r);
  CHECK(count_of(&released) == 1);
  CU(cuMemFree_v2(ptr));
}

void a_lease_outlasts_revocation_and_the_work_on_its_stream(void) {
  start_peer(revoke_under_a_lease);
  void *stream = start_cuda(), *graph;
  cic_event event;
  cic_key_id id;
  cic_mapping mapping;
  GIVES(TIMEOUT, cic_events_next(0, &event));
  cic_key *key = hear_key();
  OK(cic_map(key, 0, &mapping));
  OK(cic_mapping_check(&mapping));
  OK(cic_mapping_key_id(&mapping, &id));
  meet();
  event = await_event(CIC_EVENT_REVOKED);
  CHECK(SAME(event.key, id) && SAME(event.peer, id.exporter));
  GIVES(REVOKED, cic_mapping_check(&mapping));

  CU(cuStreamBeginCapture_v2(stream, 0));
  GIVES(INVALID_ARGUMENT, cic_unmap_after(&mapping, stream)), SAYS("capturing");
  CU(cuStreamEndCapture(stream, &graph));
  CHECK(mapping.len == 64);

  close_gate(stream);
  CU(cuMemcpyDtoDAsync_v2(mapping.ptr, mapping.ptr + 32, 32, stream));
  OK(cic_unmap_after(&mapping, stream));
  CHECK(mapping.ptr == 0 && stats().leased_regions == 1);
  meet();
  open_gate();
  join_peer();
  cic_key_free(key);
}

static void export_two_then_exit(void) {
  static cic_buffer *buffers[2];
  for (int i = 0; i < 2; i++) tell_key(key_of(buffers[i] = patterned_buffer(CIC_KIND_ANY)));
  meet();
}

void the_cache_is_filled_ahead_and_emptied_on_demand(void) {
  start_peer(export_two_then_exit);
  int events;
  OK(cic_events_fd(&events));
  cic_key *first = hear_key(), *second = hear_key();
  cic_key_info info;
  cic_mapping mapping;
  cic_released released;
  OK(cic_key_describe(first, &info));
  GIVES(BUSY, cic_try_map(first, 1, &mapping)), SAYS("try again");
  cic_event event = await_event(CIC_EVENT_MAP_DONE);
  CHECK(SAME(event.key, info.id) && event.device == 1);
  OK(cic_try_map(first, 1, &mapping));
  cic_unmap(&mapping);
  OK(cic_forget_device(1));
  CHECK(stats().regions == 0);

  char bytes[CIC_KEY_CAP];
  size_t len;
  OK(cic_prefetch((const cic_key *[]){first, second}, 2, 0));
  cic_counts before = stats();
  OK(cic_key_pack(second, bytes, sizeof bytes, &len));
  OK(cic_map_packed(bytes, len, 0, &mapping));
  CHECK(before.regions == 2 && stats().hits == before.hits + 1 && stats().misses == before.misses);
  OK(cic_trim(&released));
  CHECK(released.closed == 1 && released.leased_regions == 1 && released.leased_bytes >= MIB);
  cic_unmap(&mapping);
  OK(cic_trim(NULL));
  CHECK(stats().regions == 0 && stats().evictions == 2);
  OK(cic_prefetch((const cic_key *[]){first, second}, 2, 0));
  OK(cic_release_peer(&info.id.exporter, &released));
  CHECK(released.closed == 2);

  OK(cic_map(first, 0, &mapping));
  meet();
  event = await_event(CIC_EVENT_PEER_GONE);
  CHECK(SAME(event.peer, info.id.exporter));
  EVENTUALLY(cic_mapping_check(&mapping) == CIC_ERROR_PEER_GONE);
  cic_unmap(&mapping);
  cic_key_free(first);
  cic_key_free(second);
  join_peer();
}

void freed_memory_is_collected(void) {
  size_t revoked;
  cic_key *key;
  cic_mapping mapping;
  start_cuda();
  uint64_t ptr = allocate(MIB);
  OK(cic_key_for(ptr + 256, 16, &key));
  OK(cic_collect(&revoked));
  CHECK(revoked == 0);
  CU(cuMemFree_v2(ptr));
  OK(cic_collect(&revoked));
  CHECK(revoked == 1);
  GIVES(REVOKED, cic_map(key, 0, &mapping));
  cic_key_free(key);
}

void a_buffer_outlasts_the_work_on_its_stream(void) {
  void *stream = start_cuda();
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  close_gate(stream);
  cic_buffer_free_after(buffer, stream);
  CHECK(cuSimRead(NULL, "memory_in_use") > 0);
  open_gate();
  EVENTUALLY(cuSimRead(NULL, "memory_in_use") == 0);
}

void a_working_set_maps_ahead_and_lets_go(void) {
  cic_working_set *set;
  int device;
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  OK(cic_device_of((uintptr_t)&device, &device));
  CHECK(device == -1);
  OK(cic_device_of(cic_buffer_ptr(buffer), &device));
  CHECK(device == 0);
  OK(cic_working_set_new(&set));
  GIVES(INVALID_ARGUMENT, cic_working_set_add_device(set, 99));
  GIVES(INVALID_ARGUMENT, cic_working_set_add(set, NULL));
  OK(cic_working_set_add_device(set, device));
  OK(cic_working_set_add(set, key_of(buffer)));
  EVENTUALLY(stats().regions == 1);
  OK(cic_working_set_remove(set, key_of(buffer)));
  EVENTUALLY(stats().regions == 0);
  cic_working_set_free(set);
  cic_buffer_free(buffer);
}
