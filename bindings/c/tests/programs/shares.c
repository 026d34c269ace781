// Memory that is sent and forgotten.
#include "story.h"

enum { CAP = 4096 };

static uint64_t patterned_memory(void) {
  static uint8_t bytes[MIB];
  uint64_t ptr = allocate(MIB);
  for (size_t i = 0; i < MIB; i++) bytes[i] = pattern(i);
  upload(ptr, bytes, MIB);
  return ptr;
}

static void tell_share(cic_shared *shared) {
  char bytes[CAP];
  size_t len;
  OK(cic_shared_pack(shared, bytes, sizeof bytes, &len));
  tell(bytes, len);
  cic_shared_free(shared);
}

static cic_shared *hear_share(void) {
  char bytes[CAP];
  cic_shared *shared;
  OK(cic_shared_unpack(bytes, hear(bytes, sizeof bytes), &shared));
  return shared;
}

static cic_opened *open_next(void) {
  cic_opened *opened;
  cic_shared *shared = hear_share();
  OK(cic_shared_open(shared, 0, PATIENCE_MS, &opened));
  cic_shared_free(shared);
  return opened;
}

static cic_share_counts share_counts(void) {
  cic_share_counts counts;
  OK(cic_share_stats(&counts));
  return counts;
}

// Once the sender has taken in all that its receivers have said.
static uint64_t live_shares(void) {
  OK(cic_reclaim(PATIENCE_MS));
  return share_counts().live;
}

static void send_behind_a_stream(void) {
  static int released;
  cic_device_stream streams[] = {{start_cuda(), 0}, {CIC_NO_STREAM, 0}};
  uint64_t source = patterned_memory(), ptr;
  cic_peer_id id;
  cic_shared *shared;
  OK(cic_own_id(&id));
  tell(&id, sizeof id);
  CU(cuMemAlloc_v2(&ptr, MIB));
  close_gate(streams[0].stream);
  CU(cuMemcpyDtoDAsync_v2(ptr, source, MIB, streams[0].stream));
  cic_range ranges[] = {{ptr + 1000, 500}, {0, 0}, {ptr, 64}};
  cic_share_options options = {streams, 2, "shapes", 7, true, false, false};
  OK(cic_share(ranges, 3, &options, count_up, &released, &shared));
  tell_share(shared);
  meet();
  open_gate();
  meet();
  CHECK(live_shares() == 1 && count_of(&released) == 0);
  CHECK(share_counts().bytes == 564 && share_counts().unopened == 0);
  meet();
  EVENTUALLY(count_of(&released) == 1);
  CHECK(live_shares() == 0);
  meet();
  meet();
}

void a_share_arrives_after_its_stream_and_is_released_after_its_receiver(void) {
  start_peer(send_behind_a_stream);
  start_cuda();
  cic_peer_id sender;
  cic_shared_info info;
  cic_opened *opened;
  cic_mapped_range range;
  hear(&sender, sizeof sender);
  cic_shared *shared = hear_share();
  OK(cic_shared_describe(shared, &info));
  CHECK(SAME(info.sender, sender) && info.n_ranges == 3);
  CHECK(info.note_len == 7 && strcmp(info.note, "shapes") == 0);
  GIVES(TIMEOUT, cic_shared_open(shared, CIC_DEVICE_ANY, 20, &opened));
  meet();
  OK(cic_shared_open(shared, CIC_DEVICE_ANY, PATIENCE_MS, &opened));
  CHECK(cic_opened_count(opened) == 3);
  OK(cic_opened_range(opened, 0, &range));
  CHECK(range.len == 500 && range.device == 0 && holds_pattern(range.ptr, 1000, 500));
  OK(cic_opened_range(opened, 1, &range));
  CHECK(range.ptr == 0 && range.len == 0);
  GIVES(INVALID_ARGUMENT, cic_opened_range(opened, 3, &range)), SAYS("less than 3");
  OK(cic_opened_check(opened));
  meet();
  meet();
  cic_opened_free(opened);
  meet();
  GIVES(REVOKED, cic_shared_open(shared, 0, PATIENCE_MS, &opened));
  cic_shared_free(shared);
  meet();
  join_peer();
}

static void send_two(void) {
  static int released;
  start_cuda();
  cic_range range = {patterned_memory(), 4096};
  for (int i = 0; i < 2; i++) {
    cic_shared *shared;
    OK(cic_share(&range, 1, NULL, count_up, &released, &shared));
    tell_share(shared);
  }
  meet();
  CHECK(live_shares() == 2);
  meet();
  EVENTUALLY(count_of(&released) == 2);
}

void a_share_outlasts_queued_work_and_spares_a_capture(void) {
  start_peer(send_two);
  void *stream = start_cuda(), *capturing = start_cuda(), *graph;
  cic_opened *named = open_next(), *unnamed = open_next();
  close_gate(stream);
  cic_opened_free_after(named, stream);
  CU(cuStreamBeginCapture_v2(capturing, 0));
  OK(cic_protect_capture(capturing, 0));
  cic_opened_free_after_all_work(unnamed);
  CU(cuStreamEndCapture(capturing, &graph));
  meet();
  meet();
  open_gate();
  join_peer();
}

void the_keys_of_a_share_end_with_it(void) {
  static int released;
  start_cuda();
  cic_range ranges[] = {{patterned_memory() + 256, 64}, {0, 0}};
  cic_shared *shared;
  cic_key *keys[2];
  cic_mapping mapping;
  size_t len;
  OK(cic_share(ranges, 2, NULL, count_up, &released, &shared));
  GIVES(OUT_OF_RANGE, cic_shared_keys(shared, 0, NULL, 0, &len));
  OK(cic_shared_keys(shared, PATIENCE_MS, keys, len, &len));
  CHECK(len == 2 && !keys[1]);
  OK(cic_map(keys[0], 0, &mapping));
  CHECK(mapping.len == 64 && holds_pattern(mapping.ptr, 256, 64));
  cic_unmap(&mapping);
  cic_shared_free(shared);
  EVENTUALLY(count_of(&released) == 1);
  GIVES(REVOKED, cic_map(keys[0], 0, &mapping));
  cic_key_free(keys[0]);
}

void unopened_copies_are_counted_and_cancelled(void) {
  static int released;
  start_cuda();
  cic_range range = {patterned_memory(), 64};
  char bytes[CAP];
  cic_shared *shared;
  size_t len, cancelled;
  OK(cic_share(&range, 1, NULL, count_up, &released, &shared));
  GIVES(OUT_OF_RANGE, cic_shared_pack(shared, NULL, 0, &len));
  CHECK(share_counts().unopened == 0);
  OK(cic_shared_pack(shared, bytes, len, &len));
  CHECK(share_counts().unopened == 1);
  OK(cic_shared_cancel(shared));
  CHECK(share_counts().unopened == 0);
  OK(cic_shared_pack(shared, bytes, len, &len));
  cic_shared_free(shared);
  OK(cic_cancel_unopened(CIC_FOREVER, &cancelled));
  CHECK(cancelled == 0 && live_shares() == 1);
  OK(cic_cancel_unopened(0, &cancelled));
  CHECK(cancelled == 1);
  EVENTUALLY(count_of(&released) == 1);

  GIVES(INVALID_KEY, cic_shared_unpack(bytes, len - 1, &shared));
  CHECK(!shared);
}

void a_share_that_fails_releases_nothing(void) {
  static int released, after;
  void *stream = start_cuda(), *graph;
  cic_range range = {patterned_memory(), 64}, host = {(uintptr_t)&released, 4};
  cic_share_options no_note = {.note_len = 1};
  cic_share_options captured = {.streams = &(cic_device_stream){stream, 0}, .n_streams = 1};
  cic_shared *shared;
  cic_opened *opened;
  GIVES(NOT_SHAREABLE, cic_share(&host, 1, NULL, count_up, &released, &shared));
  GIVES(INVALID_ARGUMENT, cic_share(NULL, 1, NULL, count_up, &released, &shared));
  GIVES(INVALID_ARGUMENT, cic_share(&range, 1, NULL, count_up, &released, NULL));
  GIVES(INVALID_ARGUMENT, cic_share(&range, 1, &no_note, count_up, &released, &shared));
  CU(cuStreamBeginCapture_v2(stream, 0));
  CHECK(cic_share(&range, 1, &captured, count_up, &released, &shared) != CIC_OK);
  SAYS("capturing");
  CU(cuStreamEndCapture(stream, &graph));
  GIVES(INVALID_ARGUMENT, cic_shared_open(NULL, 0, 0, &opened)), SAYS("`shared` is NULL");
  GIVES(INVALID_ARGUMENT, cic_opened_check(NULL)), SAYS("`opened` is NULL");
  cic_opened_free_after_all_work(NULL);

  // Releases run in order, so an earlier one would have run before this.
  OK(cic_share(&range, 1, NULL, count_up, &after, &shared));
  GIVES(INVALID_ARGUMENT, cic_shared_open(shared, -2, 0, &opened));
  cic_shared_free(shared);
  EVENTUALLY(count_of(&after) == 1);
  CHECK(count_of(&released) == 0 && live_shares() == 0);
}

static void register_twice(void) {
  start_cuda();
  uint64_t ptr = patterned_memory();
  for (int i = 0; i < 2; i++) {
    cic_registration *r;
    OK(cic_register(ptr, MIB, &r));
    OK(cic_registration_assume_caching_allocator(r));
    tell_key(cic_registration_key(r));
    meet();
    OK(cic_registration_close(r));
  }
  OK(cic_reclaim_range(ptr, MIB, PATIENCE_MS));
  meet();
  meet();
}

void a_closed_registration_leaves_its_mapping_until_reclaim(void) {
  start_peer(register_twice);
  int device;
  start_cuda();
  OK(cic_current_device(&device));
  CHECK(device == 0);
  for (int i = 0; i < 2; i++) {
    cic_key *key = hear_key();
    cic_mapping mapping;
    OK(cic_check_reach(key, device, PATIENCE_MS));
    OK(cic_map(key, device, &mapping));
    CHECK(holds_pattern(mapping.ptr, 0, 64));
    cic_unmap(&mapping);
    cic_key_free(key);
    meet();
  }
  meet();
  CHECK(stats().opens == 1 && stats().regions == 0);
  meet();
  join_peer();
}
